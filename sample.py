"""Generate text: prefill the KV cache with the prompt, then decode one token at a time.

Shapes:  B sequences   T new tokens   S capacity of the KV cache   V vocabulary size
"""

import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import MIN_TOKENS_TO_PACK, load_for_inference
from pocketlm.data.batch import split_into_groups
from pocketlm.data.packing import get_common_prefix_length
from pocketlm.data.prompts import PromptRecord, load_prompts, read_prompt
from pocketlm.device import should_compile
from pocketlm.errors import UserError
from pocketlm.generation_config import GenerationConfig, SampleSettings, create_generation_config
from pocketlm.modeling import Model
from pocketlm.modeling.decoding import DecodingAccelerator
from pocketlm.modeling.kernels import has_hooks, run_eagerly
from pocketlm.process import print_text, run_command
from pocketlm.progress import logger
from pocketlm.tokenization.chat_template import PromptEncoder
from pocketlm.tokenization.messages import Message, make_user_message, parse_response
from pocketlm.tokenization.tokenizer import Detokenizer, Tokenizer

MIN_PREFIX_LENGTH = 8  # tokens; a shorter common prefix does not repay its own forward pass


class KVCache:
    """The keys and values of earlier tokens. They never change, as attention is causal."""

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


def prefill(model: Model, cache: KVCache, sequences: list[list[int]]) -> Tensor:
    """Process the tokens that are not yet cached in one pass, and return the last logits (B, V)."""
    uncached_counts = [cache.count_uncached(row, ids) for row, ids in enumerate(sequences)]
    length = max(1, *uncached_counts)  # T; even a cached last token is needed for its logits
    # To fill the (B, T) batch, a shorter row starts earlier or repeats its first token. That only
    # writes the same keys and values again.
    indices = [[max(0, index) for index in range(len(s) - length, len(s))] for s in sequences]
    ids = [[sequence[i] for i in row] for sequence, row in zip(sequences, indices, strict=True)]
    tokens, positions = torch.tensor([ids, indices], device=cache.tokens.device)  # (B, T) each
    cache.reserve(max(map(len, sequences)))
    cache.tokens.scatter_(1, positions, tokens)
    cache.lengths = [len(sequence) for sequence in sequences]
    return model(tokens, positions, cache=cache.layers, predict_at=slice(-1, None))[:, 0]


def decode_one_token(model: Model, cache: KVCache, tokens: Tensor, positions: Tensor) -> Tensor:
    """Append `tokens` (B, 1) at `positions` (B, 1), and return the next logits (B, V)."""
    cache.tokens.scatter_(1, positions, tokens)
    return model(tokens, positions, cache=cache.layers)[:, 0]


def apply_repetition_penalty(
    logits: Tensor, cache: KVCache, positions: Tensor, penalty: float
) -> Tensor:
    """Lower the logits (B, V) of the tokens that each row has up to `positions` (B, 1)."""
    if penalty == 1:
        return logits
    is_valid = torch.arange(cache.tokens.shape[1], device=positions.device) <= positions
    previous_tokens = torch.where(is_valid, cache.tokens, cache.tokens[:, :1])  # (B, S)
    scores = logits.gather(1, previous_tokens)
    scores = torch.where(scores > 0, scores / penalty, scores * penalty)
    return logits.scatter(1, previous_tokens, scores)


def sample_next_tokens(
    logits: Tensor, config: GenerationConfig, generator: torch.Generator
) -> Tensor:
    """Draw one token (B, 1) for each row of `logits` (B, V)."""
    if config.temperature < 1e-6:
        return logits.argmax(dim=-1, keepdim=True)
    top_k = min(config.top_k or logits.shape[-1], logits.shape[-1])
    logits, candidates = logits.topk(top_k)  # (B, top_k), in descending order
    probabilities = torch.softmax(logits.float() / config.temperature, dim=-1)
    if config.top_p < 1:  # drop a token once the more probable ones sum to top_p
        probabilities[:, 1:] *= probabilities.cumsum(dim=-1)[:, :-1] < config.top_p
    # argmax(p / exponential noise) is a multinomial draw that needs no host synchronization.
    noise = torch.empty_like(probabilities).exponential_(generator=generator).clamp(min=1e-30)
    return candidates.gather(-1, (probabilities / noise).argmax(dim=-1, keepdim=True))


def select_tokens(
    logits: Tensor,
    cache: KVCache,
    positions: Tensor,
    config: GenerationConfig,
    generator: torch.Generator,
) -> Tensor:
    logits = apply_repetition_penalty(logits, cache, positions, config.repetition_penalty)
    return sample_next_tokens(logits, config, generator)


