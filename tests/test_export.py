"""Export keeps a model's metadata and an adapter's update, and never modifies other files."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch
from safetensors.torch import load_file

import export
import pocketlm
from helpers import (
    CPU_FLOAT32,
    assert_same_tensors,
    load_checkpoint,
    make_addition_records,
    read_metric,
    write_records,
)
from pocketlm.checkpoint.adapter import Adapter, round_stochastically, save_adapter
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.device import DeviceConfig
from pocketlm.storage import FileBusyError, read_json, read_tensors, write_json, write_tensors
from pocketlm.tokenization.chat_template import PLAIN_TEMPLATE
from reference_models import edit_json, load_reference_model, save_reference_model

LAYER = "layers.0.mlp.up_proj"
CHATML_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


@pytest.fixture
def small_update(trained_runs):
    """Save "base" in bfloat16, and "adapter", whose update is mostly below half a bfloat16 ULP."""
    pocketlm.export_model(ckpt=trained_runs["llama"], out="base", dtype="bfloat16")
    base = open_checkpoint("base")
    weight = load_file("base/model.safetensors")[f"model.{LAYER}.weight"].float()
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(1, weight.shape[1], generator=generator).sign()
    b = torch.full((len(weight), 1), weight.abs().median() * 2**-10)
    Path("adapter").mkdir()
    save_adapter(Path("adapter"), Adapter(1, 1, {LAYER: (a, b)}), 0.0, base.config, base.base)
    return weight, b @ a


def get_retained_fraction(merged, weight, update):
    """To first order, the change of the loss is proportional to this projection."""
    return float(((merged.detach().float() - weight) * update).sum() / update.square().sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_and_keeps_exact_values(dtype):
    step = torch.finfo(dtype).eps
    for sign in 1, -1:
        rounded = round_stochastically(torch.full((100_000,), sign * (1 + step / 4)), dtype)
        assert set(rounded.tolist()) == {sign, sign * (1 + step)}
        assert (rounded != sign).float().mean() == pytest.approx(0.25, abs=0.005)
    exact = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(round_stochastically(exact.float(), dtype), exact)


def test_a_merged_directory_keeps_a_small_update(small_update):
    transformers = pytest.importorskip("transformers")
    weight, update = small_update
    assert get_retained_fraction((weight + update).bfloat16(), weight, update) < 0.5
    pocketlm.export_model(ckpt="adapter", out="merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged").model.get_submodule(LAYER)
    assert get_retained_fraction(merged.weight, weight, update) == pytest.approx(1, abs=1e-3)


def test_a_gguf_file_keeps_a_small_update(small_update):
    gguf = pytest.importorskip("gguf")
    tensors = gguf.GGUFReader(pocketlm.export_model(ckpt="adapter", out="a.gguf")).tensors
    [merged] = [torch.tensor(t.data) for t in tensors if t.name == "blk.0.ffn_up.weight"]
    assert get_retained_fraction(merged, *small_update) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_in_16_bits_keeps_a_small_update(small_update, dtype):
    model, _ = load_checkpoint("adapter", DeviceConfig(CPU_FLOAT32.device, dtype))
    merged = model.get_submodule(LAYER).weight
    # The rounding noise of one small matrix has a standard deviation of up to 0.03.
    tolerance = 0.1 if dtype == torch.bfloat16 else 0.03
    assert merged.dtype == dtype
    assert get_retained_fraction(merged, *small_update) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize(
    ("key", "value"), [("lora_alpha", "32"), ("r", "1"), ("r", 0), ("use_dora", True)]
)
def test_an_invalid_adapter_config_is_named(run_expecting_error, small_update, key, value):
    edit_json(Path("adapter/adapter_config.json"), **{key: value})
    message = run_expecting_error("export", "--ckpt", "adapter", "--out", "merged")
    assert f"adapter_config.json: {key} " in message


@pytest.mark.parametrize("name", ["base", "adapter"])
def test_the_generation_config_and_special_token_ids_are_kept(small_update, name):
    token_ids = {"bos_token_id": 1, "pad_token_id": 2}
    generation_config = token_ids | {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    edit_json(Path("base/config.json"), **token_ids)
    Path("base/generation_config.json").write_text(json.dumps(generation_config))
    reference = load_reference_model(pocketlm.export_model(ckpt=name, out="exported"))
    assert reference.config.to_dict().items() >= token_ids.items()
    assert reference.generation_config.to_dict().items() >= generation_config.items()


def read_gguf_field(path, key):
    return pytest.importorskip("gguf").GGUFReader(path).fields[key].contents()


@pytest.fixture
def chat_base(tmp_path):
    """A model whose EOS token is </s>, but whose template ends an answer with another token."""
    save_reference_model("qwen2", directory := tmp_path / "base")
    write_json(directory / "tokenizer_config.json", {"chat_template": CHATML_TEMPLATE})
    return directory


@pytest.mark.parametrize("keeps_template", [False, True])
def test_sampling_and_every_export_use_one_template(chat_base, run_script, keeps_template):
    if keeps_template:  # as the notice advises
        edit_json(chat_base / "tokenizer_config.json", eos_token="<|endoftext|>")
    data = write_records("a.jsonl", make_addition_records(2))
    for command in [
        ("sample", "--ckpt", "base", "--instruction", "Hi", "--max-new-tokens", 1),
        ("finetune_lora", "--base", "base", "--data", data, "--steps", 1, "--out", "lora"),
        ("export", "--ckpt", "base", "--out", "copy"),
        ("export", "--ckpt", "base", "--out", "a.gguf"),
    ]:
        assert run_script(*command).stderr.count("plain template") == (not keeps_template)
    templates = {
        read_json(Path(d, "tokenizer_config.json"))["chat_template"] for d in ("lora", "copy")
    }
    templates.add(read_gguf_field("a.gguf", "tokenizer.chat_template"))
    assert templates == {CHATML_TEMPLATE if keeps_template else PLAIN_TEMPLATE}


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_every_export_has_the_template_and_eos_token_of_an_adapter(chat_base, has_tokenizer_json):
    (chat_base / "chat_template.jinja").write_text("the base's")
    base, directory = open_checkpoint("base"), Path("adapter")
    directory.mkdir()
    adapter = Adapter(1, 1, {LAYER: (torch.zeros(1, 64), torch.zeros(96, 1))})
    save_adapter(directory, adapter, 0.0, base.config, base.base)
    config = {"chat_template": CHATML_TEMPLATE, "eos_token": "<|endoftext|>"}
    write_json(directory / "tokenizer_config.json", config)
    if has_tokenizer_json:
        shutil.copy(chat_base / "tokenizer.json", directory)

    tokenizer = open_checkpoint("adapter").tokenizer
    assert tokenizer.config == config and tokenizer.stop_token_ids == {1, 2}
    reference = load_reference_model(pocketlm.export_model(ckpt="adapter", out="merged"))
    assert reference.config.eos_token_id == reference.generation_config.eos_token_id == [1, 2]
    assert read_json(Path("merged/tokenizer_config.json")).items() >= config.items()
    pocketlm.export_model(ckpt="adapter", out="a.gguf")
    stop_ids = [read_gguf_field("a.gguf", f"tokenizer.ggml.{k}_token_id") for k in ("eos", "eot")]
    assert stop_ids == [2, 1]


def test_an_eos_token_that_the_vocabulary_lacks_is_named(chat_base, run_expecting_error):
    edit_json(chat_base / "tokenizer_config.json", eos_token="<|im_end|>")
    assert "'<|im_end|>' is not a special token" in run_expecting_error("sample", "--ckpt", "base")


def test_a_qlora_adapter_gives_the_validated_model(trained_runs, architecture, recwarn):
    peft = pytest.importorskip("peft")
    options = dict(data=write_records("a.jsonl", make_addition_records(4)), dtype="float32")
    target = "c_fc" if architecture == "gpt" else "up_proj"  # the other layers are rounded too
    result = pocketlm.finetune_model(
        base=trained_runs[architecture],
        quantize="nf4",
        targets=target,
        steps=3,
        out="lora",
        **options,
    )
    expected = pytest.approx(result.best_validation_loss, rel=1e-5)
    for directory in "lora", pocketlm.export_model(ckpt="lora", out="merged"):
        assert pocketlm.evaluate_model(ckpt=directory, **options)["loss"] == expected
    for method in "lora", "sft":
        pocketlm.finetune_model(method, base="lora", steps=1, out=f"next-{method}", **options)
        assert read_metric(f"next-{method}", "val_loss")[0] == expected
    assert open_checkpoint("next-lora").adapter.quantization == "nf4"

    recwarn.clear()
    peft.AutoPeftModelForCausalLM.from_pretrained("lora")
    assert not [warning for warning in recwarn if "peft" in warning.filename]
    path = Path("lora/adapter_model.safetensors")
    write_tensors(path, dict(read_tensors(path)))  # format 2 recorded no quantization
    assert pocketlm.evaluate_model(ckpt="lora", **options)["loss"] != expected


def test_an_existing_modelfile_is_kept(run_script, chat_base):
    pytest.importorskip("gguf")
    result = run_script("export", "--ckpt", "base", "--out", "chat.gguf")
    assert "ollama create my-model -f chat.Modelfile" in result.stderr
    Path("mine.Modelfile").write_text("mine")
    run_script("export", "--ckpt", "base", "--out", "mine.gguf")
    assert Path("mine.Modelfile").read_text() == "mine"


@pytest.mark.parametrize("flag", ["--seed=1", "--encoding=gbk"])
def test_export_rejects_flags_that_it_would_ignore(run_expecting_error, flag):
    assert "unrecognized" in run_expecting_error("export", "--out", "a", flag)


@pytest.fixture(params=["new", "empty", "model.gguf"])
def output_name(request):
    if request.param == "model.gguf":
        pytest.importorskip("gguf")
    if request.param == "empty":
        Path("empty").mkdir()
    return request.param


def get_writer_name(output_name):
    return "write_gguf" if output_name.endswith(".gguf") else "save_model"


def test_gguf_refuses_another_dtype(run_expecting_error):
    assert "--dtype float32" in run_expecting_error("export", "--out=a.gguf", "--dtype=float32")


def test_export_overwrites_nothing(run_script, run_expecting_error, trained_runs, output_name):
    Path(f"{output_name}.partial").mkdir()
    Path(f"{output_name}.partial/notes.txt").write_text("mine")
    run_script("export", "--ckpt", trained_runs["llama"], "--out", output_name)
    assert Path(f"{output_name}.partial/notes.txt").read_text() == "mine"
    assert set(Path().iterdir()) == {Path(output_name), Path(f"{output_name}.partial")}
    for name in output_name, trained_runs["llama"]:
        assert "exists" in run_expecting_error(
            "export", "--ckpt", trained_runs["gpt"], "--out", name
        )


def test_a_failed_export_can_be_retried(run_script, run_expecting_error, trained_runs, output_name):
    writer_name, paths_before = get_writer_name(output_name), set(Path().rglob("*"))

    def fill_disk(*arguments, write=getattr(export, writer_name), **keywords):
        write(*arguments, **keywords)
        raise OSError(errno.ENOSPC, "No space left on device")

    command = "export", "--ckpt", trained_runs["llama"], "--out", output_name
    with patch.object(export, writer_name, fill_disk):
        assert "No space left" in run_expecting_error(*command)
    assert set(Path().rglob("*")) == paths_before
    assert run_script(*command).stdout == f"Wrote {output_name}\n"


def test_only_one_of_two_concurrent_exports_succeeds(
    run_expecting_error, trained_runs, output_name
):
    writer_name = get_writer_name(output_name)

    def export_concurrently(*arguments, write=getattr(export, writer_name), **keywords):
        write(*arguments, **keywords)
        with patch.object(export, writer_name, write):
            pocketlm.export_model(ckpt=trained_runs["gpt"], out=output_name)

    with patch.object(export, writer_name, export_concurrently):
        command = "export", "--ckpt", trained_runs["llama"], "--out", output_name
        assert "exists" in run_expecting_error(*command)
    if output_name.endswith(".gguf"):
        fields = pytest.importorskip("gguf").GGUFReader(output_name).fields
        assert fields["general.architecture"].contents() == "gpt2"
    else:
        expected = trained_runs["gpt"] / "model.safetensors"
        assert_same_tensors(Path(output_name, "model.safetensors"), expected)
    assert not list(Path().rglob("*.partial"))


def test_export_into_the_working_directory(run_script, trained_runs):
    run_script("export", "--ckpt", trained_runs["llama"], "--out", ".")
    assert_same_tensors("model.safetensors", trained_runs["llama"] / "model.safetensors")


def test_a_file_that_another_program_has_open_is_replaced_later(tmp_path, monkeypatch):
    """On Windows, os.replace raises PermissionError while a reader has the file open."""
    write_json(path := tmp_path / "a.json", {"version": 1})
    with patch("os.replace", wraps=os.replace, side_effect=[PermissionError, DEFAULT]):
        write_json(path, {"version": 2})
    monkeypatch.setattr("pocketlm.storage.REPLACE_TIMEOUT", 0.01)
    with patch("os.replace", side_effect=PermissionError), pytest.raises(FileBusyError):
        write_json(path, {"version": 3})
    assert read_json(path) == {"version": 2} and list(tmp_path.iterdir()) == [path]
