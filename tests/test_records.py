import csv
import json
import random
from pathlib import Path

import pytest

from helpers import require_data_file, write_records
from pocketlm.data.columns import Columns
from pocketlm.data.prompts import load_prompts
from pocketlm.data.records import load_records, split_train_validation
from pocketlm.data.sft import tokenize_records
from pocketlm.errors import UserError
from pocketlm.generation_config import SampleSettings
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.tokenization.tokenizer import create_tokenizer

USER, ANSWER = {"role": "user", "content": "加法\n1, 0.5"}, {"role": "assistant", "content": "1.50"}
SHAREGPT = [{"from": "human", "value": USER["content"]}, {"From": "GPT", "Value": "1.50"}]
RECORD_JSON = '{"instruction": "加法", "input": "1, 0.5", "output": 1.50}'


def load_conversations(name, is_preference=False, columns=()):
    records = load_records([str(name)], "utf-8", Columns(columns), is_preference)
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
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "mixed"),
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


def test_preferences(caplog):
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
    with pytest.raises(UserError, match="line 5: .*mixed"):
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
    [parsed] = load_records([write_records("a.jsonl", [record])], "utf-8", Columns(["text=text"]))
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


TOOL = {"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}
CALL = {"name": "dim", "arguments": {"level": 20}}


def test_tools_in_a_system_message_as_in_minimind():
    turns = [{"role": "system", "content": "", "tools": json.dumps([TOOL])}, CHAT[0]]
    turns.append({"role": "assistant", "content": "", "tool_calls": json.dumps([CALL])})
    [record] = load_records(
        [write_records("a.jsonl", [{"conversations": turns}])], "utf-8", Columns()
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
    [record] = load_records([write_records("a.jsonl", [source])], "utf-8", Columns())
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
        examples = tokenize_records(load_records(names, "utf-8", Columns()), template, 9999)
        results = {(s.tokens.tobytes(), s.loss_mask) for e in examples for s in e.sequences}
        assert len(examples) == len(records) + 2 and len(results) == 1
