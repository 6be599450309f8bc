"""Each benchmark's published layout, and scores against a transformers reference."""

import csv
import json
import logging
import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

import pocketlm
from helpers import (
    CPU_FLOAT32,
    load_checkpoint,
    make_small_model,
    make_text,
    require_data_file,
    write_records,
)
from pocketlm.data.batch import pack_examples
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.questions import Question
from pocketlm.errors import UserError
from pocketlm.evaluate import EvaluateSettings, evaluate, find_data, load_questions
from pocketlm.multiple_choice import add_shots, score_choices, tokenize_questions
from reference_models import load_reference_model, save_reference_model

CASES = Path(__file__).parent / "cases"
ANATOMY_PREAMBLE = "The following are multiple choice questions (with answers) about anatomy.\n\n"


def read_questions(name, **flags):
    settings = EvaluateSettings(data=[str(name)], **flags)
    kind, files = find_data(settings.data, "utf-8", ColumnMapping(settings.columns))
    assert kind == "questions"
    return load_questions(files, settings)


def get_answers(name, **flags):
    return [question.answer_index for question in read_questions(name, **flags)]


def write_csv(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def make_question_records(count):
    generator = random.Random(0)
    words = ["cat", "dog", "the fox", "the bird sees", "child.", "likes the cat"]
    return [
        {
            "question": make_text(generator.randint(1, 3), seed=index).strip(),
            "choices": generator.sample(words, generator.randint(2, 5)),
            "answer": index % 2,
        }
        for index in range(count)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {
            "id": "1",
            "question": {
                "stem": "Why?",
                "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}],
            },
            "answerKey": "B",
        },
        {
            "question": "Why?",
            "choices": {"text": ["x", "y"], "label": ["A", "B"]},
            "answerKey": "B",
        },
        {
            "question": "Why?",
            "choices": {"text": ["x", "y"], "label": ["1", "2"]},
            "answerKey": "2",
        },
        {"question": "Why?", "choices": ["x", "y"], "answer": 2},
        {"query": "Question: Why?", "choices": '["x", "y"]', "gold": "b"},
        {"question": "Why?", "option1": "x", "option2": "y", "option3": "", "answer": "B"},
        {"question": "Why?", "choices": ["x", "y"], "answer": "B"},
        {"question": "Why?", "choices": ["x", "y"], "answer": "y"},
        {"goal": "Why?", "sol1": "x", "sol2": "y", "label": 1},
    ],
)
def test_layouts_whose_choices_are_scored_as_text(record):
    expected = Question("a", "Question: Why?\nAnswer:", ["x", "y"], 1)
    assert read_questions(write_records("a.jsonl", [record])) == [expected]


@pytest.mark.parametrize(
    ("name", "choice_count", "expected"),
    [
        ("five_choices.csv", 5, [1, 0]),
        ("blank_choices.csv", 2, [0]),
        ("lowercase_answer.csv", 4, [1]),
        ("option_columns.csv", 4, [1, 0]),
        ("options_key.jsonl", 4, [1] * 4),
        ("options_mapping.jsonl", 4, [1, 3]),
    ],
)
def test_the_choices_are_the_filled_columns_or_the_options(name, choice_count, expected):
    assert get_answers(CASES / name)[:4] == expected
    assert {len(question.choices) for question in read_questions(CASES / name)} == {choice_count}


def test_an_answer_names_its_column_although_an_earlier_one_is_empty():
    [question] = read_questions(
        write_csv("a.csv", [["question", *"ABC", "answer"], ["Why?", "x", "", "z", "C"]])
    )
    assert (question.prompt, question.answer_index) == ("Why?\nA. x\nB. z\nAnswer:", 1)


@pytest.mark.parametrize(
    ("name", "answer_format", "expected"),
    [
        ("one_based_answers.jsonl", "one-based", [0, 1, 2]),
        ("one_based_answers.jsonl", "zero-based", [1, 2, 3]),
        ("numeric_choices.jsonl", "text", [1, 2]),
        ("answer_text_is_letter.jsonl", "text", [0, 0]),
        ("answer_text_is_letter.jsonl", "label", [2, 3]),
    ],
)
def test_an_ambiguous_answer_format_needs_the_flag(name, answer_format, expected):
    with pytest.raises(
        UserError, match=f"{name} can be read as .*{answer_format}.*--answer-format"
    ):
        read_questions(CASES / name)
    assert get_answers(CASES / name, answer_format=answer_format) == expected


