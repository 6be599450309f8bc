import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from helpers import load_checkpoint, make_addition_records, read_metric, write_records
from pocketlm.modeling.hf_config import from_hf_name, is_transposed
from reference_models import load_reference_model

CHINESE_ANSWERS = {
    "你是谁？": "我是一个小模型。",
    "春风吹过哪里？": "春风吹过小桥。",
    "写一句诗": "山中明月照人归，归来夜已深。",
}


def make_messages(record):
    user, assistant = record["instruction"], record["output"]
    return [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]


def test_the_loss_and_the_gradients_equal_those_of_transformers(
    run_script, trained_runs, architecture
):
    transformers, base = pytest.importorskip("transformers"), trained_runs[architecture]
    records = [{"instruction": f"Say {n}", "output": "the cat " * n + "."} for n in range(1, 7)]
    flags = ["--base", base, "--data", write_records("a.jsonl", records), "--dtype", "float32"]
    # After one step with --beta1 0, the stored first moment is the gradient.
    run_script("finetune_sft", *flags, "--steps", 1, "--beta1", 0, "--clip", 0, "--out", "run")
    state = load_file("run/resume.safetensors")

    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    inputs, labels = [], []
    for messages in map(make_messages, records):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        tokens = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt_length = len(prompt["input_ids"])
        inputs.append(torch.tensor(tokens))
        labels.append(torch.tensor([-100] * prompt_length + tokens[prompt_length:]))
    reference = load_reference_model(base)
    loss = reference(pad_sequence(inputs, True), labels=pad_sequence(labels, True, -100)).loss
    loss.backward()
    assert read_metric("run", "train_loss") == pytest.approx([loss.item()], rel=1e-5)
    for hf_name, weight in reference.named_parameters():
        name = from_hf_name(hf_name)
        expected = weight.grad.T if is_transposed(name) else weight.grad
        assert_close(state[f"mean.{name}"], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("base", ["chinese", "llama"])  # the second has seen no Chinese
def test_the_defaults_learn_three_chinese_records(run_script, trained_runs, base):
    records = [{"instruction": key, "output": value} for key, value in CHINESE_ANSWERS.items()]
    flags = ["--base", trained_runs[base], "--data", write_records("a.jsonl", records)]
    run_script("finetune_sft", *flags, "--out", "run")
    for prompt, answer in CHINESE_ANSWERS.items():
        flags = ["--ckpt", "run", "--instruction", prompt, "--temperature", 0]
        assert run_script("sample", *flags).stdout == answer + "\n"


def test_the_transformers_pipeline_reproduces_the_trained_answers(
    run_script, trained_runs, architecture
):
    transformers, records = pytest.importorskip("transformers"), make_addition_records(3)
    flags = ["--base", trained_runs[architecture], "--data", write_records("a.jsonl", records)]
    run_script("finetune_sft", *flags, "--out", "run")
    pipeline = transformers.pipeline("text-generation", "run", device="cpu")
    for record in records:
        [result] = pipeline(make_messages(record)[:1], do_sample=False, max_new_tokens=8)
        assert result["generated_text"][-1]["content"].strip() == record["output"]


@pytest.mark.parametrize(
    ("architecture", "flags", "expected"),
    [
        ("llama", [], 128),
        ("llama", ["--context", 200], 200),
        ("llama", ["--context", 48], 64),
        ("gpt", ["--context", 200], 64),
    ],
)
def test_only_a_rope_context_is_raised(run_script, trained_runs, architecture, flags, expected):
    path = write_records("a.jsonl", [{"instruction": "Count", "output": "1" * 80}])
    base_flags = ["--base", trained_runs[architecture], "--data", path, "--steps", 1]
    result = run_script("finetune_sft", *base_flags, *flags, "--out", "run")
    assert load_checkpoint("run")[0].config.context == expected
    assert ("truncated" in result.stderr) == (expected == 64)
    assert ("Raising the model's context" in result.stderr) == (expected > 64)


def test_an_adapter_as_the_base_is_merged(run_script, trained_runs):
    flags = ["--data", write_records("a.jsonl", make_addition_records(8)), "--steps", 2]
    flags += ["--dtype", "float32"]
    run_script("finetune_lora", "--base", trained_runs["llama"], *flags, "--lr", 0.01)
    run_script("finetune_sft", "--base", "runs/lora", *flags)
    expected = read_metric("runs/lora", "val_loss")[-1]
    assert read_metric("runs/sft", "val_loss")[0] == pytest.approx(expected, rel=1e-4)
    assert json.loads(Path("runs/sft/config.json").read_text())["model_type"] == "llama"
