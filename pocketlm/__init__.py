"""Build, train and fine-tune a GPT or a LLaMA. docs/api.md describes the Python API."""

from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Completion",
    "LanguageModel",
    "TrainingResult",
    "UserError",
    "evaluate_model",
    "export_model",
    "finetune_model",
    "load_model",
    "read_documents",
    "train_model",
]

ROOT = Path(__file__).resolve().parent.parent
IS_CLONE = (ROOT / "finetune_lora.py").exists()  # a wheel has the scripts inside the package
SCRIPTS = ("train", "sample", "finetune_lora", "finetune_sft", "finetune_dpo", "evaluate", "export")


def is_shadowed(module: str) -> bool:
    spec = PathFinder.find_spec(module)
    return not (spec and spec.origin and Path(spec.origin).resolve().parent == ROOT)


# In a clone, pocketlm/train.py is `from train import *`. If that would find the user's own
# train.py, or a package such as Hugging Face's evaluate, load the scripts by their paths instead.
if IS_CLONE and any(map(is_shadowed, ("gpt", "llama", *SCRIPTS))):
    __path__.insert(0, str(ROOT))

if TYPE_CHECKING:
    from pocketlm.api import (
        Completion,
        LanguageModel,
        TrainingResult,
        UserError,
        evaluate_model,
        export_model,
        finetune_model,
        load_model,
        read_documents,
        train_model,
    )


def __getattr__(name: str) -> Any:
    """Import the API lazily: it imports the scripts, which import this package."""
    if name not in __all__:
        raise AttributeError(f"module 'pocketlm' has no attribute {name!r}")
    return getattr(import_module("pocketlm.api"), name)
