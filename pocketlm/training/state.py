"""A stored run: its resume.safetensors in every format version, and the flags of --resume."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from pocketlm.checkpoint.hub import RESUME_FILE, find_latest_run
from pocketlm.cli import LATEST, Arguments, format_command, format_flag
from pocketlm.errors import UserError
from pocketlm.storage import expand_path, read_metadata, write_tensors
from pocketlm.training.config import LoopSettings, Settings

FORMAT_VERSION = 3
# Format 1's implicit values of the settings that format 2 added.
# fmt: off
FORMAT_1_SETTINGS: dict[str, Any] = dict(
    columns=[], epochs=None, minutes=None, min_lr=0.0, beta1=0.9, beta2=0.95,
    newton_schulz_steps=5, embedding_lr_scale=1.0, head_lr_scale=1.0,
)
FORMAT_1_SCRIPT_SETTINGS: dict[str, dict[str, Any]] = {
    "train": dict(tokens_per_step=None, embedding_std=None, head_std=None),
    "finetune_lora": dict(dry_run=False),
    "finetune_dpo": dict(dry_run=False, full=False),
}
# fmt: on


@dataclass
class Progress:
    """The stored part of a run's progress."""

    script: str
    inputs: str = ""  # a hash of the data and the base model
    step: int = 0  # completed steps
    evaluated_step: int = -1
    initial_loss: float | None = None
    best_loss: float = math.inf
    best_step: int = 0
    evaluations_since_best: int = 0
    finished: bool = False
    seconds: float = 0.0  # wall-clock time, summed over resumes
    start_date: str = field(default_factory=lambda: date.today().isoformat())  # for chat templates


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    version: int  # of the file, before migration
    state: Progress
    settings: dict[str, Any]  # resolved
    arguments: dict[str, Any]  # as the user gave them
    scaler: dict[str, Any]


def read_stored_run(directory: Path) -> StoredRun:
    metadata = read_metadata(directory / RESUME_FILE)
    if metadata.get("version") not in [*map(str, range(1, FORMAT_VERSION + 1))]:
        raise UserError(
            f"{directory} has format version {metadata.get('version')}; "
            "upgrade pocketlm to resume it"
        )
    content, version = json.loads(metadata["run"]), int(metadata["version"])
    if version == 1:
        content = migrate_format_1(content)
    return StoredRun(directory, version, Progress(**content.pop("state")), **content)


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    state = content["state"]
    settings = FORMAT_1_SETTINGS | FORMAT_1_SCRIPT_SETTINGS[state["script"]] | content["settings"]
    state = state | {"evaluated_step": state["step"] or -1}
    return content | {"state": state, "settings": settings, "arguments": {}}


def write_stored_run(
    directory: Path, tensors: dict[str, Tensor], progress: Progress, content: dict[str, Any]
) -> None:
    run = json.dumps(content | {"state": asdict(progress)})
    write_tensors(directory / RESUME_FILE, tensors, version=str(FORMAT_VERSION), run=run)


def is_unfinished_run(directory: Path) -> bool:
    return (directory / RESUME_FILE).exists() and not read_stored_run(directory).state.finished


# These affect where and how a run executes, not what it learns. Files may move, as their content
# is checked.
MUTABLE_KEYS = {"device", "dtype", "compile", "activation_checkpointing", "tensorboard"}
MUTABLE_KEYS |= {"save_every", "save_minutes", "keep_checkpoints"}
MUTABLE_KEYS |= {"data", "val_data", "base", "out", "resume"}
LENGTH_KEYS = ("steps", "epochs", "minutes")
CLAMPED_KEYS = ("context", "batch_size", "grad_accum")  # compared after they have been resolved


def find_resume_directory(script: str, arguments: Arguments) -> Path:
    name = arguments["resume"]
    if name == LATEST and not arguments.get("out"):
        return find_latest_run(
            RESUME_FILE, lambda path: read_stored_run(path).state.script == script
        )
    directory = expand_path(arguments["out"] if name == LATEST else name)
    if not (directory / RESUME_FILE).exists():
        raise UserError(f"{directory} holds no run to resume; check the path, or start a run")
    return directory


