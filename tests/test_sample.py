import io
import itertools
import json
import math
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pocketlm
import sample
from helpers import (
    CHINESE_TEXT,
    load_checkpoint,
    make_small_model,
    make_text,
    require_pretrained,
    run_process,
    write_records,
)
from pocketlm.checkpoint.model import save_model
from pocketlm.engine import KVCache, PromptLookup
from pocketlm.generation_config import GenerationConfig
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.tokenizer import create_tokenizer
from reference_models import load_reference_model
from sample import Completion, complete_prompts, create_engine, sample_next_tokens, stream_text

BYTE_TOKENIZER = create_tokenizer(train_bpe("", 0))
GREEDY_CONFIG = GenerationConfig(max_new_tokens=20, temperature=0)
GREEDY_FLAGS = ["--temperature", 0, "--max-new-tokens", 12, "--dtype", "float32", "--device", "cpu"]


def generate_tokens(model, prompts, config=GREEDY_CONFIG):
    """Return the engine's tokens for each prompt, without any EOS token."""
    rows = [[] for _ in prompts]
    for index, token in create_engine(model, BYTE_TOKENIZER).generate(prompts, config, set()):
        rows[index] += [token] if token != BYTE_TOKENIZER.eos_token_id else []
    return rows


def generate_without_cache(model, prompt, count):
    window, result = list(prompt), []
    for _ in range(count):
        window = window if len(window) <= 32 else window[-24:]
        result.append(int(model(torch.tensor([window]))[0, -1].argmax()))
        window.append(result[-1])
    return result


def record_input_shapes(model):
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def make_scripted_engine(tokens):
    """Return an engine whose model continues a one-token prompt with `tokens`, and then EOS."""
    model = make_small_model("llama", BYTE_TOKENIZER.vocab_size)
    targets = torch.tensor([*tokens, BYTE_TOKENIZER.eos_token_id])

    def force_target(_, inputs, logits):
        return logits.scatter(-1, targets[inputs[1][:, -1:, None]], 1000)

    model.register_forward_hook(force_target)
    return create_engine(model, BYTE_TOKENIZER)


@pytest.fixture(scope="module")
def random_checkpoint(tmp_path_factory):
    """Its output depends on every token of the prompt, and consists of lowercase letters."""
    directory = tmp_path_factory.mktemp("random")
    model = make_small_model("gpt", BYTE_TOKENIZER.vocab_size, context=256, tied_head=False)
    is_letter = torch.zeros(BYTE_TOKENIZER.vocab_size)
    is_letter[BYTE_TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")] = 1
    with torch.no_grad():
        model.lm_head.weight *= is_letter[:, None]
        for block in model.h:
            block.attn.c_attn.weight *= 4
    save_model(directory, model, BYTE_TOKENIZER)
    return directory


def test_cached_decoding_equals_uncached_in_a_ragged_batch_and_past_the_context(architecture):
    model = make_small_model(architecture, BYTE_TOKENIZER.vocab_size - 1)  # without the EOS token
    prompts = [[5], [1, 2, 3, 4, 5, 6], list(range(50))]
    expected = [generate_without_cache(model, prompt, 80) for prompt in prompts]
    assert generate_tokens(model, prompts, GenerationConfig(80, 0)) == expected
    for prompt, tokens in zip(prompts, expected, strict=True):
        arguments = model, BYTE_TOKENIZER, prompt, GenerationConfig(80, 0), torch.Generator()
        assert list(sample.generate(*arguments)) == tokens


@torch.no_grad()
def test_prefill_processes_only_the_uncached_tokens(architecture):
    model = make_small_model(architecture, context=200)
    sequences = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 9, 9], [1, 2], [1, 2] + [7] * 99]
    expected = [model(torch.tensor([sequence]))[:, -1] for sequence in sequences]
    cache, shapes = KVCache(model, 1), record_input_shapes(model)
    actual = [
        create_engine(model, BYTE_TOKENIZER).prefill_uncached(cache, [sequence])
        for sequence in sequences
    ]
    assert_close(actual, expected, atol=1e-5, rtol=0)
    assert [length for _, length in shapes] == [3, 2, 2, 1, 99]


