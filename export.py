"""Export a model, with any adapter merged in, as a Hugging Face directory or a GGUF file."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch

from pocketlm.checkpoint.gguf import format_modelfile, write_gguf
from pocketlm.checkpoint.metadata import Checkpoint, open_checkpoint
from pocketlm.checkpoint.model import load_weights, save_model
from pocketlm.cli import CheckpointSettings, Precision, format_path, option
from pocketlm.device import DeviceConfig, select_device
from pocketlm.errors import UserError
from pocketlm.modeling import Model
from pocketlm.modeling.fingerprint import is_reference_architecture
from pocketlm.process import print_text, run_command
from pocketlm.progress import logger
from pocketlm.storage import (
    TEMPORARY_SUFFIX,
    create_temporary_path,
    expand_path,
    reserve_path,
    write_atomically,
)
from pocketlm.tokenization.chat_template import ChatTemplate


@dataclass(frozen=True)
class ExportSettings(CheckpointSettings):
    """Write a model, or an adapter merged into its base, for other programs."""

    script: ClassVar[str] = "export"
    example: ClassVar[str] = "--ckpt runs/tiny --out tiny.gguf"
    common_flags: ClassVar[tuple[str, ...]] = ("ckpt", "out", "quantize")
    unused_flags: ClassVar[tuple[str, ...]] = ("seed", "encoding")
    memory_advice: ClassVar[str] = "close other programs, or add --dtype float16"

    out: str = option("", "a new directory, or a file name that ends in .gguf", metavar="PATH")
    quantize: Literal["q8_0"] | None = option(None, "write a GGUF file in 8 bits, not float16")
    dtype: Precision = option(
        "auto", "precision of a directory; auto keeps it, or merges in float32"
    )
    device: str = option("cpu", "device that holds the model during the export")


def export_directory(path: Path, model: Model, checkpoint: Checkpoint) -> None:
    """Write to a temporary directory first, so that a failed export leaves `path` unchanged."""
    # An existing empty directory is kept: it may be the working directory or a mount point.
    is_new = not path.exists()
    with create_temporary_path(path if is_new else path / "model") as temporary_path:
        temporary_path.mkdir()
        save_model(temporary_path, model, checkpoint.tokenizer, parent=checkpoint)
        if not path.exists():
            temporary_path.rename(path)  # fails if another export has filled it meanwhile
        elif reserve_path(path / "config.json"):
            for file in list(temporary_path.iterdir()):
                file.replace(path / file.name)
        else:
            raise UserError(f"{path} exists; choose another --out")


def export_gguf(path: Path, model: Model, checkpoint: Checkpoint, use_q8_0: bool) -> None:
    has_template = checkpoint.tokenizer.config.get("chat_template")
    template = ChatTemplate(checkpoint.tokenizer) if has_template else None
    with write_atomically(path, overwrite=False) as temporary_path:
        write_gguf(temporary_path, model.cpu(), checkpoint, use_q8_0)
    if template and reserve_path(modelfile := path.with_suffix(".Modelfile")):
        modelfile.write_text(format_modelfile(path.name, template), encoding="utf-8")
        logger.info(f"For Ollama: ollama create my-model -f {format_path(modelfile)}")


def is_empty_directory(path: Path) -> bool:
    """Whether `path` is empty, except for the temporary directory of a killed export."""
    return path.is_dir() and all(e.match(f".model.*{TEMPORARY_SUFFIX}") for e in path.iterdir())


def select_dtype(name: str, checkpoint: Checkpoint) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # A merged update is small, and the 16 bits of most published models cannot represent it.
    return torch.float32 if checkpoint.adapter else checkpoint.get_stored_dtype()


def export(settings: ExportSettings) -> Path:
    if not settings.out:
        raise UserError("--out is required, as in --out merged/ or --out model.gguf")
    path = expand_path(settings.out).absolute()
    is_gguf = path.suffix.lower() == ".gguf"
    if path.exists() and (is_gguf or not is_empty_directory(path)):
        raise UserError(f"{settings.out} exists; choose another --out")
    if settings.quantize and not is_gguf:
        raise UserError(f"--quantize {settings.quantize} is for GGUF files; end --out with .gguf")
    if is_gguf and settings.dtype not in ("auto", "float16"):
        raise UserError(f"--dtype {settings.dtype} is for directories; omit it for a GGUF file")

    checkpoint = open_checkpoint(settings.ckpt)
    if is_gguf and not is_reference_architecture(checkpoint.config):
        raise UserError(
            "the model file is edited, but llama.cpp runs only stock architectures; "
            "export a directory instead"
        )
    dtype = torch.float16 if is_gguf else select_dtype(settings.dtype, checkpoint)
    model = load_weights(checkpoint, DeviceConfig(select_device(settings.device), dtype))
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_gguf:
        export_gguf(path, model, checkpoint, use_q8_0=bool(settings.quantize))
    else:
        export_directory(path, model, checkpoint)
    return path


def main(argv: list[str] | None = None) -> None:
    with run_command(ExportSettings, argv) as arguments:
        print_text(f"Wrote {format_path(export(ExportSettings(**arguments)))}")


if __name__ == "__main__":
    main()
