import csv
import io
import json
import os
import random
import re
from contextlib import redirect_stdout
from datetime import date
from pathlib import Path

import pytest

from chat_helpers import create_chat_tokenizers
from helpers import (
    SMOLLM_INSTRUCT,
    make_addition_records,
    make_small_model,
    require_data_file,
    require_pretrained,
    write_records,
)
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import save_model
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.prompts import load_prompts, read_prompt
from pocketlm.data.records import (
    compute_split_hashes,
    hash_record,
    load_records,
    split_train_validation,
)
from pocketlm.data.sft import format_example, tokenize_records
from pocketlm.errors import UserError
from pocketlm.finetune_sft import SftSettings
from pocketlm.generation_config import SampleSettings
from pocketlm.process import print_text
from pocketlm.tokenization.bpe import END_OF_TEXT, train_bpe
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.tokenization.tokenizer import create_tokenizer
from pocketlm.training.finetuning import load_inputs

CASES = Path(__file__).parent / "cases"
USER, ANSWER = {"role": "user", "content": "加法\n1, 0.5"}, {"role": "assistant", "content": "1.50"}
SHAREGPT = [{"from": "human", "value": USER["content"]}, {"From": "GPT", "Value": "1.50"}]
RECORD_JSON = '{"instruction": "加法", "input": "1, 0.5", "output": 1.50}'


def load_conversations(name, is_preference=False, columns=()):
    records = load_records([str(name)], "utf-8", ColumnMapping(columns), is_preference)
    return [record.conversations for record in records]


@pytest.mark.parametrize(
    "record",
    [
        {
            "instruction": "加法",
            "input": "1, 0.5",
            "output": "1.50",
            "text": "### Instruction: 加法",
            "id": [1],
        },
        {"Instruction": USER["content"], "INPUT": None, " Output": "1.50 \n"},
        {"prompt": USER["content"], "completion": " 1.50"},
        {"prompt": "加法", "input": "1, 0.5", "completion": "1.50"},
        {"instruction": USER["content"], "input": float("nan"), "output": "1.50"},
        {"input": USER["content"], "output": "1.50"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"question": USER["content"], "answer": "1.50", "messages": None},
        {"messages": [USER, ANSWER]},
        {"conversations": SHAREGPT},
    ],
)
def test_every_layout_gives_the_same_conversation(record):
    assert load_conversations(write_records("a.jsonl", [record])) == [[[USER, ANSWER]]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"\ufeff\r\n{RECORD_JSON}\r\n\r\n{RECORD_JSON}"),
        ("a.json", f"[\n{RECORD_JSON},\n{RECORD_JSON}\n]"),
        ("a.csv", "\ufeffInstruction,Input,Output\r\n" + '加法,"1, 0.5",1.50\r\n,,\r\n' * 2),
        ("a.csv", "instruction;input;output;\n" + "加法;1, 0.5;1.50;\n" * 2),
        ("a.csv", "instruction, input, output\n" + '加法, "1, 0.5", 1.50\n' * 2),
        ("a.csv", "instruction|input|output\n加法|1, 0.5|1.50\n" * 2),
        ("a.tsv", "question\tanswer\n" + '"加法\n1, 0.5"\t1.50\n' * 2),
    ],
)
def test_every_file_type_gives_the_same_conversations(name, content):
    Path(name).write_bytes(content.encode())
    assert load_conversations(name) == [[[USER, ANSWER]]] * 2


