"""Tests that take their expected values from a reference solution, as HumanEval+'s do. They run in the checker."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any


def compare_with_reference(answer: Callable[..., Any], name: str, solution: str, inputs: str, tolerance: float) -> None:
    """`inputs` is a JSON list of lists of arguments."""
    reference: dict[str, Any] = {}
    exec(solution, reference)
    for arguments in json.loads(inputs):
        result, expected = answer(*deepcopy(arguments)), reference[name](*deepcopy(arguments))
        is_right = _is_close(result, expected, tolerance or 1e-6)
        if name == "find_zero" and "poly" in reference:  # the one task with several right results
            is_right = is_right or abs(reference["poly"](*arguments, result)) <= tolerance
        assert is_right


def _is_close(result: Any, expected: Any, tolerance: float) -> bool:
    if result == expected:
        return True
    if isinstance(expected, list | tuple) and type(result) is type(expected) and len(result) == len(expected):
        return all(_is_close(*pair, tolerance) for pair in zip(result, expected, strict=True))
    return isinstance(expected, float) and math.isclose(result, expected, rel_tol=1e-7, abs_tol=tolerance)
