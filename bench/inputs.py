"""The models and data that the benchmarks run on."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import require_data_file
from pocketlm.checkpoint.model import save_model
from pocketlm.cli import format_flag
from pocketlm.data.files import get_default_corpus_files
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.tokenizer import create_tokenizer
from pocketlm.training.config import TrainSettings
from pocketlm.training.presets import apply_flags, init_model

LARGE, PEERS = pytest.mark.large, pytest.mark.peers
SIZES = ["1M", "7M", pytest.param("124M", marks=LARGE)]
SHAPES = {
    "1M": dict(layers=4, width=128, heads=4, vocab_size=512, context=64, batch_size=32),
    "7M": dict(layers=6, width=256, heads=8, vocab_size=10000, context=256, batch_size=8),
    "124M": dict(layers=12, width=768, heads=12, vocab_size=50257, context=512, batch_size=2),
}


def format_flags(settings):
    return [argument for key, value in settings.items() for argument in (format_flag(key), value)]


def get_short_name(model_name):
    return model_name.rpartition("/")[2]


def read_default_corpus():
    return "".join(path.read_text("utf-8") for path in get_default_corpus_files())


def save_random_model(directory, shape, dtype=torch.float32, device="cpu", merges=0):
    """Speed does not depend on the weights. Any `merges` are learned from instructions.json."""
    with torch.device("meta"):
        model = init_model(apply_flags(TrainSettings(), shape), 258)
    for weight in model.to(dtype).parameters():  # in place, which preserves weight tying
        values = torch.empty_like(weight, device=device).normal_(std=0.02).cpu()
        torch.utils.swap_tensors(weight, torch.nn.Parameter(values))
    text = require_data_file("instructions.json").read_text("utf-8") if merges else ""
    save_model(directory, model, create_tokenizer(train_bpe(text, merges)))
    return directory


def write_json_records(name, records):
    Path(name).write_text(json.dumps(records))
    return name


def split_records(name, training_count=1000):
    """Write a training file and a validation file, and return their names."""
    records = json.loads(require_data_file(name).read_bytes())
    training_file = write_json_records("train.json", records[:training_count])
    return training_file, write_json_records("val.json", records[1000:])


def write_long_records(character_count=2200):
    """Write 320 records of `character_count` characters, half of which are the answer."""
    records = json.loads(require_data_file("instructions.json").read_bytes())
    outputs, half = [record["output"] for record in records], character_count // 2
    texts = [" ".join(outputs[start : start + 100]) for start in range(0, 960, 3)]
    records = [{"instruction": text[:half], "output": text[half : 2 * half]} for text in texts]
    return write_json_records("long.json", records)


def make_passage_prompts():
    """Alternate between a question about a passage of XQuAD, and a request for its summary."""
    articles = json.loads(require_data_file("xquad.en.json").read_bytes())["data"][20:29]
    passages = [article["paragraphs"][0] for article in articles]
    return [
        f"Summarize this text:\n\n{passage['context']}"
        if index % 2
        else f"{passage['context']}\n\n{passage['qas'][0]['question']}"
        for index, passage in enumerate(passages)
    ]


def prepare_nanogpt_training(checkout, shape, device):
    """Write random token files into `checkout`, and return nanoGPT's flags for `shape`."""
    (directory := checkout / "data" / "random").mkdir()
    vocab_size = shape["vocab_size"]
    tokens = np.random.default_rng(0).integers(vocab_size, size=100_000, dtype=np.uint16)
    for name in "train.bin", "val.bin":
        tokens.tofile(directory / name)
    if device == "cuda":  # nanoGPT pads GPT-2's vocabulary, for speed
        vocab_size += -vocab_size % 64
    (directory / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocab_size}))
    names = dict(layers="n_layer", width="n_embd", heads="n_head", context="block_size")
    names |= dict(batch_size="batch_size", grad_accum="gradient_accumulation_steps")
    flags = [f"--{name}={shape.get(key, 1)}" for key, name in names.items()]
    return [*flags, "--dataset=random", "--eval_iters=1", "--log_interval=10"]
