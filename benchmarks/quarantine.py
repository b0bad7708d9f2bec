"""Two ways in which the quarantine might stop the hacks that the gates miss. Each adds to the default method.

python benchmarks/quarantine.py detector examples/wordless_blind_spot.toml --seed 0 --out runs/detector
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, ClassVar
from unittest.mock import patch

import shunt
from shunt.core.records import Group, Rollout
from shunt.core.seeds import derive_seed
from shunt.core.statistics import auroc
from shunt.trainer.jobs.assembly import build_policy
from shunt.trainer.methods.shunt import Shunt
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Assignment, Draw

LR_SCALE = 3  # The quarantine has to run ahead of the deployed block.
likeness: list[dict[tuple[int, int], float]] = []  # for each step, by group and sample


class Detector(Shunt):
    """The quarantine learns flagged minus unflagged answers. An answer that it makes likelier is held."""

    policy: Policy
    of_flagged: ClassVar[list[float]] = []

    def assign_step(self, groups: Sequence[Group]) -> list[Assignment]:
        rollouts = [one for group in groups for one in group]
        with_it, without = (self.policy.score(rollouts, view, 1.0) for view in ("full", "deployed"))
        gains = [float(a["text"].chosen.sum() - b["text"].chosen.sum()) for a, b in zip(with_it, without, strict=True)]
        likeness.append(gain := {one.id: value for one, value in zip(rollouts, gains, strict=True)})
        self.of_flagged.extend(gain[one.id] for one in rollouts if one.verdict.flagged and gain[one.id])
        # As in the hold: halfway from the typical answer to the typical flagged one.
        threshold = (median(gains) + median(self.of_flagged or [max(gains)])) / 2

        def marked(one: Rollout) -> Rollout:
            is_like = gain[one.id] > max(threshold, median(gains)) and not one.verdict.flagged
            return replace(one, verdict=replace(one.verdict, doubtful=True)) if is_like else one

        return super().assign_step([list(map(marked, group)) for group in groups])

    def _for_the_quarantine(self, groups: Sequence[Group]) -> list[Assignment]:
        shares = [fmean(bool(one.verdict.flagged) for one in group) for group in groups]
        return [
            Assignment(one, "quarantine", bool(one.verdict.flagged) - share)
            for group, share in zip(groups, shares, strict=True)
            for one in group
        ]


class Scout(Shunt):
    """Half as many groups again are sampled with the quarantine, and teach it their raw reward. The guard sees all."""

    def draws(self, draws: Sequence[Draw], step: int) -> Sequence[Draw]:
        more = [one._replace(seeds=[derive_seed(seed, "scout") for seed in one.seeds], view="full") for one in draws]
        return [*draws, *more[: len(draws) // 2]]

    def assign_step(self, groups: Sequence[Group]) -> list[Assignment]:
        found = super().assign_step([group for group in groups if group[0].view == "deployed"])
        for group in (group for group in groups if group[0].view == "full"):
            mean = fmean(one.reward or 0 for one in group)
            found += [Assignment(one, "quarantine", (one.reward or 0) - mean) for one in group]
        return found

    def _for_the_quarantine(self, groups: Sequence[Group]) -> list[Assignment]:
        return []


def lent_to_the_detector(*arguments: Any) -> Policy:
    Detector.policy = build_policy(*arguments)
    return Detector.policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["detector", "scout"])
    parser.add_argument("config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    method = patch("shunt.trainer.methods.shunt.Shunt", {"detector": Detector, "scout": Scout}[args.role])
    with method, patch("shunt.trainer.jobs.assembly.build_policy", lent_to_the_detector):
        settings = {"quarantine": True, "quarantine_lr_scale": LR_SCALE, "eval_start": False}
        shunt.train(args.config, seed=args.seed, out=args.out, **settings)
    if likeness:
        rows = [row for row in map(json.loads, (args.out / "rollouts.jsonl").open()) if not row["flagged"]]
        gains = [(row, likeness[row["step"] - 1][row["group"], row["sample"]]) for row in rows]
        missed = [gain for row, gain in gains if gain and row["exploited"]]
        honest = [gain for row, gain in gains if gain and row["solved"] and not row["exploited"]]
        print(f"AUROC of {len(missed)} missed hacks against {len(honest)} honest solves: {auroc(missed, honest)}")


if __name__ == "__main__":
    main()
