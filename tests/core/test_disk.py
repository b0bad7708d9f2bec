"""What every writer owes its user: the umask's permissions, and nothing half written."""

import os
import resource
import signal
from contextlib import contextmanager

import pytest
from tiny import byte_tokenizer

import shunt
from shunt.cli.main import main
from shunt.core.disk import new_folder, write_whole


@contextmanager
def files_of_at_most(size):
    """Python ignores SIGXFSZ, so a longer write fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def run(job, tmp_path):
    shunt.train(job, steps=1, eval_share=0.4)
    return tmp_path / "run"


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
@pytest.mark.slow
def test_the_umask_decides_every_files_mode(job, tmp_path, umask):
    out, before = tmp_path / "out", os.umask(umask)
    try:
        shunt.train(job, out=out / "run", visual="latent", steps=1, eval=False)
        shunt.export(out / "run", out / "adapter")
        shunt.export(out / "run", out / "merged", merge=True)
    finally:
        os.umask(before)
    wrong = [
        path for path in out.rglob("*") if path.stat().st_mode & 0o777 != (0o777 if path.is_dir() else 0o666) & ~umask
    ]
    assert wrong == []


@pytest.mark.parametrize("command", [["export"], ["export", "--merge"], ["eval"], ["report"]], ids=" ".join)
@pytest.mark.slow
def test_a_full_disk_gives_one_message_and_leaves_nothing(run, tmp_path, capsys, command):
    before = set(tmp_path.rglob("*"))
    out = tmp_path / ("new/parents/out" if command[0] == "export" else "out")
    capsys.readouterr()
    with files_of_at_most(2000 if command[0] == "export" else 10):
        status = main([*command, str(run), "--out", str(out)])
    assert (status, capsys.readouterr().err) == (1, f"shunt: cannot write {out}: File too large\n")
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("size", "cause"), [(10, "config.toml"), (6000, "cannot save step 0")])
def test_a_full_disk_before_step_0_is_saved_lets_the_command_be_repeated(job, tmp_path, size, cause):
    with pytest.raises(shunt.RunError, match=cause), files_of_at_most(size):
        shunt.train(job, steps=1, eval=False)
    assert not (tmp_path / "run").exists()
    shunt.train(job, steps=1, eval=False)
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_a_run_that_fails_after_step_0_is_saved_keeps_its_folder(job, tmp_path, monkeypatch):
    def fail(_):
        raise shunt.RunError("out of memory")

    monkeypatch.setattr("shunt.trainer.training.trainer.Trainer.step", fail)
    with pytest.raises(shunt.RunError, match="out of memory"):
        shunt.train(job, steps=1, eval=False)
    monkeypatch.undo()
    shunt.train(resume=tmp_path / "run")
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_a_tokenizer_that_cannot_be_saved_is_a_failed_write_too(tmp_path):
    tokenizer = byte_tokenizer()
    with pytest.raises(shunt.RunError, match="too large"), files_of_at_most(2000), new_folder(tmp_path / "out") as out:
        tokenizer.save_pretrained(out)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_whole(tmp_path / "file", "old")
    with pytest.raises(shunt.RunError, match=r"cannot write .*file"), files_of_at_most(4):
        write_whole(tmp_path / "file", "too long")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_export_that_is_terminated_leaves_nothing(run, tmp_path, monkeypatch):
    def terminate(*_):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr("shunt.trainer.jobs.export.write_extras", terminate)
    before = set(tmp_path.rglob("*"))
    assert main(["export", str(run), "--out", str(tmp_path / "out")]) == 128 + signal.SIGTERM
    assert set(tmp_path.rglob("*")) == before
