"""Tasks' images: checked before step 1, and opened as a person would see them."""

import hashlib
import io
import re
import warnings
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageCms, ImageOps

from shunt.core.data.cells import parse_cell
from shunt.core.data.messages import IMAGE_MARKER, IMAGE_PARTS, are_messages, notice
from shunt.core.errors import InputError
from shunt.core.records import Picture, Task

MAX_PIXELS, MAX_BYTES = 64_000_000, 256 << 20
Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


def with_images(task: Task, folder: Path) -> Task:
    """Fill in `images`, from the column `images` or TRL's `image` and from the messages. Paths start at `folder`."""
    columns = {name.strip().lower(): value for name, value in task.columns.items()}
    value = columns.get("image") if columns.get("images") is None else columns["images"]
    try:
        value = parse_cell(value) if isinstance(value, str) else value
    except ValueError as error:
        raise task.error(f"`images`: {error}") from None
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        sources = [source for source in value if source is not None]
    else:
        sources = [] if value is None or (isinstance(value, str) and not value) else [value]
    if are_messages(task.prompt):
        task, sources = _lift_images(task, sources)
    return replace(task, images=tuple(_picture(task, source, folder) for source in sources))


def _lift_images(task: Task, listed: list[Any]) -> tuple[Task, list[Any]]:
    """Take the images out of the messages and leave placeholders. Returns that task, and all its images in order.

    A prompt is hashed and logged, so it must hold no pixels. `listed`, from the column, fills the imageless places.
    """
    messages: list[Any] = [dict(message) for message in task.prompt]  # type: ignore[arg-type]
    places: list[Any] = []
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            if part["type"] in IMAGE_PARTS:
                places.append(_source_in(part))
            elif listed:
                places += [None] * str(part.get("text")).count(IMAGE_MARKER)
        if isinstance(content, list):
            message["content"] = [{"type": "image"} if part["type"] in IMAGE_PARTS else part for part in content]
    if all(source is None for source in places):
        return task, listed
    if len(listed) == len(places):
        notice("Some tasks have images both in their messages and in a column. The column's are shown.")
        return task, listed
    rest = iter(listed)
    sources = [next(rest, None) if source is None else source for source in places]
    return replace(task, prompt=messages), [source for source in [*sources, *rest] if source is not None]


def _source_in(holder: Any) -> Any:
    """The image in a message's part, or in the object that `datasets` or verl stores it as. None if it has none."""
    if not isinstance(holder, Mapping):
        return None if isinstance(holder, str | bytes) and not holder else holder
    if isinstance(encoded := holder.get("base64"), str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    found = (_source_in(holder.get(key)) for key in ("bytes", "image", "image_pil", "image_url", "url", "path"))
    return next((source for source in found if source is not None), None)


def _picture(task: Task, source: Any, folder: Path) -> Picture:
    source = _source_in(source)
    try:
        if isinstance(source, str):
            if data := re.match(r"data:[^,]*;base64,", source):
                source = b64decode(source[data.end() :])
            elif source.startswith("file://"):
                source = unquote(source.removeprefix("file://"))
            elif re.match(r"\w+://", source):
                raise ValueError(f"{source:.100} is a URL, and Shunt downloads no images")
        source = folder / source if isinstance(source, str | Path) else source
        return picture_of(source)
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file.
        name = f" {source!s:.300}" if isinstance(source, Path) else ""
        cause = "it is no image that Pillow reads" if isinstance(error, Image.UnidentifiedImageError) else error
        raise task.error(f"cannot use its image{name}: {cause!s:.400}; replace it") from error


def picture_of(source: Any) -> Picture:
    """From a path, a file's bytes or a PIL image. It is decoded whole, so that damage shows now."""
    if isinstance(source, Image.Image):
        png = io.BytesIO()
        _as_seen(source).save(png, "PNG", compress_level=1)
        source = png.getvalue()
    if not isinstance(source, Path | bytes):
        raise TypeError(f"{source!r:.40} is neither a path nor an image")
    if isinstance(source, Path) and source.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return Picture(source, digest_of(_open(source)))


def digest_of(image: Image.Image) -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()


def open_picture(picture: Picture) -> Image.Image:
    try:
        return _open(picture.source)
    except OSError as error:
        raise InputError(f"an image can no longer be read: {error}; put it back and resume") from error


def _open(source: Path | bytes) -> Image.Image:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    # Pillow's warning of a huge image is not needed, since MAX_PIXELS is lower.
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), Image.open(file) as image:
        return _as_seen(image)


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} × {image.height} pixels is over the limit of {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") and np.asarray(image).max() > 255:  # converting would clip 16 bits to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    seen = image.convert("RGB")
    seen.info = {}
    return seen


def look_box(factors: Sequence[int], grid: int, zooms: Sequence[float]) -> Box:
    """What a look sees. Its `factors` are a cell of the grid, counted row by row, and the index of a zoom."""
    region, zoom = factors
    x, y, half = (region % grid + 0.5) / grid, (region // grid + 0.5) / grid, 0.5 / grid / zooms[zoom]
    return x - half, y - half, x + half, y + half


def crop(image: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
