import ast
import math
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import pocketlm
from helpers import CPU_FLOAT32, ROOT, create_settings, load_checkpoint, make_small_model
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_for_inference, save_model
from pocketlm.device import DeviceConfig
from pocketlm.llama import eager_rms_norm
from pocketlm.modeling import count_parameters, kernels, quantization
from pocketlm.training.presets import init_model

TOKENS = torch.randint(64, (3, 12), generator=torch.Generator().manual_seed(0))
CPU_BFLOAT16 = DeviceConfig(torch.device("cpu"), torch.bfloat16)
# Each is plain torch code, so a CPU can check it.
ATTENTION_KERNELS = [
    kernels.attend_unfused,
    kernels.attend_cpu,
    kernels.attend_cuda,
    kernels.attend_cudnn,
]


def make_model_with_attention(architecture, is_fused):
    model = make_small_model(architecture)
    if not is_fused:
        kernels.set_attention_kernel(model, import_module(architecture).eager_attention)
    return model


@pytest.fixture
def amd_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "is_amd_cpu", lambda: True)
    monkeypatch.setattr(kernels, "has_avx512", lambda: True)


@pytest.mark.parametrize("is_fused", [True, False])
def test_no_position_attends_to_a_later_one(architecture, is_fused):
    model = make_model_with_attention(architecture, is_fused)
    for index in range(1, 12):
        changed = TOKENS.clone()
        changed[:, index] = (changed[:, index] + 1) % 64
        before, after = model(TOKENS), model(changed)
        assert torch.equal(before[:, :index], after[:, :index])
        assert (before != after)[:, index:].any(dim=-1).all()


@pytest.mark.parametrize("has_mask", [True, False])
def test_eager_attention_equals_the_fused_kernel(architecture, has_mask):
    torch.manual_seed(0)
    mask = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool) if has_mask else None
    results = []
    for is_fused in True, False:
        model = make_model_with_attention(architecture, is_fused)
        logits = model(TOKENS, mask=mask)
        results.append([logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])])
    assert_close(*results, atol=1e-5, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [True, False])
def test_chunks_through_the_kv_cache_equal_one_forward_pass(architecture, is_fused):
    model = make_model_with_attention(architecture, is_fused)
    cache = model.new_cache(3, 20)
    chunks = [
        model(TOKENS[:, positions], positions[None], cache=cache)
        for positions in torch.arange(12).split([5, 1, 4, 2])
    ]
    assert_close(torch.cat(chunks, dim=1), model(TOKENS), atol=1e-5, rtol=1e-4)


def make_attention_masks(query_count, key_count):
    """Yield keywords for each kind of mask that an edited model may pass."""
    distance = torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)
    windows = torch.stack([(distance >= 0) & (distance < width) for width in (9, 30)])
    alibi = -0.1 * torch.arange(1, 5)[:, None, None] * distance  # (H, T, S)
    yield {"attn_mask": windows[:, None]}
    yield {"attn_mask": windows[0]}
    yield {"attn_mask": windows.repeat(2, 1, 1)[None]}  # one per head
    yield {"attn_mask": alibi.masked_fill(distance < 0, -math.inf)[None]}
    yield {"attn_mask": alibi[:1].masked_fill(distance < 0, -math.inf)[None]}
    yield {"attn_mask": torch.arange(key_count)[None, None, None] > 3}  # a padding mask
    yield {"attn_mask": None}
    yield {"attn_mask": None, "is_causal": True}


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 40), (50, 50), (300, 300), (300, 410)])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("scale", [None, 0.2])
def test_attention_kernels_equal_torchs(query_count, key_count, kv_heads, scale):
    torch.manual_seed(0)
    query = torch.randn(2, query_count, 4, 8).transpose(1, 2)
    key, value = torch.randn(2, 2, kv_heads, key_count, 8)
    for options in make_attention_masks(query_count, key_count):
        options |= {"scale": scale, "enable_gqa": True}
        expected = F.scaled_dot_product_attention(query, key, value, **options)
        for kernel in ATTENTION_KERNELS:
            assert_close(kernel(query, key, value, **options), expected)