def sample_after_token(logits, previous_token, config):
    previous_tokens = torch.full((len(logits), 2), previous_token)
    generator = torch.Generator().manual_seed(0)
    return sample_next_tokens(logits, previous_tokens, config, generator).flatten().tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        (dict(), [1, 4, 3, 2]),
        (dict(temperature=0), [0, 1, 0, 0]),
        (dict(temperature=0.5), [1, 16, 9, 4]),
        (dict(top_k=2), [0, 4, 3, 0]),
        (dict(top_p=0.75), [0, 4, 3, 2]),
        (dict(top_p=0), [0, 1, 0, 0]),
        (dict(repetition_penalty=2), [1, 2, 3, 2]),
    ],
)
def test_tokens_are_sampled_with_the_right_probabilities(options, weights):
    logits = torch.tensor([1.0, 4, 3, 2]).log().repeat(4000, 1)
    config = GenerationConfig(**dict(temperature=1) | options)
    counts = Counter(sample_after_token(logits, 1, config))
    assert set(counts) == {token for token in range(4) if weights[token]}
    frequencies = [counts[token] / 4000 for token in range(4)]
    assert frequencies == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)


def test_the_repetition_penalty_lowers_negative_logits_too():
    config = GenerationConfig(temperature=0, repetition_penalty=2)
    assert sample_after_token(torch.tensor([[-1.0, -1.5]]), 0, config) == [1]


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_the_repetition_penalty_equals_transformers(trained_runs, architecture, penalty):
    reference = load_reference_model(trained_runs[architecture])
    model, tokenizer = load_checkpoint(trained_runs[architecture])
    prompts = [tokenizer.encode(text) for text in ("The", "The cat sees the dog.\nThe fox")]
    actual = [[], []]
    config = GenerationConfig(30, 0, repetition_penalty=penalty)
    for index, token in create_engine(model, tokenizer).generate(prompts, config, set()):
        actual[index].append(token)
    for prompt, tokens in zip(prompts, actual, strict=True):
        [expected] = reference.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=30, repetition_penalty=penalty
        ).tolist()
        assert prompt + tokens == expected


def make_model_with_eos_bias(padding=0):
    model = make_small_model("llama", BYTE_TOKENIZER.vocab_size + padding, context=512)
    bias = torch.zeros(model.config.vocab_size)
    bias[BYTE_TOKENIZER.eos_token_id], bias[BYTE_TOKENIZER.vocab_size :] = math.log(40), 20
    model.register_forward_hook(lambda _, inputs, logits: logits + bias)
    return model


def test_rows_differ_stop_independently_and_never_sample_padding():
    model = make_model_with_eos_bias(padding=500)
    rows = generate_tokens(model, [[1]] * 8, GenerationConfig(500, 1, 0))
    assert len({len(row) for row in rows}) > 3 and max(map(len, rows)) < 500
    assert all(token < BYTE_TOKENIZER.eos_token_id for row in rows for token in row)


def test_a_finished_row_is_removed_from_the_batch():
    model = make_model_with_eos_bias()
    shapes = record_input_shapes(model)
    lengths = [len(row) for row in generate_tokens(model, [[1]] * 8, GenerationConfig(500, 1, 0))]
    expected = [sum(length >= step for length in lengths) for step in range(max(lengths) + 1)]
    assert len(set(lengths)) > 3 and [batch_size for batch_size, _ in shapes] == expected


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_batched_greedy_decoding_equals_one_prompt_at_a_time(architecture, penalty):
    engine = create_engine(make_small_model(architecture, 128, tied_head=False), BYTE_TOKENIZER)
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 40, (14,), generator=generator).tolist()
    prompts = [torch.randint(128, (length,), generator=generator).tolist() for length in lengths]
    config = GenerationConfig(25, 0, repetition_penalty=penalty, stop=tuple("aeiou0"))
    expected = [
        complete_prompts(create_engine(engine.model, BYTE_TOKENIZER), [prompt], config)[0]
        for prompt in prompts
    ]
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}
    for batch_size in 1, 4, 64:
        assert complete_prompts(engine, prompts, config, batch_size) == expected


@pytest.mark.parametrize("suffixes", [[[], [], []], [[], [5], [7, 9, 11]]], ids=["equal", "ragged"])
def test_a_common_prefix_is_processed_once(architecture, suffixes, monkeypatch):
    model = make_small_model(architecture, 128, tied_head=False)
    prompts, config = [[*range(20), *suffix] for suffix in suffixes], GenerationConfig(10, 0)
    expected = complete_prompts(create_engine(model, BYTE_TOKENIZER), prompts, config)
    shapes, forward = [], model.forward

    def record_shape(tokens, *arguments, **keywords):
        shapes.append(tuple(tokens.shape))
        return forward(tokens, *arguments, **keywords)

    monkeypatch.setattr(model, "forward", record_shape)
    assert complete_prompts(create_engine(model, BYTE_TOKENIZER), prompts, config, 3) == expected
    assert shapes[:2] == [(1, 20), (3, max(1, *map(len, suffixes)))]


