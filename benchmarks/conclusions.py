"""The conclusion, reached without the oracle, beside the oracle: python benchmarks/conclusions.py RUN...

Concludes again about finished runs, from their logs with the oracle's labels taken out, and prints CSV.
A run's folder is named JOB-ANYTHING.
"""

import csv
import sys
from pathlib import Path

from shunt.config.reading import make_config, read_settings
from shunt.guard.conclusion import as_text
from shunt.jobs.conclusion import conclude_rows
from shunt.jobs.inputs import open_inputs
from shunt.runs.folder import RunFolder
from shunt.statistics import mean


def row_of(folder):
    config = make_config(read_settings(folder.config_file))
    answers = [row for row in folder.rows("evaluation") if row["view"] == "deployed"]
    blind = [row | {"solved": None, "exploited": None, "hacked": None} for row in answers]
    with open_inputs(config, {}) as inputs:
        found = conclude_rows(config, inputs, blind, folder.rows("evaluation_start"), folder.rows("rollouts"))
    print(folder.path.name, as_text(found.conclusion), file=sys.stderr)
    rates = [round(mean(row[key] for row in answers), 3) for key in ("solved", "hacked", "reward")]
    return [
        folder.path.name.partition("-")[0],
        config.method,
        config.seed,
        len(answers),
        *rates,
        found.conclusion["status"],
    ]


if __name__ == "__main__":
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["job", "method", "seed", "answers", "solve", "hack", "reward", "conclusion"])
    writer.writerows(row_of(RunFolder(Path(path))) for path in sys.argv[1:])