@pytest.mark.parametrize("length", [1, 20, 150])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_the_bfloat16_kernel_equals_torchs_in_bfloat16(length, kv_heads):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, length, 8), torch.randn(2, 2, kv_heads, 150, 8)
    inputs = [tensor.bfloat16() for tensor in (query, key, value)]
    options = next(make_attention_masks(length, 150)) | {"scale": 0.2, "enable_gqa": True}
    expected = F.scaled_dot_product_attention(*(tensor.float() for tensor in inputs), **options)
    actual = kernels.attend_cpu(*inputs, **options)
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("kernel", ATTENTION_KERNELS)
def test_attention_kernels_have_torchs_gradients(kernel):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 140, 8, requires_grad=True) for heads in (4, 2, 2)]
    gradients = [
        torch.autograd.grad(
            function(*inputs, None, is_causal=True, scale=0.2, enable_gqa=True).square().sum(),
            inputs,
        )
        for function in (kernel, F.scaled_dot_product_attention)
    ]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_packed_attention_equals_a_block_diagonal_mask():
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 4, 5, 8), torch.randn(2, 1, 2, 5, 8)
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(2, 2)).tril().bool()
    packing = torch.tensor([[0, 1, 2], [3, 4, 4]]), torch.arange(5)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=1.0, enable_gqa=True)
    actual = kernels.attend_packed(query, key, value, packing, scale=1.0, enable_gqa=True)
    assert_close(actual, expected)


@pytest.mark.parametrize("size", [512, 29 * 17, 499], ids=["round", "odd", "prime"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (2, 40)])
def test_each_branch_of_amd_linear_equals_nn_linear(size, shape, amd_cpu):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(320, size), torch.randn(*shape, 320)
    assert_close(kernels.AMDLinear(layer)(inputs), layer(inputs))


def make_quantized_layer(class_name, in_features, has_bias):
    if class_name in ("Float16Linear", "GroupedInt8Linear"):
        if not quantization.has_fbgemm(CPU_FLOAT32):
            pytest.skip("needs FBGEMM, which only x86 builds of torch have")
    torch.manual_seed(0)
    weight, bias = torch.randn(70, in_features) / 8, torch.randn(70) if has_bias else None
    return getattr(quantization, class_name)(weight, bias), weight, bias


QUANTIZATION_ERRORS = {  # the bound on each layer's relative error in its weights
    "Float16Linear": 0.0003,
    "Int8Linear": 0.008,
    "GroupedInt8Linear": 0.008,
    "NF4Linear": 0.1,
}


