"""The lifetime of one invocation of a training script: a new run, a resumed or an extended one."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from torch import Tensor

from pocketlm import distributed
from pocketlm.checkpoint.hub import RUNS_DIRECTORY, record_latest_run
from pocketlm.cli import Arguments, format_command
from pocketlm.device import DeviceConfig, select_device_config, use_device
from pocketlm.errors import UserError
from pocketlm.process import StopRequest
from pocketlm.progress import logger
from pocketlm.storage import FileBusyError, expand_path, generate_numbered_paths, write_json
from pocketlm.training.config import LoopSettings, Settings
from pocketlm.training.directory import SETTINGS_FILE, RunDirectoryLock, copy_run, is_unused
from pocketlm.training.state import (
    StoredRun,
    TrainerState,
    check_resolved_settings,
    find_resume_directory,
    make_paths_absolute,
    merge_settings,
    read_stored_run,
    write_stored_run,
)
from pocketlm.training.task import TrainingResult


@dataclass
class Run(Generic[Settings]):
    settings: Settings  # before the script has derived values from the data and the model
    arguments: Arguments  # the flags that started the run
    state: TrainerState
    stored: StoredRun | None  # with --resume
    device_config: DeviceConfig
    lock: RunDirectoryLock
    stop_request: StopRequest
    start_time: float  # of the run, as if it had never been interrupted
    directory: Path = Path()  # set by `start`
    resolved_settings: dict[str, Any] = field(default_factory=dict)  # set by `start`
    saved_best: tuple[float, int] = (math.inf, 0)  # loss and step of the model in `directory`

    def check_inputs(self, fingerprint: str, is_read_differently: Callable[[], bool]) -> None:
        """`is_read_differently` tells whether format 1 gave other examples or another split."""
        is_changed, self.state.inputs = self.state.inputs != fingerprint, fingerprint
        if not self.stored:
            return
        is_format_1 = self.stored.version == 1
        paths = map(expand_path, [*self.settings.data, *self.settings.val_data])
        # Format 1 selected other files from a directory, so there a change is no error.
        if is_changed and not (is_format_1 and any(path.is_dir() for path in paths)):
            raise UserError(
                f"the data or base model has changed since {self.stored.directory} was started; "
                "restore it, or start a new run from this one's weights"
            )
        if is_format_1 and (is_changed or is_read_differently()):
            logger.warning(
                "This version reads or splits the data differently from the one that started "
                "the run, so the best validation loss is reset"
            )
            self.state.reset_best_loss()

    def start(self, settings: LoopSettings, name: str) -> None:
        """Validate `settings` and lock the run directory. Nothing is written before this call."""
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
        if distributed.is_main_process():
            self.directory = self.acquire_directory(name)
            record_latest_run(self.directory)
        if self.state.finished:
            self.state.begin_extension()
        self.resolved_settings = make_paths_absolute(asdict(settings))
        self.saved_best = self.state.best_loss, self.state.best_step

    def acquire_directory(self, name: str) -> Path:
        """Return the run directory. A finished run is copied, as adapters may depend on it."""
        if self.stored and not self.stored.state.finished:
            return self.stored.directory
        stem = self.stored.directory.resolve() if self.stored else RUNS_DIRECTORY / name
        out = self.settings.out
        candidates = [expand_path(out)] if out else generate_numbered_paths(str(stem))
        directory = self.lock.acquire_first_unused(candidates)
        if self.stored:
            copy_run(self.stored.directory, directory)
            logger.info(f"Extending {self.stored.directory} in {directory}")
        return directory

    def save_state(self, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        state = self.state
        content = {"settings": self.resolved_settings, "arguments": self.arguments}
        write_stored_run(self.directory, tensors, state, scaler=scaler, **content)
        summary = {"script": state.script, "step": state.step, "seconds": round(state.seconds, 1)}
        with suppress(FileBusyError):  # this copy is for the user; resuming does not read it
            write_json(self.directory / SETTINGS_FILE, summary | content)

    def finish(
        self, settings: LoopSettings, sample_flags: Sequence[str], metrics: list[dict[str, Any]]
    ) -> TrainingResult:
        state, directory = self.state, self.directory.absolute()
        if state.should_stop_early(settings) and state.step < settings.steps:
            logger.info(f"Stopped early: no improvement in {settings.patience} evaluations")
        has_improved = state.initial_loss is None or state.best_loss < state.initial_loss
        if state.finished and not has_improved:
            logger.warning(
                "The validation loss never improved on the starting model's; "
                f"start a new run with a lower --lr than {settings.lr:g}, or with more data"
            )
        return TrainingResult(
            output_directory=directory,
            step=state.step,
            is_finished=state.finished,
            best_validation_loss=state.best_loss,
            best_step=state.best_step,
            initial_validation_loss=state.initial_loss,
            metrics=metrics,
            sample_command=format_command("sample", "--ckpt", directory, *sample_flags),
        )


@contextmanager
def open_run(
    settings_class: type[Settings],
    arguments: Arguments,
    stop_request: StopRequest | None,
    create_settings: Callable[[Arguments], Settings] | None = None,
) -> Iterator[Run[Settings]]:
    """Set up the settings, the device and the process group, and release everything on exit."""
    start_time, lock, stored = time.monotonic(), RunDirectoryLock(), None
    try:
        if arguments.get("resume"):
            directory = find_resume_directory(settings_class.script, arguments)
            if distributed.is_main_process() and not lock.try_acquire(directory):
                raise UserError(f"another process is training in {directory}; stop it, or wait")
            stored = read_stored_run(directory)
            settings = merge_settings(settings_class, stored, arguments)
            state, arguments = replace(stored.state), stored.arguments
        else:
            settings = (
                create_settings(arguments) if create_settings else settings_class(**arguments)
            )
            state, arguments = TrainerState(settings_class.script), make_paths_absolute(arguments)
        out = settings.out
        if out and distributed.is_main_process() and not is_unused(expand_path(out)):
            raise UserError(f"{out} is in use; choose another --out, or --resume its run")

        device_config = select_device_config(settings.device, settings.dtype)
        stop_request, start_time = stop_request or StopRequest(), start_time - state.seconds
        with use_device(device_config.device), distributed.join_process_group(device_config.device):
            yield Run(
                settings, arguments, state, stored, device_config, lock, stop_request, start_time
            )
    finally:
        lock.release()