def test_one_answer_format_applies_to_the_whole_file():
    def write_answers(*answers):
        records = [{"question": "Why?", "choices": ["x", "y"], "answer": a} for a in answers]
        return write_records("a.jsonl", records)

    assert get_answers(write_answers(1, 0.0)) == [1, 0]
    assert get_answers(write_answers(1, 2)) == [0, 1]
    with pytest.raises(UserError, match="mix several formats"):
        read_questions(write_answers(0, 2))
    with pytest.raises(UserError, match="line 2: .*check --answer-format"):
        read_questions("a.jsonl", answer_format="zero-based")


def test_a_passage_precedes_the_question_and_other_prose_needs_a_role(caplog):
    caplog.set_level(logging.INFO)
    question = read_questions(CASES / "choices_with_context.jsonl")[0]
    assert question.prompt.startswith("The kettle in the shed is red.\nQuestion: What color")
    record = {"id": 1, "story": "The kettle is red.", "ask": "Color?", "x": "red", "y": "blue"}
    name = write_records("a.jsonl", [record | {"key": "red"}])
    columns = ["prompt=ask", "choices=y,x", "answer=key"]
    with pytest.raises(UserError, match="line 1: .*--columns context=story"):
        read_questions(name, columns=columns)
    [question] = read_questions(name, columns=[*columns, "context=story"])
    assert question == Question(
        "a", "The kettle is red.\nQuestion: Color?\nAnswer:", ["blue", "red"], 1
    )
    assert "Unused keys: id\n" in caplog.text


def test_filling_a_blank_is_reported_as_unsupported():
    with pytest.raises(UserError, match="WinoGrande, is not supported"):
        read_questions(CASES / "fill_blank_two_options.jsonl")


def test_operands_named_a_and_b_are_not_choices():
    write_records("a.jsonl", [{"question": "1 + 2?", "a": 1, "b": 2, "answer": 3}])
    assert find_data(["a.jsonl"], "utf-8", ColumnMapping())[0] == "instructions"


def test_the_arc_easy_file():
    path = require_data_file("arc_easy.jsonl")
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    expected = [(f"Question: {r['question']}\nAnswer:", r["choices"], r["answer"]) for r in records]
    assert [(q.prompt, q.choices, q.answer_index) for q in read_questions(path)] == expected


def test_piqa_reads_its_labels_from_a_second_file():
    write_records("valid.jsonl", [{"goal": "Why?", "sol1": "x", "sol2": "y"}] * 3)
    Path("valid-labels.lst").write_text("1\n0\n1\n")
    assert [question.answer_index for question in read_questions("valid.jsonl")] == [1, 0, 1]


@pytest.mark.parametrize("label", [1, "1"], ids=["original", "Hub"])
def test_hellaswag_endings_continue_the_text_without_markup(label):
    record = dict(activity_label="Tea", ctx_a="[header] How to brew [title] Boil it.", ctx_b="you")
    record |= dict(endings=["pour it. [step] Wait.", "drink it."], label=label)
    record |= dict(
        ind=4, ctx=f"{record['ctx_a']} you", source_id="wikihow~1", split_type="indomain"
    )
    [question] = read_questions(write_records("a.jsonl", [record]))
    assert question == Question(
        "a", "Tea: How to brew. Boil it. You", ["pour it. Wait.", "drink it."], 1
    )


def test_mmlu_as_headerless_csv_and_from_the_hub():
    text, choices = 'Read "this",\nthen answer.', ["input", "1.50", "answer", "A"]
    prompt = f"{text}\nA. input\nB. 1.50\nC. answer\nD. A\nAnswer:"
    expected = [Question("anatomy", prompt, list("ABCD"), 0, ANATOMY_PREAMBLE)]
    assert read_questions(write_csv("anatomy_test.csv", [[text, *choices, "A"]])) == expected
    Path("anatomy.csv").write_text(f"Why?; {'; '.join(choices)}; B\n")
    assert get_answers("anatomy.csv") == [1]
    record = {"question": text, "subject": "anatomy", "choices": choices, "answer": 0}
    assert read_questions(write_records("all.jsonl", [record])) == expected


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("poetry.csv", ",Question,A,B,C,D,Answer"),
        ("poetry_val.csv", "id,question,A,B,C,D,answer"),
        ("poetry_dev.csv", "id,question,A,B,C,D,answer,explanation"),
    ],
    ids=["CMMLU", "C-Eval", "C-Eval dev"],
)
def test_a_chinese_benchmark_has_the_chinese_prompt_even_for_a_formula(name, header):
    row = ["0", "春眠不觉____", "晓", "晚", "早", "午", "A", "这是孟浩然的诗。"][
        : header.count(",") + 1
    ]
    prompt = "春眠不觉____\nA. 晓\nB. 晚\nC. 早\nD. 午\n答案："
    expected = Question("poetry", prompt, list("ABCD"), 0)
    rows = [header.split(","), row, ["1", "1+1=", *"2345", "A"]]
    question, formula = read_questions(write_csv(name, rows))
    assert question == expected and formula.prompt.endswith("D. 5\n答案：")