@torch.no_grad()
@pytest.mark.parametrize("class_name", QUANTIZATION_ERRORS)
@pytest.mark.parametrize(("in_features", "has_bias"), [(64, True), (50, False)])
def test_a_quantized_layer_equals_nn_linear_with_its_weights(class_name, in_features, has_bias):
    layer, weight, bias = make_quantized_layer(class_name, in_features, has_bias)
    assert (layer.weight - weight).norm() / weight.norm() < QUANTIZATION_ERRORS[class_name]
    assert torch.equal(layer.state_dict()["weight"], layer.weight)
    tolerance = 0.04 if class_name == "Int8Linear" else 1e-4  # Int8Linear uses bfloat16
    for shape in (5,), (1, 1), (2, 3), (2, 40):
        inputs = torch.randn(*shape, in_features)
        assert_close(layer(inputs), F.linear(inputs, layer.weight, bias), atol=tolerance, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("class_name", QUANTIZATION_ERRORS)
def test_a_quantized_layer_accepts_an_empty_batch(class_name):
    layer, _, _ = make_quantized_layer(class_name, 64, has_bias=True)
    assert layer(torch.zeros(0, 64)).shape == (0, 70)


def test_nf4_backpropagates_to_its_inputs():
    layer, _, bias = make_quantized_layer("NF4Linear", 64, has_bias=True)
    inputs = torch.randn(3, 64, requires_grad=True)
    outputs = layer(inputs), F.linear(inputs, layer.weight, bias)
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize("class_name", ["Float16Linear", "Int8Linear", "GroupedInt8Linear"])
@pytest.mark.parametrize("row_count", [1, 40])
def test_a_backward_pass_through_an_inference_layer_is_an_error(class_name, row_count):
    layer, _, _ = make_quantized_layer(class_name, 64, has_bias=True)
    inputs = torch.randn(row_count, 64, requires_grad=True)
    assert torch.equal(outputs := layer(inputs), layer(inputs.detach()))
    with pytest.raises(pocketlm.UserError, match="no gradient"):
        outputs.sum().backward()


def test_int8_needs_bfloat16_only_on_a_cpu():
    layer = quantization.Int8Linear(torch.empty(70, 64, device="meta", dtype=torch.bfloat16), None)
    assert {buffer.dtype for buffer in layer.buffers()} == {torch.int8, torch.float32}


def test_eager_rms_norm_equals_the_fused_kernel():
    model, results = make_small_model("llama", qk_norm=True), []
    for kernel in torch.rms_norm, eager_rms_norm:
        kernels.set_kernel(model, "norm_kernel", torch.rms_norm, kernel)
        logits = model(TOKENS)
        results.append([logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])])
    assert model.norm.norm_kernel is eager_rms_norm
    assert_close(*results, atol=1e-5, rtol=1e-4)
    inputs = torch.full((2, 8), 1000.0).half(), (8,), torch.ones(8).half(), 1e-5
    assert_close(eager_rms_norm(*inputs), torch.rms_norm(*inputs))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_compiled_decoding_equals_eager_decoding(
    trained_runs, architecture, quantize, dtype, monkeypatch
):
    """The eager backend traces the same graph as inductor, without the C++ compilation."""
    monkeypatch.setattr("pocketlm.checkpoint.model.MIN_FLOAT16_SIZE", 0)
    monkeypatch.setattr("pocketlm.device.find_missing_compiler", lambda device: None)

    def compile_module(module, options, original=nn.Module.compile):
        # Dynamo skips a bare nn.Linear, such as the head, and then `fullgraph` is an error.
        original(module, backend="eager", fullgraph=type(module) is not nn.Linear)

    monkeypatch.setattr(nn.Module, "compile", compile_module)
    torch.compiler.reset()
    options = dict(ckpt=trained_runs[architecture], device="cpu", quantize=quantize, dtype=dtype)
    texts = [
        pocketlm.load_model(**options, compile=compile).generate(
            "The cat", temperature=0, max_new_tokens=6
        )
        for compile in (False, True)
    ]
    assert texts[0] == texts[1] != ""


@torch.no_grad()
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_optimizing_for_inference_keeps_the_logits(trained_runs, architecture, quantize, amd_cpu):
    model, _ = load_checkpoint(trained_runs[architecture], quantization=quantize)
    batches = [TOKENS[:1, :1], TOKENS.repeat(3, 1)]
    expected = [model(tokens) for tokens in batches]
    kernels.optimize_for_inference(model, CPU_FLOAT32)
    assert_close([model(tokens) for tokens in batches], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [("auto", None, 0.001), ("float32", None, 1e-6), ("float32", "int8", 0.02),
     ("bfloat16", None, 0.02), ("bfloat16", "int8", 0.03)],
)  # fmt: skip
def test_a_model_prepared_for_inference_saves_correctly(
    trained_runs, architecture, dtype, quantize, tolerance, amd_cpu, monkeypatch, tmp_path
):
    monkeypatch.setattr("pocketlm.device.has_native_bfloat16", lambda: False)
    monkeypatch.setattr("pocketlm.checkpoint.model.MIN_FLOAT16_SIZE", 0)
    original, tokenizer = load_checkpoint(trained_runs[architecture])
    checkpoint = open_checkpoint(str(trained_runs[architecture]))
    prepared, _ = load_for_inference(checkpoint, "cpu", dtype, quantize, True)
    save_model(tmp_path, prepared, tokenizer)
    reloaded, _ = load_checkpoint(tmp_path)
    assert reloaded.config == original.config
    assert count_parameters(reloaded) == count_parameters(original)
    tokens = torch.tensor([tokenizer.encode("The cat sees the dog.\n" * 3)])
    actual, expected = (model(tokens).softmax(-1) for model in (reloaded, original))
    assert_close(actual, expected, atol=tolerance, rtol=0)
    assert_close(
        reloaded(tokens).mean(), original(tokens).mean(), atol=0.01, rtol=0
    )  # not centered


