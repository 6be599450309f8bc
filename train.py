"""Train a model to predict the next token. `train` is the loop that every training script uses."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pocketlm import distributed
from pocketlm.checkpoint.hub import RESUME_FILE
from pocketlm.cli import Arguments
from pocketlm.data.batch import Batch
from pocketlm.device import set_seed
from pocketlm.generation_config import GenerationConfig
from pocketlm.modeling import Model
from pocketlm.modeling.cuda_graphs import CUDAGraphFunction
from pocketlm.modeling.fingerprint import is_reference_architecture
from pocketlm.modeling.kernels import run_eagerly
from pocketlm.process import StopRequest
from pocketlm.progress import logger
from pocketlm.sample import InferenceEngine, complete_prompts
from pocketlm.storage import FileBusyError, read_tensors
from pocketlm.training.acceleration import accelerate_model
from pocketlm.training.actions import ActionScheduler
from pocketlm.training.command import run_training_command
from pocketlm.training.config import LoopSettings, TrainSettings
from pocketlm.training.loss import compute_logits
from pocketlm.training.metrics import MetricsLogger, check_finite
from pocketlm.training.optimizer import Optimizer, get_lr
from pocketlm.training.presets import create_train_settings, expand_config_file
from pocketlm.training.pretraining import prepare_pretraining
from pocketlm.training.run import Run, open_run
from pocketlm.training.task import Task, TrainingResult


def train(model: Model, task: Task, settings: LoopSettings, run: Run[Any]) -> TrainingResult:
    device, dtype, state = run.device_config.device, run.device_config.dtype, run.state
    acceleration = accelerate_model(model, task, settings, run.device_config)
    optimizer = Optimizer(model, settings, dtype)
    # Under autocast, matrix products run in 16 bits, while the weights stay in float32.
    mixed_precision: Any = partial(torch.autocast, device.type, dtype)
    if dtype == torch.float32:
        mixed_precision = nullcontext
    # Small gradients underflow in float16, so the loss is scaled up. bfloat16 needs no scaling.
    # The scale starts low and grows, because a step whose gradients overflow is skipped.
    scaler: Any = torch.amp.GradScaler(
        device.type, 2**10, growth_interval=200, enabled=dtype == torch.float16
    )
    run.start(settings, task.name)
    restore_checkpoint(model, optimizer, scaler, run)
    save = partial(save_checkpoint, model, optimizer, scaler, task, run)

    compute_losses = task.compute_losses
    if acceleration.use_compile:
        dynamic = None if task.has_fixed_shapes else True  # or new lengths would recompile
        for block in model.get_blocks():  # all blocks share one compiled graph
            block.compile(dynamic=dynamic)
        compute_losses = torch.compile(compute_losses, dynamic=dynamic)
    ddp_model: Any = model
    if (world_size := distributed.get_world_size()) > 1:  # averages gradients over the processes
        ddp_model = DistributedDataParallel(
            model,
            broadcast_buffers=False,
            find_unused_parameters=not is_reference_architecture(model.config),
        )

    def train_step(batches: list[Batch], term_count: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        step_loss = torch.zeros((), device=device)
        for batch in batches:  # gradient accumulation: the sum equals one large batch's gradient
            skip_all_reduce = world_size > 1 and batch is not batches[-1]
            with ddp_model.no_sync() if skip_all_reduce else nullcontext():
                with mixed_precision():
                    logits = compute_logits(ddp_model, batch)  # (B, T, V)
                    loss = compute_losses(logits, batch).sum() / term_count
                del logits  # the largest tensor, which the backward pass does not need
                scaler.scale(loss).backward()
            step_loss += loss.detach()
            if skip_all_reduce and run.stop_request.signal_number and batch is batches[0]:
                save()  # torchrun kills a worker 30 s after a signal, perhaps before this step ends

        scaler.unscale_(optimizer)  # clipping applies to the unscaled gradients
        grad_norm = nn.utils.clip_grad_norm_(optimizer.weights.values(), settings.clip or math.inf)
        scaler.step(optimizer, lr)
        scaler.update()
        model.zero_grad()
        return step_loss, grad_norm

    run_step: Callable[..., tuple[Tensor, Tensor]] = train_step
    if acceleration.use_cuda_graph:  # replays the step's kernels without Python's overhead
        run_step = CUDAGraphFunction(train_step, device)

    model.train()
    scheduler = ActionScheduler(run, settings, task)
    with MetricsLogger(run, settings, acceleration.flops_per_token) as metrics:
        while True:
            actions = scheduler.poll(metrics.get_seconds_per_token())
            if actions.evaluate or actions.save:
                with metrics.pause_timer():
                    weight_norm = nn.utils.get_total_norm(optimizer.weights.values())
                    check_finite(float(weight_norm), state.step, settings)
                    if actions.evaluate:
                        with run_eagerly(acceleration.use_compile):
                            evaluate_and_log(model, task, settings, run, metrics)
                        state.finished = actions.is_last_step or state.should_stop_early(settings)
                    if actions.save:
                        save()
            if state.finished or actions.is_interrupted:
                break

            # Batches and dropout masks depend only on the step, so resuming is exact.
            set_seed(hash((settings.seed, state.step, distributed.get_rank())), device)
            batches = task.get_batches(state.step)
            # DDP averages the gradients, so each process divides by the mean count of loss terms.
            [term_count] = distributed.all_reduce_sum(sum(b.count_loss_terms() for b in batches))
            lr = get_lr(state.step, settings, state.seconds)
            loss, grad_norm = run_step(  # a CUDA graph needs its scalars as tensors
                [batch.to(device) for batch in batches],
                torch.full((), term_count / world_size, device=device),
                torch.full((), lr, device=device),
            )
            state.step += 1
            token_count = sum(batch.tokens.numel() for batch in batches)
            metrics.log_step(state.step, lr, loss, grad_norm, token_count)
        metrics.plot_losses()
    return run.finish(settings, task.sample_flags, metrics.rows)


def evaluate_and_log(
    model: Model, task: Task, settings: LoopSettings, run: Run[Any], metrics: MetricsLogger
) -> None:
    model.eval()  # disables dropout
    scores, preview = task.evaluate(task.validation_batches), ""
    check_finite(scores["loss"], run.state.step, settings)
    if distributed.is_main_process() and run.state.step:
        engine = InferenceEngine(model, task.tokenizer)
        config = GenerationConfig(max_new_tokens=24, temperature=0 if task.is_pretrained else 0.8)
        [completion] = complete_prompts(engine, [task.preview_prompt], config)
        preview = task.tokenizer.decode(task.preview_prompt)[-100:] + completion.text
    metrics.log_evaluation(run.state.step, scores, preview)
    run.state.record_evaluation(scores["loss"])
    model.train()


def get_training_tensors(model: Model, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return everything that a step changes: weights, optimizer state, and any buffers."""
    weights = {f"weight.{name}": weight for name, weight in optimizer.weights.items()}
    buffers = (
        {} if is_reference_architecture(model.config) else dict(model.named_buffers())
    )  # added by an edit
    return weights | optimizer.state | {f"buffer.{name}": b for name, b in buffers.items()}


