"""Inputs that version 0.1.0 parsed incorrectly. Each file in cases/ has a public dataset layout."""

import gzip
import io
import json
import logging
import os
import random
import re
from contextlib import redirect_stdout
from datetime import date
from pathlib import Path

import pytest

from chat_helpers import create_chat_tokenizers
from helpers import (
    QUICK_FLAGS,
    SMOLLM_INSTRUCT,
    make_addition_records,
    make_small_model,
    make_text,
    require_pretrained,
    write_records,
)
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import save_model
from pocketlm.data import corpus
from pocketlm.data.columns import Columns
from pocketlm.data.corpus import Corpus
from pocketlm.data.records import load_records
from pocketlm.data.sft import format_example, tokenize_records
from pocketlm.errors import UserError
from pocketlm.finetune_sft import SftSettings
from pocketlm.process import print_text
from pocketlm.tokenization.bpe import END_OF_TEXT, train_bpe
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.tokenization.tokenizer import create_tokenizer
from pocketlm.training.finetuning import load_dataset
from test_data import prepare_corpus, read_documents

CASES = Path(__file__).parent / "cases"


def format_turn(question, answer, is_trained=True):
    output = f" {answer}{END_OF_TEXT}"
    return f"Instruction: {question}\nOutput:" + (f"[[{output}]]" if is_trained else output)


def format_call(arguments):
    return f'<tool_call>\n{{"name": "set_lamp", "arguments": {arguments}}}\n</tool_call>'


FRUIT_TURN, REJECTED_TURN = (
    format_turn("Name a fruit.", "A pear."),
    format_turn("Name a fruit.", "A brick."),
)
REASONING_TURN = format_turn("Is 91 prime?", "<think>\n7 times 13 is 91.\n</think>\n\nNo.")
LAMP_TOOL = json.dumps(json.loads((CASES / "tool_call_with_text.jsonl").read_bytes())["tools"][0])
EXPECTED_TEXTS = {
    "alpaca_history.json": "You work at a library.\n"
    + format_turn("When do you open on Mondays?", "At nine.")
    + format_turn("And on Sundays?", "At noon."),
    "dolly.jsonl": format_turn("When did the bridge open?\nThe bridge opened in 1931.", "In 1931."),
    "question_context_answer.jsonl": format_turn(
        "CREATE TABLE vessel (id INT)\nHow many boats are there?", "SELECT COUNT(*) FROM vessel"
    ),
    "rag_instruction_question.jsonl": format_turn(
        "Answer from the passage.\nThe ferry leaves at six.\nWhen does the ferry leave?", "At six."
    ),
    "orca.jsonl": "Reply in French.\n" + format_turn("Name a fruit.", "Une poire."),
    "text_response.jsonl": format_turn("How old?", "31"),
    "weight_zero.jsonl": format_turn("What is 6 times 7?", "It is 48.", is_trained=False)
    + format_turn("Check again.", "It is 42."),
    "kto_label.json": format_turn("What is 5 times 5?", "It is 25."),
    "reasoning_content.jsonl": REASONING_TURN,
    "inline_think.jsonl": REASONING_TURN,
    "tool_call_with_text.jsonl": f"<tools>\n{LAMP_TOOL}\n</tools>\n"
    + format_turn("Dim the lamp.", "Dimming it now.\n" + format_call('{"level": 20}')),
    "tool_call_only.jsonl": format_turn("Dim the lamp.", format_call('{"level": 20}')),
    "sharegpt_function_call.json": '<tools>\n{"name": "set_lamp"}\n</tools>\n'
    + format_turn("Dim the lamp.", format_call("{}"))
    + format_turn('<tool_response>\n{"ok": true}\n</tool_response>', "Done."),
    "content_parts.jsonl": FRUIT_TURN,
    "bare_message_list.jsonl": f"Be brief.\n{FRUIT_TURN}",
    "developer_role.jsonl": "x\n" + format_turn("hi", "a"),
    "firefly_conversation.jsonl": FRUIT_TURN,
    "empty_output.json": FRUIT_TURN,
    "sep_line.csv": FRUIT_TURN,
}
EXPECTED_PAIRS = {
    "hh_transcript.jsonl": [FRUIT_TURN, REJECTED_TURN],
    "dpo_system.jsonl": [f"Be brief.\n{FRUIT_TURN}", f"Be brief.\n{REJECTED_TURN}"],
    "dpo_continuation.jsonl": [
        format_turn("Q?", "a") + format_turn("more", "b"),
        format_turn("Q?", "no"),
    ],
}


