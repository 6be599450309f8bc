"""The CUDA benchmarks of pocketlm and its peers. They need neither a network nor pretrained models.

--gpu-dry-run runs them on the CPU with tiny shapes, to find errors before GPU time is spent.
"""

import signal
import subprocess
import time
from pathlib import Path
from statistics import mean

import pytest
import torch

from hardware import DEVICES, get_default_dtype
from harness import record_result
from helpers import build_command, create_settings, read_metric, run_process
from inputs import (
    LARGE,
    PEERS,
    format_flags,
    prepare_nanogpt_training,
    save_random_model,
    split_records,
    write_long_records,
)
from pocketlm.data.pretraining import PretrainingData

LLAMA_1B = dict(layers=16, width=2048, heads=32, kv_heads=8, mlp_width=8192, vocab_size=128256)
DRY_RUN_LLAMA = dict(layers=1, width=64, heads=4, kv_heads=2, mlp_width=64, vocab_size=4608)
DRY_RUN_PRESET = dict(layers=1, width=64, mlp_width=64, context=16, vocab_size=512)
NANOGPT_DRY_RUN_FLAGS = (
    "--compile=False --n_layer=1 --n_embd=24 --batch_size=2 --max_iters=2 --eval_iters=1"
)


@pytest.fixture(scope="module")
def is_dry_run(pytestconfig):
    return pytestconfig.getoption("--gpu-dry-run")


@pytest.fixture(scope="module", autouse=True)
def device(is_dry_run):
    if not is_dry_run and "cuda" not in DEVICES:
        pytest.skip("needs a CUDA GPU, or --gpu-dry-run")
    return "cpu" if is_dry_run else "cuda"


@pytest.fixture(params=["default", *(pytest.param(n, marks=LARGE) for n in ("float16", "float32"))])
def peer_dtype(request, device):
    """The other precisions are no faster on tensor cores, so only --large spends time on them."""
    return get_default_dtype(device) if request.param == "default" else request.param


@pytest.fixture(scope="module")
def llama_shape(is_dry_run):
    """The shape of Llama 3.2 1B."""
    return (DRY_RUN_LLAMA if is_dry_run else LLAMA_1B) | dict(model="llama", context=2048)


@pytest.fixture(scope="module")
def llama(tmp_path_factory, llama_shape, device):
    directory = tmp_path_factory.mktemp("llama")
    yield save_random_model(directory, llama_shape, torch.bfloat16, device, merges=4000)
    (directory / "model.safetensors").unlink()


@pytest.mark.parametrize("seed", range(3))
def test_speedrun(train_pocketlm, shakespeare, is_dry_run, seed):
    flags = ["--config", "speedrun-gpu", "--seed", seed]
    flags += ["--steps", 2, "--batch-size", 2, "--layers", 1, "--width", 32] if is_dry_run else []
    loss = train_pocketlm(f"speedrun-gpu, seed {seed}", shakespeare, *flags)
    assert loss <= (10 if is_dry_run else 1.4697)  # nanoGPT's published result


def test_tiny(train_pocketlm, shakespeare, is_dry_run):
    flags = ["--config", "tiny"] + (["--steps", 2, "--layers", 1] if is_dry_run else [])
    assert train_pocketlm("tiny, seed 0", shakespeare, *flags) <= (10 if is_dry_run else 1.48)


@pytest.fixture(params=["short", "long"])
def lora_case(request, is_dry_run):
    """Return the case's name, its data file, and the steps per round."""
    if request.param == "short":
        return "1B llama", split_records("instructions.json")[0], 1 if is_dry_run else 10
    return "1B llama, 500 tokens", write_long_records(1840), 1 if is_dry_run else 5


@pytest.mark.parametrize(
    ("lora_case", "compile"),
    [("short", False), ("long", False), ("long", True)],
    indirect=["lora_case"],
)
def test_lora(measure_workload, llama, device, lora_case, compile):
    case, data, steps_per_round = lora_case
    flags = ["--base", llama, "--data", data, "--val-share", 0, "--steps", 100]
    if compile:  # which is the default for a longer run
        case, flags = f"{case}, compiled", [*flags, "--compile"]
    options = dict(script="finetune_lora", flags=flags, device=device, dtype="auto")
    options |= dict(examples_per_step=16, steps_per_round=steps_per_round)
    # Each batch shape is run once and then captured as a CUDA graph, hence the long warmup.
    measure_workload(
        "LoRA", case, "examples/s", "workloads.run_training", warmup_rounds=4, **options
    )


@PEERS
def test_lora_peft(measure_workload, llama, device, lora_case, peer_dtype):
    pytest.importorskip("peft")
    case, data, steps_per_round = lora_case
    options = dict(base=llama, data=data, device=device, dtype=peer_dtype, variant=peer_dtype)
    options |= dict(batch_size=16, steps_per_round=steps_per_round, warmup_rounds=4)
    measure_workload(
        "LoRA", case, "examples/s", "peer_workloads.run_peft_training", "PEFT tuned", **options
    )


@pytest.fixture
def measure_decoding(measure_workload, device, is_dry_run):
    def measure_decoding(case, workload, implementation="pocketlm", **arguments):
        arguments |= dict(device=device, prompt_length=8, new_tokens=4 if is_dry_run else 256)
        measure_workload(
            "Decoding", case, "tokens/s", workload, implementation, rounds=3, **arguments
        )

    return measure_decoding


@pytest.mark.parametrize("mode", ["default", "compiled", "int8", "int8-compiled"])
def test_decoding(measure_decoding, llama, mode):
    case, options = {
        "default": ("1B llama", {}),
        "compiled": ("1B llama, compiled", dict(compile=True)),
        "int8": ("1B llama, int8", dict(quantize="int8")),
        "int8-compiled": ("1B llama, int8, compiled", dict(compile=True, quantize="int8")),
    }[mode]
    measure_decoding(case, "workloads.run_generation", ckpt=llama, **options)


