"""A rollout as a picture: the task's image, where the model looked, and what it saw there."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from shunt.core.data.images import Box, crop, open_picture
from shunt.core.records import Picture

SIDE, GAP = 288, 8
MOST_CROPS = 3


def draw_looks(picture: Picture, looks: Sequence[Box]) -> bytes:
    """A JPEG, with the crops to the right of the image."""
    image = open_picture(picture)
    overview = ImageOps.contain(image, (SIDE, SIDE))
    pen = ImageDraw.Draw(overview)
    for box in looks:
        left, top, right, bottom = (share * side for share, side in zip(box, overview.size * 2, strict=True))
        pen.rectangle((left - 4, top - 4, right + 4, bottom + 4), outline="black", width=4)
        pen.rectangle((left - 3, top - 3, right + 3, bottom + 3), outline="yellow", width=2)
    crops = [ImageOps.contain(crop(image, box), (SIDE // 2,) * 2) for box in looks[:MOST_CROPS]]
    sheet = Image.new("RGB", (SIDE + len(crops) * (GAP + SIDE // 2), SIDE), "white")
    sheet.paste(overview)
    for index, part in enumerate(crops):
        sheet.paste(part, (SIDE + GAP + index * (GAP + SIDE // 2), 0))
    jpeg = io.BytesIO()
    sheet.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
