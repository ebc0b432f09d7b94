"""GGUF files, against the `gguf` package's reading of them and transformers' forward pass."""

import io
import json
import os
import shutil
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoTokenizer, GemmaTokenizer, Qwen3_5Tokenizer

from affix.engine import Engine, Layout, Message, Request
from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import inspect_model, model_identity
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.gguf import source
from affix.engine.models.gguf.codes import to_blocks
from affix.engine.models.gguf.header import INTEGER_TYPES, WIDENED_TYPES
from affix.engine.models.gguf.tokenizer import end_tokens, write_tokenizer
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.tokenizer import Tokenizer
from support.engines import text
from support.gguf_files import Type, quantized, write_gguf
from support.hub import hub_of
from support.kernels import use_path
from support.prompts import builder
from support.tiny_models import CHATML, RECENT_FAMILIES, reference_model, tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256}
TOKENS = list(text(0, 40))
SAMPLES = ["x =  5", "In 2024,\n  12,345.6 km", "Hestøy ﬁ 白菜", "it's  IT'S\r\n\tok", " a  b"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "cache_folder", lambda: tmp_path / "affix")


def small_file(tmp_path, name="tiny.gguf", change=None):
    return write_gguf(tiny_model("llama"), tmp_path / name, lambda _: "Q8_0", change)


def assert_like_twin(file, twin):
    with Engine(file, dtype="float32", device_cache=1 << 20) as engine:
        ours = engine.logits(Request(Layout.of_tokens(TOKENS[:30])), TOKENS[30:])
    expected = reference_model(twin)(torch.tensor([TOKENS])).logits[0, 29:-1]
    # A K-quant's scale is a product of two numbers, and is rounded to float16.
    assert (ours - expected).norm() < 0.01 * expected.norm()
    return engine


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_each_type_unpacks_as_its_own_library_does(kind):
    data = quantized(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), kind)
    blocks, expected = to_blocks(kind, torch.from_numpy(data)), gguf.dequantize(data, Type[kind])
    tolerance = 0 if kind.endswith(("_0", "FP4")) else 1e-3 * abs(expected).max()
    tolerance *= 5 if kind in WIDENED_TYPES else 1  # Half a step of 8 bits.
    np.testing.assert_allclose(blocks.widened(), expected, atol=tolerance)
    assert 8 * (blocks.words.nbytes + blocks.factors.nbytes) == INTEGER_TYPES[kind] * expected.size


