"""Texts, small models and process helpers, shared by the tests and the benchmarks."""

import json
import os
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_weights
from pocketlm.data.pretraining import CorpusStatistics
from pocketlm.device import DeviceConfig
from pocketlm.errors import UserError
from pocketlm.gpt import GPT, GPTConfig
from pocketlm.llama import Llama, LlamaConfig
from pocketlm.training.losses import cross_entropy
from pocketlm.training.presets import apply_flags, expand_config_file, get_preset

ROOT = Path(__file__).parent.parent
CPU_FLOAT32 = DeviceConfig(torch.device("cpu"), torch.float32)
SMOLLM, SMOLLM_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
# A config file, so that these runs do not depend on how the presets are tuned.
QUICK_FLAGS = ["--config", ROOT / "tests" / "quick.json", "--device", "cpu"]
EDGE_CASE_TEXTS = [
    "It's a test: they've 12345 apples, DON'T they?",
    "春眠不觉晓，处处闻啼鸟。 Ｆｕｌｌ width ２０２７",
    "def f(x):\n\tif x:\n        return x**2  # ok\r\n",
    "👩‍👩‍👧 🇨🇳 cafe\u0301 café",
    "  a   1 \n\n\n 2\u00a0\u3000b \t \n  ",
]
CHINESE_TEXT = (
    "春风吹过小桥，桥下流水清。\n山中明月照人归，归来夜已深。\n秋雨落在窗前，灯下读旧书。\n"
)


def make_text(sentence_count=400, seed=0):
    choose = random.Random(seed).choice
    nouns, verbs = ["cat", "dog", "bird", "fox", "child"], ["sees", "follows", "likes", "hears"]
    return "".join(
        f"The {choose(nouns)} {choose(verbs)} the {choose(nouns)}.\n" for _ in range(sentence_count)
    )


def make_random_texts(count, seed=0):
    generator = random.Random(seed)
    parts = [*"abcdeT019 '.,!\n\t", "  ", "'s", "'LL", "the", " the"]
    parts += [*"春风明月，é\u0301😀\u3000", "\r\n"]
    return ["".join(generator.choices(parts, k=generator.randint(0, 40))) for _ in range(count)]


def randomize_weights(model):
    """A new block is the identity function, which would pass any test trivially."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def make_small_model(architecture, vocab_size=64, context=32, **overrides):
    shape = dict(vocab_size=vocab_size, context=context, layers=2, width=32, heads=4, mlp_width=64)
    torch.manual_seed(1)
    if architecture == "gpt":
        return randomize_weights(GPT(GPTConfig(**shape, **overrides)))
    return randomize_weights(Llama(LlamaConfig(**shape, kv_heads=2, head_size=8, **overrides)))


def create_settings(statistics=CorpusStatistics(1_100_000), **arguments):
    """Return train.py's settings, by default for a megabyte of English."""
    arguments = expand_config_file(arguments)
    return apply_flags(get_preset(arguments.get("config", "tiny"), statistics, None), arguments)


def compute_token_losses(model, batch):
    return cross_entropy(model(batch.tokens, **batch.get_layout()), batch.targets)


def load_checkpoint(name, device_config=CPU_FLOAT32, quantization=None):
    checkpoint = open_checkpoint(str(name))
    return load_weights(checkpoint, device_config, quantization), checkpoint.tokenizer


@cache
def get_download_error(name):
    try:
        open_checkpoint(name)
    except UserError as error:
        return str(error)


def require_pretrained(name):
    if error := get_download_error(name):
        pytest.skip(error)
    return name


def require_data_file(name):
    path = Path(os.environ.get("POCKETLM_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name} in ../shared/data, or in the directory POCKETLM_DATA")
    return path


def write_records(path, records):
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    Path(path).write_text("".join(lines), encoding="utf-8")
    return path


def make_addition_records(count):
    return [
        {"instruction": f"Add {n} and {n % 7}.", "output": f"{n + n % 7}"} for n in range(count)
    ]


def read_metric(directory, key):
    rows = map(json.loads, (Path(directory) / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def assert_same_tensors(first, second, tolerance=0.0):
    torch.testing.assert_close(load_file(first), load_file(second), atol=tolerance, rtol=0)


def build_command(script, *arguments):
    return [sys.executable, str(ROOT / f"{script}.py"), *map(str, arguments)]


def run_process(script, *arguments, env=None, input="", **options):
    return subprocess.run(
        build_command(script, *arguments),
        capture_output=True,
        encoding="utf-8",
        input=input,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"} | (env or {}),
        **options,
    )
