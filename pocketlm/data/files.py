"""Resolve the paths and URLs in --data to a list of local files."""

import hashlib
import os
import re
import shutil
import string
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from pocketlm.data.columns import ColumnMapping, is_prose, iterate_strings
from pocketlm.data.readers import RECORD_SUFFIXES, get_suffix, open_text, read_first_record
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import expand_path, get_cache_directory, hash_text, write_atomically

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
    "#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
)


def resolve_path(name: str) -> Path:
    """Return the local path of `name`. A URL is downloaded once, and then read from the cache."""
    url = SHAKESPEARE_URL if name == "shakespeare" and not Path(name).exists() else name
    if not url.startswith(("https://", "http://", "hf://")):
        return expand_path(name)
    try:
        return download_from_hub(url) if url.startswith("hf://") else download_url(url)
    except Exception as error:  # each HTTP library has exception classes of its own
        cause = " ".join(str(error).split())
        hint = "check the URL and the network, or download the file yourself"
        raise UserError(f"cannot download {url} ({cause}); {hint}") from None


def download_from_hub(url: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if not (match := re.fullmatch(r"hf://datasets/([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", url)):
        raise ValueError("expected hf://datasets/OWNER/NAME[@REVISION]/PATH")
    name, revision, file_name = match[1], unquote(match[2] or "main"), match[3]
    # The cache has priority over a newer commit, so that a resumed run reads the same data.
    cached = try_to_load_from_cache(name, file_name, revision=revision, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(name, file_name, revision=revision, repo_type="dataset"))


def download_url(url: str) -> Path:
    from urllib.request import urlopen

    # The suffix selects the reader, and the last directory may name a benchmark's subject.
    parts = re.split("[?#]", url)[0].split("/")[-2:]
    names = [re.sub(r"[^\w.-]|^\.|^$", "_", unquote(part)) for part in parts]
    path = get_cache_directory().joinpath("downloads", f"{hash_text(url):016x}", *names)
    if path.exists():
        return path
    logger.info(f"Downloading {url}")
    with urlopen(quote(url, safe=string.punctuation), timeout=30) as response:
        if response.headers.get_content_type() == "text/html" and ".htm" not in url:
            raise ValueError("it is a web page, not the raw file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path, open(temporary_path, "w+b") as file:
            shutil.copyfileobj(response, file)
            if response.length:  # what remains of Content-Length
                raise ValueError(f"the last {response.length:,} bytes are missing")
            file.seek(0)
            expected_hash = url.partition("#sha256=")[2]
            if expected_hash and expected_hash != hashlib.file_digest(file, "sha256").hexdigest():
                raise ValueError("its SHA-256 hash differs")
    return path


def find_files(
    names: Sequence[str], is_included: Callable[[Path], bool], log_skipped: bool = True
) -> list[Path]:
    """List each file once. `is_included` filters the contents of directories."""
    files: list[Path] = []
    skipped: list[Path] = []
    visited: set[Path] = set()
    for name in names:
        path = resolve_path(name)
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
        listed = ", ".join(map(str, skipped[:10])) + (", ..." if len(skipped) > 10 else "")
        logger.info(f"Skipped {len(skipped)} hidden, binary or unsuitable paths: {listed}")
    return list({file.resolve(): file for file in files}.values())


def find_record_files(names: Sequence[str], log_skipped: bool = False) -> list[Path]:
    files = find_files(names, lambda path: get_suffix(path) in RECORD_SUFFIXES, log_skipped)
    for path in files:
        if get_suffix(path) not in RECORD_SUFFIXES:
            raise UserError(f"{path} is not a file of records; give {', '.join(RECORD_SUFFIXES)}")
    return files


def find_text_files(names: Sequence[str], encoding: str, columns: ColumnMapping) -> list[Path]:
    return find_files(names, lambda path: is_text_file(path, encoding, columns))


def is_hidden_or_run(directory: Path) -> bool:
    """Whether to skip `directory`. A run's files would change the corpus during training."""
    markers = [directory / "resume.safetensors", directory / ".latest"]
    return directory.name.startswith(".") or any(marker.exists() for marker in markers)


def is_text_file(path: Path, encoding: str, columns: ColumnMapping) -> bool:
    """Whether a file in a directory belongs to the corpus. If so, a read error is reported."""
    if (suffix := get_suffix(path)) in (".txt", ".md", ".jsonl", ".ndjson", ".parquet"):
        return True
    with open_text(path, encoding, errors="replace") as file:
        head = file.read(8192)
    if suffix not in RECORD_SUFFIXES:
        return "\0" not in head and not head.startswith("%PDF")
    is_table = suffix != ".json" or head.lstrip().startswith("[") or "}\n{" in head
    try:
        record = read_first_record(path, encoding, columns)
    except UserError:  # such as a tsconfig.json with comments
        return any(key in head.lower() for key in columns.assigned.get("text", ['"text"']))
    # A table of prose is data even without a text column, unlike a package.json.
    has_prose = any(map(is_prose, iterate_strings(record)))
    return "text" in columns.get_roles(record) or (is_table and has_prose)


def get_default_corpus_files() -> list[Path]:
    """Return the source of Python's standard library: megabytes of text that every user has."""
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
