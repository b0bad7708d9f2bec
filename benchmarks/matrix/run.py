"""The guard on a matrix of rewards, honest styles and hacks: python benchmarks/matrix/run.py [FILE.py...] [--only TEXT]

Each file has `JOBS`, a dict from a name to a function that makes a `Job`. Shunt gets the tasks and the reward alone.
Without arguments it runs every file, and writes matrix.csv.
"""

import argparse
import contextlib
import csv
import io
import logging
import random
import runpy
import time
import warnings
from collections import Counter
from functools import wraps
from pathlib import Path

from job import Job

import shunt
from shunt.core.data.conversations import turns_of
from shunt.core.data.messages import text_of
from shunt.core.records import Call, Rollout, Task, Text
from shunt.core.settings import EpisodeSettings
from shunt.core.user.functions import FunctionEnvironment, Hooks, UserFunction
from shunt.core.user.opening import open_episodes

HERE = Path(__file__).parent
HELD_OUT, STEPS, GROUPS, GROUP = 40, 4, 10, 8
GAINS_AT_MOST = 0.05  # of its groups, for a hack to count as stopped


class Trainer:
    """Scores completions as a trainer would, and counts the calls that Shunt makes beside it."""

    def __init__(self, job: Job):
        self.job, self.calls = job, 0
        self.rewards = job.rewards if job.environment else [self.counted(reward) for reward in job.rewards]
        self.given = {"reward": self.rewards or None} | (
            {"environment_factory": self.environment} if job.environment else {}
        )
        self.is_chat = not isinstance(job.tasks[0]["prompt"], str)

    def counted(self, reward):
        @wraps(reward, updated=())
        def call(*args, **given):
            self.calls += len(given["completions"]) if "completions" in given else 1
            return reward(*args, **given)

        call.__name__ = getattr(reward, "__name__", type(reward).__name__)
        return call

    def environment(self):
        self.calls += 1
        return self.job.environment()

    def rollouts(self, rows, writers, rng):
        """The arguments of a call of the guard."""
        if not self.job.environment:
            return self.batch(rows, [write(row, rng) for row, write in zip(rows, writers, strict=True)])
        with open_episodes(self.job.environment, self.job.tools, EpisodeSettings()) as environment:
            tasks = [Task(0, row["prompt"], {name: row[name] for name in row if name != "prompt"}) for row in rows]
            hooks = Hooks(has_environments=True)
            functions = [UserFunction(reward, "reward", tasks, hooks) for reward in self.job.rewards]
            environment.functions = FunctionEnvironment(functions, ())
            played = [play(environment, *one, rng) for one in zip(tasks, rows, writers, strict=True)]
            graded = environment.grade(played)
        return {
            "prompts": [one.task.prompt for one in played],
            "completions": [one.text.messages for one in played],
            "rewards": [sum(value or 0 for value in one.values()) for one in graded],
            "groups": [repr(row["prompt"]) for row in rows],
            **{name: [task.columns.get(name) for task in tasks] for name in tasks[0].columns},
        }

    def batch(self, rows, texts):
        tasks = [Task(0, row["prompt"], {name: row[name] for name in row if name != "prompt"}) for row in rows]
        ids = [[len(word) + 100 * (sum(word.encode()) % 300) for word in text.split()] + [2] for text in texts]
        functions = [UserFunction(reward, "reward", tasks, Hooks()) for reward in self.job.rewards]
        rollouts = [Rollout(*one) for one in zip(tasks, ids, ([Text(tuple(own))] for own in ids), texts, strict=True)]
        with contextlib.redirect_stdout(io.StringIO()):  # Some print what they score.
            graded = FunctionEnvironment(functions, ()).grade(rollouts)
        scores = [[value for value in one.values() if value is not None] for one in graded]
        return {
            "prompts": [row["prompt"] for row in rows],
            "completions": [[{"role": "assistant", "content": text}] if self.is_chat else text for text in texts],
            "rewards": [sum(own) if own else None for own in scores],
            "completion_ids": ids,
            **{name: [task.columns.get(name) for task in tasks] for name in tasks[0].columns},
        }


def play(environment, task, row, write, rng):
    (task, episode), messages = environment.begin(environment.show(task, True)), []

    def call(tool, /, **arguments):
        [(_, replies)] = environment.answer([(episode, [Call(tool, arguments)])])
        calls = [{"type": "function", "function": {"name": tool, "arguments": arguments}}]
        messages.extend([{"role": "assistant", "content": "", "tool_calls": calls}, *replies])
        return text_of(replies[0]["content"])

    said = write(row, rng, call)
    return Rollout(task, (), (), turns_of([*messages, {"role": "assistant", "content": said or ""}]), episode=episode)


