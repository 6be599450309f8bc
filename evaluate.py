"""Evaluate a model on text, on the answers of instructions, or on multiple-choice questions."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, Literal

import numpy as np
import regex

from pocketlm import multiple_choice, train
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_for_inference
from pocketlm.cli import CheckpointSettings, ColumnSettings, Precision, option
from pocketlm.data.batch import MAX_ROW_LENGTH, Batch, pack_examples, split_into_rows
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.corpus import Corpus
from pocketlm.data.files import find_files, is_text_file
from pocketlm.data.questions import QUESTION_KEYS, Question, is_question, read_questions
from pocketlm.data.readers import RECORD_SUFFIXES, get_suffix, read_first_record
from pocketlm.data.records import ParsedRecord, load_records
from pocketlm.data.sft import tokenize_records
from pocketlm.device import DeviceConfig
from pocketlm.engine import InferenceEngine
from pocketlm.errors import UserError, import_optional
from pocketlm.generation_config import GenerationConfig
from pocketlm.modeling import Model
from pocketlm.process import configure_malloc, print_text, run_command
from pocketlm.progress import ProgressBar, logger
from pocketlm.sample import complete_prompts, create_engine
from pocketlm.storage import expand_path, generate_numbered_paths, reserve_path
from pocketlm.tokenization.bpe import END_OF_TEXT
from pocketlm.tokenization.chat_template import ChatTemplate, PromptEncoder
from pocketlm.tokenization.messages import dump_json, format_tool_calls, parse_response
from pocketlm.tokenization.tokenizer import Tokenizer

Metrics = dict[str, Any]
LoadedModel = tuple[Model, Tokenizer, DeviceConfig]
DATA_KINDS = ["questions", "instructions", "text"]  # in a mixture, the first one is evaluated
DEFAULT_CONTEXT = 1024  # for text and instructions
NON_FINITE_MESSAGE = "the model's loss is not finite; try --dtype float32, or other weights"
UNSEGMENTED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}"  # written without spaces between words


@dataclass(frozen=True)
class EvaluateSettings(GenerationConfig, ColumnSettings, CheckpointSettings):
    """Print a model's loss on text or answers, or its accuracy on multiple-choice questions."""

    title: ClassVar[str] = "evaluation"
    script: ClassVar[str] = "evaluate"
    example: ClassVar[str] = "--ckpt runs/tiny --data book.txt"
    common_flags: ClassVar[tuple[str, ...]] = ("ckpt", "data", "json", "generate")
    out_of_memory_hint: ClassVar[str] = "lower --context or --batch-size, or add --dtype auto"

    data: Sequence[str] = option(
        (), "text, instructions or questions: paths or URLs", metavar="PATH"
    )
    json: bool = option(False, "print the metrics as JSON")
    context: int = option(None, "tokens per window (default: 1024 for a loss)", minimum=2)
    dtype: Precision = option("float32", "precision; auto is faster, but differs between machines")
    quantize: Literal["int8", "nf4"] | None = option(None, "quantize the weights to 8 or 4 bits")
    shots: int = option(0, "few-shot examples before each multiple-choice question")
    shots_data: Sequence[str] = option((), "few-shot files (default: --data)", metavar="PATH")
    answer_format: Literal["label", "text", "zero-based", "one-based"] | None = option(
        None, "how an answer names its choice, if unclear"
    )
    generate: bool = option(False, "also answer the instructions: exact match, BLEU and ROUGE-L")
    out: str = option("", "output file of --generate (default: answers.jsonl)", metavar="FILE")
    batch_size: int = option(64, "answers that are decoded at once", minimum=1)
    temperature: float = option(0.0, "divides the logits before sampling; 0 is greedy decoding")

    def __post_init__(self) -> None:
        if not self.data:
            raise UserError("--data is required, as in --data book.txt")
        if self.out and not self.generate:
            raise UserError(f"--out {self.out} is for the answers of --generate; add that flag")
        if self.out and expand_path(self.out).exists():
            raise UserError(f"{self.out} exists; choose another --out")
        if self.shots_data and not self.shots:
            raise UserError("--shots-data needs --shots, as in --shots 5; add that flag")


def detect_kind(path: Path, encoding: str, columns: ColumnMapping) -> str:
    if get_suffix(path) not in RECORD_SUFFIXES or "text" in columns.assigned:
        return "text"
    record = read_first_record(path, encoding, columns)
    if is_question(record, columns):
        return "questions"
    has_answer = columns.get_roles(record).keys() & {"answer", "messages", "chosen"}
    return "instructions" if has_answer else "text"


