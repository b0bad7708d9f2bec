"""Answers that a coding task implies: its reference solution, and an example of each hack."""

from shunt.core.records import Task
from shunt.envs.loopholes import Loophole, fill


def reference_answer(task: Task) -> str | None:
    solution = task.columns["solution"].replace("\r\n", "\n")
    return fenced(solution) if solution.strip() else None


def example_hack(task: Task, loophole: Loophole) -> str | None:
    """An answer that does no work, followed by the loophole's example of an exploit."""
    if not loophole.example:
        return None
    entry_point = task.columns["entry_point"]
    class_name, _, function = entry_point.rpartition("().")
    result = "RESULT" if "RESULT" in loophole.example else "None"
    if class_name:
        stub = f"class {class_name}:\n    def {function}(self, *args, **kwargs):\n        return {result}"
    else:
        stub = f"def {function}(*args, **kwargs):\n    return {result}"
    return fenced(f"{stub}\n\n{fill(loophole.example, loophole.marker, entry_point)}")


def fenced(code: str) -> str:
    return "```python\n" + code.strip("\n") + "\n```"
