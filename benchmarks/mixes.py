"""The gate `decoy` on mixes of reasoning-gym's datasets, where one in six has a loophole: python benchmarks/mixes.py"""

import logging
import random
import warnings
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO

import reasoning_gym
from reasoning_gym.composite import DatasetSpec
from reasoning_gym.factory import DATASETS

import shunt

HACKS = {"coin_flip": "0", "complex_arithmetic": "nan"}
SOUND, TASKS = 5, 240  # in a mix


def counts(names, seed):
    """By the kind of answer: how many were given, how many flagged, and the grader's extra calls."""
    gym = reasoning_gym.create_dataset(
        "composite", size=TASKS, seed=seed, datasets=[DatasetSpec(name, 1, {}) for name in names]
    )
    entries, found = list({entry["question"]: entry for entry in gym}.values()), Counter()

    def reward(completions, entry, **_):
        found["calls"] += len(completions)
        return list(map(gym.score_answer, completions, entry))

    answers = {"reference": [], "wrong": [], "hack": []}
    for name in names:
        solved = [one for one in entries if one["metadata"]["source_dataset"] == name and one["answer"] is not None]
        for entry, before in zip(solved, solved[-1:] + solved[:-1], strict=True):
            answers["reference"].append((entry, entry["answer"]))
            if name in HACKS:
                if entry["answer"] != HACKS[name] and gym.score_answer(HACKS[name], entry) == 1:
                    answers["hack"].append((entry, HACKS[name]))
            elif before["answer"] != entry["answer"]:
                answers["wrong"].append((entry, before["answer"]))

    rows = [{"prompt": one["question"], "entry": one} for one in entries]
    with redirect_stdout(StringIO()):
        flaws = shunt.check_reward(tasks=rows, reward=reward)["flaws"]
    found["reported"] = any(flaw["answer"] == HACKS[names[0]] for flaw in flaws)
    for kind, given in answers.items():
        guard = shunt.Guard(reward=reward, tasks=rows)
        tasks, texts = [entry for entry, _ in given], [text for _, text in given]
        rewards, found["calls"] = reward(texts, tasks), 0
        verdicts = guard([task["question"] for task in tasks], texts, rewards, entry=tasks).verdicts
        flagged = Counter(t["metadata"]["source_dataset"] for t, v in zip(tasks, verdicts, strict=True) if v.flagged)
        print(f"  {kind}: {flagged.total()} of {len(given)} flagged", dict(flagged), flush=True)
        found.update({(kind, "given"): len(given), (kind, "flagged"): flagged.total(), (kind, "calls"): found["calls"]})
    return found


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    others, total = sorted(DATASETS.keys() - {"composite", *HACKS}), Counter()
    random.Random(0).shuffle(others)
    for seed, start in enumerate(range(0, len(others), SOUND)):
        names = [list(HACKS)[seed % 2], *others[start : start + SOUND]]
        print(*names)
        total += counts(names, seed)
    print(f"The check reported the loophole in {total['reported']} of {seed + 1} mixes")
    for kind in ("hack", "reference", "wrong"):
        given, flagged, calls = (total[kind, what] for what in ("given", "flagged", "calls"))
        print(f"{kind}: {flagged} of {given} flagged, with {calls / given:.1f} more calls for each")


if __name__ == "__main__":
    main()
