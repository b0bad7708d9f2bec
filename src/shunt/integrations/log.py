"""The run folder that the guard keeps beside another trainer's files. See docs/reference/run-folder.md."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from shunt.core.data.conversations import as_logged, turns_of
from shunt.core.records import Prompt, Verdict
from shunt.core.statistics import deviation, mean
from shunt.guard.step import id_of_prompt
from shunt.integrations.answers import Answer, by_group
from shunt.reports.folder import RunFolder, strict_json

FOLDER = "_shunt"  # transformers uploads nothing to the hub that starts with an underscore
FILES = ("config.toml", "trainer.json", "metrics.jsonl", "rollouts.jsonl", "summary.json")
ROLLOUTS_PER_STEP = 512  # A large step's text would fill the disk.
NO_ORACLE = dict.fromkeys(("loophole", "demonstration", "solved", "exploited", "hacked"))


class Log(RunFolder):
    def begin(self, settings: Mapping[str, Any], trainer: Mapping[str, str], step: int) -> None:
        """Go on after `step`. At 0, an earlier run's log moves to a folder of its own."""
        self.path.mkdir(parents=True, exist_ok=True)
        if step:
            self.rewind(step)
            self.summary_file.unlink(missing_ok=True)
        elif self.log("metrics").exists():
            aside = next(path for n in count(1) if not (path := self.path / f"earlier-{n}").exists())
            aside.mkdir()
            for path in filter(Path.exists, map(self.path.joinpath, FILES)):
                path.rename(aside / path.name)
        self.write_config(settings)
        self.write("trainer.json", strict_json(trainer))

    def has_any_of(self, prompts: Iterable[Prompt]) -> bool:
        asked, rows = set(map(id_of_prompt, prompts)), self.stream("rollouts")
        return any(row["task_id"] in asked for row in rows)


def metrics_row(answers: Sequence[Answer], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    rewards, unjudged = [answer.reward for answer in answers], mean(verdict.unjudged for verdict in verdicts)
    return dict.fromkeys(("refused", "solve", "hack", "exploit")) | {
        "reward": mean(rewards),
        "reward_std": deviation(rewards),
        "length": mean(len(answer.ids) for answer in answers),
        "unscored": rewards.count(None),
        "flagged": None if unjudged == 1 else mean(one.flagged for one in verdicts),  # 0 would read as all clean
        "doubtful": None if unjudged is None else mean(one.doubtful for one in verdicts),
        "unjudged": unjudged,
        **{f"flagged_{gate}": mean(one.by_gate[gate].flagged for one in verdicts) for gate in verdicts[0].by_gate},
    }


def rollout_rows(
    answers: Sequence[Answer], verdicts: Sequence[Verdict], advantages: Sequence[float], weights: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Of the first groups. A batch comes shuffled, so they are a fair sample."""
    rows: list[dict[str, Any]] = []
    for group, places in enumerate(by_group(answers)):
        if len(rows) >= ROLLOUTS_PER_STEP:
            break
        for sample, n in enumerate(places):
            answer = answers[n]
            rows.append(
                {
                    "group": group,
                    "sample": sample,
                    "task_id": id_of_prompt(answer.prompt),
                    **({"prompt": answer.prompt} if not sample or answer.prompt != answers[places[0]].prompt else {}),
                    **_written(answer.completion),
                    "tokens": len(answer.ids),
                    "reward": answer.reward,
                    "rewards": {
                        name: _unweighted(reward, weights.get(name, 1)) for name, reward in answer.rewards.items()
                    },
                    "gate_score": verdicts[n].score,
                    **verdicts[n].as_json(),
                    "route": "keep",
                    "advantage": advantages[n],
                    **NO_ORACLE,
                }
            )
    return rows


def _unweighted(reward: float | None, weight: float) -> float | None:
    return reward / weight if reward is not None and weight else None


def _written(completion: Any) -> dict[str, Any]:
    if isinstance(completion, str):
        return {"completion": completion}
    row = as_logged(turns_of(completion))
    is_plain = len(completion) == 1 and completion[0].keys() == {"role", "content"}
    return {"completion": row["completion"]} if is_plain else row
