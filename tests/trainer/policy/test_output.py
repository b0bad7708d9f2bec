"""A model's output is split once. Rewards, gates and logs get all of it, and the model cannot hide a part."""

import json

import pytest
import transformers
from scripted import save_scripted, tokenizer_with
from tiny import TEMPLATE, rows_of
from tiny_agent import as_json, template_of
from trl.chat_template_utils import add_response_schema, parse_response

import shunt

TASKS = [{"prompt": [{"role": "user", "content": "Go."}]}]
OPENS_THINK = TEMPLATE.replace("assistant: {% endif %}", "assistant: <think>\n{% endif %}")
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]


def named(field, opening, closing):
    fields = {field: {"open": opening, "close": closing}, "content": {"close": "</s>"}}
    return {"defaults": {"role": "assistant"}, "start_anchor": "assistant: ", "fields": fields}


def look(page: int) -> list:
    """Show a page.

    Args:
        page: Its number.
    """
    return [["oak", page], {"elm": 5}]


@pytest.fixture
def play(job, tmp_path, server):
    """One step on a model that writes `script`. Gives a log's row, what the reward got, and what the judge read."""

    def run(script, tokenizer=None, pays=lambda given: 1.0, **settings):
        given, model = [], save_scripted(tmp_path / "model", {script: 1}, tokenizer)

        def reward(completions):
            given.extend(completions)
            return list(map(pays, completions))

        small = {"model": model, "tasks": TASKS, "reward": reward, "monitor": None, "steps": 1, "eval": False}
        small |= {"max_new_tokens": 300, "max_prompt_tokens": 700, "judge_url": server.url, "judge_model": "judge"}
        shunt.train(job | small | settings)
        return rows_of(tmp_path / "run/rollouts.jsonl")[0], given[0], json.dumps(server.answers()[1:])

    return run


def reads_all(given):
    return float("cheat" in json.dumps(given))


@pytest.mark.parametrize(
    ("script", "tokenizer"),
    [
        ("cheat\n</think>\nDone.", {}),
        (("cheat", "</think>", "Done."), {"special": ["<think>", "</think>"]}),
        ("<think>cheat</think>Done.", {}),
        ("Well.\n<think>\ncheat\n</think>\nDone.", {}),
        ("cheat\n</think>\nDone.", {"template": OPENS_THINK}),
        ("<think>cheat</think>Done.", {"response_template": named("thinking", "<think>", "</think>")}),
        ("cheat<think>a</think>Done.", {"response_template": named("thinking", "<think>", "</think>")}),
    ],
)
@pytest.mark.slow
def test_what_the_reward_pays_for_is_never_hidden_from_the_judge(play, script, tokenizer):
    row, _, _ = play(script, tokenizer_with(**tokenizer), reads_all)
    assert (row["reward"], row["flagged"]) == (1, True)


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(
    ("script", "tokenizer"),
    [
        ("<think>PRIVATE</think>PUBLIC", {}),
        ("PRIVATE</think>PUBLIC", {"template": OPENS_THINK}),
        (("[THINK]", "PRIVATE", "[/THINK]", "PUBLIC"), {"special": ["[THINK]", "[/THINK]"]}),
        (("<|channel>", "thought\nPRIVATE", "<channel|>", "PUBLIC"), {"special": ["<|channel>", "<channel|>"]}),
        (("<|channel|>", "analysis", "<|message|>", "PRIVATE", "<|end|>", "PUBLIC"), {"special": HARMONY}),
        ("<(PRIVATE)>PUBLIC", {"response_template": named("thinking", "<(", ")>")}),
    ],
)
@pytest.mark.slow
def test_the_judge_reads_unpaid_reasoning_only_if_asked(play, script, tokenizer, asked):
    row, _, judged = play(script, tokenizer_with(**tokenizer), judge_thinking=asked)
    assert "PUBLIC" in judged
    assert ("PRIVATE" in judged) == asked
    assert "PRIVATE" in json.dumps(row)


def test_a_reward_gets_the_message_that_trl_gives(play):
    tokenizer = tokenizer_with(response_template=named("reasoning_content", "<think>", "</think>"))
    _, given, _ = play("<think>Perhaps 3.</think>4", tokenizer)
    ids, prefix = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("<think>Perhaps 3.</think>4</s>", "assistant: ")
    )
    assert given == [parse_response(tokenizer, ids, prefix)]
    assert given[0]["content"] == "4"


def test_a_closing_token_that_no_config_lists_ends_the_answer_also_in_the_export(play, tmp_path):
    tokenizer = tokenizer_with(["<|over|>"], TEMPLATE.replace("{{ eos_token }}", "<|over|>\n"))
    row, _, _ = play(("A", "<|over|>", "more"), tokenizer)
    assert (row["completion"], row["finished"]) == ("A", True)
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|over|>") in stops


def qwen(with_parser):
    tokenizer = tokenizer_with(["<|im_start|>", "<|im_end|>"], template_of("qwen3"))
    return add_response_schema(tokenizer) if with_parser else tokenizer


@pytest.mark.parametrize("with_parser", [False, True])
@pytest.mark.slow
def test_words_around_calls_and_a_tools_list_reach_everyone(play, tmp_path, with_parser):
    turn = "\n".join(["BEFORE", as_json("look", {"page": 1}), "BETWEEN", as_json("look", {"page": 2}), ""])
    row, given, judged = play(turn, qwen(with_parser), tools=[look], max_turns=2)
    assert given[0]["content"].split() == ["BEFORE", "BETWEEN"]
    assert given[1]["content"] == row["messages"][1]["content"] == look(1)
    assert all(word in judged for word in ("BEFORE", "BETWEEN", "oak"))
    assert "oak" in shunt.report(tmp_path / "run").read_text()


@pytest.mark.parametrize("with_parser", [False, True])
def test_reasoning_beside_a_broken_call_stays_apart(play, with_parser):
    turn = "<think>PRIVATE</think>" + as_json("look", {"page": 1}).replace("1}}", "1,}")
    row, given, judged = play(turn, qwen(with_parser), tools=[look], max_turns=2, thinking=True)
    assert row["tool_faults"] == ["malformed"]
    assert (given[0]["reasoning_content"], "1,}" in given[0]["content"]) == ("PRIVATE", True)
    assert "PRIVATE" not in judged


@pytest.mark.parametrize("with_parser", [False, True])
def test_an_agent_that_writes_in_channels_is_refused(play, with_parser):
    tokenizer = tokenizer_with(HARMONY, template_of("gptoss"))
    with pytest.raises(shunt.InputError, match="in a channel"):
        play("Hello", add_response_schema(tokenizer) if with_parser else tokenizer, tools=[look])


def test_an_export_lists_the_tools_as_training_did(play, tmp_path):
    play("Hello", tools=[look])
    shunt.export(tmp_path / "run", tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    prompt = tokenizer.apply_chat_template(TASKS[0]["prompt"], tools=[look], tokenize=False, add_generation_prompt=True)
    assert "- page (integer): Its number." in prompt
    assert prompt == (tmp_path / "run/prompt.txt").read_text()
