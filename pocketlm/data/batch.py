"""The inputs of one forward pass, the order in which training visits the data, and packing.

A step's batches depend only on the seed and the step number, so a resumed run needs no stored
data position.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pocketlm import distributed
from pocketlm.data.sft import Example, TokenizedSequence

Item = TypeVar("Item")
IGNORE_INDEX = -100  # a padding target, whose loss is zero
# A longer row makes matrix products more efficient. Except on CUDA, attention is quadratic in it.
MAX_ROW_LENGTH = {"cpu": 384, "mps": 1024, "cuda": 16384}
MAX_DENSE_LENGTH = 2048


class Packing(NamedTuple):
    """The layout of N sequences, of at most L tokens, in one row of T tokens."""

    attention_ends: Tensor  # (T,): token j is attended to by the tokens from j up to this index
    unpack_index: Tensor  # (N, L): the row index of each position of each sequence
    pack_index: Tensor  # (T,): its inverse, as indices into N × L

    def build_mask(self) -> Tensor:
        key_indices = torch.arange(len(self.attention_ends), device=self.attention_ends.device)
        query_indices = key_indices[None, None, :, None]  # so the mask is (1, 1, T, T)
        mask = (key_indices <= query_indices) & (query_indices < self.attention_ends)
        # With this attribute, a kernel can skip the masked-out part of the T × T scores.
        mask.packing = self.unpack_index, self.pack_index  # type: ignore[attr-defined]
        return mask


class Batch(NamedTuple):
    tokens: Tensor  # (B, T)
    targets: Tensor  # the token that follows each one in `predict_at`
    positions: Tensor | None = None
    packing: Packing | None = None
    predict_at: Tensor | slice = slice(None)
    sequence_ids: Tensor | None = None  # for each target, the index of its sequence
    reference_log_ratios: Tensor | None = None  # DPO only: one per pair

    def get_layout(self) -> dict[str, Any]:
        """Return the other arguments of `forward`, which matter only for a packed row."""
        mask = self.packing.build_mask() if self.packing else None
        return {"positions": self.positions, "mask": mask, "predict_at": self.predict_at}

    def count_loss_terms(self) -> int:
        if self.reference_log_ratios is not None:
            return len(self.reference_log_ratios)
        return int((self.targets != IGNORE_INDEX).sum())

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            if device.type != "cuda":
                return tensor.to(device)
            return tensor.pin_memory().to(device, non_blocking=True)  # without synchronizing

        tensors = {k: move(v) for k, v in self._asdict().items() if isinstance(v, Tensor)}
        packing = self.packing and Packing(*map(move, self.packing))
        return self._replace(**tensors, packing=packing)


def split_into_groups(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@lru_cache(maxsize=4)
def get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def get_step_indices(
    step: int, item_count: int, items_per_step: int, seed: int
) -> list[tuple[int, int]]:
    """Return this process's shard of a step as (epoch, index). An epoch visits each item once."""
    global_indices = range(step * items_per_step, (step + 1) * items_per_step)
    offsets = [divmod(index, item_count) for index in distributed.shard_by_rank(global_indices)]
    return [(epoch, int(get_permutation(item_count, seed, epoch)[i])) for epoch, i in offsets]


# Packing joins examples into a row without padding. Each sequence keeps its own positions and
# attends only to its own tokens. A common prefix, such as a system prompt, is stored once: in a
# causal model its activations do not depend on what follows.


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def get_shared_lengths(sequences: Sequence[TokenizedSequence]) -> list[int]:
    """Count the prompt tokens that each sequence shares with the previous one."""
    prompts = [[], *(sequence.get_prompt()[:-1] for sequence in sequences)]
    return [*map(get_common_prefix_length, prompts, prompts[1:])]


