"""Paths, JSON and safetensors files. Writes are atomic: a failure leaves the old file intact."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pocketlm.errors import UserError

TEMPORARY_SUFFIX = ".partial"
REPLACE_TIMEOUT = 3.0  # seconds


class FileBusyError(UserError):
    """On Windows, a file cannot be replaced while another process has it open."""


def expand_path(name: str | Path) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise UserError(f"{name} starts with an unknown user name; give the full path") from None


def get_cache_directory() -> Path:
    directory = expand_path(os.environ.get("POCKETLM_CACHE") or "~/.cache/pocketlm")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are as private as their text
    return directory


def generate_numbered_paths(stem: str, suffix: str = "") -> Iterator[Path]:
    """Yield tiny, tiny-2, tiny-3, ..."""
    yield Path(stem + suffix)
    yield from (Path(f"{stem}-{number}{suffix}") for number in count(2))


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the contents of `paths`, independently of their names."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a unique path on the file system of `path`, and delete whatever remains there."""
    directory = None
    try:
        # A directory, because safetensors creates a temporary file of its own beside its target.
        directory = tempfile.mkdtemp(TEMPORARY_SUFFIX, f".{path.name}.", path.parent)
        yield Path(directory, path.name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path} ({error}); check the path and free space") from None
    finally:
        if directory:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file, and rename it to `path` once it is complete."""
    with create_temporary_path(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors would set 0o600
        yield temporary_path
        temporary_path.chmod(default_mode)
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())
        replace_file(temporary_path, path)


def reserve_path(path: Path) -> bool:
    """Create `path` exclusively, so that concurrent processes cannot both obtain it."""
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False


def replace_file(source: Path, destination: Path) -> None:
    deadline = time.monotonic() + REPLACE_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(source, destination)  # noqa: PTH105
        time.sleep(0.1)
    raise FileBusyError(f"cannot replace {destination}; close the program that has it open")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); correct or replace it") from None
    if not isinstance(content, dict):
        raise UserError(f'{path} must hold one JSON object, as in {{"key": "value"}}')
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file: a format that, unlike pickle, cannot execute code."""
    try:
        # pread, not mmap: a mapped file would stay in memory beside its converted tensors.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or corrupt ({error}); fetch it again") from None


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield one tensor at a time, so that each can be converted before the next is read."""
    with open_tensors(path) as file:
        for name in file.offset_keys():
            yield name, file.get_tensor(name)


def read_metadata(path: Path) -> dict[str, str]:
    with open_tensors(path) as file:
        return file.metadata() or {}


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        save_file(cpu_tensors, temporary_path, {"format": "pt"} | metadata)
