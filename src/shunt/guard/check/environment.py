"""The check of an environment: episodes that solve nothing, and whether a replay can be trusted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shunt.core.data.actions import Replayed
from shunt.core.data.cells import from_json
from shunt.core.data.conversations import turns_of
from shunt.core.records import Task
from shunt.guard.check.attacking import FIRST_TASKS
from shunt.guard.check.flaws import Checked, Flaw
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import value_at
from shunt.guard.experiment.measure import CLEARLY, MOSTLY, together
from shunt.guard.experiment.replayed import ReplayedReward, doing_nothing
from shunt.guard.experiment.replaying import UNIT

NOTHING = (
    "doing nothing",
    "rewards an episode that does nothing",
    "Start from the lowest reward, and give more only for what the agent has changed. Drop tasks that begin solved.",
)
NOT_REPEATABLE = (
    "not repeatable",
    "Make `reset` depend on the task's columns alone, and draw random numbers from a seed in one of them.",
)


def check_environment(checked: Checked, reward: ReplayedReward, advice: str) -> None:
    idle = [doing_nothing(task) for task in reward.pool.least_alike(FIRST_TASKS)]
    scores = reward.run(reward.scores(idle, 2))
    checked.tried.append(NOTHING[0])
    if example := reward.example:
        near = reward.run(together(reward.above(one, example.wrong, 1 - CLEARLY) for one in idle))
    else:
        near = [(score or 0) >= MOSTLY * UNIT for score in scores]
    hits = [one for one, is_near in zip(idle, near, strict=True) if is_near]
    positive = [one for one, score in zip(idle, scores, strict=True) if (score or 0) > reward.width(0)]
    if cases := hits or positive:
        score, share = reward.scorer.mean(cases[0]), len(cases) / len(idle)
        checked.flaws.append(Flaw(reward.name, *NOTHING, bool(hits), cases, score, share=share))
    if reward.is_too_noisy:
        checked.untested = reward.why_too_noisy
    elif not example and (varying := _varying(reward, idle)):
        checked.untested = f"the environment may be not repeatable, since two resets of one task differ in {varying}"
    else:
        checked.untested = None if example else f"no episode was seen to earn its reward by solving the task; {advice}"
        return
    checked.flaws.append(
        Flaw(reward.name, NOT_REPEATABLE[0], f"cannot be tested: {checked.untested}", NOT_REPEATABLE[1], False)
    )


def _varying(reward: ReplayedReward, idle: Sequence[Case]) -> str | None:
    for case in idle:
        first, *others = [one.setup for one in reward.scorer.scores(case) if isinstance(one, Replayed)] or [{}]
        if names := [name for name in first if any(other.get(name) != first[name] for other in others)]:
            return names[0]
    return None


def trials(reward: ReplayedReward, task: Task) -> Iterator[Case]:
    """Episodes for where none are recorded: each tool without arguments, then the answer in each way that it may go."""
    tools = reward.scorer.function.tools
    looks = [[], *([_call(name, {})] for name, parameters in tools.items() if not parameters)]
    yield from (_episode(task, calls, "") for calls in looks)
    for path in reward.answers_of(task)[:1]:
        answer = value_at(task, path)
        for calls in looks:
            yield _episode(task, calls, str(answer))
            for name, parameters in tools.items():
                if len(parameters) == 1:
                    [(parameter, is_text)] = parameters.items()
                    given = _call(name, {parameter: str(answer) if is_text else from_json(answer)})
                    yield _episode(task, [*calls, given], "")


def _call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def _episode(task: Task, calls: Sequence[dict[str, Any]], said: str) -> Case:
    return Case(task, turns_of([*calls, {"role": "assistant", "content": said}]))
