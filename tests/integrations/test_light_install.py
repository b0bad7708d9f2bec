"""Without the extra `train`. `.ci/test-install` tries the real install."""

import sys
import tomllib
from pathlib import Path

import pytest

import shunt
from shunt.cli.main import main
from shunt.core import extras

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def light(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    extras.lacking.cache_clear()
    yield
    extras.lacking.cache_clear()


def test_only_the_extra_brings_torch_and_transformers():
    wanted = [one.partition(",")[0] for one in PROJECT["optional-dependencies"]["train"]]
    assert wanted == [f"{name}>={version}" for name, version in extras.OLDEST.items()]
    assert not any(one.startswith(tuple(extras.OLDEST)) for one in PROJECT["dependencies"])


@pytest.mark.parametrize("command", [["train"], ["demo"], ["export", "run"], ["audit", "some/model"]], ids=str)
def test_a_command_that_needs_a_model_names_the_extra_and_writes_nothing(command, light, tmp_path, capsys):
    assert main([*command, "--out", str(tmp_path / "out")]) == 2
    assert "pip install '.[train]'" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_so_does_python(light):
    with pytest.raises(ImportError, match=r"shunt\.train needs the extra `train`"):
        shunt.train()
