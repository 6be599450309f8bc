"""SFT, LoRA, QLoRA and DPO, with 16 examples per step. LoRA has rank 8, alpha 32, dropout 0.1."""

import pytest
import torch

from helpers import SMOLLM, SMOLLM_INSTRUCT, make_addition_records, read_metric, require_pretrained
from inputs import (
    LARGE,
    PEERS,
    SIZES,
    save_random_model,
    split_records,
    write_json_records,
    write_long_records,
)
from pocketlm.evaluate import EvaluateSettings, evaluate

END_TO_END_TASK = "Fine-tuning 1,000 records"
PEFT_WORKLOAD = "peer_workloads.run_peft_training"


@pytest.fixture
def measure_finetuning(measure_workload, device):
    def measure_finetuning(task, case, base, data, *extra_flags, dtype="auto", **options):
        flags = ["--base", base, "--data", data, "--val-share", 0, "--steps", 100, *extra_flags]
        options |= dict(script=f"finetune_{task.lower()}", flags=flags, examples_per_step=16)
        unit = "pairs/s" if task == "DPO" else "examples/s"
        measure_workload(
            task, case, unit, "workloads.run_training", device=device, dtype=dtype, **options
        )

    return measure_finetuning


@pytest.mark.parametrize("architecture", ["gpt", "llama"])
@pytest.mark.parametrize("size", SIZES)
def test_by_size(measure_finetuning, get_random_model, size, architecture):
    data = write_json_records("addition.json", make_addition_records(400))
    measure_finetuning("LoRA", f"{size} {architecture}", get_random_model(architecture, size), data)


@pytest.fixture(params=["gpt2", "SmolLM2-135M", "gpt2, 500 tokens"])
def lora_case(request):
    """Return the case's name, its base model and data, and its round counts."""
    case = request.param
    base = require_pretrained(SMOLLM if "Smol" in case else "gpt2")
    if "500" in case:
        return case, dict(base=base, data=write_long_records(), rounds=2, warmup_rounds=1)
    data = split_records("instructions.json")[0]
    return case, dict(base=base, data=data, rounds=20 if case == "gpt2" else 8)


@PEERS
def test_lora(measure_finetuning, lora_case):
    case, options = lora_case
    measure_finetuning("LoRA", case, **options)


@PEERS
def test_lora_peft(measure_workload, device, lora_case, peer_dtype):
    pytest.importorskip("peft")
    case, options = lora_case
    options |= dict(device=device, dtype=peer_dtype, variant=peer_dtype)
    options["batch_size"] = 16 if device == "cuda" else 4
    measure_workload("LoRA", case, "examples/s", PEFT_WORKLOAD, "PEFT tuned", **options)


@PEERS
def test_lora_peft_tutorial(measure_workload, device):
    """The recipe of most tutorials: float32, and padding to 128 tokens."""
    pytest.importorskip("peft")
    options = dict(base=require_pretrained("gpt2"), data=split_records("instructions.json")[0])
    options |= dict(device=device, dtype="float32", is_tuned=False, rounds=2, warmup_rounds=1)
    measure_workload("LoRA", "gpt2", "examples/s", PEFT_WORKLOAD, "PEFT tutorial", **options)


@PEERS
def test_sft(measure_finetuning):
    data = split_records("instructions.json")[0]
    measure_finetuning("SFT", "SmolLM2-135M", require_pretrained(SMOLLM), data)


@PEERS
@pytest.mark.parametrize("batch_size", [16, 8, 4])
def test_sft_trl(measure_workload, device, peer_dtype, batch_size):
    pytest.importorskip("trl")
    options = dict(base=require_pretrained(SMOLLM), data=split_records("instructions.json")[0])
    options |= dict(device=device, dtype=peer_dtype, batch_size=batch_size)
    options["variant"] = f"{peer_dtype}, micro-batch {batch_size}"
    measure_workload(
        "SFT", "SmolLM2-135M", "examples/s", "peer_workloads.run_trl_sft", "TRL", **options
    )


