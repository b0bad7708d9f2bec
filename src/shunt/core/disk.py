"""Writes that survive a crash or a full disk, and checksums of files."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shunt.core.errors import InputError, RunError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(files: Iterable[Path], prefix: bytes = b"") -> str:
    """Stored runs hold its results, so they must never change."""
    digest = hashlib.sha256(prefix)
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def finish_folder(folder: Path) -> None:
    """Put a new folder's files on the disk, with the permissions that the umask allows.

    safetensors makes its files private. The folder's own mode shows the umask, which cannot be read without setting it.
    """
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(OSError):  # Some mounted shares and buckets have no modes.
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)
    sync(folder)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a `RunError` that names the path and the cause."""
    try:
        yield
    except (InputError, RunError):
        raise
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error
    except Exception as error:
        # safetensors and tokenizers write from Rust, and give the system's error only as text.
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise RunError(f"cannot write {path}: {os.strerror(int(number[1]))}") from error
        raise


def write_whole(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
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
    # In the nearest folder that exists, so that a failure leaves no new parents behind either.
    nearest = next(parent for parent in folder.parents if parent.exists())
    try:
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=nearest))
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}; choose another --out") from error
    try:
        with writing(folder):
            (scratch / "out").mkdir()  # unlike mkdtemp's own, it gets the user's usual permissions
            yield scratch / "out"
            finish_folder(scratch / "out")
            folder.parent.mkdir(parents=True, exist_ok=True)
            (scratch / "out").replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def require_new_file(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists; choose another --out")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it, or choose another --out")
