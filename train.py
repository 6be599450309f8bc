"""Train a model to predict the next token. minimal.py shows the same algorithm in one file.

`pretrain`, at the end, goes from the text to a model. `train` is the loop, to which the
fine-tuning scripts pass their own batches and loss.

Shapes:  B batch size   T sequence length   V vocabulary size
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pocketlm import distributed, sample
from pocketlm.checkpoint.model import save_model
from pocketlm.data.batch import IGNORE_INDEX, Batch, split_into_groups
from pocketlm.data.pretraining import PretrainingData, get_training_starts, get_validation_windows
from pocketlm.device import DeviceConfig, autocast, set_seed
from pocketlm.modeling import Model
from pocketlm.tokenization.tokenizer import Tokenizer
from pocketlm.training import acceleration, command, losses, metrics, optim, presets
from pocketlm.training.config import LoopSettings, TrainSettings
from pocketlm.training.run import Run, TrainingResult, open_run

LossFunction = Callable[[Tensor, Batch, Any], Tensor]  # as `compute_loss`
DECAY_FRACTION = 0.7  # the linear schedule holds its peak, then decays over this fraction


def get_batch(tokens: np.ndarray, starts: Sequence[int], length: int) -> Batch:
    """Cut a window from `tokens` at each start. The target at each position is the next token."""
    indices = np.add.outer(starts, np.arange(length + 1))  # (B, T + 1)
    windows = torch.from_numpy(tokens.take(indices, mode="wrap").astype(np.int64))
    return Batch(tokens=windows[:, :-1].contiguous(), targets=windows[:, 1:].contiguous())


def compute_loss(logits: Tensor, batch: Batch, settings: LoopSettings) -> Tensor:
    """Return the cross-entropy, -log P(target), summed over the targets of the batch."""
    # This equals F.cross_entropy(reduction="none"), in less memory. IGNORE_INDEX has a loss of 0.
    return losses.cross_entropy(logits, batch.targets, settings.label_smoothing).sum()


def get_lr(step: int, settings: LoopSettings, elapsed_seconds: float = 0.0) -> float:
    """Warm up linearly, then decay to `min_lr`. The first step is step 0."""
    if step < settings.warmup:
        return settings.lr * (step + 1) / settings.warmup
    remaining = (settings.steps - step) / (settings.steps - settings.warmup)  # from 1 down to 0
    if settings.minutes:
        remaining = min(remaining, max(0.001, 1 - elapsed_seconds / (60 * settings.minutes)))
    factors = {
        "constant": 1.0,
        "linear": min(1.0, remaining / DECAY_FRACTION),
        "cosine": (1 - math.cos(math.pi * remaining)) / 2,
    }
    return settings.min_lr + (settings.lr - settings.min_lr) * factors[settings.schedule]


def train_step(
    model: Any,
    optimizer: Any,
    scaler: Any,
    loss_function: LossFunction,
    run: Run[Any],
    batches: list[Batch],
    term_count: Tensor,  # the targets in all of `batches`, by which the summed loss is divided
    lr: Tensor,
) -> tuple[Tensor, Tensor]:
    """Update the weights once, and return the mean loss and the gradient's norm."""
    step_loss = torch.zeros_like(lr)
    for batch in batches:  # gradient accumulation: the sum equals one large batch's gradient
        skip_all_reduce = distributed.get_world_size() > 1 and batch is not batches[-1]
        with model.no_sync() if skip_all_reduce else nullcontext():
            with autocast(run.device_config):  # matrix products in 16 bits, if that is faster
                # The layout is `positions`, `mask` and `predict_at`, which only fine-tuning sets.
                logits = model(batch.tokens, **batch.get_layout())  # (B, T, V)
                loss = loss_function(logits, batch, run.settings) / term_count
            del logits  # the largest tensor, which the backward pass does not need
            scaler.scale(loss).backward()
        step_loss += loss.detach()

    scaler.unscale_(optimizer)  # clipping applies to the unscaled gradients
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), run.settings.clip or math.inf)
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]  # which is 1, except for the embedding and the head
    scaler.step(optimizer)  # optimizer.step(), unless a float16 gradient has overflowed
    scaler.update()
    model.zero_grad()
    return step_loss, grad_norm