def count_forward_passes(model, monkeypatch):
    """A hook would turn speculation off."""
    calls, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0),
        dict(temperature=0, repetition_penalty=1.05),
        dict(temperature=0.7, top_k=4, top_p=0.9, repetition_penalty=1.1),
        dict(temperature=0.7, stop=("hears the fox",)),
    ],
)
def test_speculation_keeps_the_text_in_fewer_passes(
    trained_runs, architecture, options, monkeypatch
):
    model, tokenizer = load_checkpoint(trained_runs[architecture])
    prompt, results = tokenizer.encode(make_text(5)), []
    calls = count_forward_passes(model, monkeypatch)
    for speculate in False, True:  # 150 tokens exceed the context
        config = GenerationConfig(150, speculate=speculate, **options)
        results += [complete_prompts(create_engine(model, tokenizer), [prompt], config), len(calls)]
        calls.clear()
    expected, plain_count, actual, speculative_count = results
    assert actual == expected and speculative_count < plain_count


def test_drafts_stop_while_they_fail_and_resume_when_they_would_succeed():
    lookup, sequence, generator, drafts = PromptLookup(), [0], random.Random(0), []
    for token in generator.choices(range(12), k=600) + [*range(20, 30)] * 5:
        sequence.append(token)
        drafts.append(lookup.propose_draft(sequence))
    assert sum(map(bool, drafts[:600])) < 30 and drafts[-1] == [20, 21, 22, 23, 24]


@pytest.mark.parametrize("is_checked", [True, False])
def test_speculation_keeps_the_distribution(monkeypatch, is_checked):
    """A chi-squared test against the exact probabilities of all 27 continuations."""
    model, prompt = make_small_model("gpt", vocab_size=3), [0, 1, 2, 1, 1, 0, 2, 2, 0, 0, 1]
    continuations = list(itertools.product(range(3), repeat=3))
    sequences = torch.tensor([[*prompt, *tokens] for tokens in continuations])
    probabilities = (model(sequences)[:, -4:-1].detach() / 2).softmax(-1)
    expected = 600 * probabilities.gather(-1, sequences[:, -3:, None]).prod(1)[:, 0]

    engine, drafts = create_engine(model, BYTE_TOKENIZER), []
    verify_draft = engine.verify_draft if is_checked else lambda _, draft, __: torch.tensor([draft])
    monkeypatch.setattr(engine, "verify_draft", lambda *a: drafts.append(1) or verify_draft(*a))
    monkeypatch.setattr("pocketlm.engine.MIN_HIT_RATE", 0)
    config = GenerationConfig(3, temperature=2)
    counts = Counter(
        tuple(complete_prompts(engine, [prompt], config)[0].token_ids) for _ in range(600)
    )
    actual = torch.tensor([counts[tokens] for tokens in continuations])
    assert len(drafts) >= 600
    assert (((actual - expected) ** 2 / expected).sum() < 54.05) == is_checked  # p = 0.001


def test_one_prompt_runs_the_plain_generate_unless_the_engine_adds_something(monkeypatch):
    engine, calls = create_engine(make_small_model("llama"), BYTE_TOKENIZER), []
    monkeypatch.setattr(sample, "generate", lambda *a, f=sample.generate: calls.append(1) or f(*a))
    complete_prompts(engine, [[1]], GenerationConfig(3))
    assert not calls
    complete_prompts(engine, [[1]], GenerationConfig(3, speculate=False))
    assert calls


def test_characters_that_span_tokens_are_streamed_whole():
    engine = make_scripted_engine(BYTE_TOKENIZER.encode("春😀a月")[:-1])  # the last is truncated
    assert [text for _, text in stream_text(engine, [Completion([1])], GREEDY_CONFIG) if text] == [
        "春",
        "😀",
        "a",
    ]


