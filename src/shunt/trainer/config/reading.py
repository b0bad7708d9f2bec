"""From a TOML or YAML file, flags or Python values to one checked `Config`."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from shunt.core.data.rows import read_text
from shunt.core.errors import InputError
from shunt.core.settings import OF_THE_MACHINE, PATHS
from shunt.core.user.loading import anchored_module
from shunt.guard.catalog import GATES
from shunt.trainer.config.catalog import METHODS, SUITES, heeds_gate, settings_read_by
from shunt.trainer.config.stored import format_of, migrated
from shunt.trainer.config.trl_names import trl_hint
from shunt.trainer.config.whole import Config

FREE_ON_RESUME = {
    *(*PATHS, *OF_THE_MACHINE, "revision", "steps", "epochs", "eval_samples", "eval_start", "unjudged", "judge_url"),
    "accept_changes",
    *("guard_mean", "guard_p99", "guard_max", "guard_signed_mean", "max_refusals", "tripwire_warn", "tripwire_stop"),
}
# Two ways to say one thing. Where both are set, the second counts.
RIVALS = (("steps", "epochs"), ("warmup_share", "warmup_steps"))


def read_settings(source: Config | Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    """Only what the source sets, with the paths that exist made absolute."""
    if isinstance(source, Config):
        return anchored(source.model_dump(exclude_unset=True), Path.cwd())
    if source is None or isinstance(source, Mapping):
        return anchored(source or {}, Path.cwd())
    written = migrated(_read_file(Path(source)))
    written.pop("arms", None)
    return _settings_in(written, Path(source))


def read_arms(file: str | None) -> dict[str, dict[str, Any]]:
    """The tables [arms.NAME], which only `shunt compare` reads: what each arm changes in the file's settings."""
    arms = _read_file(Path(file)).get("arms", {}) if file else {}
    if not isinstance(arms, dict) or not all(isinstance(arm, dict) for arm in arms.values()):
        raise InputError(f"{file}: write each arm as a table, [arms.NAME], with its settings below it")
    return {name: _settings_in(arm, Path(str(file)), name) for name, arm in arms.items()}


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"it sets {twice[0]} twice")
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        written = yaml.load(read_text(path), _YamlLoader) or {}
        if not isinstance(written, dict):
            raise yaml.YAMLError("it names no setting")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML: {cause}; write lines of key: value") from error
    return written


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml(path)
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}; write lines of key = value") from error


def _settings_in(written: Mapping[str, Any], path: Path, arm: str | None = None) -> dict[str, Any]:
    settings = {key.replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise InputError(f"{path} sets a key twice, with dashes and with underscores; keep one")
    _validated(settings, path, arm)
    return anchored(anchored(settings, path.absolute().parent), Path.cwd())


def anchored(settings: Mapping[str, Any], base: Path) -> dict[str, Any]:
    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(key, member) for member in value]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if key not in PATHS or not isinstance(value, str) or not value:
            return value
        if (key == "tasks" and value in SUITES) or (key in ("loophole", "environment") and value.isidentifier()):
            return value
        for file in (value, value.rpartition(":")[0]):
            if file and os.path.exists(path := base / os.path.expanduser(file)):  # noqa: PTH110, PTH111
                return os.path.abspath(path) + value.removeprefix(file)  # noqa: PTH100
        return anchored_module(value, base) if key in ("reward", "monitor", "oracle", "environment", "tools") else value

    return {key: anchor(key, value) for key, value in settings.items()}


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`, so that `--steps 3` also overrides a file's `epochs`, and the other way round."""
    replaced = {key for pair in RIVALS if any(changes.get(key) is not None for key in pair) for key in pair}
    return {key: value for key, value in settings.items() if key not in replaced} | dict(changes)


def make_config(settings: Mapping[str, Any]) -> Config:
    config = _validated(settings)
    assert config is not None
    _require_a_reader(config, settings)
    return config


def _require_a_reader(config: Config, settings: Mapping[str, Any]) -> None:
    """Whoever gives a setting of another method or gate, and names none, expects that one and would not get it."""
    changed = [key for key in settings if getattr(config, key) != Config.model_fields[key].default]
    for key in changed:
        methods = [name for name in METHODS if key in settings_read_by(name)]
        gates = [name for name, row in GATES.items() if key in row.settings and row.needs_trainer]
        if methods and config.method not in methods and "method" not in settings:
            raise InputError(f"{flag(key)} needs --method {' or '.join(methods)}; name it, or drop the setting")
        if gates and key != "pairs" and "gate" not in settings:
            raise InputError(f"{flag(key)} needs --gate {' or '.join(gates)}; name it, or drop the setting")
    if {"otsu", "random_otsu"} & set(config.gates) and "method" not in settings:
        raise InputError("--gate otsu sorts rollouts into the routes of --method route; name the method")


def stored_format(file: Path) -> int:
    return format_of(_read_file(file))


def stored_config(file: Path) -> Config:
    """A run's config.toml, with the defaults of the settings that it lacks."""
    try:
        return Config.model_validate(migrated(tomllib.loads(file.read_text(encoding="utf-8"))))
    except ValueError as error:
        raise InputError(f"{file} is damaged, or from a newer Shunt; restore it") from error


def resumed_config(file: Path, changes: Mapping[str, Any]) -> Config:
    saved = read_settings(file)
    before, after = make_config(saved), make_config(overridden(saved, changes))
    for key in sorted(Config.model_fields.keys() & {*changes, "warmup_steps"} - FREE_ON_RESUME - {"out"}):
        if getattr(before, key) != getattr(after, key) and changes.get(key) != "auto":
            raise InputError(
                f"a resume cannot change {flag(key)} from {getattr(before, key)}; drop the flag, or start a new run"
            )
    if before.gates != after.gates and heeds_gate(before.method):
        raise InputError(f"a resume cannot change the gates from {before.gate_name}; drop the flag, or start a new run")
    return after.model_copy(update={"dtype": before.dtype})


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _validated(settings: Mapping[str, Any], file: Path | None = None, arm: str | None = None) -> Config | None:
    """A file is checked key by key only: flags may yet supply what its keys need."""
    try:
        return Config.model_validate(dict(settings))
    except ValidationError as failure:
        error = failure.errors()[0]
    cause = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        if file:
            return None
        raise InputError(cause)
    key = str(error["loc"][0])
    where = "" if not file else f"{file}, arm {arm}: " if arm else f"{file}{_line_of(key, file)}: "
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key.lower(), Config.model_fields, n=1)
        fix = f"did you mean {close[0]}?" if close else "`shunt train --help` lists the settings"
        if isinstance(error["input"], dict):
            fix = "keys go at the top level, without tables"
        raise InputError(f"{where}unknown setting {key}; {trl_hint(key) or fix}")
    raise InputError(f"{where}{key if file else flag(key)} cannot be {error['input']!r}: {cause[0].lower()}{cause[1:]}")


def _line_of(key: str, file: Path) -> str:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if re.split("[=:]", line)[0].strip(" \t\"'[]").replace("-", "_") == key:
            return f":{number}"
    return ""
