"""Convert between Hugging Face's config.json and our configs: GPT-2, Llama, Qwen2 and Qwen3."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from pocketlm.errors import UserError
from pocketlm.modeling import MODELS, ModelConfig, get_family, get_model_name
from pocketlm.modeling.fingerprint import compute_output_fingerprint, is_reference_architecture

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
EDITED_PREFIX = "pocketlm_"  # of an edited model's model_type, so that other libraries reject it
GPT_KEYS = {  # config field -> key in config.json
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "norm_epsilon": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
}
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "norm_epsilon": "rms_norm_eps",
    "tied_head": "tie_word_embeddings",
    "rope_base": "rope_theta",
    "rope_scaling": "rope_scaling",
}
LLAMA3_ROPE_KEYS = ["factor", "low_freq_factor", "high_freq_factor"]
LLAMA3_ROPE_KEYS += ["original_max_position_embeddings"]
# Any other value selects a computation that the model files lack. Ignoring it gives wrong logits.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(ARCHITECTURES),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "hidden_act": ("silu",),
    "rope_type": ("default", "llama3"),
    "partial_rotary_factor": (1,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "quantization_config": (),
}


def check_supported(content: dict[str, Any], supported: dict[str, Any], path: Path) -> None:
    for key, values in supported.items():
        if content.get(key) is not None and content[key] not in values:
            expected = f"with {' or '.join(map(str, values))}" if values else "without it"
            raise UserError(f"{path}: {key} {content[key]} is not supported; use one {expected}")


def check_positive(path: Path, key: str, value: Any, number_type: Any = int | float) -> None:
    if not (isinstance(value, number_type) and 0 < value < 1e15):
        kind = "integer" if number_type is int else "number"
        raise UserError(f"{path}: {key} is {value!r}; set it to a positive {kind}, without quotes")


def read_config_fields(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the values in a config.json under the names of our config fields."""
    # transformers 5 keeps in `rope_parameters` what version 4 kept in two keys.
    rope = content.get("rope_scaling") or content.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling is {rope!r}; set it to an object or null")
    rope = {"rope_type": rope.get("type", "default")} | rope
    check_supported(content | rope, SUPPORTED_VALUES, path)
    content = content | {"rope_theta": rope.pop("rope_theta", content.get("rope_theta"))}
    content["rope_scaling"] = rope if rope["rope_type"] == "llama3" else None
    for key in LLAMA3_ROPE_KEYS if content["rope_scaling"] else ():
        check_positive(path, key, rope.get(key))
    check_supported(content, {"tie_word_embeddings": (True, False)}, path)

    keys = GPT_KEYS if "n_embd" in content else LLAMA_KEYS
    values = {name: content[key] for name, key in keys.items() if content.get(key) is not None}
    for name in values.keys() - {"tied_head", "rope_scaling"}:
        is_float = name in ("norm_epsilon", "rope_base")
        check_positive(path, keys[name], values[name], int | float if is_float else int)
    return values


def parse_config(content: dict[str, Any], path: Path) -> ModelConfig:
    family = str(content.get("model_type")).removeprefix(EDITED_PREFIX)
    name = str(content.get("pocketlm_model", "gpt" if family == "gpt2" else "llama"))
    if name not in MODELS:
        raise UserError(f"{path} needs the model {name}; add it to MODELS in pocketlm/modeling")
    _, config_class = MODELS[name]
    values = {}
    if "pocketlm_model" not in content:
        values = read_config_fields(content | {"model_type": family}, path)
    extra_values = content.get("pocketlm_fields", {})
    values |= {f.name: extra_values[f.name] for f in fields(config_class) if f.name in extra_values}
    try:
        defaults: dict[str, Any] = {}  # those of transformers, for the keys that a file omits
        if name == "gpt":
            if values["width"] % values["heads"]:
                raise UserError(f"{path}: n_head {values['heads']} must divide n_embd; correct it")
            defaults = {"mlp_width": 4 * values["width"]}
        elif name == "llama":
            defaults = {
                "kv_heads": values["heads"],
                "head_size": 128 if family == "qwen3" else values["width"] // values["heads"],
                "norm_epsilon": 1e-6,
                "tied_head": False,
                "qkv_bias": family == "qwen2",
                "qk_norm": family == "qwen3",
            }
        return config_class(**defaults | values)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is incomplete ({error}); copy it from the model again") from None


def serialize_config(config: ModelConfig) -> dict[str, Any]:
    """Use the keys of transformers 4, which version 5 also reads."""
    family, values = get_family(config), asdict(config)
    keys = {"gpt2": GPT_KEYS, "custom": {}}.get(family, LLAMA_KEYS)
    content = {key: values.pop(name) for name, key in keys.items()}
    dropout = values.pop("dropout")
    if family == "custom":
        content["pocketlm_model"] = get_model_name(config)
    elif family == "gpt2":
        content |= {"activation_function": "gelu_new", "n_ctx": config.context, "attn_pdrop": 0.0}
        content |= {"embd_pdrop": dropout, "resid_pdrop": dropout}
    else:
        content["hidden_act"] = "silu"
    if values.keys() - {"qkv_bias", "qk_norm"} or not is_reference_architecture(config):
        content["pocketlm_fields"] = values  # such as a field that the user added to the config
    model_type, architecture = family, ARCHITECTURES.get(family)
    if not is_reference_architecture(config):
        model_type, architecture = EDITED_PREFIX + family, "PocketlmEditedModel"
        content["pocketlm_signature"] = compute_output_fingerprint(config)
    return {"model_type": model_type, "architectures": [architecture]} | content


def convert_to_train_settings(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert a --config file, if it uses the keys of a config.json."""
    if not {"n_embd", "hidden_size"} & content.keys():
        return content
    check_supported(content, {"model_type": ("gpt2", "llama")}, path)
    values = read_config_fields(content, path)
    check_supported(values, {"rope_scaling": ()}, path)
    values["model"] = "gpt" if "n_embd" in content else "llama"
    head_size = values.pop("head_size", None)
    if head_size and head_size * values.get("heads", 0) != values["width"]:
        raise UserError(f"{path}: head_dim {head_size} is not hidden_size / heads; remove it")
    # A published config.json has many keys that do not concern training. A handwritten one has no
    # model_type, and its other keys are training settings or typos.
    hf_keys = {*GPT_KEYS.values(), *LLAMA_KEYS.values(), *SUPPORTED_VALUES, "rope_parameters"}
    other_keys = set() if "model_type" in content else content.keys() - hf_keys
    return values | {key: content[key] for key in sorted(other_keys)}


def to_hf_name(name: str, config: ModelConfig) -> str:
    """transformers keeps all but the head in an inner module, whose name prefixes the keys."""
    prefix = "transformer." if get_family(config) == "gpt2" else "model."
    return name if name.startswith("lm_head") else prefix + name


def from_hf_name(key: str) -> str:
    return key.removeprefix("transformer.").removeprefix("model.")


def is_transposed(name: str) -> bool:
    """GPT-2's files store each projection as (in, out), whereas nn.Linear has (out, in)."""
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
