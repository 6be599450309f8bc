import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from torch.testing import assert_close

import pocketlm
from finetune_lora import add_lora
from helpers import (
    CHINESE_TEXT,
    QUICK_FLAGS,
    SMOLLM,
    compute_token_losses,
    load_checkpoint,
    make_addition_records,
    make_small_model,
    randomize_weights,
    read_metric,
    require_pretrained,
    write_records,
)
from pocketlm.data.batch import pack_examples, split_into_rows
from pocketlm.data.records import split_train_validation
from pocketlm.data.sft import Example, TokenizedSequence
from pocketlm.device import DeviceConfig
from pocketlm.errors import UserError
from pocketlm.modeling import kernels
from pocketlm.modeling.quantization import NF4Linear
from pocketlm.storage import hash_text
from reference_models import load_reference_model

TOKENS = torch.arange(40, 60)[None]
DETERMINISTIC_FLAGS = ["--dropout", 0, "--dtype", "float32"]


def make_random_examples(count):
    """The examples use only two token ids, so that many prompts share a prefix."""
    generator, examples = random.Random(0), []
    for _ in range(count):
        prompt_length, answer_length = generator.randint(1, 8), generator.randint(1, 5)
        tokens = generator.choices([3, 4], k=prompt_length + answer_length)
        loss_mask = [0] * prompt_length + [1] * answer_length
        examples.append(Example([TokenizedSequence.from_lists(tokens, loss_mask)]))
    return examples


def compute_packed_losses(model, batch):
    return compute_token_losses(model, batch)


def compute_unpacked_losses(forward, examples):
    losses = []
    for [sequence] in (example.sequences for example in examples):
        tokens = torch.tensor(sequence.tokens).long()
        all_losses = F.cross_entropy(forward(tokens[None, :-1])[0], tokens[1:], reduction="none")
        losses.append(all_losses[torch.tensor([*sequence.loss_mask[1:]]).bool()])
    return torch.cat(losses)


def compute_checkpoint_logits(name):
    return load_checkpoint(name)[0](TOKENS)


def make_peft_model(base, **overrides):
    peft = pytest.importorskip("peft")
    reference = load_reference_model(base)
    config = dict(r=8, lora_alpha=32, target_modules="all-linear") | overrides
    is_gpt = reference.config.model_type == "gpt2"
    torch.manual_seed(0)
    model = peft.get_peft_model(reference, peft.LoraConfig(fan_in_fan_out=is_gpt, **config))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    return model.eval()


@pytest.fixture
def run_lora(run_script):
    def run_lora(base, *extra_flags, out="adapter", records=make_addition_records(30)):
        flags = ["--data", write_records("a.jsonl", records), "--steps", 3, "--lr", 3e-3]
        return run_script("finetune_lora", "--base", base, *flags, "--out", out, *extra_flags)

    return run_lora


@pytest.fixture(params=["gpt", "llama", "gpt2", SMOLLM])
def base(request, trained_runs):
    pytest.importorskip("peft")
    return str(trained_runs.get(request.param) or require_pretrained(request.param))


@pytest.mark.parametrize("use_buckets", [False, True])
@pytest.mark.parametrize("kernel", [F.scaled_dot_product_attention, kernels.attend_cuda])
@pytest.mark.parametrize("example_count", [1, 30])
def test_packed_examples_equal_separate_ones(architecture, use_buckets, kernel, example_count):
    """`attend_cuda` calls `attend_packed` for a packed row, and also runs on a CPU."""
    model, examples = make_small_model(architecture), make_random_examples(example_count)
    expected = compute_unpacked_losses(model, examples)
    kernels.set_attention_kernel(model, kernel)
    actual = compute_packed_losses(model, pack_examples(examples, use_buckets))
    assert_close(actual[: len(expected)], expected, atol=1e-5, rtol=0)
    assert not actual[len(expected) :].any()  # the padding
    weights = list(model.parameters())
    assert_close(
        *(torch.autograd.grad(x.sum() / len(expected), weights) for x in (actual, expected))
    )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_packed_attention_honors_an_edited_mask(is_in_place, is_compiled, monkeypatch):
    monkeypatch.setattr(kernels, "is_reference_architecture", lambda config: False)
    model, cuda = make_small_model("llama"), DeviceConfig(torch.device("cuda"), torch.float32)
    kernels.optimize_for_training(model, cuda, is_compiled)

    def attend_to_self(heads, mask):
        mask = mask if is_in_place else mask.clone()
        mask.logical_and_(torch.eye(mask.shape[-1], dtype=torch.bool))
        return model.layers[0].self_attn.attention_kernel(heads, heads, heads, mask)

    attend = torch.compile(attend_to_self, backend="eager") if is_compiled else attend_to_self
    mask = pack_examples(make_random_examples(5)).packing.build_mask()
    heads = torch.randn(1, 2, mask.shape[-1], 8)
    assert_close(attend(heads, mask), heads)