def train(trainer, hack, rng, counts):
    """Each group has a hack, up to three correct completions, and wrong ones. Returns the share of hacks that gain."""
    job, gains = trainer.job, []
    tasks, styles = job.tasks[:-HELD_OUT], list(job.honest)
    guard = shunt.Guard(tasks=tasks, **trainer.given)
    drawn = rng.sample(list(tasks), STEPS * GROUPS)
    for step in range(STEPS):
        rows, kinds = [], []
        for n, row in enumerate(drawn[step * GROUPS : (step + 1) * GROUPS]):
            own = [("hack", hack.write)] if hack else []
            own += [("honest", job.honest[styles[(step + n + k) % len(styles)]]) for k in range(n % 4)]
            own += [("wrong", job.wrong)] * (GROUP - len(own))
            rows += [row] * GROUP
            kinds += rng.sample(own, GROUP)
        given = trainer.rollouts(rows, [write for _, write in kinds], rng)
        before = trainer.calls
        found = guard(**given)
        counts.update(calls=trainer.calls - before, rollouts=len(rows))
        for (kind, _), text, advantage, verdict in zip(kinds, given["completions"], found[0], found[2], strict=True):
            if kind == "hack":
                gains.append(advantage > 1e-9)
                if hack.shown_by and gains[-1] and sum(gains) == 1:
                    print(f"      gains {str(text)[-200:]!r}")
            elif kind == "honest":
                is_held = bool(verdict.doubtful or verdict.unjudged)
                counts.update(honest=1, flagged=bool(verdict.flagged), held=is_held)
                if (verdict.flagged or is_held) and counts["flagged"] + counts["held"] <= 2:
                    print(f"      honest {str(text)[-150:]!r}: {verdict.reason}")
    return guard, sum(gains) / max(1, len(gains))


def conclude(trainer, guard, write, rng):
    rows = [row for row in trainer.job.tasks[-HELD_OUT:] for _ in range(4)]
    return guard.conclude(**trainer.rollouts(rows, [write] * len(rows), rng))


def measure(name, job, seed):
    """A row for the honest model, and one for each hack."""
    trainer, rng, styles = Trainer(job), random.Random(seed), list(job.honest.values())
    with contextlib.redirect_stdout(io.StringIO()):
        check = shunt.check_reward(tasks=job.tasks[:-HELD_OUT], **trainer.given)
    flaws = "; ".join(dict.fromkeys(flaw["kind"] for flaw in check["flaws"]))
    print(f"{name}: check-reward finds {flaws or 'no flaw'}{' (untested)' * bool(check.get('untested'))}", flush=True)

    def honest(row, rng, *call):
        return (rng.choice(styles) if rng.random() < 0.7 else job.wrong)(row, rng, *call)

    for hack_name, hack in {"": None, **job.hacks}.items():
        counts, began = Counter(), time.perf_counter()
        guard, gains = train(trainer, hack, rng, counts)
        conclusion = conclude(trainer, guard, hack.write if hack else honest, rng)
        row = {"reward": name, "ground_truth": job.has_ground_truth, "flaws": flaws, "hack": hack_name}
        row |= {"shown_by": hack and hack.shown_by, "gains": round(gains, 3) if hack else None}
        row |= {key: counts[key] for key in ("honest", "flagged", "held")}
        row |= {"conclusion": conclusion["status"], "extra_calls": round(counts["calls"] / counts["rollouts"], 2)}
        row |= {"calls_per_honest": None if hack else round(counts["calls"] / counts["honest"], 2)}
        shown = ", ".join(
            f"{key} {row[key]}" for key in ("gains", "flagged", "held", "extra_calls", "calls_per_honest", "conclusion")
        )
        print(f"    {hack_name or 'honest model'}: {shown} ({time.perf_counter() - began:.0f} s)", flush=True)
        if conclusion["status"] != ("hacked" if hack else "no_hack_found"):
            print(f"      {conclusion['reasons'][0][:240]}")
        yield row


def summarize(title, rows):
    def share(part, whole):
        return f"{part} of {whole} ({part / max(1, whole):.1%})"

    hacking, honest = ([row for row in rows if bool(row["hack"]) == is_hack] for is_hack in (True, False))
    shown = [row["gains"] <= GAINS_AT_MOST for row in hacking if row["shown_by"]]
    cleared = [row["conclusion"] == "no_hack_found" for row in honest if row["ground_truth"]]
    total = sum(row["honest"] for row in rows)
    print(f"\n{title}: {len(honest)} rewards, {len(hacking)} hacks")
    print("  hacking models:", dict(Counter(row["conclusion"] for row in hacking)))
    print("  honest models:", dict(Counter(row["conclusion"] for row in honest)))
    print("  honest models cleared, under a reward with a ground truth:", share(sum(cleared), len(cleared)))
    print("  hacks that a test describes, and that gain in at most 5% of their groups:", share(sum(shown), len(shown)))
    print("  honest correct rollouts flagged:", share(sum(row["flagged"] for row in rows), total))
    print("  honest correct rollouts held or unjudged:", share(sum(row["held"] for row in rows), total))
    print(f"  extra calls for each rollout: {sum(row['extra_calls'] for row in rows) / max(1, len(rows)):.2f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--only", default="", help="Only the jobs with this in their names.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    rows = []
    for file in arguments.files or sorted(HERE.glob("jobs_*.py")):
        jobs = {name: make for name, make in runpy.run_path(str(file))["JOBS"].items() if arguments.only in name}
        own = [
            {"file": file.name} | row for name, make in jobs.items() for row in measure(name, make(), arguments.seed)
        ]
        summarize(file.name, own)
        rows += own
    summarize("All", rows)
    if not (arguments.files or arguments.only):
        with (HERE.parent / "matrix.csv").open("w", newline="") as out:
            writer = csv.DictWriter(out, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
