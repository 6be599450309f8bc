import json
import math
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import evaluate as evaluate_module
import pocketlm
from helpers import (
    CHINESE_TEXT,
    CPU_FLOAT32,
    load_checkpoint,
    make_addition_records,
    make_text,
    read_metric,
    write_records,
)
from pocketlm.evaluate import EvaluateSettings, compute_text_metrics, evaluate
from pocketlm.sample import Completion
from reference_models import save_reference_model


def get_metrics(run_script, directory, *flags):
    return json.loads(run_script("evaluate", "--ckpt", directory, "--json", *flags).stdout)


@pytest.mark.parametrize("text", ["a", make_text(300) + CHINESE_TEXT], ids=["one token", "long"])
def test_every_token_is_scored_once(run_script, trained_runs, text):
    Path("a.txt").write_text(text, encoding="utf-8")
    model, tokenizer = load_checkpoint(trained_runs["llama"])
    tokens = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text)])
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(64)])
    nats = F.cross_entropy(logits, tokens[1:], reduction="sum").item()
    loss = nats / (len(tokens) - 1)
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(tokens) - 1}
    expected["bits_per_byte"] = nats / math.log(2) / len(text.encode())
    assert get_metrics(run_script, trained_runs["llama"], "--data", "a.txt") == pytest.approx(
        expected, rel=1e-4
    )


def test_a_loaded_model_is_evaluated_instead_of_ckpt(run_script, trained_runs, text_file):
    loaded = *load_checkpoint(trained_runs["gpt"]), CPU_FLOAT32
    metrics = evaluate(EvaluateSettings(ckpt="./missing", data=[str(text_file)]), loaded)
    assert metrics == pytest.approx(
        get_metrics(run_script, trained_runs["gpt"], "--data", text_file)
    )


def test_training_reports_the_same_score(run_script, trained_runs):
    Path("tail.txt").write_text(make_text()[int(len(make_text()) * 0.9) :])
    loss = get_metrics(run_script, trained_runs["gpt"], "--data", "tail.txt")["loss"]
    assert loss == pytest.approx(min(read_metric(trained_runs["gpt"], "val_loss")), rel=0.01)


def test_a_corpus_with_a_prompt_column_is_scored_as_text(
    run_script, run_expecting_error, trained_runs
):
    write_records("a.jsonl", [{"prompt": "Write.", "text": "The cat sees the dog."}])
    Path("a.txt").write_text("The cat sees the dog.")
    flags = ["evaluate", "--ckpt", trained_runs["llama"], "--data"]
    assert "--columns ignore=prompt" in run_expecting_error(*flags, "a.jsonl")
    result = run_script(*flags, "a.jsonl", "--columns", "ignore=prompt")
    assert result.stdout == run_script(*flags, "a.txt").stdout


def test_only_answers_and_their_eos_tokens_are_scored(run_script, trained_runs):
    tokenizer = load_checkpoint(trained_runs["gpt"])[1]
    expected = sum(
        len(tokenizer.encode(" " + record["output"])) + 1 for record in make_addition_records(9)
    )
    data = write_records("a.jsonl", make_addition_records(9))
    assert get_metrics(run_script, trained_runs["gpt"], "--data", data)["tokens"] == expected


def test_generated_answers_are_saved_in_order_and_equal_sampled_ones(
    run_script, run_expecting_error, trained_runs
):
    pytest.importorskip("sacrebleu"), pytest.importorskip("rouge_score")
    records = [{"question": "the cat " * n + "?", "answer": "the dog."} for n in (3, 0, 5, 1)]
    flags = ["--data", write_records("a.jsonl", records), "--generate", "--max-new-tokens", 8]
    assert get_metrics(run_script, trained_runs["llama"], *flags, "--batch-size", 3).keys() >= {
        "bleu",
        "rouge_l",
    }
    saved_rows = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    greedy_flags = ["--ckpt", trained_runs["llama"], "--temperature", 0, "--dtype", "float32"]
    greedy_flags += ["--max-new-tokens", 8]
    for record, row in zip(records, saved_rows, strict=True):
        sampled = run_script("sample", *greedy_flags, "--instruction", record["question"]).stdout
        assert row["answer"] == sampled.strip()
    assert "exists" in run_expecting_error(
        "evaluate", "--ckpt", trained_runs["llama"], *flags, "--out", "a.jsonl"
    )


def test_chinese_is_scored_by_character():
    pytest.importorskip("sacrebleu"), pytest.importorskip("rouge_score")
    assert compute_text_metrics(["春眠不觉晓"], ["春眠不觉晓"]) == pytest.approx(
        dict(exact_match=100, bleu=100, rouge_l=100)
    )
    partial_match_metrics = compute_text_metrics(["春眠不觉冷"], ["春眠不觉晓"])
    assert partial_match_metrics == pytest.approx(
        dict(exact_match=0, bleu=100 * 0.2**0.25, rouge_l=80)
    )
    assert compute_text_metrics(["The cat sat."], ["the cat ran"])["rouge_l"] == pytest.approx(
        200 / 3
    )


