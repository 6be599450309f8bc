"""Device selection on machines that are mocked: unusable NVIDIA GPUs, and Apple GPUs."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.torch_version import TorchVersion

from helpers import QUICK_FLAGS, make_small_model
from pocketlm import device
from pocketlm.device import DeviceConfig, select_device, select_device_config
from pocketlm.errors import UserError
from pocketlm.modeling.kernels import (
    attend_unfused,
    optimize_for_inference,
    select_attention_kernel,
)


@pytest.fixture
def mock_gpu(monkeypatch):
    def mock_gpu(capability, error=None):
        def create_ones(*size, device="cpu", original=torch.ones, **options):
            if error and torch.device(device).type == "cuda":
                raise RuntimeError(error)
            return original(*size, **options)

        for name in "LOCAL_RANK", "POCKETLM_DEVICE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch, "ones", create_ones)

    return mock_gpu


@pytest.mark.parametrize(
    ("capability", "expected_dtype"), [((7, 5), torch.float16), ((8, 9), torch.bfloat16)]
)
def test_a_usable_gpu_is_selected(mock_gpu, capability, expected_dtype):
    mock_gpu(capability)
    expected = DeviceConfig(torch.device("cuda:0"), expected_dtype)
    assert select_device_config("auto", "auto") == expected


def test_the_environment_replaces_only_the_automatic_device(mock_gpu, monkeypatch):
    mock_gpu((8, 9))
    monkeypatch.setenv("POCKETLM_DEVICE", "cpu")
    assert [select_device(name).type for name in ("auto", "cuda")] == ["cpu", "cuda"]


@pytest.mark.parametrize("cause", ["The NVIDIA driver is too old", "no kernel image is available"])
def test_an_unusable_gpu_falls_back_to_the_cpu_with_a_warning(mock_gpu, caplog, cause):
    mock_gpu((6, 1), f"{cause}\nFor debugging consider ...")
    assert select_device("auto") == torch.device("cpu")
    assert f"Using the CPU: {cause}; update the NVIDIA driver" in caplog.text
    with pytest.raises(UserError, match=f"--device cuda is not usable: {cause}.*install"):
        select_device("cuda")


def test_scripts_run_with_an_unusable_gpu(run_script, trained_runs, text_file, mock_gpu):
    mock_gpu((8, 6), "The NVIDIA driver is too old")
    result = run_script("sample", "--ckpt", trained_runs["llama"], "--max-new-tokens", 2)
    assert result.stderr.count("Using the CPU") == 1
    result = run_script("train", *QUICK_FLAGS, "--device", "auto", "--data", text_file)
    assert result.stderr.count("Using the CPU") == 1


def test_compilation_is_not_attempted_without_pythons_headers(mock_gpu, monkeypatch):
    mock_gpu((8, 6))
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    monkeypatch.setattr(device, "find_spec", lambda name: name)
    monkeypatch.setattr(device.sysconfig, "get_path", lambda name: ".")
    assert not device.should_compile(None, torch.device("cuda"), flops=1e20)
    with pytest.raises(UserError, match="Python.h"):
        device.should_compile(True, torch.device("cuda"))
    Path("Python.h").touch()
    assert device.should_compile(None, torch.device("cuda"), flops=1e20)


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
