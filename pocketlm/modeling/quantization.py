"""Replacements for nn.Linear whose frozen weights take 16, 8 or 4 bits.

Decoding reads every weight for every token, so its speed follows the size of the weights.
"""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pocketlm.device import DeviceConfig, has_native_bfloat16
from pocketlm.errors import UserError


def has_fbgemm(device_config: DeviceConfig) -> bool:
    """FBGEMM, torch's library of x86 inference kernels, takes float32 activations."""
    is_float32_cpu = device_config == DeviceConfig(torch.device("cpu"), torch.float32)
    has_operators = hasattr(torch.ops.quantized, "linear_dynamic_fp16")
    return is_float32_cpu and has_operators and torch.backends.quantized.engine in ("x86", "fbgemm")


def is_compilable(module: nn.Module) -> bool:
    """torch.compile cannot trace FBGEMM's kernels."""
    return not any(isinstance(m, Float16Linear | GroupedInt8Linear) for m in module.modules())


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def multiply(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        needs_graph = inputs.requires_grad
        outputs = QuantizedMatMul.apply(inputs, self) if needs_graph else self.multiply(inputs)
        return outputs if self.bias is None else outputs + self.bias

    @property
    def weight(self) -> Tensor:
        return self.dequantize()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Appear in `state_dict` as an nn.Linear, so that the model can still be saved."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.dequantize()


class QuantizedMatMul(torch.autograd.Function):
    """Dequantize again in the backward pass, for which autograd would save the full weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        if not isinstance(ctx.layer, NF4Linear):  # which is frozen on purpose, in QLoRA
            raise UserError("quantized weights have no gradient; load the model without `quantize`")
        return grad_output @ ctx.layer.dequantize(grad_output.dtype), None


class Float16Linear(QuantizedLinear):
    """float16 weights with float32 arithmetic, which needs no 16-bit support from the CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.packed_weight = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous())
        self.kernel = torch.ops.quantized.linear_dynamic_fp16.default.op  # skips overload dispatch

    def dequantize(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed_weight)[0]

    def multiply(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs, self.packed_weight)