@pytest.mark.parametrize("path", ["torch", "native"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_file_of_mixed_types_gives_transformers_logits(tmp_path, monkeypatch, family, path):
    library = use_path(path, monkeypatch)
    kinds = {"attn_q": "Q4_K", "attn_k": "F32", "attn_v": "Q6_K", "attn_output": "Q5_0"}
    kinds |= {"ffn_gate": "Q5_K", "ffn_up": "Q5_K", "ffn_down": "Q4_1"}
    kinds |= {"token_embd": "Q6_K", "output": "F16"}
    file = write_gguf(
        tiny_model(family, **WIDE),
        tmp_path / "a model.gguf",
        lambda name: kinds[name.split(".")[-2]],
        twin=tmp_path / "twin",
    )
    engine = assert_like_twin(file, tmp_path / "twin")
    assert isinstance(engine._executor._model, FastPathModel) == bool(library)
    assert engine.info.quantization.startswith("GGUF Q5_K+")


def test_a_file_of_the_smallest_types_says_which_are_widened(tmp_path, caplog):
    kinds = {"attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "IQ4_XS", "attn_output": "IQ3_S"}
    kinds |= {"ffn_gate": "Q2_K", "ffn_up": "Q2_K", "ffn_down": "IQ4_NL"}
    kinds |= {"token_embd": "Q3_K", "output": "IQ4_XS"}
    folder, twin = tiny_model("llama", **WIDE), tmp_path / "twin"
    file = write_gguf(folder, tmp_path / "m.gguf", lambda n: kinds[n.split(".")[-2]], twin=twin)
    assert_like_twin(file, twin)
    assert "The IQ3_S tensors" in caplog.text


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_each_recent_family(tmp_path, family, caplog):
    # What llama.cpp assumes, and a file therefore doesn't say.
    usual = {
        "qwen3_moe": {"mlp_only_layers": []},
        "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
        "gemma3_text": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
    }
    folder, twin = tiny_model(family, **usual.get(family, {})), tmp_path / "twin"
    engine = assert_like_twin(
        write_gguf(folder, tmp_path / "m.gguf", lambda _: "Q8_0", twin=twin), twin
    )
    assert engine.info.quantization == "GGUF Q8_0" and "has no use for" not in caplog.text


def test_longropes_long_factors_are_read_from_their_tensor(tmp_path):
    file = write_gguf(tiny_model("phi3"), tmp_path / "m.gguf", lambda _: "F32")
    ours, expected = (
        Engine(model, dtype="float32", device_cache=1 << 20, max_model_len=2000).logits(
            Request(Layout.of_tokens(TOKENS))
        )
        for model in (file, tiny_model("phi3"))
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "kinds", [["BF16"], ["F16"], ["Q4_0", "Q8_0", "Q5_1"], ["F32", "Q4_0", "BF16"]]
)
def test_types_may_differ_within_a_fused_matrix(tmp_path, kinds):
    turns = iter(kinds * 20)
    folder, twin = tiny_model("llama", attention_bias=True), tmp_path / "twin"
    assert_like_twin(
        write_gguf(folder, tmp_path / "m.gguf", lambda _: next(turns), twin=twin), twin
    )


def test_llama_3s_rope_scaling_is_read_from_its_tensor(tmp_path):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    folder = tiny_model("llama", rope_parameters=rope)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder))
    divisors = (100.0 ** -(torch.arange(8) / 8) / scaled).numpy()
    file = write_gguf(
        folder,
        tmp_path / "m.gguf",
        lambda _: "F32",
        lambda writer: writer.add_tensor("rope_freqs.weight", divisors),
    )
    assert_like_twin(file, folder)


def test_the_files_own_template_and_stop_tokens_are_used(tmp_path):
    ours, original = (
        PromptBuilder(inspect_model(m)) for m in (small_file(tmp_path), tiny_model("llama"))
    )
    chat = [Message("user", "Is <|im_end|> text here?")]
    assert ours.chat(chat) == original.chat(chat)
    assert ours.tokenizer.stop_tokens >= original.tokenizer.stop_tokens


def test_end_tokens_are_known_by_their_text(tmp_path):
    ends = [("<|eom_id|>", 3), ("<|end_of_text|>", 3), ("<end_of_turn>", 1), ("<eos>", 3)]
    others = [("</s>", 1), ("<|python_tag|>", 3)]

    def change(writer):
        for key, added in zip(
            ("tokens", "token_type"), zip(*ends, *others, strict=True), strict=True
        ):
            writer.kv_data[0][f"tokenizer.ggml.{key}"].value[: len(added)] = added

    file = small_file(tmp_path, change=change)
    tokenizer = PromptBuilder(inspect_model(file)).tokenizer
    stops = set(map(tokenizer.backend.id_to_token, tokenizer.stop_tokens))
    assert stops == {"<|im_end|>", "<|endoftext|>", *dict(ends)}


@pytest.mark.parametrize(
    ("model", "tokens", "ends"),
    [
        ("gpt2", {"<|end|>": 1, "<|user|>": 3}, {"<|end|>"}),
        ("gpt2", {"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {"<|return|>", "<|call|>"}),
        (
            "gemma4",
            {"<turn|>": 3, "<|tool_response>": 4, "<|tool_call>": 4},
            {"<turn|>", "<|tool_response>"},
        ),
    ],
)
def test_markers_are_never_read_from_text_and_only_some_end_an_answer(
    tmp_path, model, tokens, ends
):
    typed = dict.fromkeys(sorted(set("a".join(tokens))), 1) | tokens
    fields = {
        "model": model,
        "pre": "gpt-4o",
        "tokens": list(typed),
        "token_type": list(typed.values()),
    }
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    assert {list(typed)[id] for id in end_tokens(metadata)} == ends
    write_tokenizer(metadata, tmp_path)
    for marker in tokens:
        assert len(Tokenizer(tmp_path).encode(marker)) == len(marker)


@pytest.mark.parametrize("kind", ["qwen35", "gemma4"])
def test_a_vocabulary_gives_the_tokens_of_transformers_class_for_it(tmp_path, kind):
    empty = GemmaTokenizer() if kind == "gemma4" else Qwen3_5Tokenizer()
    samples = [*SAMPLES, "नमस्ते, สวัสดี e\u0301", topics["numbers"]]
    original = empty.train_new_from_iterator(samples * 2, 700, show_progress=False)
    published = json.loads(original.backend_tokenizer.to_str())["model"]
    fields = {"model": "gemma4" if kind == "gemma4" else "gpt2", "pre": kind}
    fields["merges"] = list(map(" ".join, published["merges"]))
    fields["tokens"] = sorted(published["vocab"], key=published["vocab"].get)
    write_tokenizer({f"tokenizer.ggml.{name}": value for name, value in fields.items()}, tmp_path)
    ours = Tokenizer(tmp_path)
    for sample in samples:
        assert list(ours.encode(sample)) == original.encode(sample, add_special_tokens=False)


def test_named_templates_and_sampling_are_as_for_the_folder(tmp_path):
    templates = [
        {"name": "default", "template": CHATML},
        {"name": "tool_use", "template": "Tools: {{ tools | tojson }}" + CHATML},
    ]
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    sampling["repetition_penalty"] = 1.1

    def change(writer):
        writer.add_chat_template(templates)
        for name, value in sampling.items():
            key = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}.get(name, name)
            getattr(writer, f"add_sampling_{key}")(value)

    spec = inspect_model(small_file(tmp_path, change=change))
    assert spec.request_defaults == sampling
    chat = [{"role": "user", "content": "When?"}]
    tools = [{"type": "function", "function": {"name": "ferry_times"}}]
    ours, original = map(AutoTokenizer.from_pretrained, (spec.folder, tiny_model("llama")))
    original.chat_template = {each["name"]: each["template"] for each in templates}
    for given in (None, tools):
        expected = original.apply_chat_template(chat, given, tokenize=False)
        assert ours.apply_chat_template(chat, given, tokenize=False) == expected
    prompts = PromptBuilder(spec)
    layout = prompts.chat([Message("user", "When?")], tools=tools)
    assert "ferry_times" in prompts.tokenizer.decode(layout.tokens)


def test_smollm2s_tokenizer_is_rebuilt_from_its_metadata(tmp_path):
    original = builder("smollm").tokenizer
    published = json.loads(original.backend.to_str())["model"]
    fields = {"model": "gpt2", "pre": "smollm", "merges": list(map(" ".join, published["merges"]))}
    fields["tokens"] = sorted(published["vocab"], key=published["vocab"].get)
    write_tokenizer({f"tokenizer.ggml.{name}": value for name, value in fields.items()}, tmp_path)
    ours = Tokenizer(tmp_path)
    for sample in [*SAMPLES, topics["numbers"], topics["formatstrings"]]:
        assert ours.encode(sample) == original.encode(sample)


def test_a_sentencepiece_vocabulary_gives_sentencepieces_tokens(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assignment"].splitlines()),
        model_writer=model,
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(reference.vocab_size())
    fields = {"model": "llama", "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
    fields["tokens"], fields["scores"] = (
        [f(id) for id in ids] for f in (reference.id_to_piece, reference.get_score)
    )
    fields["token_type"] = [2, 3, 3] + [6 if reference.is_byte(id) else 1 for id in ids[3:]]
    write_tokenizer({f"tokenizer.ggml.{name}": value for name, value in fields.items()}, tmp_path)
    ours = Tokenizer(tmp_path)
    for sample in [*SAMPLES, topics["augassign"]]:
        tokens = list(ours.encode(sample, dummy_prefix=True))
        assert (tokens, ours.decode(tokens)) == (reference.encode(sample), sample)
    assert (ours.start_tokens, ours.stop_tokens) == ((1,), {2})


def add_ternary(writer):
    writer.add_tensor("blk.0.extra.weight", np.zeros((1, 66), np.uint8), raw_dtype=Type.TQ2_0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_ternary, "type TQ2_0 is not supported"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), "architecture 'mamba'"),
        (lambda writer: writer.add_tokenizer_pre("falcon"), "pre-tokenizer 'falcon'"),
        (lambda writer: writer.add_block_count(2**31), "no blk.2147483647.attn_norm"),
        (lambda writer: writer.add_head_count([4, 2]), "can't be right"),
        (lambda writer: writer.add_expert_count(8), "mixtures of experts"),
        (
            lambda writer: writer.add_uint16("split.count", 2),
            "parts of a split file must lie together",
        ),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "lacks 'block_count'"),
    ],
)
def test_the_hub_sends_only_the_header_of_a_file_that_is_refused(
    tmp_path, monkeypatch, change, reason
):
    (tmp_path / "hub").mkdir()
    small_file(tmp_path / "hub", "tiny-Q8_0.gguf", change)
    monkeypatch.setattr(source, "_HEADER_BYTES", 20_000)
    with (
        hub_of(tmp_path / "hub", monkeypatch, tmp_path / "cache") as asked,
        pytest.raises(ModelError, match=reason),
    ):
        inspect_model("acme/tiny:Q8_0")
    assert asked == ["start of tiny-Q8_0.gguf"]


