from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.formats import selection
from affix.engine.models.loading import load_model
from affix.engine.models.transformer import Batch
from support.dense_attention import rotate
from support.kernels import FLAGS, use_path
from support.tiny_models import reference_model, tiny_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 8.0,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 512,
}
SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}

VARIANTS = {
    "llama": {},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-llama3": {"rope_parameters": LLAMA3},
    "llama-yarn": {"rope_parameters": YARN},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-longrope": {"rope_parameters": LONGROPE},
    "mistral": {},
    "mistral-unwindowed": {"sliding_window": None},
    "qwen2": {},
    "qwen2-sliding": SOME_LAYERS_SLIDE,
    "qwen3": {},
    "qwen3-sliding-yarn": {**SOME_LAYERS_SLIDE, "rope_parameters": YARN, "attention_bias": True},
    "mixtral": {},
    "mixtral-sliding": {"sliding_window": 9},
    "qwen3_moe": {},
    "qwen3_moe-unnormalized": {"norm_topk_prob": False, "decoder_sparse_step": 3},
    "granite": {},
    "granite-biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granitemoe": {},
    "gemma3_text": {},
    "phi3": {},
    "phi3-plain": {"rope_parameters": {"rope_type": "default"}, "sliding_window": 9},
    "smollm3": {},
    "falcon": {},
    "falcon-grouped": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "falcon-one-norm": {
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
        "num_ln_in_parallel_attn": 1,
    },
    "falcon-alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "mpt": {},
    "mpt-clipped": {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.1}},
    "gpt2": {},
    "gpt2-layer-scaled": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80},
    "modernbert": {},
    "modernbert-biased": dict.fromkeys(
        ["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True
    ),
}


def variant(name):
    return tiny_model(name.partition("-")[0], **VARIANTS[name])


def load(source, dtype="float32"):
    return load_model(inspect_model(source), torch.device("cpu"), dtype)


def empty_kv(model, slots):
    spec = model.spec
    shape = (spec.layers, 2, spec.kv_heads, slots, spec.head_dim)
    return torch.full(shape, torch.nan, dtype=model.dtype)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count)


def whole(tokens, slot=0, position=0):
    rows = np.arange(len(tokens))
    reads = [Read(len(rows), [KVRun(slot, len(rows), position)])]
    return Batch(np.asarray(tokens), rows + position, rows + slot, reads, rows)


def logits_of(model, batch, kv=None):
    kv = empty_kv(model, batch.slots.max() + 1) if kv is None else kv
    return model.logits(model.forward(batch, kv, CpuAttention()))


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


@pytest.fixture(params=["native", "torch"])
def cpu_path(request, monkeypatch):
    use_path(request.param, monkeypatch)


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_equal_transformers(name, cpu_path):
    tokens = random_tokens(70)
    reference, model = reference_model(variant(name)), load(variant(name))
    expected = reference(torch.from_numpy(tokens)[None]).logits[0]
    assert_close(logits_of(model, whole(tokens, slot=5)), expected)
    matrices = sum(tensor.numel() for tensor in reference.parameters() if tensor.dim() > 1)
    assert model.spec.parameters == matrices


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "answerdotai/ModernBERT-base"],
)
def test_real_weights_equal_transformers(name):
    from tokenizers import Tokenizer

    model = load(name)
    tokenizer = Tokenizer.from_file(str(model.spec.folder / "tokenizer.json"))
    # Longer than ModernBERT's window.
    text = "A lighthouse keeper trims the wick, winds the clockwork, and logs each ship. " * 4
    tokens = tokenizer.encode(text + "The capital of France is [MASK].").ids
    expected = reference_model(name)(torch.tensor([tokens])).logits[0]
    assert_close(logits_of(model, whole(tokens)), expected, 2e-3)
    assert model.spec.mask_token == tokenizer.token_to_id("[MASK]")


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_diffusion_fixtures(family, cpu_path):
    model = load(tiny_model(family))
    expected = load_file(tiny_model(family) / "expected.safetensors")
    for case in "01":
        tokens = expected[f"input_ids_{case}"][0].numpy()
        assert model.spec.mask_token in tokens
        assert_close(logits_of(model, whole(tokens)), expected[f"logits_{case}"][0], 2e-3)


@pytest.mark.parametrize("name", ["llama", "qwen2-sliding", "falcon-grouped", "mpt", "gpt2"])
def test_a_later_chunk_reads_stored_kv(name, cpu_path):
    model, tokens = load(variant(name)), random_tokens(40)
    kv = empty_kv(model, 100)
    nothing = model.forward(replace(whole(tokens[:33]), outputs=np.arange(0)), kv, CpuAttention())
    assert nothing.shape == (0, model.spec.hidden_size)
    rest = replace(whole(tokens[33:], 60, 33), reads=[Read(7, [KVRun(0, 33, 0), KVRun(60, 7, 33)])])
    assert_close(logits_of(model, rest, kv), logits_of(model, whole(tokens))[33:])


