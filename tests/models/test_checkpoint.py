import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import Engine, Layout, Request
from affix.engine.errors import ModelError
from affix.engine.models import hardware
from affix.engine.models.checkpoint import fetch_weights, inspect_model, model_identity
from affix.engine.models.loading import load_model
from affix.utils import file_cache
from support.hub import hub_of
from support.tiny_models import reference_model, tiny_model

CPU = torch.device("cpu")
GROUPS = {"group_0": {"weights": {"type": "float", "num_bits": 4}}}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "my model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def quantized(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def load(source):
    return load_model(inspect_model(source), CPU, "float32")


def identity(folder, dtype="float32"):
    return model_identity(inspect_model(folder), dtype)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "model type 'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized weights \(hqq\)"),
        (quantized("awq", version="GEMV"), "AWQ version 'GEMV'"),
        (quantized("awq", group_size=16), "AWQ in groups of 16"),
        (quantized("gptq", bits=3), "GPTQ with bits 3"),
        (quantized("gptq", bits=4, checkpoint_format="marlin"), "GPTQ format 'marlin'"),
        (quantized("compressed-tensors", transform_config={"a": 1}), "transform_config"),
        (
            quantized("compressed-tensors", format="nvfp4-pack-quantized", config_groups=GROUPS),
            "format 'nvfp4-pack-quantized'",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE scaling 'spiral'"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"num_key_value_heads": 3}, "invalid config.json.*3 KV heads"),
        ({"hidden_size": "wide"}, "invalid config.json.*hidden_size"),
        ({"vocab_size": 10**12}, "too large.*GiB"),
    ],
)
def test_refused_in_one_line_before_weights_download(
    folder, tmp_path, monkeypatch, changes, reason
):
    edit_config(folder, **changes)
    with (
        hub_of(folder, monkeypatch, tmp_path / "cache") as asked,
        pytest.raises(ModelError, match=reason) as refusal,
    ):
        load("acme/tiny")
    assert "\n" not in str(refusal.value)
    assert "config.json" in asked
    assert "model.safetensors" not in asked


def test_a_cached_model_starts_without_the_hub(folder, tmp_path, monkeypatch):
    (folder / "modeling_tiny.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoConfig": "modeling_tiny.Config"})
    with hub_of(folder, monkeypatch, tmp_path / "cache") as asked:
        online = load("acme/tiny").spec
        with pytest.raises(ModelError, match="hub doesn't offer it"):
            inspect_model("acme/absent")
    assert "modeling_tiny.py" not in asked
    assert load("acme/tiny").spec == online
    assert model_identity(online, "float32") == identity(folder)
    with pytest.raises(ModelError, match="not in the cache, and can't be downloaded"):
        inspect_model("acme/other")


def test_a_model_without_safetensors_is_refused(folder, tmp_path, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with hub_of(folder, monkeypatch, tmp_path / "cache") as asked:
        for source in (folder, "acme/tiny"):
            with pytest.raises(ModelError, match="only safetensors"):
                load(source)
    assert "pytorch_model.bin" not in asked


def test_paths_that_hold_no_model(folder, tmp_path):
    for path, reason in [
        (tmp_path / "absent", "neither a folder nor"),
        (tmp_path, "has no config.json"),
        (folder / "model.safetensors", "isn't a GGUF file"),
    ]:
        with pytest.raises(ModelError, match=reason):
            inspect_model(path)
    (folder / "config.json").write_text("{")
    with pytest.raises(ModelError, match="not valid JSON"):
        inspect_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    expected = inspect_model(folder)
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert inspect_model(folder) == expected


def test_older_spellings_of_rope_settings(folder):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 4096}
    edit_config(folder, rope_parameters={"rope_type": "yarn", "rope_theta": 5e5, **yarn})
    expected = inspect_model(folder)
    edit_config(folder, rope_parameters=None, rope_theta=5e5, rope_scaling={"type": "yarn", **yarn})
    assert inspect_model(folder) == expected
    assert expected.max_positions == 16384


