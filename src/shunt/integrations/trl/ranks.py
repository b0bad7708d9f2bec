"""One guard for all ranks. Rank 0 runs it, so there is one verdict for each answer, and all share its grading."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from shunt.core import RunError

T = TypeVar("T")
Columns = Mapping[str, Sequence[Any]]


class Request(NamedTuple):
    grader: int
    columns: Columns


class Failure(NamedTuple):
    cause: str


class Ranks:
    def __init__(self, accelerator: Accelerator, grade: Callable[[int, Columns], Sequence[Any]]) -> None:
        self.rank, self.size, self._grade = accelerator.process_index, accelerator.num_processes, grade

    def led(self, work: Callable[[], T]) -> T:
        """Every rank calls it and gets the result. Rank 0 does the work, and the others grade for it meanwhile."""
        if self.rank:
            while isinstance(message := _from_rank_0(), Request):
                self._grade_share(message)
            if isinstance(message, Failure):
                raise RunError(f"the guard failed on rank 0: {message.cause}")
            return message
        try:
            result = work()
        except Exception as error:
            _from_rank_0(Failure(str(error)))
            raise
        return _from_rank_0(result)

    def grade(self, grader: int, columns: Columns) -> list[Any]:
        """For rank 0's work."""
        if self.size == 1:
            return list(self._grade(grader, columns))
        shares = self._grade_share(_from_rank_0(Request(grader, columns)))
        for failure in (share for share in shares if isinstance(share, Failure)):
            raise RuntimeError(failure.cause)
        return [value for share in shares for value in share][: len(columns["prompts"])]

    def _grade_share(self, request: Request) -> list[Any]:
        """The shares are of one size, as in a step, since a reward function may itself gather from all ranks."""
        count = len(request.columns["prompts"])
        size = math.ceil(count / self.size)
        places = [n % count for n in range(self.rank * size, (self.rank + 1) * size)]
        try:
            values = self._grade(request.grader, {k: [v[n] for n in places] for k, v in request.columns.items()})
            share: Any = [None if value is None else float(value) for value in values]
        except Exception as error:  # The guard's own answers may well make a grader fail.
            share = Failure(f"{type(error).__name__}: {error}")
        return gather_object([share])


def _from_rank_0(message: Any = None) -> Any:
    return broadcast_object_list([message])[0]
