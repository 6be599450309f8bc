"""Read text and records (JSON, JSON Lines, CSV and Parquet), plain or gzipped."""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TextIO

from pocketlm.errors import UserError, import_optional
from pocketlm.progress import logger

Record = dict[str, Any]
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
MAX_RECORD_LENGTH = 64_000_000  # characters
MAX_TITLE_LINES = 20  # above the header of a CSV file


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str, errors: str = "strict") -> Iterator[TextIO]:
    """Open a plain or gzipped file with universal newlines and without a byte order mark."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        "".encode(codec)  # rejects codecs that are not text encodings, such as base64
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown; try utf-8, gbk or utf-16") from None
    if not path.exists() or path.is_dir():
        raise UserError(f"there is no file {path}; check the path")
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding=codec, errors=errors) as file:
            yield file
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text, or has a NUL byte; save it as UTF-8, or name its "
            "encoding, as in --encoding gbk or --encoding utf-16"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is not a complete gzip file; copy or download it again") from None


def check_text(text: str) -> str:
    if "\0" in text:  # binary data and UTF-16 can be valid UTF-8, but text contains no NUL
        raise UnicodeError
    return text


def read_records(
    path: Path,
    encoding: str,
    known_keys: Collection[str] = (),
    default_header: Sequence[str] = (),
    wrap_text: bool = False,
    keep_nulls: bool = False,
    log: Callable[[str], None] = logger.debug,
) -> Iterator[tuple[str, Record]]:
    """Yield (source location, record). `known_keys` identify the header row of a CSV file."""
    if (suffix := get_suffix(path)) in (".csv", ".tsv"):
        values = read_csv_rows(path, encoding, known_keys, default_header, log)
    elif suffix == ".parquet":
        values = read_parquet_rows(path)
    else:
        values = read_json_values(path, encoding)
    for location, value in values:
        if isinstance(value, list):  # a conversation without an enclosing object
            value = {"messages": value}
        elif isinstance(value, str) and wrap_text:
            value = {"text": value}
        if not isinstance(value, dict):
            raise UserError(f'{location}: a record must be an object, as in {{"text": "..."}}')
        yield location, normalize_record(value, keep_nulls)


def normalize_record(record: Record, keep_nulls: bool = False) -> Record:
    """Lowercase the keys. A null is dropped or, with `keep_nulls`, becomes an empty string."""
    normalized = {}
    for key, value in record.items():
        is_null = value is None or value != value  # pandas writes NaN for an empty cell
        if keep_nulls or not is_null:
            normalized[key.strip().lower()] = "" if is_null else value
    return normalized


class FloatLiteral(float):
    """A JSON number whose `str` is its source text, so that an answer of 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


class JSONScanner:
    """Decode consecutive JSON values from a file that may be larger than memory."""

    decoder = json.JSONDecoder(parse_float=FloatLiteral)
    token_start = re.compile(r"[^\s,\ufeff]")

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.name = file, str(path)
        self.buffer, self.position = "", 0
        self.line_number, self.counted_position = 1, 0  # the line at that position of the buffer

    def read_more(self) -> bool:
        self.count_lines()
        self.buffer = self.buffer[self.position :]
        self.position = self.counted_position = 0
        size = min(MAX_RECORD_LENGTH - len(self.buffer), max(len(self.buffer), 1_000_000))
        self.buffer += (block := check_text(self.file.read(size)))
        return bool(block)

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while not (match := self.token_start.search(self.buffer, self.position)):
            if not self.read_more():
                return ""
        self.position = match.start()
        return match[0]

    def count_lines(self) -> None:
        self.line_number += self.buffer.count("\n", self.counted_position, self.position)
        self.counted_position = self.position

    def get_location(self) -> str:
        self.count_lines()
        return f"{self.name} line {self.line_number}"

    def decode(self) -> Any:
        while True:
            try:
                value, self.position = self.decoder.raw_decode(self.buffer, self.position)
                return value
            except json.JSONDecodeError as error:  # invalid, or not yet read to its end
                if self.read_more():
                    continue
                cause = f"not valid JSON ({error.msg})"
                if len(self.buffer) >= MAX_RECORD_LENGTH:
                    cause += f", or longer than {MAX_RECORD_LENGTH:,} characters"
            except (RecursionError, ValueError):
                cause = "a value is nested hundreds of levels deep, or has over 4,300 digits"
            raise UserError(f"{self.get_location()}: {cause}; correct or remove the record")


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def read_json_array(scanner: JSONScanner) -> Iterator[tuple[str, Any]]:
    """Yield the elements of an array, or the whole array if its elements are messages."""
    array_location, is_first = scanner.get_location(), True
    messages: list[Any] = []
    scanner.position += 1
    while (character := scanner.peek()) != "]":
        if not character:
            raise UserError(
                f"{scanner.name} is incomplete: the array has no closing ]; "
                "copy or download the file again"
            )
        location, value = scanner.get_location(), scanner.decode()
        if messages or (is_first and is_message(value)):
            messages.append(value)
        else:
            yield location, value
        is_first = False
    scanner.position += 1
    if messages:
        yield array_location, messages


