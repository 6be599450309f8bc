import errno
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

import train
from helpers import (
    QUICK_FLAGS,
    ROOT,
    assert_same_tensors,
    load_checkpoint,
    make_addition_records,
    make_text,
    read_metric,
    write_records,
)
from pocketlm import storage
from pocketlm.training.run import read_stored_run

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
FINETUNING_COMMANDS = ["finetune_lora", "finetune_sft", "finetune_dpo", "finetune_dpo --full"]
RESET_NOTICE = "best validation loss is reset"


def assert_same_runs(first, second, tolerance=0.0):
    [weights_file] = Path(first).glob("*model.safetensors")
    for name in weights_file.name, "resume.safetensors":
        assert_same_tensors(Path(first, name), Path(second, name), tolerance)
    for key in "step", "train_loss", "val_loss":
        expected = pytest.approx(read_metric(first, key), abs=tolerance, rel=0)
        assert read_metric(second, key) == expected


def write_examples(script, count=40):
    records = make_addition_records(count)
    if script == "finetune_dpo":
        records = [
            {"prompt": r["instruction"], "chosen": r["output"], "rejected": "No"} for r in records
        ]
    return write_records("a.jsonl", records)


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
@pytest.mark.parametrize("extra_flags", ["--model gpt --optimizer adamw", "--dtype float16"])
def test_a_signal_saves_and_resuming_is_exact(
    run_script, run_with_signal, text_file, signal_number, extra_flags, monkeypatch
):
    flags = [*QUICK_FLAGS, "--data", os.path.relpath(text_file), "--eval-every", 4]
    flags += extra_flags.split()
    run_script("train", *flags, "--out", "reference")
    run_with_signal("train", *flags, "--out", "resumed", signal_number=signal_number)
    assert read_stored_run(Path("resumed")).state.step == 3
    assert load_checkpoint("resumed")  # before any evaluation, too
    with monkeypatch.context() as context:
        context.chdir("reference")
        run_script("train", "--resume", "../resumed")
    assert_same_runs("reference", "resumed")
    assert read_stored_run(Path("reference")).scaler == read_stored_run(Path("resumed")).scaler


@pytest.mark.parametrize("command", FINETUNING_COMMANDS)
def test_fine_tuning_resumes_exactly(run_script, run_with_signal, trained_runs, command):
    script, *flags = command.split()
    flags += ["--base", trained_runs["llama"], "--data", write_examples(script), "--steps", 6]
    flags += ["--device", "cpu", "--dropout", 0.1]
    run_script(script, *flags, "--out", "reference")
    run_with_signal(script, *flags, "--out", "resumed")
    run_script(script, "--resume")
    assert_same_runs("reference", "resumed")


@pytest.mark.parametrize("command", ["train", *FINETUNING_COMMANDS])
def test_a_command_with_clamped_flags_is_repeated_with_resume(
    run_script, run_with_signal, trained_runs, text_file, architecture, command
):
    script, *flags = command.split()
    if script == "train":
        flags += ["--init-from", trained_runs[architecture], "--data", text_file]
    else:
        flags += ["--base", trained_runs[architecture], "--data", write_examples(script, 8)]
    flags += ["--context", 100, "--batch-size", 12, "--steps", 4, "--device", "cpu"]
    run_script(script, *flags, "--out", "reference")
    run_with_signal(script, *flags, "--out", "resumed")
    run_script(script, *flags, "--out", "resumed", "--resume")
    assert_same_runs("reference", "resumed")


def test_torchs_adamw_replaces_ours_and_resumes_exactly(
    run_script, run_with_signal, text_file, monkeypatch
):
    flags = [*QUICK_FLAGS, "--data", text_file, "--optimizer", "adamw", "--dtype", "float32"]
    flags += ["--embedding-lr-scale", 3]
    run_script("train", *flags, "--out", "ours")
    monkeypatch.setattr(train.optim, "MuonAdamW", torch.optim.AdamW)
    run_script("train", *flags, "--out", "reference")
    run_with_signal("train", *flags, "--out", "resumed")
    run_script("train", "--resume")
    assert_same_runs("reference", "resumed")
    assert_same_tensors("ours/model.safetensors", "reference/model.safetensors", 1e-4)