def split_into_rows(examples: Sequence[Example], max_length: int) -> list[list[Example]]:
    """Distribute the examples evenly over as few rows as possible, sorted to share prefixes."""
    examples = sorted(examples, key=lambda example: example.sequences[0].tokens.tolist())
    sequences = [sequence for example in examples for sequence in example.sequences]
    new_lengths = np.array([len(s.tokens) for s in sequences]) - get_shared_lengths(sequences)
    first_indices = np.cumsum([0] + [len(example.sequences) for example in examples[:-1]])
    sizes = np.add.reduceat(new_lengths, first_indices)  # the tokens that each example adds
    row_count = math.ceil(sizes.sum() / max_length)
    midpoints = np.cumsum(sizes) - sizes / 2
    row_indices = dict(zip(examples, midpoints * row_count // sizes.sum(), strict=True))
    rows = [list(row) for _, row in groupby(examples, row_indices.get)]
    return [part for row in rows for part in limit_padding(row, max_length)]


def limit_padding(row: list[Example], max_length: int) -> list[list[Example]]:
    """On CUDA, attention unpacks N sequences to N × the longest one's tokens, prefixes included.

    A row is halved until that fits `max_length`, or until its dense mask is small instead.
    """
    sequences = [sequence for example in row for sequence in example.sequences]
    lengths = [len(sequence.tokens) for sequence in sequences]
    row_length = sum(lengths) - sum(get_shared_lengths(sequences))
    if len(row) == 1 or row_length <= MAX_DENSE_LENGTH or len(lengths) * max(lengths) <= max_length:
        return [row]
    halves = row[: len(row) // 2], row[len(row) // 2 :]
    return [part for half in halves for part in limit_padding(half, max_length)]


def round_up_to_bucket(length: int) -> int:
    """Round up to one of four lengths per doubling, so that few CUDA graphs cover all batches."""
    step = max(64, 2 ** (length.bit_length() - 3))
    return math.ceil(length / step) * step


def pack_examples(examples: Sequence[Example], use_buckets: bool = False) -> Batch:
    sequences = [sequence for example in examples for sequence in example.sequences]
    shared_lengths = get_shared_lengths(sequences)
    lengths = [len(sequence.tokens) - 1 for sequence in sequences]  # the last token is no input
    row_length, max_length = sum(lengths) - sum(shared_lengths), max(lengths)
    row_length += -row_length % 16  # oneDNN generates a kernel for each shape
    if use_buckets:
        row_length, max_length = round_up_to_bucket(row_length), round_up_to_bucket(max_length)

    tokens, positions, pack_index = np.zeros((3, row_length), np.int64)
    attention_ends = np.arange(1, row_length + 1)  # a padding token attends to itself
    unpack_index = np.zeros((len(sequences), max_length), np.int64)
    predict_at, targets, sequence_ids = [], [], []
    start = 0
    for index, sequence in enumerate(sequences):
        shared, length = shared_lengths[index], lengths[index]
        end = start + length - shared
        tokens[start:end] = sequence.tokens[shared:-1]
        positions[start:end] = range(shared, length)
        pack_index[start:end] = index * max_length + positions[start:end]
        row_indices = unpack_index[index, :length]
        row_indices[:shared] = unpack_index[index - 1, :shared]  # the previous sequence's prefix
        row_indices[shared:] = range(start, end)
        attention_ends[row_indices] = end
        is_target = np.frombuffer(sequence.loss_mask, bool)[1:]
        predict_at.append(row_indices[is_target])
        targets.append(sequence.tokens[1:][is_target])
        sequence_ids.append(np.full(len(targets[-1]), index))
        start = end

    target_count = sum(map(len, targets))
    padding_length = round_up_to_bucket(target_count) - target_count if use_buckets else 0

    def concatenate(arrays: list[np.ndarray], padding_value: int) -> torch.Tensor:
        padding = np.full(padding_length, padding_value, np.int64)
        return torch.from_numpy(np.concatenate([*arrays, padding]))

    packing = Packing(*map(torch.from_numpy, (attention_ends, unpack_index, pack_index)))
    return Batch(
        tokens=torch.from_numpy(tokens)[None],
        targets=concatenate(targets, IGNORE_INDEX)[None],
        positions=torch.from_numpy(positions)[None],
        packing=packing if len(sequences) > 1 else None,
        predict_at=concatenate(predict_at, 0),
        sequence_ids=concatenate(sequence_ids, 0),
    )
