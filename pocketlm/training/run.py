"""A run: its directory, its lock and its progress, whether it is new, resumed or extended."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic

from filelock import FileLock, Timeout
from torch import Tensor

from pocketlm import distributed, storage
from pocketlm.checkpoint.hub import RESUME_FILE, RUNS_DIRECTORY, record_latest_run
from pocketlm.cli import Arguments, format_command
from pocketlm.device import select_device_config, use_device
from pocketlm.errors import UserError
from pocketlm.process import stop_request
from pocketlm.progress import logger
from pocketlm.training import state
from pocketlm.training.config import Settings

SETTINGS_FILE = "settings.json"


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


class Run(state.Progress, Generic[Settings]):
    """`arguments` are the flags that began the run. `settings` are final after `start`."""

    def __init__(self, settings_class: type[Settings], arguments: Arguments, locks: ExitStack):
        super().__init__(settings_class.script)
        self.locks, self.directory, self.stored = locks, Path(), None
        self.scaler_state: dict[str, Any] = {}
        if arguments.get("resume"):
            directory = state.find_resume_directory(self.script, arguments)
            if distributed.is_main_process() and not self.try_lock(directory):
                raise UserError(f"another process is training in {directory}; stop it, or wait")
            self.stored = stored = state.read_stored_run(directory)
            vars(self).update(vars(stored.state))
            self.settings = state.merge_settings(settings_class, stored, arguments)
            self.arguments, self.scaler_state = stored.arguments, stored.scaler
        else:
            self.settings = settings_class(**arguments)
            self.arguments = state.make_paths_absolute(arguments)
        out = self.settings.out
        if out and distributed.is_main_process() and not is_unused(storage.expand_path(out)):
            raise UserError(f"{out} is in use; choose another --out, or --resume its run")
        self.start_time = time.monotonic() - self.seconds  # as if it had never been interrupted
        self.device_config = select_device_config(self.settings.device, self.settings.dtype)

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
            state.check_resolved_settings(settings, self.stored)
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
        self.write_summary()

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
        return (
            dict(storage.read_tensors(self.stored.directory / RESUME_FILE)) if self.stored else {}
        )

    def save(
        self, tensors: dict[str, Tensor], scaler: dict[str, Any], export: Callable[[Path], None]
    ) -> None:
        self.saved_step, self.last_save_time = self.step, time.monotonic()
        self.scaler_state = scaler
        if not distributed.is_main_process():
            return
        try:
            if self.step and self.best_step in (0, self.step):  # 0 before the first evaluation
                export(self.directory)
            self.saved_best = self.best_loss, self.best_step
            if self.step and self.settings.keep_checkpoints:
                (step_directory := self.directory / f"step-{self.step}").mkdir(exist_ok=True)
                export(step_directory)
            self.write_state(tensors if self.step else {})  # at step 0, the seed determines them
            self.write_summary()
        except storage.FileBusyError as error:
            if self.finished or stop_request.signal_number:
                raise
            logger.warning(f"Skipped a checkpoint: {error}")
            self.best_loss, self.best_step = self.saved_best  # unsaved weights cannot be the best

    def get_configuration(self) -> dict[str, Any]:
        settings = state.make_paths_absolute(asdict(self.settings))
        return {"settings": settings, "arguments": self.arguments}

    def write_state(self, tensors: dict[str, Tensor]) -> None:
        content = self.get_configuration() | {"scaler": self.scaler_state}
        state.write_stored_run(self.directory, tensors, self, content)

    def write_summary(self) -> None:
        summary = {"script": self.script, "step": self.step, "seconds": round(self.seconds, 1)}
        with suppress(storage.FileBusyError):  # it is for the user; resuming does not read it
            storage.write_json(self.directory / SETTINGS_FILE, summary | self.get_configuration())

    def finish(self, metrics: list[dict[str, Any]]) -> TrainingResult:
        settings, directory = self.settings, self.directory.absolute()
        if self.finished and self.best_loss >= (self.initial_loss or math.inf):
            logger.warning(
                "The validation loss never improved on the starting model's; "
                f"start a new run with a lower --lr than {settings.lr:g}, or with more data"
            )
        elif self.finished and self.evaluations_since_best > 1:
            outcome = (
                "Stopped early"
                if 0 < settings.patience <= self.evaluations_since_best
                else "Finished"
            )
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
    return is_unsaved and state.read_stored_run(directory).state.step == 0


@contextmanager
def open_run(settings_class: type[Settings], arguments: Arguments) -> Iterator[Run[Settings]]:
    """Select the device and join the process group, and release the locks on exit."""
    with ExitStack() as locks:
        run = Run(settings_class, arguments, locks)
        device = run.device_config.device
        with use_device(device), distributed.join_process_group(device):
            yield run