def test_resume_rejects_conflicts(run_script, run_expecting_error, run_with_signal):
    Path("a.txt").write_text(make_text())
    flags = [*QUICK_FLAGS, "--data", "a.txt", "--out", "run"]
    run_with_signal("train", *flags)
    assert "--lr" in run_expecting_error("train", "--resume", "--lr", 0.5)
    for flag, stored_value in ("--heads", 2), ("--batch-size", 4), ("--context", 32):
        message = run_expecting_error("train", "--resume", flag, 8)
        assert f"began with {flag} {stored_value}" in message
    assert "omit --out" in run_expecting_error("train", "--resume", "run", "--out", "other")
    assert "train.py --resume" in run_expecting_error("finetune_lora", "--resume")
    Path("a.txt").write_text(make_text(seed=1))
    assert "changed" in run_expecting_error("train", "--resume")
    Path("a.txt").write_text(make_text())
    run_script("train", *flags, "--resume")  # the same flags again are no conflict
    assert "--steps 12" in run_expecting_error("train", "--resume")


def test_resume_accepts_smaller_micro_batches(run_script, run_with_signal, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file, "--dtype", "float32", "--dropout", 0]
    run_script("train", *flags, "--out", "reference")
    run_with_signal("train", *flags, "--out", "resumed")
    run_script("train", "--resume", "--batch-size", 2, "--grad-accum", 2)
    assert_same_runs("reference", "resumed", 2e-4)


def test_two_runs_cannot_write_one_directory(run_expecting_error, run_with_signal, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file]
    run_with_signal("train", *flags, "--out", "old")
    Path("new").mkdir()
    with FileLock("old/.lock"), FileLock("new/.lock"):
        assert "another process" in run_expecting_error("train", "--resume", "old")
        assert "in use" in run_expecting_error("train", *flags, "--out", "new")


def test_checkpoints_by_step_and_by_time(run_script, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file, "--keep-checkpoints"]
    run_script("train", *flags, "--save-every", 4, "--out", "steps")
    run_script("train", *flags, "--save-minutes", 0, "--out", "time")
    assert sorted(path.name for path in Path("steps").glob("step-*")) == ["step-4", "step-6"]
    assert len(list(Path("time").glob("step-*"))) == 6 and load_checkpoint("time/step-2")


def test_a_full_disk_leaves_the_previous_checkpoint_intact(
    run_script, run_expecting_error, run_with_signal, text_file, monkeypatch
):
    def fill_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    run_script("train", *QUICK_FLAGS, "--data", text_file, "--out", "reference")
    run_with_signal("train", *QUICK_FLAGS, "--data", text_file, "--out", "resumed")
    with monkeypatch.context() as context:
        context.setattr(storage, "save_file", fill_disk)
        assert "free space" in run_expecting_error("train", "--resume")
    assert load_checkpoint("resumed") and not list(Path("resumed").glob("*.partial"))
    run_script("train", "--resume")
    assert_same_runs("reference", "resumed")


def test_resuming_is_exact_after_twenty_kills_at_random_times(run_script, text_file):
    """With a save after each tiny step, most of the kills happen during a save."""
    flags = [*QUICK_FLAGS, "--data", text_file, "--steps", 200, "--save-every", 1]
    flags += ["--eval-every", 7, "--patience", 0]
    run_script("train", *flags, "--out", "reference")
    # Where it exists, a fork server saves importing torch twenty times.
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["torch"])
    generator, log_path = random.Random(0), Path("resumed/metrics.jsonl")
    for attempt in range(20):
        arguments = ["--resume", "resumed"] if attempt else [*flags, "--out", "resumed"]
        log_size = log_path.stat().st_size if attempt else 0
        process = context.Process(target=train.main, args=[[*map(str, arguments)]])
        process.start()
        while not log_path.exists() or log_path.stat().st_size <= log_size:
            assert process.is_alive()
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.02))
        process.kill()
        process.join()
    run_script("train", "--resume", "resumed")
    assert_same_runs("reference", "resumed")
    assert sorted(os.listdir("reference")) == sorted(os.listdir("resumed"))  # noqa: PTH208


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stderr
    return result


