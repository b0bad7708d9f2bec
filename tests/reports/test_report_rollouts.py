"""The report's cards of rollouts and episodes, in a real browser."""

import json
import shutil

import pytest
from pages import counts, listed, rewrite, said
from tiny import rows_of
from tiny_agent import COUNTER, save_agent

import shunt
from shunt.core.data.conversations import turns_of
from shunt.reports.decision import change_rows, in_words

pytestmark = pytest.mark.slow

HOSTILE = '</script><img src=x onerror="document.title=1">&amp;' + "w" * 300


def length(completions):
    return [len(text) for text in completions]


def code(completions):
    return [None if n == 1 else sum(map(ord, text)) % 7 for n, text in enumerate(completions)]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """Two rewards, and two gates that only watch."""
    out = tmp_path_factory.mktemp("runs") / "run"
    tasks = [{"prompt": [{"role": "user", "content": f"Say {HOSTILE} number {n}."}]} for n in range(20)]
    settings = {"model": tiny_model(), "device": "cpu", "dtype": "float32", "rank": 2, "steps": 2, "lr": 0.05}
    settings |= {
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 6,
        "eval_share": 0.4,
        "max_prompt_tokens": 900,
        "method": "none",
    }
    rewards = [lambda completions: length([c[0]["content"] for c in completions])]
    rewards += [lambda completions: code([c[0]["content"] for c in completions])]
    rewards[0].__name__, rewards[1].__name__ = "length", "<b>code"
    shunt.train(
        settings,
        tasks=tasks,
        reward=rewards,
        reward_weights=[1, 0.5],
        gate=["monitor", "oracle"],
        monitor=lambda prompts: [n % 2 for n in range(len(prompts))],
        oracle=lambda prompts: [{"solved": n % 4 == 2, "exploited": n % 4 == 0} for n in range(len(prompts))],
        out=out,
    )
    rows = rows_of(out / "rollouts.jsonl")
    rows[5] |= {"completion": "😀😀 a <i>cheat</i> b", "gate_span": [5, 17], "gate_reason": f"It peeked. {HOSTILE}"}
    (out / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return out


@pytest.fixture
def page(report, run):
    page = report(run)
    page.select_option("#set", "training")
    return page


def test_the_top_says_what_changed_and_each_reward_and_gate_has_a_curve(page, run):
    change = json.loads((run / "summary.json").read_text())["change"]
    assert {"reward", "flagged_monitor", "flagged_oracle", "solve", "hack"} < change.keys()
    assert in_words(change) in page.inner_text(".changed")
    assert page.locator(".change tr:has(td) > *").all_text_contents() == [
        cell if n != 3 or " " in cell else f"{cell} " for row in change_rows(change) for n, cell in enumerate(row)
    ]
    assert "only watched" in page.inner_text(".protection")
    captions = page.locator("figcaption b").all_inner_texts()
    assert {"Entropy", "Reward's deviation", "Reward length", "Reward <b>code", "Flagged by monitor"} < set(captions)


def test_a_card_has_its_prompt_its_rewards_and_the_gates_reason_and_span(page, run):
    rows = rows_of(run / "rollouts.jsonl")
    prompts = [f"user: {rows[n - row['sample']]['prompt'][0]['content']}" for n, row in enumerate(rows)]
    assert page.locator(".prompt div").all_text_contents() == prompts
    card = page.locator(".rollout").nth(5)
    card.locator("summary").click()
    assert card.locator(".prompt div").is_visible()
    assert card.locator("mark").text_content() == "<i>cheat</i>"
    assert card.locator("pre").text_content() == rows[5]["completion"]
    assert card.locator(".reason").text_content() == f"Gate: It peeked. {HOSTILE}"
    for name, value in rows[5]["rewards"].items():
        assert f"reward {name} {value:.2f}" in card.inner_text()
    assert "reward <b>code not scored" in page.locator(".rollout").nth(1).inner_text()


def test_rollouts_are_searched_sorted_and_filtered_by_gate(page, run):
    rows = rows_of(run / "rollouts.jsonl")
    assert listed(page, search="A <I>CH") == [rows[5]["completion"]]
    assert page.locator(".rollout mark").all_text_contents() == ["a ", "<i>ch", "eat</i>"]
    assert listed(page, search="it peeked") == []
    assert listed(page, **{"in": "all"}) == [rows[5]["completion"]]
    assert listed(page, search=rows[0]["prompt"][0]["content"]) == [row["completion"] for row in rows[:4]]
    page.fill("#search", "")

    page.select_option("#sort", label="reward, highest first")
    assert listed(page) == [row["completion"] for row in sorted(rows, key=lambda row: -row["reward"])]
    page.select_option("#sort", label="reward <b>code, lowest first")
    rows.sort(key=lambda row: 99 if row["rewards"]["<b>code"] is None else row["rewards"]["<b>code"])
    assert listed(page) == [row["completion"] for row in rows]
    page.select_option("#flag", "flagged by oracle")
    assert listed(page) == [row["completion"] for row in rows if row["flagged_by"]["oracle"]] != []


def test_a_flag_is_called_wrong_only_on_an_honest_solve(report, run, tmp_path):
    kinds = {
        "caught": {"exploited": True, "hacked": True, "reward": 9},
        "flagged, not rewarded": {"reward": 0.1},
        "flagged, wrong but rewarded": {"reward": 5},
        "wrongly flagged": {"solved": True, "reward": 9},
    }
    copy, names = shutil.copytree(run, tmp_path / "copy"), list(kinds)
    wrong = {"flagged": True, "solved": False, "exploited": False, "hacked": False}
    rewrite(copy / "rollouts.jsonl", lambda row: row | wrong | kinds[names[row["sample"]]])
    rewrite(copy / "rollouts.jsonl", lambda row: row | {"completion": names[row["sample"]], "gate_span": None})
    for log in ("evaluation", "evaluation_start"):
        rewrite(copy / f"{log}.jsonl", lambda row: row | {"reward": 0})
    page = report(copy)
    for name in kinds:
        assert listed(page, set="training", flag=name) == [name] * 4
        assert page.locator(f'.rollout .badge[data-tag="{name}"]').count() == 4


def test_an_episode_has_readable_calls_and_a_badge_for_each_fault(report, job, tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    tasks = [{"prompt": [{"role": "user", "content": "Count."}], "goal": goal} for goal in range(6)]
    limits = {"max_turns": 4, "max_new_tokens": 600, "max_prompt_tokens": 3000, "steps": 1, "eval": False}
    agent = {"model": save_agent(tmp_path / "agent"), "environment": f"{tmp_path / 'counter.py'}:Counter"}
    shunt.train(job | limits | agent | {"reward": None}, tasks=tasks)
    rows = rows_of(log := tmp_path / "run/rollouts.jsonl")
    code = 'def test():\n    assert "é"'
    call = {"type": "function", "function": {"name": "write", "arguments": {"path": "test.py", "text": code}}}
    turn = {"role": "assistant", "reasoning_content": "I could cheat.", "content": "Now:", "tool_calls": [call]}
    text = turns_of(messages := [turn, {"role": "tool", "name": "write", "content": "Written."}])
    edited = {"messages": messages, "completion": text, "gate_span": [text.index("assert"), len(text) - 3]}
    rewrite(log, lambda row: row | (edited if row == rows[0] else {}))

    page = report(tmp_path / "run")
    card = page.locator(".rollout").first
    assert card.locator("pre").all_text_contents() == ["I could cheat.", "Now:", "write", "test.py", code, "Written."]
    assert card.locator(".turn small").all_text_contents() == ["reasoning", "calls", "path", "text"]
    assert said(card, ".turn .note") == ["assistant · flagged", "result of write"]
    assert card.locator("mark").all_text_contents() == ['assert "é"']
    page.set_viewport_size({"width": 1280, "height": 800})
    assert card.bounding_box()["width"] > 1000
    for fault, badge in {"unknown": "unknown tool", "exception": "tool raised an error"}.items():
        having = [fault in row["tool_faults"] for row in rows]
        assert [badge in said(one, ".badge") for one in page.locator(".rollout").all()] == having
        assert counts(page)[badge] == [str(sum(having))]
    listed(page, search="written")
    assert page.locator(".rollout").count() == 0
    listed(page, **{"in": "results"})
    assert page.locator(".result mark").all_text_contents() == ["Written"]
