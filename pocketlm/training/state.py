"""The trainer's state, and its file, resume.safetensors, in every format version."""

import json
import math
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from torch import Tensor

from pocketlm.checkpoint.latest import RESUME_FILE
from pocketlm.errors import UserError
from pocketlm.storage import read_metadata, write_tensors
from pocketlm.training.config import LoopSettings

FORMAT_VERSION = 2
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
class TrainerState:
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

    def record_evaluation(self, loss: float) -> None:
        self.evaluated_step = self.step
        self.evaluations_since_best += 1
        if self.step == 0:
            self.initial_loss, self.evaluations_since_best = loss, 0
        elif loss < self.best_loss:
            self.best_loss, self.best_step, self.evaluations_since_best = loss, self.step, 0

    def should_stop_early(self, settings: LoopSettings) -> bool:
        return 0 < settings.patience <= self.evaluations_since_best

    def reset_best_loss(self) -> None:
        self.best_loss, self.evaluations_since_best = math.inf, 0

    def begin_extension(self) -> None:
        """Reset early stopping, as the learning rate rises again, and the loss with it."""
        self.finished = False
        self.initial_loss = self.best_loss if math.isfinite(self.best_loss) else None
        self.reset_best_loss()


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    version: int  # of the file, before migration
    state: TrainerState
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
    return StoredRun(directory, version, TrainerState(**content.pop("state")), **content)


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    state = content["state"]
    settings = FORMAT_1_SETTINGS | FORMAT_1_SCRIPT_SETTINGS[state["script"]] | content["settings"]
    state = state | {"evaluated_step": state["step"] or -1}
    return content | {"state": state, "settings": settings, "arguments": {}}


def write_stored_run(
    directory: Path, tensors: dict[str, Tensor], state: TrainerState, **content: dict[str, Any]
) -> None:
    run = json.dumps(content | {"state": asdict(state)})
    write_tensors(directory / RESUME_FILE, tensors, version=str(FORMAT_VERSION), run=run)


def is_unfinished_run(directory: Path) -> bool:
    return (directory / RESUME_FILE).exists() and not read_stored_run(directory).state.finished
