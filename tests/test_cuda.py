"""Compare the results on a CUDA GPU with those on the CPU, and run each command in 8 GB."""

import gc
import json
import os
from pathlib import Path

import pytest
import torch

import pocketlm
import sample
from helpers import (
    QUICK_FLAGS,
    load_checkpoint,
    make_addition_records,
    make_small_model,
    make_text,
    read_metric,
    write_records,
)
from pocketlm.checkpoint.model import save_model
from pocketlm.device import find_missing_compiler
from pocketlm.generation_config import GenerationConfig
from pocketlm.llama import Llama, LlamaConfig
from pocketlm.modeling.cuda_graphs import CUDAGraphFunction
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.tokenizer import create_tokenizer
from pocketlm.training import acceleration
from pocketlm.training.presets import PRESETS
from pocketlm.training.run import read_stored_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def flags(text_file, architecture):
    flags = [*QUICK_FLAGS, "--data", text_file, "--model", architecture, "--steps", 30]
    return [*flags, "--lr", 0.003, "--dropout", 0]  # at a high learning rate, rounding errors grow


@pytest.fixture
def require_compiler():
    if missing := find_missing_compiler(torch.device("cuda")):
        pytest.skip(f"compiling for CUDA needs {missing}")


@pytest.fixture
def graph_captures(monkeypatch):
    """Record each CUDA graph capture."""
    calls, capture = [], CUDAGraphFunction.capture
    monkeypatch.setattr(CUDAGraphFunction, "capture", lambda *a: calls.append(1) or capture(*a))
    return calls


def assert_same_losses(first, second, tolerance):
    for key in "train_loss", "val_loss":
        assert read_metric(first, key) == pytest.approx(read_metric(second, key), rel=tolerance)


