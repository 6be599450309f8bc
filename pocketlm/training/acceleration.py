"""Decide which accelerations suit a run: kernels, torch.compile and CUDA graphs."""

from dataclasses import dataclass

import torch

from pocketlm import distributed
from pocketlm.device import DeviceConfig, should_compile
from pocketlm.modeling import Model, count_parameters
from pocketlm.modeling.kernels import PaddedHead, is_unedited, optimize_for_training
from pocketlm.progress import logger
from pocketlm.training.config import MAX_STEPS, LoopSettings
from pocketlm.training.metrics import estimate_flops_per_token
from pocketlm.training.task import Task

MAX_CAPTURED_FLOPS = 1e13  # per step; a longer step keeps a GPU busy without a CUDA graph
MAX_CAPTURED_PARAMETERS = 50_000_000  # trainable; a graph holds its own copy of the gradients
TYPICAL_GPU_FLOPS = 5e13  # per second, to estimate the size of a run that --minutes limits


@dataclass(frozen=True)
class Acceleration:
    use_compile: bool
    use_cuda_graph: bool
    flops_per_token: float


def accelerate_model(
    model: Model, task: Task, settings: LoopSettings, device_config: DeviceConfig
) -> Acceleration:
    """Install the device's fastest kernels in `model`, and decide on the rest."""
    batches, is_cuda = task.get_batches(0), device_config.device.type == "cuda"
    [tokens_per_step] = distributed.all_reduce_sum(sum(b.tokens.numel() for b in batches))
    flops_per_token = estimate_flops_per_token(
        model, settings.context if task.has_fixed_shapes else 0
    )
    step_flops = flops_per_token * tokens_per_step
    total_flops = step_flops * settings.steps
    if settings.minutes:
        total_flops = min(total_flops, TYPICAL_GPU_FLOPS * 60 * settings.minutes)
    use_compile = should_compile(settings.compile, device_config.device, total_flops)
    use_cuda_graph = can_capture_step(model, settings, device_config, step_flops)

    model.activation_checkpointing = settings.activation_checkpointing
    optimize_for_training(model, device_config, use_compile, task.has_fixed_shapes)
    if is_cuda and is_unedited(model) and not settings.label_smoothing:
        model.set_submodule("lm_head", PaddedHead(model.lm_head))
    mode = ", compiled" if use_compile else ""
    logger.info(f"Training on {device_config}{mode}, {describe_schedule(settings)}")
    return Acceleration(use_compile, use_cuda_graph, flops_per_token)


def can_capture_step(
    model: Model, settings: LoopSettings, device_config: DeviceConfig, step_flops: float
) -> bool:
    return (
        device_config.device.type == "cuda"
        and is_unedited(model)
        and step_flops < MAX_CAPTURED_FLOPS
        and count_parameters(model, trainable_only=True) < MAX_CAPTURED_PARAMETERS
        and distributed.get_world_size() == 1
        and device_config.dtype != torch.float16  # GradScaler synchronizes with the host
        and not settings.activation_checkpointing  # it restores the random state on the host
    )


def describe_schedule(settings: LoopSettings) -> str:
    limits = [f"{settings.steps:,} steps"] if settings.steps < MAX_STEPS else []
    limits += [f"{settings.minutes:g} minutes"] if settings.minutes else []
    accumulation = f" × {settings.grad_accum}" if settings.grad_accum > 1 else ""
    batch = f"batch size {settings.batch_size}{accumulation}"
    return f"for {' or '.join(limits)}: {settings.optimizer}, lr {settings.lr:.3g}, {batch}"


DEFAULT_MAX_TOKENS = 4096  # where free memory is unknown. A larger batch is no faster on a CPU.


def get_max_batch_tokens(model: Model, device_config: DeviceConfig) -> int:
    if device_config.device.type != "cuda":
        return DEFAULT_MAX_TOKENS
    config = model.config
    # The total, not the free memory, so that every rank and every resume gets the same limit.
    total_bytes = torch.cuda.get_device_properties(device_config.device).total_memory
    weight_bytes = sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    optimizer_bytes = 16 * count_parameters(model, trainable_only=True)  # gradients, moments, casts
    # Activations saved per token: each block's, and the logits with their gradient.
    values_per_block = 18 * config.width + 4 * config.mlp_width
    values_per_token = config.layers * values_per_block + 3 * config.vocab_size
    available_bytes = 0.85 * total_bytes - weight_bytes - optimizer_bytes - 1e9
    return max(256, int(available_bytes / (values_per_token * device_config.dtype.itemsize)))
