"""Prefill and decoding with sampling, batch generation, and multiple-choice scoring."""

import json
import subprocess
import time
from pathlib import Path

import pytest
import torch

from harness import record_result
from helpers import SMOLLM, SMOLLM_INSTRUCT, require_data_file, require_pretrained, run_process
from inputs import LARGE, PEERS, SIZES, get_short_name, make_passage_prompts, split_records
from pocketlm.device import find_missing_compiler
from pocketlm.evaluate import EvaluateSettings, evaluate

SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
TASKS = {
    "Decoding": dict(prompt_length=8, new_tokens=128),
    "Prefill": dict(prompt_length=512, new_tokens=1),
    "Decoding 16 at once": dict(prompt_length=8, new_tokens=32, batch_size=16),
    "Decoding at 2,000 tokens": dict(prompt_length=2000, new_tokens=32, reuse_prefill=True),
}
VARIANTS = {
    "": {},
    ", float32": dict(dtype="float32"),
    ", int8": dict(quantize="int8"),
    ", no cache": dict(use_cache=False),
}
MODELS = pytest.mark.parametrize("name", ["gpt2", SMOLLM], ids=get_short_name)
MODELS_AND_TASKS = pytest.mark.parametrize(
    ("name", "task"),
    [
        *(("gpt2", task) for task in TASKS if "2,000" not in task),  # its context is 1,024
        *((SMOLLM, task) for task in TASKS),
        (SMOLLM_360M, "Decoding"),
        (SMOLLM_360M, "Prefill"),
    ],
    ids=get_short_name,
)


def require_compiler(device):
    if missing := find_missing_compiler(torch.device(device)):
        pytest.skip(f"needs {missing}")


@pytest.fixture
def measure_generation(measure_workload, device):
    def measure_generation(task, case, implementation="pocketlm", **options):
        workload = "workloads.run_generation"
        if implementation == "transformers":
            workload = "peer_workloads.run_transformers_generation"
        options |= TASKS[task] | dict(device=device, rounds=3, warmup_rounds=1)
        return measure_workload(task, case, "tokens/s", workload, implementation, **options)

    return measure_generation


@pytest.mark.parametrize(
    ("task", "variant"), [("Prefill", ""), *(("Decoding", variant) for variant in VARIANTS)]
)
@pytest.mark.parametrize("architecture", ["gpt", "llama"])
@pytest.mark.parametrize("size", SIZES)
def test_by_size(measure_generation, get_random_model, size, architecture, task, variant):
    ckpt = get_random_model(architecture, size)
    measure_generation(task, f"{size} {architecture}{variant}", ckpt=ckpt, **VARIANTS[variant])


@pytest.mark.parametrize("name", ["1M llama", pytest.param(SMOLLM, marks=PEERS, id="SmolLM2")])
def test_compiled(measure_generation, get_random_model, device, name):
    require_compiler(device)
    ckpt = require_pretrained(name) if name == SMOLLM else get_random_model("llama", "1M")
    case = f"{get_short_name(name)}, int8, compiled"
    measure_generation("Decoding", case, ckpt=ckpt, quantize="int8", compile=True)


@PEERS
@MODELS_AND_TASKS
def test_pretrained(measure_generation, name, task):
    measure_generation(task, get_short_name(name), ckpt=require_pretrained(name))


@PEERS
@MODELS_AND_TASKS
def test_pretrained_transformers(measure_generation, name, task, peer_dtype):
    pytest.importorskip("transformers")
    options = dict(ckpt=require_pretrained(name), dtype=peer_dtype, variant=peer_dtype)
    measure_generation(task, get_short_name(name), "transformers", **options)


@PEERS
@MODELS
def test_pretrained_in_int8(measure_generation, shakespeare, device, name):
    case = f"{get_short_name(name)}, int8"
    row = measure_generation("Decoding", case, ckpt=require_pretrained(name), quantize="int8")
    Path("text.txt").write_text(shakespeare.read_text()[-12_000:])
    settings = dict(ckpt=name, data=["text.txt"], device=device)
    reference = evaluate(EvaluateSettings(**settings))
    quantized = evaluate(EvaluateSettings(**settings, quantize="int8", dtype="auto"))
    row["perplexity_change"] = quantized["perplexity"] / reference["perplexity"] - 1
    assert abs(row["perplexity_change"]) < 0.02


@PEERS
@MODELS
def test_start_to_first_token(measure_command, monkeypatch, name):
    flags = ["--ckpt", require_pretrained(name), "--prompt", "Hello", "--max-new-tokens", 1]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    measure_command("Start to first token", get_short_name(name), "sample.py", *flags, rounds=3)


@PEERS
@MODELS
def test_start_to_first_token_transformers(measure_command, monkeypatch, name, peer_dtype):
    pytest.importorskip("transformers")
    command = ["bench/peer_workloads.py", require_pretrained(name), peer_dtype]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or its time would include network requests
    options = dict(implementation="transformers", variant=peer_dtype, rounds=3)
    measure_command("Start to first token", get_short_name(name), *command, **options)


@PEERS
def test_second_compiled_start(measure_command, device):
    """The first start fills the compile cache. Each process decodes 8 tokens."""
    require_compiler(device)
    flags = ["--ckpt", require_pretrained(SMOLLM), "--prompt", "Hello", "--max-new-tokens", 8]
    flags += ["--temperature", 0, "--quantize", "int8", "--compile"]
    task, start_time = "Start with --compile", time.perf_counter()
    run_process("sample", *flags, "--device", device, check=True)
    seconds = time.perf_counter() - start_time
    record_result(task, "SmolLM2-135M, int8, first start", "s", [seconds], device=device)
    measure_command(task, "SmolLM2-135M, int8, second start", "sample.py", *flags, device=device)


