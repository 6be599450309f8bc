"""A run: its stored state, the flags of --resume, and its directory, lock and progress."""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, Generic, NoReturn

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from pocketlm import distributed, storage
from pocketlm.checkpoint.hub import RESUME_FILE, RUNS_DIRECTORY, find_latest_run, record_latest_run
from pocketlm.cli import LATEST, Arguments, format_command, format_flag
from pocketlm.device import select_device_config
from pocketlm.errors import UserError
from pocketlm.process import stop_request
from pocketlm.progress import logger
from pocketlm.training.config import LoopSettings, Settings

SETTINGS_FILE = "settings.json"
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

    def get_planned_steps(self) -> int:
        """Return the step count that an extension must exceed. --minutes plans no count."""
        return self.state.step if self.settings["minutes"] else self.settings["steps"]


def read_stored_run(directory: Path) -> StoredRun:
    metadata = storage.read_metadata(directory / RESUME_FILE)
    if metadata.get("version") not in [*map(str, range(1, FORMAT_VERSION + 1))]:
        raise UserError(
            f"{directory} has format version {metadata.get('version')}; "
            "upgrade pocketlm to resume it"
        )
    content, version = json.loads(metadata["run"]), int(metadata["version"])
    if version == 1:
        state = content["state"]
        state["evaluated_step"] = state["step"] or -1
        implicit_settings = FORMAT_1_SETTINGS | FORMAT_1_SCRIPT_SETTINGS[state["script"]]
        content |= {"settings": implicit_settings | content["settings"], "arguments": {}}
    for key in ("embedding_lr_scale", "head_lr_scale") if version == 2 else ():
        content["settings"][key] = content["settings"][key] or 1e-20  # 0 kept the weight decay
    return StoredRun(directory, version, Progress(**content.pop("state")), **content)


# These affect where and how a run executes, not what it learns. Files may move, as their content
# is checked.
MUTABLE_KEYS = {"device", "dtype", "compile", "activation_checkpointing", "tensorboard"}
MUTABLE_KEYS |= {"save_every", "save_minutes", "keep_checkpoints"}
MUTABLE_KEYS |= {"data", "val_data", "base", "out", "resume"}
LENGTH_KEYS = ("steps", "epochs", "minutes")
CLAMPED_KEYS = ("context", "batch_size", "grad_accum")  # compared after they have been resolved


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


def merge_settings(
    settings_class: type[Settings], stored: StoredRun, arguments: Arguments
) -> Settings:
    """Return the stored settings with the permitted changes. Repeating a flag is no change."""
    if stored.state.script != settings_class.script:
        hint = format_command(stored.state.script, "--resume", stored.directory)
        raise UserError(f"{stored.directory} was started by another script; run: {hint}")
    if unknown := sorted(stored.settings.keys() - {field.name for field in fields(settings_class)}):
        raise UserError(
            f"{stored.directory} has the setting {unknown[0]}, which this code lacks; "
            "restore the edit that added it"
        )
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
        steps = 2 * stored.get_planned_steps()
        hint = format_command(stored.state.script, "--resume", directory, "--steps", steps)
        raise UserError(f"{directory} has finished; to extend it, raise --steps: {hint}")

    out = arguments.get("out", "")
    if not out or storage.expand_path(out).resolve() == directory.resolve():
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
    if settings.steps <= (planned_steps := stored.get_planned_steps()):
        raise UserError(
            f"{stored.directory} has {planned_steps:,} steps, so it cannot be extended to "
            f"{settings.steps:,}; raise --steps or --epochs"
        )
    if settings.minutes and 60 * settings.minutes <= stored.state.seconds:
        raise UserError(
            f"{stored.directory} has run for {stored.state.seconds / 60:.1f} minutes, "
            f"more than --minutes {settings.minutes:g}; raise it"
        )


@dataclass(frozen=True)
class TrainingResult:
    output_directory: Path
    step: int
    is_finished: bool  # False if a signal stopped the run
    best_validation_loss: float
    best_step: int
    initial_validation_loss: float | None  # of the starting model, unless that was random
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl
    sample_command: str


