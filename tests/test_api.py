import gc
import json
import logging
import os
import random
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pocketlm
from helpers import (
    QUICK_FLAGS,
    ROOT,
    SMOLLM,
    assert_same_tensors,
    make_addition_records,
    require_pretrained,
    write_records,
)
from pocketlm.cli import get_flag_fields, parse_keywords
from pocketlm.evaluate import EvaluateSettings
from pocketlm.export import ExportSettings
from pocketlm.finetune_dpo import DpoSettings
from pocketlm.generation_config import GenerateSettings, GenerationConfig
from pocketlm.llama import Llama
from pocketlm.training.config import TrainSettings
from pocketlm.training.metrics import MetricsLogger
from reference_models import load_reference_model, save_reference_model

QUICK_KEYWORDS = {"config": ROOT / "tests" / "quick.json", "device": "cpu"}
GREEDY_KEYWORDS = {"temperature": 0, "max_new_tokens": 12}
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr(MetricsLogger, "plot_losses", lambda self: None)


@pytest.fixture
def model(trained_runs):
    return pocketlm.load_model(trained_runs["llama"], device="cpu", dtype="float32")


def get_process_state():
    state = {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch_random": torch.get_rng_state().tolist(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "defaults": (torch.get_default_dtype(), torch.get_num_threads()),
        "onednn": (torch.backends.mkldnn.enabled, torch.backends.mkldnn.deterministic),
        "precision": torch.get_float32_matmul_precision(),
        "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "gc": (gc.isenabled(), gc.get_freeze_count() > 0),
        "environment": (dict(os.environ), Path.cwd(), sys.argv.copy(), sys.stdout, sys.stderr),
        "logging": [
            (logger.level, logger.handlers.copy())
            for logger in (logging.getLogger(), logging.getLogger("pocketlm"))
        ],
    }
    state["environment"][0].pop("TORCHINDUCTOR_CACHE_DIR", None)  # set when torch imports dynamo
    if sys.platform != "win32":
        import resource

        limits = resource.RLIMIT_DATA, resource.RLIMIT_AS, resource.RLIMIT_NOFILE
        state["limits"] = [resource.getrlimit(limit) for limit in limits]
    return state


def run_pipeline(text_file, dtype):
    """Call every function of the API, and check after each that the process is unchanged."""
    state = get_process_state()

    def check_state(result):
        assert get_process_state() == state
        return result

    base = check_state(
        pocketlm.train_model(**QUICK_KEYWORDS, data=[text_file], context=64, dtype=dtype)
    )
    examples = write_records("examples.jsonl", make_addition_records(8))
    pairs = write_records("pairs.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    for method, data in ("sft", examples), ("dpo", pairs), ("lora", examples):
        keywords = {"base": base.output_directory, "data": data, "device": "cpu", "dtype": dtype}
        result = check_state(pocketlm.finetune_model(method=method, steps=2, **keywords))
        assert result.is_finished and result.step == 2 and result.initial_validation_loss > 0
    adapter = result.output_directory
    assert check_state(pocketlm.evaluate_model(ckpt=adapter, data=[examples]))["loss"] > 0
    merged = check_state(pocketlm.export_model(ckpt=adapter, out="merged"))
    model = check_state(pocketlm.load_model(merged, device="cpu", dtype=dtype))
    assert isinstance(check_state(model.generate("The", max_new_tokens=4)), str)
    assert [check_state(chunk) for chunk in model.stream("The", max_new_tokens=9, seed=0)]
    assert check_state(model.chat(MESSAGES, max_new_tokens=4))["role"] == "assistant"
    assert check_state(model.get_attention_weights("The cat")).dim() == 4
    assert check_state(list(pocketlm.read_documents(text_file)))[0][0] == text_file


@pytest.mark.parametrize(
    ("context", "dtype"),
    [(nullcontext, "bfloat16"), (torch.no_grad, "float32"), (torch.inference_mode, "float32")],
)
def test_the_api_is_silent_and_leaves_the_process_unchanged(context, dtype, text_file, capfd):
    with context():
        run_pipeline(text_file, dtype)
    assert capfd.readouterr().out == ""


def test_the_api_works_in_a_worker_thread(text_file):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(run_pipeline, text_file, "float32").result()


def test_training_equals_the_command_also_twice_and_concurrently(run_script, text_file):
    run_script("train", *QUICK_FLAGS, "--data", text_file, "--dropout", 0.1, "--out", "command")
    state = get_process_state()
    with ThreadPoolExecutor(2) as executor:
        keywords = QUICK_KEYWORDS | {"data": text_file, "dropout": 0.1}
        futures = [executor.submit(pocketlm.train_model, **keywords) for _ in range(2)]
    assert get_process_state() == state
    first, second = (future.result() for future in futures)
    assert first.output_directory != second.output_directory
    for result in first, second:
        directory = result.output_directory
        assert_same_tensors(directory / "model.safetensors", "command/model.safetensors")
        lines = (directory / "metrics.jsonl").read_text().splitlines()
        assert result.metrics == [json.loads(line) for line in lines]
        assert result.best_validation_loss == pytest.approx(result.metrics[-1]["val_loss"], 1e-4)


def test_an_interrupted_run_raises_releases_its_lock_and_resumes(text_file, monkeypatch):
    keywords = QUICK_KEYWORDS | {"data": text_file, "save_every": 2}
    expected = pocketlm.train_model(**keywords).output_directory

    def log_step(self, step, *arguments, original=MetricsLogger.log_step):
        if step == 3:
            raise KeyboardInterrupt  # as a notebook's stop button does
        original(self, step, *arguments)

    state = get_process_state()
    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt) as error_info:
        context.setattr(MetricsLogger, "log_step", log_step)
        pocketlm.train_model(**keywords, out="interrupted")
    assert get_process_state() == state
    result = pocketlm.train_model(resume=True)
    assert error_info.traceback  # a notebook also keeps the frames alive
    assert result.output_directory.name == "interrupted"
    assert_same_tensors(expected / "model.safetensors", "interrupted/model.safetensors")


