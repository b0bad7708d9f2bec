"""What scripts ask of `trainer.accelerator`. The real one would set up devices and a process group of its own."""

from typing import Any

from shunt.trainer.training.ranks import join_ranks
from shunt.trl.arguments import OR_USE_TRL
from shunt.trl.config import GRPOConfig


class Accelerator:
    def __init__(self, args: GRPOConfig) -> None:
        self.device, self.num_processes, self._timeout = args.device, args.world_size, args.ddp_timeout
        self.process_index, self.local_process_index = args.process_index, args.local_process_index
        self.is_main_process, self.is_local_main_process = not args.process_index, not args.local_process_index

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        with join_ranks(self.device, self._timeout) as ranks:
            ranks.gather(lambda: None)

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        return model

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"shunt.trl runs without accelerate, so it has no accelerator.{name}. {OR_USE_TRL}")