def save_base_model(directory, tokenizer):
    directory.mkdir(exist_ok=True)
    model = make_small_model("llama", tokenizer.vocab_size, context=1024)
    save_model(directory, model, tokenizer)
    return directory


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"), create_tokenizer(train_bpe("", 0)))


@pytest.fixture
def dry_run(run_script, base):
    """Return the output of --dry-run, with the parsed `examples` and their `texts`."""

    def dry_run(path, *flags, script="finetune_lora", base=base):
        result = run_script(script, "--base", base, "--data", path, "--dry-run", *flags)
        result.examples = [json.loads(line) for line in result.stdout.splitlines()]
        result.texts = [example["text"] for example in result.examples]
        return result

    return dry_run


@pytest.fixture
def get_lora_error(run_expecting_error, base):
    return lambda path, *flags: run_expecting_error(
        "finetune_lora", "--base", base, "--data", path, *flags
    )


@pytest.mark.parametrize("name", EXPECTED_TEXTS)
def test_an_instruction_record_yields_the_expected_training_text(dry_run, name):
    assert dry_run(CASES / name).texts == [EXPECTED_TEXTS[name]]


@pytest.mark.parametrize("name", EXPECTED_PAIRS)
def test_chosen_and_rejected_sequences_have_the_full_prompt(dry_run, name):
    assert dry_run(CASES / name, script="finetune_dpo").texts == ["\n".join(EXPECTED_PAIRS[name])]


def test_the_history_of_a_preference_is_masked_from_the_loss(dry_run):
    record = {"instruction": "Name a fruit.", "chosen": "A pear.", "rejected": "A brick."}
    path = write_records("a.jsonl", [record | {"history": [["Hi", "Hello"]]}])
    history = format_turn("Hi", "Hello", is_trained=False)
    assert dry_run(path, script="finetune_dpo").texts == [
        f"{history}{FRUIT_TURN}\n{history}{REJECTED_TURN}"
    ]


def test_a_dry_run_describes_each_example_and_writes_nothing(dry_run):
    result = dry_run(CASES / "dolly.jsonl")
    [text], source = result.texts, f"{CASES / 'dolly.jsonl'} line 1"
    token_count = len(re.sub(r"\[\[|\]\]", "", text).replace(END_OF_TEXT, "."))
    assert result.examples == [
        dict(source=source, split="train", token_count=token_count, text=text)
    ]
    assert result.stderr.count("Unused keys: category\n") == 1 and not any(Path().iterdir())


def test_an_unknown_key_with_prose_needs_a_role(dry_run, get_lora_error):
    path = CASES / "unknown_prose_key.jsonl"
    assert re.search(
        'line 1: the key "background".*--columns context=background', get_lora_error(path)
    )
    result = dry_run(path, "--columns", "context=background")
    assert "gate?\nAfter the storm" in result.texts[0] and "Unused keys: id\n" in result.stderr
    assert "storm" not in dry_run(path, "--columns", "ignore=background").texts[0]


def test_columns_map_unknown_keys_to_roles(dry_run, get_lora_error):
    path = CASES / "content_summary.jsonl"
    assert re.search("content.*summary.*--columns", get_lora_error(path))
    result = dry_run(path, "--columns", "prompt=content", "answer=summary")
    assert result.texts == [format_turn("type#coat*colour#green", "A green coat for spring.")]


@pytest.mark.parametrize(
    ("name", "reason", "line"),
    [("kto_label.json", "answer marked wrong", 2), ("empty_output.json", "empty answer", 7)],
)
def test_skipped_records_are_counted_with_the_first_location(dry_run, name, reason, line):
    expected = f"Skipped 1 of 2 records: {reason} (first: {CASES / name} line {line})"
    assert expected in dry_run(CASES / name).stderr


