"""Detect whether gpt.py or llama.py has been edited to compute another function.

A fingerprint is a few logits of a miniature model whose weights follow a formula, and the size of
its state dict. Comments and refactoring leave it unchanged. A model is "stock" if its fingerprint
equals the recorded one. docs/editing.md lists the edits that a fingerprint cannot detect.
"""

import math
import zlib
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from pocketlm.errors import UserError
from pocketlm.gpt import GPTConfig
from pocketlm.modeling import ModelConfig, build_model
from pocketlm.progress import logger

Fingerprint = list[float]

PROBE_LENGTH = 520  # tokens
PROBE_CONTEXT = 4104  # the last token takes the last position, to reveal a wide sliding window
PROBE_CONFIG: dict[str, Any] = dict(vocab_size=16, context=PROBE_CONTEXT, layers=4, width=16)
PROBE_CONFIG |= dict(heads=2, kv_heads=1, head_size=8, mlp_width=32, dropout=0.0, tied_head=False)
# With this base the RoPE frequencies are powers of two, which no processor rounds differently.
PROBE_CONFIG |= dict(norm_epsilon=0.01, rope_base=4096.0, rope_scaling=None)
WEIGHT_VALUES = np.sin(0.7 * np.arange(2000) ** 2)
TOLERANCE = 1e-3
REFERENCE_FINGERPRINTS: dict[str, Fingerprint] = {
    "llama": [-14.1977, -4.7261, 3.2696, -9.3789, 3.1173, 2.7745, -7.666, -5.4833, 9.6506, 9872],
    "qwen2": [-15.3568, -1.8684, -1.7665, -11.6675, -9.6492, -1.2123, -10.2123, -10.2067, 0.4644,
              10000],
    "qwen3": [-13.9908, -4.4371, 5.191, -8.2406, -4.2825, -4.8349, -7.7669, -7.8849, 5.8521, 9936],
    "gpt2": [10.7686, 13.4032, -3.495, 9.4297, 13.6892, -4.0561, 8.3069, 13.5767, -4.5391, 75104],
}  # fmt: skip
fingerprint_cache: dict[str, Fingerprint] = {}


def get_family(config: ModelConfig) -> str:
    """Return the `model_type` of the stock architecture that `config` selects."""
    if isinstance(config, GPTConfig):
        return "gpt2"
    return "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else "llama"


@torch.no_grad()
def run_probe(config: ModelConfig) -> Fingerprint:
    torch.default_generator.manual_seed(0)  # for edited code that draws random numbers
    model = build_model(config).eval()
    for name, weight in model.named_parameters():  # all of them, as some are initialized to zero
        scale = 4.0 if name == "lm_head.weight" else 0.5 if weight.dim() > 1 else 1.0
        offset = zlib.crc32(name.encode()) % 1000
        weight.copy_(torch.from_numpy(np.resize(scale * WEIGHT_VALUES[offset:], weight.shape)))
    tokens = torch.arange(PROBE_LENGTH) ** 2 // 40 % config.vocab_size
    positions = torch.arange(PROBE_LENGTH)
    positions[-1] = PROBE_CONTEXT - 1
    logits = model(tokens[None], positions[None])[0, [9, -2, -1], :3]
    state_size = sum(tensor.numel() for tensor in model.state_dict().values())
    return [*logits.nan_to_num().flatten().tolist(), state_size]


def compute_output_fingerprint(config: ModelConfig) -> Fingerprint:
    """Fields that are not in PROBE_CONFIG, including any that the user added, keep their value."""
    names = PROBE_CONFIG.keys() & {field.name for field in fields(config)}
    probe_config = replace(config, **{name: PROBE_CONFIG[name] for name in names})
    if (key := repr(probe_config)) not in fingerprint_cache:
        # A device context intercepts every call to torch, so it is entered only when needed.
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_cpu, torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            try:
                fingerprint_cache[key] = run_probe(probe_config)
            except Exception:  # edited code may reject so small a shape; stock code does not
                fingerprint_cache[key] = []
    return fingerprint_cache[key]


def is_same_fingerprint(first: Fingerprint, second: Fingerprint) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(*p, abs_tol=TOLERANCE) for p in pairs)


def is_reference_architecture(config: ModelConfig) -> bool:
    return is_same_fingerprint(
        compute_output_fingerprint(config), REFERENCE_FINGERPRINTS[get_family(config)]
    )


def check_output_fingerprint(name: str, config: ModelConfig, stored: Fingerprint | None) -> None:
    """Compare the code that saved `name` (`stored`, or None if stock) with the current code."""
    source = "gpt.py" if isinstance(config, GPTConfig) else "llama.py"
    if stored is None:
        if not is_reference_architecture(config):
            logger.warning(f"{source} is edited, so the stock model {name} will behave differently")
    elif is_reference_architecture(config):
        raise UserError(
            f"{name} was trained with an edited {source}, but this {source} is the stock "
            "architecture; restore the edit to open it"
        )
    elif not is_same_fingerprint(stored, compute_output_fingerprint(config)):
        logger.warning(f"{source} has been edited again since {name} was saved")
