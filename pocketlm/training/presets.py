"""Presets and --config files, and the settings that derive from the shape, corpus and device."""

import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from pocketlm import distributed
from pocketlm.cli import Arguments, format_flag, parse_keywords
from pocketlm.errors import UserError
from pocketlm.gpt import GPTConfig
from pocketlm.llama import LlamaConfig
from pocketlm.modeling import Model, build_model
from pocketlm.modeling.hf_config import convert_to_train_settings
from pocketlm.storage import expand_path, read_json
from pocketlm.training.config import TrainSettings

# fmt: off
TINY: dict[str, Any] = dict(
    layers=2, mlp_width=256, tied_head=False, merges=1791, steps=500, lr=0.014, beta1=0.8,
    beta2=0.99, newton_schulz_steps=4, weight_decay=0.5, dropout=0.0, embedding_std=0.1,
    embedding_lr_scale=2.0, head_std=0.005, head_lr_scale=0.5, eval_every=250,
)
LONG_RUN: dict[str, Any] = dict(
    tokens_per_step=131072, warmup=200, weight_decay=0.1, dropout=0.0, eval_every=250,
)
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": TINY,
    "speedrun": dict(
        TINY, layers=1, width=48, heads=2, mlp_width=96, merges=767, context=32, batch_size=32,
        steps=72, lr=0.03, beta1=0.7, weight_decay=0.1, embedding_std=0.3, head_lr_scale=0.6,
        eval_tokens=16384,
    ),
    "speedrun-gpu": dict(TINY, batch_size=32, steps=400, eval_every=400),
    "small": dict(
        TINY, layers=3, merges=1535, context=256, steps=880, lr=0.018, weight_decay=0.6,
        dropout=0.1, eval_every=220,
    ),
    "gpt-7m": dict(
        model="gpt", vocab_size=10000, width=256, layers=6, heads=8, context=256, init="xavier",
        dropout=0.1, optimizer="adamw", lr=6e-4, weight_decay=0.1, warmup=100, schedule="cosine",
        steps=5000, eval_every=250,
    ),
    "gpt2": dict(
        LONG_RUN, model="gpt", tokenizer="gpt2", width=768, layers=12, heads=12, context=1024,
        batch_size=4, grad_accum=32, steps=20000,
    ),
    "llama-215m": dict(
        LONG_RUN, vocab_size=6144, width=1024, layers=18, heads=16, kv_heads=8, mlp_width=2752,
        context=512, batch_size=4, grad_accum=64, steps=30000,
    ),
}
# With thousands of characters, as in Chinese, the characters alone are a large vocabulary.
LARGE_ALPHABET_SIZE = 1000
LARGE_ALPHABET_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(steps=1050, eval_every=350),  # the default four blocks, tied head and few merges
    "speedrun": dict(
        PRESETS["speedrun"], width=64, mlp_width=128, merges=0, steps=700, lr=0.02, beta1=0.8,
        embedding_lr_scale=3.0, head_lr_scale=0.7, eval_every=700,
    ),
    "small": dict(steps=2800, weight_decay=0.4, eval_every=400),
}
# These replace the preset under --init-from: large updates would cause catastrophic forgetting.
CONTINUED_TRAINING: dict[str, Any] = dict(
    optimizer="adamw", steps=200, warmup=20, batch_size=4, context=256, weight_decay=0.01,
    eval_every=50, eval_tokens=8192,
)
# fmt: on
MODEL_KEYS = {field.name for config in (GPTConfig, LlamaConfig) for field in fields(config)}
MODEL_KEYS -= {"context", "dropout"}
MODEL_KEYS |= {"model", "init", "embedding_std", "head_std", "tokenizer", "merges"}


def read_config_file(path: Path) -> Arguments:
    known_names = {setting.name for setting in fields(TrainSettings)} - {"config", "resume"}
    content = convert_to_train_settings(read_json(path), path)
    keywords = {key.replace("-", "_"): value for key, value in content.items()}
    if unknown := sorted(keywords.keys() - known_names):
        raise UserError(f"{path} has an unknown key {unknown[0]!r}; keys are named as in --help")
    try:
        return parse_keywords(TrainSettings, keywords)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def expand_config_file(arguments: Arguments) -> Arguments:
    """The keys of a --config file count as flags that the user gave."""
    if (name := arguments.get("config", "tiny")) in PRESETS:
        return arguments
    if not expand_path(name).is_file():
        raise UserError(
            f"--config {name} is neither a file nor a preset; choose from {', '.join(PRESETS)}"
        )
    content = read_config_file(expand_path(name))
    if arguments.keys() & {"epochs", "minutes"}:
        content.pop("steps", None)
    return content | arguments


def get_preset(name: str, statistics: dict[str, Any] | None) -> dict[str, Any]:
    """Return a preset, adapted to the corpus's size and alphabet if `statistics` are given."""
    preset = PRESETS.get(name, {}).copy()
    if statistics and statistics["alphabet_size"] > LARGE_ALPHABET_SIZE:
        return LARGE_ALPHABET_PRESETS.get(name, preset).copy()
    if statistics and name == "tiny":  # more text supports more tokens, and overfits less
        relative_size = max(statistics["byte_count"], 1) / 1.1e6  # to the text it was tuned on
        preset["merges"] = min(max(256 * round(7 * relative_size**0.4), 256), 3072) - 1
        preset["weight_decay"] = round(min(max(0.5 / relative_size, 0.1), 0.5), 2)
    return preset