class Run(Progress, Generic[Settings]):
    """`arguments` are the flags that began the run. `settings` are final after `start`."""

    def __init__(self, settings_class: type[Settings], arguments: Arguments, locks: ExitStack):
        super().__init__(settings_class.script)
        self.locks, self.directory, self.stored = locks, Path(), None
        self.scaler_state: dict[str, Any] = {}
        if arguments.get("resume"):
            directory = self.find_resume_directory(arguments["resume"], arguments.get("out", ""))
            if distributed.is_main_process() and not self.try_lock(directory):
                raise UserError(f"another process is training in {directory}; stop it, or wait")
            self.stored = stored = read_stored_run(directory)
            vars(self).update(vars(stored.state))
            self.settings = merge_settings(settings_class, stored, arguments)
            self.arguments, self.scaler_state = stored.arguments, stored.scaler
        else:
            self.settings = settings_class(**arguments)
            self.arguments = make_paths_absolute(arguments)
        out = self.settings.out
        if out and distributed.is_main_process() and not is_unused(storage.expand_path(out)):
            raise UserError(f"{out} is in use; choose another --out, or --resume its run")
        self.start_time = time.monotonic() - self.seconds  # as if it had never been interrupted
        self.device_config = select_device_config(self.settings.device, self.settings.dtype)

    def find_resume_directory(self, name: str, out: str) -> Path:
        if name == LATEST and not out:
            script = self.script
            return find_latest_run(RESUME_FILE, lambda p: read_stored_run(p).state.script == script)
        directory = storage.expand_path(out if name == LATEST else name)
        if not (directory / RESUME_FILE).exists():
            raise UserError(f"{directory} holds no run to resume; check the path, or start a run")
        return directory

    def check_inputs(self, fingerprint: str, is_read_differently: Callable[[], bool]) -> None:
        """`is_read_differently` tells whether format 2 gave other examples or another split."""
        is_changed, self.inputs = self.inputs != fingerprint, fingerprint
        if not self.stored:
            return
        version, names = self.stored.version, [*self.settings.data, *self.settings.val_data]
        # Format 1 selected other files from a directory, so there a change is no error.
        if is_changed and not (version == 1 and any(Path(name).is_dir() for name in names)):
            names += [getattr(self.settings, "base", "")]
            raise UserError(
                f"{' or '.join(filter(None, names)) or 'the default corpus'} has changed since "
                f"{self.stored.directory} began; restore it, or start a new run from its weights"
            )
        if version == 1 or (version == 2 and is_read_differently()):
            logger.warning(
                "This version may read or split the data differently from the one that started "
                "the run, so the best validation loss is reset"
            )
            self.best_loss, self.evaluations_since_best = math.inf, 0

    def start(
        self, settings: Settings, name: str, sample_flags: Sequence[str], is_pretrained: bool
    ) -> None:
        """Validate `settings` and create the directory. Nothing is written before this call."""
        self.settings, self.sample_flags = settings, sample_flags
        if settings.min_lr > settings.lr:
            raise UserError(f"--min-lr {settings.min_lr:g} exceeds --lr {settings.lr:g}; lower it")
        sequence_count = settings.batch_size * settings.grad_accum
        if sequence_count < (world_size := distributed.get_world_size()):
            raise UserError(
                f"{sequence_count} sequences per step are too few for {world_size} processes; "
                "raise --batch-size"
            )
        if self.stored:
            check_resolved_settings(settings, self.stored)
            logger.info(f"Resuming {self.stored.directory} after step {self.step}")
        if not is_pretrained:  # random weights need no evaluation
            self.evaluated_step = max(self.evaluated_step, 0)
        if self.finished:  # an extension: the learning rate rises again, and the loss with it
            self.initial_loss = self.best_loss if math.isfinite(self.best_loss) else None
            self.finished, self.best_loss, self.evaluations_since_best = False, math.inf, 0
        self.saved_step, self.saved_best = self.step, (self.best_loss, self.best_step)
        self.last_save_time = time.monotonic()
        if distributed.is_main_process():
            self.create_directory(name)
            record_latest_run(self.directory)

    def create_directory(self, name: str) -> None:
        """A finished run is extended in a copy, as adapters may depend on its weights."""
        stored, out = self.stored, self.settings.out
        with ExitStack() as copies:  # each file is renamed into place once all have been written
            if stored and not stored.state.finished:
                self.directory = stored.directory
            else:
                stem = stored.directory.resolve() if stored else RUNS_DIRECTORY / name
                numbered = storage.generate_numbered_paths(str(stem))
                self.directory = self.lock_unused([storage.expand_path(out)] if out else numbered)
            if stored and stored.state.finished:
                logger.info(f"Extending {stored.directory} in {self.directory}")
                for path in stored.directory.iterdir():
                    if path.is_file() and path.name not in (".lock", RESUME_FILE, SETTINGS_FILE):
                        destination = storage.write_atomically(self.directory / path.name)
                        shutil.copyfile(path, copies.enter_context(destination))
            self.write_state(self.read_tensors())  # from here on, the run can be resumed

    def try_lock(self, directory: Path) -> bool:
        """Keep other runs out. The operating system releases the lock if the process dies."""
        with suppress(Timeout):
            self.locks.enter_context(FileLock(directory / ".lock").acquire(blocking=False))
            for path in directory.rglob(f".*{storage.TEMPORARY_SUFFIX}"):  # of a killed process
                shutil.rmtree(path, ignore_errors=True)
            return True
        return False

    def lock_unused(self, candidates: Iterable[Path]) -> Path:
        for directory in filter(is_unused, candidates):
            directory.mkdir(parents=True, exist_ok=True)
            # Checked again, as another run may have used the directory before the lock.
            if self.try_lock(directory) and is_unused(directory):
                return directory
        raise UserError(f"{self.settings.out} is in use by another run; choose another --out")

    def update_progress(self, step: int, evaluation_seconds: float) -> None:
        """Read the clock and any stop signal. All processes use the clock of rank 0."""
        self.step, stop_request.is_polled, now = step, True, time.monotonic()
        times = now - self.start_time, now - self.last_save_time, evaluation_seconds
        self.seconds, unsaved_seconds, evaluation_seconds, signal_sum = distributed.all_reduce_sum(
            *(seconds if distributed.is_main_process() else 0 for seconds in times),
            stop_request.signal_number,
        )
        timeout = 60 * (self.settings.minutes or math.inf)  # which includes the last evaluation
        self.is_timed_out = step > 0 and self.seconds + evaluation_seconds >= timeout
        self.has_save_interval_elapsed = unsaved_seconds > 60 * self.settings.save_minutes
        self.is_interrupted = signal_sum > 0

    def record_evaluation(self, loss: float) -> None:
        self.evaluated_step = self.step
        self.evaluations_since_best += 1
        if self.step == 0:
            self.initial_loss, self.evaluations_since_best = loss, 0
        elif loss < self.best_loss:
            self.best_loss, self.best_step, self.evaluations_since_best = loss, self.step, 0

    def read_tensors(self) -> dict[str, Tensor]:
        stored = self.stored
        return dict(storage.read_tensors(stored.directory / RESUME_FILE)) if stored else {}

    def save(
        self,
        tensors: dict[str, Tensor],
        scaler: dict[str, Any],
        save_weights: Callable[[Path], None],
    ) -> None:
        self.saved_step, self.last_save_time = self.step, time.monotonic()
        self.scaler_state = scaler
        if not distributed.is_main_process():
            return
        try:
            if self.step and self.best_step in (0, self.step):  # 0 before the first evaluation
                save_weights(self.directory)
            self.saved_best = self.best_loss, self.best_step
            if self.step and self.settings.keep_checkpoints:
                (step_directory := self.directory / f"step-{self.step}").mkdir(exist_ok=True)
                save_weights(step_directory)
            self.write_state(tensors if self.step else {})  # at step 0, the seed determines them
        except storage.FileBusyError as error:
            if self.finished or stop_request.signal_number:
                raise
            logger.warning(f"Skipped a checkpoint: {error}")
            self.best_loss, self.best_step = self.saved_best  # unsaved weights cannot be the best

    def write_state(self, tensors: dict[str, Tensor]) -> None:
        settings = make_paths_absolute(asdict(self.settings))
        configuration = {"settings": settings, "arguments": self.arguments}
        content = json.dumps(configuration | {"scaler": self.scaler_state, "state": asdict(self)})
        path = self.directory / RESUME_FILE
        storage.write_tensors(path, tensors, version=str(FORMAT_VERSION), run=content)
        summary = {"script": self.script, "step": self.step, "seconds": round(self.seconds, 1)}
        with suppress(storage.FileBusyError):  # it is for the user; resuming does not read it
            storage.write_json(self.directory / SETTINGS_FILE, summary | configuration)

    def finish(self, metrics: list[dict[str, Any]]) -> TrainingResult:
        settings, directory = self.settings, self.directory.absolute()
        if self.finished and self.best_loss >= (self.initial_loss or math.inf):
            logger.warning(
                "The validation loss never improved on the starting model's; "
                f"start a new run with a lower --lr than {settings.lr:g}, or with more data"
            )
        elif self.finished and self.evaluations_since_best > 1:
            is_early = 0 < settings.patience <= self.evaluations_since_best
            outcome = "Stopped early" if is_early else "Finished"
            logger.info(
                f"{outcome}: the model overfits after step {self.best_step}, whose weights are "
                "kept. More data helps most; otherwise raise --dropout or --weight-decay. To learn "
                "the data by heart, add --val-share 0"
            )
        return TrainingResult(
            output_directory=directory,
            step=self.step,
            is_finished=self.finished,
            best_validation_loss=self.best_loss,
            best_step=self.best_step,
            initial_validation_loss=self.initial_loss,
            metrics=metrics,
            sample_command=format_command("sample", "--ckpt", directory, *self.sample_flags),
        )


def is_unused(directory: Path) -> bool:
    """Whether `directory` is absent, empty, or holds a run that failed before its first save."""
    if not directory.is_dir():
        return not directory.exists()
    temporary_pattern = f".*{storage.TEMPORARY_SUFFIX}"
    names = {path.name for path in directory.iterdir() if not path.match(temporary_pattern)}
    if RESUME_FILE not in names:
        return names <= {".lock"}
    is_unsaved = names <= {".lock", RESUME_FILE, SETTINGS_FILE, "metrics.jsonl", "loss.png"}
    return is_unsaved and read_stored_run(directory).state.step == 0


@contextmanager
def open_run(settings_class: type[Settings], arguments: Arguments) -> Iterator[Run[Settings]]:
    """On exit, release the locks, and restore the caller's current device and random state."""
    with ExitStack() as locks:
        run = Run(settings_class, arguments, locks)
        device = run.device_config.device
        indices = [] if device.type == "cpu" else [device.index or 0]
        with torch.random.fork_rng(indices, device_type=device.type if indices else "cuda"):
            with torch.cuda.device(device if device.type == "cuda" else -1):
                with distributed.join_process_group(device):
                    yield run
