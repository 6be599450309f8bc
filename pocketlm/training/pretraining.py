"""Prepare train.py's task: the tokenizer, the token files, the model and the derived settings."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from pocketlm import distributed
from pocketlm.checkpoint.hub import locate_model
from pocketlm.checkpoint.metadata import Checkpoint, open_checkpoint
from pocketlm.checkpoint.model import save_model
from pocketlm.data.pretraining import PretrainingData
from pocketlm.device import set_seed
from pocketlm.llama import LlamaConfig
from pocketlm.modeling import Model, count_parameters
from pocketlm.progress import logger
from pocketlm.tokenization.tokenizer import Tokenizer, load_base_tokenizer
from pocketlm.training.acceleration import get_max_batch_tokens
from pocketlm.training.config import TrainSettings, resolve_steps
from pocketlm.training.finetuning import extend_context, load_trainable_model
from pocketlm.training.loss import compute_token_losses, evaluate_loss
from pocketlm.training.presets import (
    create_train_settings,
    get_default_lr,
    init_model,
    resolve_batch_size,
)
from pocketlm.training.run import Run
from pocketlm.training.task import Task

MIN_WIDTH_TO_INIT_ON_GPU = 512


def load_or_init_model(
    run: Run[TrainSettings], settings: TrainSettings, data: PretrainingData
) -> tuple[Model, Tokenizer, Checkpoint | None]:
    source = settings.init_from
    if run.stored and run.state.step:
        source = str(run.stored.directory.absolute())
    if source:
        checkpoint = open_checkpoint(source)
        config = checkpoint.config
        if isinstance(config, LlamaConfig) and run.arguments.get("context", 0) > config.context:
            checkpoint = extend_context(checkpoint, settings.context)
        model = load_trainable_model(checkpoint, run.device_config, settings.dropout)
        return model, checkpoint.tokenizer, checkpoint
    if settings.tokenizer in ("bpe", "char"):
        merges = settings.merges if settings.tokenizer == "bpe" else 0
        tokenizer = data.train_tokenizer(merges, settings.vocab_size)
    else:
        tokenizer = load_base_tokenizer(locate_model(settings.tokenizer).directory)
    device = run.device_config.device
    set_seed(settings.seed, device)
    # The CPU gives a seed the same weights on every device, but takes seconds for a large model.
    is_large = settings.width >= MIN_WIDTH_TO_INIT_ON_GPU
    with device if is_large and device.type == "cuda" else nullcontext():
        return init_model(settings, tokenizer.vocab_size).to(device), tokenizer, None


def prepare_pretraining(run: Run[TrainSettings]) -> tuple[Model, Task, TrainSettings]:
    settings, device_config = run.settings, run.device_config
    data = PretrainingData(
        settings.data,
        settings.val_data,
        settings.val_share,
        settings.encoding,
        settings.clean,
        settings.columns,
    )
    statistics = data.statistics
    if not run.stored:
        settings = create_train_settings(run.arguments, statistics)
    run.check_inputs(data.fingerprint, data.is_read_differently_from_format_1)
    model, tokenizer, parent = load_or_init_model(run, settings, data)
    logger.info(
        f"{type(model).__name__} with {count_parameters(model):,} parameters, vocabulary size "
        f"{tokenizer.vocab_size:,}"
    )
    training, validation = data.tokenize(tokenizer)
    logger.info(f"{len(training):,} tokens to train on, {len(validation):,} to validate")
    if len(validation) < 2:
        logger.info("Without a validation split, the training text is evaluated")
        validation = training

    if settings.context > model.config.context:
        logger.info(f"Using a context of {model.config.context:,} tokens, the model's maximum")
    context = min(settings.context, model.config.context)
    lr = settings.lr or get_default_lr(settings, model.config.width)
    settings = replace(settings, context=context, lr=lr)
    if not run.stored:
        max_tokens = get_max_batch_tokens(model, device_config)
        settings = resolve_batch_size(settings, run.arguments, max_tokens)
    settings = resolve_steps(settings, training.get_window_count(context))

    validation_batches = validation.get_validation_batches(
        context, settings.batch_size, settings.eval_tokens
    )
    task = Task(
        name=Path(settings.init_from or settings.config).name.removesuffix(".json"),
        tokenizer=tokenizer,
        get_batches=lambda step: training.get_training_batches(
            step, context, settings.batch_size, settings.grad_accum, settings.seed
        ),
        validation_batches=list(distributed.shard_by_rank(validation_batches)),
        compute_losses=partial(compute_token_losses, label_smoothing=settings.label_smoothing),
        evaluate=lambda batches: evaluate_loss(model, batches, tokenizer, device_config),
        save_model=lambda directory: save_model(directory, model, tokenizer, parent),
        preview_prompt=tokenizer.bos_token_ids + tokenizer.encode(statistics["prompt"] or "\n"),
        sample_flags=("--prompt", statistics["prompt"]) if statistics["prompt"] else (),
        is_pretrained=bool(settings.init_from),
        has_fixed_shapes=True,
    )
    return model, task, settings
