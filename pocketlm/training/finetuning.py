"""What the three fine-tuning scripts share: examples, derived settings and batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, TypeVar

import torch

from pocketlm import distributed
from pocketlm.checkpoint.hub import RESUME_FILE
from pocketlm.checkpoint.metadata import Checkpoint, open_checkpoint
from pocketlm.checkpoint.model import center_logits, load_weights
from pocketlm.cli import LATEST, Arguments, format_command
from pocketlm.data.batch import (
    MAX_ROW_LENGTH,
    Batch,
    get_step_indices,
    pack_examples,
    split_into_groups,
    split_into_rows,
)
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.files import find_record_files
from pocketlm.data.records import (
    MAX_VALIDATION_EXAMPLES,
    compute_split_hashes,
    hash_record,
    load_records,
    split_train_validation,
)
from pocketlm.data.sft import Example, format_example, tokenize_records
from pocketlm.device import DeviceConfig
from pocketlm.errors import UserError
from pocketlm.llama import LlamaConfig
from pocketlm.modeling import Model
from pocketlm.progress import logger
from pocketlm.storage import hash_files
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.training import acceleration
from pocketlm.training.config import FinetuneSettings, resolve_schedule
from pocketlm.training.run import Run, read_stored_run

Settings = TypeVar("Settings", bound=FinetuneSettings)
SMALL_MODEL_PARAMETERS = 30_000_000
MIN_DEFAULT_STEPS = 60  # a few epochs of a few examples would change nothing
MIN_EXAMPLES_TO_SPLIT = 20  # below this, the default --val-share holds out no example


@dataclass(frozen=True)
class FinetuningInputs:
    checkpoint: Checkpoint  # of --base, with a raised context if the examples need one
    training: list[Example]
    validation: list[Example]
    context: int
    is_read_differently: bool  # than by the version that stored format 2
    is_small_dataset: bool  # whether there are so few examples that they can only be memorized


def extend_context(checkpoint: Checkpoint, context: int) -> Checkpoint:
    """RoPE has no weights per position, so training all weights can raise a LLaMA's context."""
    config = checkpoint.config
    logger.info(f"Raising the model's context from {config.context:,} to {context:,} tokens")
    return replace(checkpoint, config=replace(config, context=context))


def load_inputs(
    settings: FinetuneSettings, arguments: Arguments, today: date | None = None
) -> FinetuningInputs:
    if not (settings.base and settings.data):
        raise UserError("--base and --data are required, as in --base gpt2 --data examples.jsonl")
    # The records come first, so that an error in them precedes a long download.
    columns, is_preference = ColumnMapping(settings.columns), settings.script == "finetune_dpo"
    records = load_records(settings.data, settings.encoding, columns, is_preference)
    val_records = load_records(settings.val_data, settings.encoding, columns, is_preference)
    if val_hashes := set(map(hash_record, val_records)):
        record_count = len(records)
        records = [record for record in records if hash_record(record) not in val_hashes]
        if not records:
            raise UserError("every record is also in --val-data; give different files, or omit it")
        if skipped_count := record_count - len(records):
            logger.warning(f"Skipped {skipped_count:,} records that are also in --val-data")

    checkpoint = open_checkpoint(settings.base, with_weights=not settings.dry_run)
    config, template = checkpoint.config, ChatTemplate(checkpoint.tokenizer, today)
    can_extend = isinstance(config, LlamaConfig) and settings.trains_all_weights()
    context = settings.context if can_extend else min(settings.context, config.context)
    is_model_limit = not can_extend and context == config.context
    training = tokenize_records(records, template, context, is_model_limit)
    validation = tokenize_records(val_records, template, context, is_model_limit)
    if can_extend:  # to --context if it is given, and otherwise to fit the longest example
        longest = max(len(s.tokens) for e in training + validation for s in e.sequences)
        required = context if "context" in arguments else longest - 1
        if required > config.context:
            checkpoint = extend_context(checkpoint, min(context, 64 * math.ceil(required / 64)))
    if not val_records and settings.val_share:
        hashes = compute_split_hashes([e.record for e in training if e.record], columns)
        training, validation = split_train_validation(training, hashes, settings.val_share)
    logger.info(f"{len(training):,} examples to train on, {len(validation):,} to validate")
    # Format 2 ignored an adapter's tokenizer_config.json or template without a tokenizer.json.
    directory, names = checkpoint.source.directory, ["tokenizer_config.json", "chat_template.jinja"]
    is_changed = any((directory / name).exists() for name in names)
    is_changed &= not (directory / "tokenizer.json").exists()
    is_changed |= columns.is_read_differently or template.has_opened_think_block
    is_small = len(training) < MIN_EXAMPLES_TO_SPLIT and not is_preference
    return FinetuningInputs(checkpoint, training, validation, context, is_changed, is_small)


def describe_examples(settings_class: Any, arguments: Arguments) -> Iterator[dict[str, Any]]:
    """Implement --dry-run."""
    if arguments.get("resume"):
        raise UserError("--dry-run inspects the data of a new run; omit --resume")
    inputs = load_inputs(settings_class(**arguments), arguments)
    for split, examples in ("train", inputs.training), ("validation", inputs.validation):
        for example in examples:
            yield {
                "source": example.record and example.record.location,
                "split": split,
                "token_count": sum(len(sequence.tokens) for sequence in example.sequences),
                "text": format_example(example, inputs.checkpoint.tokenizer),
            }