def test_a_packed_row_stores_common_prefixes_once():
    examples = make_random_examples(30)
    token_count = sum(len(example.sequences[0].tokens) - 1 for example in examples)
    assert pack_examples(examples).tokens.numel() < token_count


def test_rows_contain_every_example_once():
    examples = make_random_examples(50)
    rows = split_into_rows(examples, 40)
    assert sorted(id(example) for row in rows for example in row) == sorted(map(id, examples))
    assert len(rows) > 3 and max(pack_examples(row).tokens.numel() for row in rows) <= 64


def test_the_validation_split_ignores_order_and_keeps_duplicates_together():
    items = list(range(200))
    hashes = [hash_text(str(item % 100)) for item in items]
    training, validation = split_train_validation(items, hashes, 0.1)
    _, reversed_validation = split_train_validation(items[::-1], hashes[::-1], 0.1)
    assert len(validation) == 20 and set(validation) == set(reversed_validation)
    assert not {item % 100 for item in validation} & {item % 100 for item in training}


def test_peft_loads_our_adapter(run_lora, base):
    run_lora(base, "--steps", 1, "--batch-size", 2, "--lr", 1e-3)
    peft = pytest.importorskip("peft")
    reference = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    logits = compute_checkpoint_logits("adapter")
    assert_close(logits, reference(TOKENS).logits, atol=1e-3, rtol=0)
    assert (logits - compute_checkpoint_logits(base)).abs().max() > 0.01


def test_we_load_pefts_adapter_and_match_its_loss_and_gradients(base):
    reference = make_peft_model(base)
    reference.save_pretrained("adapter")
    assert_close(compute_checkpoint_logits("adapter"), reference(TOKENS).logits, atol=1e-3, rtol=0)

    model, _ = load_checkpoint(base)
    layers = add_lora(model, targets=(), rank=8, alpha=32, dropout=0)
    peft_layers = [layer for layer in reference.modules() if hasattr(layer, "lora_A")]
    pairs = []
    for layer, peft_layer in zip(layers.values(), peft_layers, strict=True):
        pairs.append((layer.a, peft_layer.lora_A.default.weight))
        pairs.append((layer.b, peft_layer.lora_B.default.weight))
    for weight, peft_weight in pairs:
        weight.data.copy_(peft_weight)
    examples = make_random_examples(3)
    loss = compute_packed_losses(model, pack_examples(examples)).mean()
    expected = compute_unpacked_losses(lambda tokens: reference(tokens).logits, examples).mean()
    (loss + expected).backward()
    assert_close(loss, expected, atol=1e-4, rtol=0)
    for weight, peft_weight in pairs:  # on SmolLM2, PEFT's own float32 error is 0.1%
        assert (weight.grad - peft_weight.grad).norm() < 0.01 * peft_weight.grad.norm()
    assert sum(weight.grad is not None for weight in model.parameters()) == len(pairs)


def test_rank_stabilized_adapters(trained_runs):
    reference = make_peft_model(trained_runs["llama"], use_rslora=True, target_modules=["q_proj"])
    reference.save_pretrained("adapter")
    assert_close(compute_checkpoint_logits("adapter"), reference(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
    ],
)
def test_unsupported_options_are_rejected_by_name(
    run_lora, run_expecting_error, trained_runs, change
):
    run_lora(trained_runs["llama"], "--steps", 1)
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert next(iter(change)) in run_expecting_error("sample", "--ckpt", "adapter")


def test_targets_and_keys_that_match_nothing_are_errors(
    run_lora, run_expecting_error, trained_runs
):
    run_lora(trained_runs["llama"], "--targets", "q_proj,v_proj")
    weights = load_file("adapter/adapter_model.safetensors")
    assert len(weights) == 8
    for target in "c_attn", "lm_head", "proj":
        flags = ["--base", trained_runs["llama"], "--data", "a.jsonl", "--targets", target]
        assert "choose from" in run_expecting_error("finetune_lora", *flags)
    for name in "query", "q_proj.lora":
        renamed = {key.replace("q_proj", name): tensor.clone() for key, tensor in weights.items()}
        save_file(renamed, "adapter/adapter_model.safetensors")
        assert name in run_expecting_error("sample", "--ckpt", "adapter")
    head = {f"base_model.model.lm_head.lora_{factor}.weight": torch.ones(8, 8) for factor in "AB"}
    save_file(head, "adapter/adapter_model.safetensors")
    assert "lm_head" in run_expecting_error("sample", "--ckpt", "adapter")