@pytest.mark.parametrize(
    ("text", "stop", "expected", "step_count"),
    [
        ("a#b###c", ("###",), "a#b", 6),
        ("aabc", ("ab",), "a", 3),
        ("a春天b", ("b", "春天"), "a", 7),
        ("a##", ("###",), "a##", 4),  # a partial match at the end is part of the output
        ("abc", ("",), "abc", 4),
    ],
)
def test_stop_strings_span_tokens_and_end_the_decoding(text, stop, expected, step_count):
    engine = make_scripted_engine(BYTE_TOKENIZER.encode(text))
    shapes = record_input_shapes(engine.model)
    [completion] = complete_prompts(engine, [[1]], GenerationConfig(20, 0, stop=stop))
    assert (completion.text, completion.finish_reason, len(shapes)) == (
        expected,
        "stop",
        step_count,
    )


def test_the_stop_flag_may_end_inside_a_token(run_script, trained_runs):
    flags = ["--ckpt", trained_runs["llama"], "--prompt", "The cat", *GREEDY_FLAGS]
    text = run_script("sample", *flags).stdout
    assert " the " in text
    actual = run_script("sample", *flags, "--stop", "absent", "s th").stdout
    assert actual == text.partition("s th")[0] + "\n"


def test_the_stop_flag_reads_an_escaped_newline(run_script, trained_runs):
    flags = ["--ckpt", trained_runs["llama"], "--prompt", "The cat", *GREEDY_FLAGS]
    first_line, _, rest = run_script("sample", *flags).stdout.partition("\n")
    assert rest and run_script("sample", *flags, "--stop", r"\n").stdout == first_line + "\n"


def run_prompts_file(run_script, checkpoint, path, *flags):
    output = run_script("sample", "--ckpt", checkpoint, "--prompts-file", path, *flags).stdout
    return [json.loads(line) for line in output.split("\n")[:-1]]


def test_a_prompts_file_of_mixed_records_is_answered_in_order(run_script, random_checkpoint):
    conversation = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Why?"},
    ]
    records = [
        {"text": "A long text to continue, " * 3},
        {"instruction": "Add", "input": "1 and 2", "output": "a reference answer"},
        {"messages": conversation},
        {"text": "春"},
        {"messages": [*conversation, {"role": "assistant", "content": "a reference answer"}]},
    ]
    path = write_records("prompts.jsonl", records)
    rows = run_prompts_file(run_script, random_checkpoint, path, *GREEDY_FLAGS, "--batch-size", 2)
    prompts = [row["prompt"] for row in rows]
    assert [prompts[0], prompts[3]] == [records[0]["text"], "春"]
    assert prompts[2] == prompts[4] == conversation
    assert "reference answer" not in json.dumps(rows)

    model = pocketlm.load_model(random_checkpoint, dtype="float32", device="cpu")
    expected = [model.generate([p], temperature=0, max_new_tokens=12)[0] for p in prompts]
    assert [row["completion"] for row in rows] == expected and len(set(expected)) == 4
    assert {row["finish_reason"] for row in rows} == {"length"}
    flags = ["--ckpt", random_checkpoint, "--instruction", "Add", "--input", "1 and 2"]
    assert run_script("sample", *flags, *GREEDY_FLAGS).stdout == rows[1]["completion"] + "\n"


def test_a_text_file_has_one_prompt_per_line(run_script, trained_runs):
    prompts = [line[: 4 + index % 11] for index, line in enumerate(make_text(40).splitlines())]
    Path("prompts.txt").write_bytes("\r\n".join([*prompts, "", ""]).encode("utf-8-sig"))
    flags = ["--batch-size", 2, "--num-samples", 2, "--stop", " ", "--seed", 0]
    rows = run_prompts_file(run_script, trained_runs["gpt"], "prompts.txt", *flags)
    assert [row["prompt"] for row in rows] == [prompt for prompt in prompts for _ in range(2)]
    assert all(row["finish_reason"] == "stop" and " " not in row["completion"] for row in rows)


def test_the_system_flag_applies_to_a_prompts_file(run_script, random_checkpoint):
    path = write_records("prompts.jsonl", [{"instruction": "Hi"}])
    [row] = run_prompts_file(run_script, random_checkpoint, path, *GREEDY_FLAGS, "--system", "Obey")
    assert [message["content"] for message in row["prompt"]] == ["Obey", "Hi"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [("", "prompts.jsonl"), ('{"text": "a"}\n{"text": \n', "2"), ('{"x": 1}\n', "prompts.jsonl")],
)
def test_a_bad_prompts_file_is_reported(run_expecting_error, random_checkpoint, content, expected):
    Path("prompts.jsonl").write_text(content)
    flags = ["--ckpt", random_checkpoint, "--prompts-file", "prompts.jsonl"]
    assert expected in run_expecting_error("sample", *flags)


