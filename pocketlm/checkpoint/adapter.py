"""LoRA adapters on disk, in the format of Hugging Face's PEFT."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pocketlm.checkpoint.hub import ModelSource, locate_model
from pocketlm.errors import UserError
from pocketlm.modeling import ModelConfig, get_family
from pocketlm.modeling.fingerprint import compute_output_fingerprint, is_reference_architecture
from pocketlm.modeling.hf_config import check_positive, check_supported, from_hf_name, to_hf_name
from pocketlm.storage import read_json, read_metadata, read_tensors, write_json, write_tensors

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
EDITED_PEFT_TYPE = "POCKETLM_LORA"  # trained with an edited model file, so PEFT must reject it
# Any other value makes an adapter something other than scale · BA on an unchanged base.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA", EDITED_PEFT_TYPE),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "use_rslora": (True, False),
    **dict.fromkeys(["use_dora", "use_qalora", "lora_bias"], (False,)),
    **dict.fromkeys(["rank_pattern", "alpha_pattern"], ({},)),
    **dict.fromkeys(["modules_to_save", "target_parameters", "layer_replication"], ([],)),
    **dict.fromkeys(["trainable_token_indices", "alora_invocation_tokens", "arrow_config"], ()),
}
KEY_PATTERN = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


@dataclass
class Adapter:
    rank: int
    alpha: float
    matrices: dict[str, tuple[Tensor, Tensor]]  # layer name -> A (rank, in) and B (out, rank)
    quantization: str | None = None  # of the base in training, whose error the adapter corrects
    output_fingerprint: list[float] | None = None  # of the edited model file that trained it

    def get_factors(self, layer_name: str, base_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return A and B, whose product must have `base_shape`."""
        a, b = self.matrices[layer_name]
        if (shape := (len(b), a.shape[1])) != base_shape:
            mismatch = f"has shape {shape} in the adapter and {base_shape} in its base"
            raise UserError(f"{layer_name} {mismatch}; check base_model_name_or_path")
        return a, b

    def merge(self, layer_name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return W + scale · BA in `dtype`."""
        a, b = self.get_factors(layer_name, tuple(weight.shape))
        merged = weight.float().addmm_(b.float(), a.float(), alpha=self.alpha / self.rank)
        return round_stochastically(merged, dtype)


def round_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round without bias. Rounding to nearest would erase each update below half a 16-bit step."""
    if dtype.itemsize > 2:
        return weight.to(dtype)
    step = 2**16 if dtype == torch.bfloat16 else 2**13  # in units of float32's last bit
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(step, weight.shape, dtype=torch.int32, generator=generator)
    return ((weight.view(torch.int32) + noise) & -step).view(torch.float32).to(dtype)


def load_adapter(directory: Path) -> Adapter:
    config = read_json(path := directory / CONFIG_FILE)
    check_supported(config, SUPPORTED_VALUES, path)
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    check_positive(path, "r", rank, int)
    check_positive(path, "lora_alpha", alpha)
    factors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in read_tensors(directory / WEIGHTS_FILE):
        match = KEY_PATTERN.fullmatch(key)
        if not match or match[1] == "lm_head":
            raise UserError(f"{directory}: {key} is not LoRA in a block; merge it with PEFT")
        factors.setdefault(from_hf_name(match[1]), {})[match[2]] = tensor
    if not factors or any(len(pair) != 2 or len(pair["A"]) != rank for pair in factors.values()):
        raise UserError(f"{directory} lacks an A and a B of rank {rank} per layer; save it again")
    if config.get("use_rslora"):  # whose scale is alpha / √rank
        alpha *= math.sqrt(rank)
    matrices = {name: (pair["A"], pair["B"]) for name, pair in factors.items()}
    metadata = read_metadata(directory / WEIGHTS_FILE)
    check_supported(metadata, {"base_quantization": ("nf4",)}, directory / WEIGHTS_FILE)
    fingerprint = json.loads(metadata.get("signature", "null"))
    return Adapter(rank, alpha, matrices, metadata.get("base_quantization"), fingerprint)


def locate_base(directory: Path) -> ModelSource:
    config = read_json(path := directory / CONFIG_FILE)
    name = str(config.get("base_model_name_or_path") or "")
    metadata = read_metadata(directory / WEIGHTS_FILE)
    # The two directories may have been moved together.
    if "base_nearby" in metadata and not Path(name).is_dir():
        relative_base = directory / metadata["base_nearby"]
        name = str(relative_base) if relative_base.is_dir() else name
    if not name or Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"the base model {name} is missing; set base_model_name_or_path in {path}")
    return locate_model(name, str(config["revision"]) if config.get("revision") else None)


def check_base(directory: Path, base: ModelSource) -> None:
    """Reject a `base` whose weights differ from those that the adapter was trained on."""
    metadata = read_metadata(directory / WEIGHTS_FILE)
    # Hashing is slow, so it is skipped if the files' sizes and modification times are unchanged.
    if "base_hash" in metadata and metadata["base_stamp"] != base.get_file_stats():
        if metadata["base_hash"] != base.fingerprint["base_hash"]:
            raise UserError(
                f"{base.name} has changed since {directory} was trained on it; "
                "restore the old model or fine-tune again"
            )


def save_adapter(
    directory: Path, adapter: Adapter, dropout: float, config: ModelConfig, base: ModelSource
) -> None:
    content = {
        "peft_type": "LORA" if is_reference_architecture(config) else EDITED_PEFT_TYPE,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": dropout,
        "target_modules": [to_hf_name(name, config) for name in adapter.matrices],
        "fan_in_fan_out": get_family(config) == "gpt2",
        "bias": "none",
    }
    tensors = {
        f"base_model.model.{to_hf_name(name, config)}.lora_{factor}.weight": matrix
        for name, matrices in adapter.matrices.items()
        for factor, matrix in zip("AB", matrices, strict=True)
    }
    metadata = base.fingerprint.copy()  # not in `content`, as PEFT warns about unknown keys
    if adapter.quantization:
        metadata["base_quantization"] = adapter.quantization
    if Path(base.name).anchor == directory.resolve().anchor:
        metadata["base_nearby"] = Path(os.path.relpath(base.name, directory.resolve())).as_posix()
    if not is_reference_architecture(config):
        metadata["signature"] = json.dumps(compute_output_fingerprint(config))
    write_json(directory / CONFIG_FILE, content)
    write_tensors(directory / WEIGHTS_FILE, tensors, **metadata)
