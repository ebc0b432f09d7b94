"""The C pass takes only what it declares. The Python pass runs the rest on the same kernels."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read
from affix.engine.models import loading, native_layers, ops
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.formats.interface import WeightFormat
from affix.engine.models.formats.packed import NativeLinear
from affix.engine.models.formats.selection import Formats
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Batch, Model
from support.kernels import use_path
from support.tiny_models import (
    CAUSAL_FAMILIES,
    DIFFUSION_FAMILIES,
    RECENT_FAMILIES,
    reference_model,
    tiny_model,
)

TOKENS = np.random.default_rng(0).integers(256, size=40)


@pytest.fixture(autouse=True)
def library(monkeypatch):
    return use_path("native", monkeypatch)


def load(spec):
    return loading.load_model(spec, torch.device("cpu"), "float32")


def logits_of(model):
    spec, rows = model.spec, np.arange(len(TOKENS))
    batch = Batch(TOKENS, rows, rows, [Read(len(rows), [KVRun(0, len(rows), 0)])], rows)
    kv = torch.empty(spec.layers, 2, spec.kv_heads, len(rows), spec.head_dim)
    return model.logits(model.forward(batch, kv, CpuAttention()))


def assert_equals_transformers(model, folder):
    expected = reference_model(folder)(torch.from_numpy(TOKENS)[None]).logits[0]
    torch.testing.assert_close(logits_of(model), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "family", [*CAUSAL_FAMILIES, *RECENT_FAMILIES, *DIFFUSION_FAMILIES, "llada2_moe"]
)
def test_every_family_takes_the_fast_path_and_it_equals_the_python_pass(family):
    fast = load(inspect_model(tiny_model(family)))
    assert native_layers.unsupported(fast) == []
    assert isinstance(fast, FastPathModel)
    defined = Model(fast.spec, fast.weights)
    torch.testing.assert_close(logits_of(fast), logits_of(defined), atol=1e-3, rtol=1e-4)


def test_any_field_that_is_not_declared_turns_the_fast_path_off(monkeypatch, library):
    families = {"Absorbed": "deepseek_v3", "Injection": "gemma4_text"}
    for kind, declared in native_layers._SUPPORTED.items():
        model = load(inspect_model(tiny_model(families.get(kind.__name__, "qwen3_next"))))
        for field in fields(kind):
            with monkeypatch.context() as patch:
                patch.delitem(declared, field.name)
                assert native_layers.unsupported(model) == [f"{kind.__name__}.{field.name}"]
                with pytest.raises(ValueError, match=field.name):
                    FastPathModel(model.spec, model.weights, library)


def test_a_model_with_a_new_field_runs_the_python_pass_on_the_native_kernels():
    @dataclass(frozen=True, kw_only=True)
    class ScaledSpec(ModelSpec):
        attention_cap: float = 0.0

    spec = inspect_model(tiny_model("llama"))
    model = load(ScaledSpec(**{field.name: getattr(spec, field.name) for field in fields(spec)}))
    assert type(model) is Model
    assert isinstance(model.weights.layers[0].up, NativeLinear)
    assert_equals_transformers(model, tiny_model("llama"))


def test_an_activation_that_c_lacks_follows_the_native_product(monkeypatch):
    monkeypatch.setitem(ops._ACTIVATIONS, "mish", functional.mish)
    model = load(replace(inspect_model(tiny_model("llama")), activation="mish"))
    assert (type(model), native_layers.unsupported(model)) == (Model, ["Layer.up"])
    assert_equals_transformers(model, tiny_model("llama", hidden_act="mish"))


class ScaledRows(WeightFormat):
    """Each row as its length and its direction: a pair that nothing but this format can read."""

    def load(self, source, module, rows, columns, transposed=False):
        weight = source(f"{module}.weight", (columns, rows) if transposed else (rows, columns))
        weight = weight.T if transposed else weight
        return weight.norm(dim=1), functional.normalize(weight)

    def fuse(self, parts, order=None):
        stacked = [torch.cat(each) for each in zip(*parts, strict=True)]
        return stacked if order is None else [each[order] for each in stacked]

    def columns(self, matrix, part):
        return (matrix[0], matrix[1][:, part]), None

    def linear(self, matrix, bias, activation, gated):
        def product(x):
            scaled = x @ matrix[1].T * matrix[0]
            return ops.activate(scaled if bias is None else scaled + bias, activation, gated)

        product.struct = None
        return product

    def embedding(self, matrix):
        return matrix[0][:, None] * matrix[1]


@pytest.mark.parametrize("family", ["llama", "falcon", "gpt2", "modernbert", "granitemoe"])
def test_a_new_weight_format_needs_no_change_elsewhere(family, monkeypatch, library):
    formats = Formats(ScaledRows(), ScaledRows(), library)
    monkeypatch.setattr(loading, "select_formats", lambda *_: formats)
    assert_equals_transformers(load(inspect_model(tiny_model(family))), tiny_model(family))
