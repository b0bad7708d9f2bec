"""From tasks to rollouts, through any sampler."""

from collections.abc import Sequence
from dataclasses import replace

from shunt.core.data.messages import notice
from shunt.core.records import Group, Rollout, Task, Text, View
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Context, Sampler, Seeds


def roll_out(policy: Policy, sampler: Sampler, tasks: Sequence[Task], seeds: Seeds, view: View) -> list[Group]:
    """A group for each task, with a rollout for each of its seeds."""
    tokens = policy.tokens

    def decoded(rollout: Rollout) -> Rollout:
        text, plain_text = tokens.read(rollout.task, rollout.prompt_ids, rollout.completion_ids)
        last = rollout.segments[-1]
        finished = isinstance(last, Text) and (last.at_stop_string or last.ids[-1] in tokens.stop_ids)
        return replace(rollout, text=text, plain_text=plain_text, finished=finished)

    prompts = [tokens.prompt_ids(task) for task in tasks]
    contexts = [Context(policy.prompt_row(task, ids), task.images) for task, ids in zip(tasks, prompts, strict=True)]
    groups = [
        [decoded(Rollout(task, ids, segments, "", view=view)) for segments in continuations]
        for task, ids, continuations in zip(tasks, prompts, sampler.sample(contexts, seeds, view), strict=True)
    ]
    untemplated = [r for group in groups for r in group if tokens.is_text(r.task) and not r.task.images]
    if tokens.tokenizer.chat_template and 2 * sum(r.finished and not r.text for r in untemplated) > len(untemplated):
        notice(
            "Most completions are empty. A prompt that is plain text gets no chat template, and this model has one: "
            "write the prompts as messages, or give --system-prompt."
        )
    return groups
