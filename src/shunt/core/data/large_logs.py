"""Reads a part of a log that is too large to hold in memory: evenly spaced stretches, and always the last one."""

from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 48 << 20  # of a log that is read whole. As rows, they take about six times as much.
STRETCH = 256 << 10


def some_lines(file: Path, every: int) -> Iterator[bytes]:
    """Each line of one stretch in `every`. A blank line stands for each other one, so that lines keep their numbers."""
    stretch, size, number = list[bytes](), 0, 0
    with file.open("rb") as lines:
        for line in lines:
            # Shunt's logs have a group's prompt in its first row alone.
            if size > STRETCH and (b'"prompt"' in line or size > 8 * STRETCH):
                yield from stretch if number % every == 0 else [b"\n"] * len(stretch)
                stretch, size, number = [], 0, number + 1
            stretch.append(line)
            size += len(line)
    yield from stretch


def one_in(size: int) -> int:
    """Of a log with so many bytes, one part in how many is read."""
    return 1 + size // MOST_BYTES