@torch.no_grad()
def evaluate(
    model: Model, batches: Iterable[Batch], tokenizer: Tokenizer, device_config: DeviceConfig
) -> dict[str, float]:
    """Return the metrics, all of which are logged. Each process passes its shard of the batches."""
    batch_losses, token_count, byte_count = [], 0, 0
    for batch in batches:
        targets = batch.targets[batch.targets != IGNORE_INDEX].numpy()
        token_count += len(targets)
        byte_count += int(tokenizer.byte_counts[targets].sum())
        batch = batch.to(device_config.device)
        with autocast(device_config):
            logits = model(batch.tokens, **batch.get_layout())  # (B, T, V)
            batch_losses.append(losses.cross_entropy(logits, batch.targets).sum())
    local_sums = sum(map(float, batch_losses)), token_count, byte_count
    loss_sum, total_tokens, total_bytes = distributed.all_reduce_sum(*local_sums)
    return {
        "loss": loss_sum / total_tokens,
        "perplexity": math.exp(min(loss_sum / total_tokens, 700)),
        "bits_per_byte": loss_sum / math.log(2) / max(total_bytes, 1),  # tokenizer-independent
        "tokens": int(total_tokens),
    }


def save_checkpoint(
    model: Model, optimizer: Any, scaler: Any, save_weights: Callable[[Path], None], run: Run[Any]
) -> None:
    """Write resume.safetensors, and call `save_weights` if the model is the best so far."""
    tensors = optim.get_trained_tensors(model) | optim.flatten_state(optimizer, model)
    run.save(tensors, scaler.state_dict(), save_weights)


def load_checkpoint(model: Model, optimizer: Any, scaler: Any, run: Run[Any]) -> None:
    tensors = run.read_tensors()
    for name, tensor in optim.get_trained_tensors(model).items():
        tensor.detach().copy_(tensors.pop(name))
    optim.restore_state(optimizer, model, tensors)
    scaler.load_state_dict(run.scaler_state or scaler.state_dict())


def train(
    model: Model,
    run: Run[Any],  # the settings, the directory and the progress
    tokenizer: Tokenizer,
    get_batches: Callable[[int], list[Batch]],  # step -> this process's micro-batches
    validation_batches: list[Batch],
    preview_prompt: list[int],  # continued at each evaluation
    save_weights: Callable[[Path], None],  # writes the model or the adapter to a directory
    loss_function: LossFunction = compute_loss,
    evaluate_function: Callable[..., dict[str, float]] = evaluate,
) -> TrainingResult:
    settings, device_config, device = run.settings, run.device_config, run.device_config.device
    use_compile, use_cuda_graph = acceleration.install_kernels(model, run, get_batches(0))
    groups = optim.group_parameters(model, settings, device_config.dtype)
    optimizer = optim.MuonAdamW(groups, lr=settings.lr, betas=(settings.beta1, settings.beta2))
    # Small gradients underflow in float16, so the loss is scaled up. bfloat16 needs no scaling.
    # The scale starts low and grows, because a step whose gradients overflow is skipped.
    is_float16 = device_config.dtype == torch.float16
    scaler = torch.amp.GradScaler(device.type, 2**10, growth_interval=200, enabled=is_float16)
    if run.step:
        load_checkpoint(model, optimizer, scaler, run)
    save = partial(save_checkpoint, model, optimizer, scaler, save_weights, run)

    if use_compile:
        dynamic = None if settings.has_fixed_shapes else True  # or each new length would recompile
        for block in model.get_blocks():  # all blocks share one compiled graph
            block.compile(dynamic=dynamic)
        loss_function = torch.compile(loss_function, dynamic=dynamic)
    parallel_model: nn.Module = model
    if (world_size := distributed.get_world_size()) > 1:  # DDP averages the processes' gradients
        parallel_model = acceleration.wrap_in_ddp(model, run, save)
    run_step = partial(train_step, parallel_model, optimizer, scaler, loss_function, run)
    if use_cuda_graph:  # which replays the step's kernels without Python's overhead
        run_step = acceleration.capture_step(run_step, optimizer, device)

    model.train()
    with closing(metrics.MetricsLogger(run, model, validation_batches)) as log:
        for step in itertools.count(run.step):  # the number of completed steps
            run.update_progress(step, log.estimate_evaluation_seconds())
            is_last_step = step >= settings.steps or run.is_timed_out
            is_due = step % settings.eval_every == 0 and step > run.evaluated_step
            should_evaluate = (is_due or is_last_step) and not run.is_interrupted
            if should_evaluate:
                with log.pause_timer(), acceleration.run_eagerly(use_compile):
                    model.eval()  # disables dropout
                    scores = evaluate_function(model, validation_batches, tokenizer, device_config)
                    log.log_evaluation(step, scores)
                    if step and distributed.is_main_process():
                        log.log_sample(sample.generate_preview(model, tokenizer, preview_prompt))
                    model.train()
                run.record_evaluation(scores["loss"])
                run.finished = is_last_step or 0 < settings.patience <= run.evaluations_since_best

            is_periodic = settings.save_every > 0 and step % settings.save_every == 0
            should_save = is_periodic or run.has_save_interval_elapsed or run.is_interrupted
            if should_evaluate or (should_save and step > run.saved_step):
                with log.pause_timer():
                    save()
            if run.finished or run.is_interrupted:
                break

            # Batches and dropout masks depend only on the step, so resuming is exact.
            set_seed(hash((settings.seed, step, distributed.get_rank())), device)
            batches = get_batches(step)
            # DDP averages the gradients, so each process divides by the mean count of loss terms.
            [term_count] = distributed.all_reduce_sum(sum(b.count_loss_terms() for b in batches))
            lr = get_lr(step, settings, run.seconds)
            loss, grad_norm = run_step(  # a CUDA graph needs its scalars as tensors
                [batch.to(device) for batch in batches],
                torch.full((), term_count / world_size, device=device),
                torch.full((), lr, device=device),
            )
            log.log_step(step + 1, lr, loss, grad_norm, sum(b.tokens.numel() for b in batches))
        log.plot_losses()
    return run.finish(log.rows)


