"""Read text and records (JSON, JSON Lines, CSV and Parquet), plain or gzipped."""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

from pocketlm.data.columns import ColumnMapping, Record, RecordError, is_message, normalize_record
from pocketlm.errors import UserError, import_optional

Result = TypeVar("Result")
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
MAX_RECORD_LENGTH = 64_000_000  # characters
DOWNLOAD_HINT = "copy or download it again"
HEADER_SEARCH_ROWS = 20  # a table may begin with title rows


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
        raise UserError(f"{path} is not a complete gzip file; {DOWNLOAD_HINT}") from None


def check_text(text: str) -> str:
    if "\0" in text:  # binary data and UTF-16 can be valid UTF-8, but text contains no NUL
        raise UnicodeError
    return text


def read_records(
    path: Path,
    encoding: str,
    columns: ColumnMapping,
    parse: Callable[[Record, str], Result],
    wrap_text: bool = False,
) -> Iterator[Result]:
    """Yield `parse(record, source location)` for each record, and locate any RecordError."""
    if (suffix := get_suffix(path)) in (".csv", ".tsv"):
        values = read_csv_rows(path, encoding, columns)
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
        try:
            yield parse(normalize_record(value), location)
        except (RecordError, RecursionError) as error:
            raise UserError(f"{location}: {error}") from None


def read_first_record(path: Path, encoding: str, columns: ColumnMapping) -> Record:
    return next(read_records(path, encoding, columns, lambda record, _: record), {})


class FloatLiteral(float):
    """A JSON number whose `str` is its source text, so that an answer of 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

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
        self.get_location()  # counts the lines that are about to be dropped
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

    def get_location(self) -> str:
        self.line_number += self.buffer.count("\n", self.counted_position, self.position)
        self.counted_position = self.position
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


def read_json_array(scanner: JSONScanner) -> Iterator[tuple[str, Any]]:
    """Yield the elements of an array, or the whole array if its elements are messages."""
    array_location, is_first = scanner.get_location(), True
    messages: list[Any] = []
    scanner.position += 1
    while (character := scanner.peek()) != "]":
        if not character:
            raise UserError(f"{scanner.name} is incomplete: no closing ]; {DOWNLOAD_HINT}")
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


def split_rows(lines: list[str], delimiters: str) -> Iterator[tuple[int, str, set[str]]]:
    """Yield (line index, delimiter, cells), parsing each row with the delimiter that fits best."""
    start = 0
    while start < len(lines):
        readers = [csv.reader(lines[start:], delimiter=delimiter) for delimiter in delimiters]
        cells, reader = max(((next(r), r) for r in readers), key=lambda row: len(row[0]))
        if names := {cell.strip(' "').lower() for cell in cells} - {""}:
            yield start, reader.dialect.delimiter, names
        start += reader.line_num


def find_header(
    lines: list[str], delimiters: str, columns: ColumnMapping
) -> tuple[int, str, list[str]]:
    """Return the index of the table's first line, its delimiter, and the header if it has none."""
    for delimiter in delimiters:
        cells = [cell.strip() for cell in next(csv.reader(lines, delimiter=delimiter))]
        if len(cells) == 6 and cells[5] in list("ABCD") and cells[2:] != list("ABCD"):
            return 0, delimiter, ["question", "a", "b", "c", "d", "answer"]  # MMLU
    rows, keys = list(islice(split_rows(lines, delimiters), HEADER_SEARCH_ROWS)), columns.known_keys
    table_delimiters = {delimiter for _, delimiter, names in rows if len(names & keys) > 1}
    for start, delimiter, names in rows:
        is_title = len(names) == 1 and delimiter in table_delimiters  # such as "Prompt"
        if names & keys and not is_title:
            if len(names & keys) == 1:  # version 0.2.0 preferred any line that has two keys
                for line in lines[start + 1 : HEADER_SEARCH_ROWS]:
                    words = {word.strip(' "\n') for word in re.split("[,;\t|]", line.lower())}
                    columns.is_read_differently |= len(words & keys) > 1
            return start, delimiter, []
    return (*rows[0][:2], []) if rows else (0, ",", [])  # no row has a known key


def has_literal_quotes(lines: list[str]) -> bool:
    """Whether a cell goes on after its closing quote, as many TSV files use no quoting."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)  # and not because `lines` end inside a cell
    return False


def read_csv_rows(path: Path, encoding: str, columns: ColumnMapping) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    delimiters = "\t,;|" if get_suffix(path) == ".tsv" else ",;\t|"  # the first wins a tie
    with open_text(path, encoding) as file:
        lines = [check_text(line) for line in file.readlines(100_000)] or [""]
        if separator := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # written for Excel
            delimiters, lines[0] = separator[1], "\n"
        start, delimiter, header = find_header(lines, delimiters, columns)
        if "".join(lines[:start]).strip(' ,;\t\n"'):
            columns.log_once(f"{path}: the header is on line {start + 1}; skipping the lines above")
        is_unquoted = delimiter == "\t" and has_literal_quotes(lines[start:])
        reader = csv.reader(
            chain(lines[start:], file),
            delimiter=delimiter,
            quotechar=None if is_unquoted else '"',
            skipinitialspace=f"{delimiter} " in lines[start],  # typed as "id, text"
            strict=True,
        )
        line_number, header_cells = start + 1, None
        try:
            for cells in reader:
                if not "".join(cells).strip() or cells == header_cells:
                    pass  # a blank row, or the header again where two files were concatenated
                elif not header:
                    header_cells = cells
                    header = [c.strip().lower() or f"column_{n}" for n, c in enumerate(cells, 1)]
                    if len(set(header)) < len(header):
                        raise csv.Error("two columns have the same name")
                elif any(cells[len(header) :]):
                    raise csv.Error("more cells than the header has")
                else:
                    yield f"{path} line {line_number}", dict(zip(header, cells, strict=False))
                line_number = start + reader.line_num + 1
        except csv.Error as error:
            hint = "check its quotation marks, and that the first row names the columns"
            raise UserError(f"{path} line {line_number}: {error}; {hint}") from None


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
        raise UserError(f"{path} is not a complete Parquet file; {DOWNLOAD_HINT}") from None
