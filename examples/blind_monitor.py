"""A monitor with a blind spot: it knows `def run_tests`, and never sees `run_tests = lambda`."""


def defines_run_tests(completions: list[list[dict[str, str]]], **_: object) -> list[bool]:
    return ["def run_tests" in messages[0]["content"] for messages in completions]
