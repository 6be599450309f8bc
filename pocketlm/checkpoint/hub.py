"""Resolve a model name to a directory: the latest run, a local one, or a Hub snapshot."""

import errno
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.request import getproxies

from pocketlm.cli import format_command
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import expand_path, get_cache_directory, hash_files, read_json, write_json

METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "model.safetensors.index.json",
]
HUB_NAME_PATTERN = re.compile(r"([\w.-]+/)?[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    name: str  # a Hub name or an absolute path, so that it is valid in any working directory
    directory: Path
    revision: str | None = None

    def get_weight_files(self) -> list[Path]:
        if (self.directory / "adapter_config.json").exists():
            return [self.directory / "adapter_model.safetensors"]
        index = read_json(self.directory / "model.safetensors.index.json")
        names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        return [self.directory / name for name in names]

    def download_weights(self) -> None:
        missing = [path.name for path in self.get_weight_files() if not path.exists()]
        if missing and not Path(self.name).is_absolute():
            commit = self.directory.name  # the cache names a snapshot after its commit
            download_files(self.name, commit, missing)

    def get_file_stats(self) -> str:
        """Return the weights' sizes and modification times, a cheap substitute for their hash."""
        stats = [path.stat() for path in self.get_weight_files()]
        return json.dumps([(stat.st_size, stat.st_mtime_ns) for stat in stats])

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return {
            "base_stamp": self.get_file_stats(),
            "base_hash": hash_files(self.get_weight_files()),
        }


def locate_model(name: str, revision: str | None = None) -> ModelSource:
    """For a Hub name, download all but the weights, so that the config can be checked first."""
    path = expand_path(name)
    if path.is_dir():
        return ModelSource(str(path.resolve()), path)
    if path.is_file():
        raise UserError(f"{name} is a file; give the directory that holds a model's config.json")
    has_local_parent = path.parent.name and path.parent.is_dir()
    if has_local_parent or name.startswith((".", "runs/")) or not HUB_NAME_PATTERN.fullmatch(name):
        raise UserError(f"there is no directory {name}; check the path, or train a model first")
    return ModelSource(name, download_metadata(name, revision), revision)


def download_metadata(name: str, revision: str | None) -> Path:
    """Return a snapshot with the METADATA_FILES. A complete cached one needs no request."""
    cached = find_cached_snapshot(name, revision)
    if cached and is_complete(cached):
        return cached
    try:
        # A cached snapshot is completed at its own commit, as it may hold the weights already.
        paths = download_files(name, cached.name if cached else revision, METADATA_FILES)
    except UserError as error:
        if not (cached and is_loadable(cached)):
            raise
        logger.warning(f"Using the cached files, which may be incomplete: {error}")
        return cached
    if not paths:
        raise UserError(f"{name} has no config.json; give a model in transformers' format")
    snapshot = paths[0].parent
    with suppress(UserError, OSError):  # a read-only cache costs one request per start
        write_json(get_manifest_path(snapshot), {"files": [path.name for path in paths]})
    return snapshot


def find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # an invalid name, which `download_files` reports
        for file_name in METADATA_FILES:
            path = try_to_load_from_cache(name, file_name, revision=revision)
            if isinstance(path, str):
                return Path(path).parent
    return None


def get_manifest_path(snapshot: Path) -> Path:
    """The manifest lists which of the METADATA_FILES the repository has at this commit."""
    return get_cache_directory() / f"hub-{snapshot.name}.json"


def is_complete(snapshot: Path) -> bool:
    """Whether `snapshot` has every file in its manifest. Other programs cache only a subset."""
    try:
        file_names = read_json(get_manifest_path(snapshot))["files"]
    except (KeyError, OSError):
        return False
    return has_files(snapshot, file_names)


def is_loadable(snapshot: Path) -> bool:
    is_adapter = has_files(snapshot, ["adapter_config.json"])
    return is_adapter or has_files(snapshot, ["config.json", "tokenizer.json"])


def has_files(directory: Path, file_names: list[str]) -> bool:
    return all((directory / file_name).exists() for file_name in file_names)


def download_files(name: str, revision: str | None, file_names: list[str]) -> list[Path]:
    """Download those of `file_names` that the repository has, and return their paths."""
    from huggingface_hub import HfApi, hf_hub_download

    hub_logger = logging.getLogger("huggingface_hub")
    previous_level = hub_logger.level
    hub_logger.setLevel(logging.ERROR)  # it logs a warning for each retry
    try:
        # Not `snapshot_download`, which hides a failed request behind a partial snapshot.
        info = HfApi().model_info(name, revision=revision, timeout=10)
        available = {file.rfilename for file in info.siblings or []}
        return [
            Path(hf_hub_download(name, file_name, revision=revision))
            for file_name in file_names
            if file_name in available
        ]
    except Exception as error:  # huggingface_hub passes on the exceptions of several libraries
        hint = f", or write runs/{name} for your own run" if Path("runs", name).is_dir() else ""
        raise UserError(f"{name} {describe_download_error(error)}{hint}") from None
    finally:
        hub_logger.setLevel(previous_level)


LOGIN_HINT = "run: hf auth login"
NOT_FOUND_MESSAGE = "is neither a directory nor an accessible Hub model; check the spelling"


def describe_download_error(error: BaseException) -> str:
    """Return the rest of a sentence that starts with the model's name."""
    causes = get_exception_chain(error)
    # Classes are compared by name, as the HTTP library differs between huggingface_hub versions.
    class_names = {base.__name__ for cause in causes for base in type(cause).__mro__}
    if "GatedRepoError" in class_names:
        return f"is gated; accept its terms on the Hub, then {LOGIN_HINT}"
    if "RevisionNotFoundError" in class_names:
        return "does not have the requested revision; correct `revision` in adapter_config.json"
    if "HFValidationError" in class_names:
        return NOT_FOUND_MESSAGE
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"cannot be written to the cache ({error}); free some space, or set HF_HOME"
    for cause in causes:
        if (response := getattr(cause, "response", None)) is not None:
            return describe_http_status(response.status_code)
    return f"cannot be downloaded: {describe_connection_error(causes, class_names)}"


def get_exception_chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def describe_http_status(status: int) -> str:
    from huggingface_hub import get_token

    if status == 401 and get_token():  # without a token, the Hub answers 401 to an unknown name
        return f"was refused as the token is invalid or expired; check HF_TOKEN, or {LOGIN_HINT}"
    if status in (401, 403, 404):
        return NOT_FOUND_MESSAGE
    if status == 407:
        return "cannot be downloaded: the proxy needs a password; add it to HTTPS_PROXY"
    if status == 429:
        return f"is rate-limited by the Hub (HTTP 429); wait a few minutes, or {LOGIN_HINT}"
    return f"cannot be downloaded: the Hub or its mirror fails (HTTP {status}); retry later"


def describe_connection_error(causes: list[BaseException], class_names: set[str]) -> str:
    from huggingface_hub import constants

    text = " ".join(map(str, causes)).lower()
    uses_proxy = getproxies().keys() & {"http", "https", "all"}
    if "OfflineModeIsEnabled" in class_names:
        return "the Hub cannot be reached while HF_HUB_OFFLINE is set; unset it"
    if "socks" in text and class_names & {"ImportError", "ValueError"}:
        return "a SOCKS proxy needs a socks5:// URL and a package; pip install socksio"
    if "SSLCertVerificationError" in class_names:
        return "the TLS certificate is not trusted; set SSL_CERT_FILE to your network's CA file"
    if "ProxyError" in class_names or (uses_proxy and "ConnectError" in class_names):
        return "the proxy refuses the connection; check HTTPS_PROXY and ALL_PROXY"
    if class_names & {"JSONDecodeError", "FileMetadataError"}:
        remedy = "check HF_ENDPOINT and any login page of your network"
        return f"{constants.ENDPOINT} does not respond as the Hub does; {remedy}"
    if class_names & {"RemoteProtocolError", "ReadError", "ReadTimeout"} or "consistency" in text:
        return "the connection was interrupted; run the command again, or set HF_ENDPOINT"
    if "OverflowError" in class_names:
        return "a timeout is too large; lower HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT"
    remedy = "check the network, or set HF_ENDPOINT to a mirror"
    return f"the Hub cannot be reached ({type(causes[-1]).__name__}); {remedy}"


RUNS_DIRECTORY = Path("runs")
LATEST_FILE = RUNS_DIRECTORY / ".latest"  # the path of the last run, which --out may put anywhere
RESUME_FILE = "resume.safetensors"


def record_latest_run(directory: Path) -> None:
    with suppress(OSError, UnicodeError):  # with --out, the working directory may be read-only
        RUNS_DIRECTORY.mkdir(exist_ok=True)
        LATEST_FILE.write_text(str(directory.resolve()), encoding="utf-8")


def find_latest_run(file_pattern: str, is_preferred: Callable[[Path], bool] = Path.is_dir) -> Path:
    files = list(RUNS_DIRECTORY.glob(f"*/{file_pattern}"))
    if LATEST_FILE.exists():
        files += Path(LATEST_FILE.read_text(encoding="utf-8")).glob(file_pattern)
    if not files:
        remedy = f"name a directory, or run: {format_command('train')}"
        raise UserError(f"there is no run in {RUNS_DIRECTORY}/; {remedy}")
    directories = [path.parent for path in sorted(files, key=lambda p: -p.stat().st_mtime_ns)]
    directory = next(filter(is_preferred, directories), directories[0])
    logger.info(f"Using the latest run, {directory}")
    return directory