def test_evaluate_model_returns_what_json_prints(run_script, trained_runs, text_file):
    output = run_script("evaluate", "--ckpt", trained_runs["gpt"], "--data", text_file, "--json")
    actual = pocketlm.evaluate_model(ckpt=trained_runs["gpt"], data=text_file.parent.glob("*.txt"))
    assert actual == json.loads(output.stdout)


def test_a_dry_run_returns_what_the_command_prints(run_script, trained_runs):
    data = write_records("data.jsonl", [{"title": "Add", "body": "1 and 2", "reply": "3"}])
    flags = ["--base", trained_runs["gpt"], "--data", data, "--dry-run", "--columns"]
    output = run_script("finetune_lora", *flags, "prompt=title,body", "answer=reply").stdout
    columns = {"prompt": ["title", "body"], "answer": "reply"}
    rows = pocketlm.finetune_model(
        base=trained_runs["gpt"], data=data, columns=columns, dry_run=True
    )
    assert rows == [json.loads(output)] and not Path("runs").exists()


@pytest.mark.parametrize(
    ("function", "keywords", "command"),
    [
        ("train_model", {"steps": 0}, "train --steps 0"),
        ("train_model", {"steps": 1.5}, "train --steps 1.5"),
        ("train_model", {"steps": [1, 2]}, "train --steps 1 2"),
        ("train_model", {"lr": float("nan")}, "train --lr nan"),
        ("train_model", {"width": 30}, "train --width 30"),
        ("train_model", {"model": "bert"}, "train --model bert"),
        ("train_model", {"data": []}, "train --data"),
        ("train_model", {"data": ["absent.txt"]}, "train --data absent.txt"),
        ("train_model", {"resume": True}, "train --resume"),
        ("finetune_model", {}, "finetune_lora"),
        ("evaluate_model", {"ckpt": "."}, "evaluate --ckpt ."),
        ("export_model", {"ckpt": "runs/x", "out": "y"}, "export --ckpt runs/x --out y"),
        ("load_model", {}, "sample --ckpt"),
        ("load_model", {"quantize": "int3"}, "sample --quantize int3"),
    ],
)
def test_errors_have_the_commands_message(run_expecting_error, function, keywords, command, capfd):
    with pytest.raises(pocketlm.UserError) as error_info:
        getattr(pocketlm, function)(**keywords)
    assert capfd.readouterr() == ("", "")
    assert f"error: {error_info.value}" == run_expecting_error(*command.split())


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda model: pocketlm.train_model(help=True), "unknown keyword 'help'"),
        (lambda model: pocketlm.train_model(batchsize=3), "did you mean 'batch_size'"),
        (lambda model: pocketlm.finetune_model("sft", rank=2), "unknown keyword 'rank'"),
        (lambda model: model.generate("a", max_tokens=2), "did you mean 'max_new_tokens'"),
        (lambda model: pocketlm.finetune_model("ppo"), "lora, sft, dpo"),
        (lambda model: pocketlm.load_model(seed=1), "unknown keyword 'seed'"),
        (lambda model: list(pocketlm.read_documents("a.txt", steps=1)), "keyword 'steps'"),
        (lambda model: model.generate("a", top_p=2), "--top-p"),
        (lambda model: model.generate(7), "invalid prompt"),
        (lambda model: model.generate([*MESSAGES, "Hi"]), "invalid prompt"),
        (lambda model: model.generate("a", num_samples=2), "unknown keyword"),
        (lambda model: model.score("a", 1), "pass a string"),
        (lambda model: pocketlm.train_model(texts="one text"), "list of strings"),
        (lambda model: pocketlm.train_model(texts=["a"], data="a.txt"), "only one source"),
        (lambda model: pocketlm.evaluate_model(records=[{"text": print}]), "JSON"),
        (lambda model: pocketlm.evaluate_model(ckpt=model, texts=["a"], dtype="auto"), "its own"),
        (lambda model: model.stream("a", temperature=-1), "--temperature"),  # before iteration
        (lambda model: model.chat("Hi"), "role"),
        (lambda model: model.chat([]), "list of messages"),
        (lambda model: model.chat([{"role": "narrator", "content": "Hi"}]), "narrator"),
        (lambda model: model.chat(MESSAGES, tools=[print]), "tools"),
        (lambda model: model.get_attention_weights("The cat. " * 99), "shorten"),
    ],
)
def test_bad_arguments_raise_a_user_error(model, call, expected):
    with pytest.raises(pocketlm.UserError, match=expected):
        call(model)
    assert model.generate("The", **GREEDY_KEYWORDS)