def prepare_finetuning(run: Run[Settings]) -> tuple[FinetuningInputs, Settings]:
    """Load the examples, and derive the settings that depend on them."""
    inputs = load_inputs(run.settings, run.arguments, date.fromisoformat(run.start_date))
    check_inputs(inputs, run)
    if not inputs.validation:
        logger.info("Without a validation split, the training examples are evaluated")
    example = format_example(inputs.training[0], inputs.checkpoint.tokenizer, truncate=True)
    logger.info(f"The loss covers the parts in [[ ]]:\n{example}")

    settings, example_count = run.settings, len(inputs.training)
    # A run of format 1 keeps its batch size even if fewer of its records are now trained on.
    stored_batch_size = run.stored.settings["batch_size"] if run.stored else 1
    max_batch_size = max(example_count, distributed.get_world_size(), stored_batch_size)
    batch_size = min(settings.batch_size, max_batch_size)
    steps_per_epoch = example_count / (batch_size * settings.grad_accum)
    steps = settings.steps
    if not (steps or settings.epochs or settings.minutes):
        min_steps = 1 if settings.script == "finetune_dpo" else MIN_DEFAULT_STEPS  # it overfits
        steps = max(math.ceil(settings.default_epochs * steps_per_epoch), min_steps)
    eval_every = settings.eval_every or min(max(math.ceil(steps_per_epoch), 20), 200)
    settings = replace(
        settings, context=inputs.context, batch_size=batch_size, steps=steps, eval_every=eval_every
    )
    if settings.base == LATEST:  # on --resume, the latest run would be this one
        settings = replace(settings, base=inputs.checkpoint.source.name)
    can_overfit = bool(inputs.validation) and not run.settings.eval_every
    return inputs, resolve_schedule(settings, example_count, can_overfit)


def check_inputs(inputs: FinetuningInputs, run: Run[Settings]) -> None:
    """Reject an unfinished base run and, on --resume, changed records or base weights."""
    settings, source, base = run.settings, inputs.checkpoint.source, inputs.checkpoint.base
    is_run = (base.directory / RESUME_FILE).exists()
    if not run.stored and is_run and not read_stored_run(base.directory).state.finished:
        hint = format_command("export", "--ckpt", base.directory, "--out", "copy")
        raise UserError(
            f"{base.directory} has not finished, so its weights will change; "
            f"finish it, or fine-tune a copy: {hint}"
        )
    files = find_record_files(settings.data) + find_record_files(settings.val_data)
    files += source.get_weight_files() if inputs.checkpoint.adapter else []
    fingerprint = hash_files(files) + base.fingerprint["base_hash"]
    run.check_inputs(fingerprint, lambda: inputs.is_read_differently)


def load_trainable_model(
    checkpoint: Checkpoint, device_config: DeviceConfig, dropout: float
) -> Model:
    """Load all weights in float32, as the updates are too small for 16 bits."""
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, dropout=dropout))
    model = load_weights(checkpoint, replace(device_config, dtype=torch.float32))
    if device_config.dtype != torch.float32:
        center_logits(model)
    return model


def split_into_micro_batches(
    examples: Sequence[Example], batch_size: int, max_row_length: int
) -> list[list[Example]]:
    batches = split_into_groups(examples, batch_size)
    return [row for batch in batches for row in split_into_rows(batch, max_row_length)]


def get_max_row_length(model: Model, device_config: DeviceConfig, fraction: float = 1) -> int:
    max_tokens = int(fraction * acceleration.get_max_batch_tokens(model, device_config))
    return min(MAX_ROW_LENGTH[device_config.device.type], max_tokens)


def start_run(
    run: Run[Settings],
    settings: Settings,
    model: Model,
    inputs: FinetuningInputs,
    collate: Callable[..., Batch] = pack_examples,
) -> tuple[Callable[[int], list[Batch]], list[Batch], list[int]]:
    """Start the run. Return `train`'s `get_batches`, validation batches and preview prompt."""
    training, name = inputs.training, settings.script.removeprefix("finetune_")
    sample_flags = "--prompt", "The"  # of the command that the final report suggests
    if (record := training[0].record) and not record.text:
        question = next(m["content"] for m in record.conversations[0] if m["role"] == "user")
        is_simple = len(question) <= 80 and question.isprintable() and not question.startswith("-")
        sample_flags = "--instruction", question if is_simple else "Hello!"
    run.start(settings, name, sample_flags, is_pretrained=True)
    validation = inputs.validation or training[:MAX_VALIDATION_EXAMPLES]
    max_row_length, use_buckets = get_max_row_length(model, run.device_config), False

    def get_batches(step: int) -> list[Batch]:
        per_step = settings.batch_size * settings.grad_accum
        indices = get_step_indices(step, len(training), per_step, settings.seed)
        examples = [training[index] for _, index in indices]
        rows = split_into_micro_batches(examples, settings.batch_size, max_row_length)
        return [collate(row, use_buckets) for row in rows]

    # Buckets add up to a quarter of padding, which only a CUDA graph amortizes.
    if use_buckets := acceleration.can_capture_step(model, run, get_batches(0)):
        fraction = acceleration.CAPTURED_MEMORY_FRACTION
        max_row_length = get_max_row_length(model, run.device_config, fraction)
    validation_rows = split_into_micro_batches(validation, settings.batch_size, max_row_length)
    validation_batches = [collate(row) for row in distributed.shard_by_rank(validation_rows)]
    prompt = validation[0].sequences[0].get_prompt()
    return get_batches, validation_batches, prompt
