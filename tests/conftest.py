import gc
import importlib
import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import train
from helpers import CHINESE_TEXT, QUICK_FLAGS, make_text
from pocketlm.training.metrics import MetricsLogger


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("POCKETLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_sessionfinish():
    gc.unfreeze()  # a script's `main` froze the heap, which Triton would report as a leak at exit


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run_script():
    """Call a script's `main` in this process, which saves importing torch and plotting."""

    def run_script(script, *arguments, stdin=""):
        stdout, stderr, stdin_stream = io.StringIO(), io.StringIO(), io.StringIO(stdin)
        stdin_stream.isatty = lambda: not stdin
        with patch.object(sys, "stdin", stdin_stream), patch.object(MetricsLogger, "plot_losses"):
            with redirect_stdout(stdout), redirect_stderr(stderr):
                importlib.import_module(script).main([*map(str, arguments)])
        return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())

    return run_script


@pytest.fixture(scope="session")
def run_expecting_error(run_script):
    """Return the one-line message with which a script exits."""

    def run_expecting_error(*arguments, **options):
        with pytest.raises(SystemExit) as exit_info:
            run_script(*arguments, **options)
        message = exit_info.value.code
        assert message.startswith("error: ") and "\n" not in message
        return message

    return run_expecting_error


@pytest.fixture
def run_with_signal(run_script, monkeypatch, request):
    """Run a training script, and send it a signal during a given step."""

    def run_with_signal(*arguments, step=3, signal_number=signal.SIGINT):
        def get_lr(completed_steps, *rest, original=train.get_lr):
            if completed_steps + 1 == step:
                signal.raise_signal(signal_number)
            return original(completed_steps, *rest)

        if signal.getsignal(signal_number) == signal.SIG_IGN:  # inherited, as under nohup
            signal.signal(signal_number, signal.SIG_DFL)
            request.addfinalizer(lambda: signal.signal(signal_number, signal.SIG_IGN))
        with monkeypatch.context() as context, pytest.raises(SystemExit) as exit_info:
            context.setattr(train, "get_lr", get_lr)
            run_script(*arguments)
        assert exit_info.value.code == 128 + signal_number

    return run_with_signal


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(make_text(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained_runs(tmp_path_factory, run_script, text_file):
    """A briefly trained run of each architecture, and one on Chinese text."""
    directory = tmp_path_factory.mktemp("trained")
    (directory / "chinese.txt").write_text(CHINESE_TEXT * 60, encoding="utf-8")
    flags_by_name = {
        "gpt": ["--model", "gpt", "--data", text_file],
        "llama": ["--kv-heads", 1, "--data", text_file],
        "chinese": ["--data", directory / "chinese.txt"],
    }
    size_flags = ["--layers", 2, "--width", 64, "--context", 64, "--steps", 60]
    with pytest.MonkeyPatch.context() as context:
        context.chdir(directory)
        for name, flags in flags_by_name.items():
            run_script("train", *QUICK_FLAGS, *size_flags, *flags, "--out", directory / name)
    return {name: directory / name for name in flags_by_name}


@pytest.fixture(params=["gpt", "llama"])
def architecture(request):
    return request.param
