"""Errors that the user can correct, as opposed to bugs."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

OUT_OF_MEMORY = re.compile(
    "MemoryError|(out of|allocate|enough) memory|bad_alloc|size calculation overflowed"
)


class UserError(Exception):
    """Invalid input or a failing environment. The message names the cause and gives a hint."""


@contextmanager
def translate_errors(out_of_memory_hint: str) -> Iterator[None]:
    """Convert file system errors and allocation failures to UserError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{error}; check the path, its permissions and the free space") from error
    except (MemoryError, RuntimeError) as error:
        if not OUT_OF_MEMORY.search(repr(error)):
            raise
        raise UserError(f"out of memory; {out_of_memory_hint}") from error


def import_optional(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs an optional package: pip install {package}") from None