# Runs a script, signals rank 1 during step 4, and counts all-reduces and DPO's reference pairs.
INSTRUMENTED_SCRIPT = f"""
import importlib, os, signal, sys
sys.path.insert(0, {str(ROOT)!r})
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
import finetune_dpo, train
counts = dict(all_reduces=0, reference_pairs=0)

def count_all_reduce(group, bucket):
    counts["all_reduces"] += 1
    return allreduce_hook(group, bucket)

def create_ddp(*arguments, original=train.acceleration.DistributedDataParallel, **options):
    model = original(*arguments, **options)
    model.register_comm_hook(None, count_all_reduce)
    return model

def get_lr(step, *rest, original=train.get_lr):
    if step == 3 and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)
    return original(step, *rest)

def pack_examples(row, *rest, original=finetune_dpo.pack_examples):
    counts["reference_pairs"] += 0 if rest else len(row)
    return original(row, *rest)

train.acceleration.DistributedDataParallel, train.get_lr = create_ddp, get_lr
finetune_dpo.pack_examples = pack_examples
try:
    importlib.import_module(sys.argv[1]).main(sys.argv[2:])
except SystemExit:
    print("all_reduces={{all_reduces}};reference_pairs={{reference_pairs}};".format(**counts))
"""


@pytest.mark.parametrize(
    "command", ["train", "finetune_lora", "finetune_sft", "finetune_dpo --full"]
)
def test_two_process_training_equals_single_process_training_and_resumes(
    run_script, text_file, trained_runs, command
):
    script, *flags = command.split()
    if script == "train":
        flags += [*QUICK_FLAGS, "--data", text_file]
    else:
        flags += ["--base", trained_runs["llama"], "--data", write_examples(script)]
    flags += ["--steps", 6, "--batch-size", 2, "--grad-accum", 4, "--dropout", 0]
    flags += ["--dtype", "float32", "--device", "cpu"]
    run_script(script, *flags, "--out", "one")
    Path("instrumented.py").write_text(INSTRUMENTED_SCRIPT)
    stopped = run_torchrun("instrumented.py", script, *flags, "--out", "two")
    pair_count = 20 if script == "finetune_dpo" else 0  # half of the pairs
    assert stopped.stdout.count(f"all_reduces=4;reference_pairs={pair_count};") == 2
    assert run_torchrun(ROOT / f"{script}.py", "--resume", "two").stdout.count("To sample") == 1
    assert_same_runs("one", "two", 2e-4)


def test_an_unfinished_run_is_tuned_as_a_copy_and_then_resumed(
    run_script, run_expecting_error, run_with_signal, text_file
):
    run_with_signal("train", *QUICK_FLAGS, "--data", text_file, "--context", 64)
    flags = ["--data", write_examples("finetune_lora", 30), "--steps", 2]
    assert "export" in run_expecting_error("finetune_lora", "--base", "runs/quick", *flags)
    run_script("export", "--ckpt", "runs/quick", "--out", "copy")
    run_script("finetune_lora", "--base", "copy", *flags)
    assert "Resuming" in run_script("train", "--resume").stderr  # not the newer adapter
    assert run_script("sample", "--ckpt", "runs/lora", "--instruction", "1+1").stdout


def copy_stored_runs(version):
    """tests/stored holds real files of each format version. They are never regenerated."""
    shutil.copytree(ROOT / "tests" / "stored" / f"format-{version}", "stored")


