"""Expand the paths in --data to a list of files."""

import hashlib
import os
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from pocketlm.data.columns import Columns, is_prose, iterate_strings
from pocketlm.data.readers import RECORD_SUFFIXES, get_suffix, open_text, read_records
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import expand_path, get_cache_directory, write_atomically

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
MAX_LISTED_PATHS = 10


def find_files(
    names: Sequence[str], is_included: Callable[[Path], bool], log_skipped: bool = True
) -> list[Path]:
    """List each file once. `is_included` filters the contents of directories."""
    files: list[Path] = []
    skipped: list[Path] = []
    visited: set[Path] = set()
    for name in names:
        path = expand_path(name)
        if not path.exists() and name == "shakespeare":
            path = download_shakespeare()
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"there is no file or directory {name}; check the path")
        found = [path] if path.is_file() else []
        is_repeated = path.resolve() in visited
        for directory, subdirectories, file_names in os.walk(path, followlinks=True):
            if (resolved := Path(directory).resolve()) in visited:  # a symbolic link's cycle
                subdirectories.clear()
                continue
            visited.add(resolved)
            excluded = {sub for sub in subdirectories if is_hidden_or_run(Path(directory, sub))}
            skipped += [Path(directory, sub) for sub in sorted(excluded)]
            subdirectories[:] = sorted(set(subdirectories) - excluded)
            for file in (Path(directory, file_name) for file_name in sorted(file_names)):
                is_data = not file.name.startswith(".") and file.is_file() and is_included(file)
                (found if is_data else skipped).append(file)
        if not (is_repeated or any(file.stat().st_size for file in found)):
            raise UserError(f"{name} is empty, or holds no readable files; give some data")
        files += found
    if skipped and log_skipped:
        listed = ", ".join(map(str, skipped[:MAX_LISTED_PATHS]))
        more = ", ..." if len(skipped) > MAX_LISTED_PATHS else ""
        logger.info(f"Skipped {len(skipped)} hidden, binary or unsuitable paths: {listed}{more}")
    return list({file.resolve(): file for file in files}.values())


def find_record_files(names: Sequence[str], log_skipped: bool = False) -> list[Path]:
    files = find_files(names, lambda path: get_suffix(path) in RECORD_SUFFIXES, log_skipped)
    for path in files:
        if get_suffix(path) not in RECORD_SUFFIXES:
            raise UserError(
                f"{path} is not a file of records; give .jsonl, .json, .csv or .parquet"
            )
    return files


def find_text_files(names: Sequence[str], encoding: str, columns: Columns) -> list[Path]:
    return find_files(names, lambda path: is_text_file(path, encoding, columns))


def is_hidden_or_run(directory: Path) -> bool:
    """Whether to skip `directory`. A run's files would change the corpus during training."""
    markers = [directory / "resume.safetensors", directory / ".latest"]
    return directory.name.startswith(".") or any(marker.exists() for marker in markers)


def is_text_file(path: Path, encoding: str, columns: Columns) -> bool:
    """Whether a file in a directory belongs to the corpus. If so, a read error is reported."""
    if (suffix := get_suffix(path)) in (".txt", ".md", ".jsonl", ".ndjson", ".parquet"):
        return True
    with open_text(path, encoding, errors="replace") as file:
        head = file.read(8192)
    if suffix not in RECORD_SUFFIXES:
        return "\0" not in head and not head.startswith("%PDF")
    is_table = suffix != ".json" or head.lstrip().startswith("[") or "}\n{" in head
    try:
        _, record = next(read_records(path, encoding, columns.known_keys), ("", {}))
    except UserError:  # such as a tsconfig.json with comments
        return any(key in head.lower() for key in columns.assigned.get("text", ['"text"']))
    # A table of prose is data even without a text column, unlike a package.json.
    has_prose = any(map(is_prose, iterate_strings(record)))
    return "text" in columns.get_roles(record) or (is_table and has_prose)


def get_default_corpus_files() -> list[Path]:
    """Return the source of Python's standard library: megabytes of text that every user has."""
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def download_shakespeare() -> Path:
    from urllib.request import urlopen

    path = get_cache_directory() / "tinyshakespeare.txt"
    if not path.exists():
        remedy = f"download {SHAKESPEARE_URL} yourself and pass the file to --data"
        try:
            with urlopen(SHAKESPEARE_URL, timeout=30) as response:
                content = response.read()
        except Exception as error:  # OSError, or http.client's errors for a truncated response
            raise UserError(f"cannot fetch Tiny Shakespeare ({error}); {remedy}") from None
        if hashlib.sha256(content).hexdigest() != SHAKESPEARE_SHA256:
            raise UserError(f"the downloaded Tiny Shakespeare has the wrong hash; {remedy}")
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return path
