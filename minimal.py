"""A language model from start to finish: text, tokens, batches, training and generation.

    python minimal.py [text file]

Without a file, it trains on the source of Python's standard library. Read `main` first.

Shapes:  B batch size   T tokens per sequence   V vocabulary size   N tokens in a text
"""

import math
import sys
import sysconfig
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt import GPT, GPTConfig
from llama import Llama, LlamaConfig

ARCHITECTURE = "llama"  # or "gpt"
LAYERS, WIDTH, HEADS, MLP_WIDTH = 2, 128, 4, 256
CONTEXT = 64  # T
MERGE_COUNT = 512  # tokens that BPE adds to the 256 bytes
BATCH_SIZE = 16  # B
STEPS, WARMUP_STEPS, EVAL_INTERVAL = 600, 30, 100
LEARNING_RATE, BETAS, WEIGHT_DECAY, MAX_GRAD_NORM = 1.5e-3, (0.9, 0.95), 0.1, 1.0
TEMPERATURE = 0.8  # below 1, sampling favors the most probable tokens
SEED = 0

Model = GPT | Llama


def read_text(file_names: list[str]) -> str:
    default_paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    paths = [Path(name) for name in file_names] or default_paths
    try:
        return "".join(path.read_text(encoding="utf-8-sig") for path in paths)
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: {error}; give the path of a UTF-8 text file")


# Byte-pair encoding (BPE). Tokens 0 to 255 are the bytes, so any text can be encoded. Each merge
# adds one token, for a pair of earlier ones. Token n is held as the character chr(n), which makes
# a token sequence a string, and a merge one call of `str.replace`.


def train_bpe(text: str) -> dict[str, str]:
    """Merge the most frequent pair repeatedly. Return the merges in order, as pair -> token."""
    stride = 100 * (1 + len(text) // 50_000)  # evenly spaced excerpts suffice to count pairs
    excerpts = "".join(text[start : start + 100] for start in range(0, len(text), stride))
    tokens = excerpts.encode().decode("latin-1")  # Latin-1 maps byte n to chr(n)
    merges: dict[str, str] = {}
    while len(merges) < MERGE_COUNT and len(tokens) > 1:
        [((left, right), count)] = Counter(pairwise(tokens)).most_common(1)
        if count < 2:
            break
        merges[left + right] = chr(256 + len(merges))
        tokens = tokens.replace(left + right, merges[left + right])
    return merges


def encode_text(text: str, merges: dict[str, str]) -> Tensor:
    tokens = text.encode().decode("latin-1")
    for pair, token in merges.items():
        tokens = tokens.replace(pair, token)
    return torch.tensor([ord(token) for token in tokens])  # (N,)


def decode_tokens(token_ids: Tensor, merges: dict[str, str]) -> str:
    tokens = "".join(map(chr, token_ids.tolist()))
    for pair, token in reversed(merges.items()):
        tokens = tokens.replace(token, pair)
    return tokens.encode("latin-1").decode(errors="replace")  # a model can emit invalid UTF-8


def build_model(vocab_size: int) -> Model:
    sizes = vocab_size, CONTEXT, LAYERS, WIDTH, HEADS
    if ARCHITECTURE == "gpt":
        return GPT(GPTConfig(*sizes, mlp_width=MLP_WIDTH, tied_head=False))
    attention = HEADS, WIDTH // HEADS  # the number of key-value heads, and the head size
    return Llama(LlamaConfig(*sizes, *attention, mlp_width=MLP_WIDTH, tied_head=False))


def get_batch(tokens: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Cut a window at each start. The target at each position is the token that follows it."""
    indices = starts[:, None] + torch.arange(CONTEXT)  # (B, T)
    return tokens[indices], tokens[indices + 1]


def compute_loss(model: Model, inputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy: the mean of -log p(target | the tokens before it)."""
    logits = model(inputs)  # (B, T, V)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_lr_factor(step: int) -> float:
    """Rise linearly to 1 during the warmup, then fall to 0 along a cosine."""
    if step < WARMUP_STEPS:
        return (step + 1) / WARMUP_STEPS
    progress = (step - WARMUP_STEPS) / max(STEPS - WARMUP_STEPS, 1)
    return (1 + math.cos(math.pi * progress)) / 2


@torch.no_grad()
def evaluate_model(model: Model, tokens: Tensor) -> float:
    """Return the loss on evenly spaced windows, which are the same at every call."""
    model.eval()  # disables dropout, if the model has any
    starts = torch.linspace(0, len(tokens) - CONTEXT - 1, 64, dtype=torch.float64).long()
    return compute_loss(model, *get_batch(tokens, starts)).item()


def train_model(model: Model, train_tokens: Tensor, val_tokens: Tensor) -> None:
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]  # gains and biases
    optimizer = torch.optim.AdamW(matrices, LEARNING_RATE, BETAS, weight_decay=WEIGHT_DECAY)
    optimizer.add_param_group({"params": vectors, "weight_decay": 0.0})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor)

    for step in range(1, STEPS + 1):
        model.train()
        starts = torch.randint(len(train_tokens) - CONTEXT, (BATCH_SIZE,))
        inputs, targets = get_batch(train_tokens, starts)  # (B, T) each
        loss = compute_loss(model, inputs, targets)
        optimizer.zero_grad()
        loss.backward()  # computes the gradient of the loss for every weight
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()  # updates the weights
        scheduler.step()  # sets the next step's learning rate

        if step % EVAL_INTERVAL == 0 or step == STEPS:
            val_loss = evaluate_model(model, val_tokens)  # if it rises, the model is overfitting
            print(f"step {step}: train loss {loss.item():.4f}, val loss {val_loss:.4f}", flush=True)


