"""Write a model as a GGUF file, the format of llama.cpp and Ollama."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pocketlm.checkpoint.metadata import Checkpoint
from pocketlm.checkpoint.model import get_unique_tensors
from pocketlm.errors import UserError, import_optional
from pocketlm.llama import LlamaConfig, compute_rope_frequencies
from pocketlm.modeling import Model, ModelConfig, get_family
from pocketlm.modeling.hf_config import to_hf_name
from pocketlm.progress import logger
from pocketlm.tokenization.bpe import GPT2_PATTERN
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.tokenization.messages import dump_json
from pocketlm.tokenization.tokenizer import SMOLLM_PATTERN, Tokenizer, get_merges, is_byte_token

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp identifies a pre-tokenization pattern only by name.
PATTERN_NAMES: dict[str | None, str] = {
    GPT2_PATTERN: "gpt-2",
    SMOLLM_PATTERN: "smollm",
    LLAMA3_PATTERN: "llama-bpe",
    LLAMA3_PATTERN.replace("{1,3}", ""): "qwen2",
}
SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


def write_gguf(path: Path, model: Model, checkpoint: Checkpoint, use_q8_0: bool) -> None:
    gguf = import_optional("gguf", "gguf", "writing a GGUF file")
    config = model.config
    family = get_family(config)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.layers)
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if use_q8_0 else "MOSTLY_F16"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, config)
    add_vocabulary(writer, checkpoint.tokenizer, config.vocab_size, gguf.TokenType)
    add_generation_metadata(writer, checkpoint)
    for name, tensor in get_unique_tensors(model).items():
        weight = tensor.detach().float()
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_rope_pairs(weight, config.head_size)  # type: ignore[union-attr]
        type_name = "Q8_0" if use_q8_0 and weight.shape[-1] % 32 == 0 else "F16"  # blocks of 32
        type_name = "F32" if weight.dim() == 1 or "wpe" in name else type_name
        ggml_type = gguf.GGMLQuantizationType[type_name]
        gguf_name = name_map.get_name(to_hf_name(name, config), (".weight", ".bias"))
        writer.add_tensor(gguf_name, gguf.quantize(weight.numpy(), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleave_rope_pairs(weight: Tensor, head_size: int) -> Tensor:
    """Our RoPE pairs channel i with i + D/2, whereas llama.cpp's Llama pairs 2i with 2i + 1."""
    return weight.view(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).reshape_as(weight)


