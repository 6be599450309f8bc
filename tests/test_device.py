"""Device selection on machines that are mocked: unusable NVIDIA GPUs, and Apple GPUs."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.torch_version import TorchVersion

from helpers import QUICK_FLAGS, make_small_model
from pocketlm.device import DeviceConfig, select_device, select_device_config
from pocketlm.errors import UserError
from pocketlm.modeling.kernels import (
    attend_unfused,
    optimize_for_inference,
    select_attention_kernel,
)

CURRENT_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_gpu(monkeypatch):
    def mock_gpu(capability, architectures=CURRENT_BUILD, has_driver=True):
        monkeypatch.delenv("LOCAL_RANK", raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return mock_gpu


@pytest.mark.parametrize(
    ("capability", "architectures", "expected_dtype"),
    [
        ((7, 5), CURRENT_BUILD, torch.float16),  # T4
        ((8, 9), CURRENT_BUILD, torch.bfloat16),  # RTX 4090, which runs sm_86 binaries
        ((9, 0), CURRENT_BUILD, torch.bfloat16),
        ((13, 0), CURRENT_BUILD, torch.bfloat16),  # a later GPU, which compiles the PTX
        ((6, 1), ["sm_50", "sm_60", "sm_70"], torch.float16),
        ((9, 4), ["gfx90a", "gfx942"], torch.bfloat16),  # ROCm
    ],
)
def test_a_usable_gpu_is_selected(mock_gpu, capability, architectures, expected_dtype):
    mock_gpu(capability, architectures)
    expected = DeviceConfig(torch.device("cuda:0"), expected_dtype)
    assert select_device_config("auto", "auto") == expected


@pytest.mark.parametrize(
    ("gpu", "cause", "remedy"),
    [
        (dict(capability=(6, 1)), "compute capability 6.1", "an older CUDA"),  # GTX 1080
        (dict(capability=(7, 0)), "compute capability 7.0", "an older CUDA"),  # V100
        (dict(capability=(8, 6), has_driver=False), "NVIDIA driver", "update it"),
        (dict(capability=(12, 0), architectures=["sm_80", "sm_90"]), "12.0", "a newer CUDA"),
    ],
)
def test_an_unusable_gpu_falls_back_to_the_cpu_with_a_warning(mock_gpu, caplog, gpu, cause, remedy):
    mock_gpu(**gpu)
    assert select_device("auto") == torch.device("cpu")
    assert "Using the CPU" in caplog.text and cause in caplog.text and remedy in caplog.text
    with pytest.raises(UserError, match=f"--device cuda is not usable.*{cause}.*{remedy}"):
        select_device("cuda")


def test_scripts_run_with_an_unusable_gpu(run_script, trained_runs, text_file, mock_gpu):
    mock_gpu((8, 6), has_driver=False)
    result = run_script("sample", "--ckpt", trained_runs["llama"], "--max-new-tokens", 2)
    assert result.stderr.count("Using the CPU") == 1
    result = run_script("train", *QUICK_FLAGS, "--device", "auto", "--data", text_file)
    assert result.stderr.count("Using the CPU") == 1


def test_an_unknown_device_lists_the_available_ones(mock_gpu):
    mock_gpu((8, 0))
    with pytest.raises(UserError, match="choose from cuda:0, cpu"):
        select_device("cuda:1")


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("2.9.1", attend_unfused),
        ("2.12.1", attend_unfused),
        ("2.13.0", F.scaled_dot_product_attention),
    ],
)
def test_apple_gpus_use_fused_attention_only_where_it_is_correct(monkeypatch, version, expected):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert select_attention_kernel(DeviceConfig(torch.device("mps"), torch.float32)) is expected


def test_a_model_for_an_apple_gpu_never_calls_the_faulty_kernel(monkeypatch, architecture):
    model, tokens = make_small_model(architecture), torch.arange(24).view(2, 12)
    expected = model(tokens)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.0"))
    optimize_for_inference(model, DeviceConfig(torch.device("mps"), torch.float32))
    with torch.nn.attention.sdpa_kernel([]):  # disables every backend of the fused function
        assert_close(model(tokens), expected)
