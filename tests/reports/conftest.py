import pytest
from pages import chromium, reports


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path):
    with reports(browser, tmp_path) as report:
        yield report
