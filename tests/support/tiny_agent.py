"""A tiny random model that calls tools: each call is one token of its vocabulary, and its head favours those."""

import json
from pathlib import Path

import torch
import transformers
import trl
from tiny import SIZE, SPECIAL, TEMPLATE, byte_tokenizer

CALLS = [("add", {"amount": 1}), ("add", {"amount": 2}), ("look", {}), ("add", {"amount": -1}), ("fly", {})]


def as_json(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def as_llama(name, arguments):
    return f'{{"name": "{name}", "parameters": {json.dumps(arguments)}}}'


def as_tags(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


# By the name of the template in TRL: how it writes a call, the token that ends a turn, and its other special tokens.
FORMS = {
    "qwen3": (as_json, "<|im_end|>", ["<|im_start|>"]),  # It rewrites earlier turns.
    "qwen3_5_nothink": (as_tags, "<|im_end|>", ["<|im_start|>"]),
    "llama3_1": (as_llama, "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
    "without tools": (as_json, "</s>", []),
}


def template_of(name):
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text("utf-8")


def save_agent(folder, form="qwen3", architecture="llama", calls=CALLS, **changes):
    write, stop, others = FORMS[form]
    template = TEMPLATE if form == "without tools" else template_of(form)
    tokenizer = byte_tokenizer([*SPECIAL[:2], stop, *others], eos_token=stop, chat_template=template)
    tokenizer.add_special_tokens({"extra_special_tokens": others})
    texts = [write(*call) for call in calls]
    tokenizer.add_tokens([*texts, texts[0][:22] + "?"])  # The last is cut short.
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = SIZE | ids | {"initializer_range": 0.1, "max_position_embeddings": 4096} | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    embedding, head, first = model.get_input_embeddings().weight.data, model.lm_head.weight.data, -len(calls) - 1
    embedding[:, :2] = head[:, :2] = 0
    embedding[first:, 0] = embedding[:first, 1] = 8
    head[2, 0] = head[first:, 1] = 3  # A call ends the turn, and anything else is followed by a call.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


COUNTER = '''
class Counter:
    def reset(self, goal, **row):
        self.total, self.goal = 0, goal
        return f" Reach {goal}."

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("only upwards")
        self.total += amount
        return self.total

    def look(self) -> str:
        """Say the total."""
        return f"The total is {self.total}."

    def get_reward(self):
        return -abs(self.goal - self.total)
'''