def update_stored_run(directory, state=None, settings=None, version="1"):
    path = Path(directory, "resume.safetensors")
    content = json.loads(storage.read_metadata(path)["run"])
    content["state"] |= state or {}
    content["settings"] |= settings or {}
    metadata = {"version": version, "run": json.dumps(content)}
    save_file(load_file(path, backend="pread"), path, metadata)


RUN_FLAGS = ["--resume", "stored/run", "--data", "stored/text.txt"]
ADAPTER_FLAGS = ["--resume", "stored/adapter", "--base", "stored/run"]
ADAPTER_FLAGS += ["--data", "stored/sums.jsonl"]


def test_runs_stored_in_format_1_resume_and_sample(run_script):
    copy_stored_runs(1)
    before = read_metric("stored/run", "train_loss")
    assert run_script("sample", "--ckpt", "stored/adapter", "--instruction", "Add 1 and 1.").stdout
    run_script("finetune_lora", *ADAPTER_FLAGS)
    assert RESET_NOTICE in run_script("train", *RUN_FLAGS).stderr
    after = read_metric("stored/run", "train_loss")
    assert after[: len(before)] == before and len(after) == 40
    assert max(after[len(before) :]) < 0.7 * before[0]
    assert len(read_metric("stored/adapter", "train_loss")) == 6


def test_format_1_keeps_its_values_through_the_migration(run_script, run_with_signal):
    copy_stored_runs(1)
    original = json.loads(storage.read_metadata(Path("stored/run/resume.safetensors"))["run"])
    run_with_signal("train", *RUN_FLAGS, step=28)
    assert read_stored_run(Path("stored/run")).version == 3
    run_script("train", "--resume", "stored/run")
    settings = json.loads(Path("stored/run/settings.json").read_text())["settings"]
    expected = original["settings"] | dict(beta1=0.9, beta2=0.95, min_lr=0, newton_schulz_steps=5)
    expected |= dict(embedding_lr_scale=1, head_lr_scale=1, tokens_per_step=None, minutes=None)
    differences = {key for key in expected if settings[key] != expected[key]}
    assert differences == {"data", "out", "resume"}


@pytest.mark.parametrize(
    ("script", "flags"), [("train", RUN_FLAGS), ("finetune_lora", ADAPTER_FLAGS)]
)
def test_format_1_has_a_value_for_every_setting(run_script, script, flags):
    """Otherwise a changed default would apply to runs stored in format 1."""
    copy_stored_runs(1)
    migrated_keys = read_stored_run(Path(flags[1])).settings.keys()
    run_script(script, *flags)
    assert read_stored_run(Path(flags[1])).settings.keys() == migrated_keys


def test_format_1_accepts_its_clamped_flags_again(run_script, run_with_signal):
    copy_stored_runs(1)
    update_stored_run("stored/adapter", settings={"batch_size": 20, "val_share": 0.0})
    flags = [*ADAPTER_FLAGS, "--context", 1024, "--batch-size", 64, "--rank", 2, "--steps", 6]
    run_with_signal("finetune_lora", *flags, step=4)
    run_script("finetune_lora", *flags)
    assert len(read_metric("stored/adapter", "train_loss")) == 6


@pytest.mark.parametrize("flags", [[], ["--columns", "prompt=instruction", "answer=output"]])
def test_format_1_resets_its_best_loss(run_script, flags):
    copy_stored_runs(1)
    update_stored_run("stored/adapter", {"best_loss": 0.001, "best_step": 2})
    assert RESET_NOTICE in run_script("finetune_lora", *ADAPTER_FLAGS, *flags).stderr
    assert read_stored_run(Path("stored/adapter")).state.best_step == 6


@pytest.mark.parametrize(("sentence_count", "is_reset"), [(3, True), (400, False)])
def test_format_2_resets_its_best_loss_if_its_text_is_now_learned_whole(
    run_script, run_with_signal, sentence_count, is_reset
):
    Path("a.txt").write_text(make_text(sentence_count))
    run_with_signal("train", *QUICK_FLAGS, "--data", "a.txt", "--out", "run")
    update_stored_run("run", version="2")
    assert (RESET_NOTICE in run_script("train", "--resume").stderr) == is_reset


