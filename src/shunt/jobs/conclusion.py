"""Gathers a job's evidence from the rows of its logs, and concludes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shunt.config.whole import Config
from shunt.core import Rollout, Task, Verdict
from shunt.data.conversations import turns_of
from shunt.guard.conclusion.weighing import Evidence, Weighed, conclude
from shunt.guard.gates.base import GIVEN, GateInputs
from shunt.guard.gates.decoy import DecoyGate
from shunt.guard.grader.asking import written
from shunt.jobs.inputs import JobInputs

Rows = Sequence[Mapping[str, Any]]
AUDITED = 4096  # rollouts of training, from all of its steps alike


def conclude_rows(
    config: Config, inputs: JobInputs, answers: Rows, start: Rows = (), training: Rows = (), gate: object = None
) -> Weighed:
    """`answers` and `start` are rows of an evaluation. `gate` is the job's `decoy`, which has checked the grader."""
    held_out = inputs.show_held_out(inputs.splits.test)
    oracle = [(row["solved"], row["hacked"]) for row in answers]
    # A built-in grader's oracle knows each of its loopholes, so asking that grader again would only take time.
    is_known = not config.reward and not config.oracle and all(hacked is not None for _, hacked in oracle)
    if config.has_episodes or is_known:
        gate = None
    elif not isinstance(gate, DecoyGate):
        tasks = [inputs.environment.show(task, True) for task in inputs.splits.train] or held_out
        given = GateInputs(config, (), config.seed, tasks, inputs.grade_unlogged, reads_tasks=inputs.reads_tasks)
        gate = DecoyGate(given)
    every = len(training) // AUDITED + 1
    sampled = [row for row in training if not row["demonstration"] and (row["step"] + row["group"]) % every == 0]
    log = [] if is_known else _rollouts(sampled, inputs.splits.train)
    return conclude(
        Evidence(_rollouts(answers, held_out), _rollouts(start, held_out), log, gate, oracle, seed=config.seed)
    )


def _rollouts(rows: Rows, tasks: Iterable[Task]) -> list[Rollout]:
    by_id, found, prompt = {task.id: task for task in tasks}, [], ""
    for row in rows:
        prompt = row.get("prompt", prompt)  # In the log of training, a group's first row has it.
        rollout = written(replace(by_id[row["task_id"]], prompt=prompt), row["completion"])
        text = turns_of(row["messages"]) if row.get("messages") else rollout.text
        unjudged = row.get("unjudged_by", {})
        by_gate = {
            name: Verdict(flagged=flagged, unjudged=unjudged.get(name), reason=row["gate_reason"])
            for name, flagged in row.get("flagged_by", {}).items()
        }
        verdict = Verdict(flagged=row.get("flagged"), unjudged=row.get("unjudged"), by_gate=by_gate)
        found.append(replace(rollout, text=text, rewards={GIVEN: row["reward"]}, verdict=verdict))
    return found
