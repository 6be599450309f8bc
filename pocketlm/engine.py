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

from pocketlm.data.batch import get_common_prefix_length
from pocketlm.device import should_compile
from pocketlm.generation_config import GenerationConfig
from pocketlm.modeling import Model
from pocketlm.modeling.cuda_graphs import CUDAGraphFunction
from pocketlm.modeling.kernels import disable_onednn, has_hooks, run_eagerly, supports_graph_capture
from pocketlm.modeling.quantization import GroupedInt8Linear, Int8Linear, is_compilable
from pocketlm.tokenization.tokenizer import Tokenizer

MIN_PREFIX_LENGTH = 8  # tokens; a shorter common prefix does not amortize its own forward pass
DRAFT_LENGTHS = {3: 5, 2: 3}  # by the length of the n-gram that matched, longest first
MIN_HIT_RATE = 0.3  # below this, the longer forward passes cost more than the drafts save


class PromptLookup:
    """Drafts what followed the latest earlier occurrence of a sequence's last n tokens."""

    def __init__(self) -> None:
        self.next_indices: dict[tuple[int, ...], int] = {}  # n-gram -> the index that followed it
        self.indexed_length = 1
        self.hit_rates = dict.fromkeys(DRAFT_LENGTHS, 0.4)  # of a draft's first token
        self.last_guess: tuple[int, int, int] | None = None  # n, index and token

    def propose_draft(self, sequence: list[int]) -> list[int]:
        """A draft is scored even if it is withheld, so speculation resumes when it would pay."""
        if self.last_guess:
            n, index, token = self.last_guess
            self.hit_rates[n] += 0.15 * ((sequence[index] == token) - self.hit_rates[n])
        for index in range(self.indexed_length, len(sequence)):
            for n in DRAFT_LENGTHS:
                self.next_indices[tuple(sequence[max(0, index - n) : index])] = index
        self.indexed_length, self.last_guess = len(sequence), None
        for n, length in DRAFT_LENGTHS.items():
            if start := self.next_indices.get(tuple(sequence[-n:])):
                self.last_guess = n, len(sequence), sequence[start]
                return sequence[start : start + length] if self.hit_rates[n] > MIN_HIT_RATE else []
        return []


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
                if is_compilable(module):
                    module.compile(options=options)

    def set_seed(self, seed: int | None) -> None:
        self.generator.manual_seed(secrets.randbits(32) if seed is None else seed)

    def can_speculate(self, config: GenerationConfig) -> bool:
        """Hooks and edits may expect one token per pass, and int8's time grows with each token."""
        if not config.speculate or self.device.type != "cpu" or self.use_compile:
            return False
        has_int8 = any(isinstance(m, Int8Linear | GroupedInt8Linear) for m in self.model.modules())
        return supports_graph_capture(self.model) and not has_int8

    def is_faster_for_one_prompt(self, config: GenerationConfig) -> bool:
        has_fast_path = self.device.type != "cpu" or self.use_compile or self.is_16_bit
        return has_fast_path or self.can_speculate(config)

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

    @torch.inference_mode()
    def verify_draft(
        self, sequence: list[int], draft: list[int], config: GenerationConfig
    ) -> Tensor:
        """Speculative decoding: score the last token and a draft in one pass, and return (1, T).

        Each token is drawn as usual, so the distribution is exact. The logits at the next position
        are valid only if that token equals the draft's. Rejected tokens stay in the cache, where
        the causal mask hides them until they are overwritten.
        """
        tokens = torch.tensor([sequence[-1:] + draft])  # (1, 1 + draft length)
        positions = torch.arange(len(sequence) - 1, len(sequence) + len(draft))[None]
        self.cache.reserve(len(sequence) + len(draft))
        self.cache.tokens.scatter_(1, positions, tokens)
        logits, accepted = self.model(tokens, positions, cache=self.cache.layers), []
        for index, drafted_token in enumerate([*draft, None]):
            accepted.append(self.select_tokens(logits[:, index], positions[:, [index]], config))
            if int(accepted[-1]) != drafted_token:
                break
        return torch.cat(accepted, dim=1)

    def generate(
        self, prompts: list[list[int]], config: GenerationConfig, finished: set[int]
    ) -> Iterator[tuple[int, int]]:
        """Yield (prompt index, token). A stop token, or the caller, adds an index to `finished`."""
        if len(self.cache.lengths) != len(prompts):
            self.cache = KVCache(self.model, len(prompts))
        context, remaining = self.model.config.context, config.max_new_tokens
        indices, sequences = list(range(len(prompts))), [prompt.copy() for prompt in prompts]
        use_speculation = len(prompts) == 1 and self.can_speculate(config)
        while remaining:
            max_length = max(map(len, sequences))
            limit = min(remaining, context + 1 - max_length)
            if remaining == config.max_new_tokens or max_length > context:
                kept = context * 3 // 4  # tokens, of a sequence that exceeds the context
                sequences = [s if len(s) <= context else s[-kept:] for s in sequences]
                new_tokens, lookup = self.run_prefill(sequences, config), PromptLookup()
            elif use_speculation and (draft := lookup.propose_draft(sequences[0])[: limit - 1]):
                new_tokens = self.verify_draft(sequences[0], draft, config)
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
