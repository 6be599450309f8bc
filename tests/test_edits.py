"""Edit the model in a copy of the source tree. Run as a script, this file imports that copy."""

import json
import os
import re
import shutil
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import pocketlm
from helpers import (
    ROOT,
    assert_same_tensors,
    load_checkpoint,
    make_addition_records,
    make_small_model,
    read_metric,
    write_records,
)
from pocketlm.checkpoint.model import save_model
from pocketlm.device import DeviceConfig
from pocketlm.llama import Llama
from pocketlm.modeling import fingerprint, get_family
from pocketlm.training.metrics import MetricsLogger

DTYPES = "float32", "bfloat16"
SETTINGS = dict(config=ROOT / "tests" / "quick.json", device="cpu", layers=2, context=64, lr=0.02)
SETTINGS |= dict(steps=8, save_every=2, eval_tokens=512)
MIXTURE_OF_EXPERTS = """
class MixtureOfExperts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.width, 4, bias=False)
        self.experts = nn.ModuleList(MLP(config) for _ in range(5))  # the last is never selected

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        weights, selected = self.router(rows).softmax(-1).topk(2)
        output = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(selected == index)
            output.index_add_(0, row, (expert(rows[row]) * weights[row, slot, None]).type_as(rows))
        return output.view_as(hidden)


class MLP("""
EDITS = {  # (file, old text, new text)
    "attention_scale": [("llama.py", "enable_gqa=True", "enable_gqa=True, scale=1.0")],
    "squared_relu": [
        ("llama.py", "F.silu(self.gate_proj(hidden))", "F.relu(self.gate_proj(hidden)).square()")
    ],
    "config_field": [  # the edit in docs/editing.md
        ("llama.py", "    qk_norm: bool", "    logit_cap: float = 0.0\n    qk_norm: bool"),
        (
            "llama.py",
            "return self.lm_head(self.norm(hidden[:, predict_at]))",
            "logits = self.lm_head(self.norm(hidden[:, predict_at]))\n"
            "        cap = self.config.logit_cap\n"
            "        return cap * torch.tanh(logits / cap) if cap else logits",
        ),
        (
            "pocketlm/training/config.py",
            "    tied_head: bool",
            '    logit_cap: float = option(0.0, "soft cap of the logits; 0 disables it")\n'
            "    tied_head: bool",
        ),
    ],
    "mixture_of_experts": [
        ("llama.py", "\nclass MLP(", MIXTURE_OF_EXPERTS),
        ("llama.py", "self.mlp = MLP(config)", "self.mlp = MixtureOfExperts(config)"),
    ],
}


def run_in_edited_tree(edits, function, **arguments):
    """Call `function` in a new process that imports the edited copy, and return its stderr."""
    tree = Path("tree").absolute()
    shutil.copytree(
        ROOT / "pocketlm",
        tree / "pocketlm",
        ignore=shutil.ignore_patterns("*.pyc"),
        dirs_exist_ok=True,
    )
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tree)
    for name, old, new in edits:
        source = (tree / name).read_text(encoding="utf-8")
        assert source.count(old) == 1, old
        (tree / name).write_text(source.replace(old, new), encoding="utf-8")
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments, default=str)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stderr


def train_with_interruption(**keywords):
    def log_step(self, step, *arguments, original=MetricsLogger.log_step):
        if step == 5:
            raise KeyboardInterrupt
        original(self, step, *arguments)

    with patch.object(MetricsLogger, "log_step", log_step), pytest.raises(KeyboardInterrupt):
        pocketlm.train_model(**keywords)
    return pocketlm.train_model(**keywords | {"resume": keywords["out"]})


