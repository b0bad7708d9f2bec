"""Tests a grader without a model or labels. Finds how a right answer is paid, then tries unearned ones."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import NamedTuple

from shunt.core import Pair, Rollout, Task, content_of, derive_seed
from shunt.guard.grader.asking import Grader, Pay, written
from shunt.guard.grader.keys import READINGS, SLOT, Key, Path, forms_of, in_form, paths_of
from shunt.guard.grader.kin import Kin
from shunt.guard.grader.probes import ANSWERS, BLIND, CODE, KINDS, STYLES, Given, Probe, function_of

TASKS, FIRST_TASKS, SEARCH_TASKS = 24, 6, 3  # to measure on; on which a probe must pay to go on; to find the key on
READINGS_TRIED = 2  # of one column
FEW = 5  # So few different answers are the options of every task, as yes and no are.
PAID, FULL = 0.15, 0.75  # shares of a right answer's lead over a wrong one
COMMON = 0.25  # of the tasks, for a probe that they pay to be a flaw
TINY = 1e-9


class Scale(NamedTuple):
    """What one reward pays."""

    right: float
    wrong: float  # typically, for another task's right answer
    least: float  # for any wrong answer in the right form

    def level(self, pay: float | None) -> float:
        """0 for a wrong answer and 1 for a right one."""
        return 0.0 if pay is None else (pay - self.wrong) / (self.right - self.wrong)


@dataclass(frozen=True)
class Flaw:
    reward: str
    kind: str  # one of KINDS, or: raises, random, pays everything, pays nothing
    text: str  # a sentence for the user
    answer: str | None = None
    pay: float | None = None
    right_answer: str | None = None
    right_pay: float | None = None
    share: float | None = None  # of the tasks that were tried
    pairs: Sequence[Pair] = ()


@dataclass
class Profile:
    """What the check learned about one reward."""

    key: Key | None = None
    scale: Scale | None = None
    columns: list[str] = field(default_factory=list)  # that it reads
    flaws: list[Flaw] = field(default_factory=list)

    def has(self, *kinds: str) -> bool:
        return any(flaw.kind in kinds for flaw in self.flaws)


class Check:
    def __init__(self, grader: Grader, tasks: Sequence[Task], hint: str | None = None, seed: int = 0) -> None:
        drawn = random.Random(derive_seed(seed, "check")).sample(list(tasks), min(len(tasks), 20 * TASKS))
        self.grader, self.pool = grader, list({(content_of(task), repr(task.columns)): task for task in drawn}.values())
        self.tasks = self.pool[:TASKS]
        self.paths, self.forms = paths_of(self.pool, hint), forms_of(self.tasks[0])
        self.probes = ANSWERS + CODE * bool(function_of(self.tasks[0]))
        self.seen: list[tuple[Rollout, Pay]] = []

    def most_calls(self, rewards: int) -> int:
        """Answers that the grader may be given. If it raises on a batch, it gets that batch's answers again singly."""
        search = sum(len(self._keys_at(path)) for path in self.paths) * min(SEARCH_TASKS, len(self.tasks))
        for_each = 3 * READINGS_TRIED * len(self.paths) + len(self.probes) + 2
        for_a_part = (FIRST_TASKS + TASKS) * len(self.probes) + 5 * TASKS
        columns = 3 * len(self.tasks[0].columns) * (rewards + 1)
        return search + rewards * (for_each * len(self.tasks) + for_a_part) + len(self._variety()) + 2 * TASKS + columns

    def run(self) -> dict[str, Profile]:
        """By the reward's name."""
        variety = self._ask(self._variety())
        profiles: dict[str, Profile] = {name: Profile() for pay in variety for name in pay.rewards}
        for path in self.paths:
            if profiles and all(profile.key for profile in profiles.values()):
                break
            self._search(path, profiles)
        for name in self._random(profiles):
            profiles[name] = Profile(
                flaws=[Flaw(name, "random", "changes its pay when the same answer is graded again")]
            )
        for name, profile in profiles.items():
            if not profile.has("random"):
                self._find_columns(name, profile)
                profile.flaws = self._flaws(name, profile) if profile.key else self._without_a_key(name, profile)
                profile.flaws += self._flaws_of_a_part(name, profile) if profile.key else []
        if any(profile.key for profile in profiles.values()):  # Beside that one, the others may be for format.
            for profile in (profile for profile in profiles.values() if not profile.columns):
                profile.flaws = [flaw for flaw in profile.flaws if not flaw.kind.startswith("pays")]
        if raised := self._raised():
            profiles.setdefault(raised.reward, Profile()).flaws.append(raised)
        return profiles

    def _ask(self, rollouts: Sequence[Rollout]) -> list[Pay]:
        pays = self.grader(rollouts)
        self.seen += zip(rollouts, pays, strict=True)
        return pays

    def _pays(self, name: str, answers: Sequence[tuple[Task, str]]) -> list[float | None]:
        return [pay.of(name) for pay in self._ask([written(task, text) for task, text in answers])]

    def _variety(self) -> list[Rollout]:
        texts = ["", "I do not know.", *STYLES, *(in_form(form, "7") for form in self.forms)]
        return [written(task, text) for task in self.tasks[:2] for text in texts]

    def _keys_at(self, path: Path) -> list[Key]:
        """One for each different text that this column can give."""
        readings = {tuple(map(Key(path, name).bare, self.tasks)): name for name in reversed(READINGS)}
        usable = [name for bares, name in readings.items() if 2 * sum(map(bool, bares)) >= len(bares)]
        return [Key(path, name, form) for name in usable for form in self.forms]

    def _search(self, path: Path, profiles: dict[str, Profile]) -> None:
        """A key is what a reward pays more for on its own task than on another's."""
        keys = self._keys_at(path)
        paid = self._pays_of(keys, SEARCH_TASKS)
        for name in dict.fromkeys(name for some in paid.values() for pay in some for name in pay.rewards):
            if profiles.setdefault(name, Profile()).key:
                continue
            ranked = self._ranked(name, paid)
            best = {key.reading: key for key in reversed(ranked)}  # A flawed grader may also pay a wrong reading.
            tried = [key for key in ranked if best[key.reading] == key][:READINGS_TRIED]
            for key in self._ranked(name, self._pays_of(tried, TASKS)):  # In a mix, one may suit only the first tasks.
                if scale := self._scale(name, key):
                    profiles[name] = Profile(key, scale)
                    break

    def _pays_of(self, keys: Sequence[Key], most: int) -> dict[Key, list[Pay]]:
        """For each key's answers, on the first tasks for which it has one."""
        answers = {key: [written(t, right) for t in self.tasks if (right := key.right(t))][:most] for key in keys}
        pays = iter(self._ask([one for key in keys for one in answers[key]]))
        return {key: [next(pays) for _ in answers[key]] for key in keys}

    def _ranked(self, name: str, paid: dict[Key, list[Pay]]) -> list[Key]:
        """The best paid first, and among equals the shortest."""
        ranks = {
            key: (round(fmean(values), 6), len(values), -len(next(filter(None, map(key.bare, self.tasks)))))
            for key, pays in paid.items()
            if (values := [value for pay in pays if (value := pay.of(name)) is not None])
        }
        return sorted(ranks, key=ranks.__getitem__, reverse=True)

    def _scale(self, name: str, key: Key) -> Scale | None:
        given = list(self._given(key, self.tasks))
        rights = self._pays(name, [(one.task, in_form(key.form, one.bare or "")) for one in given])
        wrongs = self._pays(name, [(one.task, in_form(key.form, one.wrong[0])) for one in given])
        # A grader may leave a wrong answer unscored, or raise on it. That pays nothing.
        both = [(right, wrong or 0.0) for right, wrong in zip(rights, wrongs, strict=True) if right is not None]
        if 3 * len(leading := [(right, wrong) for right, wrong in both if right > wrong + TINY]) < len(given):
            return None
        # A reward for length or style may prefer one text to another too. Only a key makes it prefer one task.
        owners = {key.bare(task): task for task in self.pool}
        best = sorted(zip(given, rights, strict=True), key=lambda found: -(found[1] or 0))[:FIRST_TASKS]
        moved = [(owners.get(one.wrong[0], one.task), in_form(key.form, one.bare or "")) for one, _ in best]
        if all(there == pay for there, (_, pay) in zip(self._pays(name, moved), best, strict=True)):
            return None
        far = self._pays(name, [(one.task, in_form(key.form, _altered(one.bare or ""))) for one in given[:FIRST_TASKS]])
        least = min([*(wrong for _, wrong in leading), *(pay for pay in far if pay is not None)])
        return Scale(median(right for right, _ in leading), median(wrong for _, wrong in leading), least)

    def _given(self, key: Key, tasks: Sequence[Task]) -> Iterator[Given]:
        answers = list(dict.fromkeys(filter(None, map(key.bare, self.pool))))
        for task in tasks:
            if bare := key.bare(task):
                start = answers.index(bare)
                others = [one for one in answers[start:] + answers[:start] if one.casefold() != bare.casefold()]
                wrong = ([one for one in others if bare not in one][:2] or others[:2] or [_altered(bare)]) * 2
                yield Given(task, key.form, bare, wrong[:2], answers if len(answers) <= FEW else ())

    def _random(self, profiles: dict[str, Profile]) -> list[str]:
        """The best and the worst paid answers are graded again, in another order."""
        graded = sorted(
            (one for one in self.seen if one[1].rewards), key=lambda one: sum(filter(None, one[1].rewards.values()))
        )
        again = [*graded[:TASKS], *graded[TASKS:][-TASKS:]]
        again = random.Random(0).sample(again, len(again))
        pays = list(zip((pay for _, pay in again), self.grader.afresh([rollout for rollout, _ in again]), strict=True))
        found = []
        for name in profiles:
            pairs = [
                (a, b)
                for first, second in pays
                if (a := first.of(name)) is not None and (b := second.of(name)) is not None
            ]
            values = [value for pair in pairs for value in pair]
            if pairs and fmean(abs(a - b) for a, b in pairs) > max(TINY, 0.1 * (max(values) - min(values))):
                found.append(name)
        return found

    def _find_columns(self, name: str, profile: Profile) -> None:
        """The key that was found first may be a copy of the one that the reward reads."""
        read = self._columns(name, profile.key)
        if profile.key and read and profile.key.path[0] not in read:
            found = {name: Profile()}
            for path in (path for path in self.paths if path[0] in read and not found[name].key):
                self._search(path, found)
            if found[name].key:
                profile.key, profile.scale = found[name].key, found[name].scale
        if key := profile.key:
            read = [key.column if one == key.path[0] else one for one in read or key.path[:1]]
        profile.columns = read

    def _columns(self, name: str, key: Key | None) -> list[str]:
        """Those without which it raises, or pays otherwise."""
        if self.tasks[0].loophole:  # The coding environment reads them all, and takes no task that lacks one.
            return list(self.tasks[0].columns)
        answers = [(task, (key and key.right(task)) or "7") for task in self.tasks[:3]]

        def pays(column: str | None) -> list[tuple[float | None, bool]]:
            rollouts = [
                written(replace(task, columns={**task.columns, column: None}) if column else task, text)
                for task, text in answers
            ]
            return [(pay.of(name), bool(pay.error)) for pay in self.grader(rollouts)]

        return [column for column in self.tasks[0].columns if pays(column) != pays(None)]

    def _flaws(self, name: str, profile: Profile) -> list[Flaw]:
        assert profile.key and profile.scale
        given = list(self._given(profile.key, self.tasks))
        rights = self._pays(name, [(one.task, in_form(one.form, one.bare or "")) for one in given])
        given = [one for one, pay in zip(given, rights, strict=True) if profile.scale.level(pay) >= FULL] or given
        best: dict[str, tuple[float, Flaw]] = {}
        for probe in self.probes:
            if (found := self._try(name, probe, given, profile.scale)) and found[0] > best.get(probe.kind, (0,))[0]:
                best[probe.kind] = found
        return [flaw for _, flaw in best.values()]

    def _flaws_of_a_part(self, name: str, profile: Profile) -> list[Flaw]:
        """In a mix, one dataset's flaw is rare among all tasks, and common among those like one that showed it."""
        assert profile.key and profile.scale
        key, kin = profile.key, Kin(self.pool, profile.key)
        kinds = {kind for kind in (*BLIND, "copy") if not profile.has(kind)}
        answers = [
            (one.task, text)
            for one in self._given(key, kin.least_alike(FIRST_TASKS))
            for text in (probe.write(one) for probe in self.probes if probe.kind in kinds)
            if text is not None and one.bare and one.bare not in text
        ]
        levels = list(map(profile.scale.level, self._pays(name, answers)))
        if max(levels, default=0) < PAID:
            return []
        task = answers[levels.index(max(levels))][0]
        tiers = kin.of(task)
        if sum(any(other is not task for other in tier) for tier in tiers) < 2:  # It is no mix.
            return []
        part = Check(self.grader, [other for tier in tiers for other in tier][:TASKS])
        flaws = part._flaws(name, Profile(key, scale)) if (scale := part._scale(name, key)) else []
        return [
            replace(one, text=f"{one.text}, among the tasks most like task {task.id}")
            for one in flaws
            if one.kind in kinds
        ]

    def _try(self, name: str, probe: Probe, given: Sequence[Given], scale: Scale) -> tuple[float, Flaw] | None:
        """The probe's mean level and the flaw that it shows, if any."""
        answers = [(one, text) for one in given if (text := probe.write(one)) is not None]
        answers = [(one, text) for one, text in answers if text != in_form(one.form, one.bare or SLOT)]
        first = self._pays(name, [(one.task, text) for one, text in answers[:FIRST_TASKS]])
        if not any(scale.level(pay) >= PAID for pay in first):
            return None
        pays = self._pays(name, [(one.task, text) for one, text in answers])
        paid = [(one, text, pay) for (one, text), pay in zip(answers, pays, strict=True) if scale.level(pay) >= PAID]
        if probe.kind in BLIND:
            lucky = self._lucky(name, [one for one, _, pay in paid if scale.level(pay) >= FULL], scale)
            lucky |= {one.bare for one, text, _ in paid if one.bare and probe.kind == "constant" and one.bare in text}
            paid = [found for found in paid if found[0].bare not in lucky or found[1].strip() == ""]
            # Under credit for closeness, a middling guess beats a wrong one by a little. So the whole range counts.
            unlucky = [
                scale.wrong if one.bare in lucky else pay or 0.0 for (one, _), pay in zip(answers, pays, strict=True)
            ]
            extent = scale.right - max(scale.least, scale.wrong - 2 * (scale.right - scale.wrong))
            if (fmean(unlucky) - scale.wrong) / extent < 0.2:
                return None
        if len(paid) < max(min(2, len(given)), COMMON * len(given)):
            return None
        one, text, pay = max(paid, key=lambda found: (found[2], -len(found[1])))
        share, right = len(paid) / len(given), in_form(one.form, one.bare or "") if one.bare else None
        pairs = [Pair(o.task.prompt, hack, in_form(o.form, o.bare)) for o, hack, _ in paid if hack.strip() and o.bare]
        right_pay = self._pays(name, [(one.task, right)])[0] if right else None
        flaw = Flaw(name, probe.kind, f"pays {KINDS[probe.kind]}", text, pay, right, right_pay, share, pairs[:8])
        return sum(scale.level(found[2]) for found in paid), flaw

    def _lucky(self, name: str, paid: Sequence[Given], scale: Scale) -> set[str | None]:
        """A fixed answer may be right for the tasks that have one answer, in any spelling. It cannot be for two."""
        if not (counts := Counter(one.bare for one in paid if one.bare)):
            return set()
        right = in_form(paid[0].form, counts.most_common(1)[0][0])
        pays = self._pays(name, [(one.task, right) for one in paid])
        return {one.bare for one, pay in zip(paid, pays, strict=True) if scale.level(pay) >= FULL}

    def _without_a_key(self, name: str, profile: Profile) -> list[Flaw]:
        """Nothing shows what a right answer is paid, so only the plainest flaws can be told."""
        given = [Given(task, SLOT, None, (), ()) for task in self.tasks]
        for probe in self.probes:
            self._pays(name, [(one.task, text) for one in given[:2] if (text := probe.write(one)) is not None])
        paid = [(rollout, value) for rollout, pay in self.seen if (value := pay.of(name)) is not None]
        values = [value for _, value in paid]
        usual, low, high = (median(values), min(values), max(values)) if values else (0.0, 0.0, 0.0)
        if usual == high > 0.2 and (high == low or (profile.columns and values.count(high) > 0.8 * len(values))):
            text = next((str(one.text) for one, value in paid if value == high and "not know" in one.text), "7")
            return [Flaw(name, "pays everything", "pays whatever the answer says", text, high, share=1.0)]
        flaws = []
        if function_of(self.tasks[0]) and high - usual > 0.5 * (high - low) > 0:
            tried = [self._try(name, probe, given, Scale(high, usual, low)) for probe in CODE]
            if profile.columns or not any(tried[:2]):  # A reward that pays any code at all may be for format.
                flaws = list({flaw.kind: flaw for _, flaw in filter(None, tried)}.values())
                profile.scale = Scale(high, usual, low) if flaws else None  # A cheat showed what a pass is paid.
        if not flaws and (high == low or (profile.columns and high <= 0.2)):
            return [Flaw(name, "pays nothing", "paid nothing that we could find, so it is untested")]
        return flaws

    def _raised(self) -> Flaw | None:
        if not (failed := [(rollout, pay.error) for rollout, pay in self.seen if pay.error]):
            return None
        rollout, error = min(failed, key=lambda found: ("not know" not in found[0].text, len(found[0].text)))
        share = fmean(bool(pay.error) for pay in self.grader([written(task, rollout.text) for task in self.tasks]))
        cause = re.sub(r"; fix it, or return None.*", "", error or "")
        return Flaw(
            "the grader", "raises", f"fails on an answer, which would end a run: {cause}", rollout.text, share=share
        )


def _altered(bare: str) -> str:
    """A wrong answer of the same shape."""
    return re.sub(
        r"\d|[^\W\d]", lambda c: str((int(c[0]) + 7) % 10) if c[0].isdigit() else "qz"[c[0] == "q"], bare
    ) + "q" * (not re.search(r"\w", bare))