def read_json_values(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Yield top-level values and the elements of top-level arrays."""
    with open_text(path, encoding) as file:
        scanner = JSONScanner(file, path)
        while character := scanner.peek():
            if character == "[":
                yield from read_json_array(scanner)
            else:
                yield scanner.get_location(), scanner.decode()


def detect_delimiter(line: str) -> str:
    """Spreadsheets separate cells with commas, semicolons, tabs or bars."""
    return max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)


def find_header(lines: list[str], known_keys: Collection[str]) -> int | None:
    """Return the index of the header among the first `lines`, which may begin with a title."""
    cells = ({cell.strip(' "\n') for cell in re.split("[,;\t|]", line.lower())} for line in lines)
    key_counts = [len(names.intersection(known_keys)) for names in cells]
    # A title may be a known key too, so a row with two or more known keys has priority.
    scores = [min(count, 2) for count in key_counts]
    return scores.index(max(scores)) if any(scores) else None


def parse_header(cells: list[str]) -> list[str]:
    names = [cell.strip().lower() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        raise csv.Error("two columns have the same name")
    return names


def read_csv_rows(
    path: Path,
    encoding: str,
    known_keys: Collection[str],
    default_header: Sequence[str],
    log: Callable[[str], None],
) -> Iterator[tuple[str, Any]]:
    """`default_header` applies to a file in which no row names one of `known_keys`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    with open_text(path, encoding) as file:
        lines = [check_text(line) for line in islice(file, MAX_TITLE_LINES)]
        delimiter = ""
        if lines and (hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # written for Excel
            delimiter, lines[0] = hint[1], "\n"
        header_index = find_header(lines, known_keys)
        header = list(default_header) if header_index is None else []
        start = header_index or 0
        if "".join(lines[:start]).strip(' ,;\t\n"'):
            log(f"{path}: the header is on line {start + 1}; the lines above are skipped")
        first_line = next(filter(str.strip, lines[start:]), "")
        delimiter = delimiter or detect_delimiter(first_line)
        has_spaces = f"{delimiter} " in first_line  # typed as "id, text"
        reader = csv.reader(
            chain(lines[start:], file),
            delimiter=delimiter,
            skipinitialspace=has_spaces,
            strict=True,
        )
        line_number, header_cells = start + 1, None
        try:
            for cells in reader:
                if not "".join(cells).strip() or cells == header_cells:
                    pass  # a blank row, or the header again where two files were concatenated
                elif not header:
                    header, header_cells = parse_header(cells), cells
                elif any(cells[len(header) :]):
                    raise csv.Error("more cells than the header has")
                else:
                    yield f"{path} line {line_number}", dict(zip(header, cells, strict=False))
                line_number = start + reader.line_num + 1
        except csv.Error as error:
            remedy = "check its quotation marks, and that the first row names the columns"
            raise UserError(f"{path} line {line_number}: {error}; {remedy}") from None


def drop_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return [*map(drop_nulls, value)] if isinstance(value, list) else value


def read_parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    parquet = import_optional("pyarrow.parquet", "pyarrow", f"reading {path}")
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
        for number, row in enumerate(rows, 1):
            yield f"{path} row {number}", {key: drop_nulls(value) for key, value in row.items()}
    except ValueError:
        raise UserError(
            f"{path} is not a complete Parquet file; copy or download it again"
        ) from None
