"""Detect whether a model file has been edited to compute another function.

An output fingerprint is a few logits of a miniature model whose weights follow a formula, and the
size of its state dict. Comments and refactoring leave it unchanged. A reference architecture has
the recorded fingerprint. docs/editing.md lists the edits that a fingerprint cannot detect.
"""

import math
import zlib
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from pocketlm.errors import UserError
from pocketlm.modeling import ModelConfig, build_model, get_family, get_model_name
from pocketlm.progress import logger

Fingerprint = list[float]

PROBE_LENGTH = 520  # tokens
PROBE_CONTEXT = 4104  # the last token takes the last position, to reveal a wide sliding window
PROBE_CONFIG: dict[str, Any] = dict(vocab_size=16, context=PROBE_CONTEXT, layers=4, width=16)
PROBE_CONFIG |= dict(heads=2, kv_heads=1, head_size=8, mlp_width=32, dropout=0.0)
# With this base the RoPE frequencies are powers of two, which no processor rounds differently.
PROBE_CONFIG |= dict(norm_epsilon=0.01, rope_base=4096.0, rope_scaling=None)
WEIGHT_VALUES = np.sin(0.7 * np.arange(2000) ** 2)
TOLERANCE = 1e-3
REFERENCE_FINGERPRINTS: dict[tuple[str, bool], Fingerprint] = {  # by family and tied_head
    ("llama", False):
        [-14.1977, -4.7261, 3.2696, -9.3789, 3.1173, 2.7745, -7.666, -5.4833, 9.6506, 9872],
    ("qwen2", False):
        [-15.3568, -1.8684, -1.7665, -11.6675, -9.6492, -1.2123, -10.2123, -10.2067, 0.4644, 10000],
    ("qwen3", False):
        [-13.9908, -4.4371, 5.191, -8.2406, -4.2825, -4.8349, -7.7669, -7.8849, 5.8521, 9936],
    ("gpt2", False):
        [10.7686, 13.4032, -3.495, 9.4297, 13.6892, -4.0561, 8.3069, 13.5767, -4.5391, 75104],
    ("llama", True):
        [17.3103, 3.7111, -2.8055, 2.4, -0.3996, -3.8125, 3.591, 4.9389, 3.2684, 9872],
    ("qwen2", True):
        [9.4513, 7.9348, 10.5921, 4.847, 5.4976, 14.4854, 3.9488, 5.8123, 15.3061, 10000],
    ("qwen3", True):
        [17.1159, 4.1897, -1.7878, 4.4145, -4.4224, -8.4894, 1.2117, 5.0621, 3.2935, 9936],
    ("gpt2", True):
        [-7.245, -10.8993, -2.7732, -6.3833, -11.1998, -3.62, -5.6146, -10.7943, -3.9073, 75104],
}  # fmt: skip
fingerprint_cache: dict[str, Fingerprint] = {}


@torch.no_grad()
def run_probe(config: ModelConfig) -> Fingerprint:
    torch.default_generator.manual_seed(0)  # for edited code that draws random numbers
    model = build_model(config).eval()
    for name, weight in model.named_parameters():  # all of them, as some are initialized to zero
        scale = 4.0 if name == "lm_head.weight" else 0.5 if weight.dim() > 1 else 1.0
        if config.tied_head and name in ("norm.weight", "ln_f.weight"):
            scale = 8.0  # the logits are then as large as with an untied head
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
            except Exception:  # edited code may reject so small a shape
                fingerprint_cache[key] = []
    return fingerprint_cache[key]


def is_same_fingerprint(first: Fingerprint, second: Fingerprint) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(*p, abs_tol=TOLERANCE) for p in pairs)


def is_reference_architecture(config: ModelConfig) -> bool:
    expected = REFERENCE_FINGERPRINTS.get((get_family(config), config.tied_head))
    return bool(expected and is_same_fingerprint(compute_output_fingerprint(config), expected))


def check_output_fingerprint(name: str, config: ModelConfig, stored: Fingerprint | None) -> None:
    """Compare the code that saved `name` with the current code. A reference model stores None."""
    source = f"{get_model_name(config)}.py"
    if stored is None:
        if not is_reference_architecture(config):
            logger.warning(f"{source} is edited, so the stock model {name} will behave differently")
        return
    configs = config, replace(config, tied_head=False)  # formats 1 and 2 always probed untied
    if any(is_same_fingerprint(stored, compute_output_fingerprint(c)) for c in configs):
        return
    if is_reference_architecture(config):
        raise UserError(
            f"{name} was trained with an edited {source}, but this {source} is the stock "
            "architecture; restore the edit to open it"
        )
    logger.warning(f"{source} has been edited again since {name} was saved")