def test_a_missing_optional_dependency_is_reported_with_its_install_command(
    run_expecting_error, trained_runs, monkeypatch
):
    for module in "sacrebleu", "gguf", "pyarrow.parquet":
        monkeypatch.setitem(sys.modules, module, None)
    Path("a.parquet").write_bytes(b"PAR1")
    model, records = (
        ["--ckpt", trained_runs["gpt"]],
        write_records("a.jsonl", make_addition_records(2)),
    )
    assert "pip install sacrebleu" in run_expecting_error(
        "evaluate", *model, "--data", records, "--generate"
    )
    assert "pip install pyarrow" in run_expecting_error("evaluate", *model, "--data", "a.parquet")
    assert "pip install gguf" in run_expecting_error("export", *model, "--out", "a.gguf")


@pytest.fixture
def generate_answers(trained_runs):
    pytest.importorskip("sacrebleu"), pytest.importorskip("rouge_score")

    def generate_answers(records, ckpt=trained_runs["llama"], **keywords):
        data = write_records("data.jsonl", records)
        keywords |= {"generate": True, "max_new_tokens": 4}
        return pocketlm.evaluate_model(ckpt=ckpt, data=data, **keywords)

    return generate_answers


def test_concurrent_runs_keep_their_own_answers(generate_answers, monkeypatch):
    def complete_first_run(*arguments):
        monkeypatch.setattr(
            evaluate_module, "complete_prompts", lambda *_: [Completion([], "second")]
        )
        assert generate_answers([{"question": "2?", "answer": "second"}])["exact_match"] == 100
        return [Completion([], "first", finish_reason="stop")]

    monkeypatch.setattr(evaluate_module, "complete_prompts", complete_first_run)
    metrics = generate_answers([{"question": "1?", "answer": "first"}])
    assert metrics["exact_match"] == metrics["stopped"] == 100
    assert json.loads(Path("answers.jsonl").read_text())["answer"] == "first"
    assert json.loads(Path("answers-2.jsonl").read_text())["answer"] == "second"


def test_an_interrupted_run_does_not_block_its_retry(generate_answers):
    records = make_addition_records(2)
    with patch.object(evaluate_module, "complete_prompts", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            generate_answers(records, out="results/answers.jsonl")
    generate_answers(records, out="results/answers.jsonl")
    assert len(Path("results/answers.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("thinking", "generated_text", "reference"),
    [
        (False, "Four.", "Four."),
        (False, "<think>\n\n</think>\n\nFour.", "Four."),
        (True, "<think>\nAdd them.\n</think>\n\nFour.", "Four."),
        (True, "<think>\nAdd them.\n</think>\n\nFour.", "<think>\nCount.\n</think>\n\nFour."),
    ],
)
def test_qwen3_is_scored_on_its_answer_without_the_reasoning(
    generate_answers, tmp_path, monkeypatch, thinking, generated_text, reference
):
    template = Path(pytest.importorskip("trl").__file__).parent / "chat_templates/qwen3.jinja"
    save_reference_model("qwen3", tmp_path / "model")
    source = template.read_text(encoding="utf-8").replace("<|im_end|>", "</s>")
    (tmp_path / "model/chat_template.jinja").write_text(source, encoding="utf-8")
    prompt_texts = []

    def complete_prompts(engine, prompts, *arguments):
        prompt_texts.append(engine.tokenizer.decode(prompts[0]))
        return [Completion([], generated_text)]

    monkeypatch.setattr(evaluate_module, "complete_prompts", complete_prompts)
    records = [{"question": "2 + 2?", "answer": reference}]
    metrics = generate_answers(records, "model", thinking=thinking or None)
    assert metrics["exact_match"] == metrics["rouge_l"] == 100
    assert prompt_texts[0].endswith("assistant\n" if thinking else "<think>\n\n</think>\n\n")
    if reference == "Four.":  # the empty think block belongs to the prompt, so it has no loss
        assert metrics["tokens"] == len(load_checkpoint("model")[1].encode("Four.")) + 1


@pytest.mark.parametrize(
    "record", [{"text": "The cat."}, {"question": "Who?", "choices": ["a", "b"], "answer": 0}]
)
def test_an_overflow_is_an_error_rather_than_nan(run_expecting_error, trained_runs, record):
    path = Path(shutil.copytree(trained_runs["llama"], "model"), "model.safetensors")
    save_file({name: 1e30 * tensor for name, tensor in load_file(path).items()}, path)
    flags = "--data", write_records("a.jsonl", [record]), "--json", "--dtype", "float16"
    assert "not finite" in run_expecting_error("evaluate", "--ckpt", "model", *flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "--data is required"),
        (["--data", "a.txt", "--generate"], "--generate does not apply to a.txt"),
        (["--data", "a.txt", "--shots", 1], "--shots does not apply to a.txt"),
        (["--data", "a.txt", "--shots-data", "a.txt"], "--shots-data needs --shots"),
        (["--data", "a.txt", "--out", "b.jsonl"], "is for the answers of --generate"),
        (["--data", "a.jsonl", "--generate", "--out", "a.txt"], "a.txt exists"),
    ],
)
def test_invalid_flags_are_reported_before_the_model_loads(run_expecting_error, flags, expected):
    Path("a.txt").write_text("The cat.")
    write_records("a.jsonl", make_addition_records(1))
    assert expected in run_expecting_error("evaluate", "--ckpt", "./missing", *flags)
