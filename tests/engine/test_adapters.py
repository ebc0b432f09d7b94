"""LoRA adapters give what peft does, whatever shares their batch and whatever is cached."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import ModelError, RequestError, Reuse, inspect_adapter
from support.adapters import saved_adapter
from support.engines import HEAD, assert_idle, empty_engine, new_engine, request, span, text
from support.hub import COMMIT, hub_of
from support.tiny_models import tiny_model

INVOCATION = (257, 97, 98)
ACTIVATED = {"alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"}
ATTENTION_AND_MLP = r".*(self_attn\.[qkvo]|(mlp|shared_expert)\.(gate|up|down))_proj"


def made(family="llama", **options):
    folder, model = saved_adapter(tiny_model(family), **options)
    return inspect_adapter(folder), model


def asking(adapter, *parts, **options):
    return replace(request(*parts, **options), adapter=adapter)


def assert_equals_peft(engine, asked, model):
    continuation = text(9, 6)
    tokens = torch.tensor([[*asked.layout.tokens, *continuation]])
    expected = model(input_ids=tokens).logits[0, -7:-1]
    torch.testing.assert_close(engine.logits(asked, continuation), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 2}}),
        ("llama", {"alpha_pattern": {"^model.layers.0.mlp.up_proj": 30, "up_proj": 1}}),
        *[(family, {}) for family in ("phi3", "gpt2", "falcon")],
        ("gemma3", {"target_modules": ".*language_model" + ATTENTION_AND_MLP}),
        *[
            (name, {"target_modules": ATTENTION_AND_MLP})
            for name in ("gemma4_text", "qwen3_5_moe_text")
        ],
    ],
)
def test_logits_equal_pefts(family, options):
    adapter, model = made(family, **options)
    assert_equals_peft(empty_engine(family), asking(adapter, text(0, 40)), model)


def test_one_batch_mixes_adapters_and_none_reads_anothers_kv():
    engine, prompt = new_engine(max_loras=2), text(0, 50)
    adapters, models = zip(*(made(seed=seed, r=2 + 5 * seed) for seed in range(3)), strict=True)
    plain = request(prompt)
    requests = [plain, *(replace(plain, adapter=each, id=each.source) for each in adapters)]
    cold = engine.generate_all(requests)
    assert engine.stats().counters.forward_passes <= 8
    assert len({tuple(each.tokens) for each in cold}) == 4
    for output, model in zip(cold[1:], models, strict=True):
        logits = model(input_ids=torch.tensor([[*prompt, *output.tokens]])).logits
        assert logits[0, 49:-1].argmax(1).tolist() == output.tokens
    warm = [engine.generate(each) for each in requests]
    assert [each.tokens for each in warm] == [each.tokens for each in cold]
    assert [each.report.cached_tokens for each in cold + warm] == [0] * 4 + [48] * 4
    assert [*engine.adapters.held] == [each.digest for each in adapters[1:]]
    assert_idle(engine)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_span_is_encoded_under_the_adapter(family):
    engine, (adapter, model) = empty_engine(family), made(family)
    parts = HEAD, span(1, 40), text(2, 9)  # Where it was encoded, so that reuse is exact.
    engine.generate(request(*parts))
    sources = [engine.generate(asking(adapter, *parts)).report.spans[0].source for _ in range(2)]
    assert sources == ["computed", "device"]
    for ratio in (0, 0.3):
        assert_equals_peft(engine, asking(adapter, *parts, reuse=Reuse(anchor_ratio=ratio)), model)


def test_activated_adapters_read_the_base_models_kv_up_to_their_last_invocation():
    engine = empty_engine()
    parts = HEAD, span(1, 40), INVOCATION + text(2, 40) + INVOCATION + text(3, 20)
    base = engine.generate(request(*parts)).tokens
    for seed in range(2):
        adapter, model = made(seed=seed, **ACTIVATED)
        report = engine.generate(asking(adapter, *parts)).report
        assert (report.spans[0].source, report.prefix_tokens) == ("device", 32)
        assert_equals_peft(engine, asking(adapter, *parts), model)
    assert engine.generate(request(*parts)).tokens == base
    assert_equals_peft(engine, asking(adapter, text(4, 30)), model)  # It isn't invoked.


def test_an_invocation_inside_a_span_has_that_span_computed():
    engine, (adapter, model) = empty_engine(), made(**ACTIVATED)
    whole = span(1, 43)
    tokens = HEAD + text(1, 20) + INVOCATION + text(2, 20)
    inside = replace(whole, encoding=replace(whole.encoding, tokens=tokens))
    for parts in ([HEAD, inside], [HEAD, inside, text(3, 5)]):
        assert_equals_peft(engine, asking(adapter, *parts), model)
    assert engine.generate(asking(adapter, *parts)).report.anchors == tuple(range(2, 45))


@pytest.mark.slow
def test_ranks_load_and_drop_adapters_together(tmp_path):
    with new_engine(tensor_parallel_size=2, threads=1, max_loras=1) as engine:
        for seed in (0, 1, 0):
            adapter, model = made(seed=seed)
            assert_equals_peft(engine, asking(adapter, text(0, 40)), model)
            with pytest.raises(RequestError, match="made for another model"):
                engine.generate(asking(made("qwen3")[0], text(0, 4)))


def test_an_adapter_from_the_hub_is_tied_to_its_commit(tmp_path, monkeypatch):
    folder, model = saved_adapter(tiny_model("llama"))
    with hub_of(folder, monkeypatch, tmp_path):
        adapter = inspect_adapter("acme/tiny")
        assert (adapter.commit, adapter.digest) == (COMMIT, inspect_adapter(folder).digest)
        assert_equals_peft(new_engine(), asking(adapter, text(0, 9)), model)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(saved_adapter(tiny_model("llama"))[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "use_dora": True,
        "modules_to_save": ["lm_head"],
        "bias": "all",
        "lora_bias": True,
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 2]],
        "peft_type": "IA3",
        "a_later_option": 1,
        "lora_alpha": "16",
        "alora_invocation_tokens": "<a>",
    }.items(),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(copy, name, value):
    file = copy / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {name: value}))
    with pytest.raises(ModelError, match=f": {name}"):
        inspect_adapter(copy)


def test_weights_that_cant_be_used_are_refused_and_the_engine_goes_on(copy):
    engine, file = new_engine(), copy / "adapter_model.safetensors"
    good, before = {k: v.clone() for k, v in load_file(file).items()}, inspect_adapter(copy)
    first = min(good)
    cases = {
        "tensor base_model.model.lm_head.weight is not": good
        | {"base_model.model.lm_head.weight": torch.ones(2)},
        "needs a matrix lora_A": {k: v for k, v in good.items() if k != first},
        "NaN": good | {first: good[first] / 0},
        "adapting model.layers.7": {k.replace("layers.1", "layers.7"): v for k, v in good.items()},
    }
    for reason, tensors in cases.items():
        save_file(tensors, file)
        with pytest.raises(RequestError, match=reason):
            engine.generate(asking(inspect_adapter(copy), text(0, 4)))
    with pytest.raises(RequestError, match="its files have changed"):
        engine.generate(asking(before, text(0, 4)))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(RequestError, match="damaged or incomplete"):
        engine.generate(asking(inspect_adapter(copy), text(0, 4)))
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(ModelError, match="pickles aren't read"):
        inspect_adapter(copy)
    assert len(engine.generate(request(text(0, 4))).tokens) == 8
    assert_idle(engine)
