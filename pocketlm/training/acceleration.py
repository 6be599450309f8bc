"""Make training faster without changing it: kernels, torch.compile, DDP and CUDA graphs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pocketlm import distributed
from pocketlm.data.batch import Batch
from pocketlm.device import DeviceConfig, should_compile
from pocketlm.modeling import Model, count_parameters
from pocketlm.modeling.cuda_graphs import CUDAGraphFunction
from pocketlm.modeling.fingerprint import is_reference_architecture
from pocketlm.modeling.kernels import PaddedHead, optimize_for_training, supports_graph_capture
from pocketlm.modeling.kernels import run_eagerly as run_eagerly
from pocketlm.process import stop_request
from pocketlm.progress import logger
from pocketlm.training.metrics import estimate_flops_per_token
from pocketlm.training.optim import MuonAdamW
from pocketlm.training.run import Run

MAX_CAPTURED_FLOPS = 1e13  # per step; a longer step keeps a GPU busy without a CUDA graph
MAX_CAPTURED_PARAMETERS = 50_000_000  # trainable; a graph holds its own copy of the gradients
# A graph keeps its activations' memory, beside which evaluation and each new shape run eagerly.
CAPTURED_MEMORY_FRACTION = 0.4
TYPICAL_GPU_FLOPS = 5e13  # per second, to estimate the size of a run that --minutes limits
DEFAULT_MAX_TOKENS = 4096  # where free memory is unknown. A larger batch is no faster on a CPU.


def install_kernels(model: Model, run: Run[Any], batches: list[Batch]) -> tuple[bool, bool]:
    """Install the device's fastest kernels. Return whether to compile, and to capture the step."""
    settings, device_config = run.settings, run.device_config
    [tokens_per_step] = distributed.all_reduce_sum(sum(b.tokens.numel() for b in batches))
    total_flops = estimate_flops_per_token(model, settings) * tokens_per_step * settings.steps
    if settings.minutes:
        total_flops = min(total_flops, TYPICAL_GPU_FLOPS * 60 * settings.minutes)
    use_compile = should_compile(settings.compile, device_config.device, total_flops)

    model.activation_checkpointing = settings.activation_checkpointing
    optimize_for_training(model, device_config, use_compile, settings.has_fixed_shapes)
    if device_config.device.type == "cuda" and supports_graph_capture(model):
        if not settings.label_smoothing:
            model.set_submodule("lm_head", PaddedHead(model.lm_head))
    accumulation = f" × {settings.grad_accum}" if settings.grad_accum > 1 else ""
    logger.info(
        f"Using {device_config}{', compiled' if use_compile else ''}: {settings.optimizer}, "
        f"lr {settings.lr:.3g}, batch size {settings.batch_size}{accumulation}"
    )
    return use_compile, can_capture_step(model, run, batches)


def wrap_in_ddp(model: Model, run: Run[Any], save: Callable[[], None]) -> nn.Module:
    """torchrun kills a worker 30 s after a signal, so the run is saved even within a step."""

    def save_after_signal(*_: Any) -> None:
        if stop_request.signal_number and run.step > run.saved_step:
            save()

    # Quantized weights are buffers, which must not be sent at each step. torch renamed the option.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    is_edited = not is_reference_architecture(model.config)
    ddp_model = DistributedDataParallel(model, find_unused_parameters=is_edited, **options)
    ddp_model.register_forward_pre_hook(save_after_signal)
    return ddp_model


def can_capture_step(model: Model, run: Run[Any], batches: list[Batch]) -> bool:
    token_counts, device_config = [batch.tokens.numel() for batch in batches], run.device_config
    return (
        device_config.device.type == "cuda"
        and supports_graph_capture(model)
        and sum(token_counts) * estimate_flops_per_token(model, run.settings) < MAX_CAPTURED_FLOPS
        and max(token_counts)
        <= CAPTURED_MEMORY_FRACTION * get_max_batch_tokens(model, device_config)
        and count_parameters(model, trainable_only=True) < MAX_CAPTURED_PARAMETERS
        and distributed.get_world_size() == 1
        and device_config.dtype != torch.float16  # GradScaler synchronizes with the host
        and not run.settings.activation_checkpointing  # it restores the random state on the host
    )


def capture_step(step: Callable[..., Any], optimizer: object, device: torch.device) -> Any:
    """Another optimizer may keep its step count on the host, where a replay would not see it."""
    return CUDAGraphFunction(step, device) if type(optimizer) is MuonAdamW else step


def get_max_batch_tokens(model: Model, device_config: DeviceConfig) -> int:
    """Estimate how many tokens fit in one forward and backward pass."""
    if device_config.device.type != "cuda":
        return DEFAULT_MAX_TOKENS
    config = model.config
    # The total, not the free memory, so that every rank and every resume gets the same limit.
    total_bytes = torch.cuda.get_device_properties(device_config.device).total_memory
    fraction = torch.cuda.get_per_process_memory_fraction(device_config.device)
    weight_bytes = sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    optimizer_bytes = 16 * count_parameters(model, trainable_only=True)  # gradients, moments, casts
    # Activations saved per token: each block's, and the logits with their gradient.
    values_per_block = 18 * config.width + 4 * config.mlp_width
    values_per_token = config.layers * values_per_block + 3 * config.vocab_size
    available_bytes = 0.85 * fraction * total_bytes - weight_bytes - optimizer_bytes - 1e9
    return max(256, int(available_bytes / (values_per_token * device_config.dtype.itemsize)))