@torch.no_grad()
def check_inference(directory, dtype, text_file):
    """The fast paths must agree with the unoptimized model in float32, without a KV cache."""
    reference_model, tokenizer = load_checkpoint(directory)
    model = pocketlm.load_model(directory, device="cpu", dtype=dtype)
    ids, steps = tokenizer.encode("The cat sees"), []
    model.module.register_forward_hook(lambda _, inputs, logits: steps.append((inputs[0], logits)))
    model.generate("The cat sees", temperature=0, max_new_tokens=6)
    tokens, logits = (torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
    expected = reference_model(tokens)[:, len(ids) - 1 :].log_softmax(-1)
    tolerance = 1e-4 if dtype == "float32" else 0.15
    assert_close(logits.float().log_softmax(-1), expected, atol=tolerance, rtol=0)
    assert len(model.generate(["The", "The cat sees the"], max_new_tokens=4)) == 2
    losses = [
        pocketlm.evaluate_model(
            ckpt=directory, data=text_file, device="cpu", dtype=evaluation_dtype
        )["loss"]
        for evaluation_dtype in (dtype, "float32")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def check_edited_model(text_file, stock_run, flags, can_open_stock):
    examples = write_records("examples.jsonl", make_addition_records(4))
    for dtype in DTYPES:
        keywords = SETTINGS | flags | {"data": text_file, "dtype": dtype}
        pocketlm.train_model(**keywords, out=dtype)
        train_with_interruption(**keywords, out=f"resumed-{dtype}")
        assert_same_tensors(f"{dtype}/model.safetensors", f"resumed-{dtype}/model.safetensors")
        check_inference(dtype, dtype, text_file)

        keywords = {"data": examples, "dtype": dtype, "device": "cpu"}
        lora = pocketlm.finetune_model(
            base=dtype, steps=3, lr=0.01, out=f"lora-{dtype}", **keywords
        )
        merged = pocketlm.export_model(ckpt=lora.output_directory, out=f"merged-{dtype}")
        for directory in lora.output_directory, merged:
            loss = pocketlm.evaluate_model(ckpt=directory, **keywords)["loss"]
            assert loss == pytest.approx(lora.best_validation_loss, rel=0.01)
        config = pocketlm.load_model(merged).module.config
        assert all(
            getattr(config, name) == value for name, value in flags.items() if name != "model"
        )
        with pytest.raises(pocketlm.UserError, match="edited.*llama.cpp"):
            pocketlm.export_model(ckpt=merged, out="model.gguf")

        if can_open_stock:
            torch.save(compute_logits(stock_run, dtype), f"logits-{dtype}.pt")
        else:
            with pytest.raises(pocketlm.UserError, match="does not fit the model|undo the model"):
                pocketlm.load_model(stock_run)


@torch.no_grad()
def compute_logits(directory, dtype):
    model = pocketlm.load_model(directory, device="cpu", dtype=dtype)
    return model.module(torch.tensor([model.tokenizer.encode("The cat sees the dog.\nThe fox")]))


@pytest.fixture(scope="module")
def stock_losses(tmp_path_factory, text_file):
    with pytest.MonkeyPatch.context() as context:
        context.chdir(tmp_path_factory.mktemp("stock"))
        context.setattr(MetricsLogger, "plot_losses", lambda self: None)
        results = {d: pocketlm.train_model(**SETTINGS, data=text_file, dtype=d) for d in DTYPES}
    return {dtype: result.best_validation_loss for dtype, result in results.items()}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect_persists_and_is_never_saved_as_stock(
    name, text_file, trained_runs, stock_losses, run_expecting_error
):
    stock_run, flags = trained_runs["llama"], {"logit_cap": 2.0} if name == "config_field" else {}
    can_open_stock = name != "mixture_of_experts"
    arguments = dict(text_file=text_file, stock_run=stock_run, can_open_stock=can_open_stock)
    stderr = run_in_edited_tree(EDITS[name], check_edited_model, flags=flags, **arguments)

    changes_stock_models = name != "config_field"  # a stock model has logit_cap 0
    assert ("llama.py is edited, so the stock model" in stderr) == changes_stock_models
    assert "edited again" not in stderr
    for dtype in DTYPES:
        loss = min(read_metric(dtype, "val_loss"))
        assert loss != pytest.approx(stock_losses[dtype], abs=2e-4)
        if can_open_stock:
            logits = torch.load(f"logits-{dtype}.pt"), compute_logits(stock_run, dtype)
            assert ((logits[0] - logits[1]).abs().max() > 0.1) == changes_stock_models
        for directory in dtype, f"merged-{dtype}":
            config = json.loads(Path(directory, "config.json").read_text())
            assert config["model_type"] == "pocketlm_llama"
            assert config["architectures"] == ["PocketlmEditedModel"]
        for directory in dtype, f"lora-{dtype}", f"merged-{dtype}":
            assert "edited llama.py" in run_expecting_error("sample", "--ckpt", directory)
    message = run_expecting_error("export", "--ckpt", "float32", "--out", "model.gguf")
    assert "edited llama.py" in message and not Path("model.gguf").exists()
    message = run_expecting_error("train", "--resume", "float32", "--steps", 20)
    assert "edited llama.py" in message or "logit_cap" in message


def check_third_model(text_file):
    keywords = SETTINGS | {"data": text_file, "model": "mine", "dtype": "float32"}
    pocketlm.train_model(**keywords, out="run")
    train_with_interruption(**keywords, out="resumed")
    assert_same_tensors("run/model.safetensors", "resumed/model.safetensors")
    for dtype in DTYPES:
        check_inference("run", dtype, text_file)
    assert pocketlm.load_model("run", quantize="int8").generate("The", max_new_tokens=3)
    keywords = {"data": write_records("a.jsonl", make_addition_records(4)), "dtype": "float32"}
    lora = pocketlm.finetune_model(base="run", steps=3, out="lora", **keywords)
    for directory in "lora", pocketlm.export_model(ckpt="lora", out="merged"):
        loss = pocketlm.evaluate_model(ckpt=directory, **keywords)["loss"]
        assert loss == pytest.approx(lora.best_validation_loss, rel=1e-4)
        assert type(pocketlm.load_model(directory).module).__module__ == "pocketlm.mine"


def test_a_third_model_needs_only_its_registration(architecture, text_file, run_expecting_error):
    name = {"gpt": "GPT", "llama": "Llama"}[architecture]
    Path("tree/pocketlm").mkdir(parents=True)
    shutil.copy(ROOT / f"{architecture}.py", "tree/pocketlm/mine.py")
    registration = f'MODELS["mine"] = mine.{name}, mine.{name}Config\n\n# For type checking'
    edits = [
        (
            "pocketlm/modeling/__init__.py",
            "from pocketlm.gpt",
            "from pocketlm import mine\nfrom pocketlm.gpt",
        ),
        ("pocketlm/modeling/__init__.py", "# For type checking", registration),
    ]
    assert "edited" not in run_in_edited_tree(edits, check_third_model, text_file=text_file)
    assert "needs the model mine" in run_expecting_error("sample", "--ckpt", "lora")


def train_and_reopen(text_file, stock_run):
    pocketlm.train_model(**SETTINGS, data=text_file, out="run")
    pocketlm.load_model(stock_run)


def test_a_comment_only_edit_stays_stock(text_file, trained_runs):
    edits = [("llama.py", "class MLP(", "# A comment.\nclass MLP(")]
    arguments = {"text_file": text_file, "stock_run": trained_runs["llama"]}
    assert "edited" not in run_in_edited_tree(edits, train_and_reopen, **arguments)
    assert json.loads(Path("run/config.json").read_text())["model_type"] == "llama"
    assert pocketlm.load_model("run").generate("The", temperature=0, max_new_tokens=3)


def test_transformers_rejects_an_edited_directory(trained_runs, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setitem(fingerprint.REFERENCE_FINGERPRINTS, ("llama", True), [0.0])
    directory = pocketlm.export_model(ckpt=trained_runs["llama"], out="edited")
    with pytest.raises(ValueError, match="pocketlm_llama"):
        transformers.AutoModelForCausalLM.from_pretrained(directory)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_loading_keeps_shared_weights_and_buffers(
    dtype, trained_runs, monkeypatch, tmp_path
):
    def initialize_edited_model(self, config, original=Llama.__init__):
        original(self, config)
        self.layers[1].mlp.up_proj.weight = self.layers[0].mlp.up_proj.weight
        self.register_buffer("gain", torch.ones(1), persistent=False)

    stock, tokenizer = load_checkpoint(trained_runs["llama"])
    monkeypatch.setattr(Llama, "__init__", initialize_edited_model)
    monkeypatch.setattr(fingerprint, "fingerprint_cache", {})
    (edited := Llama(stock.config)).load_state_dict(stock.state_dict())
    save_model(tmp_path, edited, tokenizer)
    model, _ = load_checkpoint(tmp_path, DeviceConfig(torch.device("cpu"), dtype), "int8")
    for block in model.layers:
        actual, expected = block.mlp.up_proj.weight.float(), edited.layers[0].mlp.up_proj.weight
        assert_close(actual, expected, atol=0.005, rtol=0)
    assert model.gain.dtype == dtype


def test_the_documented_edit_is_the_tested_one():
    page = (ROOT / "docs" / "editing.md").read_text(encoding="utf-8")
    [page] = [section for section in page.split("\n## ") if "logit_cap" in section]
    added_lines = re.findall(r"(?m)^\+ *(.*?)(?:  #.*)?$", page)
    new_text = "\n".join(new for _, _, new in EDITS["config_field"])
    assert len(added_lines) == 5 and all(line in new_text for line in added_lines)


def make_sliding_window_edit(width):
    call = "output = self.attention_kernel("
    distance = "(positions[:, None, :, None] - positions[:, None, None, :])"
    return call, f"mask = ({distance} >= 0) & ({distance} < {width}); {call}"


def make_block_edit(statement):
    return "self.mlp = MLP(config)", f"self.mlp = MLP(config); {statement}"


HEAD_INPUT, BLOCKS = "hidden[:, predict_at]", "Block(config) for _ in range(config.layers)"
SOFT_CAPPED_HEAD = "(lambda x: 50 * (self.lm_head(x) / 50).tanh())"
SOURCE_EDITS = {  # name -> (old text, new text, whether the result is stock)
    "unchanged": ("", "", True),
    "eager_attention": ("= F.scaled_dot_product_attention", "= eager_attention", True),
    "initialization": ("std=0.02", "std=0.01", True),
    "window_512": (*make_sliding_window_edit(512), False),
    "window_4096": (*make_sliding_window_edit(4096), False),
    "epsilon": ("config.norm_epsilon", "1e-6", False),
    "soft_cap": ("return self.lm_head", f"return {SOFT_CAPPED_HEAD}", False),
    "zero_buffer": (*make_block_edit("self.register_buffer('bias', torch.zeros(4))"), False),
    "unused_layer": (*make_block_edit("self.head = nn.Linear(2, 2)"), False),
    "shared_blocks": (BLOCKS, "[Block(config)] * config.layers", False),
    "random_noise": (HEAD_INPUT, f"{HEAD_INPUT} + torch.randn(self.config.width)", False),
    "tied_head_only": (HEAD_INPUT, f"{HEAD_INPUT}.roll(int(self.config.tied_head), -1)", False),
    "minimum_width": (*make_block_edit("assert config.width > 16"), False),
}


@pytest.mark.parametrize("name", SOURCE_EDITS)
def test_the_fingerprint_distinguishes_edits_from_refactoring(architecture, name, monkeypatch):
    old, new, expected = SOURCE_EDITS[name]
    source = (ROOT / f"{architecture}.py").read_text(encoding="utf-8")
    assert old in source
    monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
    exec(source.replace(old, new), vars(module))
    monkeypatch.setattr(fingerprint, "build_model", vars(module).get("GPT") or module.Llama)
    config, fingerprints = make_small_model(architecture).config, []
    for seed in range(2):
        monkeypatch.setattr(fingerprint, "fingerprint_cache", {})
        random_state = torch.manual_seed(seed).get_state()
        fingerprints.append(fingerprint.compute_output_fingerprint(config))
        assert torch.equal(torch.get_rng_state(), random_state)
    assert fingerprint.is_reference_architecture(config) == expected
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference_mode", "autocast", "meta"],
)
@pytest.mark.parametrize("tied_head", [True, False])
def test_reference_fingerprints_match_with_a_margin_in_any_context(context, tied_head, monkeypatch):
    variants = [("gpt", {}), ("llama", {}), ("llama", {"qkv_bias": 1}), ("llama", {"qk_norm": 1})]
    configs = [make_small_model(name, tied_head=tied_head, **o).config for name, o in variants]
    monkeypatch.setattr(fingerprint, "fingerprint_cache", {})
    for config in configs:
        with context():
            actual = fingerprint.compute_output_fingerprint(config)
        expected = fingerprint.REFERENCE_FINGERPRINTS[get_family(config), tied_head]
        assert actual == pytest.approx(expected, abs=fingerprint.TOLERANCE / 4)


def test_an_untied_fingerprint_of_format_2_is_accepted_for_a_tied_model(monkeypatch, caplog):
    monkeypatch.setattr(fingerprint, "fingerprint_cache", {})
    monkeypatch.setattr(torch.nn.functional, "silu", torch.relu)
    config = make_small_model("llama").config
    stored = fingerprint.compute_output_fingerprint(replace(config, tied_head=False))
    assert config.tied_head and not fingerprint.is_reference_architecture(config)
    fingerprint.check_output_fingerprint("run", config, stored)
    assert not caplog.text


def test_a_second_edit_opens_the_run_with_a_warning(monkeypatch, caplog):
    config = make_small_model("gpt").config
    monkeypatch.setitem(fingerprint.REFERENCE_FINGERPRINTS, ("gpt2", True), [0.0])
    fingerprint.check_output_fingerprint(
        "run", config, fingerprint.compute_output_fingerprint(config)
    )
    assert not caplog.text
    fingerprint.check_output_fingerprint("run", config, [1.0])
    assert "gpt.py has been edited again since run was saved" in caplog.text


if __name__ == "__main__":
    assert Path("tree").samefile(pocketlm.ROOT)
    with patch.object(MetricsLogger, "plot_losses"):
        globals()[sys.argv[1]](**json.loads(sys.argv[2]))
