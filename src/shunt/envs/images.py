"""Tasks' images: checked before step 1, and opened as a person would see them."""

import hashlib
import io
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from shunt.core import InputError, Picture, Task

MAX_PIXELS, MAX_BYTES = 64_000_000, 256 << 20
Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


def with_images(task: Task, folder: Path) -> Task:
    """Fill in `images` from the column `images`, or TRL's `image`. Paths are relative to `folder`."""
    columns = {name.strip().lower(): value for name, value in task.columns.items()}
    value = columns.get("image") if columns.get("images") is None else columns["images"]
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV cell
        with suppress(ValueError):
            value = json.loads(value)
    sources = value if isinstance(value, list | tuple) else [] if value is None or value == "" else [value]
    pictures = []
    for source in sources:
        if isinstance(source, Mapping):  # as `datasets` stores an image
            source = source.get("bytes") or source.get("path")
        source = folder / source if isinstance(source, str | Path) else source
        try:
            pictures.append(picture_of(source))
        except Exception as error:  # Pillow's decoders fail in many ways on a damaged file.
            name = f" {source}" if isinstance(source, Path) else ""
            cause = "it is no image that Pillow reads" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"task {task.id}: cannot use its image{name}: {cause}; replace it") from error
    return replace(task, images=tuple(pictures))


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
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
    """The middle of a region, counted row by row, magnified by a zoom."""
    region, zoom = factors
    x, y, half = (region % grid + 0.5) / grid, (region // grid + 0.5) / grid, 0.5 / grid / zooms[zoom]
    return x - half, y - half, x + half, y + half


def crop(image: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