def test_generation_equals_the_command(model, trained_runs, run_script):
    flags = ["--ckpt", trained_runs["llama"], "--device", "cpu", "--dtype", "float32"]
    flags += ["--max-new-tokens", 20, "--temperature", 1.5, "--seed", 3]
    keywords = {"max_new_tokens": 20, "temperature": 1.5, "seed": 3}
    text = model.generate("The", **keywords)
    assert run_script("sample", *flags, "--prompt", "The").stdout == f"The{text}\n"
    assert "".join(model.stream("The", **keywords)) == text == model.generate("The", **keywords)
    answer = run_script("sample", *flags, "--instruction", "Hi").stdout.removesuffix("\n")
    assert "".join(model.stream(MESSAGES, **keywords)) == answer
    assert (
        model.generate([MESSAGES], **keywords) == [answer] == [model.generate(MESSAGES, **keywords)]
    )
    assert model.chat(MESSAGES, **keywords) == {"role": "assistant", "content": answer.strip()}
    assert type(model.module) is Llama
    assert model.count_tokens("The cat") == len(model.tokenizer.encode("The cat"))


def test_a_list_of_prompts_returns_a_list_and_unseeded_calls_differ(model):
    prompts = ["The cat sees the", "The", "The dog"]
    assert model.generate(prompts, **GREEDY_KEYWORDS) == [
        model.generate(p, **GREEDY_KEYWORDS) for p in prompts
    ]
    assert model.generate([]) == []
    assert len({model.generate("The", temperature=5, max_new_tokens=20) for _ in range(2)}) == 2


