"""The inputs of one forward pass, and the order in which training visits the data.

A step's batches depend only on the seed and the step number, so a resumed run needs no stored
data position.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pocketlm import distributed

Item = TypeVar("Item")
IGNORE_INDEX = -100  # a padding target, whose loss is zero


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