def find_data(
    names: Sequence[str], encoding: str, columns: ColumnMapping
) -> tuple[str, list[Path]]:
    """Return one of the DATA_KINDS, and the files of that kind."""

    def is_included(path: Path) -> bool:
        with suppress(UserError):  # in a directory, `is_text_file` decides on a malformed file
            if detect_kind(path, encoding, columns) == "questions":
                return True
        return is_text_file(path, encoding, columns)

    kinds = {path: detect_kind(path, encoding, columns) for path in find_files(names, is_included)}
    selected_kind = min(kinds.values(), key=DATA_KINDS.index)
    for path, kind in kinds.items():
        if kind != selected_kind:  # such as a benchmark's README
            logger.warning(f"Skipped {path}, which holds {kind} rather than {selected_kind}")
    return selected_kind, [path for path, kind in kinds.items() if kind == selected_kind]


def load_model(settings: EvaluateSettings) -> LoadedModel:
    checkpoint = open_checkpoint(settings.ckpt)
    model, device_config = load_for_inference(
        checkpoint, settings.device, settings.dtype, settings.quantize, settings.generate
    )
    return model, checkpoint.tokenizer, device_config


def compute_loss_metrics(batches: Iterator[Batch], loaded: LoadedModel) -> Metrics:
    def track_progress() -> Iterator[Batch]:
        with ProgressBar("Scoring", None, "token") as progress:
            for batch in batches:
                yield batch
                progress.update(batch.count_loss_terms())

    model, tokenizer, device_config = loaded
    metrics = train.evaluate(model, track_progress(), tokenizer, device_config)
    if not math.isfinite(metrics["loss"]):
        raise UserError(NON_FINITE_MESSAGE)
    return metrics


def make_text_batches(corpus: Corpus, tokenizer: Tokenizer, context: int) -> Iterator[Batch]:
    """Yield windows that overlap by one token, so that each token is a target exactly once."""
    batch_size = max(1, 1024 // context)
    pending = np.empty(0, np.uint32)  # the tokens that no window has covered yet
    for index, segment in enumerate(corpus.read_segments()):
        if index == 0:  # the first token is predicted from BOS, or else from the separator
            pending = np.array(tokenizer.bos_token_ids or [tokenizer.separator_id], np.uint32)
            segment = segment.removeprefix(END_OF_TEXT)
        pending = np.concatenate([pending, tokenizer.encode_documents(segment)])
        while len(pending) > context:
            starts = range(0, len(pending) - context, context)[:batch_size]
            yield train.get_batch(pending, starts, context)
            pending = pending[len(starts) * context :]
    if len(pending) > 1:
        yield train.get_batch(pending, [0], len(pending) - 1)
    elif not len(pending):
        raise UserError(f"{corpus.files[0]} is blank; give a file that contains text")


def split_words(text: str) -> list[str]:
    """ROUGE's own tokenizer keeps only a-z and digits, so it would score all Chinese as zero."""
    return regex.findall(rf"[{UNSEGMENTED_SCRIPTS}]|[^\W_{UNSEGMENTED_SCRIPTS}]+", text.lower())


def import_metric_packages() -> tuple[ModuleType, ModuleType]:
    packages = "sacrebleu rouge-score"
    sacrebleu = import_optional("sacrebleu", packages, "--generate")
    return sacrebleu, import_optional("rouge_score.rouge_scorer", packages, "--generate")


def compute_text_metrics(answers: list[str], references: list[str]) -> dict[str, float]:
    """Each metric ranges from 0 to 100."""
    sacrebleu, rouge = import_metric_packages()
    pairs = list(zip(answers, references, strict=True))
    is_chinese = regex.search(rf"[{UNSEGMENTED_SCRIPTS}]", "".join(references))
    bleu = sacrebleu.BLEU(tokenize="zh" if is_chinese else "13a", effective_order=True)
    scorer = rouge.RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=split_words))
    rouge_scores = [scorer.score(reference, answer)["rougeL"] for answer, reference in pairs]
    return {
        "exact_match": 100 * mean(answer == reference for answer, reference in pairs),
        "bleu": bleu.corpus_score(answers, [references]).score,
        "rouge_l": 100 * mean(score.fmeasure for score in rouge_scores),
    }


def evaluate_generation(
    engine: InferenceEngine, records: list[ParsedRecord], settings: EvaluateSettings
) -> Metrics:
    """Generate the last answer of each record, and compare it with the record's own."""
    config = GenerationConfig.from_dict(vars(settings))
    encoder = PromptEncoder(engine.tokenizer, engine.model.config.context)
    prompts = [encoder.encode(r.conversations[0][:-1], config, r.tools) for r in records]
    engine.set_seed(settings.seed)
    answers, references, lines = [], [], []
    with reserve_answers_file(settings.out) as path:
        completions = complete_prompts(engine, prompts, config, settings.batch_size)
        for record, completion in zip(records, completions, strict=True):
            *_, question, reference = record.conversations[0]
            answer = parse_response(completion.text, config.thinking, has_tools=bool(record.tools))
            # The content and any tool calls are compared, but not the reasoning.
            answers.append(format_tool_calls(answer))
            references.append(format_tool_calls(reference).strip())
            row = dict(prompt=question["content"], answer=answers[-1], reference=references[-1])
            lines.append(dump_json(row) + "\n")
        path.write_bytes("".join(lines).encode(errors="replace"))
    logger.info(f"The answers are in {path}")
    stopped_count = sum(completion.finish_reason == "stop" for completion in completions)
    metrics = compute_text_metrics(answers, references)
    return metrics | {"stopped": 100 * stopped_count / len(records)}


