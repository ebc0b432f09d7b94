"""The engine with rounded weights and KV."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from affix.engine import Engine, Layout, Request, Reuse
from affix.engine.attention.quantized_kv import narrowed, widened_parts
from affix.engine.errors import ModelError
from affix.engine.models import ops
from affix.kvstore.tiers.store import LocalStore
from support.engines import assert_idle, empty_engine, new_engine, request, span, text
from support.kernels import PATHS, use_path
from support.tiny_models import CAUSAL_FAMILIES, DIFFUSION_FAMILIES, reference_model, tiny_model

TOKENS = text(0, 120)


def logits(engine):
    return engine.logits(Request(Layout.of_tokens(TOKENS[:80])), TOKENS[80:])


def error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("family", [*CAUSAL_FAMILIES, *DIFFUSION_FAMILIES])
def test_every_family_stays_close_with_8_bit_weights_and_kv(family, monkeypatch):
    exact = logits(empty_engine(family))
    ours = logits(new_engine(family, quantization="int8", kv_dtype="int8"))
    assert 1e-4 < error(ours, exact) < 0.1
    use_path("torch", monkeypatch)
    assert error(logits(new_engine(family, quantization="int8", kv_dtype="int8")), ours) < 0.01


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_4_bit_weights_run_in_every_dtype(dtype):
    with Engine(
        tiny_model("qwen2"), dtype=dtype, quantization="int4", device_cache=1 << 20
    ) as engine:
        # Where the processor multiplies in bfloat16, it is 0.15.
        assert error(logits(engine), logits(empty_engine("qwen2", quantization="int4"))) < 0.2
        assert engine.info.quantization == "int4" and engine.info.kernels


def with_one_scale(vectors, dtype):
    step = vectors.abs().amax(-1, keepdim=True) / 127
    return (vectors / step).round() * step


def test_key_biases_of_qwen2s_size_cost_about_what_they_do_in_bfloat16(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("qwen2", hidden_size=256, rope_theta=1e6), tmp_path / "m")
    tensors = {
        name: t / (1 + 3 * (t.dim() == 2))
        for name, t in load_file(folder / "model.safetensors").items()
    }
    for name, bias in tensors.items():
        if name.endswith("k_proj.bias"):
            # In the channels that turn slowest, with a norm of 900.
            bias.view(2, 64)[:, [31, 30, 61, 28]] += torch.tensor([560.0, -280, 120, 40])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = reference_model(folder)(torch.tensor([TOKENS])).logits[0, 79:-1]
    in_int8, in_bfloat16 = (
        error(logits(Engine(folder, device_cache=1 << 20, **options)), expected)
        for options in ({"dtype": "float32", "kv_dtype": "int8"}, {"dtype": "bfloat16"})
    )
    use_path("torch", monkeypatch)
    monkeypatch.setattr(ops, "narrowed", with_one_scale)
    plainly = error(logits(Engine(folder, device_cache=1 << 20, dtype="float32")), expected)
    assert in_int8 < min(3 * in_bfloat16, plainly / 2)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_4_bit_kv_is_transformers_on_the_same_numbers(family, path, monkeypatch):
    def attend(module, queries, keys, values, mask, **options):
        keys, values = widened_parts(narrowed(torch.stack([keys, values]), torch.uint8))
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)

    use_path(path, monkeypatch)
    reference = reference_model(tiny_model(family))
    exact = reference(torch.tensor([TOKENS])).logits[0, 79:-1]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    expected = reference(torch.tensor([TOKENS])).logits[0, 79:-1]
    ours = logits(new_engine(family, kv_dtype="int4"))
    # A code that lies on an edge may round either way, and later layers' then follow.
    assert error(ours, expected) < error(expected, exact) / 2


@pytest.mark.parametrize(
    "options", [{"kv_dtype": "int8"}, {"kv_dtype": "int4"}, {"quantization": "int4"}], ids=str
)
@pytest.mark.parametrize(
    "reuse",
    [
        Reuse(),
        Reuse(anchor_ratio=0.2, anchor_depth=0.5),
        Reuse(anchor_ratio=0.2, anchor_selector="deviation"),
    ],
)
def test_cold_equals_warm_from_every_tier(tmp_path, options, reuse):
    def ask(engine):
        output = engine.generate(request(text(1, 40), span(2, 50), text(3, 5), reuse=reuse))
        return output.report.spans[0].source, (output.tokens, output.report.anchors)

    answers = []
    for host_bytes in (1 << 20, 0):
        store = LocalStore(host_bytes, 1 << 20, tmp_path)
        with new_engine("qwen3", store=store, always_load=True, **options) as engine:
            answers += [ask(engine), ask(engine)]
            engine.clear()
            answers.append(ask(engine))
            assert_idle(engine)
        store.close()
    assert [source for source, _ in answers[:4]] == ["computed", "device", "host", "disk"]
    assert all(answer == answers[0][1] for _, answer in answers)


def test_each_type_has_its_own_keys_and_size():
    kinds = [{name: bits} for name in ("kv_dtype", "quantization") for bits in ("int8", "int4")]
    infos = [empty_engine("qwen3", **options).info for options in [{}, *kinds]]
    assert len({info.identity for info in infos}) == 5
    assert [info.kv_bytes_per_token for info in infos[:3]] == [8 * 128, 8 * 40, 4 * 40]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization": "awq"}, "unknown quantization 'awq'"),
        ({"kv_dtype": "fp8"}, "unknown KV dtype 'fp8'"),
        ({"kv_dtype": "int4"}, "needs a head size that 32 divides, not 16"),
        ({"family": "qwen2", "kv_dtype": "int4"}, "have biases, which int4 KV can't hold"),
        ({"speculative_tokens": -1}, "--speculative-tokens is 0 to 64"),
    ],
)
def test_unknown_settings_are_refused(options, reason):
    with pytest.raises(ModelError, match=reason):
        new_engine(**options)
