import math
import os
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

import harness
import report
from hardware import DEVICES, DTYPES, describe_system
from helpers import ROOT, require_data_file
from inputs import SHAPES, save_random_model
from pocketlm.evaluate import EvaluateSettings, evaluate
from pocketlm.storage import get_cache_directory


def pytest_runtest_setup(item):
    for flag in "large", "peers":
        if item.get_closest_marker(flag) and not item.config.getoption(flag):
            pytest.skip(f"needs --{flag}")


def pytest_terminal_summary(terminalreporter):
    if not (rows := list(harness.results.values())):
        return
    chart_path = harness.RESULTS_PATH.with_suffix(".png")
    terminalreporter.section("pocketlm")
    terminalreporter.line(report.format_table({"": rows}))
    terminalreporter.line(", ".join(f"{key}: {value}" for key, value in describe_system().items()))
    if DEVICES == ["cpu"]:
        terminalreporter.line("No GPU was found, so all results are for the CPU.")
    report.save_chart(rows, chart_path)
    terminalreporter.line(f"Saved as {harness.RESULTS_PATH} and {chart_path}")


@pytest.fixture(autouse=True)
def cold_caches(tmp_path, monkeypatch):
    """Start without cached tokens or compiled code, as a first run does."""
    monkeypatch.chdir(tmp_path)
    for variable in "POCKETLM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))
    yield
    torch.cuda.empty_cache()  # the next worker may need all of the GPU memory
    os.chdir(ROOT)
    shutil.rmtree(tmp_path, ignore_errors=True)
    if harness.results:  # a test may have added notes to its row
        harness.save_results()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=DTYPES)
def peer_dtype(request):
    return request.param


@pytest.fixture
def measure_workload(benchmark):
    return partial(harness.measure_workload, benchmark)


@pytest.fixture
def measure_command(benchmark):
    return partial(harness.measure_command, benchmark)


@pytest.fixture(scope="session")
def get_random_model(tmp_path_factory):
    @cache
    def get_random_model(architecture, size, context=1024):
        shape = SHAPES[size] | {"model": architecture, "context": context}
        return save_random_model(tmp_path_factory.mktemp("model"), shape)

    return get_random_model


def require_checkout(config, flag, repository):
    if not (checkout := config.getoption(flag)):
        pytest.skip(f"needs {flag}=DIR, a checkout of {repository}")
    return config.invocation_params.dir / checkout


@pytest.fixture
def nanogpt(pytestconfig, tmp_path):
    """A copy of the user's checkout, since nanoGPT writes into its own directory."""
    source = require_checkout(pytestconfig, "--nanogpt", "karpathy/nanoGPT")
    ignore = shutil.ignore_patterns(".git", "out*")
    return shutil.copytree(source, tmp_path / "nanoGPT", ignore=ignore)


@pytest.fixture
def gpt_fast(pytestconfig):
    pytest.importorskip("sentencepiece")
    return require_checkout(pytestconfig, "--gpt-fast", "pytorch-labs/gpt-fast")


@pytest.fixture(scope="session")
def shakespeare():
    """The copy that `train.py --data shakespeare` cached, if any. Nothing is downloaded."""
    paths = get_cache_directory().glob("downloads/*/tinyshakespeare/input.txt")
    return next(paths, None) or require_data_file("tinyshakespeare.txt")


@pytest.fixture
def train_pocketlm(measure_command, device):
    """Time train.py, and return its loss in nats per character on the last tenth of the text."""

    def train_pocketlm(case, path, *flags):
        command = ["train.py", "--data", path, "--out", "run", *flags]
        row, _ = measure_command("Time to loss", case, *command, device=device)
        text = path.read_text("utf-8")
        validation_text = text[int(0.9 * len(text)) :]
        byte_count = Path("validation.txt").write_bytes(validation_text.encode())
        metrics = evaluate(EvaluateSettings(ckpt="run", data=["validation.txt"], device=device))
        row["loss"] = metrics["bits_per_byte"] * math.log(2) * byte_count / len(validation_text)
        return row["loss"]

    return train_pocketlm


@pytest.fixture
def train_nanogpt(measure_command, nanogpt, device):
    """Time nanoGPT's character-level training, and record its best validation loss."""

    def train_nanogpt(case, path, *flags, variant=None):
        directory = nanogpt / "data" / "shakespeare_char"
        shutil.copyfile(path, directory / "input.txt")
        subprocess.run([sys.executable, "-X", "utf8", directory / "prepare.py"], check=True)
        command = [nanogpt / "train.py", "config/train_shakespeare_char.py", f"--device={device}"]
        options = dict(implementation="nanoGPT", device=device, variant=variant, cwd=nanogpt)
        row, output = measure_command("Time to loss", case, *command, *flags, **options)
        row["loss"] = min(map(float, re.findall(r"val loss ([\d.]+)", output)))

    return train_nanogpt
