"""Align a model with preference pairs by Direct Preference Optimization (DPO).

Rafailov et al. 2023, "Direct Preference Optimization: Your Language Model is Secretly a Reward
Model". An answer's implicit reward is its log-probability minus that under the reference model,
which is the model before training.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from pocketlm import distributed
from pocketlm.checkpoint.model import save_model
from pocketlm.cli import Arguments, option
from pocketlm.data.batch import Batch, pack_examples
from pocketlm.data.sft import Example
from pocketlm.device import DeviceConfig
from pocketlm.errors import UserError
from pocketlm.finetune_lora import LoraSettings, load_lora_model
from pocketlm.modeling import Model
from pocketlm.progress import ProgressBar
from pocketlm.train import train
from pocketlm.training import command, finetuning, losses
from pocketlm.training.run import Run, TrainingResult, open_run


def compute_log_ratios(log_probabilities: Tensor) -> Tensor:
    """Return log P(chosen) - log P(rejected) (pairs,). The sequences of a pair are adjacent."""
    return log_probabilities[0::2] - log_probabilities[1::2]


def compute_dpo_losses(margins: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Return -log σ(β · margin), where a margin is a pair's log-ratio minus the reference's."""
    loss, flipped_loss = -F.logsigmoid(beta * margins), -F.logsigmoid(-beta * margins)
    return torch.lerp(loss, flipped_loss, label_smoothing)  # the probability of a wrong label


@dataclass(frozen=True)
class DpoSettings(LoraSettings):
    """Train a LoRA adapter, or all weights, on records with a chosen and a rejected answer."""

    script: ClassVar[str] = "finetune_dpo"
    example: ClassVar[str] = "--base HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl"
    unused_flags: ClassVar[tuple[str, ...]] = ()
    default_epochs: ClassVar[float] = 1

    beta: float = option(0.1, "strength of the KL penalty towards the reference", minimum=1e-6)
    full: bool = option(False, "train all weights and save a model directory, not an adapter")
    val_share: float = option(0.1, "fraction of --data held out, up to 200 pairs", maximum=0.5)

    def trains_all_weights(self) -> bool:
        return self.full


def load_policy(
    inputs: finetuning.FinetuningInputs, settings: DpoSettings, run: Run[DpoSettings]
) -> tuple[Model, DpoSettings, Callable[[Path], None]]:
    if not settings.full:
        return load_lora_model(inputs, settings, run)
    if lora_flags := sorted(run.arguments.keys() & {"rank", "alpha", "targets", "quantize"}):
        raise UserError(f"--full trains no adapter; omit --{lora_flags[0]}")
    checkpoint = inputs.checkpoint
    # Dropout in the policy but not in the reference would bias the margins.
    dropout = run.arguments.get("dropout", 0.0)
    lr = settings.lr or 0.006 / checkpoint.config.width
    model = finetuning.load_trainable_model(checkpoint, run.device_config, dropout)
    save = partial(save_model, model=model, tokenizer=checkpoint.tokenizer, parent=checkpoint)
    return model, replace(settings, dropout=dropout, lr=lr), save


def score_reference(
    model: Model, pairs: list[Example], batch_size: int, device_config: DeviceConfig
) -> dict[Example, float]:
    """Precompute each pair's reference log-ratio, so that training needs no second model."""
    max_row_length = finetuning.get_max_row_length(model, device_config)
    rows = finetuning.split_into_micro_batches(pairs, batch_size, max_row_length)
    log_ratios, shard = dict.fromkeys(pairs, 0.0), distributed.shard_by_rank(rows)
    with ProgressBar("Scoring the reference model", len(shard), "batch") as progress:
        for row in shard:
            batch = pack_examples(row)
            scores = losses.compute_sequence_log_probabilities(model, batch, device_config)
            log_ratios.update(zip(row, compute_log_ratios(scores).tolist(), strict=True))
            progress.update(1)
    return dict(zip(pairs, distributed.all_reduce_sum(*log_ratios.values()), strict=True))


def finetune_dpo(arguments: Arguments) -> TrainingResult:
    with open_run(DpoSettings, arguments) as run:
        # Read the pairs, render each answer with the chat template, and tokenize it.
        inputs, settings = finetuning.prepare_finetuning(run)
        model, settings, save = load_policy(inputs, settings, run)
        device_config, pairs = run.device_config, inputs.training + inputs.validation
        reference = score_reference(model, pairs, settings.batch_size, device_config)

        def pack_pairs(row: Sequence[Example], use_buckets: bool = False) -> Batch:
            log_ratios = torch.tensor([reference[pair] for pair in row])
            return pack_examples(row, use_buckets)._replace(reference_log_ratios=log_ratios)

        def compute_margins(log_probabilities: Tensor, batch: Batch) -> Tensor:
            assert batch.reference_log_ratios is not None
            return compute_log_ratios(log_probabilities) - batch.reference_log_ratios

        def compute_loss(logits: Tensor, batch: Batch, settings: DpoSettings) -> Tensor:
            token_scores = -losses.cross_entropy(logits, batch.targets)  # log-probabilities
            scores = losses.sum_by_sequence(token_scores, batch, 2 * batch.count_loss_terms())
            margins = compute_margins(scores, batch)
            return compute_dpo_losses(margins, settings.beta, settings.label_smoothing).sum()

        def evaluate(model: Model, batches: list[Batch], *_: object) -> dict[str, float]:
            margins = torch.empty(0)
            for batch in batches:
                scores = losses.compute_sequence_log_probabilities(model, batch, device_config)
                margins = torch.cat([margins, compute_margins(scores, batch)])
            pair_losses = compute_dpo_losses(margins, settings.beta)
            sums = float(pair_losses.sum()), int((margins > 0).sum()), len(margins)
            loss_sum, correct_count, pair_count = distributed.all_reduce_sum(*sums)
            return {"loss": loss_sum / pair_count, "accuracy": correct_count / pair_count}

        tokenizer = inputs.checkpoint.tokenizer
        get_batches, validation, prompt = finetuning.start_run(
            run, settings, model, inputs, collate=pack_pairs
        )
        return train(
            model, run, tokenizer, get_batches, validation, prompt, save, compute_loss, evaluate
        )


def main(argv: list[str] | None = None) -> None:
    command.run_training_command(finetune_dpo, DpoSettings, argv)


if __name__ == "__main__":
    main()