@pytest.mark.parametrize("stop", ["-", "---", "--x", "a b", "=", "\n"])
def test_a_keyword_value_may_look_like_a_flag(stop):
    assert parse_keywords(GenerationConfig, {"stop": stop}) == {"stop": [stop]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_models_and_streams_run_concurrently(trained_runs, dtype):
    models = [pocketlm.load_model(trained_runs[name], dtype=dtype) for name in ("gpt", "llama")]
    jobs = [(model, seed) for model in models for seed in range(3)]

    def start_stream(job):
        return job[0].stream("The", seed=job[1], max_new_tokens=16, temperature=1.2)

    expected, state = ["".join(start_stream(job)) for job in jobs], get_process_state()
    streams = [start_stream(job) for job in jobs]
    chunks = [[next(stream, "") for stream in streams] for _ in range(17)]
    assert ["".join(column) for column in zip(*chunks, strict=True)] == expected
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda job: "".join(start_stream(job)), jobs)) == expected
    assert get_process_state() == state


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unfinished_stream_holds_no_lock_or_process_state(trained_runs, dtype):
    model = pocketlm.load_model(trained_runs["llama"], dtype=dtype)
    expected, state = model.generate("The", **GREEDY_KEYWORDS), get_process_state()
    suspended, closed = model.stream("The dog", seed=0), model.stream("The fox", seed=0)
    assert all(next(stream) for stream in [suspended, closed] * 3)
    closed.close()
    assert get_process_state() == state
    with ThreadPoolExecutor(1) as executor:
        assert (
            executor.submit(model.generate, "The", **GREEDY_KEYWORDS).result(timeout=60) == expected
        )


def test_forward_hooks_fire_on_every_token_and_can_be_removed(model):
    expected, lengths = model.chat(MESSAGES, **GREEDY_KEYWORDS), []
    layer = model.module.layers[0].mlp.down_proj

    def negate_output(_, inputs, output):
        lengths.append(output.shape[1])
        return -20 * output

    with layer.register_forward_hook(negate_output):
        assert model.chat(MESSAGES, **GREEDY_KEYWORDS) != expected
    assert lengths == [model.count_tokens(MESSAGES)] + [1] * 11
    assert model.chat(MESSAGES, **GREEDY_KEYWORDS) == expected


def test_generate_uses_modified_weights(model, trained_runs):
    prompt = "The cat sees the dog.\nThe"
    uncached_model = pocketlm.load_model(trained_runs["llama"], device="cpu", dtype="float32")
    before = model.generate(prompt, **GREEDY_KEYWORDS)
    for language_model in model, uncached_model:
        language_model.module.layers[0].self_attn.v_proj.weight.data *= -30
    assert (
        model.generate(prompt, **GREEDY_KEYWORDS)
        == uncached_model.generate(prompt, **GREEDY_KEYWORDS)
        != before
    )


@pytest.mark.parametrize("name", ["gpt", "llama", "qwen3"])
def test_attention_weights_equal_transformers(name, trained_runs, tmp_path):
    if not (directory := trained_runs.get(name)):
        save_reference_model(name, directory := tmp_path / name)
    reference, text = load_reference_model(directory), "The cat sees the dog."
    reference.set_attn_implementation("eager")
    for dtype, tolerance in ("float32", 1e-5), ("bfloat16", 0.05):
        model = pocketlm.load_model(directory, device="cpu", dtype=dtype)
        tokens = torch.tensor([model.tokenizer.encode(text)])
        expected = torch.cat(reference(tokens, output_attentions=True).attentions)
        logits = model.module(tokens)
        assert_close(model.get_attention_weights(text), expected, atol=tolerance, rtol=0)
        assert torch.equal(model.module(tokens), logits)


def test_progress_is_logged(text_file, caplog):
    with caplog.at_level(logging.INFO, "pocketlm"):
        pocketlm.train_model(**QUICK_KEYWORDS, data=text_file)
    assert "tokens to train on" in caplog.text


def test_an_unfinished_stream_is_silent_at_interpreter_exit(trained_runs):
    code = "import pocketlm, sys; next(text := pocketlm.load_model(sys.argv[1]).stream('The'))"
    command = [sys.executable, "-c", code, trained_runs["llama"]]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("name", ["llama", "gpt2", SMOLLM])
def test_the_module_is_differentiable_and_generation_follows_it(trained_runs, name):
    model = pocketlm.load_model(trained_runs.get(name) or require_pretrained(name))
    before = model.chat(MESSAGES, temperature=0, max_new_tokens=4)
    tokens = torch.tensor([model.tokenizer.encode("The cat sees")])
    model.module(tokens)[0, -1, 5].backward()
    weights = list(model.module.parameters())
    assert all(type(w) is torch.nn.Parameter and w.grad is not None for w in weights)
    assert all(weight.dtype == torch.float32 for weight in weights)
    torch.optim.SGD(weights, lr=30).step()
    assert model.chat(MESSAGES, temperature=0, max_new_tokens=4) != before


