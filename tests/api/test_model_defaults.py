"""Sampling as a model's publisher meant it, and a chat template of the operator's."""

import json
import shutil

import pytest

from affix.engine.models.checkpoint import inspect_model
from affix.engine.text.template import read_chat_template
from support.http_calls import chat, generated, ok, refusal, user
from support.local_server import local_server
from support.tiny_models import tiny_model

PUBLISHED = {"temperature": 1.4, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}Réponse :"


def with_generation_config(family, folder, **values):
    shutil.copytree(tiny_model(family), folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


def answer(server, content="Hello", **fields):
    body = {"messages": user(content), "seed": 1, "ignore_eos": True, "return_token_ids": True}
    return generated(ok(server.http.post("/v1/chat/completions", json=body | fields)))


def test_they_fill_in_only_what_a_request_leaves_out(tmp_path):
    folder = with_generation_config("llama", tmp_path, **PUBLISHED, max_new_tokens=30)
    engine = {"max_model_len": 100}
    with (
        local_server(folder, engine=engine) as server,
        local_server(folder, engine=engine, generation_config=False) as plain,
    ):
        assert answer(server) == answer(plain, **PUBLISHED, max_tokens=30)
        assert answer(server) == answer(server, temperature=None) != answer(plain, max_tokens=30)
        own = {"top_k": 0, "max_tokens": 40}
        assert answer(server, **own) == answer(plain, **PUBLISHED | own)
        assert len(answer(plain)) > 30 > len(answer(server, "x" * 60))
        state = ok(server.http.get("/v1/cluster"))
        assert state["model"]["request_defaults"] == PUBLISHED | {"max_tokens": 30}


def test_dream_is_greedy_unless_told_otherwise(tmp_path):
    folder = with_generation_config("dream", tmp_path, repetition_penalty=1.05, top_k=None)
    with local_server(folder) as server:
        greedy = answer(server, max_tokens=16, temperature=0)
        assert (
            answer(server, max_tokens=16) == greedy != answer(server, max_tokens=16, temperature=3)
        )


def test_values_that_no_request_could_have_are_left_out(tmp_path, caplog):
    values = {"temperature": "hot", "top_p": 7, "top_k": 2.5, "min_p": 0.1, "max_new_tokens": True}
    spec = inspect_model(with_generation_config("llama", tmp_path, **values))
    assert spec.request_defaults == {"min_p": 0.1}
    assert "temperature of 'hot' is ignored" in caplog.text


def test_a_block_causal_model_keeps_its_own_blocks():
    with local_server(tiny_model("sdar")) as server:
        assert generated(chat(server, "Hello", block_length=4)) == generated(chat(server, "Hello"))
        body = {"messages": user("Hello"), "block_length": 32}
        assert "always 4" in refusal(server.http.post("/v1/chat/completions", json=body))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_template_file_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "t.jinja").write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    assert read_chat_template(tmp_path / "t.jinja") == TEMPLATE


def test_a_template_takes_the_place_of_the_models():
    with local_server(tiny_model("llama"), engine={"chat_template": TEMPLATE}) as server:
        assert bytes(chat(server, "Hi")["prompt_token_ids"]).decode() == "[user] Hi\nRéponse :"


@pytest.mark.parametrize(
    ("content", "reason"),
    [("\n{% for m in messages %}", "line 2, isn't valid Jinja"), ("", "never reads `messages`")],
)
def test_a_file_that_is_no_template_is_named(tmp_path, content, reason):
    (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(ValueError, match=rf"t\.jinja.*{reason}"):
        read_chat_template(tmp_path / "t.jinja")
