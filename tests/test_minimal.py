"""minimal.py restates the algorithm, so these tests hold it to train.py."""

import ast
import copy
import re
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import minimal
import train
from helpers import (
    CHINESE_TEXT,
    EDGE_CASE_TEXTS,
    ROOT,
    make_random_texts,
    make_text,
    randomize_weights,
    read_metric,
)
from pocketlm.training import presets


@pytest.fixture(autouse=True)
def small_constants(monkeypatch):
    constants = dict(WIDTH=32, MLP_WIDTH=64, CONTEXT=16, BATCH_SIZE=4, MERGE_COUNT=30)
    constants |= dict(STEPS=20, WARMUP_STEPS=4, EVAL_INTERVAL=10, LEARNING_RATE=0.01)
    for name, value in constants.items():
        monkeypatch.setattr(minimal, name, value)


def test_the_file_is_short_and_self_contained():
    source = (ROOT / "minimal.py").read_text(encoding="utf-8")
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    assert modules - sys.stdlib_module_names == {"torch", "gpt", "llama"}
    assert len(source.splitlines()) <= 200


def test_losses_equal_those_of_train(architecture, run_script, monkeypatch):
    monkeypatch.setattr(minimal, "ARCHITECTURE", architecture)
    train_text, val_text = make_text(), make_text(8, seed=1)
    Path("train.txt").write_text(train_text)
    Path("val.txt").write_text(val_text)
    # Without merges, both tokenizers map ASCII text to its bytes.
    train_tokens = minimal.encode_text(train_text, {})
    val_tokens = minimal.encode_text(val_text, {})[: minimal.CONTEXT + 1]  # one window
    model = minimal.build_model(vocab_size=258)
    initial_weights = copy.deepcopy(model.state_dict())

    batch_starts, losses = [], []

    def record_starts(tokens, starts, get_batch=minimal.get_batch):
        if tokens is train_tokens:
            batch_starts.append(starts.tolist())
        return get_batch(tokens, starts)

    def record_loss(model, inputs, targets, compute_loss=minimal.compute_loss):
        loss = compute_loss(model, inputs, targets)
        losses.append((model.training, loss.item()))
        return loss

    monkeypatch.setattr(minimal, "get_batch", record_starts)
    monkeypatch.setattr(minimal, "compute_loss", record_loss)
    minimal.train_model(model, train_tokens, val_tokens)

    # train.py gets the same initial weights and window starts, and cuts the windows itself.
    def init_model(*arguments, original=presets.init_model):
        (new_model := original(*arguments)).load_state_dict(initial_weights)
        return new_model

    step_by_starts = {}  # train.py may cut a step's batch more than once

    def get_batch(tokens, starts, length, original=train.get_batch):
        tokens = tokens[tokens < 256]  # without the document separator
        if len(tokens) == len(val_text):
            return original(tokens, [0], minimal.CONTEXT)
        step = step_by_starts.setdefault(tuple(starts), len(step_by_starts))
        return original(tokens, batch_starts[step], length)

    monkeypatch.setattr(presets, "init_model", init_model)
    monkeypatch.setattr(train, "get_batch", get_batch)
    settings = {
        "model": architecture,
        "layers": minimal.LAYERS,
        "width": minimal.WIDTH,
        "heads": minimal.HEADS,
        "mlp-width": minimal.MLP_WIDTH,
        "context": minimal.CONTEXT,
        "batch-size": minimal.BATCH_SIZE,
        "steps": minimal.STEPS,
        "warmup": minimal.WARMUP_STEPS,
        "eval-every": minimal.EVAL_INTERVAL,
        "lr": minimal.LEARNING_RATE,
        "beta1": minimal.BETAS[0],
        "beta2": minimal.BETAS[1],
        "weight-decay": minimal.WEIGHT_DECAY,
        "clip": minimal.MAX_GRAD_NORM,
    }
    flags = "--data train.txt --val-data val.txt --tokenizer char --out run --device cpu "
    flags += "--optimizer adamw --schedule cosine --dropout 0 --no-tied-head "
    flags += "--embedding-lr-scale 1 --head-lr-scale 1"
    run_script("train", *flags.split(), *(f"--{key}={value}" for key, value in settings.items()))

    train_losses = [loss for is_training, loss in losses if is_training]
    val_losses = [loss for is_training, loss in losses if not is_training]
    assert len(train_losses) == 20 and train_losses[-1] < 0.6 * train_losses[0]
    assert read_metric("run", "train_loss") == pytest.approx(train_losses, abs=1e-4)
    assert read_metric("run", "val_loss")[-2:] == pytest.approx(val_losses, abs=1e-4)


def test_bpe_merges_the_most_frequent_pair_first():
    text = make_text() + CHINESE_TEXT * 20
    merges = list(minimal.train_bpe(text).items())
    assert len(merges) == minimal.MERGE_COUNT
    for index, (pair, token) in enumerate(merges):
        counts = Counter(pairwise(minimal.encode_text(text, dict(merges[:index])).tolist()))
        assert counts[tuple(map(ord, pair))] == max(counts.values()) and ord(token) == 256 + index


def test_bpe_round_trips_any_text(monkeypatch):
    monkeypatch.setattr(minimal, "MERGE_COUNT", 200)
    merges = minimal.train_bpe("".join(make_random_texts(200)))
    for text in [*EDGE_CASE_TEXTS, *make_random_texts(100, seed=1), "a" * 999, "\0ÿĀā", ""]:
        assert minimal.decode_tokens(minimal.encode_text(text, merges), merges) == text


@pytest.mark.parametrize("prompt_length", [1, 5])
def test_generation_is_the_same_with_the_cache(architecture, prompt_length, monkeypatch):
    monkeypatch.setattr(minimal, "ARCHITECTURE", architecture)
    model = randomize_weights(minimal.build_model(vocab_size=64))
    prompt = torch.randint(64, (8, prompt_length))
    torch.manual_seed(0)
    expected = minimal.generate_without_cache(model, prompt)
    torch.manual_seed(0)
    assert torch.equal(minimal.generate_with_cache(model, prompt), expected)
    assert expected.shape == (8, minimal.CONTEXT) and len(expected.unique()) > 20


@pytest.mark.parametrize("file_names", [[], ["chinese.txt"]])
def test_main_trains_and_prints_a_sample(file_names, run_script):
    Path("chinese.txt").write_text(CHINESE_TEXT * 60, encoding="utf-8")
    output = run_script("minimal", *file_names).stdout
    first_loss, last_loss = map(float, re.findall(r"val loss (\S+)", output))
    _, without_cache, with_cache = re.split(r"\n--- generate_.*\n", output)
    assert last_loss < first_loss and without_cache == with_cache and with_cache.strip()


@pytest.mark.parametrize(
    "content, expected",
    [
        (b"", "longer text"),
        (b"A short text.", "longer text"),
        (CHINESE_TEXT.encode("gbk"), "UTF-8"),
        (None, "text.txt"),
    ],
)
def test_unusable_text_is_a_one_line_error(content, expected, run_expecting_error):
    if content is not None:
        Path("text.txt").write_bytes(content)
    assert expected in run_expecting_error("minimal", "text.txt")