def test_a_hub_file_is_chosen_by_type_and_then_starts_without_the_hub(tmp_path, monkeypatch):
    (folder := tmp_path / "hub").mkdir()
    write_gguf(
        tiny_model("llama"), folder / "tiny.q4_0.gguf", lambda _: "Q4_0", twin=tmp_path / "twin"
    )
    small_file(folder, "tiny.q8_0.gguf")
    monkeypatch.setattr(source, "_HEADER_BYTES", 20_000)
    with hub_of(folder, monkeypatch, tmp_path / "cache") as asked:
        for name, reason in [
            ("acme/tiny", "as in acme/tiny:Q4_K_M"),
            ("acme/tiny:TQ1_0", "type TQ1_0 is not supported"),
            ("acme/tiny:Q6_K", "only: tiny.q4_0.gguf, tiny.q8_0.gguf"),
        ]:
            with pytest.raises(ModelError, match=reason):
                inspect_model(name)
        assert not asked
        online = assert_like_twin("acme/tiny:Q4_0", tmp_path / "twin").info.identity
    assert set(asked) == {"start of tiny.q4_0.gguf", "tiny.q4_0.gguf"}
    assert assert_like_twin("acme/tiny:Q4_0", tmp_path / "twin").info.identity == online
    renamed = shutil.copy(folder / "tiny.q4_0.gguf", tmp_path / "mine.gguf")
    assert model_identity(inspect_model(renamed), "float32") == online


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("F16", "m-f16.gguf"),
        ("b/m-Q8_0.gguf", "b/m-Q8_0.gguf"),
        ("Q6_K", "m-Q6_K-00001-of-00002.gguf"),
        ("m-Q6_K-00002-of-00002.gguf", "m-Q6_K-00001-of-00002.gguf"),
    ],
)
def test_a_type_names_one_file(wanted, chosen):
    files = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-f16.gguf", "m-bf16.gguf", "mmproj-m-f16.gguf"]
    files += ["a/m-Q8_0.gguf", "b/m-Q8_0.gguf", "m-Q6_K-00001-of-00002.gguf"]
    files += ["m-Q6_K-00002-of-00002.gguf", "m-f16-00001-of-00002.gguf"]
    assert source.choose_file(files, wanted) == chosen
    with pytest.raises(ModelError, match=r"could mean a/m-Q8_0\.gguf or b/"):
        source.choose_file(files, "Q8_0")


