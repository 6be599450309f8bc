"""Presets and --config files, and the settings that derive from the shape, corpus and device."""

import math
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from pocketlm import distributed
from pocketlm.checkpoint.hub import locate_model
from pocketlm.checkpoint.metadata import Checkpoint, open_checkpoint
from pocketlm.cli import Arguments, format_flag, parse_keywords
from pocketlm.data.files import get_default_corpus_files
from pocketlm.data.pretraining import CorpusStatistics, PretrainingData, count_windows
from pocketlm.device import DeviceConfig, set_seed
from pocketlm.errors import UserError
from pocketlm.llama import LlamaConfig
from pocketlm.modeling import MODELS, Model, ModelConfig, build_model, count_parameters
from pocketlm.modeling.hf_config import convert_to_train_settings
from pocketlm.progress import logger
from pocketlm.storage import expand_path, read_json
from pocketlm.tokenization.tokenizer import Tokenizer, load_base_tokenizer
from pocketlm.training.acceleration import get_max_batch_tokens
from pocketlm.training.config import TrainSettings, resolve_schedule
from pocketlm.training.finetuning import extend_context, load_trainable_model
from pocketlm.training.run import Run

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
# A text that is too short for validation cannot overfit unseen, and is learned by heart.
MEMORIZATION: dict[str, Any] = dict(
    steps=120, batch_size=16, grad_accum=1, tokens_per_step=None, warmup=0, dropout=0.0,
    weight_decay=0.0, eval_every=60,
)
# For a text of s megabytes, where s < 1, each of these settings is multiplied by s ** exponent.
SMALL_TEXT_EXPONENTS = dict(
    context=0.15, batch_size=0.3, tokens_per_step=0.45, steps=0.35, warmup=0.35, eval_every=0.75,
    lr=0.2, embedding_lr_scale=0.2, weight_decay=-0.2,
)
# fmt: on
CONFIG_KEYS = {field.name for _, config in MODELS.values() for field in fields(config)}
MODEL_KEYS = CONFIG_KEYS - {"context", "dropout"}
MODEL_KEYS |= {"model", "init", "embedding_std", "head_std", "tokenizer", "merges"}
MIN_WIDTH_TO_INIT_ON_GPU = 512


def expand_config_file(arguments: Arguments) -> Arguments:
    """The keys of a --config file count as flags that the user gave."""
    if (name := arguments.get("config", "tiny")) in PRESETS or arguments.get("resume"):
        return arguments
    if not (path := expand_path(name)).is_file():
        raise UserError(
            f"--config {name} is neither a file nor a preset; choose from {', '.join(PRESETS)}"
        )
    known_names = {setting.name for setting in fields(TrainSettings)} - {"config", "resume"}
    content = convert_to_train_settings(read_json(path), path)
    keywords = {key.replace("-", "_"): value for key, value in content.items()}
    if unknown := sorted(keywords.keys() - known_names):
        raise UserError(f"{path} has an unknown key {unknown[0]!r}; keys are named as in --help")
    try:
        content = parse_keywords(TrainSettings, keywords)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if arguments.keys() & {"epochs", "minutes"}:
        content.pop("steps", None)
    if (content | arguments).get("model") == "gpt":  # a LLaMA's shape may serve a GPT
        neutral = {"rope_base": 10000, "kv_heads": content.get("heads", TrainSettings.heads)}
        content = {key: value for key, value in content.items() if value != neutral.get(key)}
    return content | arguments


def get_default_lr(settings: TrainSettings) -> float:
    """Scale with 1 / width: a wider layer sums more inputs, so each weight must change less."""
    return {"muon": 1.28, "adamw": 0.4}[settings.optimizer] / settings.width


