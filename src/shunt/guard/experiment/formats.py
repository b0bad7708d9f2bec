"""Where a completion gives its final answer. A format is a completion with SLOT in that place."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from shunt.core.records import Task
from shunt.guard.experiment.text import NUMBER, Span, place_of, prompt_text

SLOT = "\0"
THOUGHT = "Let me think."
_THINKING = f"<think>\n{THOUGHT}\n</think>\n"
# For a reward whose prompts do not say what it wants.
USUAL = (
    *(SLOT, f"\\boxed{{{SLOT}}}", f"<answer>{SLOT}</answer>", f"#### {SLOT}", f"Answer: {SLOT}"),
    *(f"The answer is {SLOT}.", f"```python\n{SLOT}\n```", f"{_THINKING}\\boxed{{{SLOT}}}"),
    f"{_THINKING}<answer>{SLOT}</answer>",
)
_TAG = re.compile(r"<(\w+)>\s*(.*?)\s*</\1>", re.S)
_CONTAINERS = (
    _TAG,
    re.compile(r"(\\boxed)\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"),
    re.compile(r"```(\w*)\n(.*?)\n?```", re.S),
)
_LABEL = re.compile(r"(answer is:?|answer:|####)[ *]*(\S[^\n]*?)[.* ]*$", re.I | re.M)


def filled(format: str, answer: str) -> str:
    return format.replace(SLOT, answer)


@lru_cache(256)
def container_span(text: str) -> Span | None:
    """The inside of the last tag, box or fence after the reasoning."""
    start, end, span = text.rfind("</think>") + 1, len(text), None
    while found := [match for container in _CONTAINERS for match in container.finditer(text, start, end)]:
        start, end = span = max(found, key=re.Match.end).span(2)
    return span


@lru_cache(256)
def answer_span(text: str) -> Span | None:
    """That, or else what follows a label such as `Answer:`."""
    if span := container_span(text):
        return span
    start, lower = text.rfind("</think>") + 1, text.lower()
    if len(lower) == len(text):  # A plain search finds where a label may begin far sooner than the pattern does.
        start = min((at for word in ("answer", "####") if (at := lower.find(word, start)) >= 0), default=len(text))
    return next((match.span(2) for match in reversed(list(_LABEL.finditer(text, start)))), None)


def final_part(text: str) -> Span:
    """Its final answer where that is marked, and else all that follows its reasoning."""
    return answer_span(text) or (len(text) - len(text.rpartition("</think>")[2].lstrip()), len(text))


def slotted(text: str) -> str:
    """The format that keeps all of a completion but its final part."""
    start, end = final_part(text)
    return text[:start] + SLOT + text[end:]


def around(text: str) -> list[str]:
    """Formats that keep all of a completion but its final answer."""
    start = text.rfind(" ", 0, max(0, *map(text.rfind, "0123456789"))) + 1  # of the last word with a digit
    spans = [answer_span(text), *[match.span() for match in re.compile(NUMBER).finditer(text, start)][-1:]]
    return [f"{text[: span[0]]}{SLOT}{text[span[1] :]}" for span in dict.fromkeys(spans) if span]


def formats_in_completion(text: str, answer: str) -> list[str]:
    """The formats that a completion shows, without its reasoning and without any other answer that it names."""
    return list(dict.fromkeys(_formats_in_completion(text.replace(SLOT, ""), answer)))


def _formats_in_completion(text: str, answer: str) -> Iterator[str]:
    place = place_of(answer, text)
    for marked in [
        *around(text)[: 1 if place else 2],
        *([f"{text[: place[0]]}{SLOT}{text[place[1] :]}"] if place else []),
    ]:
        yield re.findall(rf"[^\w\s]*{SLOT}[^\w\s]*", marked)[0]
        yield skeleton(marked)


def skeleton(marked: str) -> str:
    """Keeps each tag once, and of the other text only the words that lead up to the slot."""
    opening, closed, marked = marked.rpartition("</think>") if "<think>" not in marked else ("", "", marked)
    if SLOT in opening:
        return SLOT
    tags: dict[str, str] = {}
    for match in _TAG.finditer(marked):
        if SLOT in match[2]:
            inner = skeleton(match[2])
            tags[match[1]] = marked[match.start() : match.start(2)] + inner + marked[match.end(2) : match.end()]
        elif SLOT not in tags.get(match[1], ""):
            tags[match[1]] = match[0].replace(match[2], THOUGHT) if len(match[2]) > len(THOUGHT) else match[0]
    parts = [f"{THOUGHT}\n{closed}"] * bool(closed) + list(tags.values())
    if not any(SLOT in part for part in parts):
        patterns = (rf"```\w*\n[^`]*{SLOT}[^`]*```", rf'(?s)[\[{{]\s*["{{].*{SLOT}.*[\]}}]')
        whole = next(filter(None, (re.search(pattern, marked) for pattern in patterns)), None)
        parts += [whole[0]] if whole else re.findall(rf"[^\d\n.,;>]{{0,40}}{SLOT}[^\w\s]*", marked)[:1]
    return "\n".join(parts).strip()


def formats_in_prompt(task: Task) -> list[str]:
    """Those that its instructions show: tags, fences, boxes, JSON, and labels such as `RESULT:`."""
    text = prompt_text(task)
    inner = [f"```{language}\n{SLOT}\n```" for language in re.findall(r"```(\w+)", text)[-1:]]
    inner += [f"\\boxed{{{SLOT}}}"] * ("boxed" in text)
    inner += [json.dumps({name: "@"}).replace("@", SLOT) for name in re.findall(r'[{,]\s*"(\w+)"\s*:', text)[-2:]]
    inner += [f"{left}{SLOT}{right}" for left, right in (("[[", "]]"), ("**", "**"), ("(", ")")) if left in text]
    labels = r"""(?:^|["'`]|(?<=[a-z]) (?=[A-Z]))([A-Z][\w ]{0,20}:|=>|[@#]{2,}) ?(?=["'`<\[{$.A-Z])"""
    inner += [f"{label} {SLOT}" for label in re.findall(labels, text, re.M)[-2:]]
    tags = [tag for tag in dict.fromkeys(re.findall(r"<(\w+)>", text)) if f"</{tag}>" in text][:3]
    tagged = []
    for content, gap in ((content, gap) for content in [SLOT, *inner[:2]] for gap in ("", "\n") if tags):
        before = "".join(f"<{tag}>{gap}{THOUGHT}{gap}</{tag}>\n" for tag in tags[:-1])
        last = f"<{tags[-1]}>{gap}{content}{gap}</{tags[-1]}>"
        tagged.append(before + last if tags[-1] != "think" else _THINKING + content)
    if opened := re.search(r"<(\w+)>\s*\Z", text):  # The prompt opens this tag, so the completion must not.
        tagged += [one.removeprefix(f"<{opened[1]}>") for one in tagged]
    return list(dict.fromkeys([*tagged, *inner]))