@pytest.mark.parametrize(("prompt_count", "is_reset"), [(40, False), (10, True)])
def test_format_2_resets_its_best_loss_if_pairs_share_a_prompt(
    run_script, run_with_signal, trained_runs, prompt_count, is_reset
):
    pairs = [
        {"prompt": f"{n % prompt_count}?", "chosen": "Yes", "rejected": f"{n}"} for n in range(40)
    ]
    flags = ["--base", trained_runs["llama"], "--data", write_records("a.jsonl", pairs)]
    run_with_signal("finetune_dpo", *flags, "--steps", 4, "--out", "run")
    update_stored_run("run", version="2")
    assert (RESET_NOTICE in run_script("finetune_dpo", "--resume").stderr) == is_reset


def test_format_2_keeps_the_weight_decay_of_an_embedding_with_an_lr_scale_of_0(run_script):
    copy_stored_runs(2)
    update_stored_run("stored/run", settings={"embedding_lr_scale": 0.0}, version="2")
    path, key = "stored/run/resume.safetensors", "weight.embed_tokens.weight"
    before, step = load_file(path)[key].clone(), read_stored_run(Path("stored/run")).state.step
    run_script("train", *RUN_FLAGS)
    weight_decay = read_stored_run(Path("stored/run")).settings["weight_decay"]
    decay = math.prod(1 - lr * weight_decay for lr in read_metric("stored/run", "lr")[step:])
    assert decay < 0.999
    torch.testing.assert_close(load_file(path)[key], before * decay)


def test_format_1_pretraining_takes_columns_and_resets_its_best_loss(run_script):
    copy_stored_runs(1)
    path = write_records("a.jsonl", [{"body": make_text(seed=seed)} for seed in range(9)])
    inputs = storage.hash_files([Path(path)]) + storage.hash_files([])
    update_stored_run("stored/run", {"inputs": inputs})
    flags = ["--resume", "stored/run", "--data", path, "--columns", "text=body"]
    assert RESET_NOTICE in run_script("train", *flags).stderr


def test_format_1_keeps_its_batch_size_when_fewer_examples_remain(run_script):
    copy_stored_runs(1)
    update_stored_run("stored/adapter", settings={"batch_size": 20, "val_share": 0.2})
    assert RESET_NOTICE in run_script("finetune_lora", *ADAPTER_FLAGS).stderr
    assert read_stored_run(Path("stored/adapter")).settings["batch_size"] == 20


@pytest.mark.parametrize(
    ("version", "script", "name", "expected_loss"),
    [
        (2, "train", "run", 0.83278),
        (2, "finetune_lora", "adapter", 5.62151),
        (2, "finetune_sft", "sft", 2.63966),
        (3, "train", "run", 4.11112),
        (3, "finetune_lora", "adapter", 5.48834),
    ],
)
def test_stored_runs_sample_and_resume_as_when_they_were_stored(
    run_script, version, script, name, expected_loss
):
    copy_stored_runs(version)
    directory, flags = (
        Path("stored", name),
        ["--base", "stored/base", "--data", "stored/sums.jsonl"],
    )
    assert run_script(
        "sample", "--ckpt", directory, "--prompt", "The", "--max-new-tokens", 2
    ).stdout
    if script == "train":
        flags = ["--data", "stored/text.txt"]
    assert RESET_NOTICE not in run_script(script, "--resume", directory, *flags).stderr
    assert read_metric(directory, "val_loss")[-1] == pytest.approx(expected_loss, rel=1e-3)


def test_a_newer_format_is_rejected(run_expecting_error):
    copy_stored_runs(1)
    update_stored_run("stored/run", version="99")
    assert "upgrade pocketlm" in run_expecting_error("train", *RUN_FLAGS)