def make_paths_absolute(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with absolute paths, so that --resume works in any working directory."""

    def convert(name: str) -> str:
        return str(Path(name).absolute()) if name and Path(name).exists() else name

    lists = {key: [*map(convert, settings[key])] for key in settings.keys() & {"data", "val_data"}}
    names = settings.keys() & {"init_from", "base", "tokenizer"}
    if settings.get("tokenizer") in ("bpe", "char"):  # even if a file has that name
        names.remove("tokenizer")
    return settings | lists | {key: convert(settings[key]) for key in names}


def raise_conflict(stored: StoredRun, key: str, value: Any) -> NoReturn:
    original = f"{format_flag(key)} {stored.settings.get(key)}"
    raise UserError(f"{stored.directory} began with {original}, not {value}; omit the flag")


def get_planned_steps(stored: StoredRun) -> int:
    """Return the step count that an extension must exceed. A --minutes run has no planned count."""
    return stored.state.step if stored.settings["minutes"] else stored.settings["steps"]


def check_script(settings_class: type[Settings], stored: StoredRun) -> None:
    if stored.state.script != settings_class.script:
        remedy = format_command(stored.state.script, "--resume", stored.directory)
        raise UserError(f"{stored.directory} was started by another script; run: {remedy}")
    if unknown := sorted(stored.settings.keys() - {field.name for field in fields(settings_class)}):
        raise UserError(
            f"{stored.directory} has the setting {unknown[0]}, which this code lacks; "
            "restore the edit that added it"
        )


def merge_settings(
    settings_class: type[Settings], stored: StoredRun, arguments: Arguments
) -> Settings:
    """Return the stored settings with the permitted changes. Repeating a flag is no change."""
    check_script(settings_class, stored)
    mutable_keys = MUTABLE_KEYS | {"columns"} if stored.version == 1 else MUTABLE_KEYS
    changes = {}
    for key, value in make_paths_absolute(arguments).items():
        is_repeated = value in (stored.settings.get(key), stored.arguments.get(key))
        if key in mutable_keys or (key in LENGTH_KEYS + CLAMPED_KEYS and not is_repeated):
            changes[key] = value
        elif not is_repeated:
            raise_conflict(stored, key, value)

    directory = stored.directory
    if changes.keys() & LENGTH_KEYS:  # an extension replaces the run's length
        changes |= {key: arguments.get(key) for key in LENGTH_KEYS}
    elif stored.state.finished:
        steps = 2 * get_planned_steps(stored)
        remedy = format_command(stored.state.script, "--resume", directory, "--steps", steps)
        raise UserError(f"{directory} has finished; to extend it, raise --steps: {remedy}")

    out = arguments.get("out", "")
    if not out or expand_path(out).resolve() == directory.resolve():
        changes["out"] = ""
    elif not stored.state.finished:
        raise UserError(f"an unfinished run resumes in {directory}; omit --out {out}")
    return replace(settings_class(**stored.settings), **changes)


def check_resolved_settings(settings: LoopSettings, stored: StoredRun) -> None:
    """Require the stored context and sequences per step, and a longer run if the length changed."""
    original = stored.settings
    if settings.context != original["context"]:
        raise_conflict(stored, "context", settings.context)
    if settings.batch_size * settings.grad_accum != original["batch_size"] * original["grad_accum"]:
        key = "grad_accum" if settings.batch_size == original["batch_size"] else "batch_size"
        raise_conflict(stored, key, getattr(settings, key))
    if all(getattr(settings, key) == original[key] for key in LENGTH_KEYS):
        return
    if settings.steps <= (planned_steps := get_planned_steps(stored)):
        raise UserError(
            f"{stored.directory} has {planned_steps:,} steps, so it cannot be extended to "
            f"{settings.steps:,}; raise --steps or --epochs"
        )
    if settings.minutes and 60 * settings.minutes <= stored.state.seconds:
        raise UserError(
            f"{stored.directory} has run for {stored.state.seconds / 60:.1f} minutes, "
            f"more than --minutes {settings.minutes:g}; raise it"
        )
