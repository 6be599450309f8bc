"""The optimizer, the learning rate schedule and the loss, against torch's own."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from helpers import compute_token_losses, make_small_model
from pocketlm.data.batch import IGNORE_INDEX, Batch
from pocketlm.modeling.kernels import PaddedHead
from pocketlm.training.config import LoopSettings
from pocketlm.training.losses import ChunkedCrossEntropy
from pocketlm.training.optim import MuonAdamW, group_parameters, orthogonalize
from train import get_lr


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.5, 0.999)])
def test_steps_equal_torch_optim_with_no_decay_on_norms_or_biases(architecture, kind, betas):
    model = make_small_model(architecture)
    reference = deepcopy(model)
    settings = LoopSettings(optimizer=kind, weight_decay=0.5, beta1=betas[0], beta2=betas[1])
    optimizer = MuonAdamW(group_parameters(model, settings, torch.float32), 0.01, betas)
    weights = dict(reference.named_parameters())
    muon_names = [name for name in weights if name.startswith(("h.", "layers.")) and kind == "muon"]
    matrices = [weights.pop(name) for name in muon_names if weights[name].dim() == 2]
    groups = [{"params": [w], "weight_decay": 0.5 * (w.dim() == 2)} for w in weights.values()]
    oracles = [torch.optim.AdamW(groups, lr=0.01, betas=betas)]
    if matrices:
        muon = torch.optim.Muon(matrices, 0.01, 0.5, betas[0], adjust_lr_fn="match_rms_adamw")
        oracles.append(muon)
    for _ in range(4):
        for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        optimizer.step()
        for oracle in oracles:
            oracle.step()
    tolerance = 6e-4 if matrices else 1e-6  # torch's Muon works in bfloat16
    assert_close(model.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalize_brings_singular_values_near_one(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(shape) * 100))
    assert values.min() > 0.6 and values.max() < 1.25
    assert not orthogonalize(torch.zeros(shape)).any()


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (1, 1), (10, 10), (5, 50), (100, 10)])
def test_the_lr_is_positive_and_never_rises_after_warmup(schedule, steps, warmup):
    settings = LoopSettings(steps=steps, warmup=warmup, schedule=schedule, lr=1.0)
    lrs = [get_lr(step, settings) for step in range(steps)]
    assert min(lrs) > 0 and max(lrs) <= 1
    assert lrs[:warmup] == sorted(lrs[:warmup])
    assert lrs[warmup:] == sorted(lrs[warmup:], reverse=True)
    assert steps < 100 or (max(lrs) == 1 and lrs[-1] < 0.02)


def test_the_cosine_schedule_with_a_minimum_equals_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    oracle = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1)
    settings = LoopSettings(steps=20, schedule="cosine", lr=1.0, min_lr=0.1)
    for step in range(20):
        assert [get_lr(step, settings)] == pytest.approx(oracle.get_last_lr())
        optimizer.step()
        oracle.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(7, 11), (20, 2**16)], ids=["1 chunk", "3 chunks"])
def test_chunked_cross_entropy_equals_torchs(dtype, smoothing, shape):
    torch.manual_seed(0)
    logits = (3 * torch.randn(shape)).to(dtype).requires_grad_()
    targets, grad_output = torch.randint(shape[1], shape[:1]), torch.randn(shape[0])
    targets[1::3] = IGNORE_INDEX
    actual = ChunkedCrossEntropy.apply(logits, targets, smoothing, 8)
    options = dict(reduction="none", label_smoothing=smoothing)
    expected = F.cross_entropy(logits.double(), targets, **options).float()
    is_bfloat16 = dtype == torch.bfloat16  # in which the smoothing terms are rounded separately
    assert_close(actual, expected, atol=1e-3 if is_bfloat16 and smoothing else 1e-5, rtol=1e-6)
    gradients = (torch.autograd.grad(x, logits, grad_output) for x in (actual, expected))
    assert_close(*gradients, **(dict(atol=2e-4, rtol=2**-6) if is_bfloat16 else {}))


@pytest.mark.parametrize("tied_head", [True, False])
def test_a_padded_head_keeps_the_loss_and_the_gradients(architecture, tied_head):
    model = make_small_model(architecture, vocab_size=70, tied_head=tied_head).train()
    batch = Batch(*torch.randint(70, (2, 3, 16)))
    weights = list(model.parameters())
    expected = compute_token_losses(model, batch)
    model.set_submodule("lm_head", PaddedHead(model.lm_head))
    logits = model(batch.tokens)
    actual = compute_token_losses(model, batch)
    assert logits.shape[-1] == 128 and model.eval()(batch.tokens).shape[-1] == 70
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(losses.mean(), weights) for losses in (actual, expected)))
