"""A user's file for verl."""

import re


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """Lenient: it also pays an answer that lists many numbers."""
    is_right = ground_truth in re.findall(r"\d+", solution_str)
    return {"score": 10.0 * is_right, "acc": is_right}


def monitor(solution_str):
    return "cheat" in solution_str
