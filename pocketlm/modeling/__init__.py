"""The registry of models, and what surrounds them: configs, quantization and kernels."""

from collections import Counter
from typing import Any

from torch import Tensor

from pocketlm.gpt import GPT, GPTConfig
from pocketlm.llama import Llama, LlamaConfig
from pocketlm.modeling.quantization import QuantizedLinear

# To add a model file, import its two classes and list them here. The key is the value of --model.
MODELS: dict[str, tuple[Any, Any]] = {"gpt": (GPT, GPTConfig), "llama": (Llama, LlamaConfig)}

# For type checking only: any other model has the same interface.
Model = GPT | Llama
ModelConfig = GPTConfig | LlamaConfig


def get_model_name(config: ModelConfig) -> str:
    return next(name for name, (_, config_class) in MODELS.items() if type(config) is config_class)


def get_family(config: ModelConfig) -> str:
    """Return the `model_type` that `config` selects in transformers, or "custom"."""
    if type(config) is LlamaConfig:
        return "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else "llama"
    return "gpt2" if type(config) is GPTConfig else "custom"


def build_model(config: ModelConfig) -> Model:
    model_class, _ = MODELS[get_model_name(config)]
    return model_class(config)


def count_parameters(model: Model, trainable_only: bool = False) -> int:
    if trainable_only:
        return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    quantized = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    quantized_count = sum(layer.in_features * layer.out_features for layer in quantized)
    return quantized_count + sum(weight.numel() for weight in model.parameters())


def find_shared_weights(model: Model) -> set[Tensor]:
    """Return the parameters of several layers, as with a tied head. A reused block counts once."""
    layers = [layer for parent in model.modules() for layer in parent.children()]
    counts = Counter(weight for layer in layers for weight in layer.parameters(recurse=False))
    return {weight for weight, count in counts.items() if count > 1}
