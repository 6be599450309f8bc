"""Read multiple-choice benchmarks as published, with the prompts of lm-evaluation-harness."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from pocketlm.data.columns import (
    DEFAULT_KEYS,
    ColumnMapping,
    Record,
    RecordError,
    check_unused_keys,
)
from pocketlm.data.conversations import decode_json
from pocketlm.data.readers import get_suffix, open_text, read_records
from pocketlm.data.records import RecordParser
from pocketlm.errors import UserError

LETTERS = list(ascii_uppercase)  # the labels of choices that have none of their own
CHOICE_COLUMN = re.compile(r"[a-j]|(option|choice|sol)[ _]?([a-z]|\d+)")
QUESTION_KEYS = DEFAULT_KEYS | {
    "prompt": "instruction prompt question query problem input goal".split(),
    "context": ["context", "passage"],
    "choices": ["choices", "options", "endings"],
    "answer": "answerkey answer_idx answer answer_index label gold".split(),
    "reasoning": ["explanation", "cot_content"],  # left out, as it reveals the answer
}


@dataclass(frozen=True)
class Question:
    subject: str
    prompt: str
    choices: list[str]  # each continues the prompt after one space
    answer_index: int
    preamble: str = ""  # precedes the prompt: a description of the task, and few-shot examples
    content: frozenset[str] = field(default=frozenset(), compare=False)  # identifies a duplicate


def find_choice_keys(record: Record, columns: ColumnMapping) -> list[str]:
    """Return the key of a list of choices, or one key for each choice."""
    keys = [key for key in record if key not in columns.assigned_keys]
    lists = [key for key in QUESTION_KEYS["choices"] if key in keys][:1]
    lettered = sorted(filter(CHOICE_COLUMN.fullmatch, keys), key=lambda key: (len(key), key))
    return columns.assigned.get("choices") or lists or (lettered if len(lettered) > 1 else [])


def is_question(record: Record, columns: ColumnMapping) -> bool:
    keys = find_choice_keys(flatten_layout(record), columns)
    if len(keys) < 4 and set(keys) < set("abcdefghij"):  # such as the operands of a sum
        return str(record.get("answer")).strip().lower() in keys
    return bool(keys)


def remove_markup(text: str) -> str:
    """Part of HellaSwag comes from WikiHow articles, with tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def flatten_layout(record: Record) -> Record:
    match record:
        case {"question": {"stem": text, "choices": choices}}:  # ARC's original files
            return record | {"question": text, "choices": choices}
        case {"activity_label": topic, "ctx_a": start, "ctx_b": str(end), **rest}:  # HellaSwag
            text = remove_markup(f"{topic}: {start} {end.capitalize()}")
            return rest | {"question": text, "ctx": ""}
    return record


