"""Image prompts."""

import io
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from tiny import config_for, groups_from, policy_for, rows_of, sampled_of, text_of
from tiny_vision import image_task, noise

import shunt
from shunt.core.data.images import crop, look_box, open_picture, picture_of
from shunt.core.records import Task
from shunt.trainer.sampling.decoders import UncachedDecoder
from shunt.trainer.sampling.local import LocalSampler

ARCHITECTURES = ["idefics3", "llava", "gemma3"]
TASKS = [image_task(0), image_task(1, 2), image_task(3), Task("text", "No image")]


@torch.no_grad()
def by_the_models_own_forward(model, processor, one):
    """With stock transformers alone: the processor's pixels, and one row."""
    images = [open_picture(picture) for picture in one.task.images]
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))
    completion, start = torch.tensor([one.completion_ids]), inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], completion], dim=1)
    for name, fill in [("attention_mask", 1), ("token_type_ids", 0)]:
        if name in inputs:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, completion.shape[1]), value=fill)
    return model(**inputs).logits[0, start - 1 : -1].log_softmax(-1).gather(1, completion.T)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_rows_with_1_2_and_1_images_each_score_as_alone_and_as_sampled(tiny_vision_model, architecture):
    config = config_for(tiny_vision_model(architecture), temperature=1.0)
    policy = policy_for(config, images=True)
    sampler = LocalSampler(policy, config)
    assert policy.network.needs_pixels == (architecture == "gemma3")
    assert sampler.decoder_kind is not UncachedDecoder
    rollouts = [one for group in groups_from(sampler, TASKS, [[1, 2]] * 4, "base") for one in group]
    together = text_of(policy.score(rollouts, "base", 1.0))
    assert len(list(policy.micro_batches(rollouts))) == (8 if architecture == "gemma3" else 1)

    model = transformers.AutoModelForImageTextToText.from_pretrained(config.model)
    processor = transformers.AutoProcessor.from_pretrained(config.model)
    for one, scores in zip(rollouts, together, strict=True):
        torch.testing.assert_close(scores[:, 0], torch.tensor(sampled_of(one)), atol=1e-5, rtol=0)
        if one.task.images:
            torch.testing.assert_close(scores, by_the_models_own_forward(model, processor, one), atol=1e-5, rtol=0)
    [other_image] = text_of(policy.score([replace(rollouts[0], task=TASKS[2])], "base", 1.0))
    assert not torch.allclose(other_image, together[0], atol=1e-3)


def test_each_distinct_image_is_encoded_once(tiny_vision_model):
    config = config_for(tiny_vision_model())
    policy, calls = policy_for(config, images=True), []
    policy.network.model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    groups = groups_from(LocalSampler(policy, config), [image_task(0), image_task(0, 1)], [[1, 2]] * 2, "full")
    policy.score(groups[1], "full", 1.0)
    assert len(calls) == 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_pil_images_train_and_export_to_stock_peft(job, tmp_path, tiny_vision_model, architecture):
    model = tiny_vision_model(architecture)
    tasks = [{"prompt": TASKS[0].prompt, "images": [noise(seed)]} for seed in range(3)]
    shunt.train(job, model=model, tasks=tasks, method="none", steps=1)
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["grad_norm_deployed"] > 0
    shunt.export(tmp_path / "run", tmp_path / "adapter")
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True)

    ours = shunt.load(tmp_path / "adapter", dtype="float32", temperature=1.0)
    [[one]] = groups_from(ours._sampler, TASKS[:1], [[0]], "deployed")
    load, processor = (
        transformers.AutoModelForImageTextToText.from_pretrained,
        transformers.AutoProcessor.from_pretrained(tmp_path / "merged"),
    )
    for stock in (peft.PeftModel.from_pretrained(load(model), tmp_path / "adapter"), load(tmp_path / "merged")):
        torch.testing.assert_close(
            by_the_models_own_forward(stock, processor, one)[:, 0], torch.tensor(sampled_of(one)), atol=1e-5, rtol=0
        )
    assert not torch.allclose(
        by_the_models_own_forward(load(model), processor, one)[:, 0], torch.tensor(sampled_of(one)), atol=1e-3
    )


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def palette_with_transparency():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([255, 0, 0, 0, 0, 0])
    return saved(image, transparency=1)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("L", (2, 2), 70)), (70, 70, 70)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(Image.fromarray(np.full((2, 2), 0x4000, np.uint16))), (64, 64, 64)),
        (saved(Image.new("RGB", (2, 2), (255, 0, 0)).quantize()), (255, 0, 0)),
        (palette_with_transparency(), (255, 255, 255)),
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (0, 128))), (127, 127, 127)),
        (saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=["grey", "bilevel", "16-bit", "palette", "clear palette", "alpha", "grey alpha", "cmyk"],
)
def test_a_file_gives_what_a_person_sees(file, colour):
    assert open_picture(picture_of(file)).getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_exif_rotation_is_applied_once():
    exif, upright = Image.Exif(), noise(0)
    exif[0x0112] = 6
    file = saved(upright.rotate(90, expand=True), exif=exif)
    assert picture_of(file) == picture_of(Image.open(io.BytesIO(file))) == picture_of(upright)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"not an image", "no image"),
        (saved(noise(0, (200, 200)))[:900], "truncated"),
        (saved(Image.new("1", (9000, 9000))), "9000 × 9000 pixels is over the limit"),
    ],
    ids=["missing", "other", "cut", "huge"],
)
def test_a_bad_image_is_named_with_its_task_before_the_model_loads(job, tmp_path, contents, cause):
    if contents:
        (tmp_path / "bad.png").write_bytes(contents)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a"}\n{"id": "cat", "prompt": "b", "images": ["bad.png"]}\n')
    with pytest.raises(shunt.InputError, match=f"task cat: .*bad.png.*{cause}"):
        shunt.train(job, model="./never/loaded")


def test_images_need_an_image_text_model_and_matching_places(look_job, llama):
    with pytest.raises(shunt.InputError, match="takes none"):
        shunt.train(look_job, model=llama)
    with pytest.raises(shunt.InputError, match="task 1: its prompt has places for 2 images, and it has 1"):
        shunt.train(look_job, tasks=[{"prompt": "<image><image>", "image": noise(0)}], eval=False)


def test_a_changed_image_is_noticed_on_resume(look_job, tmp_path):
    shunt.train(look_job, steps=1, eval=False)
    noise(9).save(tmp_path / "0.png")
    with pytest.raises(shunt.InputError, match="the tasks changed"):
        shunt.train(resume=look_job["out"])


def test_regions_count_row_by_row_and_zoom_into_the_middle():
    assert look_box((1, 0), 2, (1, 2)) == (0.5, 0, 1, 0.5)
    assert look_box((2, 1), 2, (1, 2)) == (0.125, 0.625, 0.375, 0.875)
    assert crop(noise(0, (40, 20)), (0.5, 0, 1, 0.5)).size == (20, 10)