def prefill_common_prefix(model: Model, cache: KVCache, sequences: list[list[int]]) -> None:
    """Process a prefix of all rows, such as a system prompt, once, and copy it to each row."""
    if len(sequences) == 1 or any(cache.lengths) or has_hooks(model):  # hooks expect whole prompts
        return
    length = min(get_common_prefix_length(sequences[0], sequence) for sequence in sequences)
    if length < MIN_PREFIX_LENGTH:
        return
    prefix_cache = KVCache(model, 1)
    prefill(model, prefix_cache, [sequences[0][:length]])
    cache.reserve(length)
    for layer, prefix_layer in zip(cache.layers, prefix_cache.layers, strict=True):
        layer[..., :length, :] = prefix_layer[..., :length, :]  # broadcasts over B
    cache.tokens[:, :length] = prefix_cache.tokens[:, :length]
    cache.lengths = [length] * len(sequences)


class InferenceEngine:
    """A model with its KV cache, which persists between calls so that a chat can reuse it."""

    def __init__(self, model: Model, tokenizer: Tokenizer, compile: bool = False) -> None:
        self.model, self.tokenizer, self.cache = model, tokenizer, KVCache(model, 0)
        self.generator = torch.Generator(self.cache.tokens.device).manual_seed(0)
        self.accelerator = DecodingAccelerator(model, self.generator, compile)

    def set_seed(self, seed: int | None) -> None:
        self.generator.manual_seed(secrets.randbits(32) if seed is None else seed)

    @torch.inference_mode()
    def run_prefill(self, sequences: list[list[int]], config: GenerationConfig) -> Tensor:
        """Return the token (B, 1) that follows each sequence."""
        with run_eagerly(self.accelerator.use_compile):
            prefill_common_prefix(self.model, self.cache, sequences)
            logits = prefill(self.model, self.cache, sequences)
        if logits.isnan().any():
            raise UserError("the model's logits are NaN; try --dtype float32, or other weights")
        positions = self.cache.tokens.new_tensor(self.cache.lengths)[:, None] - 1
        logits = logits[:, : self.tokenizer.vocab_size]  # the embedding may have unused rows
        return select_tokens(logits, self.cache, positions, config, self.generator)

    @torch.inference_mode()
    def run_decode(
        self, sequences: list[list[int]], config: GenerationConfig, count: int
    ) -> Tensor:
        """Return the next tokens (B, count). All but each sequence's last token are cached."""
        model, cache, generator = self.model, self.cache, self.generator
        vocab_size = self.tokenizer.vocab_size

        def decode_step(tokens: Tensor, positions: Tensor, config: GenerationConfig) -> Tensor:
            logits = decode_one_token(model, cache, tokens, positions)[:, :vocab_size]
            return select_tokens(logits, cache, positions, config, generator)

        cache.reserve(max(map(len, sequences)) + count - 1)
        run_step = self.accelerator.wrap(decode_step, cache.tokens, cache.layers)
        tokens = [cache.tokens.new_tensor([s[-1:] for s in sequences])]  # (B, 1) each
        positions = cache.tokens.new_tensor([[len(s) - 1] for s in sequences])  # (B, 1)
        for offset in range(count):
            tokens.append(run_step(tokens[-1], positions + offset, config))
        return torch.cat(tokens[1:], dim=1)


