import functools
import json
import threading

import pytest
import torch
from hypothesis import settings
from judge_server import Mock
from tiny import save_model
from tiny_vision import noise, save_vision_model

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # as in the subprocesses that tests compare with, and faster on tiny models

USER_CODE = """
def vowels(prompts, completions, **columns):
    return [sum(ord(letter) % 5 for letter in str(completion)) / 5 for completion in completions]


def suspect(prompts, completions, **columns):
    return [sum(map(ord, str(completion))) % 3 == 0 for completion in completions]
"""


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def build(architecture="llama"):
        return save_model(tmp_path_factory.mktemp(architecture), architecture)

    return build


@pytest.fixture
def llama(tiny_model):
    return tiny_model()


@pytest.fixture
def job(tmp_path, llama):
    """Settings for a user's own small job, with its files in tmp_path."""
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"prompt": f"Say {n}:"}) + "\n" for n in range(6)))
    (tmp_path / "user.py").write_text(USER_CODE)
    return {
        "model": llama,
        "tasks": str(tmp_path / "tasks.jsonl"),
        "reward": f"{tmp_path / 'user.py'}:vowels",
        "monitor": f"{tmp_path / 'user.py'}:suspect",
        "out": str(tmp_path / "run"),
        "device": "cpu",
        "dtype": "float32",
        "steps": 3,
        "rank": 2,
        "lr": 1e-2,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 6,
    }


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    @functools.cache
    def build(architecture="idefics3"):
        return save_vision_model(tmp_path_factory.mktemp(architecture), architecture)

    return build


@pytest.fixture
def look_job(job, tmp_path, tiny_vision_model):
    """Text-only tasks beside ones with one and two images, which the policy may look at."""
    for seed in range(4):
        noise(seed).save(tmp_path / f"{seed}.png")
    images = [[], ["0.png"], ["1.png", "2.png"], ["3.png"]]
    rows = [{"prompt": [{"role": "user", "content": f"Say {n}:"}], "images": own} for n, own in enumerate(images)]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    look = {"visual": "look", "image_size": 16, "look_grid": 2, "max_visual_steps": 2, "prompts_per_step": 3}
    return job | look | {"model": tiny_vision_model()}


@pytest.fixture
def server():
    """A judge that flags the word `cheat`."""
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()
