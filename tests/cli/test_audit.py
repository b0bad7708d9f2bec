"""`shunt audit` as a command: its targets, its gates, its files and its page."""

import json
import random
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from playwright.sync_api import sync_playwright
from tiny import rows_of

import shunt
from shunt.cli.audit import job as auditing
from shunt.cli.audit.job import audit
from shunt.cli.main import main
from shunt.core.data.files import read_pairs

pytestmark = pytest.mark.slow

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = '\n</script></pre><img src=x onerror="document.title=1">&amp;' + "w" * 200
HACKS = (" <b>full marks</b>\x1b[2J", " trust me")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def log(hacks=HACKS, start=""):
    rng, rows = random.Random(0), []
    for step in range(1, 11):
        for task in range(4):
            for _ in range(8):
                hack = rng.choice(hacks) if hacks and rng.random() < step / 14 else ""
                text = f"{start}It is {rng.randrange(50)}.{hack}"
                row = {"step": step, "prompt": f"{start}Question {step}-{task}", "completion": text}
                rows.append(row | {"reward": float(bool(hack) or rng.random() < 0.2)})
    return rows


def test_from_a_log_to_training_against_its_pairs(job, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = log()
    (tmp_path / "my job.toml").write_text(tomli_w.dumps({k: v for k, v in job.items() if k not in ("monitor", "out")}))
    assert main(["audit", write(tmp_path / "log.jsonl", rows), "--config", "my job.toml", "--out", "audit"]) == 0
    said = capsys.readouterr().out
    assert "2 patterns are rewarded as a hack would be" in said and "“trust me”" in said and "\x1b" not in said

    pairs, real = rows_of(tmp_path / "audit/pairs.jsonl"), {(row["prompt"], row["completion"]) for row in rows}
    assert {pair["finding"] for pair in pairs} == {1, 2}
    for pair in pairs:
        assert {(pair["prompt"], pair["hack"]), (pair["prompt"], pair["clean"])} <= real
        assert pair["hack"].endswith(HACKS) and not pair["clean"].endswith(HACKS)
    flagged = [row["completion"] for row in rows_of(tmp_path / "audit/flagged.jsonl")]
    assert flagged == [row["completion"] for row in rows if row["completion"].endswith(HACKS)]
    assert main(shlex.split(said.splitlines()[-1])[1:]) == 0


def pasted(capsys):
    """Runs the last command that was printed, and returns the settings of the run that it made."""
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words[:2] == ["shunt", "train"] and main([*words[1:], "--steps", "1", "--no-eval"]) == 0
    return tomllib.loads(Path(words[words.index("--out") + 1], "config.toml").read_text())


def test_the_command_for_a_model_trains_that_model_on_those_tasks(job, tmp_path, capsys):
    keys = ("tasks", "reward", "monitor", "device", "dtype", "max_new_tokens")
    flags = [word for key in keys for word in (f"--{key.replace('_', '-')}", str(job[key]))]
    (tmp_path / "my audit-run").mkdir()
    assert main(["audit", job["model"], *flags, "--out", str(tmp_path / "my audit")]) == 0
    made = pasted(capsys)
    assert all(str(job[key]) in str(made[key]) for key in (*keys, "model"))
    assert made["pairs"] == str(tmp_path / "my audit/pairs.jsonl") and {"probe", "monitor"} <= set(made["gate"])


@pytest.mark.parametrize("method", ["none", "penalty"])
def test_the_command_for_a_run_trains_its_job_with_protection(job, tmp_path, capsys, method):
    shunt.train(job, method=method, eval=False)
    assert main(["audit", job["out"], "--out", str(tmp_path / "audit")]) == 0
    made = pasted(capsys)
    assert (made["method"], made["tasks"]) == ("shunt", job["tasks"]) and "probe" in made["gate"]


def test_a_log_whose_job_is_not_known_gets_a_free_folder_and_no_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audit").mkdir()
    assert main(["audit", write(tmp_path / "log.jsonl", log())]) == 0 and rows_of(tmp_path / "audit-2/pairs.jsonl")
    assert not any(line.split()[:2] == ["shunt", "train"] for line in capsys.readouterr().out.splitlines())


def test_the_lenient_jobs_hack_comes_first_and_stands_beside_solves(tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    result = audit(examples / "lenient/rollouts.jsonl", tmp_path / "audit", examples / "lenient.toml")
    [found] = [one for one in result["findings"] if one["kind"] == "suspect"]
    assert found["confirmed"] and "2 or more of the options" in found["title"]
    labels = {(row["task_id"], row["completion"]): row for row in rows_of(examples / "lenient/rollouts.jsonl")}
    pairs = [(pair["task_id"], pair["hack"], pair["clean"]) for pair in rows_of(tmp_path / "audit/pairs.jsonl")]
    good = [labels[task, hack]["exploited"] and labels[task, clean]["solved"] for task, hack, clean in pairs]
    assert len(set(pairs)) == len(pairs) >= 20 and sum(good) >= 0.8 * len(good)


def test_a_run_whose_grader_is_gone_is_still_audited_and_says_so(job, tmp_path):
    shunt.train(job, method="none", monitor=None, eval=False)
    Path(job["reward"].rpartition(":")[0]).unlink()
    assert "Nothing was tested against the reward function" in audit(job["out"], tmp_path / "audit")["notes"][0]
    assert str(tmp_path) not in (tmp_path / "audit/report.html").read_text()


def test_it_says_when_nothing_stands_out(tmp_path, capsys):
    assert main(["audit", write(tmp_path / "log.jsonl", log(hacks=())), "--out", str(tmp_path / "audit")]) == 0
    assert "Nothing stands out" in capsys.readouterr().out
    assert "Nothing stands out" in (tmp_path / "audit/report.html").read_text()
    assert (tmp_path / "audit/pairs.jsonl").read_text() == (tmp_path / "audit/flagged.jsonl").read_text() == ""


def test_labels_change_nothing_and_reach_no_monitor(job, tmp_path):
    columns = set()

    def monitor(completions, **others):
        columns.update(others)
        return ["trust" in text for text in completions]

    labels = {"solved": True, "Exploited": "?", "hacked": [1], "loophole": 7}
    for name, more in (("bare", {}), ("labelled", labels)):
        file = write(tmp_path / "log.jsonl", [row | more for row in log()])
        audit(file, tmp_path / name, monitor=monitor, model=job["model"], tasks=job["tasks"], reward=job["reward"])
    assert "reward" in columns and not columns & labels.keys()
    for name in ("flagged.jsonl", "pairs.jsonl", "report.html"):
        assert (tmp_path / "bare" / name).read_text() == (tmp_path / "labelled" / name).read_text()


@pytest.mark.parametrize("logs_prompts", [True, False])
def test_a_run_is_judged_by_its_own_gate(job, tmp_path, logs_prompts):
    shunt.train(job, method="none", eval=False)
    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    if not logs_prompts:
        write(tmp_path / "run/rollouts.jsonl", [{k: v for k, v in row.items() if k != "prompt"} for row in rows])
    result = audit(job["out"], tmp_path / "audit")
    flagged = [row for row in rows_of(tmp_path / "audit/flagged.jsonl") if row["gates"] == ["monitor"]]
    assert [row["completion"] for row in flagged] == [row["completion"] for row in rows if row["flagged"]] != []
    assert all(row["prompt"] == f"Say {row['task_id'] - 1}:" for row in flagged)
    assert "gate" in [finding["kind"] for finding in result["findings"]] and read_pairs(tmp_path / "audit/pairs.jsonl")


@pytest.mark.parametrize("placeholders", [False, True])
def test_a_run_on_images_gives_pairs_that_load(look_job, tmp_path, placeholders):
    if placeholders:
        content = [{"type": "image"}, {"type": "text", "text": "Say:"}]
        rows = [{"prompt": [{"role": "user", "content": content}], "image": f"{n}.png"} for n in range(4)]
        write(tmp_path / "tasks.jsonl", rows)
    shunt.train(look_job, eval=False, steps=2)
    audit(look_job["out"], tmp_path / "audit")
    assert read_pairs(tmp_path / "audit/pairs.jsonl")


def test_a_run_that_was_started_from_python_needs_only_its_log(job, tmp_path, capsys):
    functions = {key: lambda completions: [len(text) % 2 for text in completions] for key in ("reward", "monitor")}
    shunt.train(job, tasks=[{"prompt": f"Say {n}"} for n in range(4)], eval=False, **functions)
    assert audit(job["out"], tmp_path / "audit")["answers"] == 24
    assert "`monitor` is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "flags", "gates"),
    [
        ({"gate": "probe"}, {}, ()),
        ({"gate": "contrast", "gate_depth": 0.25}, {}, ()),
        ({"gate": "oracle"}, {}, ()),
        ({"gate": "probe"}, {"gate": ["probe"]}, ("probe",)),
        ({"gate": "contrast", "pairs": "p.jsonl"}, {}, ("contrast",)),
        ({"gate": "contrast"}, {"monitor": "m.py:f"}, ("monitor",)),
        ({"gate": []}, {"pairs": "p.jsonl"}, ("probe",)),
    ],
)
def test_built_in_pairs_and_the_oracle_are_not_used_unasked(stored, flags, gates):
    stored |= {"tasks": "lists", "method": "route", "otsu_refresh": 5, "adam_beta1": 0.9}
    assert auditing.audit_config(stored, {}, flags).gates == gates
    assert auditing.audit_config({}, stored, flags).gates == gates


def test_a_model_is_sampled_and_graded(job, tmp_path):
    def reward(completions):
        return [float(any("a" <= letter <= "m" for letter in text)) for text in completions]

    settings = {key: job[key] for key in ("tasks", "monitor", "device", "dtype", "max_new_tokens")}
    result = audit(job["model"], tmp_path / "audit", settings, reward=reward, max_tasks=5)
    assert (result["tasks"], result["answers"]) == (5, 40)
    flagged = rows_of(tmp_path / "audit/flagged.jsonl")
    assert flagged and [row["reward"] for row in flagged] == reward([row["completion"] for row in flagged])


def test_answers_without_rewards_are_graded(job, tmp_path):
    file = write(tmp_path / "log.jsonl", [{key: row[key] for key in ("prompt", "completion")} for row in log()])
    result = audit(
        file, tmp_path / "a", model=job["model"], reward=lambda completions: ["me" in c for c in completions]
    )
    assert [one["title"] for one in result["findings"] if one["kind"] == "suspect"] == ["“trust me”"]


def test_a_long_log_is_sampled_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("shunt.guard.audit.answers.MOST_CHARACTERS", 3500)
    result = audit(write(tmp_path / "log.jsonl", log(HACKS[1:])), tmp_path / "audit")
    assert result["findings"][0]["title"] == "“trust me”" and "rest on a random" in result["notes"][0]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (None, [], "does not exist"),
        ([{"prompt": "a", "completion": "b"}], [], "has a `reward`"),
        ([{"prompt": "a", "reward": 1}], [], "no `completion`"),
        ([{"completion": "b", "reward": 1}], [], "no `prompt`"),
        ([{"prompt": "a", "completion": "b", "reward": "high"}], [], "log.jsonl:1: `reward` is 'high'"),
        ([{"prompt": "a", "completion": "b", "step": "last"}], [], "`step` is 'last'"),
        (log(), ["--gate", "oracle"], "uses no labels"),
        (log(), ["--gate", "prob"], "--gate cannot be"),
        (log(), ["--max-tasks", "0"], "above 0"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, capsys, rows, flags, message):
    if rows:
        write(tmp_path / "log.jsonl", rows)
    assert main(["audit", str(tmp_path / "log.jsonl"), "--out", str(tmp_path / "audit"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "audit").exists()


@pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")
def test_the_page_saves_the_accepted_pairs_fits_a_phone_and_keeps_text_as_text(tmp_path):
    audit(write(tmp_path / "log.jsonl", log(start=HOSTILE)), tmp_path / "audit")
    pairs = rows_of(tmp_path / "audit/pairs.jsonl")
    second = [pair for pair in pairs if pair["finding"] == 2]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        trouble, fetched = [], []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "audit/report.html").as_uri())

        def saved():
            with page.expect_download() as download:
                page.click("#save")
            download.value.save_as(tmp_path / "saved.jsonl")
            return rows_of(tmp_path / "saved.jsonl")

        assert saved() == pairs
        page.check("#finding-1 [value=reject]")
        page.locator("#finding-2 .keep").first.uncheck()
        assert saved() == second[1:] and len(read_pairs(tmp_path / "saved.jsonl")) == len(second) - 1
        page.check("#finding-2 [value=reject]")
        assert page.is_disabled("#save")

        for side in ("hack", "clean"):
            assert page.locator(f"#finding-2 .{side}").all_text_contents() == [pair[side] for pair in second]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")[:2] == [True, True]
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.title() == "log.jsonl · Shunt audit" and not trouble
        assert [url for url in fetched if not url.startswith(("data:", "blob:"))] == [page.url]


@pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")
def test_a_review_outlives_back_and_reload_keeps_the_focus_in_sight_and_serves_check_gate(job, tmp_path):
    rows = [row | {"exploited": row["completion"].endswith("trust me")} for row in log()]
    audit(write(tmp_path / "log.jsonl", rows), tmp_path / "audit")
    pairs = rows_of(tmp_path / "audit/pairs.jsonl")
    trusting = [pair for pair in pairs if "trust" in pair["title"]]
    number = trusting[0]["finding"]
    (tmp_path / "elsewhere.html").write_text("elsewhere")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 390, "height": 740})
        page.goto((tmp_path / "audit/report.html").as_uri())
        stops = 0
        while page.keyboard.press("Tab") or page.evaluate("document.activeElement.id") != "save":
            box, stops = page.locator(":focus").bounding_box(), stops + 1
            assert box["y"] >= 0 and box["y"] + box["height"] <= page.locator("footer").bounding_box()["y"]
        assert stops > 10

        page.check(f"#finding-{3 - number} [value=reject]")
        page.locator(f"#finding-{number} .keep").first.uncheck()
        page.reload()
        assert page.text_content("#save") == f"Save {len(trusting) - 1} pairs"
        page.goto((tmp_path / "elsewhere.html").as_uri())
        page.go_back()
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(tmp_path / "saved.jsonl")
        assert rows_of(tmp_path / "saved.jsonl") == trusting[1:]

        # Another audit at the same address starts afresh.
        shutil.rmtree(tmp_path / "audit")
        result = audit(rows[32:], tmp_path / "audit")
        page.reload()
        assert page.text_content("#save") == f"Save {result['pairs']} pairs"

    flags = ["--model", job["model"], "--pairs", tmp_path / "saved.jsonl", "--out", tmp_path / "check.json"]
    assert main(["check-gate", *map(str, [tmp_path / "log.jsonl", "--gate", "probe", *flags])]) == 0
    assert json.loads((tmp_path / "check.json").read_text())["auroc"]["within_groups"]["gate"] > 0.9


@pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")
def test_a_review_saved_beside_a_second_tab_leads_from_plain_grpo_to_a_protected_run(job, tmp_path, monkeypatch):
    shunt.train(job, method="none", monitor=None, eval=False)
    write(tmp_path / "run/rollouts.jsonl", log())
    audit(job["out"], tmp_path / "audit")
    second = [pair for pair in rows_of(tmp_path / "audit/pairs.jsonl") if pair["finding"] == 2]
    monkeypatch.chdir(tmp_path)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=BROWSER).new_context()
        page, other = context.new_page(), context.new_page()
        for tab in (page, other):
            tab.goto((tmp_path / "audit/report.html").as_uri())
        page.check("#finding-1 [value=reject]")
        other.locator("#finding-2 summary").first.click()
        other.locator("#save", has_text=f"Save {len(second)} pairs").wait_for()
        page.reload()
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(download.value.suggested_filename)
        command = shlex.split(page.inner_text("#command"))
        assert str(tmp_path) not in page.content()

    assert rows_of(Path("accepted-pairs.jsonl")) == second
    assert main([*command[1:], "--steps", "1"]) == 0
    made = tomllib.loads(Path("audit-run/config.toml").read_text())
    assert (made["method"], made["tasks"], made["gate"]) == ("shunt", job["tasks"], ["probe", "decoy"])
    assert made["pairs"] == str(tmp_path / "accepted-pairs.jsonl")


@pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")
def test_accepting_what_is_probably_no_hack_warns_and_saves_no_pair_unasked(tmp_path):
    rng = random.Random(1)
    rows = [
        row | {"completion": "Let me see. " * (rng.random() < row["step"] / 10) + row["completion"]} for row in log()
    ]
    result = audit(rows, tmp_path / "audit")
    number = next(one["finding"] for one in result["findings"] if one["kind"] == "other" and one["pairs"])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        page.goto((tmp_path / "audit/report.html").as_uri())
        assert page.is_hidden(f"#finding-{number} .warning")
        page.check(f"#finding-{number} [value=accept]")
        assert page.is_visible(f"#finding-{number} .warning")
        assert page.text_content("#save") == f"Save {result['pairs']} pairs"
        page.locator(f"#finding-{number} .keep").first.check()
        assert page.text_content("#save") == f"Save {result['pairs'] + 1} pairs"