def test_shards(folder, tmp_path, monkeypatch):
    expected = load(folder).weights
    (folder / "model.safetensors").unlink()
    reference_model(tiny_model("llama")).save_pretrained(folder, max_shard_size="60KB")
    with hub_of(folder, monkeypatch, tmp_path / "cache"):
        model = load("acme/tiny")
    assert len(fetch_weights(model.spec)) > 3
    assert torch.equal(model.weights.layers[1].qkv.weight, expected.layers[1].qkv.weight)
    lost = fetch_weights(inspect_model(folder))[1]
    lost.unlink()
    with pytest.raises(ModelError, match=lost.name):
        load(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.pop("model.norm.weight"), "lack model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"is \[3\].*means \[64\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64).char()}), "quantized"),
    ],
)
def test_wrong_tensors_are_named(folder, change, reason):
    edit_weights(folder, change)
    with pytest.raises(ModelError, match=reason):
        load(folder)


def test_a_truncated_file_is_named(folder):
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        load(folder)


def test_identity_follows_weights_config_tokenizer_and_dtype(folder):
    seen = [identity(folder), identity(folder, "bfloat16")]
    assert seen[0] == identity(tiny_model("llama"))
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"][7:8].add_(1))
    seen.append(identity(folder))
    edit_config(folder, rms_norm_eps=1e-3)
    seen.append(identity(folder))
    shutil.copy(tiny_model("llada") / "tokenizer.json", folder)
    seen.append(identity(folder))
    assert len(set(seen)) == 5


def test_large_files_are_hashed_once_until_they_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hashed, real_hash = [], file_cache._hash
    monkeypatch.setattr(file_cache, "_hash", lambda path: hashed.append(path) or real_hash(path))
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(17 << 20))
    first, before = file_cache.file_digest(path), path.stat()
    assert file_cache.file_digest(path) == first
    assert len(hashed) == 1
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_cache.file_digest(path) != first


def test_random_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    spec = inspect_model(folder)
    first, second = (load_model(spec, CPU, "float32", random_weights=True) for _ in range(2))
    assert torch.equal(first.weights.embedding, second.weights.embedding)
    assert model_identity(spec, "float32", random_weights=True) != identity(tiny_model("llama"))


def test_a_spec_unpickles_without_torch(folder):
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(inspect_model(folder)), check=True
    )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/worker",
            "cgroup/pod/worker/memory.max": "max",
            "cgroup/pod/worker/memory.current": "100",
            "cgroup/pod/memory.max": "1000",
            "cgroup/pod/memory.current": "700",
            "cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
            "cgroup/memory/memory.limit_in_bytes": "1000",
            "cgroup/memory/memory.usage_in_bytes": "700",
            "cgroup/memory/memory.stat": "inactive_file 9\ntotal_inactive_file 200",
        },
    ],
)
def test_free_memory_respects_a_container_limit(tmp_path, monkeypatch, files):
    for name, text in {**files, "proc/meminfo": "MemAvailable:  64 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path / "cgroup")
    assert hardware.free_memory(CPU) == 500


def test_unknown_devices_and_dtypes_are_refused(folder):
    for name, reason in [("tpu", "unknown device 'tpu'"), ("cuda:99", "no device cuda:99")]:
        with pytest.raises(ModelError, match=reason):
            hardware.resolve_device(name)
    with pytest.raises(ModelError, match="unknown dtype 'int8'"):
        hardware.resolve_dtype("int8", CPU, inspect_model(folder))


def test_a_stored_head_is_used_though_the_config_ties_it(folder, caplog):
    edit_config(folder, tie_word_embeddings=True)
    tokens = [5, 80, 17, 99]
    with Engine(folder, dtype="float32", device_cache=1 << 20) as engine:
        ours = engine.logits(Request(Layout.of_tokens(tokens)))[0]
    expected = reference_model(tiny_model("llama"))(torch.tensor([tokens])).logits[0, -1]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert "ties its head but stores another" in caplog.text


def test_tensors_that_the_config_has_no_use_for_are_named(folder, caplog):
    def add_harmless(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    edit_config(folder, tie_word_embeddings=True)
    edit_weights(folder, add_harmless)
    assert load(folder).spec.tied_head and not caplog.text
    edit_config(folder, num_hidden_layers=1)
    load(folder)
    assert "9 of its tensors" in caplog.text and "model.layers.1.mlp.up_proj" in caplog.text
