"""The package's logger, and a progress bar that appears on a terminal."""

import logging
import sys

from tqdm import tqdm

from pocketlm import distributed

logger = logging.getLogger("pocketlm")


class ProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, description: str, total: int | None, unit: str, initial: int = 0) -> None:
        is_enabled = logger.isEnabledFor(logging.INFO) and distributed.is_main_process()
        super().__init__(
            desc=description,
            total=total,
            initial=initial,
            unit=unit,
            unit_scale=unit == "byte",
            leave=False,
            dynamic_ncols=True,
            disable=not (is_enabled and sys.stderr.isatty()),
        )
