"""AdamW and Muon, with the interface of torch.optim.

AdamW: Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".
Muon: Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks".
They are written out to be read, and because importing torch.optim adds a second to every start.
The learning rate and the step count are tensors, so that a CUDA graph can replay a step.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pocketlm.modeling import Model
from pocketlm.modeling.fingerprint import is_reference_architecture
from pocketlm.training.config import LoopSettings

Group = dict[str, Any]
STORED_KEYS = {"exp_avg": "mean", "exp_avg_sq": "square"}  # their names in resume.safetensors


def group_parameters(model: Model, settings: LoopSettings, dtype: torch.dtype) -> list[Group]:
    """Return parameter groups for any optimizer. Those that Muon updates have one shape each."""
    lr_scales: dict[Tensor, float] = dict.fromkeys(
        model.lm_head.parameters(), settings.head_lr_scale
    )
    lr_scales[model.get_input_embedding().weight] = settings.embedding_lr_scale  # also if tied
    block_weights = set(model.get_blocks().parameters())
    groups: dict[Any, list[Tensor]] = defaultdict(list)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        use_muon = settings.optimizer == "muon" and weight in block_weights and weight.dim() == 2
        # Biases and the gains of norms do not decay.
        groups[lr_scales.get(weight, 1.0), weight.dim() == 2, use_muon and weight.shape] += [weight]
    return [
        {
            "params": weights,
            "lr_scale": lr_scale,
            # A step decays by lr × weight_decay, which should not depend on `lr_scale`.
            "weight_decay": settings.weight_decay / lr_scale if is_matrix and lr_scale else 0.0,
            "newton_schulz_steps": settings.newton_schulz_steps if muon_shape else 0,
            "muon_dtype": dtype if dtype == torch.bfloat16 else torch.float32,
        }
        for (lr_scale, is_matrix, muon_shape), weights in groups.items()
    ]


class MuonAdamW:
    """Muon for each group that has `newton_schulz_steps`, and AdamW for the others."""

    def __init__(self, groups: list[Group], lr: float, betas: tuple[float, float]) -> None:
        self.param_groups: list[Group] = [{"lr": lr, "betas": betas} | group for group in groups]
        self.step_count = torch.tensor(0, device=groups[0]["params"][0].device)
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in groups:
            keys = ["exp_avg"] if group["newton_schulz_steps"] else ["exp_avg", "exp_avg_sq"]
            for weight in group["params"]:
                moments = {key: torch.zeros_like(weight) for key in keys}
                self.state[weight] = {"step": self.step_count} | moments

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim, an index stands for each weight."""
        indices = {weight: index for index, weight in enumerate(self.state)}
        groups = [g | {"params": [indices[w] for w in g["params"]]} for g in self.param_groups]
        return {"state": dict(enumerate(self.state.values())), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, state in enumerate(self.state.values()):
            for key, tensor in state.items():
                tensor.copy_(state_dict["state"][index][key])

    @torch.no_grad()
    def step(self) -> None:
        self.step_count += 1
        for group in self.param_groups:
            weights = group["params"]  # the `_foreach_` operations take lists of tensors
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            exp_avgs = [self.state[weight]["exp_avg"] for weight in weights]
            torch._foreach_lerp_(exp_avgs, gradients, 1 - group["betas"][0])  # the momentum
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            update = self.update_muon if group["newton_schulz_steps"] else self.update_adamw
            update(group, gradients, exp_avgs)

    def update_adamw(self, group: Group, gradients: list[Tensor], exp_avgs: list[Tensor]) -> None:
        """weight -= lr × exp_avg / (√exp_avg_sq + ε), with both moments bias-corrected."""
        (beta1, beta2), weights = group["betas"], group["params"]
        exp_avg_sqs = [self.state[weight]["exp_avg_sq"] for weight in weights]
        torch._foreach_mul_(exp_avg_sqs, beta2)
        torch._foreach_addcmul_(exp_avg_sqs, gradients, gradients, 1 - beta2)
        # The moments start at zero. Bias correction divides each by 1 - beta**step.
        denominators = torch._foreach_sqrt(exp_avg_sqs)
        torch._foreach_div_(denominators, (1 - beta2**self.step_count).sqrt())
        torch._foreach_add_(denominators, 1e-8)
        torch._foreach_mul_(denominators, (1 - beta1**self.step_count) / group["lr"])
        torch._foreach_addcdiv_(weights, exp_avgs, denominators, -1)

    def update_muon(self, group: Group, gradients: list[Tensor], exp_avgs: list[Tensor]) -> None:
        """Update each matrix by its orthogonalized momentum, whose singular values are all 1."""
        weights = group["params"]
        nesterov = torch.stack(torch._foreach_lerp(gradients, exp_avgs, group["betas"][0]))
        updates = orthogonalize(nesterov.to(group["muon_dtype"]), group["newton_schulz_steps"])
        # This scale matches the RMS of an AdamW update, so that one learning rate serves both.
        step_size = group["lr"] * (0.2 * math.sqrt(max(weights[0].shape)))
        updates = updates.to(weights[0].dtype, memory_format=torch.contiguous_format) * step_size
        torch._foreach_sub_(weights, updates.contiguous().unbind())


def orthogonalize(matrices: Tensor, iteration_count: int = 5) -> Tensor:
    """Move the singular values of each matrix (N, rows, columns) towards 1, without an SVD."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix is smaller for a wide matrix
        return orthogonalize(matrices.mT.contiguous(), iteration_count).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now all are below 1
    a, b, c = 3.4445, -4.7750, 2.0315
    for _ in range(iteration_count):  # Newton-Schulz maps a singular value s to a·s + b·s³ + c·s⁵
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices


def get_trained_tensors(model: Model) -> dict[str, Tensor]:
    """Return the trainable weights, and any buffers that an edit added, by their stored keys."""
    weights = {f"weight.{name}": w for name, w in model.named_parameters() if w.requires_grad}
    buffers = () if is_reference_architecture(model.config) else model.named_buffers()
    return {**weights, **{f"buffer.{name}": buffer for name, buffer in buffers}}


def get_weight_names(optimizer: Any, model: Model) -> list[str]:
    """Return the name that each index in the optimizer's state dict stands for."""
    names = {weight: name for name, weight in model.named_parameters()}
    return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def flatten_state(optimizer: Any, model: Model) -> dict[str, Tensor]:
    """Return any optimizer's state as KEY.WEIGHT_NAME. Their common `step` is `updates`."""
    names = get_weight_names(optimizer, model)
    tensors: dict[str, Tensor] = {}
    for index, state in optimizer.state_dict()["state"].items():
        for key, tensor in state.items():
            if key != "step" or tensors.setdefault("updates", tensor) != tensor:
                tensors[f"{STORED_KEYS.get(key, key)}.{names[index]}"] = tensor
    return tensors


def restore_state(optimizer: Any, model: Model, tensors: dict[str, Tensor]) -> None:
    indices = {name: index for index, name in enumerate(get_weight_names(optimizer, model))}
    keys = {stored_key: key for key, stored_key in STORED_KEYS.items()}
    updates = tensors.pop("updates", torch.zeros(()))
    states: dict[int, dict[str, Tensor]] = defaultdict(lambda: {"step": updates.clone()})
    for stored_name, tensor in tensors.items():
        key, _, name = stored_name.partition(".")
        states[indices[name]][keys.get(key, key)] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(states)})
