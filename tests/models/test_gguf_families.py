"""GGUF files of hybrids, Gemma 4, gpt-oss and DeepSeek, against transformers' forward pass."""

import re

import numpy as np
import pytest
import torch

from affix.engine import Engine, Layout, Request
from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.gguf import source
from support.engines import text
from support.gguf_files import write_gguf
from support.tiny_models import GEMMA4_EXPERTS, reference_model, tiny_model

TOKENS = list(text(0, 40))
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# Some differ from the usual tiny models in what a file has no way to say.
MODELS = {
    "qwen3_5_text": {"linear_num_value_heads": 6},
    "qwen3_5_moe_text": {"linear_value_head_dim": 16},
    "qwen3_next": {"mlp_only_layers": []},
    "granitemoehybrid": {},
    "granitemoehybrid-dense": {
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
    },
    "gemma4_text": {},
    "gemma4_text-experts": GEMMA4_EXPERTS,
    "gpt_oss": {},
    "deepseek_v3": {
        "qk_nope_head_dim": 32,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "glm4_moe_lite": {},
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "cache_folder", lambda: tmp_path / "affix")


def write(name, tmp_path, **options):
    def kind_of(tensor):
        return {"gate_exps": "MXFP4", "up_exps": "MXFP4", "gate": "Q4_0", "up": "Q4_0"}.get(
            tensor.split(".")[-2].partition("_")[2], "F32" if "alpha" in tensor else "Q8_0"
        )

    folder = tiny_model(name.partition("-")[0], **MODELS[name])
    return write_gguf(folder, tmp_path / "m.gguf", kind_of, twin=tmp_path / "twin", **options)


def assert_like_twin(file, caplog):
    with Engine(file, dtype="float32", device_cache=4 << 20) as engine:
        ours = engine.logits(Request(Layout.of_tokens(TOKENS[:30])), TOKENS[30:])
    expected = reference_model(file.parent / "twin")(torch.tensor([TOKENS])).logits[0, 29:-1]
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_the_rounded_checkpoint(tmp_path, caplog, name):
    assert_like_twin(write(name, tmp_path), caplog)


def fusing(**fused):
    def rearrange(layout, checkpoint):
        for name, parts in fused.items():
            for layer in range(4):
                own = [f"blk.{layer}.{part}.weight" for part in parts]
                if all(part in layout for part in own):
                    rows = torch.cat(list(map(layout.pop, own)), -2)
                    layout[f"blk.{layer}.{name}.weight"] = rows

    return rearrange


def unsplit(module, name, *parts):
    """Early files hold a module as it was published."""

    def rearrange(layout, checkpoint):
        for published, tensor in checkpoint.items():
            if found := re.match(rf"model\.layers\.(\d+)\..*{module}", published):
                layout[f"blk.{found[1]}.{name}.weight"] = tensor
                for part in parts:
                    del layout[f"blk.{found[1]}.{part}.weight"]

    return rearrange


_QKV = ["attn_q", "attn_k", "attn_v"]
_FUSED_RECURRENCE = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
}


@pytest.mark.parametrize(
    ("name", "rearrange"),
    [
        ("qwen3_5_text", fusing(**_FUSED_RECURRENCE, attn_qkv=_QKV)),
        ("granitemoehybrid-dense", fusing(attn_qkv=_QKV)),
        ("qwen3_5_moe_text", fusing(ffn_gate_up_exps=["ffn_gate_exps", "ffn_up_exps"])),
        ("qwen3_next", unsplit("in_proj_qkvz", "ssm_in", "attn_qkv", "attn_gate")),
        ("glm4_moe_lite", unsplit("kv_b_proj", "attn_kv_b", "attn_k_b", "attn_v_b")),
    ],
)
def test_other_versions_of_the_converter_cut_matrices_otherwise(tmp_path, caplog, name, rearrange):
    assert_like_twin(write(name, tmp_path, rearrange=rearrange), caplog)


@pytest.mark.parametrize("name", ["glm4_moe_lite", "gemma4_text"])
def test_tensors_for_drafts_and_for_borrowed_kv_are_passed_over(tmp_path, caplog, name):
    def change(writer):
        extra = ["blk.3.attn_k", "blk.3.attn_k_norm"]
        if name == "glm4_moe_lite":
            writer.add_block_count(3)
            writer.add_nextn_predict_layers(1)
            extra = ["blk.2.attn_norm", "blk.2.ffn_down_exps", "blk.2.nextn.eh_proj"]
        for module in extra:
            writer.add_tensor(f"{module}.weight", np.ones(32, np.float32))

    assert_like_twin(write(name, tmp_path, change=change), caplog)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("deepseek2.expert_gating_func", 1, "only DeepSeek-V3's router"),
        ("deepseek2.attention.temperature_scale", 1, "sharpens with position"),
        ("deepseek2.attention.causal", 0, "it is an encoder"),
        ("prism.hadamard.version", 1, "a rotation of its weights"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, key, value, reason):
    file = write("glm4_moe_lite", tmp_path, change=lambda writer: writer.add_uint32(key, value))
    with pytest.raises(ModelError, match=reason):
        inspect_model(file)