def test_a_backward_pass_through_quantized_weights_is_an_error(trained_runs):
    model = pocketlm.load_model(trained_runs["llama"], quantize="int8")
    with pytest.raises(pocketlm.UserError, match="quantize"):
        model.module(torch.tensor([[1, 2]])).sum().backward()


@torch.no_grad()
def test_log_probabilities_and_scores_equal_transformers(trained_runs, architecture):
    reference = load_reference_model(trained_runs[architecture])
    model = pocketlm.load_model(trained_runs[architecture], device="cpu", dtype="float32")

    def compute_expected(prompt_ids, ids):
        logits = reference(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids].tolist()

    prompts, keywords = ["The cat sees", "The"], {"max_new_tokens": 9, "stop": "\n", "seed": 0}
    completions = model.complete(prompts, num_samples=3, temperature=2, **keywords)
    expected_ids = [model.tokenizer.encode(prompt) for prompt in prompts for _ in range(3)]
    assert [completion.prompt_token_ids for completion in completions] == expected_ids
    for completion in completions:
        text = model.tokenizer.decode(completion.token_ids)
        assert completion.text == text.partition("\n")[0]
        assert completion.finish_reason == ("stop" if "\n" in text else "length")
        expected = compute_expected(completion.prompt_token_ids, completion.token_ids)
        assert completion.log_probabilities == pytest.approx(expected, abs=1e-4)
    expected = sum(compute_expected(*map(model.tokenizer.encode, ["The cat", " sees a zebra"])))
    assert model.score("The cat", " sees a zebra") == pytest.approx(expected, abs=1e-3)


def test_log_probabilities_past_the_context_are_those_of_the_sliding_window(model):
    logits = []
    with model.module.register_forward_hook(lambda _, __, output: logits.append(output[0, -1])):
        [completion] = model.complete("The", max_new_tokens=150, seed=0)
    expected = torch.stack(logits[:150]).log_softmax(-1)[range(150), completion.token_ids]
    assert completion.log_probabilities == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_changed_model_is_evaluated_and_saved(model, trained_runs, text_file):
    before = pocketlm.evaluate_model(ckpt=model, data=text_file)
    assert before == pytest.approx(
        pocketlm.evaluate_model(ckpt=trained_runs["llama"], data=text_file)
    )
    model.module.norm.weight.data *= 0.5
    after = pocketlm.evaluate_model(ckpt=model, texts=[text_file.read_text()])
    assert after["loss"] > before["loss"]
    assert pocketlm.evaluate_model(ckpt=model.save("a/b"), data=text_file) == pytest.approx(after)
    assert_close(load_reference_model("a/b").model.norm.weight, model.module.norm.weight)
    with pytest.raises(pocketlm.UserError, match="exists"):
        model.save("a/b")


def test_data_from_memory_trains_the_same_weights_as_a_file(text_file):
    pocketlm.train_model(**QUICK_KEYWORDS, context=64, data=text_file, out="file")
    pocketlm.train_model(**QUICK_KEYWORDS, context=64, texts=[text_file.read_text()], out="memory")
    assert_same_tensors("file/model.safetensors", "memory/model.safetensors")
    records, keywords = make_addition_records(30), {"base": "file", "steps": 3, "device": "cpu"}
    pocketlm.finetune_model("sft", data=write_records("a.jsonl", records), out="a", **keywords)
    pocketlm.finetune_model("sft", records=iter(records), out="b", **keywords)
    assert_same_tensors("a/model.safetensors", "b/model.safetensors")


@pytest.mark.parametrize(
    ("name", "settings_class", "difference"),
    [
        ("Train", TrainSettings, {"texts", "records", "val_texts", "val_records"}),
        ("Finetune", DpoSettings, {"texts", "records", "val_texts", "val_records", "dry_run"}),
        ("Evaluate", EvaluateSettings, {"texts", "records", "ckpt"}),
        ("Export", ExportSettings, set()),
        ("Complete", GenerateSettings, set()),
    ],
)
def test_the_stub_for_editors_lists_every_keyword(name, settings_class, difference):
    stub = runpy.run_path(ROOT / "pocketlm" / "keywords.pyi")
    assert stub[name].__annotations__.keys() ^ get_flag_fields(settings_class).keys() == difference