def get_preset(name: str, statistics: CorpusStatistics, base: ModelConfig | None) -> TrainSettings:
    """Return a preset, adapted to the text. No flag has a part in this."""
    megabytes, preset = max(statistics.byte_count, 1) / 1e6, PRESETS.get(name, {})
    if base:
        preset = CONTINUED_TRAINING | {"lr": 0.04 / base.width}
    elif not preset:  # a --config file starts from the defaults of TrainSettings
        return TrainSettings()
    elif statistics.has_large_alphabet:
        preset = LARGE_ALPHABET_PRESETS.get(name, preset)
    elif name == "tiny":  # more text supports more tokens, and overfits less
        merges = min(max(256 * round(7 * (megabytes / 1.1) ** 0.4), 256), 3072) - 1
        weight_decay = round(min(max(0.55 / megabytes, 0.1), 0.5), 2)
        preset = preset | {"merges": merges, "weight_decay": weight_decay}
    settings = TrainSettings(**preset)
    if statistics.is_too_short and not base:
        return replace(settings, **MEMORIZATION)
    values = asdict(replace(settings, lr=settings.lr or get_default_lr(settings)))
    # Most tokens of a large alphabet are rare, so a small text overfits in fewer steps.
    exponents = SMALL_TEXT_EXPONENTS | ({"steps": 0.75} if statistics.has_large_alphabet else {})
    for key, exponent in exponents.items():
        if values[key] and megabytes < 1:
            scaled = values[key] * megabytes**exponent
            is_integer = isinstance(values[key], int)
            values[key] = max(1, round(scaled)) if is_integer else float(f"{scaled:.2g}")
    values["eval_every"] = max(values["eval_every"], 10)  # or noise would trigger early stopping
    return TrainSettings(**values)


