"""Supervised fine-tuning (SFT) of all weights, with the loss on the assistant's answers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

from pocketlm.checkpoint.model import save_model
from pocketlm.cli import Arguments, option
from pocketlm.modeling import count_parameters
from pocketlm.train import train
from pocketlm.training import command, finetuning
from pocketlm.training.config import FinetuneSettings
from pocketlm.training.run import TrainingResult, open_run


@dataclass(frozen=True)
class SftSettings(FinetuneSettings):
    """Fine-tune all weights on instructions or conversations, and save a model directory."""

    script: ClassVar[str] = "finetune_sft"
    out_of_memory_hint: ClassVar[str] = (
        FinetuneSettings.out_of_memory_hint + ", or use finetune_lora.py"
    )

    optimizer: Literal["muon", "adamw"] | None = option(  # type: ignore[assignment]
        None, "optimizer of the blocks' matrices (default: muon below 30M parameters)"
    )
    dropout: float = option(0.0, "dropout probability", maximum=0.9)

    def trains_all_weights(self) -> bool:
        return True


def finetune_sft(arguments: Arguments) -> TrainingResult:
    with open_run(SftSettings, arguments) as run:
        # Read the records, render each with the chat template, and tokenize it.
        inputs, settings = finetuning.prepare_finetuning(run)
        checkpoint = inputs.checkpoint
        model = finetuning.load_trainable_model(checkpoint, run.device_config, settings.dropout)
        # Default to Muon for a small model, else to AdamW with a low `lr` that limits forgetting.
        is_small = count_parameters(model) < finetuning.SMALL_MODEL_PARAMETERS
        optimizer = settings.optimizer or ("muon" if is_small else "adamw")
        lr = settings.lr or (0.4 if is_small else 0.05) / model.config.width
        settings = replace(settings, optimizer=optimizer, lr=lr)
        save = partial(save_model, model=model, tokenizer=checkpoint.tokenizer, parent=checkpoint)
        # Each step packs its examples into rows, whose targets are the answers' tokens only.
        get_batches, validation, prompt = finetuning.start_run(run, settings, model, inputs)
        return train(model, run, checkpoint.tokenizer, get_batches, validation, prompt, save)


def main(argv: list[str] | None = None) -> None:
    command.run_training_command(finetune_sft, SftSettings, argv)


if __name__ == "__main__":
    main()
