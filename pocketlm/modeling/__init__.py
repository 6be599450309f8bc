"""What surrounds the model files: configs, edit detection, quantization and kernels."""

from collections import Counter

from torch import Tensor

from pocketlm.gpt import GPT, GPTConfig
from pocketlm.llama import Llama, LlamaConfig
from pocketlm.modeling.quantization import QuantizedLinear

Model = GPT | Llama
ModelConfig = GPTConfig | LlamaConfig


def build_model(config: ModelConfig) -> Model:
    return GPT(config) if isinstance(config, GPTConfig) else Llama(config)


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