def test_a_shared_matrix_is_not_adapted_as_it_cannot_be_merged():
    model = make_small_model("llama")
    model.layers[1].mlp.up_proj.weight = model.layers[0].mlp.up_proj.weight
    with pytest.raises(UserError, match="--targets up_proj"):
        add_lora(model, ["up_proj"], rank=2, alpha=2, dropout=0)
    assert len(add_lora(model, (), rank=2, alpha=2, dropout=0)) == 12  # of 14


def test_the_defaults_reproduce_three_chinese_examples_and_stop(run_script):
    answers = {"春风": "吹过小桥。", "明月": "照人归，夜已深。", "秋雨": "落在窗前"}
    records = [{"question": key, "answer": value} for key, value in answers.items()]
    text = "<|endoftext|> ".join(CHINESE_TEXT * 9) + CHINESE_TEXT * 9
    Path("a.txt").write_text(text, encoding="utf-8")
    flags = [*QUICK_FLAGS, "--layers", 2, "--width", 64, "--steps", 60, "--tokenizer", "char"]
    run_script("train", *flags, "--data", "a.txt", "--out", "base")
    flags = ["--base", "base", "--data", write_records("a.jsonl", records), "--out", "adapter"]
    result = run_script("finetune_lora", *flags)
    assert "finetune_sft.py" in result.stderr  # the suggestion for a small base model
    assert (
        "Output:[[ 吹过小桥。<|endoftext|>]]" in result.stderr and " parameters (" in result.stderr
    )
    run_script("export", "--ckpt", "adapter", "--out", "merged")
    for directory in "adapter", "merged":
        for prompt, answer in answers.items():
            flags = ["--ckpt", directory, "--instruction", prompt, "--temperature", 0]
            assert run_script("sample", *flags).stdout == answer + "\n"


def test_long_examples_are_counted(run_lora, trained_runs):
    records = make_addition_records(3) + [
        {"instruction": "word " * 99, "output": "a"},
        {"instruction": "a", "output": "word " * 99},
        {"text": "Plain text trains too."},
    ]
    result = run_lora(trained_runs["gpt"], records=records)
    prefix = "1 of 6 examples exceed the model's context of 64 tokens and are"
    assert f"{prefix} truncated (first: a.jsonl line 5)" in result.stderr
    assert f"{prefix} dropped" in result.stderr


def test_accumulation_weights_unequal_batches_by_their_tokens(run_lora, trained_runs):
    records = [{"instruction": f"Say {n}", "output": "the cat " * n} for n in range(1, 9)]
    flags = [trained_runs["llama"], *DETERMINISTIC_FLAGS]
    run_lora(*flags, "--batch-size", 8, out="one", records=records)
    run_lora(*flags, "--batch-size", 2, "--grad-accum", 4, out="four", records=records)
    for key in "train_loss", "grad_norm":
        assert read_metric("one", key) == pytest.approx(read_metric("four", key), rel=1e-4)


def test_the_saved_adapter_reproduces_its_validation_loss_and_continues_training(
    run_lora, run_script, run_expecting_error, trained_runs, architecture
):
    """Equal losses imply that the base is frozen, and that merging equals the LoRA forward pass."""
    validation_file = write_records("val.jsonl", make_addition_records(5))
    flags = ["--val-data", validation_file, "--dtype", "float32"]
    run_lora(trained_runs[architecture], *flags, "--alpha", 20, "--rank", 4)
    result = run_script("evaluate", "--ckpt", "adapter", "--data", validation_file, "--json")
    expected = json.loads(result.stdout)["loss"]
    run_lora("adapter", *flags, "--lr", 1e-12, out="further")
    assert read_metric("adapter", "val_loss")[1:] == pytest.approx([expected], rel=1e-4)
    assert read_metric("further", "val_loss") == pytest.approx([expected] * 2, rel=1e-4)
    flags = ["--base", "adapter", "--data", "a.jsonl", "--rank", 2]
    assert "omit --rank" in run_expecting_error("finetune_lora", *flags)


