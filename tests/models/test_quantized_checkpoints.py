"""Checkpoints that other libraries wrote and dequantized: see fixtures/quantized/make.py."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import Engine, Layout, Request
from affix.engine.errors import ModelError
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.formats import blocks
from support.kernels import use_path
from support.tiny_models import FIXTURES, reference_model, tiny_model

NAMES = sorted(path.parent.name for path in FIXTURES.glob("quantized/*/config.json"))
TOKENS = list(range(40, 60))


def checkpoint(name, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / name)
    return shutil.copytree(FIXTURES / "quantized" / name, folder, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("path", "dtype", "tolerance"),
    [("torch", "float32", 2e-3), ("native", "float32", 2e-3), ("native", "bfloat16", 0.08)],
)
@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_dequantized_weights(
    tmp_path, monkeypatch, caplog, name, path, dtype, tolerance
):
    library, folder = use_path(path, monkeypatch), checkpoint(name, tmp_path)
    with Engine(folder, dtype=dtype, device_cache=1 << 20) as engine:
        ours = engine.logits(Request(Layout.of_tokens(TOKENS[:-3])), [*TOKENS[-3:], 0])
    expected = torch.load(folder / "logits.pt")
    assert (ours - expected).norm() < tolerance * expected.norm()
    assert "WARNING" not in caplog.text
    # The others store a gate and its values in different ways.
    if name in ("awq", "gptq", "w4a16", "w8a8", "fp8"):
        assert isinstance(engine._executor._model, FastPathModel) == bool(library)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("name", ["w4a16", "w8a8", None])
def test_compressed_tensors_that_were_pruned_but_are_stored_dense(tmp_path, name, key):
    def write(layout):
        sparsity = {"format": layout, "global_sparsity": 0.5, "sparsity_structure": "2:4"}
        file.write_text(json.dumps(config | {key: stored | {"sparsity_config": sparsity}}))

    folder = checkpoint(name, tmp_path) if name else tmp_path / "floats"
    if not name:
        shutil.copytree(tiny_model("llama"), folder)
    asked = Request(Layout.of_tokens(TOKENS))
    expected = Engine(folder, device_cache=1 << 20).logits(asked)
    config = json.loads((file := folder / "config.json").read_text())
    stored = config.pop("quantization_config", {"quant_method": "compressed-tensors"})
    write("dense")
    assert torch.equal(Engine(folder, device_cache=1 << 20).logits(asked), expected)
    write("sparse-24-bitmask")
    with pytest.raises(ModelError, match="format 'sparse-24-bitmask' is not supported"):
        Engine(folder)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "w4a16", "w8a8"])
def test_large_matrices_convert_in_slices_to_the_same(tmp_path, monkeypatch, name):
    folder, asked = checkpoint(name, tmp_path), Request(Layout.of_tokens(TOKENS))
    whole = Engine(folder, device_cache=1 << 20).logits(asked)
    monkeypatch.setattr(
        blocks, "row_slices", lambda n, _: [slice(i, i + 8) for i in range(0, n, 8)]
    )
    assert torch.equal(Engine(folder, device_cache=1 << 20).logits(asked), whole)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "reason"),
    [
        ("awq", "qzeros", None, "lacks qzeros"),
        ("awq", "qweight", lambda t: t[1:], r"qweight is \[63, 8\]"),
        ("gptq", "scales", lambda t: t * torch.inf, "scales that aren't finite"),
        ("gptq", "qweight", lambda t: t[:6], "has 3 bits"),
        ("gptq-act-order", "g_idx", lambda t: t + 5, "groups aren't made of blocks"),
        ("w4a16", "weight_scale", lambda t: t[1:], r"scales is \[63, 2\]"),
        ("fp8", "weight_scale_inv", None, "lacks weight_scale"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, name, tensor, change, reason):
    file = checkpoint(name, tmp_path) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    old = tensors.pop(key := f"model.layers.0.self_attn.q_proj.{tensor}")
    save_file(tensors | ({key: change(old).contiguous()} if change else {}), file)
    with pytest.raises(ModelError, match=rf"layers\.0\.self_attn\.q_proj.*{reason}"):
        Engine(file.parent, device_cache=1 << 20)


def assert_like_twin(tmp_path, family, settings, quantize, caplog):
    """`quantize` gives what is stored in a tensor's place, and what that stands for."""
    folder, twin = (shutil.copytree(tiny_model(family), tmp_path / name) for name in "ab")
    stored, widened = {}, {}
    for name, tensor in load_file(tiny_model(family) / "model.safetensors").items():
        own, widened[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= own
    save_file(stored, folder / "model.safetensors")
    save_file(widened, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with Engine(folder, dtype="float32", device_cache=1 << 20) as engine:
        ours = engine.logits(Request(Layout.of_tokens(TOKENS[:-3])), [*TOKENS[-3:], 0])
    expected = reference_model(twin)(torch.tensor([TOKENS])).logits[0, -4:]
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert "WARNING" not in caplog.text
    return engine


@pytest.mark.parametrize("path", ["torch", "native"])
def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, monkeypatch, caplog, path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        pairs = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
        scales[:, 0] = 0  # As for a block of zeros.
        weights = convert_moe_packed_tensors(pairs, scales, dtype=torch.float32)
        return {f"{name}_blocks": pairs, f"{name}_scales": scales}, weights.contiguous()

    library, generator = use_path(path, monkeypatch), torch.Generator().manual_seed(0)
    engine = assert_like_twin(tmp_path, "gpt_oss", {"quant_method": "mxfp4"}, quantize, caplog)
    assert engine.info.quantization == "MXFP4"
    if library:
        experts = engine._executor._model.weights.layers[0].mixture.up.structs
        assert all(expert.codebook for expert in experts)


def test_deepseeks_fp8_blocks_may_overhang_a_matrix(tmp_path, caplog):
    def quantize(name, tensor):
        if "_proj" not in name:
            return None
        rows, columns = tensor.shape
        scales = torch.rand(-(-rows // 32), -(-columns // 32), generator=generator) + 0.5
        spread = torch.kron(scales, torch.ones(32, 32))[:rows, :columns]
        codes = (tensor / spread).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread

    generator = torch.Generator().manual_seed(0)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    assert_like_twin(tmp_path, "deepseek_v3", settings, quantize, caplog)
