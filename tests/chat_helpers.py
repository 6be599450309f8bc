"""Small tokenizers with the real chat templates from the trl package."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers import make_text
from pocketlm.tokenization.tokenizer import Tokenizer
from reference_models import train_reference_tokenizer

CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
SPECIAL_TOKENS = {  # by template: the first is BOS, and the last is EOS
    "qwen2_5": CHATML_TOKENS,
    "qwen3": CHATML_TOKENS,
    "llama3_2": ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "deepseek_r1_distill": ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"],
}


def create_chat_tokenizers(template_name):
    """Return pocketlm's tokenizer and the equivalent one of transformers."""
    transformers = pytest.importorskip("transformers")
    if not (package := find_spec("trl")):  # importing it would take seconds
        pytest.skip("needs trl")
    path = Path(package.origin).with_name("chat_templates") / f"{template_name}.jinja"
    special_tokens = SPECIAL_TOKENS[template_name]
    backend = train_reference_tokenizer("qwen", make_text(20) + "\n\n" * 9)
    backend.add_special_tokens(special_tokens)
    backend.add_tokens(["</think>", "<tool_call>", "</tool_call>", "<｜User｜>", "<｜Assistant｜>"])
    config = {"bos_token": special_tokens[0], "eos_token": special_tokens[-1]}
    config["chat_template"] = path.read_text(encoding="utf-8")
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **config)
    return Tokenizer(json.loads(backend.to_str()), config), reference
