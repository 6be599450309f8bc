"""The package's logger, and progress reports: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

from pocketlm import distributed

logger = logging.getLogger("pocketlm")
LOG_INTERVAL = 10  # seconds


class ProgressBar:
    def __init__(self, description: str, total: int | None, unit: str, initial: int = 0) -> None:
        self.description, self.total, self.unit = description, total, unit
        self.count = self.initial = initial
        self.start_time = self.last_log_time = time.monotonic()
        is_enabled = logger.isEnabledFor(logging.INFO) and distributed.is_main_process()
        self.bar = tqdm(
            desc=description,
            total=total,
            initial=initial,
            unit="B" if unit == "byte" else unit,
            unit_scale=unit == "byte",
            leave=False,
            dynamic_ncols=True,
            disable=not (is_enabled and sys.stderr.isatty()),
        )

    def update(self, increment: int, postfix: str = "") -> None:
        self.count += increment
        self.bar.set_postfix_str(postfix, refresh=False)
        self.bar.update(increment)
        if self.bar.disable and (now := time.monotonic()) - self.last_log_time > LOG_INTERVAL:
            self.last_log_time = now
            line = f"{self.description}: {self.unit} {self.count:,}"
            if self.total and self.count < self.total:
                seconds_per_unit = (now - self.start_time) / max(1, self.count - self.initial)
                remaining = tqdm.format_interval(seconds_per_unit * (self.total - self.count))
                line += f" of {self.total:,}, {remaining} remaining"
            logger.info(f"{line}, {postfix}" if postfix else line)

    def close(self) -> None:
        self.bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
