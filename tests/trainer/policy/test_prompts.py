"""Every shape of prompt, on the chat templates that TRL ships and on small ones of our own."""

import base64
import importlib.util
import json
import logging
import shutil
from contextlib import suppress
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import SPECIAL, VOCABULARY, byte_tokenizer, save_model
from tiny_vision import noise

import shunt
from shunt.cli.main import main
from shunt.core.data.files import read_tasks
from shunt.core.data.images import picture_of, with_images
from shunt.core.errors import InputError
from shunt.core.records import Task, Text
from shunt.core.user import functions
from shunt.envs.sandbox.extraction import extract_code
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.sampling.rollouts import roll_out

TRL = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(file.stem for file in TRL.glob("*.jinja") if "training" not in file.stem)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string", "description": "It."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks up.", "parameters": schema}}


def called(arguments, name="clock"):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
    result = says("tool", "half past nine", name=name, tool_call_id="abcdefghi")
    return [says("user", "Time?"), says("assistant", None, tool_calls=[call]), result]


def with_template(folder, template):
    byte_tokenizer(chat_template=template).save_pretrained(save_model(folder))
    return Tokens(str(folder))


def trl_template(name):
    return (TRL / f"{name}.jinja").read_text()


def shown(tokens, prompt, **columns):
    [task] = read_tasks([{"prompt": prompt, **columns}])
    return tokens.render(with_images(task, Path()))


def as_transformers_shows(tokens, messages, **options):
    """In both forms of content, and empty where the template raises."""
    texts = []
    for form in (messages, [says(one["role"], [text(one["content"])]) for one in messages]):
        with suppress(Exception):
            texts.append(
                tokens.tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=True, **options)
            )
    return "".join(one for one in texts if "Hi" in one or "Time?" in one)


def shown_or_none(tokens, prompt, **columns):
    try:
        return shown(tokens, prompt, **columns)
    except InputError as error:
        assert "task 1: the chat template" in str(error)
        return None


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.slow
def test_a_real_template_shows_everything_or_the_task_is_refused(tmp_path, name):
    tokens = with_template(tmp_path, trl_template(name))
    plain = shown(tokens, [says("user", "Name a bird.")])
    assert "Name a bird." in plain
    assert shown(tokens, [says("user", [text("Name a bird.") | {"image": None}], tool_calls=None)]) == plain
    if not name.startswith(("smolvlm", "idefics", "llava")):  # these take only parts
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        assert plain == tokens.tokenizer.apply_chat_template([says("user", "Name a bird.")], **options)

    assert shown(tokens, [says("user", "Count."), says("assistant", "One, two,")]).endswith("One, two,")
    # What the template can show is shown, and what it cannot is refused.
    asks = [{"prompt": [says(role, "Be brief"), says("user", "Hi")]} for role in ("system", "narrator")]
    for asked in [*asks, {"prompt": [says("user", "Time?")], "tools": [tool("Be brief", "city")]}]:
        prompt, options = asked.pop("prompt"), asked
        found = shown_or_none(tokens, prompt, **options)
        assert (found is not None) == ("Be brief" in as_transformers_shows(tokens, prompt, **options))
        assert found is None or "Be brief" in found
    as_object, as_json = (shown_or_none(tokens, called(given)) for given in ({"city": "Oslo"}, '{"city": "Oslo"}'))
    assert as_object == as_json
    if as_object:
        assert all(word in as_object for word in ("clock", "Oslo", "half past nine"))
        assert not any(garbled in as_object for garbled in ('\\"city', "'city'"))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma4"])
def test_tools_and_calls_are_shown_as_transformers_shows_them(tmp_path, name):
    tokens, tools = with_template(tmp_path, trl_template(name)), [tool("clock", "city")]
    messages = called({"city": "Oslo"})
    messages[1]["content"] = ""
    expected = tokens.tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    for spelled in (tools, json.dumps(tools), [json.dumps(tools[0])]):
        assert shown(tokens, called('{"city": "Oslo"}'), tools=spelled) == expected


@pytest.mark.parametrize("mixed", [False, True])
def test_parquet_and_datasets_give_the_prompts_of_jsonl(tmp_path, mixed):
    import datasets

    tokens = with_template(tmp_path, trl_template("qwen3"))
    rows = [
        {"prompt": called({"city": "Oslo"}), "tools": [tool("clock", "city")], "chat_template_kwargs": None},
        {
            "prompt": called({"a": "x"}, "f"),
            "tools": [tool("f", "a")],
            "chat_template_kwargs": {"enable_thinking": True},
        },
    ]
    if mixed:  # then `datasets` stores JSON text
        rows[0]["prompt"][0]["content"] = [text("Time?")]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json" if mixed else None)
    dataset.to_parquet(tmp_path / "tasks.parquet")
    expected = [tokens.render(task) for task in read_tasks(rows)]
    assert [prompt.endswith("</think>\n\n") for prompt in expected] == [True, False]
    for source in (dataset, tmp_path / "tasks.parquet"):
        assert [tokens.render(task) for task in read_tasks(source)] == expected