@PEERS
def test_decoding_transformers(measure_decoding, llama, peer_dtype):
    pytest.importorskip("transformers")
    options = dict(ckpt=llama, compile=True, dtype=peer_dtype, variant=peer_dtype)
    workload = "peer_workloads.run_transformers_generation"
    measure_decoding("1B llama", workload, "transformers compiled", **options)


@pytest.fixture
def get_preset_arguments(tmp_path_factory, monkeypatch, is_dry_run):
    """The tests of one preset share their caches, so only the first of them compiles."""

    def get_preset_arguments(preset):
        directory = tmp_path_factory.getbasetemp() / f"cache-{preset}"
        for variable in "POCKETLM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
            monkeypatch.setenv(variable, str(directory / variable.lower()))
        arguments = {"config": preset}
        if preset == "gpt2":  # its own tokenizer would have to be downloaded
            arguments |= dict(tokenizer="bpe", vocab_size=50257)
        if is_dry_run:
            arguments |= DRY_RUN_PRESET | dict(heads=8, tokens_per_step=1024)
        # The default corpus is tokenized beforehand, as nanoGPT's data is.
        settings = create_settings(**arguments)
        data = PretrainingData(settings)
        data.tokenize(data.train_tokenizer(settings))
        return arguments

    return get_preset_arguments


@pytest.fixture
def measure_gpt2(measure_workload, device):
    """A round is one step, and the first includes compiling with a cold cache."""

    def measure_gpt2(workload, implementation="pocketlm", **arguments):
        arguments |= dict(device=device, rounds=5, warmup_rounds=2, steps_per_round=1)
        row = measure_workload(
            "Training", "preset gpt2", "tokens/s", workload, implementation, **arguments
        )
        if row:
            task, seconds = "Start to first step", [row["first_round_s"]]
            record_result(task, "preset gpt2", "s", seconds, implementation, device)

    return measure_gpt2


def test_gpt2(measure_gpt2, get_preset_arguments, device):
    flags, dtype = format_flags(get_preset_arguments("gpt2")), get_default_dtype(device)
    measure_gpt2("workloads.run_training", script="train", flags=flags, dtype=dtype)


@pytest.mark.parametrize("batch_size", [64, pytest.param(12, marks=LARGE)], ids="batch{}".format)
def test_gpt2_nanogpt(measure_gpt2, nanogpt, device, is_dry_run, peer_dtype, batch_size):
    """A nanoGPT step has 480 or 512 sequences, so its optimizer runs a quarter as often."""
    shape = dict(layers=12, width=768, heads=12, vocab_size=50257, context=1024)
    shape |= dict(DRY_RUN_PRESET, heads=2) if is_dry_run else {}
    shape |= dict(batch_size=batch_size, grad_accum={12: 40, 64: 8}[batch_size])
    flags = prepare_nanogpt_training(nanogpt, shape, device)
    options = dict(checkout=nanogpt, flags=flags, shape=shape, dtype=peer_dtype, variant=peer_dtype)
    implementation = f"nanoGPT, micro-batch {batch_size}"
    measure_gpt2("peer_workloads.run_nanogpt_training", implementation, **options)


def test_decoding_gpt_fast(measure_decoding, gpt_fast, llama_shape, peer_dtype):
    options = dict(checkout=gpt_fast, shape=llama_shape, dtype=peer_dtype, variant=peer_dtype)
    workload = "peer_workloads.run_gpt_fast_decoding"
    measure_decoding("1B llama, compiled", workload, "gpt-fast", **options)


def test_speedrun_nanogpt(train_nanogpt, shakespeare, is_dry_run, peer_dtype):
    flags = [f"--dtype={peer_dtype}", *(NANOGPT_DRY_RUN_FLAGS.split() if is_dry_run else [])]
    train_nanogpt("speedrun-gpu, seed 0", shakespeare, *flags, variant=peer_dtype)


@pytest.mark.parametrize("preset", ["gpt2", "llama-215m"])
def test_resume(get_preset_arguments, device, preset):
    """Train for 200 steps with the preset's defaults, with a stop and --resume in the middle."""
    flags = [*format_flags(get_preset_arguments(preset)), "--steps", 200, "--device", device]
    flags += ["--eval-every", 250]  # the model overfits this small corpus, and would stop early
    log_path, start_time = Path("run/metrics.jsonl"), time.perf_counter()
    with subprocess.Popen(build_command("train", *flags, "--out", "run")) as process:
        try:
            while process.poll() is None:
                if log_path.exists() and log_path.read_text().count("\n") >= 100:
                    break
                time.sleep(0.02)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    stop_step = len(read_metric("run", "train_loss"))
    result = run_process("train", "--resume", "run")
    assert result.returncode == 0, result.stderr

    losses, seconds = read_metric("run", "train_loss"), time.perf_counter() - start_time
    notes = dict(initial_loss=losses[0], loss=losses[-1], losses=losses, stop_step=stop_step)
    notes["tokens_per_second"] = read_metric("run", "tokens_per_second")[stop_step - 1]
    record_result(
        "200 steps with a resume", f"preset {preset}", "s", [seconds], device=device, **notes
    )
    assert len(losses) == 200 and 100 <= stop_step < 200
    assert mean(losses[:10]) > mean(losses[stop_step - 10 : stop_step]) > mean(losses[-10:])
    assert losses[stop_step] < 1.1 * max(losses[stop_step - 10 : stop_step])
