"""LLaMA: a decoder-only transformer that predicts the next token at every position.

Touvron et al. 2023, "LLaMA: Open and Efficient Foundation Language Models".
Layers keep their Hugging Face names, so weights load without renaming.

Shapes:  B batch size   T new tokens   S keys attended to (T, or the capacity of the KV cache)
         C width        H heads        D head size        V vocabulary size   K key-value heads
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

RotaryEmbedding = tuple[Tensor, Tensor]  # cosines and sines, (B, 1, T, D) each


@dataclass
class LlamaConfig:
    vocab_size: int
    context: int  # maximum sequence length
    layers: int
    width: int  # hidden size
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    dropout: float = 0.0
    norm_epsilon: float = 1e-5
    tied_head: bool = True
    rope_base: float = 10000.0
    rope_scaling: dict[str, float] | None = None  # Llama 3
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False  # recompute each block in the backward pass
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)  # token embedding
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_epsilon)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied_head:  # weight tying: one matrix is both the embedding and the head
            self.lm_head.weight = self.embed_tokens.weight

        # Small weights make the first prediction nearly uniform. Output projections start at
        # zero, so each block starts as the identity function.
        for name, weight in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "bias")):
                nn.init.zeros_(weight)
            elif weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(
        self,
        tokens: Tensor,  # (B, T)
        positions: Tensor | None = None,  # (B, T) or (1, T); by default 0, 1, 2, ...
        mask: Tensor | None = None,  # (B, 1, T, S), True where a query attends; by default causal
        cache: list[Tensor] | None = None,  # from `new_cache`
        predict_at: Tensor | slice = slice(None),  # the indices along T that need logits
    ) -> Tensor:
        """Return the logits (B, T, V): unnormalized log-probabilities of the next token."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if mask is None and cache is not None:
            key_positions = torch.arange(cache[0].shape[-2], device=tokens.device)  # (S,)
            mask = key_positions <= positions[:, None, :, None]

        # Attention is permutation-equivariant, so token order enters through RoPE in each layer.
        hidden = self.dropout(self.embed_tokens(tokens))  # (B, T, C)
        rotary_emb = compute_rotary_emb(positions, self.config, hidden.dtype)
        for index, block in enumerate(self.layers):
            if self.activation_checkpointing and self.training:
                block = partial(checkpoint, block, use_reentrant=False)  # type: ignore[assignment]
            hidden = block(hidden, positions, rotary_emb, mask, cache[index] if cache else None)
        return self.lm_head(self.norm(hidden[:, predict_at]))

    def new_cache(self, batch_size: int, length: int) -> list[Tensor]:
        """Allocate the KV cache: one (2, B, K, length, D) tensor per layer."""
        config = self.config
        shape = (2, batch_size, config.kv_heads, length, config.head_size)
        return [self.embed_tokens.weight.new_zeros(shape) for _ in self.layers]

    def get_blocks(self) -> nn.ModuleList:
        return self.layers

    def get_input_embedding(self) -> nn.Embedding:
        return self.embed_tokens


