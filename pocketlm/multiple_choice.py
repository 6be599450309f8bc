"""Score multiple-choice questions by the log-likelihood of each choice."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from pocketlm.data.batch import MAX_ROW_LENGTH, pack_examples, split_into_rows
from pocketlm.data.questions import Question
from pocketlm.data.sft import Example, TokenizedSequence
from pocketlm.device import DeviceConfig
from pocketlm.errors import UserError
from pocketlm.modeling import Model
from pocketlm.progress import ProgressBar, logger
from pocketlm.tokenization.tokenizer import Tokenizer
from pocketlm.training.losses import compute_sequence_log_probabilities


def add_shots(questions: list[Question], pool: list[Question], shot_count: int) -> list[Question]:
    """Precede each question with the first `shot_count` other questions of its subject."""
    by_subject = defaultdict(list)
    for shot in pool:
        by_subject[shot.subject].append(shot)
    results = []
    for question in questions:
        candidates = by_subject.get(question.subject) or pool
        if (available := len(candidates) - (pool is questions)) < shot_count:
            raise UserError(
                f"--shots {shot_count} exceeds the {available} examples of "
                f"{question.subject}; lower it, or give --shots-data"
            )
        shots = islice((s for s in candidates if s.content != question.content), shot_count)
        examples = "".join(f"{shot.prompt} {shot.choices[shot.answer_index]}\n\n" for shot in shots)
        results.append(replace(question, preamble=question.preamble + examples))
    return results


def tokenize_questions(
    questions: list[Question], tokenizer: Tokenizer, context: int
) -> list[Example]:
    """Return one sequence per choice, whose loss mask covers the choice."""
    examples, truncated_count = [], 0
    window = slice(-context - 1, None)  # the last token is a target only, not an input
    for question in questions:
        prompt = question.preamble + question.prompt
        text_ids = tokenizer.encode(prompt.rstrip())
        prompt_ids = tokenizer.bos_token_ids + text_ids or [tokenizer.start_token_id]
        sequences, is_truncated = [], False
        for choice in question.choices:
            # Encoded after its prompt, since some tokenizers treat the start of a text specially.
            all_ids = tokenizer.encode(f"{prompt} {choice}")
            choice_ids = all_ids[len(text_ids) :][:context] or all_ids[-1:]
            ids, mask = prompt_ids + choice_ids, [0] * len(prompt_ids) + [1] * len(choice_ids)
            sequences.append(TokenizedSequence.from_lists(ids[window], mask[window]))
            is_truncated |= len(ids) > context + 1
        examples.append(Example(sequences))
        truncated_count += is_truncated
    if truncated_count:
        logger.warning(
            f"{truncated_count:,} of {len(questions):,} questions exceed the context of "
            f"{context:,} tokens, so their start is truncated"
        )
    return examples


def score_choices(
    model: Model, examples: list[Example], device_config: DeviceConfig
) -> list[np.ndarray]:
    """Return the log-probability of each choice. Packing computes a question's tokens once."""
    scores: dict[Example, Any] = {}
    max_length = min(MAX_ROW_LENGTH[device_config.device.type], 4096)
    with ProgressBar("Scoring", len(examples), "question") as progress:
        for row in split_into_rows(examples, max_length):
            batch = pack_examples(row)
            row_scores = compute_sequence_log_probabilities(model, batch, device_config)
            choice_counts = [len(example.sequences) for example in row]
            scores.update(zip(row, row_scores.split(choice_counts), strict=True))
            progress.update(len(row))
    return [scores[example].numpy() for example in examples]


def summarize_accuracy(name: str, is_correct: list[bool]) -> dict[str, float]:
    accuracy = fmean(is_correct)
    standard_error = math.sqrt(accuracy * (1 - accuracy) / max(len(is_correct) - 1, 1))
    return {name: 100 * accuracy, f"{name}_stderr": 100 * standard_error}


def compute_accuracy(questions: list[Question], scores: list[np.ndarray]) -> dict[str, Any]:
    """Each token lowers a log-probability, so `accuracy_norm` divides it by the choice's length."""
    is_correct, is_correct_norm = [], []
    by_subject = defaultdict(list)
    for question, choice_scores in zip(questions, scores, strict=True):
        lengths = [max(len(choice), 1) for choice in question.choices]  # in characters
        is_correct.append(bool(choice_scores.argmax() == question.answer_index))
        is_correct_norm.append(bool((choice_scores / lengths).argmax() == question.answer_index))
        by_subject[question.subject].append(is_correct[-1])
    metrics: dict[str, Any] = summarize_accuracy("accuracy", is_correct)
    metrics |= summarize_accuracy("accuracy_norm", is_correct_norm)
    metrics["questions"] = len(questions)
    if len(by_subject) > 1:
        metrics["subjects"] = {name: 100 * fmean(values) for name, values in by_subject.items()}
    return metrics
