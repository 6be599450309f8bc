import json
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import train
from helpers import (
    QUICK_FLAGS,
    ROOT,
    assert_same_tensors,
    create_settings,
    load_checkpoint,
    make_text,
    read_metric,
    run_process,
)
from pocketlm.device import get_fastest_dtype
from pocketlm.training.config import TrainSettings
from pocketlm.training.presets import PRESETS, split_step

DETERMINISTIC_FLAGS = ["--dtype", "float32", "--dropout", 0]


def test_training_on_the_default_corpus_and_sampling_end_to_end():
    result = run_process("train", "--config", "tiny", "--steps", 3, "--eval-tokens", 512)
    assert result.returncode == 0, result.stderr
    labels = ["parameters", "tokens/s", "val loss", "perplexity", "bits/byte", "grad norm"]
    assert all(label in result.stderr for label in [*labels, "sample"])
    assert Path("runs/tiny/loss.png").read_bytes().startswith(b"\x89PNG")
    command = shlex.split(result.stdout.splitlines()[-1].replace("\\", "/"))
    assert Path(command[command.index("--ckpt") + 1]) == Path("runs/tiny")
    flags = ["--ckpt", "--prompt", "春 def", "--max-new-tokens", 5]
    sampled = run_process("sample", *flags, env={"PYTHONIOENCODING": "ascii"})
    assert sampled.returncode == 0 and sampled.stdout.startswith("\\u6625 def")


def test_invalid_input_gives_a_one_line_error_and_exit_code_1():
    result = run_process("train", "--config", "tinny")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "tiny" in result.stderr


@pytest.mark.parametrize("name", ["gpt", "llama", "chinese"])
def test_training_lowers_the_loss(trained_runs, name):
    directory = trained_runs[name]
    assert read_metric(directory, "val_loss")[-1] < 0.3 * read_metric(directory, "train_loss")[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--stepz 3", "--stepz"),
        ("--steps 0", "must be 1 "),
        ("--steps many", "integer"),
        ("--epochs 1e308", "--epochs"),
        ("--minutes 0", "--minutes"),
        ("--lr nan", "--lr"),
        ("--beta2 1", "--beta2"),
        ("--dropout 1", "--dropout"),
        ("--width 100 --heads 3", "multiple of --heads"),
        ("--width 12 --heads 4", "RoPE"),
        ("--kv-heads 3", "--kv-heads"),
        ("--model gpt --kv-heads 4", "gpt has no --kv-heads"),
        ("--model gpt --rope-base 10000", "gpt has no --rope-base"),
        ("--vocab-size 100", "258"),
        ("--vocab-size 2000000", "1000000"),
        ("--context 2000000", "1048576"),
        ("--data absent.txt", "absent.txt"),
        ("--device cuda:99", "not available"),
        ("--resume", "no run"),
        ("--init-from runs/absent", "directory"),
        ("--init-from gpt2 --layers 2", "omit --layers"),
    ],
)
def test_bad_flags(run_expecting_error, text_file, flags, expected):
    assert expected in run_expecting_error("train", "--data", text_file, *flags.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"layerz": 2}', "layerz"),
        ('{"hidden_size": 64, "num_layerz": 2}', "num_layerz"),
        ('{"layers": "two"}', "integer"),
        ('{"layers": 2,}', "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"hidden_size": 64, "hidden_act": "relu"}', "hidden_act"),
    ],
)
def test_bad_config_files(run_expecting_error, content, expected):
    Path("my.json").write_text(content)
    message = run_expecting_error("train", "--config", "my.json")
    assert "my.json" in message and expected in message


