"""Process-wide state, which only a script's `main` changes: streams, signals, limits, exit code."""

import ctypes
import gc
import io
import logging
import os
import platform
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from pocketlm import distributed
from pocketlm.cli import Arguments, CommonSettings, parse_arguments
from pocketlm.errors import UserError, translate_errors
from pocketlm.progress import logger

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}
CGROUP_FILES = [  # limit and usage, in cgroup v2 and v1
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
]


def escape_control_characters(text: str) -> str:
    """Keep data and generated text from sending escape sequences to the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_text(text: str, end: str = "\n") -> None:
    with_escapes = escape_control_characters(text) if sys.stdout.isatty() else text
    print(with_escapes, end=end, flush=True)


class ConsoleHandler(logging.Handler):
    """Log to standard error, above any progress bar. Standard output is reserved for results."""

    def emit(self, record: logging.LogRecord) -> None:
        if distributed.is_main_process():
            with suppress(OSError):  # after SIGHUP the terminal is gone, but the run must save
                tqdm.write(escape_control_characters(record.getMessage()), file=sys.stderr)


@contextmanager
def run_command(
    settings_class: type[CommonSettings],
    argv: Sequence[str] | None,
    defaults: Arguments | None = None,
) -> Iterator[Arguments]:
    """Parse `argv`, enable logging, and turn a UserError into one line and exit code 1."""
    gc.freeze()  # the garbage collector then skips torch's objects, also at exit
    for stream in sys.stdin, sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # On Windows a pipe would use the ANSI code page.
            encoding = None if stream.isatty() or "PYTHONIOENCODING" in os.environ else "utf-8"
            with suppress(io.UnsupportedOperation):  # the stream has already been read
                stream.reconfigure(encoding=encoding, errors="backslashreplace")
    handler, previous_level = ConsoleHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with translate_errors(settings_class.out_of_memory_hint):
            arguments = parse_arguments(settings_class, argv, defaults)
            for index, text in enumerate(arguments.get("stop", ())):  # a shell leaves \n escaped
                arguments["stop"][index] = re.sub(r"\\[nt\\]", lambda m: ESCAPES[m[0]], text)
            yield arguments
    except UserError as error:
        sys.exit(escape_control_characters(f"error: {error}".replace("\n", " ")))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os._exit(141)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@dataclass
class StopRequest:
    """Set by a signal handler, and polled by the training loop."""

    signal_number: int = 0
    is_polled: bool = False  # until the loop starts there is nothing to save, so a signal exits


stop_request = StopRequest()


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Defer SIGINT, SIGTERM and SIGHUP to the end of the step. A second SIGINT exits at once."""
    stop_request.is_polled = False

    def handle_signal(number: int, frame: object) -> None:
        if not stop_request.is_polled or stop_request.signal_number == number == signal.SIGINT:
            sys.exit(128 + number)
        stop_request.signal_number = number
        with suppress(OSError):  # not `print`, which is not reentrant
            os.write(2, b"\nSaving after this step. A second Ctrl-C exits without saving.\n")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        stop_request.signal_number = 0
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def configure_malloc() -> None:
    """Keep freed memory in the heap: glibc would unmap it, and page-fault it in at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for size in 32 << 20, 256 << 20:  # an older glibc refuses more than 32 MiB
            ctypes.CDLL(None).mallopt(mmap_threshold, size)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def get_available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that Linux can still allocate, within a container's cgroup limit."""
    fields = re.findall(r"(?:MemAvailable|SwapFree):\s+(\d+)", Path("/proc/meminfo").read_text())
    available = 1024 * sum(map(int, fields))
    for limit_name, usage_name in CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such cgroup version, or the limit is "max"
            limit, usage = (int((cgroup / name).read_text()) for name in (limit_name, usage_name))
            stat = (cgroup / limit_name).with_name("memory.stat").read_text()
            page_cache = sum(map(int, re.findall(r"(?m)^(?:in)?active_file (\d+)", stat)))
            available = min(available, limit - usage + page_cache)
    return available


@contextmanager
def limit_memory(device: str | None) -> Iterator[None]:
    """Make an oversized allocation raise an exception; Linux's OOM killer leaves no message."""
    # CUDA reserves far more address space than it uses.
    if sys.platform != "linux" or (device != "cpu" and torch.cuda.device_count()):
        yield
        return
    import resource

    previous = resource.getrlimit(resource.RLIMIT_DATA)
    if previous[0] == resource.RLIM_INFINITY:
        [used_kb] = re.findall(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())
        limit = 1024 * int(used_kb) + get_available_memory()
        resource.setrlimit(resource.RLIMIT_DATA, (limit, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, previous)


Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], max_pending: int
) -> Iterator[Result]:
    """Like `Executor.map`, but consume `items` lazily. `function` should release the GIL."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, max_pending)) as pool:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > max_pending:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