@pytest.mark.parametrize("device_config", [CPU_FLOAT32, CPU_BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "optimize",
    [kernels.optimize_for_inference, partial(kernels.optimize_for_training, is_compiled=False)],
    ids=["inference", "training"],
)
def test_optimizations_do_not_replace_edited_layers(optimize, device_config, amd_cpu):
    class DoubledLinear(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = make_small_model("llama")
    first, second = (block.self_attn for block in model.layers)
    first.attention_kernel = kernel = partial(F.scaled_dot_product_attention, scale=1.0)
    first.q_proj = subclass_layer = DoubledLinear(32, 32)
    (hooked_layer := first.k_proj).register_forward_hook(lambda _, inputs, outputs: -outputs)
    second.v_proj.weight = second.k_proj.weight
    expected, names = model(TOKENS), list(model.state_dict())

    optimize(model, device_config)
    assert first.attention_kernel is kernel
    assert first.q_proj is subclass_layer and first.k_proj is hooked_layer
    assert second.attention_kernel is not F.scaled_dot_product_attention
    assert second.v_proj.weight is second.k_proj.weight
    assert list(model.state_dict()) == names
    assert not any("forward" in vars(layer) for layer in model.modules())
    assert_close(model(TOKENS), expected, atol=1e-5, rtol=1e-4)


def test_predict_at_selects_positions(architecture):
    model, indices = make_small_model(architecture), torch.tensor([7, 2])
    assert_close(model(TOKENS, predict_at=indices), model(TOKENS)[:, indices])


def test_dropout_acts_only_in_training(architecture):
    model = make_small_model(architecture, dropout=0.5)
    assert torch.equal(model(TOKENS), model(TOKENS))
    assert not torch.equal(model.train()(TOKENS), model(TOKENS))


def test_fast_dropout_drops_the_right_fraction_and_keeps_the_mean():
    torch.manual_seed(0)
    outputs = kernels.FastDropout(0.1)(torch.ones(999, 501))
    assert (outputs == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert outputs.mean() == pytest.approx(1, abs=0.002)


def test_training_kernels_and_activation_checkpointing_keep_the_gradients(architecture, amd_cpu):
    def compute_gradients(dropout, is_optimized, use_checkpointing=False):
        model = make_small_model(architecture, dropout=dropout).train()
        if is_optimized:
            kernels.optimize_for_training(model, CPU_FLOAT32, is_compiled=False)
        model.activation_checkpointing = use_checkpointing
        torch.manual_seed(1)
        loss = model(TOKENS.repeat(8, 1)).square().mean()
        return torch.autograd.grad(loss, [*model.parameters()])

    assert_close(compute_gradients(0, True), compute_gradients(0, False))
    assert_close(compute_gradients(0.2, True, True), compute_gradients(0.2, True))


@pytest.mark.parametrize(
    ("arguments", "tokenizer_size", "expected"),
    [
        ({"config": "tiny"}, 2048, 852_608),
        ({"config": "gpt-7m"}, 10000, 7_364_608),
        ({"config": "gpt2"}, 50257, 124_439_808),
        ({"config": "llama-215m"}, 6144, 215_127_040),
        ({"layers": 4, "width": 128, "mlp_width": 352, "tied_head": True}, 513, 869_632),
    ],
)
def test_parameter_counts(arguments, tokenizer_size, expected):
    with torch.device("meta"):
        model = init_model(create_settings(**arguments), tokenizer_size)
    assert sum(weight.numel() for weight in model.parameters()) == expected


def test_model_files_import_nothing_but_torch_and_the_standard_library(architecture):
    nodes = list(ast.walk(ast.parse((ROOT / f"{architecture}.py").read_text(encoding="utf-8"))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    packages = {module.partition(".")[0] for module in modules}
    assert packages == {"math", "dataclasses", "functools", "torch"}
