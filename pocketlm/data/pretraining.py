"""Turn a corpus into a tokenizer and two token files, through a cache, and choose their windows."""

import functools
import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from pocketlm import distributed, storage
from pocketlm.data import corpus
from pocketlm.data.batch import get_permutation, get_step_indices, split_into_groups
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.files import find_text_files, get_default_corpus_files
from pocketlm.data.readers import get_suffix
from pocketlm.errors import UserError
from pocketlm.process import map_in_threads
from pocketlm.progress import ProgressBar, logger
from pocketlm.tokenization.bpe import END_OF_TEXT, train_bpe
from pocketlm.tokenization.tokenizer import (
    CHUNK_SIZE,
    Tokenizer,
    create_tokenizer,
    split_into_chunks,
)

if TYPE_CHECKING:  # the training package imports this one
    from pocketlm.training.config import TrainSettings


@dataclass(frozen=True)
class CorpusStatistics:
    byte_count: int
    has_large_alphabet: bool = False
    is_too_short: bool = False  # for a validation split
    prompt: str = ""  # a typical start of a paragraph


def count_windows(token_count: int, context: int) -> int:
    """Count the windows of an epoch. One window's tokens are left over for the offset."""
    return max(1, (token_count - 1) // min(context, token_count - 1) - 1)


def get_training_starts(
    step: int, token_count: int, settings: "TrainSettings", is_too_short: bool
) -> tuple[list[int], int]:
    """Return the start of each of this process's windows in a step, and their length."""
    length, seed = min(settings.context, token_count - 1), settings.seed
    windows_per_step = settings.batch_size * settings.grad_accum
    if is_too_short:  # every token starts a window, which wraps around at the end of the text
        return [i for _, i in get_step_indices(step, token_count, windows_per_step, seed)], length
    # Each epoch shifts the windows by another offset, so that their boundaries differ.
    window_count = count_windows(token_count, length)
    offsets = get_permutation(token_count - window_count * length, seed, 0)
    indices = get_step_indices(step, window_count, windows_per_step, seed)
    return [index * length + int(offsets[epoch % len(offsets)]) for epoch, index in indices], length


def get_validation_windows(
    token_count: int, settings: "TrainSettings"
) -> Sequence[tuple[Sequence[int], int]]:
    """Return the starts and length of this process's batches: all windows, or an even sample."""
    length = min(settings.context, token_count - 1)
    window_count, remainder = divmod(token_count - 1, length)
    sample_count = min(window_count, max(1, settings.eval_tokens // length))
    starts = [index * window_count // sample_count * length for index in range(sample_count)]
    batches = [(group, length) for group in split_into_groups(starts, settings.batch_size)]
    if remainder and sample_count == window_count:
        batches.append(([window_count * length], remainder))
    return distributed.shard_by_rank(batches)


class PretrainingData:
    def __init__(self, settings: "TrainSettings") -> None:
        data, encoding, clean = settings.data, settings.encoding, settings.clean
        roles = ColumnMapping(settings.columns)
        files = find_text_files(data, encoding, roles) if data else get_default_corpus_files()
        val_files = find_text_files(settings.val_data, encoding, roles)
        val_paths = {path.resolve() for path in val_files}  # even inside a --data directory
        files = [path for path in files if path.resolve() not in val_paths]
        self.training = corpus.Corpus(files, encoding if data else "utf-8", clean, roles)
        self.validation = corpus.Corpus(val_files, encoding, clean, roles)
        self.val_share = 0 if val_files else settings.val_share
        self.file_stats = self.get_file_stats()
        self.fingerprint = storage.hash_files(files) + storage.hash_files(val_files)
        suffixes = [get_suffix(path) for path in files + val_files]
        options = [encoding, clean, [*settings.columns], self.val_share]
        self.cache_key = [self.fingerprint, suffixes, *options]
        self.scan_corpus = functools.cache(self.read_profile)  # unless all is cached, it runs once

    def get_file_stats(self) -> dict[Path, tuple[int, ...]]:
        stats = {path: path.stat() for path in self.training.files + self.validation.files}
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}

    def check_files_unchanged(self) -> None:
        """A cache entry must come from the very content whose hash is its key."""
        for path, stat in self.get_file_stats().items():
            if stat != self.file_stats[path]:
                raise UserError(f"{path} changed while it was being read; run the command again")

    def read_profile(self) -> tuple[corpus.CorpusProfile, corpus.SplitPlan]:
        hashes = map(corpus.hash_segment, self.validation.read_segments())
        self.training.excluded_hashes = set(hashes)
        profile = corpus.CorpusProfile()
        file_size = sum(path.stat().st_size for path in self.training.files)
        with ProgressBar("Reading", file_size, "byte") as progress:
            for segment in self.training.read_segments():
                profile.add_segment(segment)
                progress.update(profile.byte_count - progress.n)
        self.check_files_unchanged()
        self.training.columns.check_assigned_keys_exist()
        if self.validation.files and not profile.byte_count:
            raise UserError("there is no text left to train on; give --data that is not --val-data")
        return profile, profile.plan_split(self.val_share)

    def read_sample(self) -> str:
        profile, split_plan = self.scan_corpus()
        return profile.get_training_sample(split_plan)

    def is_read_differently(self) -> bool:
        """Whether a run of format 2 trained on other tokens or windows."""
        pattern, segments = self.tokenizer.special_pattern, self.training.read_segments()
        special_tokens = {token for segment in segments for token in pattern.findall(segment)}
        is_changed = self.statistics.is_too_short or self.training.columns.is_read_differently
        return is_changed or bool(special_tokens - {END_OF_TEXT})

    def read_chunks(self) -> Iterator[tuple[bool, str]]:
        """Yield (is_validation, text). Short documents are joined, to amortize each call."""
        profile, split_plan = self.scan_corpus()
        training = split_plan.split(self.training.read_segments())
        validation = ((True, segment) for segment in self.validation.read_segments())
        buffers: dict[bool, list[str]] = {False: [], True: []}
        buffered_length = 0

        def flush_buffers() -> Iterator[tuple[bool, str]]:
            for is_validation, texts in buffers.items():
                for chunk in split_into_chunks("".join(texts), CHUNK_SIZE):
                    yield is_validation, chunk
                    progress.update(len(chunk.encode(errors="replace")))
                texts.clear()

        with ProgressBar("Tokenizing", profile.byte_count, "byte") as progress:
            for is_validation, text in chain(training, validation):
                buffers[is_validation].append(text)
                buffered_length += len(text)
                if buffered_length > CHUNK_SIZE // 2:
                    yield from flush_buffers()
                    buffered_length = 0
            yield from flush_buffers()
        self.check_files_unchanged()

    def compute_statistics(self) -> CorpusStatistics:
        def analyze_text() -> dict[str, Any]:
            sample, byte_count = self.read_sample(), self.scan_corpus()[0].byte_count
            # Many distinct characters that are all rare, such as a few quotations, do not count.
            counts = sorted(Counter(sample).values(), reverse=True)
            is_short = (self.val_share or 0.1) * byte_count < corpus.MIN_VALIDATION_BYTES
            return {
                "byte_count": byte_count,
                "has_large_alphabet": len(counts) > 1000 and sum(counts[256:]) > 0.1 * len(sample),
                "is_too_short": is_short and not self.validation.files,
                "prompt": suggest_prompt(sample),
                "unused_keys": [*self.training.columns.unused_keys],
            }

        _, values = get_cache_entry(self.cache_key, analyze_text)
        # On a cache hit, no record has been read.
        self.training.columns.unused_keys.update(values.pop("unused_keys"))
        self.training.columns.report_unused()
        self.statistics = CorpusStatistics(**values)
        return self.statistics

    def train_tokenizer(self, settings: "TrainSettings") -> Tokenizer:
        merges, vocab_size = settings.merges, settings.vocab_size
        merges = 0 if settings.tokenizer == "char" else vocab_size if merges is None else merges
        key = [self.cache_key, merges, vocab_size]
        _, spec = get_cache_entry(key, lambda: train_bpe(self.read_sample(), merges, vocab_size))
        return create_tokenizer(spec)

    def tokenize(self, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        """Return the training tokens and the validation tokens, which may be none."""
        dtype = np.dtype(np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32)

        def encode_chunk(chunk: tuple[bool, str]) -> tuple[bool, np.ndarray]:
            return chunk[0], tokenizer.encode_documents(chunk[1]).astype(dtype)

        def write_tokens(train_path: Path, val_path: Path) -> dict[str, Any]:
            with open(train_path, "wb") as train_file, open(val_path, "wb") as val_file:
                chunks = self.read_chunks()
                for is_validation, ids in map_in_threads(encode_chunk, chunks, max_pending=32):
                    (val_file if is_validation else train_file).write(ids.data)
            return {}

        key = [self.cache_key, tokenizer.spec, tokenizer.separator_id]
        paths, _ = get_cache_entry(key, write_tokens, [".train", ".val"])
        training, validation = (
            np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0) for path in paths
        )
        if len(training) < 3 or (self.validation.files and len(validation) < 2):
            files = (self.training if len(training) < 3 else self.validation).files
            raise UserError(f"{files[0]} has too little text; give at least a sentence")
        self.tokenizer, self.token_counts = tokenizer, (len(training), len(validation))
        logger.info(f"{len(training):,} tokens to train on, {len(validation):,} to validate")
        if self.val_share and not len(validation):
            logger.warning("The text is too short for a validation split, so it is learned whole")
        if not len(validation):
            logger.info("Without a validation split, the training text is evaluated")
        return training, validation


def suggest_prompt(text: str) -> str:
    """Return the most frequent start of a paragraph: a word, or three Chinese characters."""
    word = r"([\u3400-\u9fff]{2,3}|[^\W\d_]{2,12})"
    text = text[:500_000]
    starts = re.findall(rf"\n\n *{word}", text) or re.findall(rf"\n{word}", f"\n{text}")
    return Counter(starts).most_common(1)[0][0] if starts else ""


CACHE_VERSION = 4  # increment it when the same inputs would give other results
DEFAULT_LIMIT_GB = 20


def get_cache_entry(
    key: object, create: Callable[..., dict[str, Any]], suffixes: Sequence[str] = ()
) -> tuple[list[Path], dict[str, Any]]:
    """Return an entry's files and metadata. On a miss, `create(*paths)` produces both."""
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, key]).encode()).hexdigest()[:32]
    manifest_path = storage.get_cache_directory() / f"{digest}.json"
    paths = [manifest_path.with_suffix(suffix) for suffix in suffixes]
    with FileLock(manifest_path.with_suffix(".lock")):  # other processes wait for the result
        with suppress(UserError, OSError, KeyError):  # a corrupt entry is a miss
            manifest = storage.read_json(manifest_path)
            if manifest["checksum"] == storage.hash_files(paths):
                manifest_path.touch()  # the time of last use
                return paths, manifest["metadata"]
        with ExitStack() as stack:
            metadata = create(*map(stack.enter_context, map(storage.write_atomically, paths)))
        manifest = {"checksum": storage.hash_files(paths), "metadata": metadata}
        storage.write_json(manifest_path, manifest)
    evict_entries(keep=digest)
    return paths, metadata


def evict_entries(keep: str) -> None:
    """Delete the least recently used entries until the cache is within its limit."""
    limit = os.environ.get("POCKETLM_CACHE_LIMIT_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", limit):
        raise UserError(f"POCKETLM_CACHE_LIMIT_GB is {limit!r}; set it to a number")
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in storage.get_cache_directory().iterdir():
        if re.fullmatch(r"[0-9a-f]{32}\.(json|train|val)", path.name):
            with suppress(OSError):  # another process may be evicting too
                entries[path.stem][path] = path.stat()
    total_size = sum(stat.st_size for stats in entries.values() for stat in stats.values())
    excess = total_size - float(limit) * 1e9
    for digest in sorted(entries, key=lambda d: max(s.st_mtime for s in entries[d].values())):
        if excess > 0 and digest != keep:
            # A running job holds its files open: POSIX keeps their data, and Windows refuses.
            with suppress(OSError):
                for path, stat in entries[digest].items():
                    path.unlink()
                    excess -= stat.st_size