def pretrain(arguments: dict[str, Any]) -> TrainingResult:
    with open_run(TrainSettings, presets.expand_config_file(arguments)) as run:
        # 1. The text. Its size and its alphabet determine the defaults.
        corpus = PretrainingData(run.settings)
        statistics = corpus.compute_statistics()
        checkpoint = presets.open_initial_checkpoint(run)  # with --init-from or --resume
        settings = presets.resolve_settings(run, statistics, checkpoint)

        # 2. The tokenizer, which is learned from the text unless a model provides one.
        if checkpoint:
            tokenizer = checkpoint.tokenizer
        elif settings.tokenizer in ("bpe", "char"):
            tokenizer = corpus.train_tokenizer(settings)
        else:
            tokenizer = presets.load_named_tokenizer(settings.tokenizer)

        # 3. The tokens: two arrays of ids, mapped from disk as they may exceed the memory.
        training_tokens, validation_tokens = corpus.tokenize(tokenizer)

        # 4. The model: the checkpoint's, or a new one. pocketlm.modeling.MODELS lists the classes.
        model = presets.create_model(settings, tokenizer, checkpoint, run.device_config)

        # 5. The batches, and the loop.
        settings = presets.start_run(run, settings, model, corpus)

        def get_batches(step: int) -> list[Batch]:
            starts, length = get_training_starts(
                step, len(training_tokens), settings, statistics.is_too_short
            )
            groups = split_into_groups(starts, settings.batch_size)
            return [get_batch(training_tokens, group, length) for group in groups]

        held_out = validation_tokens if len(validation_tokens) else training_tokens
        windows = get_validation_windows(len(held_out), settings)
        validation_batches = [get_batch(held_out, starts, length) for starts, length in windows]
        prompt = tokenizer.bos_token_ids + tokenizer.encode(statistics.prompt or "\n")
        save_weights = partial(save_model, model=model, tokenizer=tokenizer, parent=checkpoint)
        return train(model, run, tokenizer, get_batches, validation_batches, prompt, save_weights)


def main(argv: list[str] | None = None) -> None:
    command.run_training_command(pretrain, TrainSettings, argv, presets.get_help_defaults())


if __name__ == "__main__":
    main()
