"""Tells reasoning from words, for a model whose tokenizer has no `response_template` that does."""

import re

from shunt.core.records import Message, Turns

KEYS = ("reasoning_content", "thinking", "reasoning")  # that a message may hold it under
# How a block opens, and a pattern for how it closes.
BLOCKS = {
    "<think>": r"</think>",
    "[THINK]": r"\[/THINK\]",
    "<|channel>thought": r"<channel\|>",
    "<|channel|>analysis<|message|>": r"<\|end\|>(?:<\|start\|>assistant<\|channel\|>final<\|message\|>)?",
}
TAGS = {tag for pair in BLOCKS.items() for tag in re.findall(r"<[^<>]+>|\[.+?\]", "".join(pair).replace("\\", ""))}


def opened_by(prompt: str) -> str:
    """The opening of a block that the prompt leaves the model in, or nothing."""
    return next((opening for opening in BLOCKS if prompt.rstrip().endswith(opening)), "")


def split_reasoning(text: str, opened: str = "") -> Message:
    """Only a block that the turn begins in is reasoning. A tag anywhere else is a word like any other."""
    for opening, closing in BLOCKS.items() if (opened + text).lstrip().startswith(tuple(BLOCKS)) else ():
        if found := re.match(rf"\s*{re.escape(opening)}(.*?)(?:{closing}|\Z)\s*", opened + text, re.DOTALL):
            thought, words = found[1].strip(), (opened + text)[found.end() :]
            return {"role": "assistant", **({"reasoning_content": thought} if thought else {}), "content": words}
    return {"role": "assistant", "content": text}


def inline_turn(text: str, opened: str = "") -> str:
    """One answer, which stays whole as text. If it never leaves the block that the prompt opened, the text says so."""
    if (message := split_reasoning(text, opened))["content"] == text and not opened:
        return str(text)
    is_stuck = opened and not re.search(BLOCKS[opened], text)
    turns = Turns(f"{opened}\n{text}" if is_stuck else text)
    turns.messages, turns.spans, turns.is_inline = [message], [(0, len(turns))], True
    return turns if message["content"] != text else str(turns)


def reasoning_of(message: Message) -> str:
    return "\n".join(str(message[key]) for key in KEYS if message.get(key))
