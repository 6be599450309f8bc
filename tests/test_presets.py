"""How presets, the size of the text and flags determine the settings."""

import json
import random
import re
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file

import pocketlm
from helpers import (
    QUICK_FLAGS,
    ROOT,
    create_settings,
    make_addition_records,
    make_text,
    read_metric,
    write_records,
)
from pocketlm import SCRIPTS
from pocketlm.data.pretraining import CorpusStatistics, PretrainingData
from pocketlm.training.config import TrainSettings
from pocketlm.training.presets import MODEL_KEYS, PRESETS, split_step
from pocketlm.training.run import Run

CASES = ROOT / "tests" / "cases"


@pytest.fixture
def resolve_settings(monkeypatch):
    """Return the settings with which an API call would start to train."""

    def resolve_settings(function, **keywords):
        resolved = {}

        def record_settings(run, settings, *arguments, **options):
            resolved.update(asdict(settings))
            raise StopIteration

        with monkeypatch.context() as context, suppress(StopIteration):
            context.setattr(Run, "start", record_settings)
            function(**keywords)
        return resolved

    return resolve_settings


def choose_flags(settings, generator, excluded=()):
    names = [key for key, value in settings.items() if value not in (None, "", (), [])]
    names = [name for name in names if name not in excluded]
    return {name: settings[name] for name in generator.sample(names, generator.randint(1, 6))}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_flag_at_its_resolved_value_changes_no_setting_of_a_preset(preset):
    def resolve(statistics, arguments):
        settings = create_settings(statistics, **arguments)
        return asdict(
            split_step(settings, arguments, 4096) if settings.tokens_per_step else settings
        )

    generator = random.Random(0)
    other_flags = [{}, {"model": "gpt"}, {"width": 192}, {"optimizer": "adamw"}, {"epochs": 2}]
    for _ in range(150):
        byte_count = int(10 ** generator.uniform(2, 8))
        statistics = CorpusStatistics(byte_count, generator.random() < 0.3, byte_count < 640)
        arguments = {"config": preset} | generator.choice(other_flags)
        expected = resolve(statistics, arguments)
        assert resolve(statistics, arguments | choose_flags(expected, generator)) == expected


@pytest.mark.parametrize("method", ["train", "init_from", "lora", "sft", "dpo"])
@pytest.mark.parametrize("example_count", [8, 40])
def test_a_flag_at_its_resolved_value_changes_no_setting_of_a_script(
    resolve_settings, trained_runs, method, example_count
):
    function, keywords = pocketlm.finetune_model, {"method": method, "base": trained_runs["llama"]}
    records = [
        r | {"chosen": "Yes", "rejected": "No"} for r in make_addition_records(example_count)
    ]
    keywords["data"], excluded = write_records("a.jsonl", records), set()
    if method == "lora":
        excluded = {"embedding_lr_scale", "head_lr_scale"}  # which it does not offer
    if method in ("train", "init_from"):
        Path("a.txt").write_text(make_text(10 * example_count))
        function, keywords = pocketlm.train_model, {"data": "a.txt"}
    if method == "init_from":
        keywords["init_from"], excluded = trained_runs["llama"], MODEL_KEYS
    expected, generator = resolve_settings(function, **keywords), random.Random(0)
    for _ in range(12):
        flags = choose_flags(expected, generator, excluded)
        assert resolve_settings(function, **keywords | flags) == expected, flags


@pytest.mark.parametrize(
    ("arguments", "derived"),
    [
        ({"optimizer": "adamw"}, {"lr": pytest.approx(0.014 * 0.4 / 1.28)}),
        ({"width": 256}, {"lr": 0.007, "mlp_width": 512}),
        ({"heads": 8}, {"kv_heads": 8}),
        ({"model": "gpt"}, {"kv_heads": None, "rope_base": None}),
        ({"tied_head": True}, {}),
        ({"init": "xavier"}, {}),
        ({"steps": 7, "batch_size": 3}, {}),
    ],
)
def test_a_flag_changes_only_what_derives_from_it(arguments, derived):
    expected = asdict(create_settings()) | arguments | derived
    assert asdict(create_settings(**arguments)) == expected


