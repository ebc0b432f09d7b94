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
from support.tiny_models import FIXTURES, tiny_model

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