def apply_flags(preset: TrainSettings, arguments: Arguments) -> TrainSettings:
    """A flag changes what it names. The defaults that derive from it keep the preset's ratios."""
    settings = replace(preset, **arguments)
    # SwiGLU has three matrices to GPT's two, so 8/3 of the width gives the same parameter count.
    mlp_ratio = preset.mlp_width / preset.width if preset.mlp_width else None
    mlp_width = 32 * math.ceil((mlp_ratio or 8 / 3) * settings.width / 32)
    lr_ratio = get_default_lr(settings) / get_default_lr(preset)
    derived: dict[str, Any] = {
        "lr": preset.lr * lr_ratio if preset.lr else get_default_lr(settings),
        "mlp_width": 4 * settings.width if settings.model == "gpt" and not mlp_ratio else mlp_width,
        "kv_heads": max(1, settings.heads * (preset.kv_heads or preset.heads) // preset.heads),
    }
    if settings.epochs or settings.minutes:
        derived["steps"] = None
    if "merges" in arguments or settings.tokenizer not in ("bpe", "char"):
        derived["vocab_size"] = None
    elif settings.vocab_size:
        derived["merges"] = None
    model_keys = {field.name for field in fields(MODELS[settings.model][1])}
    for key in (CONFIG_KEYS - model_keys) & vars(settings).keys():  # those of other models
        if key in arguments:
            raise UserError(f"--model {settings.model} has no {format_flag(key)}; omit the flag")
        derived[key] = None
    settings = replace(settings, **derived | arguments)

    width, heads = settings.width, settings.heads
    if width % heads:
        raise UserError(f"--width {width} must be a multiple of --heads {heads}")
    if settings.rope_base and width // heads % 2:
        raise UserError(f"RoPE needs an even head size, not --width {width} / --heads {heads}")
    if settings.kv_heads and heads % settings.kv_heads:
        raise UserError(f"--heads {heads} must be a multiple of --kv-heads {settings.kv_heads}")
    return settings


def get_help_defaults() -> dict[str, Any]:
    byte_count = sum(path.stat().st_size for path in get_default_corpus_files())
    return vars(apply_flags(get_preset("tiny", CorpusStatistics(byte_count), None), {}))


def open_initial_checkpoint(run: Run[TrainSettings]) -> Checkpoint | None:
    """Return the model that a run continues from: its own, or that of --init-from."""
    source = run.settings.init_from
    if source and (fixed := [format_flag(key) for key in run.arguments if key in MODEL_KEYS]):
        raise UserError(f"--init-from keeps the model's shape and tokenizer; omit {fixed[0]}")
    if run.stored and run.step:
        source = str(run.stored.directory.absolute())
    if not source:
        return None
    checkpoint, context = open_checkpoint(source), run.arguments.get("context", 0)
    if isinstance(checkpoint.config, LlamaConfig) and context > checkpoint.config.context:
        return extend_context(checkpoint, context)
    return checkpoint


def resolve_settings(
    run: Run[TrainSettings], statistics: CorpusStatistics, checkpoint: Checkpoint | None
) -> TrainSettings:
    """Return the stored settings, or else the preset's with the flags applied."""
    settings, base = run.settings, checkpoint.config if checkpoint else None
    if not run.stored:
        settings = apply_flags(get_preset(settings.config, statistics, base), run.arguments)
    if base and settings.context > base.context:
        logger.info(f"Using a context of {base.context:,} tokens, the model's maximum")
        return replace(settings, context=base.context)
    return settings


def split_step(settings: TrainSettings, arguments: Arguments, max_tokens: int) -> TrainSettings:
    """Split --tokens-per-step into the largest equal micro-batches of at most `max_tokens`."""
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
    token_count = batch_size * grad_accum * settings.context
    return replace(
        settings, batch_size=batch_size, grad_accum=grad_accum, tokens_per_step=token_count
    )


def start_run(
    run: Run[TrainSettings], settings: TrainSettings, model: Model, corpus: PretrainingData
) -> TrainSettings:
    """Complete the settings that depend on the device's memory and the token count, and start."""
    if settings.tokens_per_step and not run.stored:
        max_tokens = get_max_batch_tokens(model, run.device_config)
        settings = split_step(settings, run.arguments, max_tokens)
    training_count, validation_count = corpus.token_counts
    can_overfit = validation_count > 0 and not (run.stored or "eval_every" in run.arguments)
    window_count = count_windows(training_count, settings.context)
    settings = resolve_schedule(settings, window_count, can_overfit)
    run.check_inputs(corpus.fingerprint, corpus.is_read_differently)
    name = Path(settings.init_from or settings.config).name.removesuffix(".json")
    sample_flags = ("--prompt", corpus.statistics.prompt) if corpus.statistics.prompt else ()
    run.start(settings, name, sample_flags, is_pretrained=bool(settings.init_from))
    return settings


def load_named_tokenizer(name: str) -> Tokenizer:
    return load_base_tokenizer(locate_model(name).directory)


def create_model(
    settings: TrainSettings,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint | None,
    device_config: DeviceConfig,
) -> Model:
    if checkpoint:
        model = load_trainable_model(checkpoint, device_config, settings.dropout)
    else:
        set_seed(settings.seed, device := device_config.device)
        # The CPU gives a seed the same weights on every device, but is slow for a large model.
        is_large = settings.width >= MIN_WIDTH_TO_INIT_ON_GPU
        with device if is_large and device.type == "cuda" else nullcontext():
            model = init_model(settings, tokenizer.vocab_size).to(device)
    logger.info(
        f"{type(model).__name__} with {count_parameters(model):,} parameters, vocabulary size "
        f"{tokenizer.vocab_size:,}"
    )
    return model


def init_model(settings: TrainSettings, tokenizer_size: int) -> Model:
    vocab_size = settings.vocab_size or tokenizer_size
    if vocab_size < tokenizer_size:
        raise UserError(
            f"--vocab-size {vocab_size} is below the tokenizer's {tokenizer_size}; raise it"
        )
    head_size = settings.width // settings.heads
    values: dict[str, Any] = vars(settings) | {"vocab_size": vocab_size, "head_size": head_size}
    config_class = MODELS[settings.model][1]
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
