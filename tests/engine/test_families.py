"""What the recent families bring, through the whole engine."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import Engine, Message, Part, Request, Reuse, Sampling
from affix.engine.errors import ModelError
from affix.engine.models.formats.blocks import rounded
from affix.kvstore import LocalStore
from support.dense_reuse import dense_model, dense_reuse
from support.engines import new_engine, request, span, text
from support.kernels import use_path
from support.tiny_models import LATEST_FAMILIES, RECENT_FAMILIES, reference_model, tiny_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
UNROUNDED = r"(\.|expert_)gate\.|router|bias|conv1d|in_proj_[ab]|kv_b_proj"
ASKED = request(text(1, 9), span(2, 40), span(3, 23), text(4, 7), reuse=Reuse(anchor_ratio=0.2))


def opened(folder, **options):
    return Engine(folder, **{"dtype": "float32", "device_cache": 8 << 20} | options)


def copy_with(family, folder, change=None, **config):
    shutil.copytree(tiny_model(family), folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    if change:
        tensors = dict(change(*item) for item in load_file(folder / "model.safetensors").items())
        save_file({name: each.clone() for name, each in tensors.items()}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "deepseek_v3", "glm4_moe_lite"])
def test_spans_with_anchors_and_prefixes_equal_dense_attention_cold_and_warm(family):
    folder, plain = tiny_model(family), request(text(5, 70))
    exact = reference_model(folder)(torch.tensor([text(5, 70)])).logits[0, -1:]
    with new_engine(family) as engine:
        for selector in ("attention", "deviation"):
            asked = replace(ASKED, reuse=Reuse(anchor_ratio=0.2, anchor_selector=selector))
            logits, anchors = engine.logits(asked), engine.generate(asked).report.anchors
            dense = dense_reuse(folder, asked.layout, (), anchors, causal=True).logits[-1:]
            assert anchors
            torch.testing.assert_close(logits, dense, atol=2e-3, rtol=0)
            torch.testing.assert_close(engine.logits(plain), exact, atol=2e-3, rtol=0)
        assert engine.generate(plain).report.cached_tokens == 64


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe", "granitemoehybrid", "gemma4"])
def test_cold_and_warm_logits_equal_transformers_or_nearly_with_quantized_kv(family):
    asked = request(text(5, 150))
    exact = reference_model(tiny_model(family))(torch.tensor([text(5, 150)])).logits[0, -1:]
    cases = [({}, 1e-4), ({"kv_dtype": "int8"}, 0.05), ({"kv_dtype": "int4"}, 0.3)]
    for options, error in cases[: 2 + family.startswith("qwen")]:
        with new_engine(family, **options) as engine:
            for _ in range(2):
                assert (engine.logits(asked) - exact).norm() < error * exact.norm()
            assert engine.generate(asked).report.cached_tokens >= 150 - 64


@pytest.mark.parametrize("family", [*RECENT_FAMILIES, "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_kv_comes_back_from_a_lower_tier(family):
    store, kv_dtype = LocalStore(host_bytes=8 << 20), "auto" if "deepseek" in family else "int8"
    with new_engine(family, store=store, always_load=True, kv_dtype=kv_dtype) as engine:
        cold = engine.generate(ASKED)
        engine.clear()
        restored = engine.generate(ASKED)
    store.close()
    assert [use.source for use in restored.report.spans] == ["host", "host"]
    assert (restored.tokens, restored.report.anchors) == (cold.tokens, cold.report.anchors)


@pytest.mark.parametrize("path", ["native", "torch"])
@pytest.mark.parametrize("family", [*RECENT_FAMILIES, *LATEST_FAMILIES])
def test_rounded_weights_equal_transformers_on_the_same_numbers(
    family, path, tmp_path, monkeypatch
):
    def round_matrix(name, tensor):
        if tensor.dim() == 1 or re.search(UNROUNDED, name):
            return name, tensor
        opens_mlp = re.search(r"(gate|up)_proj|w[13]\.|input_linear", name)
        bits = 8 if re.search("embed_tokens|lm_head", name) else 4 if opens_mlp else 5
        transposed = family == "gpt_oss" and ".experts." in name
        rows = tensor.mT if transposed else tensor
        rows = rounded(rows.flatten(0, -2), bits).widened().reshape(rows.shape)
        if "mamba.in_proj" in name:
            rows[-4:] = tensor[-4:]  # The heads' steps.
        return name, (rows.mT if transposed else rows).contiguous()

    use_path(path, monkeypatch)
    reference = reference_model(copy_with(family, tmp_path / "rounded", round_matrix))
    expected = reference(torch.tensor([text(1, 30)])).logits[0, -1:]
    logits = opened(tiny_model(family), quantization="int4").logits(request(text(1, 30)))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("path", ["native", "torch"])
def test_experts_that_no_token_chooses_are_not_read(path, tmp_path, monkeypatch):
    def spoil_the_first_group(name, tensor):
        if name.endswith("expert_bias"):
            tensor = tensor - 10 * (torch.arange(len(tensor)) < 3)
        if spoiled and any(f".experts.{index}." in name for index in range(3)):
            tensor = tensor * torch.nan
        return name, tensor

    use_path(path, monkeypatch)
    results = []
    for spoiled in (False, True):
        folder = copy_with("llada2_moe", tmp_path / str(spoiled), spoil_the_first_group)
        results.append(opened(folder).logits(request(text(1, 50))))
    assert torch.equal(*results)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int8"}])
def test_a_mixtures_answers_ignore_their_batch(options, monkeypatch):
    use_path("native", monkeypatch)
    engine = opened(tiny_model("qwen3_moe"), **options)
    requests = [request(text(n, 5 + 30 * n), reuse=Reuse(cache=False)) for n in range(6)]
    alone = [engine.generate(each).tokens[:3] for each in requests]
    assert [output.tokens[:3] for output in engine.generate_all(requests)] == alone


@pytest.mark.parametrize("stored", ["language_model.model.", "model.language_model."])
def test_gemma_loads_from_a_multimodal_checkpoint(stored, tmp_path, caplog):
    def move(name, tensor):
        return name.replace("language_model.model.", stored), tensor

    folder = copy_with("gemma3", tmp_path / "gemma", move)
    assert f"{stored}norm.weight" in load_file(folder / "model.safetensors")
    expected = reference_model(tiny_model("gemma3"))(torch.tensor([text(1, 60)])).logits[0, -1:]
    logits = opened(folder).logits(request(text(1, 60)))
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
    assert "has no use for" not in caplog.text
    with pytest.raises(ModelError, match="overflows in float16"):
        opened(folder, dtype="float16")


def test_a_longer_context_uses_longropes_other_factors_throughout():
    folder = tiny_model("phi3")
    short, long = opened(folder), opened(folder, max_model_len=2000)
    assert (short.info.max_model_len, long.info.max_model_len) == (1024, 2000)
    assert short.info.identity == opened(folder, max_model_len=500).info.identity
    assert short.info.identity != long.info.identity
    asked = request(text(1, 1000), span(2, 40), text(3, 5), max_tokens=1)
    expected = dense_reuse(folder, asked.layout, [], causal=True).logits[-1:]
    dense_model.cache_clear()  # transformers has switched its factors.
    torch.testing.assert_close(long.logits(asked), expected, atol=2e-3, rtol=0)
    with pytest.raises(ModelError, match="takes 1 to 4096"):
        opened(folder, max_model_len=4097)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of its 4 experts"),
        ("llada2_moe", {"topk_group": 1, "num_experts_per_tok": 4}, "4 of its 12 experts"),
        ("llada2_moe", {"expert_capacity": 48}, "expert_capacity"),
        ("llada_moe", {"mask_token_id": None}, "mask token 156895"),
        ("sdar", {"block_size": 1}, "block_size=1"),
    ],
)
def test_what_would_change_the_result_is_refused(family, config, reason, tmp_path):
    with pytest.raises(ModelError, match=reason):
        opened(copy_with(family, tmp_path / "model", **config))


@pytest.mark.slow
def test_granites_greedy_tokens_equal_transformers_and_it_answers_from_a_span():
    document = Part("The lighthouse at Skerry Point was painted green in 1921.\n", span=True)
    question = Part("What colour was the lighthouse painted? Then describe a storm there.")
    with opened(GRANITE, device_cache=256 << 20) as engine:
        layout = engine.prompts.chat([Message("user", [document, question])])
        asked = Request(layout, Sampling(max_tokens=48))
        exact = engine.generate(replace(asked, reuse=Reuse(cache=False)))
        assert "green" in engine.generate(asked).text
    logits = reference_model(GRANITE)(torch.tensor([layout.tokens + exact.tokens])).logits[0]
    assert exact.tokens == logits[len(layout) - 1 : -1].argmax(-1).tolist()
