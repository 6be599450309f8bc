"""Install faster equivalents of torch's own layers and kernels in a model.

Code from the model files is never replaced. The `attend_` functions have the signature and the
result of F.scaled_dot_product_attention, so an edit such as `scale=1.0` applies on every device.

Shapes:  B batch size   H heads   K key-value heads   T queries   S keys   D head size
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pocketlm.device import DeviceConfig, has_avx512, is_amd_cpu
from pocketlm.modeling import Model
from pocketlm.modeling.fingerprint import is_reference_architecture

ZERO = torch.zeros((), device="cpu")
onednn_lock = threading.RLock()


def optimize_for_training(
    model: Model, device_config: DeviceConfig, is_compiled: bool, has_fixed_shapes: bool = False
) -> None:
    device, dtype = device_config.device, device_config.dtype
    kernel = select_attention_kernel(device_config)
    if device.type == "cuda" and has_fixed_shapes and dtype != torch.float32:
        is_hopper = torch.cuda.get_device_capability(device)[0] == 9
        kernel = attend_cudnn if is_hopper and model.config.context >= 512 else kernel
    if is_compiled and kernel is attend_cuda and not is_reference_architecture(model.config):
        kernel = attend_cuda_dense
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
        return attend_cuda
    if device_config.device.type == "mps":  # whose fused kernel gave wrong results before 2.13
        is_fixed = torch.__version__ >= "2.13"
        return F.scaled_dot_product_attention if is_fixed else attend_unfused
    return attend_cpu


def set_attention_kernel(model: nn.Module, kernel: Callable[..., Tensor]) -> None:
    set_kernel(model, "attention_kernel", F.scaled_dot_product_attention, kernel)


def set_kernel(model: nn.Module, name: str, default: object, kernel: Callable[..., Tensor]) -> None:
    """A layer in which the user has replaced the `default` kernel keeps the replacement."""
    for layer in model.modules():
        if getattr(layer, name, None) is default:
            setattr(layer, name, kernel)


def normalize_one_row(hidden: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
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


def supports_graph_capture(model: Model) -> bool:
    """Edits and hooks may branch on tensor values, or read the logits of the padding."""
    return is_reference_architecture(model.config) and not has_hooks(model)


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


QUERY_BLOCK_SIZE = 128
# cuDNN builds a plan for each new shape, which can take a second.
VARIABLE_SHAPE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
VARIABLE_SHAPE_BACKENDS += [SDPBackend.MATH]


def repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (group_size := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)


def attend_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Two matrix products in the inputs' dtype; torch's math backend converts to float32."""
    key, value = repeat_kv(query, key, value)
    if is_causal:
        attn_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.mT  # (B, H, T, S)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        attention_bias = torch.where(attn_mask, 0.0, -math.inf) if is_boolean else attn_mask
        scores = scores + attention_bias.to(scores.dtype)
    return F.dropout(torch.softmax(scores, dim=-1), dropout_p) @ value


def attend_one_query(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **options: Any
) -> Tensor:
    """Treat the query heads of a group as T queries, so that each key is read only once."""
    grouped_query = query.view(*key.shape[:2], -1, query.shape[-1])  # (B, K, H/K, D)
    output = F.scaled_dot_product_attention(grouped_query, key, value, attn_mask, **options)
    return output.reshape(*query.shape[:-1], -1)


def is_decoding(query: Tensor, attn_mask: Tensor | None) -> bool:
    """Whether there is one query, whose mask is the same for all heads."""
    return query.shape[2] == 1 and attn_mask is not None and attn_mask.shape[-3:-2] == (1,)


def attend_cpu(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    """Attend in blocks of queries, each of which skips the keys that it masks out."""
    if is_decoding(query, attn_mask):
        return attend_one_query(query, key, value, attn_mask, **options)
    # In bfloat16, two matrix products have twice the speed of the fused kernel.
    is_bfloat16, length, mask = query.dtype == torch.bfloat16, query.shape[2], attn_mask
    kernel: Any = attend_unfused if is_bfloat16 else F.scaled_dot_product_attention
    if length <= QUERY_BLOCK_SIZE or torch.compiler.is_compiling():
        return kernel(query, key, value, attn_mask, **options)
    if is_bfloat16 and options.get("is_causal"):
        mask = torch.ones(length, key.shape[2], dtype=torch.bool).tril()
    is_wasteful = query.requires_grad and (length > 2048 or not is_bfloat16)  # to autograd's memory
    if is_wasteful or mask is None or mask.dtype != torch.bool or mask.shape[-2] != length:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)

    outputs, options = [], options | {"is_causal": False}
    blocks = query.split(QUERY_BLOCK_SIZE, dim=2), mask.split(QUERY_BLOCK_SIZE, dim=-2)
    for queries, block_mask in zip(*blocks, strict=True):
        unmasked = block_mask.flatten(0, -2).view(torch.uint8).amax(dim=0).nonzero()[:, 0]
        first, last = int(unmasked[0]), int(unmasked[-1])
        span = slice(first - first % 16, last - last % 16 + 16)  # aligned, for few distinct shapes
        keys, values = key[:, :, span], value[:, :, span]
        outputs.append(kernel(queries, keys, values, block_mask[..., span], **options))
    return torch.cat(outputs, dim=2)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, packing: tuple[Tensor, Tensor], **options: Any
) -> Tensor:
    """Attend within each of a packed row's N sequences: N × L² scores instead of T²."""
    unpack_index, pack_index = packing  # (N, L) indices into the row, and (T,) into N × L

    def unpack(heads: Tensor) -> Tensor:  # (1, H, T, D) -> (N, H, L, D)
        tokens = heads[0].transpose(0, 1).index_select(0, unpack_index.flatten())
        return tokens.unflatten(0, unpack_index.shape).transpose(1, 2)

    options |= {"is_causal": True}
    output = attend_cuda_dense(unpack(query), unpack(key), unpack(value), **options)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, pack_index).transpose(0, 1)[None]


def attend_cuda(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    # A mask that the model has changed is a new tensor without `packing`, or has a later version.
    # The compiler cannot read versions, so a compiled edited model gets `attend_cuda_dense`.
    packing = getattr(attn_mask, "packing", None)
    if packing and (torch.compiler.is_compiling() or attn_mask._version == 0):
        # Both save the inputs and the output for backward: padded, or beside a T × T mask.
        length, values_per_token = query.shape[2], 4 * query.shape[1] * query.shape[3]
        if packing[0].numel() * values_per_token <= length * (values_per_token + length):
            return attend_packed(query, key, value, packing, **options)
    return attend_cuda_dense(query, key, value, attn_mask, **options)


def attend_cuda_dense(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    with sdpa_kernel(VARIABLE_SHAPE_BACKENDS):
        if is_decoding(query, attn_mask):
            return attend_one_query(query, key, value, attn_mask, **options)
        # The backend that accepts masks, float32 and older GPUs needs a key for every head.
        key, value = repeat_kv(query, key, value)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def attend_cudnn(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    """For training with a fixed shape on Hopper GPUs, where cuDNN is the fastest backend."""
    if not query.requires_grad:  # evaluation and sampling use other shapes
        return attend_cuda(query, key, value, attn_mask, **options)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *VARIABLE_SHAPE_BACKENDS], set_priority=True):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
