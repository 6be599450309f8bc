"""The documentation must match the code."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from helpers import QUICK_FLAGS, ROOT, create_settings, read_metric
from pocketlm import SCRIPTS
from pocketlm.cli import format_flag, parse_arguments
from pocketlm.evaluate import EvaluateSettings
from pocketlm.export import ExportSettings
from pocketlm.finetune_dpo import DpoSettings
from pocketlm.finetune_lora import LoraSettings
from pocketlm.finetune_sft import SftSettings
from pocketlm.generation_config import SampleSettings
from pocketlm.training.config import TrainSettings
from pocketlm.training.presets import PRESETS, expand_config_file

SETTINGS_CLASSES = {
    settings_class.script: settings_class
    for settings_class in (
        TrainSettings,
        SampleSettings,
        LoraSettings,
        SftSettings,
        DpoSettings,
        EvaluateSettings,
        ExportSettings,
    )
}
FLAGS = {format_flag(field.name) for cls in SETTINGS_CLASSES.values() for field in fields(cls)}
FLAGS |= {"--help", "--version"}
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ROOT_SCRIPTS = sorted(set(ROOT.glob("*.py")) - {ROOT / "conftest.py"})
README_NAMES = ["README.md", "README.zh.md"]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_text(path):
    return path.read_text(encoding="utf-8")


def find_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", read_text(path), re.DOTALL)


def find_flags(text, prefix=""):
    """Return the flags that follow `prefix`, with --no-NAME as --NAME."""
    flags = re.findall(rf"{prefix}(--[a-z][\w-]*)", text)
    return {flag.replace("--no-", "--") for flag in flags}


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_text(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_command_parses():
    pattern = rf"(?:pocketlm |\b)({'|'.join(SETTINGS_CLASSES)})(?:\.py)? (--[^`\n&|]*)"
    # A text block holds output, or commands for edited code.
    texts = [re.sub(r"```text\n.*?```", "", read_text(page), flags=re.DOTALL) for page in PAGES]
    commands = [command for text in texts for command in re.findall(pattern, text)]
    assert {script for script, _ in commands} == SETTINGS_CLASSES.keys() == set(SCRIPTS)
    for script, arguments in commands:
        argv = shlex.split(arguments, comments=True)
        if len(argv) == 1:  # prose may name a script's flag without its value
            flags = {format_flag(field.name) for field in fields(SETTINGS_CLASSES[script])}
            assert argv[0] in flags | {"--help"}, script
        else:
            config = parse_arguments(SETTINGS_CLASSES[script], argv).get("config")
            assert config is None or config in PRESETS or config.endswith(".json")


@for_each_page
def test_every_flag_in_a_page_exists(page):
    other_flags = set()
    for path in [ROOT / "conftest.py", *ROOT.glob("examples/*.py")]:
        other_flags |= find_flags(read_text(path), prefix=r'(?:addoption|add_argument)\(\s*"')
    assert find_flags(read_text(page), prefix="`") <= FLAGS | other_flags


def test_every_flag_in_a_message_exists():
    for path in [*ROOT_SCRIPTS, *ROOT.glob("pocketlm/**/*.py")]:
        assert find_flags(read_text(path)) <= FLAGS, path


@for_each_page
def test_every_link_target_exists(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_text(page)):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in get_anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("name", README_NAMES)
def test_the_readme_lists_every_script_and_subpackage(name):
    labels = [path.name for path in ROOT_SCRIPTS]
    labels += [f"pocketlm/{path.parent.name}/" for path in ROOT.glob("pocketlm/*/__init__.py")]
    assert [label for label in labels if f"[{label}]" not in read_text(ROOT / name)] == []


@pytest.mark.parametrize("name", README_NAMES)
def test_the_readme_links_every_page(name):
    linked_stems = set(re.findall(r"\]\(docs/([\w-]+)(?:\.zh)?\.md", read_text(ROOT / name)))
    assert linked_stems == {page.name.partition(".")[0] for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("name", PRESETS)
def test_the_preset_table_matches_the_presets(name):
    settings = create_settings(config=name)
    batch_tokens = settings.batch_size * settings.grad_accum * settings.context
    values = settings.context, settings.tokens_per_step or batch_tokens, settings.steps
    [row] = re.findall(
        rf"(?m)^\| `{name}`(?: \(default\))? \|.*", read_text(ROOT / "docs/training.md")
    )
    assert " | ".join(f"{value:,}" for value in values) in row


def test_the_changelog_config_files_are_valid(tmp_path):
    contents = re.findall(r"`(\{.*\})`", read_text(ROOT / "CHANGELOG.md"))
    assert contents
    for content in contents:
        (path := tmp_path / "old.json").write_text(content)
        arguments = {"config": str(path)}
        assert expand_config_file(arguments) == json.loads(content) | arguments


def test_the_tour_code_prints_the_shape_in_its_comment(capsys):
    [code] = find_code_blocks(ROOT / "docs" / "tour.md", "python")
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]


def test_the_edits_of_the_editing_page_apply_and_train(text_file):
    copy = Path("copy")
    shutil.copytree(ROOT / "pocketlm", copy / "pocketlm")
    for path in ROOT_SCRIPTS:
        shutil.copy(path, copy)
    diffs = "".join(find_code_blocks(ROOT / "docs" / "editing.md", "diff"))
    for name, hunk in re.findall(r"(?ms)^--- (\S+)\n(.*?)(?=^--- |\Z)", diffs):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
        assert read_text(copy / name).count(old) == 1, old
        (copy / name).write_text(read_text(copy / name).replace(old, new), encoding="utf-8")
    shutil.copy(copy / "llama.py", copy / "mine.py")
    flags = [
        *QUICK_FLAGS,
        "--data",
        text_file,
        "--model",
        "mine",
        "--logit-cap",
        15,
        "--out",
        "run",
    ]
    for arguments in flags, ["--resume", "run", "--steps", 8]:
        command = [sys.executable, copy / "train.py", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
    assert len(read_metric("run-2", "embedding_std")) == 2
    assert json.loads(read_text(Path("run-2/config.json")))["pocketlm_fields"]["logit_cap"] == 15