@pytest.mark.parametrize("name", ["llama", "falcon", "modernbert", "granitemoe", "gemma3_text"])
def test_only_chosen_rows_of_a_ragged_batch_finish(name, cpu_path):
    model = load(variant(name))
    parts = [whole(random_tokens(size, size), slot) for size, slot in [(9, 50), (4, 0), (30, 10)]]
    ragged = Batch(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.positions for part in parts]),
        np.concatenate([part.slots for part in parts]),
        [part.reads[0] for part in parts],
        outputs=np.array([8, 13, 20, 42]),
    )
    expected = torch.cat([logits_of(model, part) for part in parts])[ragged.outputs]
    assert_close(logits_of(model, ragged), expected)


def test_depth_stops_after_that_many_layers(cpu_path):
    model, batch = load(variant("modernbert")), whole(random_tokens(12))
    full, shallow, seen = empty_kv(model, 12), empty_kv(model, 12), []
    model.forward(batch, full, CpuAttention())
    probe = replace(batch, depth=2, observer=lambda layer, rows: seen.append((layer, rows.shape)))
    assert len(model.forward(probe, shallow, CpuAttention())) == 0
    assert seen == [(0, (12, 4, 16)), (1, (12, 4, 16))]
    assert_close(shallow[:2], full[:2])
    assert shallow[2].isnan().all()


@pytest.mark.parametrize("name", ["llama-linear", "llama-llama3", "llama-yarn"])
def test_a_span_at_offset_3000_scores_as_if_computed_there(name, cpu_path):
    model, tokens = load(variant(name)), random_tokens(21)
    reference = reference_model(variant(name))
    reference.set_attn_implementation("eager")
    fresh = reference(
        torch.from_numpy(tokens)[None],
        position_ids=torch.arange(3000, 3021)[None],
        output_attentions=True,
    )

    kv, queries = empty_kv(model, 21), []
    model.forward(whole(tokens[:20]), kv, CpuAttention())
    asking = replace(
        whole(tokens[20:], 20, 3020),
        reads=[Read(1, [KVRun(0, 20, 3000, shift=3000), KVRun(20, 1, 3020)])],
        observer=lambda layer, rows: queries.append(rows.clone()),
    )
    assert_close(logits_of(model, asking, kv)[0], fresh.logits[0, -1], 5e-3)

    kind = model.kinds[0]
    keys = rotate(kv[0, 0], [3000] * 20 + [0], kind.frequencies).repeat_interleave(2, 0).float()
    weights = (torch.einsum("hd,hkd->hk", queries[0][0], keys) * kind.scale).softmax(-1)
    assert_close(weights, fresh.attentions[0][0, :, -1], 1e-3)


def test_scalings_that_depend_on_length_stop_where_they_change():
    specs = {name: inspect_model(variant(f"llama-{name}")) for name in ("dynamic", "longrope")}
    assert [(s.movable_spans, s.max_positions) for s in specs.values()] == [
        (False, 4096),
        (True, 512),
    ]
    assert inspect_model(variant("llama-yarn")).movable_spans


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3", "gpt2", "granitemoe"])
def test_half_precision_differs_by_rounding(name, dtype, cpu_path):
    batch = whole(random_tokens(30))
    exact, rounded = (logits_of(load(variant(name), kind), batch) for kind in ("float32", dtype))
    assert rounded.dtype == torch.float32
    assert (rounded - exact).norm() < 0.06 * exact.norm()


def test_paired_products_err_less_than_transformers_in_bfloat16(monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    use_path("16 lanes, paired", monkeypatch)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = AutoTokenizer.from_pretrained(name).encode(topics["assignment"][:600])
    rounded = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").requires_grad_(False)
    ids = torch.tensor([tokens])
    exact, theirs = reference_model(name)(ids).logits[0], rounded(ids).logits[0]

    def divergence(logits):
        return (exact.softmax(-1) * (exact.log_softmax(-1) - logits.float().log_softmax(-1))).sum()

    assert divergence(logits_of(load(name, "bfloat16"), whole(tokens))) < 0.5 * divergence(theirs)


@pytest.mark.parametrize("path", FLAGS)
@pytest.mark.parametrize("name", ["llama-biased", "qwen3_moe", "modernbert-biased"])
def test_other_vector_widths_agree(name, path, monkeypatch):
    batch = whole(random_tokens(30))
    expected = logits_of(load(variant(name)), batch)
    use_path(path, monkeypatch)
    assert_close(logits_of(load(variant(name)), batch), expected)


@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
@pytest.mark.parametrize("path", ["torch", *FLAGS])
def test_with_bfloat16_instructions_long_and_short_batches_share_kv(name, path, monkeypatch):
    use_path(path, monkeypatch)
    tokens = random_tokens(31)
    last = replace(whole(tokens[30:], 30, 30), reads=[Read(1, [KVRun(0, 31, 0)])])

    def both_steps(model):
        kv = empty_kv(model, 31)
        return torch.cat([logits_of(model, batch, kv) for batch in (whole(tokens[:30]), last)])

    exact = both_steps(load(variant(name)))
    monkeypatch.setattr(selection, "multiplies_natively", lambda dtype: True)
    monkeypatch.setattr(selection, "_CALL_BOUND_PRODUCTS", 0)
    errors = (both_steps(load(variant(name), "bfloat16")) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < 0.2


def test_the_kernels_refuse_a_slot_beyond_the_pool(monkeypatch):
    use_path("native", monkeypatch)
    model = load(variant("llama"))
    with pytest.raises(IndexError, match="slot mapping"):
        logits_of(model, whole([1, 2], slot=3), empty_kv(model, 4))
