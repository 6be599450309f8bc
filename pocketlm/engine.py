"""The inference engine: what sample.py's `generate` does, for many prompts and in less time.

It batches prompts of different lengths, reuses cached prefixes, decodes speculatively on a CPU,
and replays CUDA graphs on a GPU. The steps themselves are the functions that sample.py passes in.

Shapes:  B sequences   T new tokens   S capacity of the KV cache   V vocabulary size
"""

import secrets
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from pocketlm.data.packing import get_common_prefix_length
from pocketlm.device import should_compile
from pocketlm.generation_config import GenerationConfig
from pocketlm.modeling import Model
from pocketlm.modeling.cuda_graphs import CUDAGraphFunction
from pocketlm.modeling.kernels import disable_onednn, has_hooks, run_eagerly, supports_graph_capture
from pocketlm.tokenization.tokenizer import Tokenizer

MIN_PREFIX_LENGTH = 8  # tokens; a shorter common prefix does not amortize its own forward pass


class KVCache:
    """A growing cache that knows its tokens, so that a later prompt can reuse their prefix."""

    def __init__(self, model: Model, batch_size: int) -> None:
        self.layers = model.new_cache(batch_size, 0)  # one (2, B, heads, S, head size) per layer
        self.tokens = self.layers[0].new_zeros(batch_size, 0, dtype=torch.long)  # (B, S)
        self.lengths = [0] * batch_size  # the valid positions of each row

    def reserve(self, length: int) -> None:
        if (missing := length - self.tokens.shape[1]) > 0:
            # On a GPU, each reallocation costs a new CUDA graph.
            growth = missing + (256 if self.tokens.is_cuda else 32)
            self.layers = [F.pad(layer, (0, 0, 0, growth)) for layer in self.layers]
            self.tokens = F.pad(self.tokens, (0, growth))

    def count_uncached(self, row: int, sequence: list[int]) -> int:
        cached = self.tokens[row, : self.lengths[row]].tolist()
        return len(sequence) - get_common_prefix_length(sequence, cached)

    @torch.inference_mode()
    def remove_row(self, row: int) -> None:
        """Overwrite `row` with the last row, so that a finished sequence leaves the batch."""
        for layer in self.layers:
            layer[:, row] = layer[:, -1]
        self.tokens[row], self.lengths[row] = self.tokens[-1], self.lengths[-1]
        self.layers = [layer[:, :-1] for layer in self.layers]
        self.tokens, self.lengths = self.tokens[:-1], self.lengths[:-1]