SLIDING_CONTEXT_CASE = "Decoding", "1M gpt, 500 tokens in a context of 64", "tokens/s"


def test_sliding_context(measure_workload, get_random_model, device):
    options = dict(ckpt=get_random_model("gpt", "1M", 64), prompt_length=1, new_tokens=500)
    measure_workload(*SLIDING_CONTEXT_CASE, "workloads.run_generation", device=device, **options)


def test_sliding_context_nanogpt(measure_workload, nanogpt, device, peer_dtype):
    options = dict(checkout=nanogpt, device=device, dtype=peer_dtype, variant=peer_dtype)
    workload = "peer_workloads.run_nanogpt_sampling"
    measure_workload(*SLIDING_CONTEXT_CASE, workload, "nanoGPT", new_tokens=500, **options)


@pytest.fixture
def measure_prompts(measure_workload, device):
    def measure_prompts(workload, implementation="pocketlm", **options):
        data = split_records("instructions.json", 200)[0]
        options |= dict(ckpt=require_pretrained(SMOLLM_INSTRUCT), data=data, new_tokens=64)
        options |= dict(device=device, rounds=1, warmup_rounds=1)
        case = "SmolLM2-135M-Instruct, 200 prompts"
        measure_workload("Batch generation", case, "s", workload, implementation, **options)

    return measure_prompts


@PEERS
def test_prompts(measure_prompts):
    measure_prompts("workloads.run_batch_generation")


@PEERS
@pytest.mark.parametrize(
    "batch_size", [100, 50, *(pytest.param(n, marks=LARGE) for n in (25, 200))]
)
def test_prompts_transformers(measure_prompts, peer_dtype, batch_size):
    pytest.importorskip("transformers")
    options = dict(dtype=peer_dtype, batch_size=batch_size)
    options["variant"] = f"{peer_dtype}, batch size {batch_size}"
    measure_prompts("peer_workloads.run_transformers_batch_generation", "transformers", **options)


@pytest.fixture(params=[SMOLLM_INSTRUCT, SMOLLM_360M], ids=get_short_name)
def measure_answers(request, measure_workload, device):
    def measure_answers(workload, implementation="pocketlm", **options):
        options |= dict(ckpt=require_pretrained(request.param), prompts=make_passage_prompts())
        options |= dict(new_tokens=96, device=device, rounds=8, warmup_rounds=1)
        case = f"{get_short_name(request.param)}, from a passage"
        measure_workload("Answering", case, "s", workload, implementation, **options)

    return measure_answers


@PEERS
@pytest.mark.parametrize("speculate", [True, False])
def test_answers(measure_answers, speculate):
    implementation = "pocketlm" if speculate else "pocketlm, --no-speculate"
    measure_answers("workloads.run_answers", implementation, temperature=0, speculate=speculate)


@PEERS
@pytest.mark.parametrize("draft_length", [5, 10, None])
def test_answers_transformers(measure_answers, peer_dtype, draft_length):
    pytest.importorskip("transformers")
    options = dict(dtype=peer_dtype, draft_length=draft_length)
    options["variant"] = f"{peer_dtype}, prompt lookup {draft_length}"
    measure_answers("peer_workloads.run_transformers_answers", "transformers", **options)


@pytest.fixture
def measure_questions(measure_workload, device):
    def measure_questions(name, workload, implementation="pocketlm", **options):
        lines = require_data_file("arc_easy.jsonl").read_bytes().splitlines(keepends=True)
        Path("questions.jsonl").write_bytes(b"".join(lines[:200]))
        options |= dict(ckpt=require_pretrained(name), data="questions.jsonl", device=device)
        case = f"{get_short_name(name)}, 200 questions of ARC-Easy"
        options |= dict(rounds=1, warmup_rounds=1)
        measure_workload("Multiple choice", case, "s", workload, implementation, **options)

    return measure_questions


@PEERS
@MODELS
def test_multiple_choice(measure_questions, name):
    measure_questions(name, "workloads.run_multiple_choice")


@PEERS
@MODELS
@pytest.mark.parametrize("batch_size", [16, *(pytest.param(n, marks=LARGE) for n in (4, 64))])
def test_multiple_choice_lm_eval(measure_questions, name, peer_dtype, batch_size):
    pytest.importorskip("lm_eval")
    options = dict(dtype=peer_dtype, batch_size=batch_size)
    options["variant"] = f"{peer_dtype}, batch size {batch_size}"
    measure_questions(name, "peer_workloads.run_lm_eval", "lm-evaluation-harness", **options)


@PEERS
def test_llama_cpp(pytestconfig):
    if not (program := pytestconfig.getoption("llama_bench")):
        pytest.skip("needs --llama-bench=FILE, from a llama.cpp that was built for this CPU")
    pytest.importorskip("gguf")
    flags = ["--ckpt", require_pretrained(SMOLLM), "--out", "model.gguf", "--quantize", "q8_0"]
    run_process("export", *flags, check=True)
    program = pytestconfig.invocation_params.dir / program
    flags = ["-m", "model.gguf", "-t", str(torch.get_num_threads()), "-ngl", "0", "-o", "json"]
    prefill, decoding = json.loads(subprocess.check_output([program, *flags]))
    name, peer = get_short_name(SMOLLM), "llama.cpp Q8_0"
    record_result("Prefill", name, "tokens/s", prefill["samples_ts"], peer)
    record_result("Decoding", f"{name}, int8, compiled", "tokens/s", decoding["samples_ts"], peer)
