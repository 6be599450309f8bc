"""Install faster equivalents of torch's own layers and kernels in a model.

Only torch's layers and functions are replaced, never code from the model files.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pocketlm.device import DeviceConfig, has_avx512, is_amd_cpu
from pocketlm.modeling import Model, attention
from pocketlm.modeling.signature import is_stock

ZERO = torch.zeros((), device="cpu")
onednn_lock = threading.RLock()


def optimize_for_training(
    model: Model, device_config: DeviceConfig, is_compiled: bool, has_fixed_shapes: bool = False
) -> None:
    device, dtype = device_config.device, device_config.dtype
    kernel = select_attention_kernel(device_config)
    if device.type == "cuda" and has_fixed_shapes and dtype != torch.float32:
        is_hopper = torch.cuda.get_device_capability(device)[0] == 9
        kernel = attention.attend_cudnn if is_hopper and model.config.context >= 512 else kernel
    if is_compiled and kernel is attention.attend_cpu_bfloat16:  # whose blocks depend on the data
        kernel = attention.attend_unfused
    if is_compiled and kernel is attention.attend_cuda and not is_stock(model.config):
        kernel = attention.attend_cuda_dense
    set_attention_kernel(model, kernel)
    if device.type == "cuda":
        set_kernel(model, "norm_kernel", torch.rms_norm, normalize_without_autocast)
    if device.type == "cpu" and not is_compiled:
        replace_modules(model, nn.Dropout, lambda layer: FastDropout(layer.p))
        if dtype == torch.float32 and is_amd_cpu() and has_avx512():
            replace_modules(model, nn.Linear, AMDLinear)


def optimize_for_inference(model: Model, device_config: DeviceConfig) -> None:
    set_attention_kernel(model, select_attention_kernel(device_config))
    replace_modules(model, nn.Dropout, lambda layer: layer if layer.p else nn.Identity())
    if device_config.device.type == "cpu":
        set_kernel(model, "norm_kernel", torch.rms_norm, normalize_one_row)
    if device_config == DeviceConfig(torch.device("cpu"), torch.float32) and is_amd_cpu():
        replace_modules(model, nn.Linear, AMDLinear)


def select_attention_kernel(device_config: DeviceConfig) -> Callable[..., Tensor]:
    if device_config.device.type == "cuda":
        return attention.attend_cuda
    if device_config.device.type == "mps":  # whose fused kernel gave wrong results before 2.13
        is_fixed = torch.__version__ >= "2.13"
        return F.scaled_dot_product_attention if is_fixed else attention.attend_unfused
    is_bfloat16 = device_config.dtype == torch.bfloat16
    return attention.attend_cpu_bfloat16 if is_bfloat16 else attention.attend_cpu_float32


def set_attention_kernel(model: nn.Module, kernel: Callable[..., Tensor]) -> None:
    set_kernel(model, "attention_kernel", F.scaled_dot_product_attention, kernel)


def set_kernel(model: nn.Module, name: str, default: object, kernel: Callable[..., Tensor]) -> None:
    """A layer in which the user has replaced the `default` kernel keeps the replacement."""
    for layer in model.modules():
        if getattr(layer, name, None) is default:
            setattr(layer, name, kernel)


def normalize_one_row(hidden: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """On a CPU, torch.rms_norm is a dozen operations, whose overhead dominates for one token."""
    if hidden.numel() != weight.numel() or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.rms_norm(hidden, shape, weight, eps)
    mean_square = float(torch.linalg.vector_norm(hidden, dtype=torch.float32)) ** 2 / hidden.numel()
    return torch.addcmul(ZERO, hidden, weight, value=(mean_square + eps) ** -0.5)


def normalize_without_autocast(*arguments: Any) -> Tensor:
    """torch 2.13's autocast makes the output float32, although the kernel already sums in it."""
    with torch.autocast("cuda", enabled=False):
        return torch.rms_norm(*arguments)


def replace_modules(
    model: nn.Module, kind: type[nn.Module], convert: Callable[[Any], nn.Module]
) -> None:
    """Subclasses of `kind`, and layers with hooks, may behave differently and are left alone."""
    for name, layer in list(model.named_modules()):
        if type(layer) is kind and not has_hooks(layer):
            model.set_submodule(name, convert(layer).train(layer.training))


def has_hooks(model: nn.Module) -> bool:
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def is_unedited(model: Model) -> bool:
    """Edits and hooks may branch on tensor values, or read the logits of the padding."""
    return is_stock(model.config) and not has_hooks(model)


class FastDropout(nn.Dropout):
    """On a CPU, random numbers dominate dropout. This takes four samples from each 64 bits."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return inputs
        seed = int(torch.randint(2**62, ()))  # so that torch's seed still determines the mask
        count = inputs.numel()
        samples = np.random.SFC64(seed).random_raw(count // 4 + 1).view(np.uint16)[:count]
        keep_mask = torch.from_numpy((samples >= round(self.p * 2**16)).view(np.uint8))
        return inputs * keep_mask.view(inputs.shape).to(inputs.dtype).mul_(1 / (1 - self.p))


class AMDLinear(nn.Linear):
    """On AMD CPUs, MKL leaves AVX-512 unused and runs a matrix-vector product on one core."""

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        row_count = inputs.numel() // self.in_features
        if row_count == 1 and self.weight.numel() > 2**17:
            # A batched product over slices of the weight runs on all cores.
            slice_count = next((n for n in range(8, 64) if self.out_features % n == 0), 1)
            slices = self.weight.view(slice_count, -1, self.in_features)
            row = inputs.reshape(1, 1, -1).expand(slice_count, -1, -1)
            outputs = torch.bmm(row, slices.mT).view(*inputs.shape[:-1], -1)
            return outputs if self.bias is None else outputs + self.bias
        if row_count >= 64 and has_avx512():  # a 1×1 convolution is the same product, in oneDNN
            image = inputs.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
            outputs = F.conv2d(image, self.weight[:, :, None, None], self.bias)
            return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
        return F.linear(inputs, self.weight, self.bias)


class PaddedHead(nn.Module):
    """Pad the vocabulary to a multiple of 64 in training, which a GPU's fast kernels require.

    The parameter keeps its shape. The extra logits are -inf, so their probability is zero.
    """

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        padding = -len(self.weight) % 64
        if not (padding and self.training):
            return F.linear(hidden, self.weight)
        bias = F.pad(self.weight.new_zeros(len(self.weight)), (0, padding), value=-math.inf)
        return F.linear(hidden, F.pad(self.weight, (0, 0, 0, padding)), bias)


@contextmanager
def disable_onednn() -> Iterator[None]:
    """oneDNN halves the speed of a 16-bit matrix-vector product. Its flag is process-wide."""
    with onednn_lock, torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None):
        yield


def run_eagerly(is_compiled: bool) -> AbstractContextManager[Any]:
    """Bypass torch.compile for calls with ever new shapes. Otherwise, avoid its slow import."""
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