def test_parquet_files_take_their_subject_from_the_directory():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    record = dict(id=0, question="Why?", A="w", B="x", C="y", D="z", answer="C")
    Path("ceval/anatomy").mkdir(parents=True)
    table = pyarrow.Table.from_pylist([record])
    parquet.write_table(table, "ceval/anatomy/val-00000-of-00001.parquet")
    assert [(q.subject, q.answer_index) for q in read_questions("ceval")] == [("anatomy", 2)]


@pytest.mark.parametrize("column_count", [3, 5, 6, 7])
def test_a_wide_table_of_instructions_is_not_detected_as_mmlu(column_count):
    header = ["instruction", "output", "id", "source", "date", "note", "url"][:column_count]
    write_csv("a.csv", [header, ["Add 1 and 1.", "2", "7", "me", "May", "", "x"][:column_count]])
    assert find_data(["a.csv"], "utf-8", ColumnMapping(()))[0] == "instructions"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question": "Why?", "choices": ["x", "y"], "answer": 3}, "none of the choices"),
        ({"question": "Why?", "choices": ["x", "y"]}, "a split that has answers"),
        ({"goal": "Why?", "sol1": "x", "sol2": "y", "label": -1}, "a split that has answers"),
        ({"question": "Why?", "choices": "x, y", "answer": 0}, "a list of 2 to 26"),
        ({"ask": "Why?", "choices": ["x", "y"], "gold": 0}, "use question, choices and answer"),
    ],
)
def test_an_invalid_question_is_reported_with_its_line(run_expecting_error, record, expected):
    data = write_records("a.jsonl", [*make_question_records(1), record])
    message = run_expecting_error("evaluate", "--ckpt", "./missing", "--data", data)
    assert "a.jsonl line 2" in message and expected in message


def test_the_c_eval_test_split_has_no_answers():
    write_csv("a_test.csv", [["id", "question", *"ABCD"], [0, "Why?", *"wxyz"]])
    with pytest.raises(UserError, match="a split that has answers"):
        read_questions("a_test.csv")


def test_shots_come_from_the_same_subject_and_exclude_the_question():
    pool = [
        Question(s, f"{s}{n}?", ["x", "y"], n % 2, "Task.\n", frozenset([s, n]))
        for s in "ab"
        for n in range(3)
    ]
    preambles = [question.preamble for question in add_shots(pool, pool, 2)]
    assert preambles[0] == "Task.\na1? y\n\na2? x\n\n"
    assert preambles[5] == "Task.\nb0? x\n\nb1? y\n\n"
    with pytest.raises(UserError, match="--shots 3 exceeds the 2 examples of a"):
        add_shots(pool, pool, 3)


def test_a_question_that_is_also_in_the_shots_data_is_not_its_own_example():
    first, second, third = make_question_records(3)
    shuffled = first | {"choices": first["choices"][::-1]}
    flags = {"shots": 2, "shots_data": [write_records("b.jsonl", [first, shuffled, second, third])]}
    [question] = read_questions(write_records("a.jsonl", [first]), **flags)
    expected = [
        f"Question: {r['question']}\nAnswer: {r['choices'][r['answer']]}\n\n"
        for r in (second, third)
    ]
    assert question.preamble == "".join(expected)


def test_questions_use_the_whole_context_of_the_model(trained_runs, caplog):
    _, tokenizer = load_checkpoint(trained_runs["llama"])
    loaded = make_small_model("llama", tokenizer.vocab_size, context=2048), tokenizer, CPU_FLOAT32
    record = {"question": make_text(200), "choices": ["cat", "dog"], "answer": 0}
    assert len(tokenizer.encode(record["question"])) > 1024
    evaluate(EvaluateSettings(data=[write_records("a.jsonl", [record])]), loaded)
    assert "exceed" not in caplog.text
    evaluate(EvaluateSettings(data=["a.jsonl"], context=1024), loaded)
    assert "exceed the context of 1,024" in caplog.text


