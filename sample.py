"""Generate text: prefill the KV cache with the prompt, then decode one token at a time.

A token's keys and values never change, as attention is causal. The KV cache stores them, so that
each new token needs a forward pass over itself only.

Shapes:  B sequences   T new tokens   S earlier tokens   V vocabulary size
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pocketlm import process, progress
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import MIN_TOKENS_TO_PACK, load_for_inference
from pocketlm.data import batch, prompts
from pocketlm.engine import InferenceEngine
from pocketlm.errors import UserError
from pocketlm.generation_config import GenerationConfig, SampleSettings
from pocketlm.modeling import Model
from pocketlm.tokenization import chat_template, messages
from pocketlm.tokenization.tokenizer import Detokenizer, Tokenizer


def apply_repetition_penalty(logits: Tensor, previous_tokens: Tensor, penalty: float) -> Tensor:
    """Lower the logits (B, V) of `previous_tokens` (B, S)."""
    scores = logits.gather(1, previous_tokens)
    scores = torch.where(scores > 0, scores / penalty, scores * penalty)
    return logits.scatter(1, previous_tokens, scores)


def sample_next_tokens(
    logits: Tensor, previous_tokens: Tensor, config: GenerationConfig, generator: torch.Generator
) -> Tensor:
    """Draw one token (B, 1) for each row of `logits` (B, V)."""
    if config.repetition_penalty != 1:
        logits = apply_repetition_penalty(logits, previous_tokens, config.repetition_penalty)
    if config.temperature < 1e-6:  # greedy decoding
        return logits.argmax(dim=-1, keepdim=True)
    top_k = min(config.top_k or logits.shape[-1], logits.shape[-1])
    logits, candidates = logits.topk(top_k)  # (B, top_k), in descending order
    probabilities = torch.softmax(logits.float() / config.temperature, dim=-1)
    if config.top_p < 1:  # drop a token once the more probable ones sum to top_p
        probabilities[:, 1:] *= probabilities.cumsum(dim=-1)[:, :-1] < config.top_p
    # argmax(p / exponential noise) is a multinomial draw that needs no host synchronization.
    noise = torch.empty_like(probabilities).exponential_(generator=generator).clamp(min=1e-30)
    return candidates.gather(-1, (probabilities / noise).argmax(dim=-1, keepdim=True))


@torch.inference_mode()
def prefill(model: Model, cache: list[Tensor], tokens: Tensor, positions: Tensor) -> Tensor:
    """Process a whole prompt (B, T) in one pass, and return its last token's logits (B, V)."""
    logits = model(tokens, positions, cache=cache, predict_at=slice(-1, None))[:, 0]
    if logits.isnan().any():
        raise UserError("the model's logits are NaN; try --dtype float32, or other weights")
    return logits


