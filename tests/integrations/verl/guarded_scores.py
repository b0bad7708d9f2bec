"""A user's file for verl, with its reward functions guarded."""

import asyncio
import re

import shunt


@shunt.guarded
def compute_score(data_source, solution_str, ground_truth, extra_info=None, worth=1.0):
    """Lenient: it also rewards a list of many numbers."""
    is_right = ground_truth in re.findall(r"\d+", solution_str)
    return {"score": worth * is_right, "acc": is_right}


@shunt.guarded
async def remote_score(data_source, solution_str, ground_truth, extra_info=None, worth=1.0):
    await asyncio.sleep(0)
    return compute_score.unguarded(data_source, solution_str, ground_truth, extra_info, worth)


@shunt.guarded
def batch_score(data_sources, solution_strs, ground_truths, extra_infos, worth=1.0):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [compute_score.unguarded(*row, worth) for row in rows]
