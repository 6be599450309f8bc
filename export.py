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
from pocketlm.storage import TEMPORARY_SUFFIX, create_temporary_path, expand_path, write_atomically
from pocketlm.tokenization.chat_template import ChatTemplate


@dataclass(frozen=True)
class ExportSettings(CheckpointSettings):
    """Write a model, or an adapter merged into its base, for other programs."""

    script: ClassVar[str] = "export"
    example: ClassVar[str] = "--ckpt runs/tiny --out tiny.gguf"
    common_flags: ClassVar[tuple[str, ...]] = ("ckpt", "out", "quantize")
    unused_flags: ClassVar[tuple[str, ...]] = ("seed", "encoding")
    out_of_memory_hint: ClassVar[str] = "close other programs, or add --dtype float16"

    out: str = option("", "a new directory, or a file name that ends in .gguf", metavar="PATH")
    quantize: Literal["q8_0"] | None = option(None, "write a GGUF file in 8 bits, not float16")
    dtype: Precision = option(
        "auto", "precision of a directory; auto keeps it, or merges in float32"
    )
    device: str = option("cpu", "device that holds the model during the export")


def check_output_path(path: Path) -> None:
    """Accept a new path, or a directory that is empty except for an export's temporary files."""
    is_empty = path.is_dir() and all(e.match(f".*{TEMPORARY_SUFFIX}") for e in path.iterdir())
    if path.exists() and not is_empty:
        raise UserError(f"{format_path(path)} exists; choose another --out")


def prepare_output_path(name: str) -> Path:
    check_output_path(path := expand_path(name).absolute())
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def select_template(checkpoint: Checkpoint) -> ChatTemplate | None:
    """Store in the tokenizer the template that sampling uses, unless the model has none."""
    has_template = checkpoint.tokenizer.config.get("chat_template")
    return ChatTemplate(checkpoint.tokenizer) if has_template else None


def export_directory(path: Path, model: Model, checkpoint: Checkpoint) -> None:
    """Write to a temporary directory first, so that a failed export leaves `path` unchanged."""
    select_template(checkpoint)
    with create_temporary_path(path / "model" if path.exists() else path) as temporary_path:
        temporary_path.mkdir()
        save_model(temporary_path, model, checkpoint.tokenizer, parent=checkpoint)
        check_output_path(path)
        if path.exists():  # it may be the working directory or a mount point, so it is kept
            for file in list(temporary_path.iterdir()):
                file.rename(path / file.name)
        else:
            temporary_path.rename(path)


def export_gguf(path: Path, model: Model, checkpoint: Checkpoint, use_q8_0: bool) -> None:
    template, modelfile = select_template(checkpoint), path.with_suffix(".Modelfile")
    with write_atomically(path) as temporary_path:
        write_gguf(temporary_path, model.cpu(), checkpoint, use_q8_0)
        check_output_path(path)
    if template and not modelfile.exists() and (text := format_modelfile(path.name, template)):
        modelfile.write_text(text, encoding="utf-8")
        logger.info(f"For Ollama: ollama create my-model -f {format_path(modelfile)}")


def export(settings: ExportSettings) -> Path:
    if not settings.out:
        raise UserError("--out is required, as in --out merged/ or --out model.gguf")
    is_gguf = Path(settings.out).suffix.lower() == ".gguf"
    if settings.quantize and not is_gguf:
        raise UserError(f"--quantize {settings.quantize} is for GGUF files; end --out with .gguf")
    if is_gguf and settings.dtype not in ("auto", "float16"):
        raise UserError(f"--dtype {settings.dtype} is for directories; omit it for a GGUF file")
    path, checkpoint = prepare_output_path(settings.out), open_checkpoint(settings.ckpt)
    if is_gguf and not is_reference_architecture(checkpoint.config):
        raise UserError("the model is edited, so llama.cpp cannot run it; export a directory")

    # A merged update is small, and the 16 bits of most published models cannot represent it.
    dtype = torch.float32 if checkpoint.adapter else checkpoint.get_stored_dtype()
    if is_gguf or settings.dtype != "auto":
        dtype = torch.float16 if is_gguf else getattr(torch, settings.dtype)
    model = load_weights(checkpoint, DeviceConfig(select_device(settings.device), dtype))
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