@PEERS
def test_dpo(measure_finetuning):
    base, data = require_pretrained(SMOLLM_INSTRUCT), split_records("preferences.json", 96)[0]
    measure_finetuning("DPO", "SmolLM2-135M-Instruct", base, data, warmup_rounds=1)


@PEERS
def test_dpo_trl(measure_workload, device, peer_dtype):
    pytest.importorskip("trl")
    base, data = require_pretrained(SMOLLM_INSTRUCT), split_records("preferences.json", 96)[0]
    options = dict(base=base, data=data, device=device, dtype=peer_dtype, variant=peer_dtype)
    workload = "peer_workloads.run_trl_dpo"
    measure_workload(
        "DPO", "SmolLM2-135M-Instruct", "pairs/s", workload, "TRL", warmup_rounds=1, **options
    )


@LARGE
@pytest.mark.parametrize("case", ["gpt2", "SmolLM2-135M", "SmolLM2-135M, nf4"])
def test_whole_lora_run(measure_command, device, case):
    data, val_data = split_records("instructions.json")
    flags = ["--base", require_pretrained(SMOLLM if "Smol" in case else "gpt2"), "--data", data]
    flags += ["--epochs", 1] * ("Smol" in case) + ["--quantize", "nf4"] * ("nf4" in case)
    flags += ["--out", "run"]
    row, _ = measure_command(END_TO_END_TASK, case, "finetune_lora.py", *flags, device=device)
    settings = dict(ckpt="run", data=[val_data], device=device)
    row["loss"] = evaluate(EvaluateSettings(**settings))["loss"]
    if case == "gpt2":
        metrics = evaluate(EvaluateSettings(**settings, generate=True, dtype="auto"))
        row["stopped"] = metrics["stopped"]
        assert row["stopped"] >= 95


@LARGE
@PEERS
def test_whole_peft_run(measure_workload, device, peer_dtype):
    pytest.importorskip("peft")
    if peer_dtype == "float16":
        pytest.skip("AdamW's epsilon underflows in float16, so the loss would be NaN")
    data, val_data = split_records("instructions.json")
    options = dict(base=require_pretrained("gpt2"), data=data, val_data=val_data, steps=188)
    options |= dict(device=device, dtype=peer_dtype, variant=peer_dtype, rounds=1, warmup_rounds=0)
    measure_workload(END_TO_END_TASK, "gpt2", "s", PEFT_WORKLOAD, "PEFT tuned", **options)


@LARGE
def test_whole_dpo_run(measure_command, device):
    data, val_data = split_records("preferences.json")
    flags = ["--base", require_pretrained(SMOLLM_INSTRUCT), "--data", data, "--val-data", val_data]
    command = ["finetune_dpo.py", *flags, "--out", "run"]
    row, _ = measure_command(END_TO_END_TASK, "SmolLM2-135M-Instruct, DPO", *command, device=device)
    row["accuracy"] = read_metric("run", "accuracy")[-1]
    assert row["accuracy"] >= 0.85


@pytest.fixture(scope="module")
def tinyllama(tmp_path_factory):
    """TinyLlama's shape, with random weights."""
    shape = dict(layers=22, width=2048, heads=32, kv_heads=4, mlp_width=5632, context=2048)
    shape |= dict(model="llama", vocab_size=32000, tied_head=False)
    directory = tmp_path_factory.mktemp("tinyllama")
    yield save_random_model(directory, shape, torch.bfloat16, merges=4000)
    (directory / "model.safetensors").unlink()


@LARGE
@pytest.mark.parametrize("weights", ["bfloat16", "nf4"])
def test_memory_at_a_billion_parameters(measure_finetuning, tinyllama, weights):
    data, flags = split_records("instructions.json")[0], ["--quantize", "nf4"] * (weights == "nf4")
    options = dict(dtype="bfloat16", rounds=2, warmup_rounds=1)
    measure_finetuning("LoRA", f"1.1B llama, {weights}", tinyllama, data, *flags, **options)