@torch.inference_mode()
def decode_one_token(
    model: Model, cache: list[Tensor], tokens: Tensor, positions: Tensor
) -> Tensor:
    """Append `tokens` (B, 1) to the cache at `positions` (B, 1), and return the logits (B, V)."""
    return model(tokens, positions, cache=cache)[:, 0]


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    config: GenerationConfig,
    generator: torch.Generator,
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`, up to and including a stop token."""
    context, tokens = model.config.context, torch.tensor([prompt], device=generator.device)
    cache = model.new_cache(1, min(context, len(prompt) + config.max_new_tokens))
    for index in range(config.max_new_tokens):
        # A sequence that exceeds the context keeps its last three quarters. That changes all its
        # positions, so sliding by a single token would need a prefill every time.
        if is_sliding := tokens.shape[1] > context:
            tokens = tokens[:, -(context * 3 // 4) :]
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if index == 0 or is_sliding:
            logits = prefill(model, cache, tokens, positions)
        else:
            logits = decode_one_token(model, cache, tokens[:, -1:], positions[:, -1:])
        logits = logits[:, : tokenizer.vocab_size]  # the embedding may have unused rows
        next_token = sample_next_tokens(logits, tokens, config, generator)  # (1, 1)
        tokens = torch.cat([tokens, next_token], dim=1)
        yield int(next_token)
        if int(next_token) in tokenizer.stop_token_ids:
            return


def generate_preview(model: Model, tokenizer: Tokenizer, prompt: list[int]) -> str:
    """Return a short sample, for the training log."""
    config = GenerationConfig(max_new_tokens=24, temperature=0.5)
    generator = torch.Generator(model.get_input_embedding().weight.device).manual_seed(0)
    tokens = generate(model, tokenizer, prompt, config, generator)
    return tokenizer.decode(prompt)[-100:] + tokenizer.decode(tokens)


def create_engine(model: Model, tokenizer: Tokenizer, use_compile: bool = False) -> InferenceEngine:
    """The engine runs the same steps as `generate`, for a batch of prompts and in less time."""
    steps = prefill, decode_one_token, sample_next_tokens
    return InferenceEngine(model, tokenizer, *steps, use_compile)


@dataclass
class Completion:
    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    finish_reason: str = "length"  # or "stop", after a stop token or a stop string
    log_probabilities: list[float] = field(default_factory=list)  # set by the API's `complete`


def stream_text(
    engine: InferenceEngine,
    completions: list[Completion],
    config: GenerationConfig,
    is_chat: bool = False,
) -> Iterator[tuple[int, str]]:
    """Fill in `completions`, and yield (index, text) as the text is generated."""
    tokenizer, prompts = engine.tokenizer, [c.prompt_token_ids for c in completions]
    finished: set[int] = set()
    # The engine batches prompts, reuses a chat's cache and speculates. Both paths draw each token
    # with `sample_next_tokens`; --no-speculate --device cpu --dtype float32 selects `generate`.
    if len(prompts) > 1 or is_chat or engine.is_faster_for_one_prompt(config):
        tokens = engine.generate(prompts, config, finished)
    else:
        token_ids = generate(engine.model, tokenizer, prompts[0], config, engine.generator)
        tokens = ((0, token) for token in token_ids)
    detokenizers = [Detokenizer(tokenizer, config.stop, is_chat) for _ in prompts]
    for index, token in tokens:
        completion, is_stop_token = completions[index], token in tokenizer.stop_token_ids
        text = "" if is_stop_token else detokenizers[index].add_token(token)
        completion.token_ids.append(token)
        completion.text += text
        yield index, text
        if is_stop_token or detokenizers[index].is_stopped:
            completion.finish_reason = "stop"
            finished.add(index)
            if len(finished) == len(prompts):
                break
    for index, detokenizer in enumerate(detokenizers):  # the start of a stop string, held back
        completions[index].text += detokenizer.buffer
        yield index, detokenizer.buffer


def complete_prompts(
    engine: InferenceEngine, prompts: list[list[int]], config: GenerationConfig, batch_size: int = 1
) -> list[Completion]:
    """Batch prompts of similar length, and return the completions in the original order."""
    completions = [Completion(prompt) for prompt in prompts]
    by_length = sorted(completions, key=lambda completion: len(completion.prompt_token_ids))
    with progress.ProgressBar("Generating", len(prompts), "prompt") as progress_bar:
        for group in batch.split_into_groups(by_length, batch_size):
            list(stream_text(engine, list(group), config))
            progress_bar.update(len(group))
    return completions


def print_samples(
    engine: InferenceEngine,
    prompt: list[int],
    count: int,
    config: GenerationConfig,
    prefix: str | None,
) -> str:
    """Stream the first sample, then print the others. `prefix` is None for a chat answer."""
    first, *others = completions = [Completion(prompt) for _ in range(count)]
    process.print_text(prefix or "", end="")
    for index, text in stream_text(engine, completions, config, is_chat=prefix is None):
        if index == 0:
            process.print_text(text, end="")
    process.print_text("".join(f"\n\n-----\n\n{prefix or ''}{other.text}" for other in others))
    return first.text


def run_chat(
    engine: InferenceEngine,
    encoder: chat_template.PromptEncoder,
    system: list[messages.Message],
    config: GenerationConfig,
) -> None:
    history = system.copy()
    while True:
        print("You: " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()) or line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            history = system.copy()
        elif line.strip():
            history.append(messages.make_user_message(line.strip()))
            answer = print_samples(engine, encoder.encode(history, config), 1, config, None)
            history.append(messages.parse_response(answer, config.thinking))


def main(argv: list[str] | None = None) -> None:
    with process.run_command(SampleSettings, argv) as arguments:
        settings = SampleSettings(**arguments)
        text, records = prompts.read_prompt(settings), prompts.load_prompts(settings)
        checkpoint = open_checkpoint(settings.ckpt)
        has_template = bool(checkpoint.tokenizer.config.get("chat_template"))
        records = [record.adapt_to_model(has_template) for record in records]
        config = GenerationConfig.from_dict(checkpoint.get_sampling_defaults() | arguments)
        has_many_prompts = settings.chat or len(records) > 1
        for_decoding = has_many_prompts or config.max_new_tokens >= MIN_TOKENS_TO_PACK
        options = settings.device, settings.dtype, settings.quantize
        model, _ = load_for_inference(checkpoint, *options, for_decoding, settings.compile)
        engine = create_engine(model, checkpoint.tokenizer, settings.compile)
        engine.set_seed(settings.seed)
        encoder = chat_template.PromptEncoder(checkpoint.tokenizer, model.config.context)

        system = [{"role": "system", "content": settings.system}] if settings.system else []
        if settings.chat:
            run_chat(engine, encoder, system, config)
        elif records:  # in chunks, so that the output appears early
            for chunk in batch.split_into_groups(records, 16 * settings.batch_size):
                encoded = [encoder.encode(record.prompt, config, record.tools) for record in chunk]
                completions = complete_prompts(engine, encoded, config, settings.batch_size)
                for record, result in zip(chunk, completions, strict=True):
                    is_stopped = result.finish_reason == "stop"
                    line = record.format_result(result.text, is_stopped, config.thinking)
                    process.print_text(line)
        elif settings.instruction:
            conversation = [*system, messages.make_user_message(text, settings.input)]
            prompt = encoder.encode(conversation, config)
            print_samples(engine, prompt, settings.num_samples, config, prefix=None)
        else:
            prompt = encoder.encode(text, config)
            print_samples(engine, prompt, settings.num_samples, config, prefix=text)


if __name__ == "__main__":
    main()
