"""Read multiple-choice benchmarks as published, with the prompts of lm-evaluation-harness."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from pocketlm.data.columns import RecordError
from pocketlm.data.readers import RECORD_SUFFIXES, Record, get_suffix, open_text, read_records
from pocketlm.errors import UserError

LETTERS = list(ascii_uppercase)
CSV_HEADER = ("question", "a", "b", "c", "d", "answer")  # MMLU's files have no header row


@dataclass(frozen=True)
class Question:
    subject: str
    prompt: str
    choices: list[str]  # each continues the prompt after one space
    answer_index: int
    preamble: str = ""  # precedes the prompt: a description of the task, and few-shot examples


def read_question_records(path: Path, encoding: str) -> Iterator[tuple[str, Record]]:
    return read_records(path, encoding, ["question", "answer", "sol1", "sol2"], CSV_HEADER)


def is_multiple_choice(path: Path, encoding: str) -> bool:
    if get_suffix(path) not in RECORD_SUFFIXES:
        return False
    try:
        _, record = next(read_question_records(path, encoding), ("", {}))
    except UserError:  # the reader of the file's actual layout reports it
        return False
    if record.keys() >= set("abcd"):  # CSV_HEADER gives any wide table these keys, but no others
        has_header = not record.keys() <= set(CSV_HEADER)
        return has_header or str(record.get("answer")).strip() in LETTERS
    question = record.get("question")
    keys = record.keys() | (question.keys() if isinstance(question, dict) else set())
    return bool(keys & {"choices", "endings", "sol1"})


def get_subject(path: Path) -> str:
    """Return "anatomy" for anatomy_test.csv, and for anatomy/test-00000-of-00001.parquet."""
    stem = path.name.lower().partition(get_suffix(path))[0]
    without_split = re.sub(r"(^|_)(test|val|validation|dev)(-\d+-of-\d+)?$", "", stem)
    return without_split or path.absolute().parent.name


def read_labels(path: Path, encoding: str) -> list[str]:
    """PIQA keeps the answers to valid.jsonl in valid-labels.lst."""
    labels_path = path.with_name(f"{path.stem}-labels.lst")
    if not labels_path.exists():
        return []
    with open_text(labels_path, encoding) as file:
        return file.read().split()


def load_questions(paths: list[Path], encoding: str) -> list[Question]:
    questions = []
    for path in paths:
        subject, labels = get_subject(path), read_labels(path, encoding)
        for index, (location, record) in enumerate(read_question_records(path, encoding)):
            if index < len(labels):
                record.setdefault("label", labels[index])
            try:
                questions.append(parse_question(record, str(record.get("subject", subject))))
            except RecordError as error:
                raise UserError(f"{location}: {error}") from None
            except (KeyError, TypeError, AttributeError):
                raise UserError(
                    f"{location}: the keys {list(record)} match no multiple-choice layout; "
                    "use question, choices and answer"
                ) from None
    return questions


def parse_question(record: Record, subject: str) -> Question:
    text, choices, labels = extract_choices(record)
    if not isinstance(choices, list) or len(choices) < 2:
        raise RecordError("a question needs a list of two or more choices; correct it")
    choices = [str(choice) for choice in choices]
    answer = next((record[key] for key in ("answerkey", "answer", "label") if key in record), "")
    answer_index = find_answer_index(answer, choices, labels)
    if "endings" in record:  # HellaSwag's choices continue its text
        return Question(subject, text, choices, answer_index)
    if "a" in record or "subject" in record:
        return make_lettered_question(subject, text, choices, answer_index)
    return Question(subject, f"Question: {text}\nAnswer:", choices, answer_index)


def extract_choices(record: Record) -> tuple[str, Any, list[str]]:
    """Return the question's text, its choices, and their labels if the layout has any."""
    match record:
        case {"endings": list(endings)}:  # HellaSwag
            text = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
            return remove_markup(text), [remove_markup(ending) for ending in endings], []
        case {"goal": text, "sol1": first, "sol2": second}:  # PIQA
            return text, [first, second], []
        case {"question": {"stem": text, "choices": entries}}:  # ARC's original files
            return text, [e["text"] for e in entries], [e["label"] for e in entries]
        case {"question": text, "choices": {"text": choices, "label": labels}}:  # ARC on the Hub
            return text, choices, labels
        case {"question": text, "choices": choices}:
            return text, choices, []
    return record["question"], [record[key] for key in "abcd"], []  # MMLU, CMMLU and C-Eval


def remove_markup(text: str) -> str:
    """Part of HellaSwag comes from WikiHow articles, with tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def make_lettered_question(
    subject: str, text: str, choices: list[str], answer_index: int
) -> Question:
    """MMLU, CMMLU and C-Eval list the choices in the prompt, and score only the letter."""
    letters = LETTERS[: len(choices)]
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=False)]
    prompt = "\n".join([str(text).strip(), *lines])
    if re.search(r"[\u4e00-\u9fff]", prompt):
        return Question(subject, f"{prompt}\n答案：", letters, answer_index)
    topic = subject.replace("_", " ")
    preamble = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
    return Question(subject, f"{prompt}\nAnswer:", letters, answer_index, preamble)


def find_answer_index(answer: Any, choices: list[str], labels: list[str]) -> int:
    """The answer is a choice's label, its letter, its text or its index from 0."""
    indices = [str(index) for index in range(len(choices))]
    notations = [labels, LETTERS[: len(choices)], choices, indices]
    if isinstance(answer, int):  # among the choices "1", "2" and "3", the number 1 selects "2"
        notations.insert(0, indices)
    text = str(answer).strip()
    for notation in notations:
        if text in notation:
            return notation.index(text)
    raise RecordError(f"the answer {answer!r} is none of the choices; use a split that has answers")
