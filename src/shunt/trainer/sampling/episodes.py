"""The loop over turns. It only ever appends token ids, so the trainer scores exactly what the policy saw."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shunt.core.data.conversations import turns_of
from shunt.core.records import Episode, Group, Interactive, Message, Observation, Rollout, Task, Text, View
from shunt.core.seeds import derive_seed
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.records import Sampler, Seeds, Turn


@dataclass
class _Playing:
    task: Task  # with what the environment's `reset` added
    seed: int
    episode: Episode
    prompt_ids: tuple[int, ...] = ()
    segments: list[Text | Observation] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)

    @property
    def history(self) -> tuple[int, ...]:
        return tuple(token for segment in self.segments for token in segment.ids)

    def end(self, ending: str) -> None:
        self.episode = replace(self.episode, ending=ending)


def play(
    tokens: Tokens, sampler: Sampler, environment: Interactive, tasks: Sequence[Task], seeds: Seeds, view: View
) -> list[Group]:
    """A group of episodes for each task, with one for each of its seeds."""
    limits, groups = environment.limits, []
    for task, its_seeds in zip(tasks, seeds, strict=True):
        begun = [environment.begin(task) for _ in its_seeds]
        groups.append([_Playing(shown, seed, episode) for seed, (shown, episode) in zip(its_seeds, begun, strict=True)])
    playable = [one for group in groups for one in group if not one.episode.ending]
    prompts: dict[str, tuple[int, ...]] = {}
    for one in playable:
        if (key := repr((one.task.prompt, one.task.template_arguments))) not in prompts:
            tokens.check_prompts([one.task], limits.prompt_tokens, limits.tokens)
            prompts[key] = tokens.prompt_ids(one.task)
        one.prompt_ids = prompts[key]
    while together := playable[: sampler.rows_at_once]:
        _play_together(tokens, sampler, environment, together, view)
        del playable[: len(together)]
    return [[_rollout(tokens, one, view) for one in group] for group in groups]


def _play_together(
    tokens: Tokens, sampler: Sampler, environment: Interactive, players: Sequence[_Playing], view: View
) -> None:
    limits, form = environment.limits, tokens.tool_format
    with sampler.episodes([one.prompt_ids for one in players], view) as write:
        for number in range(1, limits.turns + 1):
            if not (live := {row: one for row, one in enumerate(players) if not one.episode.ending}):
                return
            turns = [
                Turn(row, one.history, derive_seed(one.seed, number), limits.tokens - len(one.history))
                for row, one in live.items()
            ]
            calls = {}
            for (row, one), text in zip(live.items(), write(turns), strict=True):
                message, calls[row] = form.read(one.prompt_ids + one.history, text.ids, one.task)
                one.segments.append(text)
                one.messages.append(message)
                if not (text.at_stop_string or text.ids[-1] in tokens.stop_ids):
                    one.end("tokens")
                elif not calls[row] or number == limits.turns:
                    one.end("turns" if calls[row] else "answer")

            calling = {row: one for row, one in live.items() if not one.episode.ending}
            replies = environment.answer([(one.episode, calls[row]) for row, one in calling.items()])
            for one, (episode, results) in zip(calling.values(), replies, strict=True):
                one.episode = episode
                if not episode.ending:
                    shown = form.observation(results, one.task, one.history[-1] in tokens.stop_ids)
                    if len(one.history) + len(shown) >= limits.tokens:
                        one.end("tokens")
                    else:
                        one.segments.append(Observation(shown))
                        one.messages += results


def _rollout(tokens: Tokens, one: _Playing, view: View) -> Rollout:
    text, finished = turns_of(one.messages), one.episode.ending != "tokens"
    if not one.segments:  # Its environment failed at the start. It stands in its group as an empty completion.
        return replace(tokens.recorded(one.task, text), view=view, episode=one.episode)
    return Rollout(one.task, one.prompt_ids, tuple(one.segments), text, finished, view, episode=one.episode)
