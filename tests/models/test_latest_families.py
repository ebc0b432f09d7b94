"""Recurrent layers, latent caches, sinks and heads by layer, against transformers."""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read, Scan
from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.hardware import check_heads_fit, resolve_kv_dtype
from affix.engine.models.loading import load_model
from affix.engine.models.sharding import check_divides
from affix.engine.models.transformer import Batch, Model
from affix.kvstore.shapes import BorrowedKV, LatentKV, RecurrentState
from support.kernels import FLAGS, use_path
from support.tiny_models import GEMMA4_EXPERTS, LATEST_FAMILIES, reference_model, tiny_model

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(256, size=90)
VARIANTS = {
    **{family: {} for family in (*LATEST_FAMILIES, "qwen3_5", "qwen3_5_moe", "gemma4")},
    "gemma4_text-experts": GEMMA4_EXPERTS,
    "granitemoehybrid-dense": {
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_n_heads": 16,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
    },
    "deepseek_v3-plain": {"q_lora_rank": None, "rope_interleave": False, "kv_lora_rank": 56},
}


def variant(name):
    return tiny_model(name.partition("-")[0], **VARIANTS[name])


@cache
def expected_logits(name):
    return reference_model(variant(name))(torch.from_numpy(TOKENS)[None]).logits[0]


def load(folder, dtype="float32", quantization=None):
    return load_model(inspect_model(folder, quantization=quantization), CPU, dtype)


def empty_caches(model, slots=256):
    caches = {}
    for index, own in enumerate(model.spec.caches):
        if isinstance(own, RecurrentState):
            caches[index] = torch.full((4, own.size), torch.nan)
        elif isinstance(own, BorrowedKV):
            caches[index] = caches[own.layer]
        else:
            kv_heads, head_dim = model.spec.head_shape(index)
            shape = (1 if isinstance(own, LatentKV) else 2, kv_heads, slots, head_dim)
            caches[index] = torch.full(shape, torch.nan, dtype=model.dtype)
    return caches


def chunk(start, end, slot=0, scans=None):
    """Rows of TOKENS, after the earlier ones from `slot` on."""
    rows, reads = np.arange(start, end), [Read(end - start, [KVRun(slot, end, 0)])]
    scans = scans or [Scan(len(rows), 0 if start else -1, 0)]
    return Batch(TOKENS[rows], rows, slot + rows, reads, rows - start, scans=scans)


def logits_of(model, batch, caches=None):
    return model.logits(model.forward(batch, caches or empty_caches(model), CpuAttention()))


def assert_close(actual, expected, tolerance=5e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *product(VARIANTS, ["native", "torch"]),
        *product(["qwen3_next", "granitemoehybrid", "gpt_oss"], FLAGS),
    ],
)
def test_logits_equal_transformers_whole_chunked_and_batched(name, path, monkeypatch, caplog):
    use_path(path, monkeypatch)
    model, expected = load(variant(name)), expected_logits(name)
    assert "no use for" not in caplog.text
    assert isinstance(model, FastPathModel) == (path != "torch")
    assert_close(logits_of(model, chunk(0, 90, slot=5)), expected)

    caches = empty_caches(model)
    # The state after 30 rows stays in slot 1, for a second sequence to branch from.
    first = chunk(0, 50, scans=[Scan(30, -1, 1), Scan(20, 1, 0)])
    assert not len(model.forward(replace(first, outputs=np.arange(0)), caches, CpuAttention()))
    for start, end in [(50, 51), (51, 53), (53, 70)]:
        assert_close(logits_of(model, chunk(start, end), caches), expected[start:end])

    rows = np.r_[70:71, 30:60, 0:9]
    ragged = Batch(
        TOKENS[rows],
        rows,
        np.r_[70:71, 100:130, 200:209],
        [
            Read(1, [KVRun(0, 71, 0)]),
            Read(30, [KVRun(0, 30, 0), KVRun(100, 30, 30)]),
            Read(9, [KVRun(200, 9, 0)]),
        ],
        outputs=np.array([0, 1, 30, 39]),
        scans=[Scan(1, 0, 0), Scan(30, 1, 2), Scan(9, -1, 3)],
    )
    assert_close(logits_of(model, ragged, caches), expected[rows[ragged.outputs]])


@pytest.mark.parametrize("name", [*LATEST_FAMILIES, "gemma4_text-experts"])
def test_integer_weights_stay_on_the_fast_path_and_differ_by_rounding(name, monkeypatch):
    use_path("native", monkeypatch)
    fast, expected = load(variant(name), "bfloat16", "int8"), expected_logits(name)
    assert isinstance(fast, FastPathModel)
    for model in (fast, Model(fast.spec, fast.weights)):
        errors = (logits_of(model, chunk(0, 90)) - expected).norm(dim=1) / expected.norm(dim=1)
        # The median, since rounding changes a few rows' choice of experts.
        assert errors.median() < 0.15