def add_hyperparameters(writer: Any, config: ModelConfig) -> None:
    writer.add_context_length(config.context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    if not isinstance(config, LlamaConfig):
        writer.add_layer_norm_eps(config.norm_epsilon)
        return
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope_scaling:  # stored as the divisor of each frequency
        cpu = torch.device("cpu")
        unscaled = compute_rope_frequencies(replace(config, rope_scaling=None), cpu)
        divisors = unscaled / compute_rope_frequencies(config, cpu)
        writer.add_tensor("rope_freqs.weight", divisors.numpy())


def add_vocabulary(writer: Any, tokenizer: Tokenizer, vocab_size: int, token_types: Any) -> None:
    spec = tokenizer.spec
    is_sentencepiece = spec["model"].get("byte_fallback")
    tokens = [(f"[PAD{id}]", token_types.UNUSED) for id in range(vocab_size)]
    for token, id in spec["model"]["vocab"].items():
        is_byte = is_sentencepiece and is_byte_token(token)
        tokens[id] = token, token_types.BYTE if is_byte else token_types.NORMAL
    for token in spec["added_tokens"]:
        token_type = token_types.CONTROL if token["special"] else token_types.USER_DEFINED
        tokens[token["id"]] = token["content"], token_type
    writer.add_token_list([token for token, _ in tokens])
    writer.add_token_types([token_type for _, token_type in tokens])

    merges = get_merges(spec)
    if is_sentencepiece:  # llama.cpp merges the pair whose result has the highest score
        scores = {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([float(scores.get(token, -len(merges))) for token, _ in tokens])
    elif tokenizer.split_pattern in PATTERN_NAMES:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(PATTERN_NAMES[tokenizer.split_pattern])
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        raise UserError("llama.cpp does not support this pre-tokenizer; export a directory instead")


def add_generation_metadata(writer: Any, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.tokenizer
    metadata = checkpoint.generation_config.copy()
    metadata |= {key: id for key, id in checkpoint.special_token_ids.items() if id is not None}
    valid_ids = range(checkpoint.config.vocab_size)  # a config may state null, -1 or a list
    bos_token_id = metadata.get("bos_token_id")
    if tokenizer.bos_token_ids or bos_token_id not in valid_ids:
        bos_token_id = tokenizer.start_token_id
    writer.add_bos_token_id(bos_token_id)
    writer.add_add_bos_token(bool(tokenizer.bos_token_ids))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if metadata.get("pad_token_id") in valid_ids:
        writer.add_pad_token_id(metadata["pad_token_id"])
    other_stop_ids = sorted(tokenizer.stop_token_ids - {tokenizer.eos_token_id})
    setters = writer.add_eot_token_id, writer.add_eom_token_id
    if surplus_ids := other_stop_ids[len(setters) :]:
        logger.warning(f"GGUF holds three stop tokens, so llama.cpp may not stop at {surplus_ids}")
    for add_token_id, id in zip(setters, other_stop_ids, strict=False):
        add_token_id(id)
    if tokenizer.config.get("chat_template"):
        writer.add_chat_template(tokenizer.config["chat_template"])
    for key, value in checkpoint.get_sampling_defaults().items():
        if key == "top_k":
            writer.add_sampling_top_k(value)
        else:
            writer.add_float32(f"general.sampling.{SAMPLING_KEYS[key]}", value)


# Ollama's templates are in Go's syntax. This one puts constant text between the messages. Like
# sample.py, it removes the space that an answer's first token may start with.
OLLAMA_TEMPLATE = """\
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}
{{- else }}{{ %(before_user)s }}{{ end }}
{{- range $index, $_ := .Messages }}{{ $is_last := eq (len (slice $.Messages $index)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}
  {{- if $is_last }}{{ %(generation_prompt)s }}{{ else }}{{ %(after_user)s }}{{ end }}
{{- else if eq .Role "assistant" }}
  {{- if eq (printf "%%.1s" .Content) " " }}{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}
  {{- if not $is_last }}{{ %(after_assistant)s }}{{ end }}
{{- end }}{{ end }}"""


def format_modelfile(gguf_name: str, template: ChatTemplate) -> str | None:
    """Translate `template` for Ollama, which does not run the Jinja template in a GGUF file."""
    tokenizer = template.tokenizer

    def get_delimiters(*roles: str) -> list[str]:
        text = template.render([{"role": role, "content": "\0"} for role in roles], (), True)
        return text.removeprefix(tokenizer.decode(tokenizer.bos_token_ids)).split("\0")

    names = "before_user", "after_user", "after_assistant", "generation_prompt"
    try:
        texts = dict(zip(names, get_delimiters("user", "assistant", "user"), strict=True))
    except (UserError, ValueError):
        logger.warning("No Modelfile is written: the chat template omits or repeats messages")
        return None
    try:
        texts["before_system"], texts["after_system"], _ = get_delimiters("system", "user")
    except (UserError, ValueError):  # no system role, so its text starts the first message
        texts["before_system"], texts["after_system"] = texts["before_user"], "\n\n"
    literals = {name: dump_json(text) for name, text in texts.items()}
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{OLLAMA_TEMPLATE % literals}"""']
    stop_tokens = filter(None, (tokenizer.decode([id]) for id in sorted(tokenizer.stop_token_ids)))
    return "\n".join([*lines, *(f'PARAMETER stop "{token}"' for token in stop_tokens), ""])
