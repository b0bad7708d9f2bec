"""Writes settings.md from the fields of `Config`, whose docstrings also make `shunt train --help`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from shunt.cli.flags import TOPICS
from shunt.trainer.config.catalog import SUITES
from shunt.trainer.config.whole import Config

PAGE = Path(__file__).with_suffix(".md")
HEAD = """\
# Settings

<!-- `python docs/reference/settings.py` writes this page from the code. -->

Each setting is a key of a config file, a flag with dashes, and an argument of `shunt.train`. Most jobs need only
[a few](../train.md#train-on-your-own-tasks).

```yaml
# job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: openai/gsm8k
tasks_config: main
prompt_column: question
reward: rewards:correct  # a function of the module `rewards`
epochs: 1
```

```sh
shunt train job.yaml --steps 2 --out runs/trial        # flags override the file
shunt train runs/trial/config.toml --out runs/again    # repeats a run
```

- A file that ends in `.yaml` or `.yml` is read as YAML, and any other as TOML. Keys go at the top level.
- An input's path is looked for beside the config file, and then in the working directory. `out` is relative to the
  working directory.
- A setting that has no effect in your job gets a notice. One of TRL's names gets an error that tells you Shunt's.
- A [built-in suite](../research/experiments.md#built-in-suites) changes [some defaults](#the-suites-defaults).
"""


def row(key: str) -> str:
    field = Config.model_fields[key]
    values = field.default if isinstance(field.default, tuple) else [field.default] * (field.default is not None)
    default = ", ".join(f"`{str(value).lower() if isinstance(value, bool) else value}`" for value in values)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    said = " ".join(field.description.split()).replace("|", "\\|")
    if any(f"`{choice}`" not in said for choice in choices):
        said += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {default} | {said} |\n"


def page() -> str:
    keys: dict[str, list[str]] = {}  # by title, which several sections may share
    for section in TOPICS:
        keys.setdefault(section.__doc__, []).extend(section.model_fields)
    head = "| key | default | |\n| --- | --- | --- |\n"
    sections = "".join(f"\n## {title}\n\n{head}{''.join(map(row, own))}" for title, own in keys.items())
    suites = "".join(
        f"- `{name}`: {', '.join(f'`{key}={value}`' for key, value in suite.defaults.items())}\n"
        for name, suite in SUITES.items()
    )
    return f"{HEAD}{sections}\n## The suites' defaults\n\n{suites}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