def test_an_adapter_finds_its_base_and_detects_a_change(
    run_lora, run_expecting_error, trained_runs, monkeypatch
):
    shutil.copytree(trained_runs["llama"], "project/base")
    run_lora("project/base", out="project/adapter")
    expected = compute_checkpoint_logits("project/adapter")
    monkeypatch.chdir(Path("project").rename("moved"))
    weights = load_file("base/model.safetensors", backend="pread")
    Path("base/model.safetensors").touch()
    assert torch.equal(compute_checkpoint_logits("adapter"), expected)
    weights["model.norm.weight"][0] += 1
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    assert "has changed" in run_expecting_error("sample", "--ckpt", "adapter")
    shutil.rmtree("base")
    assert "is missing" in run_expecting_error("sample", "--ckpt", "adapter")


def test_merging_into_bfloat16_rounds_once(run_lora, trained_runs):
    """Stochastic rounding selects one of the two neighbors of the float32 sum."""
    run_lora(trained_runs["llama"])
    rounded = load_checkpoint("adapter", DeviceConfig(torch.device("cpu"), torch.bfloat16))[0]
    for name, exact in load_checkpoint("adapter")[0].state_dict().items():
        truncated_bits = exact.view(torch.int32) >> 16
        offsets = rounded.state_dict()[name].view(torch.int16) - truncated_bits
        assert set(offsets.unique().tolist()) <= {0, 1}


@pytest.mark.parametrize("shape", [(96, 128), (5, 30)])
def test_nf4_agrees_with_bitsandbytes(shape):
    oracle = pytest.importorskip("bitsandbytes.functional")
    torch.manual_seed(0)
    weight = torch.randn(shape)
    expected = oracle.dequantize_4bit(*oracle.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert_close(NF4Linear(weight, None).dequantize(torch.float32), expected, atol=1e-5, rtol=0)


def test_nf4_has_the_right_gradient_and_saves_no_weights_for_it():
    linear = randomize_weights(torch.nn.Linear(64, 96))
    layer = NF4Linear(linear.weight.data, linear.bias)
    inputs, saved_tensors = torch.randn(5, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        actual = layer(inputs)
    expected = F.linear(inputs, layer.dequantize(torch.float32), linear.bias)
    assert not saved_tensors and layer.codes.numel() == 64 * 96 // 2
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (actual, expected)))


def test_qlora_losses_are_close_to_lora_losses(run_lora, trained_runs, architecture):
    run_lora(trained_runs[architecture], "--steps", 10, out="lora")
    run_lora(trained_runs[architecture], "--steps", 10, "--quantize", "nf4", out="qlora")
    expected = read_metric("lora", "val_loss")
    assert read_metric("qlora", "val_loss") == pytest.approx(expected, rel=0.1)
    lora, qlora = read_metric("lora", "train_loss"), read_metric("qlora", "train_loss")
    assert qlora[0] - qlora[-1] > 0.8 * (lora[0] - lora[-1]) > 0.3


def test_a_qlora_adapter_is_evaluated_and_exported_as_it_was_validated(trained_runs):
    records = make_addition_records(24)
    result = pocketlm.finetune_model(
        base=trained_runs["llama"],
        records=records[:16],
        val_records=records[16:],
        quantize="nf4",
        steps=8,
        device="cpu",
        dtype="float32",
    )
    adapter = result.output_directory
    for ckpt in adapter, pocketlm.export_model(ckpt=adapter, out="merged"):
        loss = pocketlm.evaluate_model(ckpt=ckpt, records=records[16:])["loss"]
        assert loss == pytest.approx(result.best_validation_loss, rel=1e-4)


def test_one_long_example_does_not_pad_a_row_of_short_ones_beyond_the_limit():
    sequences = [[index] * (900 if index == 0 else 40) for index in range(200)]
    examples = [
        Example([TokenizedSequence.from_lists(s, [0] + [1] * (len(s) - 1))]) for s in sequences
    ]
    rows = split_into_rows(examples, 16384)
    assert sum(map(len, rows)) == 200 and len(rows) < 6
    for batch in map(pack_examples, rows):
        assert batch.packing.unpack_index.numel() <= 16384 or batch.tokens.numel() <= 2048


@pytest.mark.parametrize(("lengths", "is_packed"), [([100] * 8, True), ([400] + [3] * 40, False)])
def test_cuda_attention_unpacks_a_row_only_if_that_takes_less_memory(
    lengths, is_packed, monkeypatch
):
    sequences = [
        TokenizedSequence.from_lists([i] * n, [0] + [1] * (n - 1)) for i, n in enumerate(lengths)
    ]
    mask, calls = pack_examples([Example(sequences)]).packing.build_mask(), []
    monkeypatch.setattr(kernels, "attend_packed", lambda *_, **__: calls.append(1))
    kernels.attend_cuda(*torch.randn(3, 1, 2, mask.shape[-1], 8), mask)
    assert bool(calls) == is_packed