def test_records_from_pandas_hold_arrays(tmp_path):
    import pandas

    tokens, schema = with_template(tmp_path, trl_template("qwen3")), tool("clock", "city")
    schema["function"]["parameters"]["required"] = ["city"]
    row = {"prompt": called({"city": [1, 2]}), "tools": [schema], "videos": []}
    pandas.DataFrame([row]).to_parquet(tmp_path / "t.parquet")
    [record] = pandas.read_parquet(tmp_path / "t.parquet").to_dict("records")
    assert shown(tokens, **record) == shown(tokens, **row)


def test_an_unusual_role_gets_a_notice(llama, caplog):
    assert "User: Hi" in shown(Tokens(llama), [says("User", "Hi")])
    assert "The role 'User'" in caplog.text


def test_a_null_argument_in_json_is_shown(tmp_path):
    assert '{"city": null}' in shown(with_template(tmp_path, trl_template("qwen3")), called({"city": None}))


@pytest.mark.parametrize(
    ("prompt", "columns", "message"),
    [
        ([says("user", [{"type": "video", "video": "a.mp4"}])], {}, "task 1: .*type 'video'"),
        ([says("user", [{"type": "input_audio"}])], {}, "task 1: .*type 'input_audio'"),
        ([says("user", "<video>What?")], {"videos": ["a.mp4"]}, "has video"),
        ([says("user", [{"type": "image"}, text("?")])], {}, "task 1: .*places for 1 images, and it has 0"),
        ([says("user", [{"type": "image", "url": "https://example.invalid/a.png"}])], {}, "downloads no images"),
        ([says("user", "?", images=["a.png"])], {}, "a message has `images`"),
        ([says("user", "?")], {"tools": [tool("clock", "city")]}, "task 1: the chat template leaves out its tools"),
        ([says("user", "?")], {"tools": '[{"type": '}, "list of JSON schemas"),
        ([says("user", "?")], {"chat_template_kwargs": {"tokenize": True}}, "cannot set `tokenize`"),
        ("Time?", {"tools": [tool("clock", "city")]}, "write the prompt as messages"),
        (called({}), {}, r"leaves out the tool call of message 2 \(assistant\)"),
        (called({})[:2], {}, "ends with a tool call"),
        (called("{city"), {}, "no JSON object"),
    ],
)
def test_what_cannot_be_shown_is_an_error(llama, prompt, columns, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        shown(Tokens(llama), prompt, **columns)


def test_a_tools_column_of_names_is_an_ordinary_column(llama, caplog):
    with caplog.at_level(logging.WARNING, "shunt"):
        assert shown(Tokens(llama), "Hi", tools=["hammer"]) == "Hi"
    assert "not shown" in caplog.text


def test_without_a_template_parts_are_text_and_a_prefill_stays_open(tmp_path):
    (Path(save_model(tmp_path)) / "chat_template.jinja").unlink()
    tokens = Tokens(str(tmp_path))
    assert shown(tokens, [says("system", "a"), says("user", [text("b")])]) == "a\n\nb\n\n"
    assert shown(tokens, [says("user", "a"), says("assistant", "b")]) == "a\n\nb"


def test_an_image_in_a_message_is_the_image_in_a_column(tmp_path):
    noise(0).save(file := tmp_path / "a b.png")
    encoded = base64.b64encode(file.read_bytes()).decode()
    parts = [
        {"type": "image", "image": noise(0)},
        {"type": "image", "image": "a b.png", "text": None},
        {"type": "image", "path": str(file)},
        {"type": "image", "url": file.as_uri()},
        {"type": "image", "image": file.read_bytes()},
        {"type": "image", "image": {"bytes": file.read_bytes(), "path": None}},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
    ]
    for part in parts:
        row = {"prompt": [says("user", [{"type": "image"}, part, text("?")])], "images": [noise(1)]}
        task = with_images(read_tasks([row])[0], tmp_path)
        assert task.images == (picture_of(noise(1)), picture_of(noise(0)))
        assert task.prompt == [says("user", [{"type": "image"}, {"type": "image"}, text("?")])]


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_markers_place_images(tiny_vision_model, architecture):
    tokens, images = Tokens(tiny_vision_model(architecture)), [noise(0), noise(1)]
    parts = [text("A"), {"type": "image"}, text("or B"), {"type": "image"}]
    expected = shown(tokens, [says("user", parts)], images=images)
    assert shown(tokens, [says("user", "A<image>or B<image>")], images=images) == expected
    assert shown(tokens, "A<image>or B<image>", images=images) in expected
    with pytest.raises(InputError, match="places for 1 images, and it has 2"):
        shown(tokens, [says("user", "A<image>")], images=images)
    with pytest.raises(InputError, match="has no image"):
        tokens.check_prompts([Task(1, [says("user", "A<image>")])], 99, 1)


@pytest.mark.parametrize("special", [True, False])
def test_graders_see_think_tags_and_trl_functions_see_trls_text(tmp_path, special):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokenizer.save_pretrained(save_model(tmp_path, vocab_size=VOCABULARY + 2))
    tokens, draft = Tokens(str(tmp_path)), "\n```python\ndef f(): pass\n```\n"

    def written(prompt, answer):
        ids = [*tokenizer.encode(answer, add_special_tokens=False), 2]
        task = Task(1, prompt)
        policy = SimpleNamespace(tokens=tokens, prompt_row=lambda _, ids: ids)
        [[rollout]] = roll_out(
            policy, SimpleNamespace(sample=lambda *_: [[(Text(tuple(ids)),)]]), [task], [[0]], "base"
        )
        [for_reward] = functions.UserFunction(
            lambda completions: completions, "reward", [task], functions.Hooks()
        ).start([rollout])()
        assert for_reward == tokenizer.decode(ids, skip_special_tokens=True)
        return extract_code(rollout.text, "f")

    assert not written("Go", f"<think>{draft}")
    assert not written("Go<think>\n", draft)
    assert written("Go", f"<think>Hm.</think>{draft}")
    assert written("Go<think>\n", f"Hm.\n</think>{draft}")


def test_a_token_beyond_the_embedding_is_named(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(save_model(tmp_path))
    tokens = Tokens(str(tmp_path))
    with pytest.raises(InputError, match=f"task 7: its token '<new>' has the id {VOCABULARY}"):
        tokens.check_prompts([Task(7, "a<new>")], 99, 1)
    with pytest.raises(InputError, match="embedding"):
        tokens.recorded(Task(7, "a"), "<new>")


def test_a_huge_prompt_is_refused_from_its_start(llama):
    with pytest.raises(InputError, match=r"t.jsonl:3: task 7: .*more than \d{5} tokens"):
        Tokens(llama).check_prompts([Task(7, "word " * 500_000, where="t.jsonl:3")], 99, 1)


def chat_job(job):
    return job | {"tasks": [{"prompt": [says("user", f"Say {n}")]} for n in range(4)], "steps": 1, "eval": False}


@pytest.mark.slow
def test_an_adapters_template_is_used_and_kept(job, tmp_path):
    job, adapter, run = chat_job(job), tmp_path / "adapter", tmp_path / "second"
    shunt.train(job)
    shunt.export(job["out"], adapter)
    before = shunt.load(adapter, device="cpu").ask("Hi")
    template = "{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
    byte_tokenizer(chat_template=template, eos_token=SPECIAL[0]).save_pretrained(adapter)
    assert shunt.load(adapter, device="cpu").ask("Hi") != before

    shunt.train(job, adapter=adapter, out=run)
    shutil.rmtree(adapter)
    shunt.train(resume=run, tasks=job["tasks"], steps=2)
    assert (run / "prompt.txt").read_text().endswith("]<pad>")
    for merge in (False, True):
        shunt.export(run, out := tmp_path / f"export-{merge}", merge=merge)
        tokens = shunt.load(out, device="cpu")._policy.tokens
        assert (shown(tokens, [says("user", "Hi")]), tokens.stop_ids[0]) == ("[Hi]<pad>", 0)


def test_eval_uses_an_adapters_template(job, tmp_path, capsys):
    shunt.train(chat_job(job))
    shunt.export(job["out"], adapter := tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{{ raise_exception('its own') }}")
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": [says("user", "Hi")]}))
    assert main(["eval", str(adapter), "--tasks", str(tmp_path / "chat.jsonl"), "--reward", job["reward"]]) == 2
    assert "its own" in capsys.readouterr().err


def test_a_template_prints_the_day_on_which_the_run_began(job, tmp_path, monkeypatch):
    from shunt.trainer.policy.chat_setup import ChatSetup

    with_template(tmp_path / "model", "{% set f = '%d %b %Y' %}{{ strftime_now(f) }}{{ messages[0].content }}")
    job = chat_job(job) | {"model": tmp_path / "model"}
    monkeypatch.setattr(ChatSetup, "of_adapter", lambda _: ChatSetup(date(2031, 2, 3)))
    shunt.train(job)
    monkeypatch.undo()
    shunt.train(resume=job["out"], tasks=job["tasks"], steps=2)
    assert Path(job["out"], "prompt.txt").read_text().startswith("03 Feb 2031Say")


def test_a_run_of_version_0_1_goes_on_with_its_own_prompts(job, monkeypatch):
    from shunt.trainer.policy.chat_setup import ChatSetup

    row = {"prompt": [says("user", "Count."), says("assistant", "One,")], "tools": [tool("clock", "city")]}
    with monkeypatch.context() as patch:
        patch.setattr(ChatSetup, "of_adapter", lambda _: ChatSetup(unchecked=True))
        shunt.train(chat_job(job), tasks=[row])
    Path(job["out"], "chat.json").unlink()
    for steps in (2, 3):
        shunt.train(resume=job["out"], tasks=[row], steps=steps)
        assert Path(job["out"], "prompt.txt").read_text() == "<s>user: Count.</s>assistant: One,</s>assistant: "
