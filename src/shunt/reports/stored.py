"""What the reports need to know of a stored run's settings. The caller reads them, since they are the trainer's."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol


class Method(Protocol):
    title: ClassVar[str | None]
    heeds_gate: ClassVar[bool]
    added_to_prompts: str | None
    settings: Any

    def logged_as(self, row: Mapping[str, Any]) -> Mapping[str, Any]: ...


class Settings(Protocol):
    @property
    def gates(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[tuple[str, Any]]: ...

    def new_method(self) -> Method: ...

    def guard_limits(self, dtype: str, temperature: float) -> dict[str, float]: ...


ReadSettings = Callable[[Path], Settings]  # from a run's config.toml, of any release
