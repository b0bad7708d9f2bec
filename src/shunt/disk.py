"""Writes that survive a crash."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from shunt.core import InputError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_empty(folder: Path, ignore: Collection[str] = ()) -> None:
    if folder.exists() and not (folder.is_dir() and all(path.name in ignore for path in folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder; choose another --out")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder that becomes `folder` once the block has ended well."""
    require_empty(folder)
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}; choose another --out") from error
    try:
        (scratch / "out").mkdir()  # unlike mkdtemp's own, it gets the user's usual permissions
        yield scratch / "out"
        (scratch / "out").replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def require_new_file(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists; choose another --out")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it, or choose another --out")