def test_zero_is_an_answer_and_code_keeps_its_indentation():
    records = [{"question": "a", "answer": 0}, {"prompt": "b", "completion": "    pass"}]
    conversations = load_conversations(write_records("a.jsonl", records))
    assert [turns[-1]["content"] for [turns] in conversations] == ["0", "    pass"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"instruction": "a"', "not valid JSON"),
        ('{"title": "a"}', "['title']"),
        ('"text"', "must be an object"),
        ('{"instruction": "a", "output": {"b": 1}}', "not text"),
        ('{"question": "a", "answer": ["b", "c"]}', "alternative answers"),
        ('{"instruction": "a", "text": "b", "output": "c"}', '"text" holds text'),
        ('{"question": "a", "choices": ["b", "c"], "answer": 0}', '"choices" holds text'),
        ('{"question": "a", "answer": "b", "image": "c.png"}', "only text is supported"),
        ('{"input": "a", "output": "b", "source": "It is raining."}', '"source" holds text'),
        ('{"input": "a", "output": "b", "notes": "I am a cat in a hat"}', '"notes" holds text'),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "robot"),
        ('{"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]}', "weight is '0.5'"),
        ('{"messages": "a"}', "messages as in"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "a preference record"),
    ],
)
def test_an_invalid_record_is_reported_with_its_file_and_line(line, expected):
    Path("a.jsonl").write_text(f"{RECORD_JSON}\n\n{line}\n", encoding="utf-8")
    with pytest.raises(UserError, match=f"a.jsonl line 3: .*{expected}"):
        load_conversations("a.jsonl")


def test_an_invalid_csv_row_is_reported_with_its_line():
    Path("a.csv").write_text('question,answer\n"two\nlines",a\nb,one, unquoted comma\n')
    with pytest.raises(UserError, match="a.csv line 4: more cells"):
        load_conversations("a.csv")


def test_preference_layouts_give_one_pair_and_identical_answers_are_skipped(caplog):
    rejected = {"role": "assistant", "content": "No"}
    records = [
        {"prompt": USER["content"], "chosen": "1.50", "rejected": "No"},
        {"chosen": [USER, ANSWER], "rejected": [USER, rejected]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": rejected},
        {"prompt": "a", "chosen": "same", "rejected": "same"},
    ]
    assert (
        load_conversations(write_records("a.jsonl", records), True)
        == [[[USER, ANSWER], [USER, rejected]]] * 3
    )
    assert "1 of 4 records: the two answers are the same" in caplog.text
    with pytest.raises(UserError, match="line 5: a preference needs"):
        load_conversations(write_records("a.jsonl", [*records, json.loads(RECORD_JSON)]), True)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"instruction": "a", "output": None}, "empty answer"),
        ({"instruction": "a", "output": " "}, "empty answer"),
        ({"instruction": "a", "output": "", "text": "### Instruction: a"}, "empty answer"),
        ({"text": "a", "response": ""}, "empty answer"),
        ({"instruction": "", "output": "a"}, "no user message"),
        ({"messages": []}, "no user message"),
        ({"messages": [ANSWER]}, "no user message"),
        ({"messages": [USER]}, "no answer"),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, "answer marked wrong"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "answer marked wrong"),
        ({"text": None}, "empty text"),
    ],
)
def test_a_record_without_target_tokens_is_skipped_and_counted(record, reason, caplog):
    assert (
        len(load_conversations(write_records("a.jsonl", [record, {"messages": [USER, ANSWER]}])))
        == 1
    )
    assert f"Skipped 1 of 2 records: {reason} (first: a.jsonl line 1)" in caplog.text
    with pytest.raises(UserError, match=f"nothing is left to train on.*{reason}"):
        load_conversations(write_records("a.jsonl", [record]))


def make_messages(*texts, system=""):
    roles = ["user", "assistant"]
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def convert_to_sharegpt(messages):
    aliases = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": aliases[m["role"]], "value": m["content"]} for m in messages]


