"""Low-rank terms give what adding their product to the weights does, on just the rows chosen."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read
from affix.engine.errors import ModelError
from affix.engine.models import transformer
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.loading import load_model
from affix.engine.models.low_rank import lay_out
from affix.engine.models.ranks import ALONE
from affix.engine.models.transformer import Batch, Model
from support.gguf_files import write_gguf
from support.kernels import PATHS, threads, use_path
from support.ranks import on_ranks
from support.tiny_models import FIXTURES, reference_model, tiny_model

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(256, size=20)


def random_factors(spec, seed, rank):
    """For every projection of a model that is laid out as Llama is."""
    generator, width = np.random.default_rng(seed), spec.hidden_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    shapes = {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
    shapes |= {f"self_attn.{name}_proj": (keys, width) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (spec.mlp_size, width) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = width, spec.mlp_size
    return {
        f"model.layers.{index}.{name}": tuple(
            generator.normal(0, 0.1, shape).astype(np.float32)
            for shape in ((rank, inputs), (outputs, rank))
        )
        for index in range(spec.layers)
        for name, (outputs, inputs) in shapes.items()
    }


def logits_of(model, masks):
    """[sequences, rows, vocab], of TOKENS for each place in an adapter's mask."""
    spec, length, count = model.spec, len(TOKENS), len(next(iter(masks.values()), [0]))
    slots = np.arange(count * length)
    reads = [Read(length, [KVRun(start, length, 0)]) for start in slots[::length]]
    batch = Batch(np.tile(TOKENS, count), slots % length, slots, reads, slots[slots % length > 4])
    rows = {adapter: np.bool_(own).repeat(length) for adapter, own in masks.items()}
    kv = torch.empty(spec.layers, 2, spec.kv_heads, len(slots), spec.head_dim, dtype=model.dtype)
    hidden = model.forward(replace(batch, adapters=rows), kv, CpuAttention())
    return model.logits(hidden).view(count, length - 5, -1)


def merged_logits(folder, *terms):
    model = reference_model(folder)
    for factors, scale in terms:
        for module, (a, b) in factors.items():
            model.get_submodule(module).weight += torch.from_numpy(scale * b @ a)
    return model(torch.from_numpy(TOKENS)[None]).logits[0, 5:]


@pytest.mark.parametrize("path", PATHS)
def test_each_row_has_its_own_terms(path, monkeypatch):
    use_path(path, monkeypatch)
    monkeypatch.setattr(transformer, "MLP_ROWS", 50)
    folder = tiny_model("llama", head_dim=10, intermediate_size=70, mlp_bias=True)
    model = load_model(spec := inspect_model(folder), CPU, "float32")
    first = random_factors(spec, 1, 5)
    second = {k: v for k, v in random_factors(spec, 2, 16).items() if "v_" in k or "up_" in k}
    one, two = (lay_out(each, spec, model.weights, ALONE) for each in (first, second))
    masks = {one: [0, 1, 0, 1], two: [0, 0, 1, 0]}
    pairs = zip(*masks.values(), strict=True)
    expected = torch.stack([merged_logits(folder, (first, a), (second, b)) for a, b in pairs])
    for each in (model, Model(model.spec, model.weights)):
        torch.testing.assert_close(logits_of(each, masks), expected, atol=5e-4, rtol=1e-4)
    assert torch.equal(logits_of(model, masks)[0], logits_of(model, {one: [0] * 4})[0])


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("path", PATHS)
def test_in_bfloat16(path, quantization, monkeypatch):
    use_path(path, monkeypatch)
    spec = inspect_model(folder := tiny_model("llama"), quantization=quantization)
    model, factors = load_model(spec, CPU, "bfloat16"), random_factors(spec, 1, 6)
    [logits] = logits_of(model, {lay_out(factors, spec, model.weights, ALONE): [1]})
    expected = merged_logits(folder, (factors, 1))
    assert (logits - expected).norm() < 0.15 * (merged_logits(folder) - expected).norm()


@pytest.mark.parametrize("weights", ["int4", "gptq-act-order", "gguf"])
def test_integer_weights_on_both_passes_and_on_ranks(weights, tmp_path, monkeypatch):
    def run(ranks, python=False):
        model = load_model(spec, CPU, "float32", ranks=ranks)
        model = Model(model.spec, model.weights) if python else model
        return logits_of(model, {lay_out(factors, spec, model.weights, ranks): [0, 1]})

    def type_of(name):
        return "Q8_0" if "attn_v" in name else "Q4_0"

    if weights == "int4":
        spec = inspect_model(tiny_model("qwen2"), quantization="int4")
    elif weights == "gguf":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        spec = inspect_model(write_gguf(tiny_model("llama"), tmp_path / "m.gguf", type_of))
    else:
        spec = inspect_model(FIXTURES / "quantized" / weights)
    factors = random_factors(spec, 1, 3)
    with threads(1):
        expected = run(ALONE, python=True)
        assert not torch.allclose(*expected, atol=0.01)
        for logits in (run(ALONE), *on_ranks(2, run)):
            torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)


def test_factors_that_fit_no_product_are_refused():
    model = load_model(spec := inspect_model(tiny_model("llama")), CPU, "float32")
    pair = np.ones((2, 64), np.float32), np.ones((259, 2), np.float32)
    with pytest.raises(ModelError, match="adapting lm_head is not supported"):
        lay_out({"lm_head": pair}, spec, model.weights, ALONE)
    with pytest.raises(ModelError, match=r"q_proj are \[259, 2\] and \[2, 64\], but that matrix"):
        lay_out({"model.layers.0.self_attn.q_proj": pair}, spec, model.weights, ALONE)