def test_config_files_of_both_kinds(run_script, text_file, trained_runs):
    hf_config = dict(vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
    hf_config |= dict(num_attention_heads=4, max_position_embeddings=64, rms_norm_eps=1e-6)
    Path("my.json").write_text(json.dumps(hf_config | {"rope_theta": 1e4}), encoding="utf-8-sig")
    run_script("train", "--config", "my.json", "--data", text_file, "--steps", 1)
    assert hf_config.items() <= json.loads(Path("runs/my/config.json").read_text()).items()

    Path("flags.json").write_text('{"model": "gpt", "layers": 3, "steps": 9, "clean": true}')
    settings = create_settings(config="flags.json", steps=2)
    assert (settings.model, settings.layers, settings.steps, settings.clean) == ("gpt", 3, 2, True)
    assert create_settings(config=str(trained_runs["gpt"] / "config.json")).model == "gpt"
    assert create_settings(config=str(trained_runs["llama"] / "config.json")).kv_heads == 1


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_works_with_either_architecture(preset, architecture):
    assert create_settings(config=preset, model=architecture).model == architecture


def test_accumulation_equals_one_large_batch(run_script, text_file, architecture):
    flags = [*QUICK_FLAGS, *DETERMINISTIC_FLAGS, "--data", text_file, "--model", architecture]
    run_script("train", *flags, "--batch-size", 8, "--out", "one")
    run_script("train", *flags, "--batch-size", 2, "--grad-accum", 4, "--out", "four")
    for key in "train_loss", "grad_norm", "val_loss":
        assert read_metric("one", key) == pytest.approx(read_metric("four", key), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "max_tokens", "world_size", "expected"),
    [
        ({}, 10**6, 1, (12, 1)),
        ({}, 500, 1, (4, 3)),  # 5 sequences fit, but 5 does not divide 12
        ({}, 50, 1, (1, 12)),
        ({}, 10**6, 2, (6, 2)),
        ({"batch_size": 2}, 10**6, 1, (2, 6)),
        ({"grad_accum": 4}, 10**6, 1, (3, 4)),
    ],
)
def test_tokens_per_step_selects_the_largest_micro_batch(
    monkeypatch, arguments, max_tokens, world_size, expected
):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    settings = TrainSettings(tokens_per_step=1200, context=100, **arguments)
    resolved = split_step(settings, arguments, max_tokens)
    assert (resolved.batch_size, resolved.grad_accum) == expected


def test_tokens_per_step_equals_the_explicit_batch_size(run_script, text_file):
    flags = [*QUICK_FLAGS, *DETERMINISTIC_FLAGS, "--data", text_file]
    run_script("train", *flags, "--tokens-per-step", 8 * 32, "--out", "derived")
    run_script("train", *flags, "--batch-size", 8, "--out", "explicit")
    expected = read_metric("explicit", "train_loss")
    assert read_metric("derived", "train_loss") == pytest.approx(expected, rel=1e-3)


def test_float16_gradients_are_unscaled_before_clipping(run_script, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file, "--dropout", 0, "--steps", 2]
    for dtype in "float16", "float32":
        run_script("train", *flags, "--dtype", dtype, "--out", dtype)
    expected = read_metric("float32", "grad_norm")
    assert read_metric("float16", "grad_norm") == pytest.approx(expected, rel=0.02)


def test_the_optimizer_gets_clipped_gradients(run_script, text_file, monkeypatch):
    norms = []

    def record_norm(optimizer):
        gradients = [weight.grad.flatten() for weight in optimizer.state]
        norms.append(float(torch.cat(gradients).norm()))

    monkeypatch.setattr(train.optim.MuonAdamW, "step", record_norm)
    run_script("train", *QUICK_FLAGS, "--data", text_file, "--clip", 0.01)
    assert norms == pytest.approx([0.01] * 6, rel=1e-3)


def test_validation_has_no_dropout_or_smoothing_and_keeps_its_windows(
    run_script, text_file, trained_runs
):
    flags = ["--init-from", trained_runs["llama"], "--data", text_file, "--lr", 1e-12]
    flags += ["--steps", 2, "--eval-every", 1]
    run_script("train", *flags, "--dropout", 0, "--out", "plain")
    run_script("train", *flags, "--dropout", 0, "--label-smoothing", 0.5, "--out", "smoothing")
    run_script("train", *flags, "--dropout", 0.5, "--out", "dropout")
    for name in "smoothing", "dropout":
        expected = read_metric("plain", "val_loss")[:1] * 3  # at steps 0, 1 and 2
        assert read_metric(name, "val_loss") == pytest.approx(expected)
        assert read_metric(name, "train_loss")[1] > 1.05 * read_metric("plain", "train_loss")[1]


def test_early_stopping_keeps_the_best_weights(run_script, text_file):
    Path("other.txt").write_text("Quite unlike: 0123456789 " * 9)
    flags = [*QUICK_FLAGS, "--data", text_file, "--val-data", "other.txt", "--keep-checkpoints"]
    flags += ["--steps", 99, "--eval-every", 2, "--patience", 2]
    result = run_script("train", *flags, "--out", "run")
    losses = read_metric("run", "val_loss")
    assert "Stopped early" in result.stderr and losses[-3] == min(losses)
    best_step = 2 * len(losses) - 4
    assert_same_tensors("run/model.safetensors", f"run/step-{best_step}/model.safetensors")


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(
    run_expecting_error, text_file, monkeypatch
):
    monkeypatch.setattr(train, "get_lr", lambda step, *_: 0.01 if step < 3 else float("inf"))
    flags = [*QUICK_FLAGS, "--data", text_file, "--eval-every", 2, "--out", "run"]
    assert "--lr" in run_expecting_error("train", *flags)
    for name in "model", "resume":
        tensors = load_file(f"run/{name}.safetensors")
        assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("tokenizer", ["bpe", "char"])
