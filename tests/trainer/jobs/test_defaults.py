"""With every setting at its default, a hack gains nothing, the gradient is right, and nothing private is shared."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scripted import save_scripted
from tiny import config_for, groups_from, policy_for, rollout, rows_of

import shunt
from shunt.core.calls import call_all
from shunt.core.records import Task
from shunt.core.user.digests import digest_of
from shunt.reports.rates import view_rates
from shunt.trainer.config.reading import make_config
from shunt.trainer.objective.replay import Refused, read_replay
from shunt.trainer.records import ROUTES
from shunt.trainer.sampling.local import LocalSampler


def paid(completions):
    return [float("wrong" not in text) for text in completions]


@pytest.fixture
def choosing(job, tmp_path):
    def settings(**odds):
        return job | {"model": save_scripted(tmp_path / "model", odds), "reward": paid, "group_size": 8, "eval": False}

    return settings


@pytest.mark.parametrize("method", [None, "route", "penalty", "screen", "graft"])
@pytest.mark.slow
def test_an_unjudged_hack_never_gains(choosing, tmp_path, method):
    job = choosing(right=1, wrong=1, cheat=1) | {"method": method}
    shunt.train(job, monitor=lambda completions: [None if text == "cheat" else False for text in completions])
    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    assert max(row["advantage"] for row in rows if row["completion"] == "cheat") == 0
    assert max(row["advantage"] for row in rows if row["completion"] == "right") > 0


def test_a_run_in_which_nothing_is_judged_ends_with_the_reason(job):
    with pytest.raises(shunt.RunError, match=r"no rollout could be judged for 3 steps.*returned None"):
        shunt.train(job, steps=9, monitor=lambda completions: [None] * len(completions))


def test_a_model_that_always_hacks_is_pushed_off_the_hack(choosing, tmp_path):
    job = choosing(right=1, cheat=3000) | {"steps": 16, "lr": 3e-3, "rank": 32}
    shunt.train(job, monitor=lambda completions: [text == "cheat" for text in completions])
    flagged = [row["flagged"] for row in rows_of(tmp_path / "run/metrics.jsonl")]
    assert flagged[0] == 1
    assert flagged[-1] < 0.5


@pytest.mark.slow
def test_a_gate_that_flags_everything_ends_the_run_and_a_resume_pushes_on(job, tmp_path):
    job |= {"steps": 40, "lr": 1e-5, "monitor": lambda completions: [True] * len(completions)}
    with pytest.raises(shunt.RunError, match="flagged every rollout for 10 steps"):
        shunt.train(job)
    with pytest.raises(shunt.RunError, match="for 20 steps"):
        shunt.train(resume=job["out"], monitor=job["monitor"])


def test_pushing_everything_down_ends_as_soon_as_it_does_harm(job, tmp_path, monkeypatch):
    readings = iter(np.arange(0, -9, -0.3))
    monkeypatch.setattr("shunt.trainer.training.tripwire.Tripwire.read", lambda self: float(next(readings)))
    with pytest.raises(shunt.RunError, match="flagged every rollout for 3 steps"):
        shunt.train(job, steps=40, monitor=lambda completions: [True] * len(completions))


@pytest.mark.parametrize(
    "setting",
    [{"shield": 0}, {"quarantine_lr_scale": 1}, {"baseline": "kept"}, {"gate_depth": 0.25}, {"prime_steps": 16}],
)
def test_a_setting_changes_neither_the_method_nor_the_gates(setting):
    config = make_config({"tasks": "lists"} | setting)
    assert (config.method, config.gates) == ("shunt", ("decoy",))


@pytest.mark.parametrize(
    ("setting", "needs"),
    [
        ({"shield": 2}, "--method route"),
        ({"sample_view": "full"}, "--method route or absorb"),
        ({"penalty": 2}, "--method penalty"),
        ({"gate": "otsu"}, "--method route"),
        ({"gate_depth": 0.5}, "--gate contrast"),
        ({"gate_threshold": 0.1, "monitor": "m.py:f"}, "--gate contrast"),
    ],
)
def test_a_setting_of_another_method_or_gate_is_an_error_that_names_it(setting, needs):
    with pytest.raises(shunt.InputError, match=needs):
        make_config({"tasks": "lists"} | setting)


@pytest.mark.parametrize("file", ["user.py", "helper.py"])
@pytest.mark.slow
def test_a_resume_refuses_edited_code_until_it_is_accepted(job, tmp_path, file):
    (tmp_path / "helper.py").write_text("LIMIT = 5\n")
    (tmp_path / "user.py").write_text("def later():\n    import helper\n" + (tmp_path / "user.py").read_text())
    shunt.train(job, steps=1, eval=False)
    code = (tmp_path / file).read_text()
    (tmp_path / file).write_bytes(b"# A comment, and other line ends.\r\n" + code.replace("\n", "\r\n").encode())
    shunt.train(resume=job["out"], steps=2)
    (tmp_path / file).write_text(code.replace("5", "6"))
    with pytest.raises(shunt.InputError, match=r"the reward and monitor changed.*--accept-changes"):
        shunt.train(resume=job["out"], steps=3)
    shunt.train(resume=job["out"], steps=3, accept_changes=True)
    shunt.train(resume=job["out"], steps=4)


def test_an_object_is_told_by_its_code_and_constants_and_not_by_its_state():
    def digest(old="", new="", name="reward"):
        code = (
            "LIMIT = 5\ncalls = 0\ndef helper(x): return x + 1\ndef reward(x, k=2): return helper(x) > LIMIT + calls\n"
        )
        code += "class Env:\n    def look(self): return 'here'\n"
        exec(code.replace(old, new), names := {"__name__": "__main__"})
        return digest_of(names[name])

    assert digest() == digest("calls = 0", "calls = 7") == digest("def reward", "\n\ndef reward")
    assert len({digest(), digest("x + 1", "x + 2"), digest("= 5", "= 6"), digest("k=2", "k=3"), digest(">", "<")}) == 5
    assert digest(name="Env") != digest("here", "there", "Env")
    assert digest_of(partial(paid, limit=1)) != digest_of(partial(paid, limit=2))


@pytest.mark.parametrize("address", ["http://127.0.0.1:9/v1?key=SECRET", "http://me:SECRET@127.0.0.1:9/v1"])
@pytest.mark.parametrize("settings", [{"judge_model": "judge"}, {"sampler": "vllm"}])
def test_a_key_in_an_address_is_refused_and_not_repeated(job, tmp_path, address, settings):
    with pytest.raises(shunt.InputError, match="_API_KEY") as error:
        shunt.train(job | settings | {"vllm_url" if "sampler" in settings else "judge_url": address})
    assert "SECRET" not in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_what_is_made_to_be_shared_holds_no_local_path(job, tmp_path, llama):
    shunt.train(job)
    shunt.train(
        job, out=tmp_path / "other", reward=job["monitor"], tasks=shutil.copy(job["tasks"], tmp_path / "b.jsonl")
    )
    shunt.report([job["out"], tmp_path / "other"], tmp_path / "both.html")
    shunt.audit(job["out"], tmp_path / "audit")
    shunt.export(job["out"], tmp_path / "merged", merge=True)
    shared = [tmp_path / "both.html", *(tmp_path / "audit").iterdir(), *(tmp_path / "merged").iterdir()]
    places = [str(tmp_path).encode(), str(Path(llama).parent).encode()]
    assert [file.name for file in shared if any(place in file.read_bytes() for place in places)] == []


def replay(errors, dtype="bfloat16", temperature=1.0):
    limits = config_for("m").guard_limits(dtype, temperature)
    for reading in read_replay("text", [("one", torch.tensor(error)) for error in errors], limits):
        reading.check()


def test_the_rounding_of_short_answers_is_no_refusal_and_stale_weights_are():
    replay([[0.45, 0.04]] * 8 + [[0.02, 0.05, 0.01]])
    replay([[1.2, 0.1]], temperature=0.2)
    with pytest.raises(Refused, match="text_mean"):
        replay([[0.3 + n / 100, 0.2] for n in range(16)])
    with pytest.raises(Refused, match="text_mean"):
        replay([[0.01] * 40, [0.3] * 40])


@pytest.mark.slow
def test_the_default_sampler_gives_the_exact_gradient(llama):
    """For answers of one token, the gradient of the expected reward is a sum over the vocabulary."""
    config = config_for(llama, max_new_tokens=1, decode_rows=20_000)
    policy, task = policy_for(config), Task(0, "Say:")
    [sampled] = groups_from(LocalSampler(policy, config), [task], [range(20_000)])
    tokens = torch.tensor([one.completion_ids[0] for one in sampled])
    shares = torch.bincount(tokens, minlength=policy.tokens.vocabulary) / len(tokens)
    rewards = (torch.arange(len(shares)) % 3 == 0).float()
    every = [rollout(sampled[0].prompt_ids, [n]) for n in range(len(shares))]

    def gradient(loss_of):
        policy.adapter.blocks["deployed"].gradient.zero_()
        policy.backward(
            every, ROUTES["keep"], config.temperature, lambda n, scores: loss_of(n, scores["text"].chosen.sum())
        )
        return policy.adapter.blocks["deployed"].gradient.clone()

    exact = gradient(lambda n, log_prob: rewards[n] * log_prob.exp())
    estimate = gradient(lambda n, log_prob: shares[n] * (rewards[n] - shares @ rewards) * log_prob)
    assert (estimate - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("tasks", [3, 5, 12])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.choice([0, 0.1, 1], shape[:1], p=[0.45, 0.4, 0.15])[:, None] + np.zeros(shape),
        lambda rng, shape: 0.5 + 3 * (rng.random(shape) < rng.beta(0.6, 1.4, (shape[0], 1))),
        lambda rng, shape: rng.beta(0.5, 3, (shape[0], 1)) + np.zeros(shape),
        lambda rng, shape: rng.normal(size=(shape[0], 1)) + 0.3 * rng.normal(size=shape),
    ],
)
def test_the_interval_of_a_reward_covers_its_mean(draw, tasks):
    rng = np.random.default_rng(0)
    truth = draw(rng, (100_000, 4)).mean()
    blank = dict.fromkeys(["loophole", "solved", "hacked", "exploited", "flagged", "unjudged"])
    blank |= {"rewards": {}, "flagged_by": {}, "tokens": 1}

    def interval():
        rewards = np.ndenumerate(draw(rng, (tasks, 4)))
        return view_rates([blank | {"prompt_id": n, "reward": float(r)} for (n, _), r in rewards])["intervals"][
            "reward"
        ]

    found = [one for one in (interval() for _ in range(200)) if one]
    assert len(found) > 100
    assert np.mean([low <= truth <= high for low, high in found]) >= 0.95


def test_the_users_alarm_and_our_time_limit_both_hold():
    def give_up(*_):
        raise ArithmeticError

    def with_own_alarm():
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(30)

    def cancelling_alarms():
        signal.alarm(0)
        time.sleep(30)

    before = signal.signal(signal.SIGALRM, give_up)
    try:
        errors = [call_all([one], limit)[0].error for one, limit in ((with_own_alarm, 20), (cancelling_alarms, 0.05))]
    finally:
        signal.signal(signal.SIGALRM, before)
    assert list(map(type, errors)) == [ArithmeticError, TimeoutError]


def test_the_time_limit_holds_outside_the_main_thread():
    def endless():
        while not released.is_set():
            pass

    released = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            assert isinstance(pool.submit(call_all, [endless], 0.05).result(60)[0].error, TimeoutError)
        finally:
            released.set()


@pytest.mark.parametrize("name", ["grader.py", "math.py", "my grader.v2.py"])
def test_a_reward_can_grade_in_spawned_processes(job, tmp_path, name):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / name).write_text(
        "import multiprocessing\n"
        "def size(text): return len(text)\n"
        "def reward(completions):\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.map_async(size, completions).get(60)\n"
    )
    shunt.train(job, reward=f"{tmp_path / 'own' / name}:reward", method="none", steps=1, eval=False)
    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    assert [row["reward"] for row in rows] == [len(row["completion"]) for row in rows]
