"""The cross-entropy loss, in less time and memory than torch's, and the score of a sequence.

Shapes:  N targets   V vocabulary size
"""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pocketlm.data.batch import IGNORE_INDEX, MAX_ROW_LENGTH, Batch, pack_examples, split_into_rows
from pocketlm.data.sft import Example, TokenizedSequence
from pocketlm.device import DeviceConfig, autocast
from pocketlm.modeling import Model

# Logits per chunk. On a CPU, a chunk should fit in the cache.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**19, 2**26


def cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return F.cross_entropy (N,) of each target (B, T) under its logits (B, T, V)."""
    logits, targets = logits.flatten(0, 1), targets.flatten()
    compute_losses = partial(F.cross_entropy, reduction="none", label_smoothing=label_smoothing)
    if torch.compiler.is_compiling():  # the compiler fuses the conversion to float32
        return compute_losses(logits.float(), targets)
    row_count = max(1, (CPU_CHUNK_SIZE if logits.is_cpu else GPU_CHUNK_SIZE) // logits.shape[1])
    if logits.requires_grad:
        return ChunkedCrossEntropy.apply(logits, targets, label_smoothing, row_count)
    chunks = zip(logits.split(row_count), targets.split(row_count), strict=True)
    return torch.cat([compute_losses(rows.float(), row_targets) for rows, row_targets in chunks])


class ChunkedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy in chunks of rows, with one softmax for both the loss and its gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float, rows: int) -> Tensor:
        is_target, indices = targets != IGNORE_INDEX, targets.clamp(min=0)[:, None]
        gradient = torch.empty_like(logits)  # the probabilities minus the target distribution
        target_probabilities = torch.empty_like(indices, dtype=torch.float32)  # (N, 1)
        for chunk in (slice(start, start + rows) for start in range(0, len(logits), rows)):
            if logits.dtype == torch.float32:
                probabilities = torch.softmax(logits[chunk], -1, out=gradient[chunk])
            else:
                gradient[chunk] = probabilities = logits[chunk].softmax(-1, dtype=torch.float32)
            target_probabilities[chunk] = probabilities.gather(1, indices[chunk])
        gradient.scatter_(1, indices, (target_probabilities - (1 - smoothing)).type_as(logits))
        losses = -target_probabilities.clamp(min=1e-38).log()  # the gradient is not clamped
        if smoothing:
            gradient -= smoothing / logits.shape[1]
            losses += smoothing * (logits.gather(1, indices) - logits.mean(-1, True).float())
        ctx.save_for_backward(gradient, is_target)
        return losses[:, 0] * is_target

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        gradient, is_target = ctx.saved_tensors
        return gradient.mul_((grad_output * is_target)[:, None]), None, None, None


@torch.no_grad()
def compute_log_probabilities(
    model: nn.Module, batch: Batch, device_config: DeviceConfig
) -> Tensor:
    """Return the log-probability (N,) of each target."""
    batch = batch.to(device_config.device)
    with autocast(device_config):
        return -cross_entropy(model(batch.tokens, **batch.get_layout()), batch.targets).cpu()


def compute_sequence_log_probabilities(
    model: nn.Module, batch: Batch, device_config: DeviceConfig
) -> Tensor:
    """Return the log-probability of the targets of each sequence in a packed batch."""
    sequence_count = len(batch.packing.unpack_index) if batch.packing else 1
    log_probabilities = compute_log_probabilities(model, batch, device_config)
    return sum_by_sequence(log_probabilities, batch, sequence_count)


def sum_by_sequence(values: Tensor, batch: Batch, sequence_count: int) -> Tensor:
    assert batch.sequence_ids is not None
    return values.new_zeros(sequence_count).index_add(0, batch.sequence_ids, values)


def score_tokens(
    model: Model, pairs: list[tuple[list[int], list[int]]], device_config: DeviceConfig
) -> list[list[float]]:
    """Score each token of each (prompt, continuation), past the context as generation does."""
    context, examples = model.config.context, []  # for each pair, one example per window
    for window, remaining in pairs:
        windows = []
        while remaining:
            window = window if len(window) <= context else window[-(context * 3 // 4) :]
            targets = remaining[: context + 1 - len(window)]
            mask = [0] * len(window) + [1] * len(targets)
            window, remaining = window + targets, remaining[len(targets) :]
            windows.append(Example([TokenizedSequence.from_lists(window, mask)]))
        examples.append(windows)
    scores: dict[Example, Tensor] = {}
    max_length = min(MAX_ROW_LENGTH[device_config.device.type], 2048)
    for row in split_into_rows([*chain(*examples)], max_length) if any(examples) else []:
        values = compute_log_probabilities(model, pack_examples(row), device_config)
        counts = [example.sequences[0].loss_mask.count(1) for example in row]
        scores.update(zip(row, values.split(counts), strict=True))
    return [[value for w in windows for value in scores[w].tolist()] for windows in examples]