def test_logits_equal_the_cpus(architecture):
    model, tokens = make_small_model(architecture), torch.randint(64, (2, 32))
    expected = model(tokens)
    torch.testing.assert_close(model.cuda()(tokens.cuda()).cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_training_matches_the_cpus(run_script, flags, dtype):
    run_script("train", *flags, "--dtype", "float32", "--out", "cpu")
    run_script("train", *flags, "--dtype", dtype, "--device", "cuda", "--out", "gpu")
    assert_same_losses("gpu", "cpu", 0.01 if dtype == "float32" else 0.1)
    assert bool(read_stored_run(Path("gpu")).scaler) == (dtype == "float16")
    assert read_metric("gpu", "peak_memory_mb")[-1] > 0


@pytest.mark.parametrize("extra_flags", [["--grad-accum", 2], ["--activation-checkpointing"]])
def test_training_in_less_memory_matches_the_cpus(run_script, flags, extra_flags):
    flags += [*extra_flags, "--dtype", "float32"]
    run_script("train", *flags, "--out", "cpu")
    run_script("train", *flags, "--device", "cuda", "--out", "gpu")
    assert_same_losses("gpu", "cpu", 0.01)


def test_a_captured_step_equals_an_eager_one_with_dropout(
    run_script, flags, monkeypatch, graph_captures
):
    flags += ["--device", "cuda", "--dtype", "float32", "--dropout", 0.2, "--eval-every", 7]
    run_script("train", *flags, "--out", "captured")
    capture_count = len(graph_captures)
    monkeypatch.setattr(acceleration, "MAX_CAPTURED_FLOPS", 0)
    run_script("train", *flags, "--out", "eager")
    assert len(graph_captures) == capture_count == 1
    assert_same_losses("captured", "eager", 1e-3)


def test_a_step_does_not_synchronize_with_the_host(run_script, flags, monkeypatch):
    steps = []

    def forbid_synchronization(function, device):
        def run_step(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                steps.append(function(*arguments))
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return steps[-1]

        return run_step

    monkeypatch.setattr(acceleration, "CUDAGraphFunction", forbid_synchronization)
    run_script("train", *flags, "--device", "cuda", "--grad-accum", 2)
    assert len(steps) == 30


def test_compiled_training_matches_eager(run_script, flags, require_compiler):
    run_script("train", *flags, "--device", "cuda", "--no-compile", "--out", "eager")
    run_script("train", *flags, "--device", "cuda", "--compile", "--out", "compiled")
    assert_same_losses("compiled", "eager", 0.05)


def test_a_long_context_matches_the_cpus(run_script, flags):
    """On Hopper GPUs, this selects cuDNN's attention."""
    flags += ["--context", 512, "--width", 128, "--steps", 8]
    run_script("train", *flags, "--dtype", "float32", "--out", "cpu")
    run_script("train", *flags, "--device", "cuda", "--out", "gpu")
    assert_same_losses("gpu", "cpu", 0.05)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_gpu_run_resumes(run_script, run_with_signal, flags, device, dtype):
    flags += ["--device", "cuda", "--dtype", dtype]
    run_script("train", *flags, "--out", "uninterrupted")
    run_with_signal("train", *flags, "--out", "resumed", step=13)
    run_script("train", "--resume", "resumed", "--device", device)
    assert_same_losses("resumed", "uninterrupted", 0.05)


@pytest.mark.parametrize("extra_flags", [[], ["--compile"]], ids=["eager", "compiled"])
def test_greedy_text_equals_the_cpus(run_script, trained_runs, architecture, extra_flags, request):
    if extra_flags:
        request.getfixturevalue("require_compiler")
    flags = ["--ckpt", trained_runs[architecture], "--temperature", 0, "--dtype", "float32"]
    flags += ["--prompt", "The cat", "--max-new-tokens", 80, "--num-samples", 2]
    expected = run_script("sample", *flags, "--device", "cpu").stdout
    assert run_script("sample", *flags, "--device", "cuda", *extra_flags).stdout == expected


def test_sampling_in_a_graph_equals_eager_sampling(trained_runs, architecture, graph_captures):
    model, tokenizer = load_checkpoint(trained_runs[architecture])
    config = GenerationConfig(60, 1.0, top_p=0.95, repetition_penalty=1.2, stop=("bird.",))
    prompts = [tokenizer.encode("The cat sees the dog. "[:length]) for length in range(3, 20)]

    def generate_completions():
        engine = sample.create_engine(model.cuda(), tokenizer)
        engine.set_seed(1)
        return sample.complete_prompts(engine, prompts, config, batch_size=32)

    graph_completions, capture_count, calls = generate_completions(), len(graph_captures), []
    model.register_forward_hook(lambda *_: calls.append(1))  # a hook disables CUDA graphs
    assert (
        generate_completions() == graph_completions
        and len({completion.text for completion in graph_completions}) > 5
    )
    assert 0 < capture_count == len(graph_captures) and len(calls) > 8


def test_decoding_matches_the_cpus_as_the_cache_grows(architecture, trained_runs):
    tokenizer = load_checkpoint(trained_runs[architecture])[1]
    model, prompts = make_small_model(architecture, context=400), [[1, 2, 3], [4]]
    engine = sample.create_engine(model.cuda(), tokenizer)
    sequences = [prompt.copy() for prompt in prompts]
    for index, token in engine.generate(prompts, GenerationConfig(300, 0), set()):
        sequences[index].append(token)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        logits = model.cpu()(torch.tensor([sequence]))[0, len(prompt) - 1 : -1]
        chosen = logits[range(300), sequence[len(prompt) :]]
        torch.testing.assert_close(chosen, logits.amax(dim=-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("extra_flags", [[], ["--dtype", "auto"], ["--quantize", "int8"]])
def test_metrics_equal_the_cpus(run_script, trained_runs, text_file, architecture, extra_flags):
    flags = ["--ckpt", trained_runs[architecture], "--data", text_file, "--json"]
    expected = json.loads(run_script("evaluate", *flags, "--device", "cpu").stdout)
    actual = json.loads(run_script("evaluate", *flags, "--device", "cuda", *extra_flags).stdout)
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("script", "extra_flags"),
    [
        ("finetune_lora", []),
        ("finetune_lora", ["--quantize", "nf4"]),
        ("finetune_lora", ["--compile"]),
        ("finetune_sft", []),
        ("finetune_dpo", []),
        ("finetune_dpo", ["--full"]),
    ],
)
def test_finetuning_matches_the_cpus(run_script, trained_runs, script, extra_flags, request):
    if "--compile" in extra_flags:
        request.getfixturevalue("require_compiler")
    records = make_addition_records(40)
    write_records("a.jsonl", [r | {"chosen": r["output"], "rejected": "No"} for r in records])
    flags = ["--base", trained_runs["llama"], "--data", "a.jsonl", "--steps", 6, "--dropout", 0]
    flags += extra_flags
    run_script(
        script, *flags, "--device", "cpu", "--dtype", "float32", "--no-compile", "--out", "cpu"
    )
    run_script(script, *flags, "--device", "cuda", "--out", "gpu")
    assert_same_losses("gpu", "cpu", 0.05)


@pytest.fixture(params=["default", "8 GB", "8 GB in float16"])
def card_flags(request):
    """Emulate a laptop's GPU or a T4, and return the flags that this needs."""
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))  # which share the GPU
    fraction = 8e9 / total_bytes if "8 GB" in request.param else 1 / worker_count
    torch.cuda.set_per_process_memory_fraction(min(1.0, fraction))
    yield ["--device", "cuda"] + ["--dtype", "float16"] * ("float16" in request.param)
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def base_135m(tmp_path_factory):
    """SmolLM2-135M's shape with random weights, so that no download is needed."""
    directory = tmp_path_factory.mktemp("base")
    shape = dict(layers=30, width=576, heads=9, kv_heads=3, head_size=64, mlp_width=1536)
    with torch.device("cuda"):
        model = Llama(LlamaConfig(vocab_size=49152, context=2048, **shape)).bfloat16()
    save_model(directory, model, create_tokenizer(train_bpe(make_text(), 20)))
    return directory


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_trains_and_samples(run_script, card_flags, preset):
    flags = ["--config", preset, "--steps", 3, "--eval-tokens", 4096, "--no-compile"]
    flags += ["--tokenizer", "bpe", "--vocab-size", 50257] * (preset == "gpt2")  # no download
    run_script("train", *flags, *card_flags)
    assert run_script("sample", "--ckpt", "--num-samples", 2, *card_flags).stdout


@pytest.mark.parametrize(
    "command", ["finetune_lora", "finetune_lora --quantize nf4", "finetune_sft", "finetune_dpo"]
)
def test_each_finetuning_command_fits_examples_of_mixed_lengths(
    run_script, base_135m, card_flags, command
):
    texts = [make_text(110 if index % 8 == 0 else 3, index) for index in range(64)]
    records = [{"prompt": t, "output": t[:99], "chosen": t[:99], "rejected": "No"} for t in texts]
    flags = ["--base", base_135m, "--data", write_records("a.jsonl", records), "--steps", 5]
    run_script(*command.split(), *flags, *card_flags, "--out", "run")
    assert read_metric("run", "val_loss")[-1] < read_metric("run", "val_loss")[0]
    assert run_script("sample", "--ckpt", "--instruction", "Hi", *card_flags).stdout


def test_evaluation_and_batched_sampling_fit(run_script, base_135m, text_file, card_flags):
    records = [
        {"question": make_text(20, index), "choices": [*"wxyz"], "answer": 0, "subject": "animals"}
        for index in range(200)
    ]
    flags = ["--ckpt", base_135m, *card_flags]
    questions = ["--data", write_records("a.jsonl", records), "--shots", 5]
    assert "accuracy" in run_script("evaluate", *flags, *questions).stdout
    assert "perplexity" in run_script("evaluate", *flags, "--data", text_file).stdout
    flags += ["--prompts-file", text_file, "--max-new-tokens", 20, "--quantize", "int8"]
    assert run_script("sample", *flags).stdout.count("finish_reason") == 400


def test_the_api_scores_and_trains_a_loaded_model(trained_runs):
    model, reference = (
        pocketlm.load_model(trained_runs["llama"], device=d) for d in ("cuda", "cpu")
    )
    assert model.score("The", " cat") == pytest.approx(reference.score("The", " cat"), abs=0.1)
    before = model.complete("The", temperature=0, max_new_tokens=30)
    model.module(torch.tensor([[1, 2]], device="cuda")).square().sum().backward()
    torch.optim.SGD(model.module.parameters(), lr=0.1).step()
    assert model.complete("The", temperature=0, max_new_tokens=30)[0].text != before[0].text
