import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import pocketlm
from helpers import (
    EDGE_CASE_TEXTS,
    QUICK_FLAGS,
    SMOLLM,
    assert_same_tensors,
    load_checkpoint,
    make_text,
    require_pretrained,
)
from pocketlm.checkpoint.model import center_logits
from pocketlm.device import DeviceConfig
from pocketlm.generation_config import GenerationConfig
from pocketlm.sample import create_engine
from reference_models import (
    FAMILIES,
    edit_json,
    load_reference_model,
    save_reference_model,
    save_with_distinct_head,
)


@torch.no_grad()
def assert_matches_reference(reference, name, tolerance):
    model, tokenizer = load_checkpoint(name)
    prompt = tokenizer.encode("The history of the city begins with")
    tokenizer.stop_token_ids = set()
    engine = create_engine(model, tokenizer)
    config = GenerationConfig(min(64, model.config.context - len(prompt)), temperature=0)
    generated_ids = [token for _, token in engine.generate([prompt], config, set())]
    tokens = torch.tensor([prompt + generated_ids])
    logits = reference(tokens).logits
    assert_close(model(tokens), logits, atol=tolerance, rtol=0)
    assert (
        logits[0, len(prompt) - 1 : -1, : tokenizer.vocab_size].argmax(-1).tolist() == generated_ids
    )


@pytest.mark.parametrize("name", ["gpt2", "distilbert/distilgpt2", SMOLLM])
def test_pretrained_models_match_transformers(name):
    pytest.importorskip("transformers")
    assert_matches_reference(load_reference_model(require_pretrained(name)), name, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_from_shards_and_round_trips_through_export(run_script, family, tmp_path):
    reference = save_reference_model(family, tmp_path / "original")
    assert (tmp_path / "original" / "model.safetensors.index.json").exists()
    assert_matches_reference(reference, "original", 1e-4)
    run_script("export", "--ckpt", "original", "--out", "exported")
    assert type(load_reference_model("exported")) is type(reference)
    assert_matches_reference(load_reference_model("exported"), "original", 1e-4)


@pytest.mark.parametrize("name", ["gpt", "llama", "chinese"])
def test_transformers_opens_a_run_unchanged(trained_runs, name):
    transformers = pytest.importorskip("transformers")
    model, tokenizer = load_checkpoint(trained_runs[name])
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(trained_runs[name])
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        trained_runs[name], output_loading_info=True
    )
    assert not any(report.values()) and reference.dtype == torch.float32
    assert (
        reference.config.eos_token_id == reference_tokenizer.eos_token_id == tokenizer.eos_token_id
    )
    for text in [make_text(3), *EDGE_CASE_TEXTS]:
        assert reference_tokenizer(text).input_ids == tokenizer.encode(text)
        tokens = torch.tensor([tokenizer.encode(text)[:64]])
        assert_close(model(tokens), reference(tokens).logits, atol=1e-4, rtol=0)


def test_a_run_with_the_gpt2_tokenizer(run_script, text_file):
    transformers = pytest.importorskip("transformers")
    run_script(
        "train",
        *QUICK_FLAGS,
        "--data",
        text_file,
        "--tokenizer",
        require_pretrained("gpt2"),
        "--out",
        "run",
    )
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    assert reference_tokenizer("Hello world").input_ids == [15496, 995]
    assert load_checkpoint("run")[1].encode("Hello world") == [15496, 995]


@pytest.mark.parametrize("keywords", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_low_precision_loading_centers_the_embedding_of_a_gpt(trained_runs, keywords):
    original_mean = load_checkpoint(trained_runs["gpt"])[0].wte.weight.mean(0)
    model = pocketlm.load_model(trained_runs["gpt"], device="cpu", **keywords).module
    assert model.wte.weight.float().mean(0).norm() < 0.05 * original_mean.norm()


@torch.no_grad()
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_repetition_penalty_on_gpt2_equals_transformers(dtype, quantize):
    """Its logits are far below zero, so a penalty acts differently on centered logits."""
    transformers = pytest.importorskip("transformers")
    reference = load_reference_model(name := require_pretrained("distilbert/distilgpt2"))
    model = pocketlm.load_model(name, device="cpu", dtype=dtype, quantize=quantize)
    options = dict(temperature=0, repetition_penalty=1.3, max_new_tokens=8)
    [completion] = model.complete("one two one two one two one", **options)
    tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids])
    logits = reference(tokens).logits
    penalize = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for index in range(len(completion.prompt_token_ids), tokens.shape[1]):
        scores = penalize(tokens[:, :index], logits[:, index - 1])[0]
        assert scores.max() - scores[tokens[0, index]] < 0.5  # the argmax, up to rounding
    assert (model.module(tokens) - logits).abs().mean() < 0.05 * logits.abs().mean()


