"""Load and save a model's weights as a Hugging Face directory. Every script loads through here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pocketlm.checkpoint.metadata import Checkpoint
from pocketlm.device import DeviceConfig, format_dtype, select_device_config
from pocketlm.errors import UserError
from pocketlm.gpt import GPT
from pocketlm.modeling import Model, ModelConfig, build_model, find_shared_weights
from pocketlm.modeling.fingerprint import is_reference_architecture
from pocketlm.modeling.hf_config import from_hf_name, is_transposed, serialize_config, to_hf_name
from pocketlm.modeling.kernels import optimize_for_inference
from pocketlm.modeling.quantization import NF4Linear, has_fbgemm, is_compilable, quantize_linear
from pocketlm.process import map_in_threads
from pocketlm.progress import logger
from pocketlm.storage import open_tensors, read_tensors, write_json, write_tensors
from pocketlm.tokenization.tokenizer import Tokenizer

HEAD_NAME = "lm_head.weight"
# Old files store causal masks and RoPE frequencies, which the models compute.
IGNORED_SUFFIXES = (".attn.bias", ".attn.masked_bias", ".inv_freq")
MIN_FLOAT16_SIZE = 2**16  # a smaller matrix stays in the CPU's cache, so its size is irrelevant
MIN_TOKENS_TO_PACK = 32  # packing float16 weights takes as long as it saves on this many tokens


class SkipInitialization(TorchFunctionMode):
    """Even on the meta device, where tensors have no data, nn.init costs a second of imports."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_init = getattr(function, "__module__", "") == "torch.nn.init"
        return None if is_init else function(*args, **kwargs or {})


def build_empty_model(config: ModelConfig) -> Model:
    if is_reference_architecture(config):
        with torch.device("meta"), SkipInitialization():
            model = build_model(config)
        if not list(model.buffers()):
            return model
    with torch.random.fork_rng([]):  # edited code may compute tensors that the file does not store
        return build_model(config)


def has_distinct_head(checkpoint: Checkpoint) -> bool:
    """Whether the stored head differs from the embedding, in which case transformers unties it."""

    def read_tensor(*names: str) -> Tensor | None:
        for path in checkpoint.base.get_weight_files():
            with open_tensors(path) as file:
                if keys := [key for key in file.offset_keys() if from_hf_name(key) in names]:
                    return file.get_tensor(keys[0])
        return None

    if (head := read_tensor(HEAD_NAME)) is None:
        return False
    embedding = read_tensor("wte.weight", "embed_tokens.weight")
    return embedding is not None and not torch.equal(head, embedding)


def find_projections(model: Model, quantization: str) -> dict[str, nn.Linear]:
    """Return the layers that `quantization` applies to, by the names of their weights."""
    shared_weights = find_shared_weights(model)
    return {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear
        if layer.weight not in shared_weights or (layer is model.lm_head and model.config.tied_head)
        if not (quantization == "nf4" and layer is model.lm_head)  # no adapter corrects the head
        if not (quantization == "float16" and layer.weight.numel() < MIN_FLOAT16_SIZE)
    }


def load_weights(
    checkpoint: Checkpoint, device_config: DeviceConfig, quantization: str | None = None
) -> Model:
    """Build an empty model and fill it one tensor at a time, so that no weight is held twice."""
    config, device, dtype = checkpoint.config, device_config.device, device_config.dtype
    if config.tied_head and has_distinct_head(checkpoint):
        config = replace(config, tied_head=False)
    model = build_empty_model(config)
    for buffer in (b for b in model.buffers() if b.is_floating_point()):  # added by an edit
        buffer.data = buffer.to(dtype)
    destinations = get_unique_tensors(model)
    projections = find_projections(model, quantization) if quantization else {}

    def load_tensor(item: tuple[str, Tensor]) -> None:
        name, tensor = item
        if not tensor.sum(dtype=torch.float32).isfinite() and not tensor.isfinite().all():
            message = f"{checkpoint.source.name} has NaN or infinite values in {name}"
            raise UserError(f"{message}; fetch the model again, or use an earlier checkpoint")
        if quantization and name in projections:
            tensor, bias = tensor.to(device).contiguous(), projections[name].bias
            layer = quantize_linear(tensor, bias, quantization, device_config)
            return model.set_submodule(name.removesuffix(".weight"), layer)
        destination = destinations[name]
        tensor = tensor.to(device, dtype if tensor.is_floating_point() else None).contiguous()
        if isinstance(destination, nn.Parameter):
            tensor = nn.Parameter(tensor, destination.requires_grad)
        torch.utils.swap_tensors(destination, tensor)  # keeps tied weights tied

    merge_dtype = {None: dtype, "float16": torch.float16}.get(quantization, torch.float32)
    weights = read_weights(checkpoint, model, merge_dtype)
    if quantization == "float16":  # packing is slow and single-threaded, unlike other conversions
        list(map_in_threads(load_tensor, weights, 4))
    else:
        list(map(load_tensor, weights))
    mean = center_logits(model) if quantization == "int8" else None
    if quantization and config.tied_head and HEAD_NAME in projections:
        # A copy of the embedding, but the largest matrix that decoding reads.
        weight = model.get_input_embedding().weight.detach()
        # GPT-2's final norm amplifies a few channels 15 times, and their rounding error too.
        gains = model.ln_f.weight.detach().abs().clamp(min=1) if isinstance(model, GPT) else None
        head = quantize_linear(weight, None, quantization, device_config, gains)
        model.set_submodule("lm_head", head)
    if mean is not None:
        model.set_submodule("lm_head", UncenteredHead(model.lm_head, mean))
    return model.to(device).eval()


