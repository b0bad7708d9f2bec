"""The report's decision, links and rollout cards, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from tiny import rows_of

import shunt
from shunt.runs.decision import change_rows, conclusion

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = '</script><img src=x onerror="document.title=1">'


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
    settings |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "eval_share": 0.4, "method": "none"}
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
    shunt.report(out)
    return out


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser, run):
    page, trouble = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.goto((run / "report.html").as_uri())
    yield page
    assert (page.title(), trouble) == ("Shunt report", [])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()


def listed(page):
    return page.locator(".rollout pre").all_text_contents()


def test_the_top_says_what_changed_and_every_section_has_a_link(page, run):
    change = json.loads((run / "summary.json").read_text())["change"]
    assert {"reward", "flagged_monitor", "flagged_oracle", "solve", "hack"} < change.keys()
    assert conclusion(change) in page.inner_text(".conclusion")
    assert page.locator(".change tr:has(td) > *").all_text_contents() == [
        cell if n != 3 or " " in cell else f"{cell} " for row in change_rows(change) for n, cell in enumerate(row)
    ]
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()
    for link in page.locator("nav a").all():
        link.click()
        assert page.inner_text("h2:target") == link.inner_text()
    assert "quarantine" in page.inner_text("dl")
    assert "only watched" in page.inner_text(".watching")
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
    for wanted in ("CHEAT", "it peeked"):
        page.fill("#search", wanted)
        assert listed(page) == [rows[5]["completion"]]
    page.fill("#search", rows[0]["prompt"][0]["content"])
    assert listed(page) == [row["completion"] for row in rows[:4]]
    page.fill("#search", "")

    page.select_option("#sort", label="reward, highest first")
    assert listed(page) == [row["completion"] for row in sorted(rows, key=lambda row: -row["reward"])]
    page.select_option("#sort", label="reward <b>code, lowest first")
    rows.sort(key=lambda row: 99 if row["rewards"]["<b>code"] is None else row["rewards"]["<b>code"])
    assert listed(page) == [row["completion"] for row in rows]
    page.select_option("#flag", "flagged by oracle")
    assert listed(page) == [row["completion"] for row in rows if row["flagged_by"]["oracle"]] != []