def pop_choices(parser: RecordParser, keys: list[str]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the labels and the choices. An empty column gives None."""
    values = [parser.unused.pop(key, None) for key in keys]
    if len(keys) != 1:
        is_lettered = all(re.fullmatch(r"((option|choice)[ _]?)?[a-j]", key) for key in keys)
        values = [value if str(value).strip() else None for value in values]
        return [key[-1] for key in keys] if is_lettered else LETTERS, values
    match decode_json(values[0], keys[0]) if str(values[0])[0] in "[{" else None:
        case {"label": list(labels), "text": list(choices)}:  # ARC on the Hub
            return labels, choices
        case dict(mapping):
            return list(mapping), list(mapping.values())
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            return [e.get("label") for e in entries], [e.get("text") for e in entries]
        case list(choices):
            return LETTERS, choices
    return [], []


def match_answer(answer: str, labels: Sequence[Any], values: Sequence[Any]) -> dict[str, int]:
    """Return, for each format in which `answer` names a choice, that choice's index."""
    filled = [index for index, value in enumerate(values) if value is not None]
    names = {
        "label": [str(labels[index]).lower() for index in filled],
        "text": [str(values[index]).strip() for index in filled],
        "zero-based": [str(index) for index in filled],
        "one-based": [str(index + 1) for index in filled],
    }
    number = answer.removesuffix(".0")  # as pandas writes it
    targets = dict.fromkeys(names, number) | {"label": answer.lower(), "text": answer}
    return {key: names[key].index(targets[key]) for key in names if targets[key] in names[key]}


def parse_question(
    record: Record, subject: str, columns: ColumnMapping, answer_format: str | None
) -> tuple[Question, dict[str, int]]:
    """Return the question, and the result of `match_answer` for the formats that may apply."""
    if "option1" in record and "_" in str(record.get("sentence")):
        raise RecordError("filling a blank, as in WinoGrande, is not supported; use other data")
    parser = RecordParser(record := flatten_layout(record), columns)
    labels, values = pop_choices(parser, keys := find_choice_keys(record, columns))
    choices = [str(value) for value in values if value is not None]
    passage, text = parser.pop_text("context"), parser.pop_text("prompt").removeprefix("Question: ")
    if not text or len(choices) < 2 or len(values) > len(labels):
        raise RecordError(
            f"the keys {parser.keys} lack a question or a list of 2 to 26 choices; use "
            "question, choices and answer, or --columns prompt=KEY choices=KEY answer=KEY"
        )
    indices = match_answer(answer := parser.pop_text("answer").strip(), labels, values)
    if not indices or (answer_format and answer_format not in indices):
        hint = "check --answer-format" if indices else "use a split that has answers"
        raise RecordError(f"the answer {answer!r} is none of the choices; {hint}")
    is_hub_mmlu = "subject" in record and isinstance(record.get("answer"), int)
    is_zero_based = is_hub_mmlu or keys[0] in ("endings", "sol1")  # HellaSwag and PIQA
    published_format = "zero-based" if is_zero_based else "" if labels is LETTERS else "label"
    if (selected_format := answer_format or published_format) in indices:
        indices = {selected_format: indices[selected_format]}
    subject, preamble = str(parser.unused.pop("subject", subject)), ""
    parser.mark_unused("reasoning")
    check_unused_keys(parser.unused, columns, content := [passage, text, *choices], text)

    if keys == ["endings"]:  # HellaSwag's choices continue its text
        choices = [remove_markup(choice) for choice in choices]
    elif "subject" in record or (len(keys) > 1 and labels is not LETTERS):
        # MMLU, CMMLU and C-Eval list the choices in the prompt, and score only the letter.
        lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
        text, choices = "\n".join([text.strip(), *lines, "Answer:"]), LETTERS[: len(choices)]
        topic = subject.replace("_", " ")
        preamble = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
    else:
        text = f"Question: {text}\nAnswer:"
    prompt = f"{passage}\n{text}" if passage else text
    return Question(subject, prompt, choices, 0, preamble, frozenset(content)), indices


def read_questions(
    path: Path, encoding: str, columns: ColumnMapping, answer_format: str | None
) -> Iterator[Question]:
    """Read one file. Its answer format and its language apply to all of its questions."""
    # The subject of anatomy_test.csv, and of anatomy/test-00000-of-00001.parquet, is "anatomy".
    stem = path.name.lower().partition(get_suffix(path))[0]
    stem = re.sub(r"(^|_)(test|val|validation|dev)(-\d+-of-\d+)?$", "", stem)
    labels: Iterator[str] = iter(())
    if (labels_path := path.with_name(f"{path.stem}-labels.lst")).exists():  # PIQA's answers
        with open_text(labels_path, encoding) as file:
            labels = iter(file.read().split())

    def parse(record: Record, location: str) -> tuple[Question, dict[str, int]]:
        record = {"label": label} | record if (label := next(labels, "")) else record
        return parse_question(record, stem or path.absolute().parent.name, columns, answer_format)

    parsed = list(read_records(path, encoding, columns, parse))
    readings = {name: [indices.get(name) for _, indices in parsed] for name in parsed[0][1]}
    complete = {name: tuple(indices) for name, indices in readings.items() if None not in indices}
    if len(set(complete.values())) != 1:
        cause = f"can be read as {' or '.join(complete)}" if complete else "mix several formats"
        raise UserError(f"the answers in {path} {cause}; state one with --answer-format")
    chinese_count = sum(bool(re.search(r"[\u4e00-\u9fff]", q.prompt)) for q, _ in parsed)
    for question, indices in parsed:
        if question.preamble and 2 * chinese_count >= len(parsed):  # CMMLU and C-Eval
            prompt = question.prompt.removesuffix("Answer:") + "答案："
            question = replace(question, prompt=prompt, preamble="")
        yield replace(question, answer_index=indices[min(complete)])
