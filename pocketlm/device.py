"""Select the device and the precision, and decide whether to use torch.compile."""

import os
import shutil
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from pocketlm.errors import UserError
from pocketlm.progress import logger

MIN_FLOPS_TO_COMPILE = 1e16  # compiling takes tens of seconds, which only a long run recovers


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype

    def __str__(self) -> str:
        name = f"{torch.get_num_threads()} threads" if self.device.type == "cpu" else "Apple GPU"
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        return f"{self.device} ({name}) in {format_dtype(self.dtype)}"


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def select_device_config(device_name: str, dtype_name: str) -> DeviceConfig:
    device = select_device(device_name)
    dtype = get_fastest_dtype(device) if dtype_name == "auto" else getattr(torch, dtype_name)
    return DeviceConfig(device, dtype)


def select_device(name: str) -> torch.device:
    name = os.environ.get("POCKETLM_DEVICE", name) if name == "auto" else name
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    # torch.distributed has no backend for Apple GPUs.
    if torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ:
        available.append("mps")
    available.append("cpu")
    requested = available[0].partition(":")[0] if name == "auto" else name
    if requested == "cuda":
        requested = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if requested not in available:
        raise UserError(f"--device {name} is not available; choose from {', '.join(available)}")
    device = torch.device(requested)
    if device.type == "cuda" and (error := find_cuda_error(device)):
        if name != "auto":
            raise UserError(f"--device {name} is not usable: {error}")
        logger.warning(f"Using the CPU: {error}")
        return torch.device("cpu")
    return device


def find_cuda_error(device: torch.device) -> str | None:
    """Return why this build of torch cannot use `device`, which `device_count` still counts."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about the same cause
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:  # an old driver, or no kernels for this GPU
        hint = "update the NVIDIA driver, or install a build of torch for this GPU"
        return f"{str(error).splitlines()[0]}; {hint} from https://pytorch.org/get-started/"
    return None


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and has_native_bfloat16() else torch.float32


def has_native_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulation is many times slower than float32."""
    features = torch.cpu.get_capabilities()
    is_native = features.get("avx512_bf16") or features.get("amx_bf16")
    # oneDNN, which runs the products, may be absent or limited by ONEDNN_MAX_CPU_ISA.
    has_kernel = torch.backends.mkldnn.is_available() and is_native
    return bool(has_kernel and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_amd_cpu() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def find_missing_compiler(device: torch.device) -> str | None:
    default_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler := os.environ.get("CXX", default_compiler)):
        return f"a C++ compiler ({compiler})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (Python.h, in python3-dev)"
    if device.type == "cuda":
        if not find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 7:
            return "the triton package, and a GPU that it supports"
    return None


def should_compile(requested: bool | None, device: torch.device, flops: float = 0) -> bool:
    if requested is None:
        is_long = device.type == "cuda" and flops > MIN_FLOPS_TO_COMPILE
        return is_long and not find_missing_compiler(device)
    if requested and (missing := find_missing_compiler(device)):
        raise UserError(f"--compile needs {missing}; install it, or omit the flag")
    return requested


def autocast(device_config: DeviceConfig) -> torch.autocast:
    """Mixed precision: matrix products run in `dtype`; weights and reductions keep their own."""
    is_mixed = device_config.dtype != torch.float32
    dtype = device_config.dtype if is_mixed else None
    return torch.autocast(device_config.device.type, dtype, enabled=is_mixed)


def set_seed(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of `device`; `torch.manual_seed` seeds every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)