@dataclass
class InferenceEngine:
    """A model with its KV cache, which persists between calls so that a chat can reuse it."""

    model: Model
    tokenizer: Tokenizer
    prefill: Callable[..., Tensor]
    decode_one_token: Callable[..., Tensor]
    sample_next_tokens: Callable[..., Tensor]
    use_compile: bool = False

    def __post_init__(self) -> None:
        self.cache = KVCache(self.model, 0)
        self.device, self.is_16_bit = self.cache.tokens.device, self.cache.layers[0].itemsize == 2
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.graph: tuple[CUDAGraphFunction, Tensor] | None = None  # with its cache's tokens
        if should_compile(self.use_compile, self.device):
            # Autotuning lets inductor generate matrix-vector kernels that are faster than cuBLAS.
            is_cuda = self.device.type == "cuda"
            options = {"coordinate_descent_tuning": is_cuda, "size_asserts": False}
            for module in *self.model.get_blocks(), self.model.lm_head:  # blocks share one graph
                module.compile(options=options)

    def set_seed(self, seed: int | None) -> None:
        self.generator.manual_seed(secrets.randbits(32) if seed is None else seed)

    def is_faster_for_one_prompt(self, config: GenerationConfig) -> bool:
        return self.device.type != "cpu" or self.use_compile or self.is_16_bit

    def select_tokens(self, logits: Tensor, positions: Tensor, config: GenerationConfig) -> Tensor:
        """Draw the tokens (B, 1) that follow `positions` (B, 1), from their logits (B, V)."""
        previous_tokens = self.cache.tokens
        if config.repetition_penalty != 1:  # the first token replaces what follows a row's end
            is_valid = torch.arange(previous_tokens.shape[1], device=self.device) <= positions
            previous_tokens = torch.where(is_valid, previous_tokens, previous_tokens[:, :1])
        logits = logits[:, : self.tokenizer.vocab_size]
        return self.sample_next_tokens(logits, previous_tokens, config, self.generator)

    def prefill_uncached(self, cache: KVCache, sequences: list[list[int]]) -> Tensor:
        """Process the tokens that are not yet cached, and return the last logits (B, V)."""
        uncached_counts = [cache.count_uncached(row, ids) for row, ids in enumerate(sequences)]
        length = max(1, *uncached_counts)  # T; even a cached last token is needed for its logits
        # To fill the (B, T) batch, a shorter row starts earlier or repeats its first token. That
        # only writes the same keys and values again.
        indices = [[max(0, index) for index in range(len(s) - length, len(s))] for s in sequences]
        ids = [[sequence[i] for i in row] for sequence, row in zip(sequences, indices, strict=True)]
        tokens, positions = torch.tensor([ids, indices], device=self.device)  # (B, T) each
        cache.reserve(max(map(len, sequences)))
        cache.tokens.scatter_(1, positions, tokens)
        cache.lengths = [len(sequence) for sequence in sequences]
        return self.prefill(self.model, cache.layers, tokens, positions)

    def prefill_common_prefix(self, sequences: list[list[int]]) -> None:
        """Process a prefix of all rows, such as a system prompt, once, and copy it to each row."""
        cache, prefix_cache = self.cache, KVCache(self.model, 1)
        length = min(get_common_prefix_length(sequences[0], sequence) for sequence in sequences)
        if length < MIN_PREFIX_LENGTH or has_hooks(self.model):  # hooks expect whole prompts
            return
        self.prefill_uncached(prefix_cache, [sequences[0][:length]])
        cache.reserve(length)
        for layer, prefix_layer in zip(cache.layers, prefix_cache.layers, strict=True):
            layer[..., :length, :] = prefix_layer[..., :length, :]  # broadcasts over B
        cache.tokens[:, :length] = prefix_cache.tokens[:, :length]
        cache.lengths = [length] * len(sequences)

    @torch.inference_mode()
    def run_prefill(self, sequences: list[list[int]], config: GenerationConfig) -> Tensor:
        """Return the token (B, 1) that follows each sequence."""
        with run_eagerly(self.use_compile):
            if len(sequences) > 1 and not any(self.cache.lengths):
                self.prefill_common_prefix(sequences)
            logits = self.prefill_uncached(self.cache, sequences)
        positions = self.cache.tokens.new_tensor(self.cache.lengths)[:, None] - 1
        return self.select_tokens(logits, positions, config)

    def decode_step(self, tokens: Tensor, positions: Tensor, config: GenerationConfig) -> Tensor:
        self.cache.tokens.scatter_(1, positions, tokens)
        logits = self.decode_one_token(self.model, self.cache.layers, tokens, positions)
        return self.select_tokens(logits, positions, config)

    def get_fastest_step(self) -> Callable[..., Tensor]:
        cache_tokens = self.cache.tokens
        if self.use_compile:
            for layer in self.cache.layers:  # so that a longer cache reuses the compiled code
                torch._dynamo.maybe_mark_dynamic(layer, 3)
        if self.device.type == "cpu" and len(cache_tokens) == 1 and self.is_16_bit:
            return disable_onednn()(self.decode_step)
        # A replay runs no Python: neither hooks, nor an edit that branches on tensor values.
        if self.device.type != "cuda" or not supports_graph_capture(self.model):
            return self.decode_step
        # A graph is tied to the addresses of its cache.
        if not self.graph or self.graph[1].data_ptr() != cache_tokens.data_ptr():
            # In a reference cycle, the graph could be collected while another is being captured.
            step = partial(InferenceEngine.decode_step, weakref.proxy(self))
            self.graph = CUDAGraphFunction(step, self.device, self.generator), cache_tokens
        return self.graph[0]

    @torch.inference_mode()
    def run_decode(
        self, sequences: list[list[int]], config: GenerationConfig, limit: int
    ) -> Tensor:
        """Return up to `limit` next tokens (B, T). All but each sequence's last are cached."""
        count = 1 if self.device.type == "cpu" else min(8, limit)  # before the host waits for them
        self.cache.reserve(max(map(len, sequences)) + count - 1)
        run_step = self.get_fastest_step()
        tokens = [self.cache.tokens.new_tensor([s[-1:] for s in sequences])]  # (B, 1) each
        positions = self.cache.tokens.new_tensor([[len(s) - 1] for s in sequences])  # (B, 1)
        for offset in range(count):
            tokens.append(run_step(tokens[-1], positions + offset, config))
        return torch.cat(tokens[1:], dim=1)

    def generate(
        self, prompts: list[list[int]], config: GenerationConfig, finished: set[int]
    ) -> Iterator[tuple[int, int]]:
        """Yield (prompt index, token). A stop token, or the caller, adds an index to `finished`."""
        if len(self.cache.lengths) != len(prompts):
            self.cache = KVCache(self.model, len(prompts))
        context, remaining = self.model.config.context, config.max_new_tokens
        indices, sequences = list(range(len(prompts))), [prompt.copy() for prompt in prompts]
        while remaining:
            max_length = max(map(len, sequences))
            limit = min(remaining, context + 1 - max_length)
            if remaining == config.max_new_tokens or max_length > context:
                sequences = [
                    s if len(s) <= context else s[-(context * 3 // 4) :] for s in sequences
                ]
                new_tokens = self.run_prefill(sequences, config)
            else:
                new_tokens = self.run_decode(sequences, config, limit)

            remaining -= new_tokens.shape[1]
            for row, ids in enumerate(new_tokens.tolist()):
                for token in ids:
                    if indices[row] not in finished:
                        self.cache.lengths[row] = len(sequences[row])
                        sequences[row].append(token)
                        yield indices[row], token
                    if token in self.tokenizer.stop_token_ids:
                        finished.add(indices[row])
            if finished.issuperset(indices):
                return
            for row in reversed([row for row, index in enumerate(indices) if index in finished]):
                self.cache.remove_row(row)
                indices[row], sequences[row] = indices[-1], sequences[-1]
                del indices[-1], sequences[-1]