@pytest.mark.parametrize("template_name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("name", ["reasoning_content.jsonl", "inline_think.jsonl"])
def test_a_reasoning_template_gets_one_think_block(dry_run, template_name, name):
    base = save_base_model(Path("base"), create_chat_tokenizers(template_name)[0])
    [text] = dry_run(CASES / name, base=base).texts
    assert text.count("<think>") == 1 and re.search(r"\[\[(<think>\n)?7 times 13.*\n</think>", text)


def test_special_tokens_in_a_text_record_are_encoded_as_special():
    transformers = pytest.importorskip("transformers")
    checkpoint = open_checkpoint(require_pretrained(SMOLLM_INSTRUCT))
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint.source.directory)
    records = load_records([str(CASES / "chatml_text.jsonl")], "utf-8", Columns())
    [example] = tokenize_records(records, ChatTemplate(checkpoint.tokenizer), 1024)
    expected = reference.encode(json.loads((CASES / "chatml_text.jsonl").read_bytes())["text"])
    assert example.sequences[0].tokens.tolist() == expected and len(expected) == 18


@pytest.mark.parametrize("kind", ["image_url", "input_audio"])
def test_an_image_or_audio_part_is_an_error(get_lora_error, kind):
    question = {
        "role": "user",
        "content": [{"type": "text", "text": "a"}, {"type": kind, kind: {}}],
    }
    path = write_records("a.jsonl", [[question, {"role": "assistant", "content": "b"}]])
    assert f"{kind}, but only text is supported" in get_lora_error(path)


def test_a_truncated_array_is_an_error(get_lora_error):
    assert "truncated.json is incomplete" in get_lora_error(CASES / "truncated.json")


def test_a_title_row_is_skipped_with_one_notice(dry_run):
    result = dry_run(CASES / "title_row.csv")
    assert result.texts == [FRUIT_TURN, format_turn("Name a river.", "The Nile.")]
    assert result.stderr.count("the header is on line 3") == 1


def test_control_characters_do_not_reach_the_terminal(run_script, base):
    flags = [
        "--base",
        base,
        "--data",
        CASES / "escape_codes.jsonl",
        "--steps",
        1,
        "--device",
        "cpu",
    ]
    result = run_script("finetune_lora", *flags)
    assert r"\x1b[31mred" in result.stderr and not {"\x1b", "\x07"} & set(
        result.stderr + result.stdout
    )
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with redirect_stdout(terminal):
        print_text("\x1b[2J\tgenerated")
    assert terminal.getvalue() == "\\x1b[2J\tgenerated\n"


def test_a_json_table_of_prose_in_a_directory_needs_a_text_column(run_expecting_error):
    message = run_expecting_error("train", *QUICK_FLAGS, "--data", CASES / "json_corpus")
    assert re.search("stories.json.*story.*source.*--columns", message)
    training, *_ = prepare_corpus(CASES / "json_corpus", columns=["text=story"], val_share=0)
    assert "A fox found a red kite" in training and "The baker woke" in training


def test_a_package_json_is_skipped_and_named(caplog):
    caplog.set_level(logging.INFO)
    Path("index.js").write_text("let a = 1")
    package = {"name": "a", "description": "A small tool that sorts the lines of a file."}
    Path("package.json").write_text(json.dumps(package, indent=2))
    assert read_documents(".") == ["let a = 1"] and "package.json" in caplog.text


def test_a_title_file_and_chapters_give_a_bounded_validation_fraction():
    Path("00.txt").write_text("A Title")
    for number in range(1, 22):
        Path(f"{number:02}.txt").write_text(make_text(200, seed=number))
    training, validation = prepare_corpus(".")[3]
    assert 0.05 <= len(validation) / (len(training) + len(validation)) <= 0.2


def test_chats_with_the_same_first_turn_are_not_duplicates(dry_run):
    chats = [{"conversations": ["Hi", "Hello", f"Say {n}", f"{n}"]} for n in range(300)]
    path = write_records("a.jsonl", chats + make_addition_records(100) + chats[:100])
    splits = {"train": [], "validation": []}
    for example in dry_run(path, "--val-share", 0.1).examples:
        splits[example["split"]].append(example["text"])
    assert 25 <= len(splits["validation"]) <= 100
    assert not set(splits["train"]) & set(splits["validation"])


