"""Command-line flags, generated from typed dataclasses. API keywords use the same parser."""

import argparse
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar, Literal, NoReturn, get_args, get_origin

from pocketlm import IS_CLONE, ROOT
from pocketlm.errors import UserError

Arguments = dict[str, Any]  # the flags that the user gave, without defaults
Precision = Literal["auto", "float32", "bfloat16", "float16"]

LATEST = "latest"  # the value of --ckpt and --resume when no directory follows them
MAX_NUMBER = 10**15
MAX_CONTEXT = 1_048_576


def option(
    default: Any, help: str, *, minimum: float = 0, maximum: float = MAX_NUMBER, **extra: Any
) -> Any:
    """Declare a dataclass field that is also a flag. `extra` goes to `add_argument`."""
    metadata = {"help": help, "range": (minimum, maximum), "extra": extra}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class CommonSettings:
    script: ClassVar[str]
    memory_advice: ClassVar[str]  # the remedy in an out-of-memory message

    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto selects a usable GPU")
    dtype: Precision = option("auto", "precision; auto selects the fastest on the device")
    seed: int = option(0, "random seed", maximum=2**32 - 1)
    encoding: str = option("utf-8", "encoding of the text files, such as gbk or utf-16")


@dataclass(frozen=True)
class CheckpointSettings(CommonSettings):
    ckpt: str = option(
        LATEST, "run, adapter, model directory or Hub name", nargs="?", const=LATEST, metavar="NAME"
    )


@dataclass(frozen=True)
class ColumnSettings:
    columns: Sequence[str] = option(
        (), "assign record keys to roles, as in prompt=title,body answer=reply", metavar="ROLE=KEY"
    )


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_arguments(settings_class: Any, argv: Sequence[str] | None) -> Arguments:
    """Return only the flags that `argv` gives, so that they can override a preset or a run."""
    parser = ArgumentParser(
        prog=format_command(getattr(settings_class, "script", "sample")),
        usage="%(prog)s [flags]",
        description=settings_class.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for setting in fields(settings_class):
        default = "" if setting.default in (None, "", ()) else f" (default: {setting.default})"
        help = setting.metadata["help"] + default
        parser.add_argument(format_flag(setting.name), help=help, **get_argparse_options(setting))
    return vars(parser.parse_args(argv))


def parse_keywords(settings_class: Any, keywords: Mapping[str, Any]) -> Arguments:
    """Validate keyword arguments as flags, so that both interfaces give the same errors."""
    list_names = {s.name for s in fields(settings_class) if get_origin(s.type) is Sequence}
    argv = []
    for name, value in keywords.items():
        if name == "help":
            raise UserError("unrecognized arguments: --help")
        if isinstance(value, Mapping):  # columns={"prompt": ["title", "body"]}
            value = [f"{role}={key}" for role, keys in value.items() for key in as_list(keys)]
        flag, items = format_flag(name), as_list(value)
        if isinstance(value, bool):
            argv.append(flag if value else format_flag(f"no_{name}"))
        elif name == "data" and not items:  # an empty glob must not select the default corpus
            argv.append(flag)
        elif len(items) > 1 and name not in list_names:  # argparse reports the surplus values
            argv += [flag, *map(str, items)]
        elif value is not None:
            argv += [f"{flag}={item}" for item in items]  # with "=", a value may start with "-"
    return parse_arguments(settings_class, argv)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | Iterator) else [value]


def get_argparse_options(setting: Field[Any]) -> dict[str, Any]:
    value_type: Any = setting.type
    if NoneType in get_args(value_type):  # `int | None` is an optional int
        value_type = get_args(value_type)[0]
    minimum, maximum = setting.metadata["range"]

    def parse_number(text: str) -> float:
        if not minimum <= (number := value_type(text)) <= maximum:
            is_unbounded = maximum == MAX_NUMBER and number < minimum
            limit = "or more" if is_unbounded else f"to {maximum}"
            raise argparse.ArgumentTypeError(f"must be {minimum} {limit}, not {text[:40]}")
        return number

    if value_type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if value_type in (int, float):
        parse_number.__name__ = "integer" if value_type is int else "number"  # for argparse errors
        return {"type": parse_number, "metavar": "N" if value_type is int else "X"}
    if get_origin(value_type) is Literal:
        return {"choices": get_args(value_type)}
    list_options = {} if value_type is str else {"nargs": "+", "action": "extend"}
    return list_options | setting.metadata["extra"]


def format_command(script: str, *arguments: object) -> str:
    """Return a shell command: `python train.py` in a clone, `pocketlm train` when installed."""
    words = ["python", format_path(ROOT / f"{script}.py")] if IS_CLONE else ["pocketlm", script]
    words += [format_path(word) if isinstance(word, Path) else str(word) for word in arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def format_path(path: Path) -> str:
    """Return a short form of `path` that no parser mistakes for a flag or for LATEST."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f".{os.sep}{text}" if text == LATEST or text.startswith("-") else text
