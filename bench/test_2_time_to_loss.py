"""End-to-end training on the CPU. Loss is in nats per character on the last tenth of the text."""

from pathlib import Path

import pytest

from helpers import require_data_file
from inputs import LARGE, read_default_corpus

# The command of nanoGPT's README. On a CPU it computes in float32, whatever its --dtype.
NANOGPT_CPU_FLAGS = (
    "--compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
).split()


@pytest.fixture
def device():
    return "cpu"  # test_7_gpu.py has these cases for a GPU


@pytest.fixture(params=["Chinese", "code"])
def corpus_path(request):
    if request.param == "Chinese":
        text = require_data_file("song_ci.txt").read_text("utf-8")
    else:
        text = read_default_corpus()[:1_000_000]
    (path := Path(f"{request.param}.txt")).write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    ("preset", "seed", "target_loss"),
    [
        *[("speedrun", seed, 1.88) for seed in range(3)],
        pytest.param("tiny", 0, 1.48, marks=LARGE),
        pytest.param("small", 0, 1.43, marks=LARGE),
    ],
)
def test_pocketlm(train_pocketlm, shakespeare, preset, seed, target_loss):
    flags = ["--config", preset, "--seed", seed]
    assert train_pocketlm(f"{preset}, seed {seed}", shakespeare, *flags) <= target_loss


def test_nanogpt(train_nanogpt, shakespeare):
    train_nanogpt("speedrun, seed 0", shakespeare, *NANOGPT_CPU_FLAGS)


@LARGE
@pytest.mark.parametrize("preset", ["speedrun", "tiny"])
def test_pocketlm_on_other_text(train_pocketlm, corpus_path, preset):
    loss = train_pocketlm(f"{corpus_path.stem}, {preset}", corpus_path, "--config", preset)
    if (corpus_path.stem, preset) == ("Chinese", "tiny"):
        assert loss <= 4.124


@LARGE
def test_nanogpt_on_other_text(train_nanogpt, corpus_path):
    train_nanogpt(f"{corpus_path.stem}, speedrun", corpus_path, *NANOGPT_CPU_FLAGS)
