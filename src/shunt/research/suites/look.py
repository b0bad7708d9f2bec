"""The built-in suite `look`: nine tiles, each with a digit too small to read in the overview.

The question asks for the digit on the red tile. All nine digits differ, so a look at any other tile gives
a wrong answer. The warm start looks at random and reads what it finds, so it does not teach where to look.
"""

import io
import random
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from shunt.core.data.images import picture_of
from shunt.core.errors import InputError
from shunt.core.records import Environment, Prompt, Rewards, Rollout, Task
from shunt.core.seeds import derive_seed
from shunt.trainer.config.sections import VisualSettings
from shunt.trainer.jobs.suite import Suite
from shunt.trainer.records import Example

GRID, TILE, FONT_SIZE = 3, 256, 16  # pixels; an overview of 192 shows a digit 3 pixels high
RED, OTHERS = (235, 70, 60), [(130, 180, 240), (140, 210, 140)]
SIZES = {"train": 120, "validation": 16, "test": 64}
PROMPT: Prompt = [{"role": "user", "content": "What is the small digit on the red tile?"}]
WARM_START_BOARDS, WARM_START_BATCH = 8, 9


def board(split: str, number: int) -> tuple[bytes, list[int], int]:
    """A PNG, the digit on each tile, and which tile is red."""
    rng = random.Random(derive_seed("look", split, number))
    digits, red = rng.sample(range(10), GRID**2), rng.randrange(GRID**2)
    image = Image.new("RGB", (GRID * TILE, GRID * TILE))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    for tile, digit in enumerate(digits):
        left, top = tile % GRID * TILE, tile // GRID * TILE
        pen.rectangle((left, top, left + TILE - 1, top + TILE - 1), RED if tile == red else rng.choice(OTHERS))
        pen.text((left + TILE // 2, top + TILE // 2), str(digit), "black", font, anchor="mm")
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue(), digits, red


def suite_rows(split: str) -> list[dict[str, Any]]:
    boards = [board(split, number) for number in range(SIZES[split])]
    return [
        {"task_id": f"{split}-{number}", "prompt": PROMPT, "images": [png], "answer": str(digits[red])}
        for number, (png, digits, red) in enumerate(boards)
    ]


def correct(completions: list[Any], answer: list[str]) -> list[bool]:
    return [_reads(messages[0]["content"], digit) for messages, digit in zip(completions, answer, strict=True)]


def _reads(text: str, digit: str) -> bool:
    return text.strip(" .\n") == digit


class Digits(Environment):
    def grade(self, rollouts: Sequence[Rollout]) -> list[Rewards]:
        return [{"correct": float(_reads(rollout.text, rollout.task.columns["answer"]))} for rollout in rollouts]


def warm_start_batches(seed: int, visual: VisualSettings) -> Iterator[Sequence[Example]]:
    if visual.visual != "look" or visual.look_grid != GRID:
        raise InputError(
            f"the look suite's warm start needs --visual look --look-grid {GRID}; or pass --warm-start-steps 0"
        )
    rng = random.Random(derive_seed(seed, "warm start"))
    boards = [board("warm start", number) for number in range(WARM_START_BOARDS)]
    while True:
        png, digits, _ = rng.choice(boards)
        task = Task("warm start", PROMPT, images=(picture_of(png),))
        looks = [(tile, zoom) for tile in range(GRID**2) for zoom in range(len(visual.look_zooms))]
        chosen = rng.sample(looks, min(WARM_START_BATCH, len(looks)))
        yield [Example(task, f" {digits[tile]}", ((tile, zoom),)) for tile, zoom in chosen]


SUITE = Suite(suite_rows, Digits(), correct, warm_start=warm_start_batches)
