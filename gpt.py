"""GPT-2: a decoder-only transformer that predicts the next token at every position.

Radford et al. 2019, "Language Models are Unsupervised Multitask Learners".
Layers keep their Hugging Face names, so weights load without renaming.

Shapes:  B batch size   T new tokens   S keys attended to (T, or the capacity of the KV cache)
         C width        H heads        D head size        V vocabulary size
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@dataclass
class GPTConfig:
    vocab_size: int
    context: int  # maximum sequence length
    layers: int
    width: int  # hidden size
    heads: int
    mlp_width: int
    dropout: float = 0.0
    norm_epsilon: float = 1e-5
    tied_head: bool = True


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False  # recompute each block in the backward pass
        self.wte = nn.Embedding(config.vocab_size, config.width)  # token embedding
        self.wpe = nn.Embedding(config.context, config.width)  # position embedding
        self.dropout = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, config.norm_epsilon)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied_head:  # weight tying: one matrix is both the embedding and the head
            self.lm_head.weight = self.wte.weight

        # Small weights make the first prediction nearly uniform. Output projections start at
        # zero, so each block starts as the identity function.
        for name, weight in self.named_parameters():
            if name.endswith(("c_proj.weight", "bias")):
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

        # Attention is permutation-equivariant, so token order enters through this embedding.
        hidden = self.dropout(self.wte(tokens) + self.wpe(positions))  # (B, T, C)
        for index, block in enumerate(self.h):
            if self.activation_checkpointing and self.training:
                block = partial(checkpoint, block, use_reentrant=False)  # type: ignore[assignment]
            hidden = block(hidden, positions, mask, cache[index] if cache else None)
        return self.lm_head(self.ln_f(hidden[:, predict_at]))

    def new_cache(self, batch_size: int, length: int) -> list[Tensor]:
        """Allocate the KV cache: one (2, B, H, length, D) tensor per layer."""
        config = self.config
        shape = (2, batch_size, config.heads, length, config.width // config.heads)
        return [self.wte.weight.new_zeros(shape) for _ in self.h]

    def get_blocks(self) -> nn.ModuleList:
        return self.h

    def get_input_embedding(self) -> nn.Embedding:
        return self.wte


class Block(nn.Module):
    """Attention mixes information across positions; the MLP transforms each position alone."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.width, config.norm_epsilon)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, hidden: Tensor, positions: Tensor, mask: Tensor | None, cache: Tensor | None
    ) -> Tensor:
        # Pre-norm residual connections: gradients pass through the additions unchanged.
        hidden = hidden + self.dropout(self.attn(self.ln_1(hidden), positions, mask, cache))
        return hidden + self.dropout(self.mlp(self.ln_2(hidden)))


class Attention(nn.Module):
    """Multi-head attention: H independent heads, each of size D = C / H."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_kernel = F.scaled_dot_product_attention  # `eager_attention`, fused
        self.c_attn = nn.Linear(config.width, 3 * config.width)  # query, key and value
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(
        self, hidden: Tensor, positions: Tensor, mask: Tensor | None, cache: Tensor | None
    ) -> Tensor:
        qkv = self.c_attn(hidden).view(*hidden.shape[:2], 3, self.config.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # (B, H, T, D)

        if cache is not None:  # write the new keys and values, then attend to the whole cache
            cache_index = positions[:, None, :, None].expand_as(key)
            key = cache[0].scatter_(2, cache_index, key)  # (B, H, S, D)
            value = cache[1].scatter_(2, cache_index, value)

        output = self.attention_kernel(query, key, value, mask, is_causal=mask is None)
        return self.c_proj(output.transpose(1, 2).flatten(2))  # concatenate the heads: (B, T, C)


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> Tensor:
    """softmax(QKᵀ/√D + mask)V, step by step. Assign it to `attention_kernel` to run it.

    The fused kernel gives the same result without storing the T × S scores.
    """
    length, head_size = query.shape[-2:]
    if is_causal:  # a position attends to itself and earlier positions, never to its target
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    # Without the √D, the scores' variance would grow with D and saturate the softmax.
    scores = query @ key.transpose(-2, -1) / math.sqrt(head_size)  # (B, H, T, S)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)  # softmax maps -inf to 0
    return torch.softmax(scores, dim=-1) @ value  # (B, H, T, D)


class MLP(nn.Module):
    """Project up to `mlp_width`, apply GELU, and project back down."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, config.mlp_width)
        self.gelu = nn.GELU(approximate="tanh")
        self.c_proj = nn.Linear(config.mlp_width, config.width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.c_proj(self.gelu(self.c_fc(hidden)))
