import pytest

collect_ignore = ["verl"]  # It needs an environment of its own: .ci/test-verl


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL reports each trainer that is made, except there.
