"""Divided weights give what whole ones do, and each rank holds only its share."""

import numpy as np
import pytest
import torch

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read
from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.loading import load_model
from affix.engine.models.ranks import ALONE
from affix.engine.models.sharding import check_divides
from affix.engine.models.transformer import Batch
from support.gguf_files import write_gguf
from support.kernels import threads, use_path
from support.ranks import on_ranks
from support.tiny_models import FIXTURES, tiny_model

CPU = torch.device("cpu")
ROWS = np.arange(20)
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
}


def run(spec, ranks):
    model = load_model(spec, CPU, "float32", ranks=ranks)
    tokens = np.random.default_rng(0).integers(spec.vocab_size, size=len(ROWS))
    batch = Batch(tokens, ROWS, ROWS, [Read(len(ROWS), [KVRun(0, len(ROWS), 0)])], ROWS[5:])
    kv = torch.empty(spec.layers, 2, model.spec.kv_heads, len(ROWS), spec.head_dim)
    return model.logits(model.forward(batch, kv, CpuAttention())), kv, ranks.shard


def assert_ranks_agree_with_one(spec, size):
    check_divides(spec, size)
    with threads(1):
        expected, whole_kv, _ = run(spec, ALONE)
        results = on_ranks(size, lambda ranks: run(spec, ranks))
    for logits, kv, shard in results:
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
        assert kv.shape[2] == max(1, spec.kv_heads // size)
        own = whole_kv[:, :, list(shard.kv_heads(spec.kv_heads))]
        torch.testing.assert_close(kv, own, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("path", ["native", "torch"])
@pytest.mark.parametrize(
    ("family", "size"),
    [
        *[(family, 2) for family in ("gpt2", "falcon", "modernbert", "gemma3_text", "granitemoe")],
        *[(family, 4) for family in ("llama", "qwen2", "phi3", "llada2_moe")],
        ("mpt", 3),
    ],
)
def test_every_kind_of_layer(family, size, path, monkeypatch):
    use_path(path, monkeypatch)
    assert_ranks_agree_with_one(inspect_model(tiny_model(family, **VARIANTS.get(family, {}))), size)


@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_weights_that_are_rounded_as_they_load(family):
    assert_ranks_agree_with_one(inspect_model(tiny_model(family), quantization="int4"), 2)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "w8a8", "fp8"])
def test_quantized_checkpoints(name):
    assert_ranks_agree_with_one(inspect_model(FIXTURES / "quantized" / name), 2)


def test_a_gguf_file_of_mixed_types(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = write_gguf(
        tiny_model("llama"),
        tmp_path / "m.gguf",
        lambda name: "Q8_0" if "attn_v" in name else "Q4_0",
    )
    assert_ranks_agree_with_one(inspect_model(file), 2)


def test_a_rank_keeps_only_its_share(monkeypatch):
    def matrix_bytes(ranks):
        weights = load_model(spec, CPU, "float32", ranks=ranks).weights
        linears = [getattr(weights.head, "own", weights.head)]
        for layer in weights.layers:
            linears += [
                layer.qkv,
                layer.out,
                *layer.mixture.up.linears,
                *layer.mixture.down.linears,
            ]
        table = getattr(weights.embedding, "own", weights.embedding)
        return sum(
            each.untyped_storage().nbytes() for each in [table, *(x.weight for x in linears)]
        )

    use_path("torch", monkeypatch)
    spec = inspect_model(tiny_model("mixtral"))
    shares = on_ranks(2, matrix_bytes)
    assert sum(shares) == matrix_bytes(ALONE) and max(shares) < 1.01 * min(shares)


@pytest.mark.parametrize(
    ("family", "quantization", "size", "sizes"),
    [("llama", None, 3, "1, 2, 4"), ("llama", "int8", 4, "1, 2"), ("mpt", None, 4, "1, 2, 3, 6")],
)
def test_a_size_that_cant_divide_is_refused_with_those_that_can(family, quantization, size, sizes):
    with pytest.raises(ModelError, match=f"the sizes that can are {sizes}$"):
        check_divides(inspect_model(tiny_model(family), quantization=quantization), size)