class Int8Linear(QuantizedLinear):
    """Symmetric per-channel quantization: each row is integers in [-127, 127] times one scale."""

    codes: Tensor
    scales: Tensor
    input_scales: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, input_gains: Tensor | None = None):
        """`input_gains` (in,) marks outlier input channels, which get a finer resolution."""
        super().__init__(weight, bias)
        weight = weight if input_gains is None else weight * input_gains
        scales = (weight.abs().amax(dim=1) / 127).clamp(min=1e-8)  # (out,)
        # The CPU's kernel needs bfloat16 scales, a type that older GPUs lack.
        scales = scales.bfloat16() if weight.is_cpu else scales.float()
        chunks = zip(weight.split(1024), scales.float().split(1024), strict=True)  # bounds memory
        codes = [(rows / scale[:, None]).round().clamp(-127, 127).char() for rows, scale in chunks]
        self.register_buffer("codes", torch.cat(codes), persistent=False)  # (out, in)
        self.register_buffer("scales", scales, persistent=False)
        input_scales = None if input_gains is None else 1 / input_gains
        self.register_buffer("input_scales", input_scales, persistent=False)
        self.has_kernel = weight.is_cpu and self.in_features % 32 == 0
        self.use_bfloat16 = weight.is_cpu and has_native_bfloat16()

    def dequantize(self) -> Tensor:
        weight = self.codes * self.scales.float()[:, None]
        return weight if self.input_scales is None else weight * self.input_scales

    def multiply(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        rows = rows if self.input_scales is None else rows * self.input_scales
        if torch.compiler.is_compiling() and len(rows) == 1 and rows.is_cuda:  # one fused kernel
            outputs = (rows * self.codes).sum(dim=-1, dtype=torch.float32) * self.scales
        elif self.has_kernel and len(rows) <= 16:  # fast for few rows, and only in bfloat16
            outputs = torch._weight_int8pack_mm(rows.bfloat16(), self.codes, self.scales)
        else:
            rows = rows.bfloat16() if self.use_bfloat16 else rows
            outputs = F.linear(rows, self.codes.type_as(rows).mul_(self.scales[:, None]))
        return outputs.type_as(inputs).view(*inputs.shape[:-1], self.out_features)


class GroupedInt8Linear(QuantizedLinear):
    """Asymmetric quantization with a scale and an offset per 64 weights of a column, for FBGEMM.

    Wx is a weighted sum of W's columns. An embedding bag computes exactly that, and its int8
    kernel is the only one in torch that approaches the memory bandwidth with AVX2.
    """

    GROUP_SIZE = 64

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        padded = F.pad(weight.float(), (0, 0, 0, -self.out_features % self.GROUP_SIZE))
        groups = padded.unflatten(0, (-1, self.GROUP_SIZE)).mT  # (groups, in, 64)
        # (groups × in, 64 codes + 8 bytes of scale and offset)
        self.table = torch.ops.quantized.embedding_bag_byte_prepack(
            groups.flatten(0, 1).contiguous()
        )
        self.group_count = len(groups)
        self.kernel = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default.op

    def dequantize(self) -> Tensor:
        groups = torch.ops.quantized.embedding_bag_byte_unpack(self.table)
        groups = groups.view(self.group_count, self.in_features, -1).transpose(0, 1)
        return groups.flatten(1)[:, : self.out_features].T

    def multiply(self, inputs: Tensor) -> Tensor:
        row_count = inputs.numel() // self.in_features
        if not 0 < row_count <= 32:
            return F.linear(inputs, self.dequantize())
        indices, offsets = get_bag_indices(row_count, self.group_count, self.in_features)
        coefficients = inputs.reshape(row_count, 1, -1).expand(-1, self.group_count, -1).flatten()
        outputs = self.kernel(self.table, indices, offsets, per_sample_weights=coefficients)
        outputs = outputs.view(*inputs.shape[:-1], -1)
        if self.out_features % self.GROUP_SIZE:
            outputs = outputs[..., : self.out_features].contiguous()
        return outputs


@lru_cache(maxsize=16)
def get_bag_indices(row_count: int, group_count: int, in_features: int) -> tuple[Tensor, Tensor]:
    """Return the indices and offsets of one bag per input row and group."""
    indices = torch.arange(group_count * in_features, dtype=torch.int32).repeat(row_count)
    return indices, torch.arange(0, len(indices), in_features, dtype=torch.int32)


def compute_nf4_levels() -> Tensor:
    """NF4's 16 values (Dettmers et al. 2023): quantiles of the normal distribution."""
    offset = 1 - (1 / 32 + 1 / 30) / 2
    # Zero must be exact, which leaves seven levels below it and eight above.
    probabilities = [*torch.linspace(1 - offset, 0.5, 8)[:-1], *torch.linspace(0.5, offset, 9)]
    levels = torch.tensor([NormalDist().inv_cdf(float(p)) for p in probabilities])
    return levels / levels.max()


class NF4Linear(QuantizedLinear):
    """Each block of 64 weights has one scale, and each weight the nearest of 16 levels."""

    codes: Tensor
    scales: Tensor
    level_pairs: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        levels = compute_nf4_levels().to(weight.device)
        thresholds = ((levels[:-1] + levels[1:]) / 2).tolist()
        block_count = math.ceil(weight.numel() / 64)
        codes = weight.new_empty(block_count, 32, dtype=torch.uint8)  # two weights per byte
        scales = weight.new_empty(block_count, 1, dtype=torch.float32)
        for start in range(0, block_count, 4096):  # in chunks, to bound memory
            chunk = weight.flatten()[64 * start : 64 * (start + 4096)].float()
            blocks = F.pad(chunk, (0, -len(chunk) % 64)).view(-1, 64)
            scale = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
            blocks /= scale
            level_indices = torch.zeros_like(blocks, dtype=torch.uint8)
            for threshold in thresholds:
                level_indices += (blocks > threshold).view(torch.uint8)
            codes[start : start + 4096] = level_indices[:, 0::2] * 16 + level_indices[:, 1::2]
            scales[start : start + 4096] = scale
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)
        self.register_buffer("level_pairs", torch.cartesian_prod(levels, levels), persistent=False)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        # Viewed as one integer, the two levels of a byte take a single lookup.
        pair_dtype = torch.int64 if dtype == torch.float32 else torch.int32
        table = self.level_pairs.to(dtype).view(pair_dtype).flatten()  # (256,)
        blocks = table.index_select(0, self.codes.flatten().int()).view(dtype).view(-1, 64)
        weights = blocks.mul_(self.scales.to(dtype)).flatten()
        return weights[: self.out_features * self.in_features].view(self.out_features, -1)

    def multiply(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.dequantize(inputs.dtype))


def quantize_linear(
    weight: Tensor,
    bias: Tensor | None,
    quantization: str,
    device_config: DeviceConfig,
    input_gains: Tensor | None = None,
) -> QuantizedLinear:
    """`quantization` is float16, int8 or nf4."""
    if quantization != "int8":
        return (Float16Linear if quantization == "float16" else NF4Linear)(weight, bias)
    if has_fbgemm(device_config):  # whose columns have their own scales, and so need no gains
        return GroupedInt8Linear(weight, bias)
    return Int8Linear(weight, bias, input_gains)