@pytest.mark.parametrize("name", [*LATEST_FAMILIES, "gemma4_text-experts", "deepseek_v3-plain"])
def test_the_size_of_a_model_is_known_from_its_config(name):
    stored = load_file(variant(name) / "model.safetensors")
    matrices = (each for key, each in stored.items() if each.dim() > 1 and "bias" not in key)
    assert inspect_model(variant(name)).parameters == sum(map(torch.numel, matrices))


@pytest.mark.parametrize("path", ["native", "torch"])
@pytest.mark.parametrize("name", ["gemma4_text", "gpt_oss", "deepseek_v3", "glm4_moe_lite"])
def test_a_span_moves_by_turning_the_query(name, path, monkeypatch):
    use_path(path, monkeypatch)
    model = load(variant(name))
    caches = empty_caches(model)
    model.forward(chunk(0, 80), caches, CpuAttention())
    reads = [Read(10, [KVRun(0, 80, 700, shift=700), KVRun(80, 10, 780)])]
    moved = replace(chunk(80, 90), positions=np.arange(780, 790), reads=reads)
    assert_close(logits_of(model, moved, caches), expected_logits(name)[80:], 5e-3)


@pytest.mark.parametrize("path", ["native", "torch"])
def test_a_canvas_after_a_prompt_equals_transformers(path, monkeypatch, caplog):
    use_path(path, monkeypatch)
    folder, ids = tiny_model("diffusion_gemma"), torch.from_numpy(TOKENS)[None]
    earlier = 4 * torch.randn(1, 16, 259, generator=torch.Generator().manual_seed(0))
    expected = reference_model(folder)(
        ids[:, :40], decoder_input_ids=ids[:, 40:56], self_conditioning_logits=earlier
    )
    model = load(folder)
    assert "no use for" not in caplog.text
    caches, start = empty_caches(model), np.full(16, 40)
    model.forward(chunk(0, 40), caches, CpuAttention())
    canvas = replace(
        chunk(40, 56),
        reads=[Read(16, [KVRun(0, 40, 0), KVRun(40, 16, 40, positions=start)])],
        canvas=(start, model.expected_embedding(earlier[0].softmax(-1)).numpy()),
    )
    assert_close(logits_of(model, canvas, caches), expected.logits[0])


def edited(name, folder, **settings):
    shutil.copytree(variant(name), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("qwen3_5", "mtp.fc.weight"),
        ("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_published_tensors_that_play_no_part_raise_no_alarm(name, unused, tmp_path, caplog):
    file = edited(name, tmp_path) / "model.safetensors"
    save_file(load_file(file) | {unused: torch.ones(2, 2), "model.odd": torch.ones(1)}, file)
    load(tmp_path)
    assert "no use for 1 of its tensors, so answers may be wrong: model.odd" in caplog.text


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_next", "hidden_act", "gelu"),
        ("granitemoehybrid", "time_step_limit", [0.001, 0.1]),
        ("granitemoehybrid", "layer_types", ["mamba"] * 3),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 8}}),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("deepseek_v3", "scoring_func", "softmax"),
    ],
)
def test_options_that_would_change_the_result_are_refused_by_name(name, option, value, tmp_path):
    (edited(name, tmp_path, **{option: value}) / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"{option}.* not supported"):
        inspect_model(tmp_path)


@pytest.mark.parametrize("family", LATEST_FAMILIES)
def test_tensor_parallelism_is_refused_by_name(family):
    with pytest.raises(ModelError, match=f"--tensor-parallel-size is not supported for {family}"):
        check_divides(inspect_model(tiny_model(family)), 2)


def test_a_latent_cache_stays_compressed_and_refuses_int8():
    spec = inspect_model(tiny_model("deepseek_v3"))
    assert spec.kv_shape("bfloat16").bytes_per_token == 2 * (32 + 8) * 2
    with pytest.raises(ModelError, match="int8 is not supported for the latent cache"):
        resolve_kv_dtype("int8", "float32", spec)


def test_a_gpu_without_room_for_a_wide_latent_is_refused(tmp_path):
    spec = inspect_model(edited("deepseek_v3", tmp_path, kv_lora_rank=512))
    check_heads_fit(spec, "bfloat16", 227 << 10)
    with pytest.raises(ModelError, match="need 196 KiB of shared memory, and it has 163"):
        check_heads_fit(spec, "bfloat16", 163 << 10)