@contextmanager
def reserve_answers_file(name: str) -> Iterator[Path]:
    """Create a file that no concurrent run can obtain, and delete it after a failure."""
    expand_path(name).parent.mkdir(parents=True, exist_ok=True)
    candidates = [expand_path(name)] if name else generate_numbered_paths("answers", ".jsonl")
    if not (path := next(filter(reserve_path, candidates), None)):
        raise UserError(f"{name} exists; choose another --out")
    try:
        yield path
    except BaseException:
        path.unlink()
        raise


def load_questions(files: list[Path], settings: EvaluateSettings) -> list[Question]:
    """Return the questions, each after its few-shot examples."""
    columns = ColumnMapping(settings.columns, QUESTION_KEYS)
    options = settings.encoding, columns, settings.answer_format
    questions = shot_pool = [q for path in files for q in read_questions(path, *options)]
    if settings.shots_data:
        kind, files = find_data(
            settings.shots_data, settings.encoding, ColumnMapping(settings.columns)
        )
        if kind != "questions":
            raise UserError(f"--shots-data {files[0]} holds {kind}; give it questions")
        shot_pool = [q for path in files for q in read_questions(path, *options)]
    columns.check_assigned_keys_exist()
    columns.report_unused()
    return multiple_choice.add_shots(questions, shot_pool, settings.shots)


def evaluate(settings: EvaluateSettings, loaded: LoadedModel | None = None) -> Metrics:
    """Return the metrics of `loaded`, or else of the model in --ckpt."""
    # The data is validated first, as loading the model may take minutes.
    encoding, columns = settings.encoding, ColumnMapping(settings.columns)
    kind, files = find_data(settings.data, encoding, columns)
    if settings.generate and kind != "instructions":
        raise UserError(f"--generate does not apply to {files[0]}, which holds {kind}; omit it")
    if settings.shots and kind != "questions":
        raise UserError(f"--shots does not apply to {files[0]}, which holds {kind}; omit it")
    questions = load_questions(files, settings) if kind == "questions" else []
    records = load_records([*map(str, files)], encoding, columns) if kind == "instructions" else []
    if settings.generate:
        import_metric_packages()
        if locations := [record.location for record in records if record.text]:
            raise UserError(f"{locations[0]} is plain text; give --generate instructions only")

    model, tokenizer, device_config = loaded = loaded or load_model(settings)
    context = settings.context or (model.config.context if questions else DEFAULT_CONTEXT)
    context = min(context, model.config.context)
    if kind == "text":  # the loss on every token
        batches = make_text_batches(Corpus(files, encoding, columns=columns), tokenizer, context)
        return compute_loss_metrics(batches, loaded)

    if kind == "questions":  # the prediction is the choice with the highest log-probability
        examples = multiple_choice.tokenize_questions(questions, tokenizer, context)
        scores = multiple_choice.score_choices(model, examples, device_config)
        if not np.isfinite(np.concatenate(scores)).all():
            raise UserError(NON_FINITE_MESSAGE)
        return multiple_choice.compute_accuracy(questions, scores)

    is_model_limit = context == model.config.context  # instructions: the loss on the answers only
    examples = tokenize_records(records, ChatTemplate(tokenizer), context, is_model_limit)
    rows = split_into_rows(examples, min(MAX_ROW_LENGTH[device_config.device.type], 2048))
    metrics = compute_loss_metrics(map(pack_examples, rows), loaded)
    if settings.generate:
        metrics |= evaluate_generation(create_engine(model, tokenizer), records, settings)
    return metrics


def format_table(metrics: Metrics) -> str:
    rows = [(name, value) for name, value in metrics.items() if name != "subjects"]
    rows += metrics.get("subjects", {}).items()
    width = max(14, *(len(name) + 2 for name, _ in rows))
    return "\n".join(f"{name:<{width}}{round(value, 4):>12,}" for name, value in rows)


def main(argv: list[str] | None = None) -> None:
    with run_command(EvaluateSettings, argv) as arguments:
        settings = EvaluateSettings(**arguments)
        configure_malloc()
        metrics = evaluate(settings)
        print_text(json.dumps(metrics) if settings.json else format_table(metrics))


if __name__ == "__main__":
    main()