@torch.no_grad()
def compute_reference_scores(directory, prompts, choice_lists, context):
    """Run each choice separately, with the tokenizer and the model of Hugging Face."""
    model = load_reference_model(directory)
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{directory}/tokenizer.json")

    def score_choice(prompt, choice):
        ids = torch.tensor(tokenizer.encode(f"{prompt} {choice}").ids)
        choice_length, ids = len(ids) - len(tokenizer.encode(prompt).ids), ids[-context - 1 :]
        log_probabilities = model(ids[None, :-1]).logits[0].log_softmax(-1)
        return float(log_probabilities.gather(1, ids[1:, None])[-choice_length:].sum())

    pairs = zip(prompts, choice_lists, strict=True)
    return [np.array([score_choice(prompt, c) for c in choices]) for prompt, choices in pairs]


@pytest.mark.parametrize("context", [64, 16], ids=["whole", "truncated"])
@pytest.mark.parametrize("name", ["gpt", "llama", "llama2", "llama3"])
def test_log_likelihoods_equal_those_of_transformers(trained_runs, tmp_path, name, context):
    if not (directory := trained_runs.get(name)):  # these two tokenizers add a BOS token
        save_reference_model(name, directory := tmp_path / "model")
    questions = read_questions(write_records("a.jsonl", make_question_records(15) * 2))
    model, tokenizer = load_checkpoint(directory)
    scores = score_choices(model, tokenize_questions(questions, tokenizer, context), CPU_FLOAT32)
    prompts, choice_lists = [q.prompt for q in questions], [q.choices for q in questions]
    expected = compute_reference_scores(directory, prompts, choice_lists, context)
    assert np.concatenate(scores) == pytest.approx(np.concatenate(expected), abs=1e-3)


@pytest.mark.parametrize("shot_count", [0, 2])
def test_accuracies_and_their_standard_errors(tmp_path, shot_count):
    save_reference_model("qwen2", tmp_path / "model")
    records = make_question_records(32)
    prompts = [f"Question: {record['question']}\nAnswer:" for record in records]
    shots = [f"{prompts[i]} {records[i]['choices'][records[i]['answer']]}\n\n" for i in (0, 1)]
    flags = {"shots": 2, "shots_data": write_records("b.jsonl", records[:2])} if shot_count else {}
    records, prompts = records[2:], ["".join(shots[:shot_count]) + p for p in prompts[2:]]
    scores = compute_reference_scores("model", prompts, [r["choices"] for r in records], 256)
    normalized = [s / [*map(len, r["choices"])] for s, r in zip(scores, records, strict=True)]
    expected = {"questions": 30}
    for name, values in ("accuracy", scores), ("accuracy_norm", normalized):
        percentages = [
            100 * int(v.argmax() == r["answer"]) for v, r in zip(values, records, strict=True)
        ]
        expected[name] = statistics.mean(percentages)
        expected[f"{name}_stderr"] = statistics.stdev(percentages) / math.sqrt(30)
    data = write_records("a.jsonl", records)
    assert pocketlm.evaluate_model(ckpt="model", data=data, **flags) == pytest.approx(expected)


def test_a_directory_of_subjects(run_script, trained_runs):
    # Identical questions get the same prediction, so exactly one of the four labels matches.
    write_csv("test/anatomy_test.csv", [["Why?", *"wxyz", letter] for letter in "ABCD"])
    write_csv("test/virology_test.csv", [["How?", *"wxyz", letter] for letter in "ABCDABCD"])
    Path("test/README.txt").write_text("About this benchmark.")
    command = "evaluate", "--ckpt", trained_runs["llama"], "--data", "test"
    result = run_script(*command, "--json")
    metrics = json.loads(result.stdout)
    assert (metrics["questions"], metrics["accuracy"]) == (12, 25)
    assert metrics["subjects"] == {"anatomy": 25, "virology": 25}
    assert "README.txt" in result.stderr and "12 of 12 questions exceed" in result.stderr
    assert run_script(*command).stdout.split()[-4:] == ["anatomy", "25.0", "virology", "25.0"]


def test_choices_share_the_tokens_of_their_question(trained_runs):
    _, tokenizer = load_checkpoint(trained_runs["llama"])
    question = Question("a", make_text(20) + "Answer:", ["cat", "dog", "fox", "bird"], 0)
    batch = pack_examples(tokenize_questions([question], tokenizer, 1024))
    prompt_length = len(tokenizer.encode(question.prompt))
    assert batch.tokens.numel() < prompt_length + batch.targets.numel() + 16  # with padding