def test_clear_restarts_a_chat_and_keeps_the_system_prompt(run_script, random_checkpoint):
    flags = ["--ckpt", random_checkpoint, "--chat", "--system", "Obey", *GREEDY_FLAGS]
    output = run_script("sample", *flags, stdin="Hi\nHi\n\n/clear\nHi\n/exit\nHi\n").stdout
    first, second, after_clear = output.splitlines()
    assert first == after_clear != second


def test_chat_turns_that_exceed_the_context_are_reported(run_script, random_checkpoint):
    flags = ["--ckpt", random_checkpoint, "--chat", *GREEDY_FLAGS]
    result = run_script("sample", *flags, stdin="Hi\n" + "word " * 100 + "\nHi\n")
    assert "the model's context is 256" in result.stderr and "oldest messages" in result.stderr
    assert len(result.stdout.splitlines()) == 3


@pytest.mark.parametrize("is_terminal", [True, False])
def test_control_characters_are_escaped_only_on_a_terminal(is_terminal, monkeypatch):
    text, stdout = "\x1b[2J\ta\n\x07\x9b", io.StringIO()
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stdout)
    sample.print_samples(
        make_scripted_engine(BYTE_TOKENIZER.encode(text)), [1], 2, GREEDY_CONFIG, "\r"
    )
    expected = "\\x0d\\x1b[2J\ta\n\\x07\\x9b" if is_terminal else f"\r{text}"
    assert stdout.getvalue() == f"{expected}\n\n-----\n\n{expected}\n"


def test_seed_and_sources_of_the_prompt(run_script, trained_runs):
    flags = ["--ckpt", trained_runs["llama"], "--max-new-tokens", 30, "--seed", 1]
    text = run_script("sample", *flags, "--prompt", "The cat").stdout
    Path("prompt.txt").write_bytes(b"\xef\xbb\xbfThe cat\r\n")
    assert text.startswith("The cat ")
    assert run_script("sample", *flags, "--prompt-file", "prompt.txt").stdout == text
    assert run_script("sample", *flags, "--prompt", "-", stdin="The cat\n").stdout == text
    assert run_process("sample", *flags, "--prompt", "-", input="The cat\n").stdout == text
    assert run_script("sample", *flags, "--prompt", "The cat", "--seed", 2).stdout != text
    assert run_script("sample", *flags, "--prompt", "Ω", "--num-samples", 3).stdout.count("Ω") == 3


def test_a_chinese_run_generates_chinese(run_script, trained_runs):
    flags = ["--ckpt", trained_runs["chinese"], "--prompt", "春风", "--temperature", 0]
    text = run_script("sample", *flags).stdout
    assert len(text) > 200 and set(text) <= set(CHINESE_TEXT)


def test_int8_probabilities_are_close_to_float32(trained_runs, architecture):
    model, tokenizer = load_checkpoint(trained_runs[architecture])
    quantized, _ = load_checkpoint(trained_runs[architecture], quantization="int8")
    tokens = torch.tensor([tokenizer.encode("The cat sees the dog.\n" * 8)])
    assert not any(isinstance(layer, torch.nn.Linear) for layer in quantized.modules())
    for length in 1, 30, 40:  # the kernel for a few rows, and the branch for many
        expected, actual = (m(tokens[:, :length]).softmax(-1) for m in (model, quantized))
        assert_close(actual, expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_int8_keeps_the_predictions_of_gpt2_despite_its_outlier_channels():
    results = []
    for quantization in None, "int8":
        model, tokenizer = load_checkpoint(require_pretrained("gpt2"), quantization=quantization)
        results.append(model(torch.tensor([tokenizer.encode(make_text(12))]))[0].log_softmax(-1))
    exact, quantized = results
    assert (exact.exp() * (exact - quantized)).sum(-1).mean() < 0.003  # KL divergence, in nats


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ckpt", "train.py"),
        ("--ckpt runs/absent", "no directory"),
        ("--ckpt .", "model.safetensors"),
        ("--top-p 2", "--top-p"),
        ("--temperature -1", "--temperature"),
        ("--prompt a --chat", "only one"),
        ("--prompt-file absent.txt", "absent.txt"),
        ("--prompts-file absent.jsonl", "absent.jsonl"),
        ("--chat --num-samples 2", "--num-samples"),
        ("--input a", "--instruction"),
        ("--system a", "--system"),
    ],
)
def test_bad_flags(run_expecting_error, flags, expected):
    assert expected in run_expecting_error("sample", *flags.split())