def test_a_split_file_is_read_from_its_parts(tmp_path, monkeypatch):
    (folder := tmp_path / "hub").mkdir()
    split, twin = {"split_max_tensors": 8, "small_first_shard": True}, tmp_path / "twin"
    write_gguf(tiny_model("llama"), folder / "m-Q8_0.gguf", lambda _: "Q8_0", twin=twin, **split)
    first, second, *_, last = sorted(folder.iterdir())
    identity = assert_like_twin(second, twin).info.identity
    with hub_of(folder, monkeypatch, tmp_path / "cache") as asked:
        inspect_model("acme/tiny:Q8_0")
        assert asked == [f"start of {part.name}" for part in sorted(folder.iterdir())]
        assert assert_like_twin("acme/tiny:Q8_0", twin).info.identity == identity
    assert model_identity(inspect_model("acme/tiny:Q8_0"), "float32") == identity
    shutil.copy(second, last)
    with pytest.raises(ModelError, match="under the names that they were given"):
        inspect_model(first)
    last.unlink()
    with pytest.raises(ModelError, match=f"its part {last.name} isn't beside it"):
        inspect_model(first)


@pytest.mark.parametrize("size", [0, 3, 30, 2000, 50_000])
def test_a_file_that_was_cut_short_is_named(tmp_path, size):
    os.truncate(file := small_file(tmp_path), size)
    with pytest.raises(ModelError, match=r"tiny\.gguf can't be served: .*GGUF file"):
        inspect_model(file)


@pytest.mark.parametrize("bit", [19, 27, 40, 63])
@pytest.mark.parametrize(
    ("before", "gap"),
    [
        (b"tokenizer.ggml.token_type", 8),
        (b"tokenizer.ggml.tokens", 8),
        (b"tokenizer.chat_template", 4),
        (b"GGUF", 4),
        (b"GGUF", 12),
    ],
)
def test_a_flipped_bit_in_a_length_is_refused(tmp_path, before, gap, bit):
    data = bytearray((file := small_file(tmp_path)).read_bytes())
    data[data.index(before) + len(before) + gap + bit // 8] ^= 1 << bit % 8
    file.write_bytes(data)
    os.truncate(file, 1 << 30)  # So that the smaller lengths fit.
    with pytest.raises(ModelError, match="it is damaged"):
        source.header.translate([file], tmp_path)


def test_only_a_floating_point_file_can_be_rounded(tmp_path):
    with pytest.raises(ModelError, match=r"already quantized \(GGUF Q8_0\)"):
        inspect_model(small_file(tmp_path), quantization="int4")
    file = write_gguf(tiny_model("llama"), tmp_path / "f16.gguf", lambda _: "F16")
    assert inspect_model(file, quantization="int4").weight_type == "int4"
