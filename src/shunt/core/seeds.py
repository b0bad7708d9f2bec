"""All randomness comes from here."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """A seed that depends on the key alone, so that no random state needs saving or sharing."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
