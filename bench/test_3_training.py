"""Training tokens per second, with AdamW and no dropout unless the case specifies Muon."""

import json
from pathlib import Path

import pytest
import torch

from hardware import get_default_dtype
from helpers import make_text, require_pretrained
from inputs import LARGE, SHAPES, SIZES, format_flags, prepare_nanogpt_training
from pocketlm.device import find_missing_compiler


def get_steps_per_round(size, device):
    return {"1M": 10, "7M": 1, "124M": 1}[size] if device == "cpu" else 20


def get_default_precision(device):
    return "float32" if get_default_dtype(device) == "float32" else "mixed"


@pytest.fixture
def measure_training(measure_workload, device):
    def measure_training(size, architecture, precision, *extra_flags, label=""):
        dtype = get_default_dtype(device) if precision == "mixed" else "float32"
        if precision == "mixed" and dtype == "float32":
            pytest.skip("this device has no faster precision")
        # A config file, so that the model does not depend on how the presets are tuned.
        settings = dict(model=architecture, tied_head=True, dropout=0, optimizer="adamw")
        Path("settings.json").write_text(json.dumps(SHAPES[size] | settings))
        Path("text.txt").write_text(make_text(5000))
        flags = ["--config", "settings.json", "--data", "text.txt", "--steps", 1000]
        flags += ["--no-compile", *extra_flags]
        options = dict(script="train", flags=flags, device=device, dtype=dtype)
        options["steps_per_round"] = get_steps_per_round(size, device)
        case = f"{size} {architecture}, {precision}{label}"
        measure_workload("Training", case, "tokens/s", "workloads.run_training", **options)

    return measure_training


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("architecture", ["gpt", "llama"])
@pytest.mark.parametrize("size", SIZES)
def test_eager(measure_training, size, architecture, precision):
    measure_training(size, architecture, precision)


@pytest.mark.parametrize("size", SIZES)
def test_muon(measure_training, device, size):
    precision = get_default_precision(device)
    measure_training(size, "llama", precision, "--optimizer", "muon", label=", Muon")


@pytest.mark.parametrize("size", ["1M", pytest.param("7M", marks=LARGE), SIZES[-1]])
def test_compiled(measure_training, device, size):
    if missing := find_missing_compiler(torch.device(device)):
        pytest.skip(f"needs {missing}")
    measure_training(size, "gpt", get_default_precision(device), "--compile", label=", compiled")


@LARGE
@pytest.mark.parametrize("preset", ["gpt-7m", "gpt2", "llama-215m"])
def test_preset(measure_workload, device, preset):
    """One micro-batch per step: gradient accumulation takes no more memory."""
    if preset == "gpt2":
        require_pretrained("gpt2")  # for its tokenizer
    batch_size = 16 if preset == "gpt-7m" else 4
    flags = format_flags(dict(config=preset, batch_size=batch_size, grad_accum=1))
    options = dict(script="train", flags=flags, device=device, dtype=get_default_dtype(device))
    options |= dict(rounds=2, warmup_rounds=1 if device == "cpu" else 3)
    case = f"preset {preset}, one micro-batch"
    measure_workload("Training", case, "tokens/s", "workloads.run_training", **options)


@pytest.mark.parametrize("size", SIZES)
def test_nanogpt(measure_workload, nanogpt, device, size, peer_dtype):
    if device != "cuda" and peer_dtype != "float32":
        pytest.skip("nanoGPT has mixed precision only on CUDA")
    flags = [*prepare_nanogpt_training(nanogpt, SHAPES[size], device), "--bias=True"]
    options = dict(checkout=nanogpt, flags=flags, shape=SHAPES[size], device=device)
    options |= dict(dtype=peer_dtype, variant=peer_dtype)
    options["steps_per_round"] = get_steps_per_round(size, device)
    case = f"{size} gpt, {get_default_precision(device)}" + ", compiled" * (device == "cuda")
    workload = "peer_workloads.run_nanogpt_training"
    measure_workload("Training", case, "tokens/s", workload, "nanoGPT", **options)
