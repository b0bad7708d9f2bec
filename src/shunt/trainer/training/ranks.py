"""The processes of one run. Each call is collective, and an error on any rank is raised on all."""

import io
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shunt.core.errors import InputError, RunError
from shunt.core.records import T

Item = TypeVar("Item")


class Ranks:
    """Without `torchrun` there is one rank, and every method is a plain call."""

    def __init__(self, index: int = 0, count: int = 1, timeout: float = 0.0, cpu_group: Any = None) -> None:
        """`cpu_group` is the process group for what lies on the CPU. None is torch's default group."""
        self.index, self.count, self.timeout, self.cpu_group = index, count, timeout, cpu_group
        self.is_main = index == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`."""
        if self.count == 1:
            return [work()]
        cause = None
        try:
            outcome: T | Exception = work()
        except Exception as error:
            cause = error
            if isinstance(error, InputError):
                outcome = InputError(f"rank {self.index}: {error}")
            else:
                outcome = RunError(f"rank {self.index} failed: {type(error).__name__}: {error}")
        with self._watch():
            outcomes = _exchange(outcome, self.index, self.count, self.cpu_group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome from cause
        return outcomes

    def each(self, work: Callable[[], T]) -> T:
        """This rank's own result of `work`, once it has gone well on all."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        results: list[Any] = self.gather(lambda: work() if self.is_main else None)
        return results[0]

    def map(self, work: Callable[[Sequence[Item]], Sequence[T]], items: Sequence[Item]) -> list[T]:
        """`work(items)`, with the items dealt out in turn. An item's position fixes its rank."""
        share = items[self.index :: self.count]
        shares = self.gather(lambda: work(share) if share else [])
        return [shares[position % self.count][position // self.count] for position in range(len(items))]

    def balanced_share(self, items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
        """This rank's items, when the costliest go first, each to the rank with the least so far."""
        loads, positions = [0] * self.count, []
        for position in sorted(range(len(items)), key=lambda position: -cost(items[position])):
            lightest = loads.index(min(loads))
            loads[lightest] += cost(items[position])
            if lightest == self.index:
                positions.append(position)
        return [items[position] for position in sorted(positions)]

    def sum(self, tensor: Tensor) -> None:
        if self.count > 1:
            with self._watch():
                dist.all_reduce(tensor, group=self.cpu_group if tensor.is_cpu else None)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError(
                f"rank {self.index} lost contact with another rank, which died or was silent for "
                f"{self.timeout:g} s (--rank-timeout): {str(error).splitlines()[0]}"
            ) from error


def _exchange(value: Any, index: int, count: int, group: Any) -> list[Any]:
    """Every rank's value. Tensors and arrays travel in one buffer: pickle would send a view's whole storage."""
    parts: list[Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if is_array := isinstance(item, np.ndarray):
                item = torch.tensor(item)
            if not isinstance(item, Tensor):
                return None
            parts.append(item.detach().cpu().flatten().contiguous().view(torch.uint8))
            return len(parts) - 1, item.dtype, tuple(item.shape), is_array

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            position, dtype, shape, is_array = key
            tensor = received[position].clone().view(dtype).view(shape)
            return tensor.numpy() if is_array else tensor

    Packer(pickled := io.BytesIO()).dump(value)
    packets: list[Any] = [None] * count
    dist.all_gather_object(packets, (pickled.getvalue(), [len(part) for part in parts]), group)
    values = []
    for sender, (data, sizes) in enumerate(packets):
        buffer = torch.cat(parts) if sender == index and parts else torch.empty(sum(sizes), dtype=torch.uint8)
        if len(buffer):
            dist.broadcast(buffer, sender, group)
        received = buffer.split(sizes) if sizes else ()
        values.append(value if sender == index else Unpacker(io.BytesIO(data)).load())
    return values


@contextmanager
def join_ranks(device: torch.device, timeout: float) -> Iterator[Ranks]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    patience, group = timedelta(seconds=timeout), None
    if dist.is_initialized():  # The script's own group may have NCCL alone, as Accelerate's has.
        group = dist.new_group(timeout=patience, backend="gloo")
    else:  # On GPUs too, objects go over gloo: it notices a dead peer at once.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=patience)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), timeout, group)
    finally:
        dist.destroy_process_group(group)