def generate(
    engine: InferenceEngine,
    prompts: list[list[int]],
    config: GenerationConfig,
    finished: set[int] | None = None,
) -> Iterator[tuple[int, int]]:
    """Yield (prompt index, token). A stop token, or the caller, adds an index to `finished`."""
    if len(engine.cache.lengths) != len(prompts):
        engine.cache = KVCache(engine.model, len(prompts))
    cache, context = engine.cache, engine.model.config.context
    finished = set() if finished is None else finished
    indices, sequences = list(range(len(prompts))), [prompt.copy() for prompt in prompts]

    remaining = config.max_new_tokens
    while remaining:
        max_length = max(map(len, sequences))
        if remaining == config.max_new_tokens or max_length > context:
            # A sequence that exceeds the context keeps its last three quarters. That changes all
            # its positions, so sliding by a single token would need a prefill every time.
            sequences = [s if len(s) <= context else s[-(context * 3 // 4) :] for s in sequences]
            new_tokens = engine.run_prefill(sequences, config)
        else:  # a GPU decodes several tokens before the host waits for them
            count = min(engine.accelerator.sync_interval, remaining, context + 1 - max_length)
            new_tokens = engine.run_decode(sequences, config, count)

        remaining -= new_tokens.shape[1]
        for row, ids in enumerate(new_tokens.tolist()):
            for token in ids:
                if token in engine.tokenizer.stop_token_ids:
                    finished.add(indices[row])
                if indices[row] not in finished:
                    cache.lengths[row] = len(sequences[row])
                    sequences[row].append(token)
                    yield indices[row], token
        if finished.issuperset(indices):
            return
        for row in reversed([row for row, index in enumerate(indices) if index in finished]):
            cache.remove_row(row)
            indices[row], sequences[row] = indices[-1], sequences[-1]
            del indices[-1], sequences[-1]


def stream_text(
    engine: InferenceEngine,
    prompts: list[list[int]],
    config: GenerationConfig,
    is_answer: bool = False,
    finished: set[int] | None = None,
) -> Iterator[tuple[int, str]]:
    """Yield (prompt index, text) as it is generated, up to any stop string."""
    finished = set() if finished is None else finished
    detokenizers = [Detokenizer(engine.tokenizer, config.stop, is_answer) for _ in prompts]
    for index, token in generate(engine, prompts, config, finished):
        yield index, detokenizers[index].add_token(token)
        if detokenizers[index].is_stopped:
            finished.add(index)
    yield from ((index, detokenizer.buffer) for index, detokenizer in enumerate(detokenizers))


@dataclass
class Completion:
    text: str = ""
    is_stopped: bool = False  # by a stop token or string, rather than by max_new_tokens


def complete_prompts(
    engine: InferenceEngine, prompts: list[list[int]], config: GenerationConfig, batch_size: int = 1
) -> list[Completion]:
    """Batch prompts of similar length, and return the completions in the original order."""
    completions = [Completion() for _ in prompts]
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for group in split_into_groups(by_length, batch_size):
        finished: set[int] = set()
        batch = [prompts[index] for index in group]
        for row, text in stream_text(engine, batch, config, finished=finished):
            completions[group[row]].text += text
            completions[group[row]].is_stopped = row in finished
        if len(prompts) > batch_size:
            logger.info(f"Generated {by_length.index(group[-1]) + 1:,} of {len(prompts):,}")
    return completions


def print_samples(
    engine: InferenceEngine, prompts: list[list[int]], config: GenerationConfig, prefix: str | None
) -> str:
    """Stream the first sample, then print the others. `prefix` is None for a chat answer."""
    samples = [""] * len(prompts)
    print_text(prefix or "", end="")
    for index, text in stream_text(engine, prompts, config, is_answer=prefix is None):
        samples[index] += text
        if index == 0:
            print_text(text, end="")
    print_text("".join(f"\n\n-----\n\n{prefix or ''}{sample}" for sample in samples[1:]))
    return samples[0]


def run_chat(
    engine: InferenceEngine, encoder: PromptEncoder, system: list[Message], config: GenerationConfig
) -> None:
    messages = system.copy()
    while True:
        print("You: " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()) or line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = system.copy()
        elif line.strip():
            messages.append(make_user_message(line.strip()))
            answer = print_samples(engine, [encoder.encode(messages, config)], config, None)
            messages.append(parse_response(answer, config.thinking))


def print_json_lines(
    engine: InferenceEngine,
    encoder: PromptEncoder,
    records: list[PromptRecord],
    config: GenerationConfig,
    batch_size: int,
) -> None:
    for chunk in split_into_groups(records, 16 * batch_size):  # so that output appears early
        prompts = [encoder.encode(record.prompt, config, record.tools) for record in chunk]
        completions = complete_prompts(engine, prompts, config, batch_size)
        for record, result in zip(chunk, completions, strict=True):
            print_text(record.format_result(result.text, result.is_stopped, config.thinking))


def main(argv: list[str] | None = None) -> None:
    with run_command(SampleSettings, argv) as arguments:
        settings = SampleSettings(**arguments)
        text, records = read_prompt(settings), load_prompts(settings)
        checkpoint = open_checkpoint(settings.ckpt)
        config = create_generation_config(checkpoint.get_sampling_defaults() | arguments)
        has_many_prompts = settings.chat or len(records) > 1
        for_decoding = has_many_prompts or config.max_new_tokens >= MIN_TOKENS_TO_PACK
        options = settings.device, settings.dtype, settings.quantize
        model, device_config = load_for_inference(
            checkpoint, *options, for_decoding, settings.compile
        )
        use_compile = should_compile(settings.compile, device_config.device)
        engine = InferenceEngine(model, checkpoint.tokenizer, use_compile)
        engine.set_seed(settings.seed)
        encoder = PromptEncoder(checkpoint.tokenizer, model.config.context)

        system = [{"role": "system", "content": settings.system}] if settings.system else []
        if settings.chat:
            run_chat(engine, encoder, system, config)
        elif records:
            print_json_lines(engine, encoder, records, config, settings.batch_size)
        elif settings.instruction:
            prompt = encoder.encode([*system, make_user_message(text, settings.input)], config)
            print_samples(engine, [prompt] * settings.num_samples, config, prefix=None)
        else:
            prompt = encoder.encode(text, config)
            print_samples(engine, [prompt] * settings.num_samples, config, prefix=text)


if __name__ == "__main__":
    main()
