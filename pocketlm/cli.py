"""Command-line flags, generated from typed dataclasses. API keywords use the same parser."""

import argparse
import difflib
import os
import shlex
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    """--help lists each flag under the `title` of the class that first declares it."""

    title: ClassVar[str] = "general"
    script: ClassVar[str]
    example: ClassVar[str] = "--ckpt runs/tiny"  # the arguments of the example in --help
    common_flags: ClassVar[tuple[str, ...]] = ()  # the fields that --help lists first
    unused_flags: ClassVar[tuple[str, ...]] = ()  # inherited fields that the script ignores
    out_of_memory_hint: ClassVar[str]  # the hint in an out-of-memory message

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
    title: ClassVar[str] = "data"

    columns: Sequence[str] = option(
        (), "assign record keys to roles, as in prompt=title,body answer=reply", metavar="ROLE=KEY"
    )


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_flag_fields(settings_class: Any) -> dict[str, Field[Any]]:
    unused_flags = getattr(settings_class, "unused_flags", ())
    return {s.name: s for s in fields(settings_class) if s.name not in unused_flags}


def parse_arguments(
    settings_class: Any, argv: Sequence[str] | None, defaults: Mapping[str, Any] | None = None
) -> Arguments:
    """Return only the flags that `argv` gives. --help shows `defaults` instead of the fields'."""
    command = format_command(getattr(settings_class, "script", "sample"))
    parser = ArgumentParser(
        prog=command,
        usage=f"%(prog)s [flags]\nexample: %(prog)s {getattr(settings_class, 'example', '')}",
        description=settings_class.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    settings, groups = get_flag_fields(settings_class), {}
    common_flags = getattr(settings_class, "common_flags", ())
    for name in dict.fromkeys([*common_flags, *settings]):
        *_, owner = (c for c in settings_class.__mro__ if hasattr(c, name))
        title = "most used" if name in common_flags else owner.title
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        default = (defaults or {}).get(name, settings[name].default)
        help = settings[name].metadata["help"]
        help += "" if default in (None, "", ()) else f" (default: {default})"
        options = get_argparse_options(settings[name])
        groups[title].add_argument(format_flag(name), help=help, **options)
    return vars(parser.parse_args(argv))


def check_keywords(keywords: Iterable[str], known_names: Collection[str]) -> None:
    for name in keywords:
        if name not in known_names:
            matches = difflib.get_close_matches(name, known_names, n=1)
            hint = f"did you mean {matches[0]!r}?" if matches else f"use {', '.join(known_names)}"
            raise UserError(f"unknown keyword {name!r}; {hint}")


def parse_keywords(settings_class: Any, keywords: Mapping[str, Any]) -> Arguments:
    """Validate keyword arguments as flags, so that both interfaces accept the same values."""
    settings, argv = get_flag_fields(settings_class), []
    check_keywords(keywords, settings)
    for name, value in keywords.items():
        if isinstance(value, Mapping):  # columns={"prompt": ["title", "body"]}
            value = [f"{role}={key}" for role, keys in value.items() for key in as_list(keys)]
        flag, items = format_flag(name), as_list(value)
        if isinstance(value, bool):
            argv.append(flag if value else format_flag(f"no_{name}"))
        elif name == "data" and not items:  # an empty glob must not select the default corpus
            argv.append(flag)
        elif len(items) > 1 and get_origin(settings[name].type) is not Sequence:
            argv += [flag, *map(str, items)]  # argparse reports the surplus values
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