def sample_token(logits: Tensor) -> Tensor:
    """Draw one token (B, 1) from the distribution that the logits (B, V) define."""
    return torch.multinomial(torch.softmax(logits / TEMPERATURE, dim=-1), num_samples=1)


@torch.no_grad()
def generate_without_cache(model: Model, tokens: Tensor) -> Tensor:
    """Extend a prompt (B, T) until it fills the context. Each pass reads the whole sequence."""
    while tokens.shape[1] < CONTEXT:
        logits = model(tokens)[:, -1]  # (B, V): only the last position predicts a new token
        tokens = torch.cat([tokens, sample_token(logits)], dim=1)
    return tokens


@torch.no_grad()
def generate_with_cache(model: Model, tokens: Tensor) -> Tensor:
    """Attention is causal, so the keys and values of earlier tokens never change: cache them."""
    cache = model.new_cache(len(tokens), CONTEXT)
    cached_length = 0
    while tokens.shape[1] < CONTEXT:
        # The first pass reads the prompt (prefill), and each later pass one token (decoding).
        positions = torch.arange(cached_length, tokens.shape[1])[None]
        logits = model(tokens[:, cached_length:], positions, cache=cache)[:, -1]  # (B, V)
        cached_length = tokens.shape[1]
        tokens = torch.cat([tokens, sample_token(logits)], dim=1)
    return tokens


def main(file_names: list[str]) -> None:
    text = read_text(file_names)
    split_index = len(text) * 9 // 10  # the last tenth is held out, for validation
    merges = train_bpe(text[:split_index])
    train_tokens = encode_text(text[:split_index], merges)
    val_tokens = encode_text(text[split_index:], merges)
    counts = f"{len(train_tokens):,} training and {len(val_tokens):,} validation tokens"
    if min(len(train_tokens), len(val_tokens)) <= CONTEXT:
        sys.exit(f"error: {counts}, but both must exceed CONTEXT = {CONTEXT}; give a longer text")

    torch.manual_seed(SEED)
    model = build_model(vocab_size=256 + len(merges))
    print(f"{counts}, {sum(weight.numel() for weight in model.parameters()):,} parameters")
    train_model(model, train_tokens, val_tokens)

    model.eval()
    prompt = val_tokens[None, :8]  # (1, 8)
    for generate in generate_without_cache, generate_with_cache:
        torch.manual_seed(SEED)  # with the same random numbers, both generate the same text
        start_time = time.perf_counter()
        [token_ids] = generate(model, prompt)
        print(f"\n--- {generate.__name__}: {time.perf_counter() - start_time:.2f} s")
        print(decode_tokens(token_ids, merges))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # if it is not UTF-8
    main(sys.argv[1:])