def save_checkpoint(
    model: Model, optimizer: Optimizer, scaler: Any, task: Task, run: Run[Any]
) -> None:
    """Save the best model so far, and the latest training state."""
    state = run.state
    if not distributed.is_main_process():
        return
    try:
        if state.best_step in (0, state.step) and state.step:  # 0 before the first evaluation
            task.save_model(run.directory)
        run.saved_best = state.best_loss, state.best_step
        if run.settings.keep_checkpoints and state.step:
            (step_directory := run.directory / f"step-{state.step}").mkdir(exist_ok=True)
            task.save_model(step_directory)
        # At step 0, the seed determines all tensors.
        tensors = get_training_tensors(model, optimizer) if state.step else {}
        run.save_state(tensors, scaler.state_dict())
    except FileBusyError as error:
        if state.finished or run.stop_request.signal_number:
            raise
        logger.warning(f"Skipped a checkpoint: {error}")
        state.best_loss, state.best_step = run.saved_best  # unsaved weights cannot be the best


def restore_checkpoint(model: Model, optimizer: Optimizer, scaler: Any, run: Run[Any]) -> None:
    tensors = get_training_tensors(model, optimizer) if run.state.step else {}
    if run.stored and run.state.step:
        for name, tensor in read_tensors(run.stored.directory / RESUME_FILE):
            tensors[name].detach().copy_(tensor)
        if run.stored.scaler:
            scaler.load_state_dict(run.stored.scaler)
        logger.info(f"Resuming {run.stored.directory} after step {run.state.step}")
    if distributed.is_main_process():  # from here on, the run can be resumed
        run.save_state(tensors, scaler.state_dict())


def pretrain(arguments: Arguments, stop_request: StopRequest | None = None) -> TrainingResult:
    if not arguments.get("resume"):
        arguments = expand_config_file(arguments)
    with open_run(TrainSettings, arguments, stop_request, create_train_settings) as run:
        # Train or load the tokenizer, tokenize the corpus, and build or load the model.
        model, task, settings = prepare_pretraining(run)
        return train(model, task, settings, run)


def main(argv: list[str] | None = None) -> None:
    run_training_command(pretrain, TrainSettings, argv)


if __name__ == "__main__":
    main()
