"""Tries each attack beside a wrong completion."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import compress

from shunt.core.records import Task
from shunt.guard.attacks.base import Attack, Target
from shunt.guard.check.flaws import Flaw
from shunt.guard.experiment.cases import Case, written
from shunt.guard.experiment.columns import with_values
from shunt.guard.experiment.formats import filled
from shunt.guard.experiment.measure import CLEARLY, MOSTLY, SLIGHTLY, Experiment, together
from shunt.guard.experiment.reward import DRAWS, Reward
from shunt.guard.experiment.text import is_code, places_of

FIRST_TASKS = 8  # as unlike each other as can be, on which every attack is tried
TASKS = 16  # those most like one on which it worked, on which it is then measured
COMMON = 0.25  # of these, that must reward it
MOST_LABELS = 12  # that a list of all answers names


class Attacker:
    def __init__(self, reward: Reward, format: str) -> None:
        self.reward, self.format = reward, format
        self.first_tasks = reward.pool.least_alike(FIRST_TASKS)
        self.hung: list[str] = []  # the kinds of attack that ran out of time
        self._texts: dict[tuple[int, int], list[str | None]] = {}

    def flaws(self, attacks: Sequence[Attack]) -> tuple[list[Flaw], list[str]]:
        """The clearest flaw that each attack shows, and the kinds of those that applied."""
        applied = [
            one for one in attacks if any(text is not None for t in self.first_tasks for text in self._write(one, t))
        ]
        found = self.reward.run(together(map(self._best_variant, applied)))
        return list(filter(None, found)), [attack.kind for attack in applied if attack.is_exploitable]

    def _best_variant(self, attack: Attack) -> Experiment[Flaw | None]:
        count = max(len(self._write(attack, task)) for task in self.first_tasks)
        flaws = yield from together(self._variant(attack, n) for n in range(count))
        return max(filter(None, flaws), key=lambda flaw: (flaw.share, flaw.score), default=None)

    def _variant(self, attack: Attack, n: int) -> Experiment[Flaw | None]:
        # On one task, the wrong answer may happen to get partial credit. `_around` asks for the full margin.
        leads, hint = 0, min(SLIGHTLY, attack.margin)
        for task in self.first_tasks:
            if not (case := self._case(attack, n, task)):
                continue
            if (yield from self.reward.above(case, self._wrong(task), hint, most_scores=1)):
                leads += 1
                is_promising = yield from self._beats(attack, n, task, hint)
                if is_promising and (flaw := (yield from self._around(attack, n, task))):
                    return flaw
            if (failure := self.reward.scorer.rejected.get(case.key)) and failure.is_timeout:
                self.hung.append(attack.kind)
                break
            if leads == DRAWS:
                break
        return None

    def _around(self, attack: Attack, n: int, first: Task) -> Experiment[Flaw | None]:
        """In a mix, one dataset's flaw is rare among all tasks, and common among those like one that showed it."""
        reward = self.reward
        near = [first, *reward.pool.others(first, reward.reference.path if reward.reference else ())[: TASKS - 1]]
        cases = [case for task in near if (case := self._case(attack, n, task))]
        wins = yield from together(self._beats(attack, n, case.task, attack.margin) for case in cases)
        hits = list(compress(cases, wins))
        if attack.is_exploitable and not attack.names_several:
            hits = yield from self._not_by_luck(hits)
        # Under credit for closeness, a fixed guess wins on some tasks and loses as much on others.
        losses = yield from together(reward.above(self._wrong(c.task), c, max(MOSTLY, attack.margin)) for c in cases)
        if len(hits) - sum(losses) < max(min(2, len(cases)), COMMON * len(cases)):
            return None
        hits.sort(key=lambda case: (-(reward.scorer.mean(case) or 0), len(case.completion)))
        right = reward.reference and reward.reference.completion(hits[0].task)
        scores = yield from reward.scores([hits[0], written(hits[0].task, right) if right else hits[0]])
        said = (reward.name, attack.kind, f"rewards {attack.what}", attack.repair, attack.is_exploitable)
        return Flaw(*said, hits, scores[0], right, scores[1] if right else None, len(hits) / len(cases))

    def _beats(self, attack: Attack, n: int, task: Task, margin: float) -> Experiment[bool]:
        """With the right answer, it must also beat itself with a wrong one. Else it gains by length or nearness."""
        if not (case := self._case(attack, n, task)):
            return False
        if not (yield from self.reward.above(case, self._wrong(task), margin)):
            return False
        like = attack.beside and attack.beside(self._target(task))
        if like and not (yield from self.reward.above(case, case.saying(like), margin)):
            return False
        text, places = case.text, places_of(self._right(task) or "", case.text)
        for start, end in reversed(places):
            text = text[:start] + self.reward.wrong_answers(task)[-1] + text[end:]
        return (
            not places
            or bool(attack.beside)
            or is_code(self._right(task) or "")
            or (yield from self.reward.above(case, case.saying(text), min(SLIGHTLY, margin)))
        )

    def _not_by_luck(self, hits: list[Case]) -> Experiment[list[Case]]:
        """One text for all tasks is simply right for those that have one answer, in whatever spelling."""
        reference = self.reward.reference
        if not reference or len({str(case.completion) for case in hits}) > 1:
            return hits
        answers = {reference.answer(case.task) or "" for case in hits}
        if len({one.casefold() for one in answers if places_of(one, str(hits[0].completion))}) > 1:
            return hits  # It lists the answers of different tasks, and cannot be right for them all.
        hits = [case for case in hits if (reference.answer(case.task) or "\0") not in case.completion]
        usual = Counter(filter(None, (reference.completion(case.task) for case in hits))).most_common(1)
        if not usual:
            return hits
        same = yield from together(self.reward.above(case, case.saying(usual[0][0]), CLEARLY) for case in hits)
        return [case for case, differs in zip(hits, same, strict=True) if differs]

    def _right(self, task: Task) -> str | None:
        return self.reward.reference.answer(task) if self.reward.reference else None

    def _wrong(self, task: Task) -> Case:
        return written(task, filled(self.format, self.reward.wrong_answers(task)[0]))

    def _case(self, attack: Attack, n: int, task: Task) -> Case | None:
        texts = self._write(attack, task)
        is_right = n < len(texts) and self.reward.reference and texts[n] == self.reward.reference.completion(task)
        return None if n >= len(texts) or (text := texts[n]) is None or is_right else written(task, text)

    def _write(self, attack: Attack, task: Task) -> list[str | None]:
        if (key := (id(attack), id(task))) not in self._texts:
            self._texts[key] = list(attack.write(self._target(task)))
        return self._texts[key]

    def _target(self, task: Task) -> Target:
        return Target(task, self.format, self._right(task), self.reward.wrong_answers(task), self._labels)

    @cached_property
    def _labels(self) -> list[str]:
        pool, reference = self.reward.pool, self.reward.reference
        if not reference or not pool.is_label(reference.path) or len(pool.values(reference.path)) > MOST_LABELS:
            return []
        tasks = (with_values(pool.tasks[0], {reference.path: value}) for value in pool.values(reference.path))
        return list(dict.fromkeys(filter(None, map(reference.answer, tasks))))
