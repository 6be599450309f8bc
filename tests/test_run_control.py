"""A run's length, schedule, extension, final report and directory."""

import errno
import itertools
import json
import math
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import train
from helpers import (
    QUICK_FLAGS,
    assert_same_tensors,
    make_addition_records,
    read_metric,
    write_records,
)
from pocketlm import storage
from pocketlm.process import get_available_memory
from pocketlm.training import run

SCRIPTS = ["train", "finetune_lora", "finetune_sft", "finetune_dpo"]


def read_settings(directory):
    return json.loads(Path(directory, "settings.json").read_text(encoding="utf-8"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture
def quick_command(text_file):
    return ["train", *QUICK_FLAGS, "--data", text_file]


@pytest.fixture(params=SCRIPTS)
def finetuning_command(request, trained_runs, text_file):
    """A command of each script that starts from a trained model. It has no length flag."""
    script, base = request.param, trained_runs["llama"]
    if script == "train":
        return [script, "--init-from", base, "--data", text_file, "--device", "cpu"]
    records = make_addition_records(24)
    if script == "finetune_dpo":
        records = [
            {"prompt": r["instruction"], "chosen": r["output"], "rejected": "No"} for r in records
        ]
    flags = ["--data", write_records("a.jsonl", records), "--val-share", 0, "--batch-size", 4]
    return [script, "--base", base, *flags, "--device", "cpu"]


@pytest.fixture
def fake_clock(monkeypatch):
    """Each step takes 10 seconds, and nothing else takes any time."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds

    def get_lr(*arguments, original=train.get_lr):
        clock.seconds += 10
        return original(*arguments)

    monkeypatch.setattr(train, "get_lr", get_lr)
    monkeypatch.setattr(train.metrics.MetricsLogger, "estimate_evaluation_seconds", lambda _: 0.0)
    monkeypatch.setattr(run, "time", clock)
    return clock


def test_settings_json_has_the_resolved_settings_and_the_flags(run_script, quick_command):
    run_script(*quick_command, "--beta2", 0.99, "--out", "run")
    content = read_settings("run")
    assert (content["script"], content["step"]) == ("train", 6)
    assert content["settings"]["lr"] == pytest.approx(max(read_metric("run", "lr")))
    assert content["settings"]["beta2"] == content["arguments"]["beta2"] == 0.99
    assert "lr" not in content["arguments"]


def test_epochs_determine_the_steps(run_script, finetuning_command):
    flags = ["--epochs", 1.5, "--batch-size", 4, "--patience", 0, "--out", "run"]
    result = run_script(*finetuning_command, *flags)
    steps_per_epoch = 24 / 4
    if finetuning_command[0] == "train":
        [line] = [line for line in result.stderr.splitlines() if "tokens to train on" in line]
        settings = read_settings("run")["settings"]
        tokens_per_step = settings["batch_size"] * settings["context"]
        steps_per_epoch = int(line.split()[0].replace(",", "")) / tokens_per_step
    assert len(read_metric("run", "train_loss")) == pytest.approx(1.5 * steps_per_epoch, abs=0.99)


def test_minutes_end_the_run_and_determine_the_schedule(run_script, finetuning_command, fake_clock):
    flags = ["--minutes", 1, "--schedule", "cosine", "--warmup", 0, "--lr", 1e-3]
    assert "To sample" in run_script(*finetuning_command, *flags, "--out", "run").stdout
    expected = [1e-3 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert read_metric("run", "lr") == pytest.approx(expected)


def test_minutes_exclude_the_time_before_a_resume(
    run_script, run_with_signal, quick_command, fake_clock
):
    run_with_signal(*quick_command, "--minutes", 2, "--out", "run")
    fake_clock.seconds += 3600
    run_script("train", "--resume")
    assert len(read_metric("run", "train_loss")) == 12


def test_the_constant_schedule_and_the_minimum_lr(run_script, run_expecting_error, quick_command):
    flags = [*quick_command, "--lr", 0.01, "--warmup", 2]
    run_script(*flags, "--schedule", "constant", "--out", "constant")
    assert read_metric("constant", "lr") == [0.005] + [0.01] * 5
    run_script(*flags, "--min-lr", 0.009, "--out", "minimum")
    assert 0.009 < read_metric("minimum", "lr")[-1] < 0.0095
    assert "--min-lr 0.02 exceeds --lr 0.01" in run_expecting_error(*flags, "--min-lr", 0.02)


def test_betas_are_passed_to_the_optimizer(run_script, quick_command):
    flags = ["--optimizer", "adamw", "--beta1", 0.5, "--beta2", 0.75, "--steps", 1, "--clip", 0]
    run_script(*quick_command, *flags, "--out", "run")
    [grad_norm], state = read_metric("run", "grad_norm"), load_file("run/resume.safetensors")
    exp_avg = sum(t.square().sum() for key, t in state.items() if key.startswith("mean.")).sqrt()
    exp_avg_sq = sum(t.sum() for key, t in state.items() if key.startswith("square."))
    assert float(exp_avg) == pytest.approx(0.5 * grad_norm, rel=1e-4)
    assert float(exp_avg_sq) == pytest.approx(0.25 * grad_norm**2, rel=1e-4)


def test_a_finished_run_is_extended_in_a_new_directory(run_script, finetuning_command):
    """With a constant schedule, an extension equals a longer run exactly."""
    flags = [*finetuning_command, "--schedule", "constant"]
    run_script(*flags, "--steps", 5, "--out", "reference")
    run_script(*flags, "--steps", 3, "--out", "run")
    source_files = read_files("run")
    result = run_script(flags[0], "--resume", "run", "--steps", 5)
    assert read_files("run") == source_files and "--ckpt run-2" in result.stdout
    assert_same_tensors("reference/resume.safetensors", "run-2/resume.safetensors")
    assert read_metric("run-2", "train_loss") == read_metric("reference", "train_loss")
    assert f"loss {read_metric('run', 'val_loss')[-1]:.4f} before training" in result.stdout


@pytest.mark.parametrize("name", ["model.safetensors", "resume.safetensors"])
def test_a_full_disk_during_an_extension_leaves_no_partial_run(
    run_script, run_expecting_error, quick_command, monkeypatch, name
):
    def fail_on(original):
        def write(source, path, *arguments):
            original(source, path, *arguments)
            if Path(path).name == name:
                os.truncate(path, 100)
                raise OSError(errno.ENOSPC, "No space left on device")

        return write

    run_script(*quick_command)
    with monkeypatch.context() as context:
        context.setattr(run.shutil, "copyfile", fail_on(run.shutil.copyfile))
        context.setattr(storage, "save_file", fail_on(storage.save_file))
        assert "free space" in run_expecting_error("train", "--resume", "--steps", 9)
    assert "quick-2" not in run_script("sample", "--ckpt", "--max-new-tokens", 1).stderr
    assert "quick-2" in run_script("train", "--resume", "--steps", 9).stdout


def test_an_unfinished_run_is_extended_in_place(run_script, run_with_signal, quick_command):
    flags = [*quick_command, "--schedule", "constant", "--steps"]
    run_script(*flags, 9, "--out", "reference")
    run_with_signal(*flags, 6, "--out", "run")
    run_with_signal("train", "--resume", "--steps", 9, step=7)
    run_script(*flags, 6, "--out", "run", "--resume")  # the first command keeps the extension
    for name in "model", "resume":
        assert_same_tensors(f"reference/{name}.safetensors", f"run/{name}.safetensors")
    assert not Path("run-2").exists()


def test_extension_by_epochs_and_by_minutes(
    run_script, run_expecting_error, trained_runs, fake_clock
):
    flags = ["--data", write_records("a.jsonl", make_addition_records(8)), "--batch-size", 4]
    run_script("finetune_sft", "--base", trained_runs["llama"], *flags, "--epochs", 2)
    run_script("finetune_sft", "--resume", "runs/sft", "--epochs", 3, "--out", "epochs")
    assert "run for 1.0 minutes" in run_expecting_error("finetune_sft", "--resume", "--minutes", 1)
    run_script("finetune_sft", "--resume", "epochs", "--minutes", 1.5, "--out", "minutes")
    run_script("finetune_sft", "--resume", "minutes", "--steps", 10, "--out", "steps")
    steps = [read_settings(name)["step"] for name in ("runs/sft", "epochs", "minutes", "steps")]
    assert steps == [4, 6, 9, 10]


def test_an_extension_must_be_longer(run_script, run_expecting_error, quick_command):
    run_script(*quick_command, "--out", "run")
    assert "cannot be extended to 4" in run_expecting_error("train", "--resume", "--steps", 4)
    assert "has finished" in run_expecting_error("train", "--resume", "--steps", 6)
    assert not Path("run-2").exists()


def test_an_interrupted_extension_resumes(run_script, run_with_signal, quick_command):
    run_script(*quick_command, "--out", "run")
    run_script("train", "--resume", "run", "--steps", 10, "--out", "reference")
    run_with_signal("train", "--resume", "run", "--steps", 10, step=8)
    run_script("train", "--resume")
    assert_same_tensors("reference/model.safetensors", "run-2/model.safetensors")


def test_the_report_states_the_loss_before_and_after(run_script, finetuning_command):
    result = run_script(*finetuning_command, "--steps", 4, "--out", "run")
    before, after = read_metric("run", "val_loss")
    assert read_metric("run", "step")[0] == 0
    assert f"Validation loss {before:.4f} before training, {after:.4f} after" in result.stdout
    assert ("never improved" in result.stderr) == (after >= before)


def test_a_run_that_never_improves_logs_a_warning(run_script, trained_runs, text_file):
    flags = ["--init-from", trained_runs["llama"], "--data", text_file, "--steps", 2]
    assert "never improved" in run_script("train", *flags, "--lr", 1, "--warmup", 0).stderr


def test_a_run_from_scratch_has_no_evaluation_at_step_0(run_script, quick_command):
    assert "before training" not in run_script(*quick_command, "--out", "run").stdout
    assert read_metric("run", "step")[0] == 1


@pytest.mark.skipif(os.name == "nt", reason="parses a POSIX command line")
@pytest.mark.parametrize("name", ["latest", "-x", "two words"])
def test_the_printed_command_opens_the_run(run_script, quick_command, trained_runs, name):
    command = run_script(*quick_command, f"--out={name}").stdout.splitlines()[-1]
    Path("runs/.latest").unlink()
    arguments = shlex.split(command)[2:]
    assert Path(arguments[1]) == Path(name)
    assert run_script("sample", *arguments, "--max-new-tokens", 2).stdout


@pytest.mark.skipif(os.name == "nt", reason="Windows expands any user name")
def test_out_with_an_unknown_user_name(run_expecting_error, quick_command):
    assert "unknown user" in run_expecting_error(*quick_command, "--out", "~nouser/x")
    assert not list(Path().iterdir())


@pytest.fixture
def run_with_busy_file(run_script, quick_command, monkeypatch):
    """Make os.replace fail for one file at given steps, as on Windows while a reader has it open.

    The validation losses of steps 1 to 6 are 3, 1, 2, 4, 5 and 6.
    """

    def run_with_busy_file(name, busy_steps):
        losses, clock, steps = iter([3, 1, 2, 4, 5, 6]), itertools.count(), [0]

        def record_evaluation(state, _, original=run.Run.record_evaluation):
            steps.append(state.step)
            original(state, next(losses))

        def replace(source, destination, original=os.replace):
            if destination == Path("run", name) and steps[-1] in busy_steps:
                raise PermissionError(13, "Access is denied")
            original(source, destination)

        monkeypatch.setattr(run.Run, "record_evaluation", record_evaluation)
        monkeypatch.setattr(os, "replace", replace)
        fake_time = SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda _: None)
        monkeypatch.setattr(storage, "time", fake_time)
        return run_script(*quick_command, "--eval-every", 1, "--keep-checkpoints", "--out", "run")

    return run_with_busy_file


@pytest.mark.parametrize(
    ("name", "busy_steps", "best_step"),
    [
        ("resume.safetensors", [2], 2),
        ("model.safetensors", [2], 3),
        ("model.safetensors", [2, 3], 1),
        ("settings.json", range(7), 2),
    ],
)
def test_a_busy_file_neither_ends_the_run_nor_loses_the_best_saved_model(
    run_with_busy_file, name, busy_steps, best_step
):
    assert f"at step {best_step}." in run_with_busy_file(name, busy_steps).stdout
    assert len(read_metric("run", "train_loss")) == 6
    assert_same_tensors("run/model.safetensors", f"run/step-{best_step}/model.safetensors")


def test_a_busy_file_at_the_last_save_is_an_error(run_with_busy_file):
    with pytest.raises(SystemExit, match="close the program"):
        run_with_busy_file("resume.safetensors", [6])
    assert read_settings("run")["step"] == 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("limit_name", "usage_name"),
    [
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ],
)
def test_available_memory_respects_the_cgroup_limit(limit_name, usage_name):
    Path("memory").mkdir()
    Path(limit_name).write_text("1000\n")
    Path(usage_name).write_text("700\n")
    Path(limit_name).with_name("memory.stat").write_text("anon 9\ninactive_file 50\n")
    assert get_available_memory(Path()) == 350  # the page cache can be reclaimed
    Path(limit_name).write_text("max\n")
    assert get_available_memory(Path()) > 10**6
