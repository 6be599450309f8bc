"""Turn a corpus into a tokenizer and two token files, and read batches of windows from those."""

import hashlib
import json
import os
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pocketlm.data.batch import (
    Batch,
    get_permutation,
    get_step_indices,
    make_window_batch,
    split_into_groups,
)
from pocketlm.data.columns import Columns
from pocketlm.data.corpus import Corpus, CorpusProfile, SplitPlan, hash_segment
from pocketlm.data.files import find_text_files, get_default_corpus_files
from pocketlm.data.readers import get_suffix
from pocketlm.errors import UserError
from pocketlm.process import map_in_threads
from pocketlm.progress import ProgressBar, logger
from pocketlm.storage import (
    get_cache_directory,
    hash_files,
    read_json,
    write_atomically,
    write_json,
)
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.tokenizer import (
    CHUNK_SIZE,
    Tokenizer,
    create_tokenizer,
    split_into_chunks,
)


class TokenFile:
    """Token ids on disk, read one window at a time: the file may be larger than memory."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype
        self.length = path.stat().st_size // dtype.itemsize
        self.file = open(path, "rb")  # noqa: SIM115 (stays readable if the cache evicts it)
        weakref.finalize(self, self.file.close)

    def __len__(self) -> int:
        return self.length

    def read_windows(self, starts: Sequence[int], length: int) -> np.ndarray:
        windows = np.empty((len(starts), length), self.dtype)
        for window, start in zip(windows, starts, strict=True):
            self.file.seek(start * self.dtype.itemsize)
            self.file.readinto(window)
        return windows

    def read_batches(self, starts: Sequence[int], length: int, batch_size: int) -> list[Batch]:
        groups = split_into_groups(starts, batch_size)
        return [make_window_batch(self.read_windows(group, length + 1)) for group in groups]

    def get_window_count(self, context: int) -> int:
        """Count the windows of an epoch. One window's tokens are left over for the offset."""
        return max(1, (len(self) - 1) // min(context, len(self) - 1) - 1)

    def get_training_batches(
        self, step: int, context: int, batch_size: int, grad_accum: int, seed: int
    ) -> list[Batch]:
        length, window_count = min(context, len(self) - 1), self.get_window_count(context)
        # Each epoch shifts the windows by another offset, so that their boundaries differ.
        offsets = get_permutation(len(self) - window_count * length, seed, 0)
        indices = get_step_indices(step, window_count, batch_size * grad_accum, seed)
        starts = [index * length + int(offsets[epoch % len(offsets)]) for epoch, index in indices]
        return self.read_batches(starts, length, batch_size)

    def get_validation_batches(self, context: int, batch_size: int, max_tokens: int) -> list[Batch]:
        """Cover all of a short file, or evenly spaced windows of a long one."""
        length = min(context, len(self) - 1)
        window_count, remainder = divmod(len(self) - 1, length)
        sample_count = min(window_count, max(1, max_tokens // length))
        starts = [index * window_count // sample_count * length for index in range(sample_count)]
        batches = self.read_batches(starts, length, batch_size)
        if remainder and sample_count == window_count:
            batches += self.read_batches([window_count * length], remainder, 1)
        return batches


class PretrainingData:
    def __init__(
        self,
        data: Sequence[str],
        val_data: Sequence[str] = (),
        val_share: float = 0.1,
        encoding: str = "utf-8",
        clean: bool = False,
        columns: Sequence[str] = (),
    ) -> None:
        roles = Columns(columns)
        files = find_text_files(data, encoding, roles) if data else get_default_corpus_files()
        val_files = find_text_files(val_data, encoding, roles)
        val_paths = {path.resolve() for path in val_files}  # even inside a --data directory
        files = [path for path in files if path.resolve() not in val_paths]
        self.training = Corpus(files, encoding if data else "utf-8", clean, roles)
        self.validation = Corpus(val_files, encoding, clean, roles)
        self.val_share = 0 if val_files else val_share
        self.file_stats = self.get_file_stats()
        self.fingerprint = hash_files(files) + hash_files(val_files)
        suffixes = [get_suffix(path) for path in files + val_files]
        self.cache_key = [self.fingerprint, suffixes, encoding, clean, [*columns], self.val_share]

    def get_file_stats(self) -> dict[Path, tuple[int, ...]]:
        stats = {path: path.stat() for path in self.training.files + self.validation.files}
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}

    def check_files_unchanged(self) -> None:
        """A cache entry must come from the very content whose hash is its key."""
        for path, stat in self.get_file_stats().items():
            if stat != self.file_stats[path]:
                raise UserError(f"{path} changed while it was being read; run the command again")

    @cached_property
    def profile(self) -> CorpusProfile:
        self.training.excluded_hashes = set(map(hash_segment, self.validation.read_segments()))
        profile = CorpusProfile()
        file_size = sum(path.stat().st_size for path in self.training.files)
        with ProgressBar("Reading", file_size, "byte") as progress:
            for segment in self.training.read_segments():
                profile.add_segment(segment)
                if profile.byte_count - progress.count > CHUNK_SIZE:
                    progress.update(profile.byte_count - progress.count)
        self.check_files_unchanged()
        self.training.columns.check_assigned_keys_exist()
        if self.validation.files and not profile.byte_count:
            raise UserError("there is no text left to train on; give --data that is not --val-data")
        return profile

    @cached_property
    def split_plan(self) -> SplitPlan:
        return self.profile.plan_split(self.val_share)

    @cached_property
    def sample(self) -> str:
        return self.profile.get_training_sample(self.split_plan)

    def is_read_differently_from_format_1(self) -> bool:
        """Format 1 had the same split only for one uncompressed document of moderate size."""
        corpus, segment_count = self.training, self.profile.segment_count
        if corpus.clean or corpus.columns.assigned:
            return True
        if self.validation.files:
            unfiltered = replace(corpus, excluded_hashes=set())
            return segment_count != sum(1 for _ in unfiltered.read_segments())
        return segment_count > 1 or self.split_plan.fraction != self.val_share

    def read_chunks(self) -> Iterator[tuple[bool, str]]:
        """Yield (is_validation, text). Short documents are joined, to amortize each call."""
        training = self.split_plan.split(self.training.read_segments())
        validation = ((True, segment) for segment in self.validation.read_segments())
        buffers: dict[bool, list[str]] = {False: [], True: []}
        buffered_length = 0

        def flush_buffers() -> Iterator[tuple[bool, str]]:
            for is_validation, texts in buffers.items():
                for chunk in split_into_chunks("".join(texts), CHUNK_SIZE):
                    yield is_validation, chunk
                    progress.update(len(chunk.encode(errors="replace")))
                texts.clear()

        with ProgressBar("Tokenizing", self.profile.byte_count, "byte") as progress:
            for is_validation, text in chain(training, validation):
                buffers[is_validation].append(text)
                buffered_length += len(text)
                if buffered_length > CHUNK_SIZE // 2:
                    yield from flush_buffers()
                    buffered_length = 0
            yield from flush_buffers()
        self.check_files_unchanged()

    @cached_property
    def statistics(self) -> dict[str, Any]:
        def compute_statistics() -> dict[str, Any]:
            return {
                "alphabet_size": len(set(self.sample)),
                "byte_count": self.profile.byte_count,
                "prompt": suggest_prompt(self.sample),
                "unused_keys": [*self.training.columns.unused_keys],
            }

        statistics = get_cache_entry(self.cache_key, [], compute_statistics)[1]
        # On a cache hit, no record has been read.
        self.training.columns.unused_keys.update(statistics["unused_keys"])
        self.training.columns.report_unused()
        return statistics

    def train_tokenizer(self, merges: int, vocab_size: int | None = None) -> Tokenizer:
        key = [self.cache_key, merges, vocab_size]
        _, spec = get_cache_entry(key, [], lambda: train_bpe(self.sample, merges, vocab_size))
        return create_tokenizer(spec)

    def tokenize(self, tokenizer: Tokenizer) -> tuple[TokenFile, TokenFile]:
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
        paths, _ = get_cache_entry(key, [".train", ".val"], write_tokens)
        training, validation = (TokenFile(path, dtype) for path in paths)
        if len(training) < 3 or (self.validation.files and len(validation) < 2):
            corpus = self.training if len(training) < 3 else self.validation
            raise UserError(f"{corpus.files[0]} has too little text; give at least a sentence")
        if self.val_share and not validation:
            logger.warning(
                "The text is too short for a validation split, so all of it is trained on"
            )
        return training, validation


def suggest_prompt(text: str) -> str:
    """Return the most frequent start of a paragraph: a word, or three Chinese characters."""
    word = r"([\u3400-\u9fff]{2,3}|[^\W\d_]{2,12})"
    text = text[:500_000]
    starts = re.findall(rf"\n\n *{word}", text) or re.findall(rf"\n{word}", f"\n{text}")
    return Counter(starts).most_common(1)[0][0] if starts else ""


CACHE_VERSION = 3  # increment it when the same inputs would give other results
DEFAULT_LIMIT_GB = 20


def get_cache_entry(
    key: object, suffixes: Sequence[str], create: Callable[..., dict[str, Any]]
) -> tuple[list[Path], dict[str, Any]]:
    """Return an entry's files and metadata. On a miss, `create(*paths)` produces both."""
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, key]).encode()).hexdigest()[:32]
    manifest_path = get_cache_directory() / f"{digest}.json"
    paths = [manifest_path.with_suffix(suffix) for suffix in suffixes]
    with FileLock(manifest_path.with_suffix(".lock")):  # other processes wait for the result
        with suppress(UserError, OSError, KeyError):  # a corrupt entry is a miss
            manifest = read_json(manifest_path)
            if manifest["checksum"] == hash_files(paths):
                manifest_path.touch()  # the time of last use
                return paths, manifest["metadata"]
        with ExitStack() as stack:
            metadata = create(*(stack.enter_context(write_atomically(path)) for path in paths))
        write_json(manifest_path, {"checksum": hash_files(paths), "metadata": metadata})
    evict_entries(keep=digest)
    return paths, metadata


def evict_entries(keep: str) -> None:
    """Delete the least recently used entries until the cache is within its limit."""
    limit = os.environ.get("POCKETLM_CACHE_LIMIT_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", limit):
        raise UserError(f"POCKETLM_CACHE_LIMIT_GB is {limit!r}; set it to a number")
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in get_cache_directory().iterdir():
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