def test_three_sentences_are_trained_on_without_a_validation_split(run_script, tokenizer):
    Path("a.txt").write_text(make_text(3))
    result = run_script("train", "--data", "a.txt", "--steps", 5, "--tokenizer", tokenizer)
    losses = read_metric("runs/tiny", "train_loss")
    assert losses[-1] < losses[0]
    assert "too short for a validation split" in result.stderr and " 0 to validate" in result.stderr


def test_val_share_0_trains_on_every_token(run_script, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file, "--tokenizer", "char", "--val-share", 0]
    result = run_script("train", *flags, "--out", "run")
    tokens = load_checkpoint("run")[1].encode(text_file.read_text())
    [line] = [line for line in result.stderr.splitlines() if "tokens to train on" in line]
    assert line.endswith(" 0 to validate") and int(line.split()[0].replace(",", "")) >= len(tokens)
    assert "the training text is evaluated" in result.stderr and "too short" not in result.stderr


def test_a_new_run_never_overwrites_and_ckpt_finds_the_latest(
    run_script, run_expecting_error, text_file
):
    flags = [*QUICK_FLAGS, "--data", text_file]
    for _ in range(2):
        run_script("train", *flags)
    assert "quick-2" in run_script("sample", "--ckpt", "--max-new-tokens", 1).stderr
    assert "in use" in run_expecting_error("train", *flags, "--out", "runs/quick")
    run_script("train", *flags, "--out", "elsewhere")
    assert "elsewhere" in run_script("sample", "--ckpt", "--max-new-tokens", 1).stderr


def test_init_from_continues_with_the_same_tokenizer(
    run_script, trained_runs, text_file, architecture
):
    base = trained_runs[architecture]
    run_script("train", "--init-from", base, "--data", text_file, "--steps", 3, "--out", "run")
    assert read_metric("run", "train_loss")[0] < 2
    assert load_checkpoint("run")[1].spec == load_checkpoint(base)[1].spec


def test_init_from_raises_only_a_rope_context(run_script, trained_runs, text_file, architecture):
    flags = ["--init-from", trained_runs[architecture], "--data", text_file, "--steps", 1]
    run_script("train", *flags, "--context", 96, "--out", "run")
    assert load_checkpoint("run")[0].config.context == {"gpt": 64, "llama": 96}[architecture]


def test_without_a_compiler_the_default_works_and_compile_is_an_error(
    run_script, run_expecting_error, text_file, monkeypatch
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    flags = [*QUICK_FLAGS, "--data", text_file]
    assert "sample.py" in run_script("train", *flags).stdout
    assert "C++ compiler" in run_expecting_error("train", *flags, "--compile")


def test_the_default_dtype_depends_on_the_device(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert get_fastest_dtype(torch.device("cpu")) == torch.float32
    assert get_fastest_dtype(torch.device("mps")) == torch.float32
    for capability, dtype in ((7, 5), torch.float16), ((8, 0), torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        assert get_fastest_dtype(torch.device("cuda")) == dtype


def test_running_out_of_memory_names_the_flags(text_file):
    result = run_process("train", *QUICK_FLAGS, "--data", text_file, "--mlp-width", 2**42)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "out of memory" in result.stderr and "--batch-size" in result.stderr


def test_tensorboard(run_script, text_file):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_script("train", *QUICK_FLAGS, "--data", text_file, "--tensorboard", "--out", "run")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("train_loss")
    assert [event.value for event in logged] == pytest.approx(read_metric("run", "train_loss"))


def test_a_metric_added_to_the_evaluation_is_logged(run_script, text_file, monkeypatch):
    def evaluate(*arguments):
        return train.evaluate(*arguments) | {"margin": torch.tensor(0.25)}

    monkeypatch.setattr(train, "train", partial(train.train, evaluate_function=evaluate))
    result = run_script("train", *QUICK_FLAGS, "--data", text_file, "--out", "run")
    assert read_metric("run", "margin") == [0.25] and "margin 0.25" in result.stderr


@pytest.mark.parametrize("script", ["train", "sample", "finetune_lora"])
def test_a_script_has_at_most_ten_local_imports(script):
    lines = (ROOT / f"{script}.py").read_text(encoding="utf-8").splitlines()
    assert sum(line.startswith("from pocketlm") for line in lines) <= 10
