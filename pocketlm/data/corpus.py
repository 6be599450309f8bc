"""Stream a corpus as documents and split it for validation, in constant memory."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pocketlm.cli import as_list
from pocketlm.data.columns import ColumnMapping, Record, RecordError, check_unused_keys
from pocketlm.data.html import strip_html
from pocketlm.data.readers import RECORD_SUFFIXES, check_text, get_suffix, open_text, read_records
from pocketlm.storage import hash_text
from pocketlm.tokenization.bpe import END_OF_TEXT
from pocketlm.tokenization.tokenizer import split_into_chunks

BLOCK_SIZE = 2_000_000  # characters of a file that are in memory at once
MIN_VALIDATION_BYTES = 64  # a loss on less text is noise
MAX_VALIDATION_BYTES = 4_000_000  # more would be lost to training and never scored
BUCKET_COUNT = 2**16
MAX_LENGTH_CLASS = 17  # a length class is length.bit_length(); this one is 65,536 and longer
SAMPLE_SIZE = 1_100_000  # the sample has one to two times this many characters
SNIPPET_LENGTH = 2000


@dataclass
class Corpus:
    files: list[Path]
    encoding: str = "utf-8"
    clean: bool = False
    columns: ColumnMapping = field(default_factory=ColumnMapping)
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
            for text in read_records(path, self.encoding, self.columns, self.extract_text):
                for index, block in enumerate(split_into_chunks(text, BLOCK_SIZE)):
                    yield index == 0, block
            return
        with open_text(path, self.encoding) as file:
            remainder = ""
            while text := check_text(file.read(BLOCK_SIZE)):
                *blocks, remainder = split_into_chunks(remainder + text, BLOCK_SIZE)
                yield from ((False, block) for block in blocks)
            yield False, remainder

    def extract_text(self, record: Record, location: str) -> str:
        if not (keys := self.columns.get_roles(record).get("text")):
            expected = ",".join(self.columns.assigned.get("text", ["text"]))
            raise RecordError(
                f'the keys {list(record)} do not include "{expected}"; '
                "name the key that holds the text with --columns text=KEY"
            )
        text = "\n".join([join_lines(record.pop(key), key) for key in keys])
        text = text.replace("\r\n", "\n") if "\r" in text else text
        check_unused_keys(record, self.columns, [text])
        return text


def join_lines(value: Any, key: str) -> str:
    if isinstance(value, str):
        return value
    if any(isinstance(line, dict | list) for line in as_list(value)):
        raise RecordError(f'"{key}" is neither text nor a list of lines; check --columns')
    return "\n".join(map(str, as_list(value)))


def hash_segment(segment: str) -> int:
    return hash_text(segment.removeprefix(END_OF_TEXT).strip())


def get_text_length(segment: str) -> int:
    return len(segment) - len(END_OF_TEXT) * segment.startswith(END_OF_TEXT)


def get_bucket(segment: str, length: int) -> int:
    is_long = length.bit_length() >= MAX_LENGTH_CLASS  # never held out whole
    return 0 if is_long else hash_segment(segment) % BUCKET_COUNT


class Snippet(NamedTuple):
    text: str
    distance_to_end: int  # from the start of `text` to the end of its segment
    segment_length: int
    bucket: int


@dataclass
class SplitPlan:
    """Hold out the end of each long segment, and whole short segments by their hash.

    File order is therefore irrelevant, and duplicates stay in one split.
    """

    fraction: float
    min_long_class: int
    held_out_buckets: set[int]

    def get_validation_length(self, length: int, bucket: int) -> int:
        """Return how many characters are held out at the end of a segment."""
        if length.bit_length() >= self.min_long_class:
            return length - int(length * (1 - self.fraction))
        return length if bucket in self.held_out_buckets else 0

    def split(self, segments: Iterable[str]) -> Iterator[tuple[bool, str]]:
        """Yield (is_validation, text)."""
        for segment in segments:
            length = get_text_length(segment)
            bucket = get_bucket(segment, length) if self.held_out_buckets else 0
            held_out = self.get_validation_length(length, bucket)
            if held_out < length:
                yield False, segment[: len(segment) - held_out]
            if held_out:
                yield True, END_OF_TEXT + segment[-held_out:]


class CorpusProfile:
    """What one pass over a corpus yields: its size, a histogram and evenly spaced snippets."""

    def __init__(self) -> None:
        self.byte_count = 0
        self.histogram = np.zeros((MAX_LENGTH_CLASS + 1, BUCKET_COUNT), np.int64)  # characters
        self.snippets: list[Snippet] = []
        self.sample_length, self.candidate_count, self.stride = 0, 0, 1

    def add_segment(self, segment: str) -> None:
        length = get_text_length(segment)
        bucket = get_bucket(segment, length)
        self.histogram[min(length.bit_length(), MAX_LENGTH_CLASS), bucket] += length
        self.byte_count += length + len(segment.encode(errors="replace")) - len(segment)
        for start in range(0, len(segment), SNIPPET_LENGTH):
            if self.candidate_count % self.stride == 0:
                text = segment[start : start + SNIPPET_LENGTH]
                self.snippets.append(Snippet(text, len(segment) - start, length, bucket))
                self.sample_length += len(text)
                if self.sample_length > 2 * SAMPLE_SIZE:  # halve the sample, and double the stride
                    self.snippets, self.stride = self.snippets[::2], self.stride * 2
                    self.sample_length = sum(len(snippet.text) for snippet in self.snippets)
            self.candidate_count += 1

    def get_training_sample(self, plan: SplitPlan) -> str:
        """Join the snippets for tokenizer training, without the text that `plan` holds out."""
        texts = []
        for text, distance_to_end, length, bucket in self.snippets:
            held_out = plan.get_validation_length(length, bucket)
            if held_out < length:
                texts.append(text[: max(0, distance_to_end - held_out)])
        return "".join(texts).replace(END_OF_TEXT, "\n")

    def plan_split(self, fraction: float) -> SplitPlan:
        """Choose hash buckets that hold `fraction` of the short segments."""
        fraction = min(fraction, MAX_VALIDATION_BYTES / max(self.byte_count, 1))
        if fraction * self.byte_count < MIN_VALIDATION_BYTES:
            return SplitPlan(0, 0, set())
        target = fraction * int(self.histogram.sum())
        # A short segment is at most half the target, so whole segments can always approach it.
        min_long_class = min(int(target / 2).bit_length(), MAX_LENGTH_CLASS)
        bucket_sizes = self.histogram[:min_long_class].sum(axis=0)
        remaining, held_out_buckets = fraction * int(bucket_sizes.sum()), set()
        for bucket in np.flatnonzero(bucket_sizes).tolist():
            if (size := bucket_sizes.item(bucket)) <= remaining:
                held_out_buckets.add(bucket)
                remaining -= size
        if remaining > target / 3:  # duplicates make the buckets too coarse, so split every segment
            return SplitPlan(fraction, 0, set())
        return SplitPlan(fraction, min_long_class, held_out_buckets)