def test_a_config_file_does_not_adapt_and_may_serve_either_architecture():
    path = str(CASES / "three_lines_config.json")
    settings = create_settings(CorpusStatistics(5000), config=path, model="gpt")
    assert (settings.steps, settings.batch_size, settings.lr) == (1000, 16, 0.01)


@pytest.mark.parametrize(("chinese_count", "expected"), [(1200, False), (60_000, True)])
def test_only_a_mostly_chinese_text_has_a_large_alphabet(chinese_count, expected):
    chinese = "".join(chr(0x4E00 + index % 1200) for index in range(chinese_count))
    Path("a.txt").write_text(chinese + make_text(9000), encoding="utf-8")
    statistics = PretrainingData(TrainSettings(data=["a.txt"])).compute_statistics()
    assert statistics.has_large_alphabet == expected


@pytest.mark.parametrize("preset", ["tiny", "speedrun", "small", "gpt-7m", str(QUICK_FLAGS[1])])
def test_pretraining_evaluates_within_two_epochs(resolve_settings, text_file, preset, caplog):
    with caplog.at_level("INFO", "pocketlm"):
        settings = resolve_settings(pocketlm.train_model, config=preset, data=text_file)
    [token_count] = re.findall(r"([\d,]+) tokens to train on", caplog.text)
    tokens_per_step = settings["batch_size"] * settings["context"]
    assert settings["eval_every"] * tokens_per_step <= 2 * int(token_count.replace(",", ""))
    assert " epochs)" in caplog.text


def test_finetuning_evaluates_within_two_epochs(resolve_settings, trained_runs):
    keywords = {"base": trained_runs["llama"], "records": make_addition_records(40)}
    assert resolve_settings(pocketlm.finetune_model, **keywords)["eval_every"] == 4  # of 38 / 16
    assert resolve_settings(pocketlm.finetune_model, **keywords, eval_every=9)["eval_every"] == 9


def test_the_default_run_on_a_few_pages_beats_guessing_and_reports_overfitting(run_script):
    Path("a.txt").write_bytes((ROOT / "LICENSE").read_bytes() + (ROOT / "gpt.py").read_bytes())
    result = run_script("train", "--data", "a.txt", "--steps", 300, "--device", "cpu")
    assert (
        min(read_metric("runs/tiny", "val_loss")) < 0.85 * read_metric("runs/tiny", "train_loss")[0]
    )
    assert "Stopped early: the model overfits" in result.stderr and "--dropout" in result.stderr


@pytest.mark.parametrize(
    "keywords", [{}, {"config": CASES / "three_lines_config.json", "steps": 100}]
)
def test_a_text_too_short_for_validation_is_learned_whole(keywords):
    result = pocketlm.train_model(data=CASES / "three_lines.txt", device="cpu", **keywords)
    model = pocketlm.load_model(result.output_directory)
    assert result.best_validation_loss < 0.05
    for line in (CASES / "three_lines.txt").read_text().splitlines():
        prompt = line.split()[0]
        assert prompt + model.generate(prompt, temperature=0, stop="\n") == line


def test_an_lr_scale_of_0_freezes_the_embedding(run_script, text_file):
    flags = [*QUICK_FLAGS, "--data", text_file, "--no-tied-head", "--embedding-lr-scale", 0]
    run_script("train", *flags, "--save-every", 1, "--keep-checkpoints", "--out", "run")
    first, last = (load_file(f"run/step-{step}/model.safetensors") for step in (1, 6))
    unchanged = [key for key in first if first[key].equal(last[key])]
    assert unchanged == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_starts_with_an_example_and_the_common_flags(script, capsys):
    with pytest.raises(SystemExit):
        import_module(script).main(["--help"])
    text = capsys.readouterr().out
    assert text.splitlines()[1].startswith("example: ")
    assert re.findall(r"(?m)^([a-z ]+):$", text)[:2] == ["options", "most used"]


def test_help_shows_the_defaults_of_a_run_without_flags(resolve_settings, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        import_module("train").main(["--help"])
    pattern = r"(?m)^  --([\w-]+).*(?:\n {4}.*)?\(default: (\S+)\)$"
    shown = dict(re.findall(pattern, capsys.readouterr().out))
    settings = resolve_settings(pocketlm.train_model)
    assert len(shown) > 30 and json.loads(shown["layers"]) == 2
    assert shown == {name: str(settings[name.replace("-", "_")]) for name in shown}
