"""Small tokenizers and models of each family, built by Hugging Face's own libraries."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import CHINESE_TEXT, make_text, randomize_weights
from pocketlm.checkpoint.gguf import PATTERN_NAMES

TOKENIZER_KINDS = ["llama2", "llama3", "qwen"]
PATTERNS = {name: pattern for pattern, name in PATTERN_NAMES.items()}
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0)
LLAMA3_ROPE |= dict(high_freq_factor=4.0, original_max_position_embeddings=32)
FAMILIES = {  # the config's class, the kind of tokenizer, and the config overrides
    "llama2": ("LlamaConfig", "llama2", {}),
    "llama3": ("LlamaConfig", "llama3", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("Qwen2Config", "qwen", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3Config", "qwen", {"head_dim": 32}),
}


def train_reference_tokenizer(kind, text):
    tokenizers = pytest.importorskip("tokenizers")
    pre_tokenizers, normalizers, decoders = (
        tokenizers.pre_tokenizers,
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind == "llama2"))
    special_tokens, alphabet = ["<s>", "</s>", "<|endoftext|>"], []
    if kind == "llama2":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        special_tokens = ["<unk>", *special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    else:
        pattern = tokenizers.Regex(PATTERNS["qwen2" if kind == "qwen" else "llama-bpe"])
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(pattern, "isolated"), byte_level]
        )
        tokenizer.decoder, alphabet = decoders.ByteLevel(), byte_level.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)

    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = [t for t in spec["added_tokens"] if not t["content"].startswith("<0x")]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if kind == "llama2":
        tokenizer.pre_tokenizer = None
        space_normalizers = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(space_normalizers)
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    else:
        bos_tokens = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", None, bos_tokens
        )
    return tokenizer


def save_reference_model(family, directory):
    """Save a random, sharded model whose embedding is larger than its tokenizer's vocabulary."""
    transformers = pytest.importorskip("transformers")
    config_class, kind, overrides = FAMILIES[family]
    tokenizer = train_reference_tokenizer(kind, make_text(50) + CHINESE_TEXT)
    config = getattr(transformers, config_class)(
        vocab_size=448,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        eos_token_id=tokenizer.token_to_id("</s>"),
        **json.loads(json.dumps(overrides)),
    )
    torch.manual_seed(0)
    model = randomize_weights(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(directory, max_shard_size="100KB")
    tokenizer.save(str(directory / "tokenizer.json"))
    return model


def load_reference_model(name):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def save_with_distinct_head(source, destination, noise_scale=0.1):
    """Copy a model, and store a head although config.json ties it to the embedding."""
    directory = Path(shutil.copytree(source, destination))
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    embedding = tensors.get("transformer.wte.weight", tensors.get("model.embed_tokens.weight"))
    noise = torch.randn(embedding.shape, generator=torch.Generator().manual_seed(0))
    save_file(tensors | {"lm_head.weight": embedding + noise_scale * noise}, path, {"format": "pt"})
    edit_json(directory / "config.json", tie_word_embeddings=True)
    return directory
