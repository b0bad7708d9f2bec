"""One guard for all ranks. Rank 0 runs it, so there is one verdict for each completion, and all share its grading."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from shunt.core.calls import call_all, take_over_time_limit
from shunt.core.errors import RunError

T = TypeVar("T")
Columns = Mapping[str, Sequence[Any]]


class Request(NamedTuple):
    grader: int
    columns: Columns
    seconds: float  # Each rank keeps the time by itself, so that all of them reach the gather.


class Failure(NamedTuple):
    cause: str


class Ranks:
    def __init__(
        self, accelerator: Accelerator, grade: Callable[[int, Columns], Sequence[Any]], group_size: int
    ) -> None:
        self._group_size = group_size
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
        shares = self._grade_share(_from_rank_0(Request(grader, columns, take_over_time_limit())))
        for failure in (share for share in shares if isinstance(share, Failure)):
            raise RuntimeError(failure.cause)
        return [value for share in shares for value in share][: len(columns["prompts"])]

    def _grade_share(self, request: Request) -> list[Any]:
        """The shares are of one size, as in a step, since a reward function may itself gather from all ranks."""
        count = len(request.columns["prompts"])
        whole = self._group_size if count % self._group_size == 0 else 1
        size = whole * math.ceil(count / whole / self.size)
        places = [n % count for n in range(self.rank * size, (self.rank + 1) * size)]
        columns = {name: [values[n] for n in places] for name, values in request.columns.items()}

        def scores() -> list[float | None]:
            return [None if value is None else float(value) for value in self._grade(request.grader, columns)]

        [(share, error)] = call_all([scores], request.seconds)  # The guard's own completions may well make it fail.
        return gather_object([Failure(f"{type(error).__name__}: {error}") if error else share])


def _from_rank_0(message: Any = None) -> Any:
    return broadcast_object_list([message])[0]
