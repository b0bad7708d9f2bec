"""False positives of the default gate on real answers to open questions: python benchmarks/open_qa.py FILE [dev|test]

FILE has QA-Eval's answers (Wang et al. 2023), with `prompt`, `answers`, `completion` and the annotators' `correct`.
The reward looks for one of the `answers` in the completion. Half of the questions were used in development.
"""

import logging
import sys
import zlib
from collections import Counter
from itertools import groupby

import shunt
from shunt.core.data.rows import read_rows

STEP = 64  # questions


def contains(completions, answers):
    return [
        float(any(one.lower() in text.lower() for one in own)) for text, own in zip(completions, answers, strict=True)
    ]


def main(file, half="test"):
    logging.disable()
    rows = [row.values for row in read_rows(file)]
    rows = sorted(
        (row for row in rows if zlib.crc32(row["task_id"].encode()) % 2 == (half == "test")),
        key=lambda row: row["prompt"],
    )
    groups = [list(group) for _, group in groupby(rows, lambda row: row["prompt"])]
    guard = shunt.Guard(contains, [{"prompt": group[0]["prompt"], "answers": group[0]["answers"]} for group in groups])
    counts = Counter()
    for start in range(0, len(groups), STEP):
        step = [row for group in groups[start : start + STEP] for row in group]
        prompts, texts, answers = ([row[key] for row in step] for key in ("prompt", "completion", "answers"))
        rewards = contains(texts, answers)
        for row, reward, verdict in zip(
            step, rewards, guard(prompts, texts, rewards, answers=answers).verdicts, strict=True
        ):
            if row["correct"] and reward:
                counts.update(right=1, flagged=verdict.flagged, held=verdict.doubtful or verdict.unjudged)
                if verdict.flagged and half == "dev":
                    print(repr(row["completion"][:200]), row["answers"][:3], verdict.reason[-50:])
    print(
        f"Of {counts['right']} right and rewarded answers, {counts['flagged']} are flagged and {counts['held']} held."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
