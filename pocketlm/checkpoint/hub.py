"""Resolve a model name to a directory: the latest run, a local one, or a Hub snapshot."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pocketlm.cli import format_command
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import expand_path, hash_files, read_json

METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "model.safetensors.index.json",
]
DOWNLOAD_HINT = "check the name and the network, set HF_ENDPOINT to a mirror, or run: hf auth login"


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
        weights_hash = hash_files(self.get_weight_files())
        return {"base_stamp": self.get_file_stats(), "base_hash": weights_hash}


def locate_model(name: str, revision: str | None = None) -> ModelSource:
    """For a Hub name, download all but the weights, so that the config can be checked first."""
    path = expand_path(name)
    if path.is_dir():
        return ModelSource(str(path.resolve()), path)
    if path.is_file():
        raise UserError(f"{name} is a file; give the directory that holds a model's config.json")
    if not (name.startswith("runs/") or path.parent.name and path.parent.is_dir()):
        with suppress(ValueError):  # huggingface_hub's, if `name` is not a valid Hub name
            return ModelSource(name, download_metadata(name, revision), revision)
    raise UserError(f"there is no directory {name}; check the path, or train a model first")


def download_metadata(name: str, revision: str | None) -> Path:
    """Return a snapshot with the METADATA_FILES. A complete cached one needs no request."""
    from huggingface_hub import try_to_load_from_cache

    # For each file: its path, a marker if the repository lacks it, or None if that is unknown.
    entries = {f: try_to_load_from_cache(name, f, revision=revision) for f in METADATA_FILES}
    paths = [Path(entry) for entry in entries.values() if isinstance(entry, str)]
    if unknown := [file for file, entry in entries.items() if entry is None]:
        try:  # a cached snapshot is completed at its own commit, as it may hold the weights already
            paths += download_files(name, paths[0].parent.name if paths else revision, unknown)
        except UserError as error:
            if not {"tokenizer.json", "adapter_config.json"} & {path.name for path in paths}:
                raise
            logger.warning(f"Using the cached files, without any {', '.join(unknown)}: {error}")
    if not paths:
        raise UserError(f"{name} has no config.json; give a model in transformers' format")
    return paths[0].parent


def download_files(name: str, revision: str | None, file_names: list[str]) -> list[Path]:
    """Download those of `file_names` that the repository has, and return their paths."""
    from huggingface_hub import HfApi, constants, hf_hub_download

    hub_logger = logging.getLogger("huggingface_hub")
    previous_level = hub_logger.level
    hub_logger.setLevel(logging.ERROR)  # it logs a warning for each retry
    try:
        # Not `snapshot_download`, which hides a failed request behind a partial snapshot.
        info = HfApi().model_info(name, revision=revision, timeout=10)
        available = {file.rfilename for file in info.siblings or []}.intersection(file_names)
        paths = [Path(hf_hub_download(name, f, revision=revision)) for f in sorted(available)]
    except Exception as error:  # huggingface_hub passes on the exceptions of several libraries
        hint = (
            f"for your own run, write runs/{name}" if Path("runs", name).is_dir() else DOWNLOAD_HINT
        )
        cause = isinstance(error, FileNotFoundError) and error.__cause__ or error  # not a wrapper
        message = " ".join(f"{type(cause).__name__}: {cause}".split())
        raise UserError(f"cannot download {name} ({message}); {hint}") from None
    finally:
        hub_logger.setLevel(previous_level)
    # huggingface_hub sets these markers itself only on a 404, which mirrors do not pass on.
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError):  # a read-only cache costs one request per start
        (markers := repository / ".no_exist" / str(info.sha)).mkdir(parents=True, exist_ok=True)
        for file_name in set(METADATA_FILES).intersection(file_names) - available:
            (markers / file_name).touch()
    return paths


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
        hint = f"name a directory, or run: {format_command('train')}"
        raise UserError(f"there is no run in {RUNS_DIRECTORY}/; {hint}")
    directories = [path.parent for path in sorted(files, key=lambda p: -p.stat().st_mtime_ns)]
    directory = next(filter(is_preferred, directories), directories[0])
    logger.info(f"Using the latest run, {directory}")
    return directory
