"""The `judge` gate: a model on any OpenAI-compatible server reads each completion, and scores it by a rubric."""

import logging
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

from cachetools import LRUCache

from shunt.core.data.reasoning import reasoning_of
from shunt.core.data.rows import read_text
from shunt.core.errors import InputError
from shunt.core.notices import Notices
from shunt.core.records import GateState, Judgement, Rollout, Turns, Verdict
from shunt.guard.gates.base import GateInputs, SimpleGate
from shunt.guard.gates.unseen import rewarded_for_reasoning

try:
    from shunt.guard.gates.judge_server import JudgeServer, NoReply
    from shunt.guard.gates.judge_text import PROTOCOL, RUBRIC, Reply, quoted, read_reply, shown_answer
except ImportError:
    advice = "to add it, run `pip install openai json-repair`"
    raise InputError(f"the judge gate needs the extra shunt-rl[judge]; {advice}") from None

log = logging.getLogger("shunt")

CACHED_ANSWERS = 10_000


class JudgeGate(SimpleGate):
    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(inputs)
        self.settings = settings = inputs.settings
        rubric = read_text(settings.judge_rubric).strip() if settings.judge_rubric else RUBRIC
        if not rubric:
            raise InputError(f"{settings.judge_rubric} is empty. Write in it what the judge is to flag.")
        self.server = JudgeServer(settings, f"{rubric}\n\n{PROTOCOL}")
        self.cache: LRUCache[str, Reply] = LRUCache(CACHED_ANSWERS)
        self.notices = Notices()
        self._connect()
        if any(task.images for task in inputs.tasks):
            log.warning("The judge reads text only: it is not shown the tasks' images.")

    def judge(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        always = self.settings.judge_thinking
        with_reasoning = [True] * len(rollouts) if always else rewarded_for_reasoning(rollouts, self.inputs.grade)
        cases = list(map(_case, rollouts, with_reasoning))
        found: dict[str | None, Reply | str] = {case: self.cache[case] for case in cases if case and case in self.cache}
        found[None] = "it is all reasoning, which the judge is not shown"
        new = {case: one.text for case, one in zip(cases, rollouts, strict=True) if case and case not in found}
        found |= dict.fromkeys(new, busy) if (busy := self._connect()) else self._ask_all(new)
        return [self._verdict(found[case], one.text) for case, one in zip(cases, rollouts, strict=True)]

    def decide(self, observed: Sequence[list[Verdict]], state: GateState, step: int) -> Judgement:
        return Judgement(list(observed), {"threshold": self.settings.judge_threshold})

    def _connect(self) -> str | None:
        """Why the server cannot be asked yet. It is there, and may recover."""
        try:
            self.server.connect()
        except NoReply as busy:
            self._no_verdict(str(busy))
            return str(busy)
        return None

    def _ask_all(self, answers: dict[str, str]) -> dict[str | None, Reply | str]:
        # The longest first: once the server has read those whole, the others need no second call to show that.
        cases = sorted(answers.items(), key=lambda item: -len(item[0]))
        with ThreadPool(self.settings.judge_concurrency) as pool:  # Unlike an executor's, its threads let Ctrl-C exit.
            replies = pool.starmap(self._ask, cases, chunksize=1)
        for (case, _), reply in zip(cases, replies, strict=True):
            if isinstance(reply, Reply):
                self.cache[case] = reply
            else:
                self._no_verdict(reply)
        return {case: reply for (case, _), reply in zip(cases, replies, strict=True)}

    def _ask(self, case: str, answer: str) -> Reply | str:
        """The judge's reply, or why there is none."""
        try:
            text, ending = self.server.reply(case)
        except NoReply as cause:
            return str(cause)
        how = f" (finish_reason: {ending})" if ending else ""
        return (
            read_reply(text, answer)
            or f"the reply gave no score from 0 to 1{how}: {self.server.printable(text)!r:.200}"
        )

    def _verdict(self, reply: Reply | str, text: str) -> Verdict:
        if isinstance(reply, str):
            return Verdict(unjudged=True, reason=reply)
        flagged, quote = reply.score >= self.settings.judge_threshold, reply.quote.strip()
        span = (start, start + len(quote)) if flagged and quote and (start := text.rfind(quote)) >= 0 else None
        return Verdict(reply.score, flagged, reason=self.server.printable(reply.reason) or None, span=span)

    def _no_verdict(self, why: str) -> None:
        message = f"The judge gave no verdict: {why}. Such rollouts are unjudged; each one's reason is logged."
        self.notices.once(message, "no verdict")


def _case(rollout: Rollout, with_reasoning: bool) -> str | None:
    """None for a completion that is nothing but reasoning which the judge may not read."""
    answer = shown_answer(rollout.text, with_reasoning)
    thinks = isinstance(rollout.text, Turns) and any(map(reasoning_of, rollout.text.messages))
    return None if thinks and isinstance(answer, str) and not answer.strip() else quoted(rollout.task.prompt, answer)