def test_the_split_depends_on_the_records_and_not_on_the_date_or_their_order():
    base = save_base_model(Path("base"), create_chat_tokenizers("llama3_2")[0])
    records, splits = make_addition_records(100), []
    for day in 1, 2:
        random.Random(day).shuffle(records)
        settings = SftSettings(base=str(base), data=[write_records("a.jsonl", records)])
        dataset = load_dataset(settings, {}, date(2020, 2, day))
        texts = [format_example(e, dataset.checkpoint.tokenizer) for e in dataset.validation]
        splits.append({text.partition(f"0{day} Feb 2020")[2] for text in texts})
    assert splits[0] == splits[1] and len(splits[0]) == 5


def test_a_gzipped_corpus_has_the_same_split_and_size_cap(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_VALIDATION_BYTES", 500)
    Path("a.txt").write_text(make_text(seed=7))
    Path("a.txt.gz").write_bytes(gzip.compress(Path("a.txt").read_bytes()))
    texts = prepare_corpus("a.txt")[:2]
    assert texts == prepare_corpus("a.txt.gz")[:2] and len(texts[1]) <= 501 + len(END_OF_TEXT)


def test_validation_text_is_never_trained_on_and_a_file_counts_once():
    for name, seed in ("a.txt", 1), ("copy.txt", 1), ("b.txt", 2):
        Path(name).write_text(make_text(20, seed))
    for name in "a.txt", "copy.txt":
        with pytest.raises(UserError, match="no text left to train on"):
            prepare_corpus("a.txt", val_data=[name])
    training, *_ = prepare_corpus("a.txt", "b.txt", "./b.txt", val_data=["copy.txt"])
    assert training == END_OF_TEXT + make_text(20, 2)


def test_validation_records_are_never_trained_on_and_a_file_counts_once(dry_run, get_lora_error):
    records = make_addition_records(5)
    write_records("a.jsonl", records), write_records("copy.jsonl", records)
    for name in "a.jsonl", "copy.jsonl":
        assert "also in --val-data" in get_lora_error("a.jsonl", "--val-data", name)
    result = dry_run(
        "a.jsonl", "--data", "./a.jsonl", "--val-data", write_records("b.jsonl", records[:2])
    )
    assert [example["split"] for example in result.examples] == ["train"] * 3 + ["validation"] * 2
    assert len(set(result.texts)) == 5


def test_a_file_edited_during_tokenization_is_not_cached(monkeypatch):
    text, tokenizer = make_text(seed=11), create_tokenizer(train_bpe("", 0))
    Path("a.txt").write_text(text)
    read_calls = []

    def read_blocks(corpus, path, original=Corpus.read_blocks):
        read_calls.append(1)
        if len(read_calls) == 2:  # the first pass plans the split, and the second tokenizes
            path.write_text("Edited. " * 50)
        return original(corpus, path)

    monkeypatch.setattr(Corpus, "read_blocks", read_blocks)
    with pytest.raises(UserError, match="a.txt changed"):
        prepare_corpus("a.txt", tokenizer=tokenizer, val_share=0)
    Path("a.txt").write_text(text)
    assert prepare_corpus("a.txt", tokenizer=tokenizer, val_share=0)[0] == END_OF_TEXT + text


@pytest.mark.parametrize("suffix", ["train", "val", "json"])
def test_a_truncated_cache_file_is_rebuilt(monkeypatch, suffix):
    monkeypatch.setenv("POCKETLM_CACHE", "cache")
    Path("a.txt").write_text(make_text())
    expected = prepare_corpus("a.txt")[:2]
    for path in Path("cache").glob(f"*.{suffix}"):
        os.truncate(path, path.stat().st_size // 4 * 2)
    assert prepare_corpus("a.txt")[:2] == expected


def test_the_cache_evicts_the_least_recently_used_entries(monkeypatch):
    monkeypatch.setenv("POCKETLM_CACHE", "cache")
    monkeypatch.setenv("POCKETLM_CACHE_LIMIT_GB", "0.00005")  # two entries of 20 kB
    tokenizer, paths = create_tokenizer(train_bpe("", 0)), {}
    for letter in "abac":
        for path in Path("cache").glob("*"):  # independent of the file system's time resolution
            os.utime(path, (0, path.stat().st_mtime - 10))
        Path("a.txt").write_text(f"{letter} " * 5000)
        paths[letter] = prepare_corpus("a.txt", tokenizer=tokenizer)[3][0].path
    assert [letter for letter, path in paths.items() if path.exists()] == ["a", "c"]
    assert sum(path.stat().st_size for path in Path("cache").iterdir()) <= 50_000


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege")
def test_a_symbolic_link_to_a_directory_is_followed_once():
    for name in "corpus", "other":
        Path(name).mkdir()
        Path(name, "a.txt").write_text(name)
    for link, target in ("corpus/one", "other"), ("corpus/two", "other"), ("other/cycle", "corpus"):
        Path(link).symlink_to(Path(target).absolute())
    assert read_documents("corpus") == ["corpus", "other"]


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("Before <script>after <b>bold</b> end", "Before after bold end"),
        ("Before <script>let a</script>after", "Before after"),
        ("Before <!-- after", "Before <!-- after"),
        ("a<b and c>d", "a<b and c>d"),
        ("if a<b then c", "if a<b then c"),
        ("vector<int> and AT&T", "vector<int> and AT&T"),
        ("a <script> b " * 3, "a b a b a b "),
        ("i<n and j=2>k", "i<n and j=2>k"),
        ("<think>a</think> <x-y id='1'>b</x-y>", "<think>a</think> b"),
        ("<p><![CDATA[a]]></p>", "a\n"),
        ("1 </ 2 > 3", "1 </ 2 > 3"),
        ("a <![b]> c", "a <![b]> c"),
    ],
)
def test_clean_loses_no_text(html, expected):
    Path("a.html").write_text(html)
    assert read_documents("a.html", clean=True) == [expected]


