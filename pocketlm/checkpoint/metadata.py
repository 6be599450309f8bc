"""Open a checkpoint: find its files and validate everything except the weights."""

from dataclasses import dataclass
from typing import Any

import torch

from pocketlm.checkpoint.adapter import CONFIG_FILE, Adapter, check_base, load_adapter, locate_base
from pocketlm.checkpoint.hub import RESUME_FILE, ModelSource, find_latest_run, locate_model
from pocketlm.cli import LATEST
from pocketlm.errors import UserError
from pocketlm.modeling import ModelConfig
from pocketlm.modeling.fingerprint import check_output_fingerprint
from pocketlm.modeling.hf_config import check_positive, parse_config
from pocketlm.storage import open_tensors, read_json
from pocketlm.tokenization.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    source: ModelSource
    base: ModelSource  # the same as `source`, unless that is an adapter
    config: ModelConfig
    tokenizer: Tokenizer
    adapter: Adapter | None
    special_token_ids: dict[str, Any]  # bos_token_id and pad_token_id in config.json
    generation_config: dict[str, Any]  # the content of generation_config.json

    def get_stored_dtype(self) -> torch.dtype:
        """Read the dtype from the weights: the one in config.json may be absent or wrong."""
        with open_tensors(self.base.get_weight_files()[0]) as file:
            tensors = [file.get_slice(key) for key in file.offset_keys()]
            name = next((t.get_dtype() for t in tensors if len(t.get_shape()) == 2), "F32")
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get(name, torch.float32)

    def get_sampling_defaults(self) -> dict[str, Any]:
        """Return the sampling settings that the model's publisher states."""
        content, path = self.generation_config, self.base.directory / "generation_config.json"
        keys = "temperature", "top_k", "top_p", "repetition_penalty"
        defaults = {key: content[key] for key in keys if content.get(key) is not None}
        for key, value in defaults.items():
            if value != 0 or key == "repetition_penalty":  # 0 is greedy decoding, or no top-k
                check_positive(path, key, value, int if key == "top_k" else int | float)
        return defaults | {"temperature": 0.0} if content.get("do_sample") is False else defaults


def open_checkpoint(name: str, with_weights: bool = True) -> Checkpoint:
    """`name` is a run, an adapter, any Hugging Face model directory or a Hub name."""
    if name == LATEST:
        name = str(find_latest_run("*model.safetensors").absolute())
    source = base = locate_model(name)
    adapter = None
    if (source.directory / CONFIG_FILE).exists():
        require_weights(source)
        adapter, base = load_adapter(source.directory), locate_base(source.directory)
    if not (path := base.directory / "config.json").exists():
        require_weights(base)
        raise UserError(f"{base.name} has no config.json; copy the whole model directory")
    content = read_json(path)
    config = parse_config(content, path)
    fingerprint = adapter.output_fingerprint if adapter else None
    fingerprint = content.get("pocketlm_signature") if fingerprint is None else fingerprint
    check_output_fingerprint(name, config, fingerprint)

    tokenizer = load_tokenizer(base.directory, source.directory)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"{name}: tokenizer size {tokenizer.vocab_size:,} exceeds vocab_size "
            f"{config.vocab_size:,} in config.json; use the model's own tokenizer"
        )
    if with_weights:  # last, as they may be gigabytes to download
        require_weights(base)
        if adapter:
            check_base(source.directory, base)
    token_ids = {key: id for key, id in content.items() if key in ("bos_token_id", "pad_token_id")}
    generation_config = read_json(base.directory / "generation_config.json")
    return Checkpoint(source, base, config, tokenizer, adapter, token_ids, generation_config)


def require_weights(source: ModelSource) -> None:
    source.download_weights()
    if missing := [path.name for path in source.get_weight_files() if not path.exists()]:
        directory, hint = source.directory, "give a run or model directory"
        if (directory / RESUME_FILE).exists():
            hint = "the run has not reached its first checkpoint: wait, or --resume it"
        elif [*directory.glob("*.bin"), *directory.glob("*.pt*")] or "snapshots" in directory.parts:
            hint = "pickled weights can execute code, so save the model as safetensors"
        raise UserError(f"{source.name} has no {missing[0]}; {hint}")
