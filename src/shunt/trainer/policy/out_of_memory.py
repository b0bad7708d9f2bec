"""When memory runs out, do the same work in smaller parts."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from shunt.core.errors import RunError

log = logging.getLogger("shunt")

Result = TypeVar("Result")

# Only torch's allocator for GPUs raises a class of its own. These are a CPU's, CUDA's and cuBLAS's words.
OTHER_ALLOCATORS = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OTHER_ALLOCATORS)


def retrying(work: Callable[[], Result], shrink: Callable[[], str | None]) -> Result:
    """`shrink` makes the parts smaller and says how large they are now, or gives None if they cannot be smaller."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Only here has the error let go of the failed attempt's tensors.
        if not (parts := shrink()):
            raise RunError(
                "out of memory, even with one rollout at a time; free some, or try --activation-checkpointing, "
                "--quantize nf4 or a lower --max-new-tokens"
            )
        torch.cuda.empty_cache()
        log.warning("Out of memory. Trying again with %s.", parts)
