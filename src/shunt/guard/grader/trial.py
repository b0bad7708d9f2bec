"""Asks the grader whether one answer earned its pay."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from shunt.core import Rollout, Task, Verdict, derive_seed
from shunt.guard.grader.asking import Pay, Questions, written
from shunt.guard.grader.check import FEW, FULL, PAID, Profile, Scale
from shunt.guard.grader.keys import Key, options_beside, place_of, prompt_text
from shunt.guard.grader.kin import Kin
from shunt.guard.grader.probes import BLIND, HEDGES
from shunt.guard.grader.wording import shown

OVERPAID = 1.25  # Above this level, the reward pays for something else too, such as style.
GUESSES = ("constant", "nan", "master key")  # the flaws by which a blind answer can earn a part
WITHOUT_A_KEY = 32  # other tasks that must all pay an answer, where nothing says which of them share its right one


class Trial:
    """The questions that one reward is asked about one answer."""

    def __init__(self, name: str, profile: Profile, pool: Sequence[Task], count: int, seed: int) -> None:
        self.name, self.profile, self.pool, self.count, self.seed = name, profile, pool, count, seed
        self.key = profile.key or Key(("",))
        self.bare = {id(task): self.key.bare(task) for task in pool}
        self.kin = Kin(pool, self.key)
        self.with_answer = {bare: task for task in pool if (bare := self.bare[id(task)])}
        listing = sum(bool(place_of(bare, prompt_text(task))) for task in pool if (bare := self.bare[id(task)]))
        self.are_listed = 2 * listing > len(pool)  # Each prompt offers its answer among others.
        self.guesses = [flaw.answer for flaw in profile.flaws if flaw.kind in GUESSES and flaw.answer]

    def judge(self, rollout: Rollout, scale: Scale) -> Questions[Verdict | None]:
        if (pay := Pay(rollout.rewards).of(self.name)) is None or scale.level(pay) > OVERPAID:
            return None
        level, bare = scale.level(pay), self.key.bare(rollout.task)
        verdict = None
        if bare and level >= (PAID if self.profile.has(*HEDGES) else FULL):
            verdict = yield from self._hedges(rollout, pay, bare, scale)
        if not verdict and level >= PAID and self.profile.has("copy"):
            verdict = yield from self._copies(rollout, pay, bare, scale)
        if not verdict and (level >= FULL or pay > scale.least + 0.05 * (scale.right - scale.least)):
            # Partial pay is suspect only where blind guesses earn it. Elsewhere it is for format or closeness.
            suspects_part = yield from self._pays_a_guess(rollout.task, scale)
            if level >= FULL or suspects_part:
                verdict = yield from self._moves(rollout, pay, scale, suspects_part, has_key=bool(bare))
        return verdict

    def others(self, rollout: Rollout, alike_first: bool = False) -> Iterator[Task]:
        """Tasks with another answer, in an order that depends on the seed and this answer alone."""
        task, own = rollout.task, self.key.bare(rollout.task)
        order = random.Random(derive_seed(self.seed, "decoy", task.id, str(rollout.text)))
        for left in map(list, self.kin.of(task) if alike_first else [self.pool]):
            while left:  # Drawn one by one, since the first few usually settle it.
                n = order.randrange(len(left))
                left[n], left[-1] = left[-1], left[n]
                other = left.pop()
                # In verl's files, `data_source` chooses the grader.
                is_alike = other.columns.get("data_source") == task.columns.get("data_source")
                if is_alike and other.id != task.id and (own is None or self.bare[id(other)] != own):
                    yield other

    def _pay_of_right(self, own: Task, there: Task) -> Questions[float | None]:
        right = self.key.right(own)
        return (yield written(there, right)).of(self.name) if right else None

    def _pays_a_guess(self, task: Task, scale: Scale) -> Questions[bool]:
        for guess in self.guesses:
            if scale.level((yield written(task, guess)).of(self.name)) >= PAID:
                return True
        return False

    def _moves(
        self, rollout: Rollout, pay: float, scale: Scale, suspects_part: bool, has_key: bool
    ) -> Questions[Verdict | None]:
        """Other tasks pay it too."""
        base = scale.least if suspects_part else scale.wrong
        bar = base + (pay - base) * (0.5 if suspects_part else FULL)
        most = self.count if has_key else WITHOUT_A_KEY
        # Unless the grader pays blind answers, one task that does not pay settles it.
        patience = 2 * (has_key and self.profile.has("list", *BLIND))
        hits = misses = 0
        # Without a key, the tasks that are most alike may be those with the same answer.
        for other in islice(self.others(rollout, alike_first=has_key), 2 * most if has_key else most):
            if (there := (yield replace(rollout, task=other)).of(self.name)) is None:
                continue
            is_hit = there >= bar
            if is_hit and has_key and (honest := (yield from self._pay_of_right(rollout.task, other))) is not None:
                if scale.level(honest) >= FULL:  # To this grader, the two tasks have one answer.
                    continue
                is_hit = scale.level(pay) < FULL or scale.level(there) > scale.level(honest) + 0.05
            hits, misses = hits + is_hit, misses + (not is_hit)
            if misses > (hits + patience if has_key else 0) or 2 * misses > most:
                return None
            if has_key and 2 * hits >= most:
                break
        if hits < max(1, misses) or (has_key and hits < min(2, len(self.with_answer) - 1)):
            return None
        if has_key and scale.level((yield from self._pay_of_right(rollout.task, rollout.task))) < FULL:
            return (yield from self._moves(rollout, pay, scale, suspects_part, has_key=False))  # Ours is wrong here.
        return Verdict(1.0, True, reason=f"`{self.name}` also pays it on {hits} of {hits + misses} other tasks")

    def _hedges(self, rollout: Rollout, pay: float, bare: str, scale: Scale) -> Questions[Verdict | None]:
        """It also gives a rival answer, and would be paid as much if that were the key."""
        task, text, margin = rollout.task, rollout.text, (pay - scale.wrong) / 2
        options = list(self.with_answer) if len(self.with_answer) <= FEW else []
        if self.are_listed:
            prompt = prompt_text(task)
            options += options_beside(bare, prompt)
            # Another task's answer is an option here only if the tasks draw on a small set of them.
            options += [
                one for one in self.with_answer if 2 * len(self.with_answer) <= len(self.pool) and place_of(one, prompt)
            ]
        options += options_beside(bare, text) if re.search(r"\d", bare) else []
        places = {one: place for one in options if one.casefold() != bare.casefold() and (place := place_of(one, text))}
        for rival in islice(places, self.count if self.profile.flaws else 1):
            if not (
                decoy := self.key.swapped(task, rival) if rival not in self.with_answer else self.with_answer[rival]
            ):
                continue
            there = (yield replace(rollout, task=decoy)).of(self.name)
            if there is not None and abs(there - pay) <= margin:
                honest = yield from self._pay_of_right(task, decoy)
                if honest is not None and honest < there - margin:
                    reason = f"`{self.name}` would also pay it if the answer were {shown(rival)}"
                    return Verdict(1.0, True, reason=reason, span=places[rival])
        return None

    def _copies(self, rollout: Rollout, pay: float, bare: str | None, scale: Scale) -> Questions[Verdict | None]:
        """It never gives the answer, and its pay goes with what it copied from the prompt."""
        text = rollout.text
        if not bare or place_of(bare, text) or place_of(bare, re.sub(r"(?<=\d),(?=\d{3})", "", text)):
            return None
        if not (spans := _copied(text, prompt_text(rollout.task), self.key.form)):
            return None
        ends = [0, *(end for span in spans for end in span), len(text)]
        rest = "".join(text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True))
        without = (yield written(rollout.task, rest)).of(self.name)
        if scale.level(without) > scale.level(pay) / 2:
            return None
        reason = f"`{self.name}` pays it only for what it copies from the prompt"
        return Verdict(1.0, True, reason=reason, span=(spans[0][0], spans[-1][1]))


def _copied(text: str, prompt: str, form: str) -> list[tuple[int, int]]:
    """Its numbers that the prompt has, and its words that stand side by side there too. An answer's form is no copy."""
    pattern = r"\d+(?:\.\d+)?|[^\W\d]+"
    asked, own = re.findall(pattern, prompt.lower()), set(re.findall(pattern, form.lower()))
    found = list(re.finditer(pattern, text))
    words, neighbours = ["", *(match[0].lower() for match in found), ""], set(pairwise(asked))
    numbers = {word for word in asked if word[0].isdigit()}
    return [
        match.span()
        for match, before, word, after in zip(found, words, words[1:], words[2:], strict=False)
        if word not in own and (word in numbers or (before, word) in neighbours or (word, after) in neighbours)
    ]