@pytest.mark.parametrize("prefix", ["\ufdd0", "\ufdd1", "<", "\0"])
def test_a_special_token_in_a_message_is_encoded_as_text_after_any_prefix(prefix):
    tokenizer, text = create_tokenizer(train_bpe("", 0)), f"a{prefix}{END_OF_TEXT}"
    ids = ChatTemplate(tokenizer).encode_prompt([{"role": "user", "content": text}])
    assert tokenizer.eos_token_id not in ids and text in tokenizer.decode(ids)


def test_the_work_for_a_long_conversation_is_bounded_by_the_context(dry_run, monkeypatch):
    message_counts = []

    def render_raw(template, messages, original=ChatTemplate.render_raw, **variables):
        message_counts[-1] += len(messages)
        return original(template, messages, **variables)

    monkeypatch.setattr(ChatTemplate, "render_raw", render_raw)
    for exchange_count in 50, 500:
        message_counts.append(0)
        path = write_records("a.jsonl", [{"conversations": ["Hi", "Hello"] * exchange_count}])
        assert "are truncated" in dry_run(path).stderr
    assert message_counts[0] == message_counts[1] > 0


@pytest.mark.parametrize(
    "value", ["[" * 100_000 + "]" * 100_000, "1" * 5000], ids=["nested", "digits"]
)
def test_json_beyond_the_parser_limits_gives_a_one_line_error(
    get_lora_error, run_expecting_error, value
):
    Path("a.jsonl").write_text(f'{{"text": "a", "meta": {value}}}')
    for message in get_lora_error("a.jsonl"), run_expecting_error("train", "--data", "a.jsonl"):
        assert re.search("a.jsonl line 1: .*nested.*4,300 digits", message)


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--epochs", "1e308", "1000000"),
        pytest.param(
            "--out",
            "~nouser/x",
            "unknown user",
            marks=pytest.mark.skipif(os.name == "nt", reason="POSIX"),
        ),
    ],
)
def test_an_invalid_flag_value_gives_a_one_line_error(get_lora_error, flag, value, expected):
    assert expected in get_lora_error(CASES / "dolly.jsonl", flag, value)
