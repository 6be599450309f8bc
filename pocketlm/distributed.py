"""Data parallelism under torchrun. With one process, each function here is trivial."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Whether this is the one process that logs and writes files."""
    return get_rank() == 0


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    if get_world_size() == 1 or dist.is_initialized():
        yield
        return
    # Counts and flags use gloo even beside NCCL, so that they never synchronize the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=1))
    yield
    all_reduce_sum(0)  # a barrier: no rank exits while rank 0 is saving
    gc.collect()  # otherwise DistributedDataParallel keeps gloo's threads alive, which abort exit
    dist.destroy_process_group()


def shard_by_rank(items: Sequence[Item]) -> Sequence[Item]:
    return items[get_rank() :: get_world_size()]


def all_reduce_sum(*numbers: float) -> list[float]:
    """Sum each number over all processes."""
    sums = torch.tensor(numbers, dtype=torch.float64)
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(sums)
    return sums.tolist()