def create_train_settings(
    arguments: Arguments, statistics: dict[str, Any] | None = None
) -> TrainSettings:
    """Apply the preset and then the flags to the defaults."""
    preset = get_preset(arguments.get("config", "tiny"), statistics)
    if preset.get("head_std") and arguments.keys() & {"width", "optimizer"}:
        preset |= {"lr": None, "mlp_width": None}  # these were tuned for one width, with Muon
    if arguments.get("tied_head") or arguments.get("init") == "xavier":
        preset |= {"embedding_std": None, "head_std": None, "embedding_lr_scale": 1.0}
    if arguments.get("init_from"):
        if fixed := [format_flag(key) for key in arguments if key in MODEL_KEYS]:
            raise UserError(f"--init-from keeps the model's shape and tokenizer; omit {fixed[0]}")
        preset = CONTINUED_TRAINING.copy()
    if arguments.get("model") == "gpt":
        preset["kv_heads"] = None
    if "merges" in arguments or arguments.get("tokenizer", "bpe") not in ("bpe", "char"):
        preset["vocab_size"] = None
    if arguments.keys() & {"epochs", "minutes"}:
        preset["steps"] = None
    if arguments.keys() & {"batch_size", "grad_accum"}:
        preset["tokens_per_step"] = None
    settings = TrainSettings(**preset | arguments)
    return settings if settings.init_from else resolve_shape(settings)


def resolve_shape(settings: TrainSettings) -> TrainSettings:
    width, heads, is_gpt = settings.width, settings.heads, settings.model == "gpt"
    kv_heads = settings.kv_heads or heads
    if width % heads:
        raise UserError(f"--width {width} must be a multiple of --heads {heads}")
    if not is_gpt and width // heads % 2:
        raise UserError(
            f"RoPE needs an even head size, but --width {width} / --heads {heads} is odd"
        )
    if is_gpt and (kv_heads, settings.rope_base) != (heads, 1e4):
        raise UserError("--kv-heads and --rope-base apply to LLaMA only; use --model llama")
    if heads % kv_heads:
        raise UserError(f"--heads {heads} must be a multiple of --kv-heads {kv_heads}")
    # SwiGLU has three matrices to GPT's two, so 8/3 of the width gives the same parameter count.
    default_mlp_width = 4 * width if is_gpt else 32 * math.ceil(8 / 3 * width / 32)
    return replace(settings, kv_heads=kv_heads, mlp_width=settings.mlp_width or default_mlp_width)


def get_default_lr(settings: TrainSettings, width: int) -> float:
    """Scale with 1 / width: a wider layer sums more inputs, so each weight must change less."""
    if settings.init_from:
        return 0.04 / width
    return {"muon": 1.28, "adamw": 0.4}[settings.optimizer] / width


def resolve_batch_size(
    settings: TrainSettings, arguments: Arguments, max_tokens: int
) -> TrainSettings:
    """Split --tokens-per-step into the largest equal micro-batches of at most `max_tokens`."""
    if not settings.tokens_per_step:
        return settings
    sequence_count = max(1, settings.tokens_per_step // settings.context)
    if "batch_size" in arguments:
        batch_size = settings.batch_size
    elif "grad_accum" in arguments:
        batch_size = max(1, sequence_count // settings.grad_accum)
    else:
        per_rank = max(1, sequence_count // distributed.get_world_size())
        limit = max(1, min(per_rank, max_tokens // settings.context))
        batch_size = next(size for size in range(limit, 0, -1) if sequence_count % size == 0)
    grad_accum = arguments.get("grad_accum") or math.ceil(sequence_count / batch_size)
    return replace(settings, batch_size=batch_size, grad_accum=grad_accum)


def init_model(settings: TrainSettings, tokenizer_size: int) -> Model:
    vocab_size = settings.vocab_size or tokenizer_size
    if vocab_size < tokenizer_size:
        raise UserError(
            f"--vocab-size {vocab_size} is below the tokenizer's {tokenizer_size}; raise it"
        )
    head_size = settings.width // settings.heads
    values: dict[str, Any] = vars(settings) | {"vocab_size": vocab_size, "head_size": head_size}
    config_class = GPTConfig if settings.model == "gpt" else LlamaConfig
    names = [field.name for field in fields(config_class) if field.name in values]
    model = build_model(config_class(**{name: values[name] for name in names}))
    if settings.init == "xavier":
        for weight in model.parameters():
            if weight.dim() == 2:
                nn.init.xavier_uniform_(weight)
    if settings.embedding_std is not None:
        nn.init.normal_(model.get_input_embedding().weight, std=settings.embedding_std)
    if settings.head_std is not None and not settings.tied_head:
        nn.init.normal_(model.lm_head.weight, std=settings.head_std)
    return model
