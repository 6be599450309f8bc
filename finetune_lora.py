"""Fine-tune with LoRA: freeze the model, and learn a low-rank update of each projection.

Hu et al. 2021, "LoRA: Low-Rank Adaptation of Large Language Models".
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pocketlm import device, progress
from pocketlm.checkpoint.adapter import Adapter, save_adapter
from pocketlm.checkpoint.model import center_logits, load_weights
from pocketlm.cli import Arguments, option
from pocketlm.errors import UserError
from pocketlm.modeling import Model, count_parameters, find_shared_weights
from pocketlm.modeling.quantization import NF4Linear
from pocketlm.train import train
from pocketlm.training import command, config, finetuning
from pocketlm.training.run import Run, TrainingResult, open_run


class LoRA(nn.Module):
    """y = Wx + (alpha / rank)·BAx, where W is frozen.

    BA has W's shape (out, in) but only rank `rank`, so A and B have few parameters.
    """

    def __init__(self, base_layer: nn.Linear | NF4Linear, rank: int, alpha: float, dropout: float):
        super().__init__()
        self.base_layer = base_layer
        bound = 1 / math.sqrt(base_layer.in_features)
        self.a = nn.Parameter(torch.empty(rank, base_layer.in_features).uniform_(-bound, bound))
        # B starts at zero, so training starts from the unchanged model.
        self.b = nn.Parameter(torch.zeros(base_layer.out_features, rank))
        self.scale = alpha / rank  # so that one learning rate suits every rank
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        low_rank_output = F.linear(self.dropout(inputs), self.a.to(inputs.dtype))  # (B, T, rank)
        update = F.linear(low_rank_output * self.scale, self.b.to(inputs.dtype))  # (B, T, out)
        return self.base_layer(inputs) + update


def add_lora(
    model: Model, targets: Sequence[str], rank: int, alpha: float, dropout: float
) -> dict[str, LoRA]:
    """Freeze `model` and wrap its targets. A target is a layer's name, or a suffix of it."""
    model.requires_grad_(False)
    shared_weights = find_shared_weights(model)  # two updates cannot be merged into one matrix
    projections = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | NF4Linear) and name != "lm_head"
        if shared_weights.isdisjoint(layer.parameters())
    }
    layers = {}
    for target in " ".join(targets).replace(",", " ").split() or projections:
        if not (names := [name for name in projections if f".{name}".endswith(f".{target}")]):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in projections}))
            raise UserError(f"--targets {target} is not a block's projection; choose from {known}")
        for name in names:
            layers[name] = LoRA(projections[name], rank, alpha, dropout)
            model.set_submodule(name, layers[name])
    return layers


@dataclass(frozen=True)
class LoraSettings(config.FinetuneSettings):
    """Fine-tune a model on instructions or conversations, and save a PEFT adapter."""

    script: ClassVar[str] = "finetune_lora"
    unused_flags: ClassVar[tuple[str, ...]] = ("embedding_lr_scale", "head_lr_scale")
    out_of_memory_hint: ClassVar[str] = (
        config.FinetuneSettings.out_of_memory_hint + " or --quantize nf4"
    )

    rank: int = option(8, "rank of each update", minimum=1)
    alpha: float = option(32, "updates are scaled by alpha / rank", minimum=1e-6)
    dropout: float = option(0.1, "dropout probability of the adapters' inputs", maximum=0.9)
    targets: Sequence[str] = option((), "projections to adapt (default: all)", metavar="NAME")
    quantize: Literal["nf4"] | None = option(None, "keep the frozen model in 4 bits (QLoRA)")


Settings = TypeVar("Settings", bound=LoraSettings)


def load_lora_model(
    inputs: finetuning.FinetuningInputs, settings: Settings, run: Run[Any]
) -> tuple[Model, Settings, Callable[[Path], None]]:
    """Return the base model with LoRA layers, the resolved settings, and a function that saves."""
    checkpoint, device_config = inputs.checkpoint, run.device_config
    # If --base is an adapter, it is trained further, so the result is still one adapter.
    if adapter := checkpoint.adapter:
        if keys := sorted(run.arguments.keys() & {"rank", "alpha", "targets"}):
            raise UserError(f"--base is an adapter, which has its own {keys[0]}; omit --{keys[0]}")
        targets = list(adapter.matrices)
        settings = replace(settings, rank=adapter.rank, alpha=adapter.alpha, targets=targets)
        if adapter.quantization:
            settings = replace(settings, quantize="nf4")
    if settings.quantize and "activation_checkpointing" not in run.arguments and not run.stored:
        settings = replace(settings, activation_checkpointing=True)  # or activations would dominate
    default_lr = 0.3 / checkpoint.config.width if inputs.is_small_dataset else 2e-4
    settings = replace(settings, lr=settings.lr or default_lr)

    model = load_weights(replace(checkpoint, adapter=None), device_config, settings.quantize)
    if device_config.dtype != torch.float32:
        center_logits(model)
    device.set_seed(settings.seed, device_config.device)
    layers = add_lora(model, settings.targets, settings.rank, settings.alpha, settings.dropout)
    if adapter:
        for name, layer in layers.items():
            a, b = adapter.get_factors(name, (len(layer.b), layer.a.shape[1]))
            layer.a.data, layer.b.data = a.float(), b.float()
    model.to(device_config.device).eval()
    trainable, total = count_parameters(model, trainable_only=True), count_parameters(model)
    fraction = trainable / total
    progress.logger.info(f"Training {trainable:,} of {total:,} parameters ({fraction:.2%})")

    def save(directory: Path) -> None:
        matrices: dict[str, Any] = {name: (layer.a, layer.b) for name, layer in layers.items()}
        checkpoint.tokenizer.save(directory)  # which includes the chat template
        adapter = Adapter(settings.rank, settings.alpha, matrices, settings.quantize)
        save_adapter(directory, adapter, settings.dropout, model.config, checkpoint.base)

    return model, settings, save


def finetune_lora(arguments: Arguments) -> TrainingResult:
    with open_run(LoraSettings, arguments) as run:
        # Read the records, render each with the chat template, and tokenize it.
        inputs, settings = finetuning.prepare_finetuning(run)
        model, settings, save = load_lora_model(inputs, settings, run)
        if count_parameters(model) < finetuning.SMALL_MODEL_PARAMETERS and not settings.quantize:
            progress.logger.info(
                "LoRA freezes the embedding and the head, so it cannot learn tokens that the base "
                "never saw. For a model this small, finetune_sft.py reaches a lower loss."
            )
        # Each step packs its examples into rows, whose targets are the answers' tokens only.
        get_batches, validation, prompt = finetuning.start_run(run, settings, model, inputs)
        return train(model, run, inputs.checkpoint.tokenizer, get_batches, validation, prompt, save)


def main(argv: list[str] | None = None) -> None:
    command.run_training_command(finetune_lora, LoraSettings, argv)


if __name__ == "__main__":
    main()
