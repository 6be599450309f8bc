"""Stream a corpus as documents, in constant memory."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pocketlm.cli import as_list
from pocketlm.data.columns import Columns, RecordError
from pocketlm.data.html import strip_html
from pocketlm.data.readers import (
    RECORD_SUFFIXES,
    Record,
    check_text,
    get_suffix,
    open_text,
)
from pocketlm.data.unused_keys import check_unused_keys
from pocketlm.errors import UserError
from pocketlm.storage import hash_text
from pocketlm.tokenization.bpe import END_OF_TEXT
from pocketlm.tokenization.tokenizer import split_into_chunks

BLOCK_SIZE = 2_000_000  # characters of a file that are in memory at once


@dataclass
class Corpus:
    files: list[Path]
    encoding: str = "utf-8"
    clean: bool = False
    columns: Columns = field(default_factory=Columns)
    excluded_hashes: Set[int] = frozenset()  # of the segments in --val-data

    def read_segments(self) -> Iterator[str]:
        """Yield each document, a long one in several segments. END_OF_TEXT starts a document."""
        for path in self.files:
            for segment in self.read_file_segments(path):
                if not (self.excluded_hashes and hash_segment(segment) in self.excluded_hashes):
                    yield segment
        self.columns.report_unused()

    def read_file_segments(self, path: Path) -> Iterator[str]:
        prefix = END_OF_TEXT
        for is_document_start, block in self.read_blocks(path):
            for text in block.split(END_OF_TEXT):
                if is_document_start:
                    prefix = END_OF_TEXT
                text = strip_html(text) if self.clean else text
                if text and not (prefix and text.isspace()):  # a blank document is dropped
                    yield prefix + text
                    prefix = ""
                is_document_start = True  # for the text after each END_OF_TEXT

    def read_blocks(self, path: Path) -> Iterator[tuple[bool, str]]:
        """Yield (whether a record starts here, at most BLOCK_SIZE characters)."""
        if get_suffix(path) in RECORD_SUFFIXES:
            for location, record in self.columns.read_records(path, self.encoding):
                try:
                    text = extract_text(record, self.columns)
                except RecordError as error:
                    raise UserError(f"{location}: {error}") from None
                for index, block in enumerate(split_into_chunks(text, BLOCK_SIZE)):
                    yield index == 0, block
            return
        with open_text(path, self.encoding) as file:
            remainder = ""
            while text := check_text(file.read(BLOCK_SIZE)):
                *blocks, remainder = split_into_chunks(remainder + text, BLOCK_SIZE)
                yield from ((False, block) for block in blocks)
            yield False, remainder


def extract_text(record: Record, columns: Columns) -> str:
    keys = columns.get_roles(record).get("text")
    if not keys:
        expected = ",".join(columns.assigned.get("text", ["text"]))
        raise RecordError(
            f'the keys {list(record)} do not include "{expected}"; '
            "name the key that holds the text with --columns text=KEY"
        )
    text = "\n".join([join_lines(record.pop(key), key) for key in keys])
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    check_unused_keys(record, columns, [text])
    return text


def join_lines(value: Any, key: str) -> str:
    if isinstance(value, str):
        return value
    if any(isinstance(line, dict | list) for line in as_list(value)):
        raise RecordError(f'"{key}" is neither text nor a list of lines; check --columns')
    return "\n".join(map(str, as_list(value)))


def hash_segment(segment: str) -> int:
    return hash_text(segment.removeprefix(END_OF_TEXT).strip())
