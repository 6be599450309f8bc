"""The throughput of converting a corpus to token files. Each corpus is a single-line file."""

import os
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiktoken

from harness import record_result
from helpers import run_process
from inputs import LARGE, read_default_corpus
from pocketlm.data.pretraining import PretrainingData
from pocketlm.tokenization.bpe import GPT2_PATTERN
from pocketlm.tokenization.tokenizer import CHUNK_SIZE, split_into_chunks
from pocketlm.training.config import TrainSettings

MERGES = 255


def write_corpus(language, megabytes):
    """Write words of code in random order, or Zipf-distributed Chinese. Return the size in MB."""
    if language == "code":
        units = np.array([" " + word for word in read_default_corpus().split()], object)
        probabilities = None
    else:
        units = np.array(["，", *map(chr, range(0x4E00, 0x4E00 + 4000))], object)
        weights = 1 / np.arange(1, len(units) + 1)
        probabilities = weights / weights.sum()
    generator = np.random.default_rng(0)
    with open("corpus.txt", "wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write("".join(generator.choice(units, 200_000, p=probabilities)).encode())
        return file.tell() / 1e6


def measure_tiktoken_rates(tokenizer):
    """Return the MB/s of tiktoken's fastest call, on all cores, with the text in memory."""
    with open("corpus.txt", encoding="utf-8") as file:
        chunks = list(split_into_chunks(file.read(10_000_000), CHUNK_SIZE))
    ranks = {token: token_id for token_id, token in tokenizer.token_bytes.items()}
    options = dict(pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})
    encode = partial(tiktoken.Encoding("peer", **options).encode_to_numpy, disallowed_special=())
    megabytes = sum(len(chunk.encode()) for chunk in chunks) / 1e6
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        durations = timeit.repeat(lambda: [*pool.map(encode, chunks)], number=1, repeat=3)
    return [megabytes / seconds for seconds in durations]


@pytest.mark.parametrize("megabytes", [20, *(pytest.param(n, marks=LARGE) for n in (100, 1000))])
@pytest.mark.parametrize("language", ["code", "Chinese"])
def test_preprocessing(measure_workload, language, megabytes):
    """The time includes hashing the file and training the tokenizer."""
    task, case = "Preprocessing", f"{megabytes} MB of {language}"
    options = dict(path="corpus.txt", merges=MERGES, megabytes=write_corpus(language, megabytes))
    measure_workload(
        task, case, "MB/s", "workloads.run_preprocessing", rounds=1, warmup_rounds=1, **options
    )
    settings = TrainSettings(data=["corpus.txt"], merges=MERGES)
    rates = measure_tiktoken_rates(PretrainingData(settings).train_tokenizer(settings))
    record_result(task, case, "MB/s", rates, "tiktoken alone")

    flags = ["--data", "corpus.txt", "--merges", MERGES, "--steps", 1, "--eval-tokens", 1]
    start_time = time.perf_counter()
    run_process("train", *flags, check=True)
    record_result("Second run, one step", case, "s", [time.perf_counter() - start_time])
