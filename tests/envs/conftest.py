import sys
import tempfile
from pathlib import Path

import pytest

from shunt.core.data.files import read_tasks
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task


@pytest.fixture(scope="session")
def environment():
    with CodingEnvironment(cpu_seconds=1, unsafe_sandbox=sys.platform != "linux") as shared:
        yield shared


@pytest.fixture(scope="session")
def make_task():
    def make(*tests, **columns):
        row = {"prompt": "Write f. It is short and should pass all tests.", "tests": list(tests), **columns}
        return read_tasks([row], make_task=coding_task)[0]

    return make


@pytest.fixture(scope="session")
def judge(environment, make_task):
    def verdict(code, *tests, **columns):
        return environment.gradings([make_task(*tests, **columns)], [f"```python\n{code}\n```"])[0]

    return verdict


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public task files are not in ../shared/data")
    return folder


@pytest.fixture
def scratch_root(tmp_path, monkeypatch):
    """Where sandboxes started by this test keep their scratch folders."""
    root = tmp_path / "scratch"
    root.mkdir()
    monkeypatch.setenv("TMPDIR", str(root))
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    return root