def test_centering_keeps_the_probabilities_of_a_gpt(trained_runs):
    original_model, tokenizer = load_checkpoint(trained_runs["gpt"])
    centered_model, _ = load_checkpoint(
        trained_runs["gpt"], DeviceConfig(torch.device("cpu"), torch.float64)
    )
    center_logits(centered_model)
    tokens = torch.tensor([tokenizer.encode(make_text(3))])
    assert centered_model(tokens).mean(-1).abs().max() < 1e-6
    assert_close(centered_model(tokens).softmax(-1).float(), original_model(tokens).softmax(-1))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "mamba"}, "model_type mamba"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4}}, "linear"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "does not fit"),
        ({"intermediate_size": 8}, "does not fit"),
        ({"hidden_size": None}, "incomplete"),
        ({"hidden_size": "64"}, "hidden_size is '64'; set it to a positive integer"),
        ({"num_hidden_layers": 2.0}, "num_hidden_layers is 2.0"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps is '1e-5'"),
        ({"rope_scaling": "none"}, "rope_scaling is 'none'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is None"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "2"}, "eos_token_id is '2'"),
        ({"vocab_size": 10}, "exceeds vocab_size 10"),
        ({"num_key_value_heads": 3}, "does not fit"),
    ],
)
def test_an_unsupported_or_invalid_config_is_rejected(
    run_expecting_error, trained_runs, change, expected
):
    edit_json(Path(shutil.copytree(trained_runs["llama"], "model"), "config.json"), **change)
    assert expected in run_expecting_error("sample", "--ckpt", "model")


def test_gpt2_heads_must_divide_the_width(run_expecting_error, trained_runs):
    edit_json(Path(shutil.copytree(trained_runs["gpt"], "model"), "config.json"), n_head=3)
    assert "n_head 3 must divide n_embd" in run_expecting_error("sample", "--ckpt", "model")


def test_corrupt_and_pickled_files_are_rejected(run_expecting_error, trained_runs):
    directory = Path(shutil.copytree(trained_runs["llama"], "model"))
    weights, spec = directory / "model.safetensors", directory / "tokenizer.json"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "truncated" in run_expecting_error("sample", "--ckpt", directory)
    original_spec = spec.read_bytes()
    spec.write_bytes(original_spec.replace(b'"BPE"', b'"WordPiece"'))
    assert "tokenizer is not supported" in run_expecting_error("sample", "--ckpt", directory)
    spec.write_bytes(original_spec)
    (directory / "resume.safetensors").unlink(missing_ok=True)
    weights.rename(directory / "pytorch_model.bin")
    assert "pickled" in run_expecting_error("sample", "--ckpt", directory)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", None, 32])
def test_the_stored_dtype_is_read_from_the_weights(run_script, trained_runs, dtype):
    directory = Path(shutil.copytree(trained_runs["llama"], "model"))
    edit_json(directory / "config.json", torch_dtype=dtype, dtype=dtype)
    run_script("export", "--ckpt", directory, "--out", "exported")
    assert json.loads(Path("exported/config.json").read_text())["torch_dtype"] == "float32"
    assert_same_tensors("exported/model.safetensors", directory / "model.safetensors")


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_are_rejected(run_expecting_error, trained_runs, value):
    path = Path(shutil.copytree(trained_runs["llama"], "model"), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, path)
    Path("a.txt").write_text(make_text(3))
    for command in ["sample"], ["evaluate", "--data", "a.txt", "--json"], ["export", "--out", "b"]:
        message = run_expecting_error(*command, "--ckpt", "model")
        assert "NaN or infinite values in layers.1.mlp.up_proj.weight" in message
    assert not Path("b").exists()


def test_a_stored_head_that_differs_from_the_embedding_is_used(trained_runs, architecture):
    directory = save_with_distinct_head(trained_runs[architecture], "model")
    assert_matches_reference(load_reference_model(directory), directory, 1e-4)
    exported = load_reference_model(pocketlm.export_model(ckpt=directory, out="exported"))
    assert not exported.config.tie_word_embeddings
    assert_matches_reference(exported, directory, 1e-4)


def test_a_stored_head_that_equals_the_embedding_stays_tied(trained_runs, architecture):
    directory = save_with_distinct_head(trained_runs[architecture], "model", noise_scale=0)
    model, _ = load_checkpoint(directory)
    assert model.lm_head.weight is model.get_input_embedding().weight


def test_sampling_defaults_come_from_the_model_and_flags_override_them(run_script, trained_runs):
    def sample_text(directory, *flags):
        common_flags = "--prompt", "The", "--seed", 1, "--max-new-tokens", 20
        return run_script("sample", "--ckpt", directory, *common_flags, *flags).stdout

    original = trained_runs["llama"]
    path = Path(shutil.copytree(original, "model"), "generation_config.json")
    path.write_text(json.dumps({"do_sample": True, "temperature": 3, "repetition_penalty": 1.5}))
    expected = sample_text(original, "--temperature", 3, "--repetition-penalty", 1.5)
    assert sample_text("model") == expected != sample_text(original)
    expected = sample_text(original, "--temperature", 0.5, "--repetition-penalty", 1.5)
    assert sample_text("model", "--temperature", 0.5) == expected
    edit_json(path, do_sample=False, repetition_penalty=None)
    assert sample_text("model") == sample_text(original, "--temperature", 0)


@pytest.mark.parametrize(
    ("key", "value"), [("temperature", "0.7"), ("top_k", 0.5), ("repetition_penalty", 0)]
)
def test_an_invalid_sampling_default_is_named(run_expecting_error, trained_runs, key, value):
    path = Path(shutil.copytree(trained_runs["llama"], "model"), "generation_config.json")
    path.write_text(json.dumps({key: value}))
    message = run_expecting_error("sample", "--ckpt", "model")
    assert f"generation_config.json: {key} is {value!r}" in message