def read_weights(
    checkpoint: Checkpoint, model: Model, merge_dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield exactly the tensors of `model`, with any adapter merged in."""
    base, adapter, expected = checkpoint.base, checkpoint.adapter, get_unique_tensors(model)
    nf4_names = set(find_projections(model, "nf4") if adapter and adapter.quantization else ())
    missing = {name: tensor.shape for name, tensor in expected.items()}
    adapted = {f"{name}.weight": name for name in adapter.matrices} if adapter else {}
    if unexpected := sorted(adapted.keys() - expected.keys()):
        raise UserError(f"{base.name} has no {unexpected[0]} for the adapter; check its base")
    for key, tensor in chain.from_iterable(map(read_tensors, base.get_weight_files())):
        name = from_hf_name(key)
        if name not in expected and (name == HEAD_NAME or name.endswith(IGNORED_SUFFIXES)):
            continue
        tensor = tensor.T if is_transposed(name) else tensor
        if (shape := missing.pop(name, None)) != tensor.shape:
            raise UserError(
                f"{key} in {base.name} has shape {tuple(tensor.shape)}, which does not fit the "
                f"model ({shape and tuple(shape)}); use the config.json and the code that saved it"
            )
        if name in nf4_names:  # QLoRA trained and validated the adapter on these rounded weights
            tensor = NF4Linear(tensor.contiguous(), None).dequantize()
        if adapter and name in adapted:
            tensor = adapter.merge(adapted[name], tensor, merge_dtype)
        yield name, tensor
    if missing:
        is_edited = not is_reference_architecture(checkpoint.config)
        hint = "undo the model's edit" if is_edited else "fetch the model again"
        raise UserError(f"{base.name} lacks {next(iter(missing))}; {hint}")


@torch.no_grad()
def center_logits(model: Model) -> Tensor | None:
    """Shift GPT-2's logits from about -100, where bfloat16 has a resolution of 0.5, to zero.

    The mean token embedding, which is returned, moves into the position embedding. Their sum is
    unchanged, and the tied head shifts all logits of a position equally, which softmax ignores.
    """
    config = model.config
    if not (isinstance(model, GPT) and config.tied_head and is_reference_architecture(config)):
        return None
    mean = model.wte.weight.mean(dim=0)  # (C,)
    model.wte.weight -= mean
    model.wpe.weight += mean
    return mean


class UncenteredHead(nn.Module):
    """Undo the shift of `center_logits` in float32: a repetition penalty does not ignore it."""

    def __init__(self, head: nn.Module, mean: Tensor) -> None:
        super().__init__()
        self.head, self.mean = head, nn.Buffer(mean.float(), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(hidden) + (hidden * self.mean).sum(dim=-1, keepdim=True)


def get_unique_tensors(model: Model) -> dict[str, Tensor]:
    """Return the state dict, with each shared tensor under its first name only."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not (name in (HEAD_NAME, "lm_head.head.weight") and model.config.tied_head):
            tensors.setdefault(id(tensor), (name, tensor))
    return dict(tensors.values())


def save_model(
    directory: Path, model: Model, tokenizer: Tokenizer, parent: Checkpoint | None = None
) -> None:
    """`parent` is the checkpoint that `model` was loaded from, whose metadata is carried over."""
    dtype = model.get_input_embedding().weight.dtype
    stop_ids = sorted(tokenizer.stop_token_ids)
    eos = {"eos_token_id": stop_ids if len(stop_ids) > 1 else tokenizer.eos_token_id}
    content = serialize_config(model.config) | eos
    content |= {"torch_dtype": format_dtype(dtype), "bos_token_id": tokenizer.start_token_id}
    weights = get_unique_tensors(model)
    if isinstance(head := model.get_submodule("lm_head"), UncenteredHead):
        weights["wte.weight"] = (weights["wte.weight"] + head.mean).to(dtype)
        weights["wpe.weight"] = (weights["wpe.weight"] - head.mean).to(dtype)
    tensors = {
        to_hf_name(k, model.config): w.T if is_transposed(k) else w for k, w in weights.items()
    }
    tokenizer.save(directory)
    write_json(directory / "config.json", content | (parent.special_token_ids if parent else {}))
    if parent and parent.generation_config:
        write_json(directory / "generation_config.json", parent.generation_config | eos)
    write_tensors(directory / "model.safetensors", tensors)  # last, so that it marks completion


def load_for_inference(
    checkpoint: Checkpoint,
    device: str,
    dtype: str,
    quantization: str | None,
    for_decoding: bool,
    for_compile: bool = False,
) -> tuple[Model, DeviceConfig]:
    device_config = select_device_config(device, dtype)
    if for_decoding and not quantization and has_fbgemm(device_config):
        # float16 weights halve the bytes that a token reads. An explicit --dtype float32 gets them
        # only if the file has no more precision than that.
        is_16_bit = checkpoint.get_stored_dtype().itemsize == 2 and not checkpoint.adapter
        quantization = "float16" if dtype == "auto" or is_16_bit else None
    model = load_weights(checkpoint, device_config, quantization)
    if device_config.dtype != torch.float32 and quantization != "int8":
        if (mean := center_logits(model)) is not None:
            model.set_submodule("lm_head", UncenteredHead(model.lm_head, mean))
    if for_compile and not is_compilable(model):
        logger.info(f"--compile skips the blocks that use this CPU's {quantization} kernels")
    optimize_for_inference(model, device_config)
    return model, device_config
