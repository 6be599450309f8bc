"""Choose and lock a run directory."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pocketlm.checkpoint.hub import RESUME_FILE
from pocketlm.errors import UserError
from pocketlm.storage import TEMPORARY_SUFFIX
from pocketlm.training.state import read_stored_run

SETTINGS_FILE = "settings.json"


class RunDirectoryLock:
    """Keeps other runs out of a directory. The operating system releases it if the process dies."""

    def __init__(self) -> None:
        self.locks: list[FileLock] = []

    def try_acquire(self, directory: Path) -> bool:
        with suppress(Timeout):
            (lock := FileLock(directory / ".lock")).acquire(blocking=False)
            self.locks.append(lock)
            for path in directory.rglob(f"*{TEMPORARY_SUFFIX}"):  # left by a killed process
                if is_temporary(path):
                    shutil.rmtree(path, ignore_errors=True)
            return True
        return False

    def acquire_first_unused(self, candidates: Iterable[Path]) -> Path:
        for directory in candidates:
            if is_unused(directory):
                directory.mkdir(parents=True, exist_ok=True)
                # Checked again, as another run may have used the directory before the lock.
                if self.try_acquire(directory) and is_unused(directory):
                    return directory
        raise UserError(f"{directory} is in use by another run; choose another --out")

    def release(self) -> None:
        while self.locks:
            self.locks.pop().release()


def is_temporary(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(TEMPORARY_SUFFIX)


def is_unused(directory: Path) -> bool:
    """Whether `directory` is absent, empty, or holds a run that failed before its first save."""
    if not directory.is_dir():
        return not directory.exists()
    names = {path.name for path in directory.iterdir() if not is_temporary(path)} - {".lock"}
    if RESUME_FILE not in names:
        return not names
    is_unsaved = names <= {RESUME_FILE, SETTINGS_FILE, "metrics.jsonl", "loss.png"}
    return is_unsaved and read_stored_run(directory).state.step == 0


def copy_run(source: Path, destination: Path) -> None:
    """Copy what an extension continues from, except the resume file, which it writes itself."""
    for path in source.iterdir():
        if path.is_file() and path.name not in (".lock", RESUME_FILE):
            shutil.copy2(path, destination)