class Block(nn.Module):
    """Attention mixes information across positions; the MLP transforms each position alone."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_epsilon)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_epsilon)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        rotary_emb: RotaryEmbedding,
        mask: Tensor | None,
        cache: Tensor | None,
    ) -> Tensor:
        # Pre-norm residual connections: gradients pass through the additions unchanged.
        output = self.self_attn(self.input_layernorm(hidden), positions, rotary_emb, mask, cache)
        hidden = hidden + self.dropout(output)
        return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))


class Attention(nn.Module):
    """Grouped-query attention: H query heads share K key-value heads, for a smaller KV cache."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_kernel = F.scaled_dot_product_attention  # `eager_attention`, fused
        self.q_proj = nn.Linear(config.width, config.heads * config.head_size, config.qkv_bias)
        self.k_proj = nn.Linear(config.width, config.kv_heads * config.head_size, config.qkv_bias)
        self.v_proj = nn.Linear(config.width, config.kv_heads * config.head_size, config.qkv_bias)
        self.o_proj = nn.Linear(config.heads * config.head_size, config.width, bias=False)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_size, config.norm_epsilon)
            self.k_norm = RMSNorm(config.head_size, config.norm_epsilon)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        rotary_emb: RotaryEmbedding,
        mask: Tensor | None,
        cache: Tensor | None,
    ) -> Tensor:
        head_shape = (*hidden.shape[:2], -1, self.config.head_size)
        query = self.q_proj(hidden).view(head_shape).transpose(1, 2)  # (B, H, T, D)
        key = self.k_proj(hidden).view(head_shape).transpose(1, 2)  # (B, K, T, D)
        value = self.v_proj(hidden).view(head_shape).transpose(1, 2)  # (B, K, T, D)
        if self.config.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = apply_rotary_emb(query, rotary_emb), apply_rotary_emb(key, rotary_emb)

        if cache is not None:  # write the new keys and values, then attend to the whole cache
            cache_index = positions[:, None, :, None].expand_as(key)
            key = cache[0].scatter_(2, cache_index, key)  # (B, K, S, D)
            value = cache[1].scatter_(2, cache_index, value)

        output = self.attention_kernel(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        return self.o_proj(output.transpose(1, 2).flatten(2))  # concatenate the heads: (B, T, C)


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, **_: bool
) -> Tensor:
    """softmax(QKᵀ/√D + mask)V, step by step. Assign it to `attention_kernel` to run it.

    The fused kernel gives the same result without storing the T × S scores.
    """
    length, head_size = query.shape[-2:]
    group_size = query.shape[1] // key.shape[1]  # query heads per key-value head
    key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
    if is_causal:  # a position attends to itself and earlier positions, never to its target
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    # Without the √D, the scores' variance would grow with D and saturate the softmax.
    scores = query @ key.transpose(-2, -1) / math.sqrt(head_size)  # (B, H, T, S)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)  # softmax maps -inf to 0
    return torch.softmax(scores, dim=-1) @ value  # (B, H, T, D)


class MLP(nn.Module):
    """SwiGLU: project up twice, gate one projection with the other, and project back down."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class RMSNorm(nn.Module):
    """LayerNorm without the mean and the bias: x / √mean(x²), times a learned gain."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.epsilon = epsilon
        self.norm_kernel = torch.rms_norm  # `eager_rms_norm`, fused

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight.type_as(hidden)
        return self.norm_kernel(hidden, weight.shape, weight, self.epsilon)


def eager_rms_norm(hidden: Tensor, shape: torch.Size, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm, step by step. Assign it to `norm_kernel` to run it."""
    mean_square = hidden.float().square().mean(dim=-1, keepdim=True)  # 16 bits could overflow
    return (hidden / torch.sqrt(mean_square + epsilon)).type_as(hidden) * weight


# Rotary position embedding, or RoPE (Su et al. 2021). Channels i and i + D/2 of a head form a
# 2D vector, which is rotated by position × frequency. The dot product of a query and a key then
# depends on their relative position only.


def compute_rope_frequencies(config: LlamaConfig, device: torch.device) -> Tensor:
    """Radians per position for each pair of channels (D/2,), from high frequency to low."""
    exponents = torch.arange(0, config.head_size, 2, device=device) / config.head_size
    frequencies = 1 / config.rope_base**exponents
    if scaling := config.rope_scaling:  # Llama 3 lowers the low frequencies, for a long context
        rotations = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        unscaled_fraction = ((rotations - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, unscaled_fraction)
    return frequencies


def compute_rotary_emb(
    positions: Tensor, config: LlamaConfig, dtype: torch.dtype
) -> RotaryEmbedding:
    angles = positions[:, None, :, None] * compute_rope_frequencies(config, positions.device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)  # (B, 1, T, D/2)
    # The first half of a head takes -sin and the second +sin: see `apply_rotary_emb`.
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def apply_rotary_emb(heads: Tensor, rotary_emb: RotaryEmbedding) -> Tensor:
    """Rotate each pair (x, y) to (x·cos - y·sin, y·cos + x·sin)."""
    cos, sin = rotary_emb
    rotated_half = heads.roll(heads.shape[-1] // 2, dims=-1)  # the two halves, swapped
    return torch.addcmul(heads * cos.type_as(heads), rotated_half, sin.type_as(heads))
