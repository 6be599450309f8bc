# The keywords of the Python API, for editors and type checkers. A test holds them to the flags.

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from pocketlm.cli import Precision

_Paths: TypeAlias = str | Path | Iterable[str | Path]

class _Device(TypedDict, total=False):
    device: str | None
    dtype: Precision | None

class _Reader(TypedDict, total=False):
    encoding: str | None
    columns: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None

class _Data(_Reader, _Device, total=False):
    data: _Paths | None
    texts: Iterable[str] | None
    records: Iterable[Any] | None

class Read(_Reader, total=False):
    clean: bool | None

class Load(_Device, total=False):
    quantize: Literal["int8"] | None
    compile: bool | None

class Export(_Device, total=False):
    ckpt: str | Path | None
    out: str | Path
    quantize: Literal["q8_0"] | None

class Generate(TypedDict, total=False):
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    thinking: bool | None
    speculate: bool | None
    seed: int | None
    batch_size: int | None

class Complete(Generate, total=False):
    num_samples: int | None

class Evaluate(_Data, Generate, total=False):
    json: bool | None
    context: int | None
    quantize: Literal["int8", "nf4"] | None
    shots: int | None
    shots_data: _Paths | None
    answer_format: Literal["label", "text", "zero-based", "one-based"] | None
    generate: bool | None
    out: str | Path | None

class _Loop(_Data, total=False):
    val_texts: Iterable[str] | None
    val_records: Iterable[Any] | None
    seed: int | None
    val_data: _Paths | None
    val_share: float | None
    out: str | Path | None
    resume: str | Path | bool | None
    steps: int | None
    epochs: float | None
    minutes: float | None
    batch_size: int | None
    grad_accum: int | None
    context: int | None
    optimizer: Literal["muon", "adamw"] | None
    lr: float | None
    min_lr: float | None
    warmup: int | None
    schedule: Literal["linear", "cosine", "constant"] | None
    beta1: float | None
    beta2: float | None
    newton_schulz_steps: int | None
    embedding_lr_scale: float | None
    head_lr_scale: float | None
    weight_decay: float | None
    clip: float | None
    dropout: float | None
    label_smoothing: float | None
    eval_every: int | None
    patience: int | None
    save_every: int | None
    save_minutes: float | None
    keep_checkpoints: bool | None
    tensorboard: bool | None
    compile: bool | None
    activation_checkpointing: bool | None

class Train(_Loop, total=False):
    clean: bool | None
    eval_tokens: int | None
    tokens_per_step: int | None
    config: str | Path | None
    init_from: str | Path | None
    tokenizer: str | Path | None
    merges: int | None
    init: Literal["zero", "xavier"] | None
    embedding_std: float | None
    head_std: float | None
    model: str | None
    vocab_size: int | None
    layers: int | None
    width: int | None
    heads: int | None
    kv_heads: int | None
    mlp_width: int | None
    norm_epsilon: float | None
    rope_base: float | None
    tied_head: bool | None

class Finetune(_Loop, total=False):
    base: str | Path | None
    rank: int | None
    alpha: float | None
    targets: str | Sequence[str] | None
    quantize: Literal["nf4"] | None
    beta: float | None
    full: bool | None