Q, A, REJECTED = (
    "Which river runs through the old town?",
    "The Elm runs through it, to the sea.",
    "No.",
)
PROSE = "This sentence is part of neither message."
CHAT, REJECTED_CHAT = make_messages(Q, A), make_messages(Q, REJECTED)
SYSTEM_CHAT = make_messages(Q, A, system="Be brief.")
ULTRAFEEDBACK = {
    "prompt": Q,
    "chosen": CHAT,
    "rejected": REJECTED_CHAT,
    "messages": CHAT,
    "score_chosen": 8.0,
}
# The keys are those of public datasets. Each entry is (record, --columns, expected).
SFT_DATASETS = {
    "alpaca": (
        {"instruction": Q, "input": "", "output": A, "text": f"Task:\n{Q}\n\nReply:\n{A}"},
        "",
        CHAT,
    ),
    "python_code_alpaca": (
        {"instruction": Q, "output": A, "prompt": f"### Instruction:\n{Q}"},
        "",
        CHAT,
    ),
    "openorca": (
        {"id": "t0.1", "system_prompt": "Be brief.", "question": Q, "response": A},
        "",
        SYSTEM_CHAT,
    ),
    "ultrachat_200k": ({"prompt": Q, "prompt_id": "f0", "messages": CHAT}, "", CHAT),
    "ultrachat": ({"id": "0", "data": [Q, A]}, "messages=data", CHAT),
    "ultrafeedback": (ULTRAFEEDBACK, "", CHAT),
    "openhermes": (
        {
            "conversations": convert_to_sharegpt(SYSTEM_CHAT),
            "system_prompt": "Be brief.",
            "topic": "rivers and towns of the old world",
            "views": None,
        },
        "",
        SYSTEM_CHAT,
    ),
    "slimorca": (
        {
            "conversations": [
                {"from": "human", "value": Q, "weight": 0.0},
                {"from": "gpt", "value": A, "weight": 1.0},
            ]
        },
        "",
        CHAT,
    ),
    "sharegpt": (
        {"id": "a_0", "conversations": convert_to_sharegpt(make_messages(Q, A, "Thanks"))},
        "",
        CHAT,
    ),
    "lima": ({"conversations": [Q, A], "source": "stackexchange"}, "", CHAT),
    "metamathqa": (
        {"type": "GSM_AnsAug", "query": Q, "original_question": Q, "response": A},
        "",
        CHAT,
    ),
    "numinamath": ({"source": "aops", "problem": Q, "solution": A, "messages": CHAT}, "", CHAT),
    "firefly": ({"kind": "QA", "input": Q, "target": A}, "", CHAT),
    "aya": ({"inputs": Q, "targets": A, "language": "English"}, "", CHAT),
    "capybara": ({"source": "GOAT", "conversation": [{"input": Q, "output": A}]}, "", CHAT),
    "chatglm": (
        {"prompt": "And?", "response": "So.", "history": [[Q, A]]},
        "",
        make_messages(Q, A, "And?", "So."),
    ),
    "medical_o1": (
        {"Question": Q, "Complex_CoT": PROSE, "Response": A},
        "reasoning=Complex_CoT",
        [CHAT[0], CHAT[1] | {"reasoning_content": PROSE}],
    ),
    "chinese_poetry": (
        {"title": "春", "paragraphs": ["风。", "雨。"]},
        "prompt=title answer=paragraphs",
        make_messages("春", "风。\n雨。"),
    ),
    "chat_with_context": (
        {"messages": CHAT, "passage": PROSE},
        "context=passage",
        make_messages(f"{Q}\n{PROSE}", A),
    ),
    "nemotron": ({"input": CHAT[:1], "output": A, "reasoning": "off"}, "", CHAT),
    "r1_output": (
        {"question": Q, "output": f"{PROSE}\n</think>\n\n{A}"},
        "",
        [CHAT[0], CHAT[1] | {"reasoning_content": PROSE}],
    ),
    "chosen_side": ({"chosen": CHAT, "rejected": REJECTED_CHAT}, "messages=chosen", CHAT),
}
PREFERENCE_DATASETS = {
    "orca_dpo_pairs": {"system": "", "question": Q, "chosen": A, "rejected": REJECTED},
    "ultrafeedback": ULTRAFEEDBACK,
    "argilla": {
        "instruction": Q,
        "chosen_response": A,
        "rejected_response": REJECTED,
        "chosen_model": "a",
    },
    "minimind": {"chosen": CHAT, "rejected": REJECTED_CHAT},
    "trl": {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": REJECTED_CHAT[1:]},
    "hh_with_prompt": {
        "prompt": f"\n\nHuman: {Q}\n\nAssistant:",
        "chosen": f" {A}",
        "rejected": f" {REJECTED}",
    },
}
AMBIGUOUS_DATASETS = {
    "metamathqa": (
        {"query": Q, "original_question": PROSE, "response": A},
        "ignore=original_question",
    ),
    "medical_o1": (
        {"Question": Q, "Complex_CoT": f"{Q} {PROSE}", "Response": A},
        "ignore=complex_cot",
    ),
    "math_500": (
        {"problem": Q, "solution": PROSE, "hint": PROSE, "answer": 3},
        "ignore=solution,hint",
    ),
    "glaive": (
        {"system": "SYSTEM: Be brief.", "chat": f"USER: {Q} ASSISTANT: {A}"},
        "--columns prompt=KEY",
    ),
    "squad": ({"context": PROSE, "question": Q, "answers": {"text": [A]}}, "--columns prompt=KEY"),
    "oasst": ({"message_id": "1", "text": Q, "role": "prompter"}, "single message"),
    "cosmopedia": ({"prompt": Q, "text": PROSE}, "ignore=prompt"),
    "hh_rlhf": ({"chosen": CHAT, "rejected": REJECTED_CHAT}, "finetune_dpo.py.*messages=chosen"),
}


@pytest.mark.parametrize("name", SFT_DATASETS)
def test_layouts_of_public_instruction_data(name):
    record, columns, expected = SFT_DATASETS[name]
    assert load_conversations(write_records("a.jsonl", [record]), columns=columns.split()) == [
        [expected]
    ]


@pytest.mark.parametrize("name", PREFERENCE_DATASETS)
def test_layouts_of_public_preference_data(name):
    path = write_records("a.jsonl", [PREFERENCE_DATASETS[name]])
    assert load_conversations(path, is_preference=True) == [[CHAT, REJECTED_CHAT]]


@pytest.mark.parametrize("name", AMBIGUOUS_DATASETS)
def test_an_ambiguous_layout_is_an_error_with_a_remedy(name):
    record, expected = AMBIGUOUS_DATASETS[name]
    with pytest.raises(UserError, match=f"a.jsonl line 1: .*{expected}"):
        load_conversations(write_records("a.jsonl", [record]))


def test_an_assigned_text_key_is_trained_whole_despite_other_layouts():
    record = SFT_DATASETS["alpaca"][0]
    [parsed] = load_records(
        [write_records("a.jsonl", [record])], "utf-8", ColumnMapping(["text=text"])
    )
    assert parsed.text == record["text"]


def test_the_reasoning_of_a_judge_is_not_part_of_the_chosen_answer():
    record = {"prompt": Q, "chosen": A, "rejected": REJECTED, "reasoning": PROSE}
    with pytest.raises(UserError, match="ignore=reasoning"):
        load_conversations(write_records("a.jsonl", [record]), is_preference=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_validation_fraction_is_near_val_share_despite_duplicates(seed):
    generator = random.Random(seed)
    for _ in range(50):
        fraction, copy_count = generator.choice([0.05, 0.2, 0.5]), generator.choice([1, 2, 9])
        hashes = [generator.getrandbits(64) for _ in range(generator.randint(20, 40))] * copy_count
        training, validation = split_train_validation(hashes, hashes, fraction)
        assert fraction / 2 <= len(validation) / len(hashes) <= 2 * fraction
        assert not set(training) & set(validation)
    assert len(split_train_validation(range(100), [*range(10)] * 10, 0.05)[1]) == 10


def test_pairs_with_one_prompt_stay_in_one_split():
    columns = ColumnMapping()
    records = load_records([str(CASES / "dpo_shared_prompt.jsonl")], "utf-8", columns, True)
    splits = split_train_validation(records, compute_split_hashes(records, columns), 0.2)
    training, validation = ({r.conversations[0][0]["content"] for r in split} for split in splits)
    assert validation and training.isdisjoint(validation) and columns.is_read_differently
    columns, distinct = ColumnMapping(), records[::3]
    assert compute_split_hashes(distinct, columns) == [*map(hash_record, distinct)]
    assert not columns.is_read_differently


@pytest.mark.parametrize(("weight", "expected"), [(0, True), (1, False)])
def test_only_a_loss_weight_of_zero_changes_what_a_stored_run_trains_on(weight, expected):
    columns, messages = ColumnMapping(), [CHAT[0], CHAT[1] | {"loss_weight": weight}, *CHAT]
    load_records([write_records("a.jsonl", [messages])], "utf-8", columns)
    assert columns.is_read_differently == expected


TOOL = {"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}
CALL = {"name": "dim", "arguments": {"level": 20}}


def test_tools_in_a_system_message_as_in_minimind():
    turns = [{"role": "system", "content": "", "tools": json.dumps([TOOL])}, CHAT[0]]
    turns.append({"role": "assistant", "content": "", "tool_calls": json.dumps([CALL])})
    [record] = load_records(
        [write_records("a.jsonl", [{"conversations": turns}])], "utf-8", ColumnMapping()
    )
    assert record.tools == (TOOL,)
    assert record.conversations[0][1]["tool_calls"] == [{"type": "function", "function": CALL}]


def test_existing_tool_tags_are_not_duplicated_in_the_hermes_layout():
    system = f"Tools: <tools>{json.dumps([TOOL])}</tools>"
    turns = convert_to_sharegpt(
        make_messages(Q, f"<tool_call>{json.dumps(CALL)}</tool_call>", system=system)
    )
    turns += [{"from": "tool", "value": "<tool_response>\n1\n</tool_response>\n" * 2}, CHAT[1]]
    source = {
        "conversations": turns,
        "tools": json.dumps([TOOL]),
        "task": "Dim the lamp in the hall",
    }
    [record] = load_records([write_records("a.jsonl", [source])], "utf-8", ColumnMapping())
    assert (
        not record.tools and record.conversations[0][3:5] == [{"role": "tool", "content": "1"}] * 2
    )


def test_parquet_pads_no_tool_call_with_the_arguments_of_another():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [CALL, {"name": "ring", "arguments": {"count": 2}}]
    rows = [{"messages": [CHAT[0], CHAT[1] | {"tool_calls": [call]}]} for call in calls]
    parquet.write_table(arrow.Table.from_pylist(rows), "a.parquet")
    answers = [messages[-1] for [messages] in load_conversations("a.parquet")]
    assert [answer["tool_calls"][0]["function"] for answer in answers] == calls


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("answer", "ROLE=KEY"), ("reply=a", "the roles are"), ("system=typo", "no record has")],
)
def test_an_invalid_column_assignment_is_an_error(columns, expected):
    with pytest.raises(UserError, match=expected):
        load_conversations(write_records("a.jsonl", [{"messages": CHAT}]), columns=[columns])


@pytest.mark.parametrize(
    ("name", "is_preference", "count"),
    [
        ("instructions.json", False, 1100),
        ("preferences.json", False, 1100),
        ("preferences.json", True, 1094),
    ],
)
def test_the_example_data_needs_no_flags(name, is_preference, count):
    assert len(load_conversations(require_data_file(name), is_preference)) == count


def test_a_prompts_file_takes_the_same_layouts_without_their_answers():
    records = [
        {"question": Q},
        {"messages": CHAT},
        SFT_DATASETS["alpaca"][0],
        ULTRAFEEDBACK,
        {"text": "Once "},
        "A",
    ]
    prompts = load_prompts(SampleSettings(prompts_file=write_records("a.jsonl", records)))
    assert [item.prompt for item in prompts] == [CHAT[:1]] * 4 + ["Once ", "A"]


def test_a_lone_prompt_key_is_continued_by_a_model_without_a_template():
    records = [{"prompt": "Once ", "id": 1}, {"prompt": "a", "input": "b"}, {"instruction": "a"}]
    name = write_records("a.jsonl", records)
    lone, *others = load_prompts(SampleSettings(prompts_file=name))
    assert lone.adapt_to_model(has_template=False).prompt == "Once "
    assert lone.adapt_to_model(has_template=True).prompt == make_messages("Once")
    others += load_prompts(SampleSettings(prompts_file=name, system="Be brief."))
    assert all(isinstance(item.adapt_to_model(False).prompt, list) for item in others)


def test_standard_input_is_read_only_for_a_dash(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert read_prompt(SampleSettings()) == ""
    assert read_prompt(SampleSettings(prompt="-")) == "Hello"


def make_records_in_each_layout(texts, system):
    """Return a record in each layout that can express the conversation."""
    messages, turns = make_messages(*texts, system=system), make_messages(*texts)
    *history, (question, answer) = pairs = [*zip(texts[::2], texts[1::2], strict=True)]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    transcript = "".join(f"\n\nHuman: {q}\n\nAssistant: {a}" for q, a in pairs)
    without_system = [
        {"messages": turns},
        {"conversations": texts},
        {"conversation": transcript},
        {"conversation": [{"human": q, "assistant": a} for q, a in pairs]},
        {"instruction": question, "output": answer, "history": history},
        {"text": question, "response": answer, "history": history},
    ]
    return [
        {"messages": messages},
        {"messages": parts},
        {"messages": messages[:-1], "answer": answer},
        {"prompt": messages[:-1], "completion": messages[-1:]},
        {"conversations": convert_to_sharegpt(messages)},
        *(record | {"system": system} for record in without_system),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_any_conversation_gives_the_same_tokens_and_mask_in_each_layout(seed):
    generator, template = random.Random(seed), ChatTemplate(create_tokenizer(train_bpe(Q + A, 20)))
    words = [
        "river",
        "春",
        "1.50",
        '"',
        ",",
        "\n",
        "null",
        "[",
        "<|endoftext|>",
        "é",
        "😀",
        "\\",
        "0",
    ]

    def make_content():
        return " ".join(generator.choices(words, k=generator.randint(1, 6))).strip() or "a"

    for _ in range(20):
        texts = [make_content() for _ in range(2 * generator.randint(1, 3))]
        system = generator.choice(["", make_content()])
        records = make_records_in_each_layout(texts, system)
        with open("a.csv", "w", newline="", encoding="utf-8") as file:
            rows = [["system", "messages"], [system, json.dumps(make_messages(*texts))]]
            csv.writer(file).writerows(rows)
        names = [write_records("a.jsonl", [*records, records[0]["messages"]]), "a.csv"]
        examples = tokenize_records(load_records(names, "utf-8", ColumnMapping()), template, 9999)
        results = {(s.tokens.tobytes(), s.loss_mask) for e in examples for s in e.sequences}
        assert len(examples) == len(records) + 2 and len(results) == 1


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


def test_content_parts_with_a_value_are_read_and_a_loss_weight_of_zero_is_masked(dry_run):
    texts = ["6 times 7?", "48", "Check again.", "42"]
    messages = [
        message
        | {"content": [{"type": "text", "value": message["content"]}], "loss_weight": weight}
        for message, weight in zip(make_messages(*texts), [0.0, 0.0, 0.0, 1.0], strict=True)
    ]
    expected = format_turn(*texts[:2], is_trained=False) + format_turn(*texts[2:])
    assert dry_run(write_records("a.jsonl", [messages])).texts == [expected]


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
    records = load_records([str(CASES / "chatml_text.jsonl")], "utf-8", ColumnMapping())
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
        inputs = load_inputs(settings, {}, date(2020, 2, day))
        texts = [format_example(e, inputs.checkpoint.tokenizer) for e in inputs.validation]
        splits.append({text.partition(f"0{day} Feb 2020")[2] for text in texts})
    assert splits[0] == splits[1] and len(splits[0]) == 5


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
