"""The available devices and precisions, and their peak FLOP/s and memory bandwidth."""

import os
import platform
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import nn

from pocketlm.device import format_dtype, get_fastest_dtype, has_avx512, is_amd_cpu
from pocketlm.modeling.kernels import AMDLinear
from worker import synchronize

DEVICES = ["cpu", *(name for name in ("cuda", "mps") if getattr(torch, name).is_available())]


def get_default_dtype(device):
    return format_dtype(get_fastest_dtype(torch.device(device)))


# The CPU's native precision is first, so that its time bounds the runs in emulated precisions.
DTYPES = list(dict.fromkeys([get_default_dtype("cpu"), "float32", "bfloat16", "float16"]))


def measure_best_seconds(function, device):
    durations = []
    for _ in range(30):
        start_time = time.perf_counter()
        function()
        synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


@cache
@torch.no_grad()
def measure_matmul_gflops(device, dtype):
    size = 1536 if device == "cpu" else 8192
    inputs = torch.randn(1, size, size, device=device, dtype=getattr(torch, dtype))
    layer = nn.Linear(size, size, device=device, dtype=inputs.dtype)
    if device == "cpu" and dtype == "float32" and is_amd_cpu() and has_avx512():
        layer = AMDLinear(layer)
    return 2 * size**3 / 1e9 / measure_best_seconds(lambda: layer(inputs), device)


@cache
def measure_read_bandwidth(device):
    """Return GB/s, for a tensor that exceeds every cache."""
    values = torch.ones(2**29 if device == "cuda" else 2**27, device=device)
    return values.nbytes / 1e9 / measure_best_seconds(values.sum, device)


def compute_utilization(device, items_per_second, dtype, flops=0, byte_count=0):
    """Return the fraction of the roofline bound, given `flops` and `byte_count` per item."""
    dtype = "float32" if dtype == "float32" else get_default_dtype(device)
    compute_seconds = flops / 1e9 / measure_matmul_gflops(device, dtype)
    memory_seconds = byte_count / 1e9 / measure_read_bandwidth(device)
    return items_per_second * max(compute_seconds, memory_seconds)


@cache
def describe_system():
    system = {"cpu": f"{torch.cpu.get_capabilities().get('cpu_name')}, {os.cpu_count()} cores"}
    if "cuda" in DEVICES:
        system["cuda"] = torch.cuda.get_device_name()
    system |= {"system": platform.platform(), "python": platform.python_version()}
    for package in "torch", "tiktoken", "transformers", "peft", "trl", "lm_eval":
        with suppress(PackageNotFoundError):
            system[package] = version(package)
    return system
