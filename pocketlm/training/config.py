"""Training settings. Each field is a flag, an API keyword and a key of a --config file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeVar

from pocketlm.cli import LATEST, MAX_CONTEXT, ColumnSettings, CommonSettings, option
from pocketlm.modeling import MODELS
from pocketlm.progress import logger

MAX_VOCAB_SIZE = 1_000_000
MAX_STEPS = 10**9  # also the step count of a run that only --minutes limits


@dataclass(frozen=True)
class DataSettings(ColumnSettings):
    data: Sequence[str] = option((), "files or URLs to train on", metavar="PATH")
    val_data: Sequence[str] = option((), "validation files, instead of a split", metavar="PATH")
    val_share: float = option(0.1, "fraction of --data held out for validation", maximum=0.5)


@dataclass(frozen=True)
class RunSettings:
    title: ClassVar[str] = "evaluation and checkpoints"

    out: str = option("", "run directory (default: a new one in runs/)", metavar="DIR")
    resume: str = option(
        "", "continue a run, by default the latest", nargs="?", const=LATEST, metavar="DIR"
    )
    eval_every: int = option(200, "steps between evaluations, each with a checkpoint", minimum=1)
    patience: int = option(
        5, "evaluations without improvement before early stopping; 0 disables it"
    )
    save_every: int = option(0, "steps between additional checkpoints; 0 disables them")
    save_minutes: float = option(10.0, "maximum minutes between checkpoints")
    keep_checkpoints: bool = option(False, "keep each checkpoint's weights in a directory step-N")
    tensorboard: bool = option(False, "also log to TensorBoard")


@dataclass(frozen=True)
class LoopSettings(RunSettings, DataSettings, CommonSettings):
    """The settings of the training loop, which all training scripts share."""

    title: ClassVar[str] = "training"
    has_fixed_shapes: ClassVar[bool] = False  # whether all batches have one shape
    out_of_memory_hint: ClassVar[str] = (
        "lower --batch-size and raise --grad-accum to match, lower --context, "
        "or add --activation-checkpointing"
    )

    steps: int = option(1000, "optimizer steps", minimum=1, maximum=MAX_STEPS)
    epochs: float = option(
        None, "passes over the data, instead of --steps", minimum=1e-6, maximum=10**6
    )
    minutes: float = option(
        None, "time limit; the learning rate decays over it", minimum=1e-6, maximum=10**6
    )
    batch_size: int = option(16, "sequences per forward pass", minimum=1)
    grad_accum: int = option(1, "forward passes whose gradients accumulate per step", minimum=1)
    context: int = option(128, "tokens per sequence", minimum=2, maximum=MAX_CONTEXT)

    optimizer: Literal["muon", "adamw"] = option("muon", "optimizer of the blocks' matrices")
    lr: float = option(None, "peak learning rate", minimum=1e-12)
    min_lr: float = option(0.0, "learning rate at the end of the schedule")
    warmup: int = option(0, "steps of linear learning rate warmup")
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "learning rate decay")
    beta1: float = option(0.9, "AdamW's first beta, and Muon's momentum", maximum=0.9999)
    beta2: float = option(0.95, "AdamW's second beta", maximum=0.99999)
    newton_schulz_steps: int = option(
        5, "iterations of Muon's orthogonalization", minimum=1, maximum=20
    )
    embedding_lr_scale: float = option(1.0, "the embedding's --lr factor; 0 freezes it")
    head_lr_scale: float = option(1.0, "learning rate multiplier of an untied head")
    weight_decay: float = option(0.2, "decoupled weight decay, applied to matrices only")
    clip: float = option(1.0, "maximum gradient norm; 0 disables clipping")
    dropout: float = option(0.05, "dropout probability", maximum=0.9)
    label_smoothing: float = option(0.0, "label smoothing of the training loss", maximum=0.9)

    compile: bool | None = option(None, "use torch.compile (default: for long runs on CUDA)")
    activation_checkpointing: bool = option(False, "recompute activations, to save memory")


Settings = TypeVar("Settings", bound=LoopSettings)


def resolve_schedule(settings: Settings, items_per_epoch: int, can_overfit: bool) -> Settings:
    """Derive `steps` from --epochs. With `can_overfit`, evaluate at least every two epochs."""
    steps_per_epoch = items_per_epoch / (settings.batch_size * settings.grad_accum)
    epoch_steps = math.ceil(settings.epochs * steps_per_epoch) if settings.epochs else MAX_STEPS
    steps, eval_every = min(settings.steps or epoch_steps, MAX_STEPS), settings.eval_every
    if can_overfit:
        eval_every = min(eval_every, max(1, int(2 * steps_per_epoch)))
    limits = [f"{steps:,} steps ({steps / steps_per_epoch:,.1f} epochs)"] * (steps < MAX_STEPS)
    limits += [f"{settings.minutes:g} minutes"] if settings.minutes else []
    logger.info(f"Training for {' or '.join(limits)}, evaluating every {eval_every:,} steps")
    return replace(settings, steps=steps, eval_every=eval_every)


@dataclass(frozen=True)
class PretrainingLoopSettings(LoopSettings):
    has_fixed_shapes: ClassVar[bool] = True

    data: Sequence[str] = option(
        (), "files, directories, URLs or shakespeare (default: Python's stdlib)", metavar="PATH"
    )
    clean: bool = option(False, "strip HTML and redundant whitespace from the text")
    eval_tokens: int = option(65536, "maximum validation tokens per evaluation", minimum=1)
    tokens_per_step: int = option(
        None, "tokens per step, from which --batch-size and --grad-accum are derived", minimum=1
    )


@dataclass(frozen=True)
class TrainSettings(PretrainingLoopSettings):
    """Train a GPT or a LLaMA on text. The defaults below are those of the preset tiny on the
    default corpus. They follow the size of your text, and flags override them."""

    title: ClassVar[str] = "model and tokenizer"
    script: ClassVar[str] = "train"
    example: ClassVar[str] = "--data book.txt"
    common_flags: ClassVar[tuple[str, ...]] = ("data", "config", "model", "steps", "out", "resume")

    config: str = option(
        "tiny",
        "tiny, speedrun, speedrun-gpu, small, gpt-7m, gpt2, llama-215m or a JSON file",
        metavar="NAME",
    )
    init_from: str = option("", "start from a run, model directory or Hub model", metavar="NAME")

    tokenizer: str = option("bpe", "bpe, char, or a model's name, such as gpt2", metavar="NAME")
    merges: int = option(255, "BPE merges beyond the characters", maximum=MAX_VOCAB_SIZE)
    init: Literal["zero", "xavier"] = option("zero", "zero: the output projections start at 0")
    embedding_std: float = option(None, "initial standard deviation of the token embedding")
    head_std: float = option(None, "initial standard deviation of an untied head")

    # A field below is passed to the model's config if that has a field of the same name.
    model: str = option("llama", "architecture", choices=MODELS)
    vocab_size: int = option(
        None, "vocabulary size, instead of --merges", minimum=258, maximum=MAX_VOCAB_SIZE
    )
    layers: int = option(4, "transformer blocks", minimum=1, maximum=10_000)
    width: int = option(128, "hidden size", minimum=2)
    heads: int = option(4, "attention heads", minimum=1)
    kv_heads: int = option(None, "LLaMA's key-value heads; follows --heads", minimum=1)
    mlp_width: int = option(None, "hidden size of the MLP; follows --width", minimum=1)
    norm_epsilon: float = option(1e-5, "epsilon of the normalization layers", minimum=1e-12)
    rope_base: float = option(10000.0, "base of LLaMA's RoPE frequencies", minimum=1)
    tied_head: bool = option(True, "tie the head's weights to the token embedding")


@dataclass(frozen=True)
class FinetuneSettings(LoopSettings):
    title: ClassVar[str] = "fine-tuning"
    example: ClassVar[str] = "--base HuggingFaceTB/SmolLM2-135M --data examples.jsonl"
    common_flags: ClassVar[tuple[str, ...]] = ("base", "data", "epochs", "out", "resume", "dry_run")
    default_epochs: ClassVar[float] = 3

    base: str = option("", "run, adapter, model directory or Hub name", metavar="NAME")
    dry_run: bool = option(False, "print each example as a line of JSON, and do not train")
    steps: int = option(None, "optimizer steps, instead of --epochs", minimum=1, maximum=MAX_STEPS)
    epochs: float = option(
        None, "passes over the examples (default: 3; for DPO, 1)", minimum=1e-6, maximum=10**6
    )
    batch_size: int = option(16, "examples per batch", minimum=1)
    context: int = option(1024, "maximum tokens per example", minimum=2, maximum=MAX_CONTEXT)
    optimizer: Literal["muon", "adamw"] = option("adamw", "optimizer of the blocks' matrices")
    lr: float = option(None, "peak learning rate (default: see docs/finetuning.md)", minimum=1e-12)
    weight_decay: float = option(0.0, "decoupled weight decay, applied to matrices only")
    val_share: float = option(0.05, "fraction of --data held out, up to 200 examples", maximum=0.5)
    eval_every: int = option(
        None, "steps between evaluations (default: one or two epochs, or 200)", minimum=1
    )

    def trains_all_weights(self) -> bool:
        return False
