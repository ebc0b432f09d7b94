"""The client and `affix schema`, against a server."""

import asyncio
import json
import shutil
from typing import Annotated

import pytest

from affix.cluster.cli import main
from affix.pml import (
    AsyncClient,
    Client,
    Documents,
    MaxTokens,
    ServerError,
    parse_schema,
    prompt,
    role,
)
from support.http_calls import GREEDY, cached, chat, complete, fresh, generated, sources, span, text
from support.local_server import local_server
from support.prompts import builder
from support.tiny_models import FIXTURES, tiny_model


@pytest.fixture(scope="module")
def server():
    with local_server(tiny_model("llama"), api_key="a-test-key") as running:
        yield running


@pytest.fixture
def affix(server, capsys, monkeypatch):
    monkeypatch.setenv("AFFIX_URL", server.url)
    monkeypatch.setenv("AFFIX_API_KEY", "a-test-key")

    def run(*arguments, status=0):
        assert main(["schema", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run


@prompt
def letter(name: Annotated[str, MaxTokens(8)], formal=False):
    f"Write to {name} about the harvest."  # noqa: B021
    if formal:
        "Be formal."


def test_the_client_registers_on_first_use_and_after_a_loss(server, affix):
    with Client() as client:
        first = client.complete(letter("Ada", formal=True), **GREEDY)
        again = client.complete(letter("Bo"), **GREEDY)
        assert (cached(first), sources(again)) == (0, ["device"])
        affix("rm", letter.schema.name)
        assert "".join(client.stream(letter("Bo"), **GREEDY)) == again["choices"][0]["text"]
        with pytest.raises(ServerError, match="'name' is too long") as caught:
            client.complete(letter("Bartholomew"))
        assert caught.value.status == 400
    affix("rm", letter.schema.name)


@prompt
def reader(found: Documents, question: Annotated[str, MaxTokens(8)]):
    with role("system"):
        "You read."
    f"Sources:\n{found}\nSo: {question}"


def shown(answer):
    return "".join(piece["text"] for piece in answer["affix"]["prompt_pieces"])


def test_retrieved_documents_are_spans_in_their_order(server, affix):
    one, two = f'<a href="{fresh(20)}">\n  &amp;', fresh(40)
    complete(server, [span(two), text("?")])
    with Client() as client:
        answer = client.complete(reader([two, one], "Why?"), **GREEDY, return_prompt_pieces=True)
        assert f"Sources:\n{two}\n\n{one}\nSo: Why?" in shown(answer)
        documents = [each for each in answer["affix"]["spans"] if each["tokens"] > 30]
        assert [each["source"] for each in documents] == ["device", "computed"]
        assert set(sources(client.complete(reader((one, two), "How?"), **GREEDY))) == {"device"}
        assert generated(client.complete(reader([], "Who?"), **GREEDY))
        with pytest.raises(ServerError, match='need positions "packed"'):
            client.complete(reader([one], "Why?"), positions="schema")
    with pytest.raises(TypeError, match="list of strings"):
        reader(one, "Why?")
    affix("rm", reader.schema.name)


def test_an_argument_outgrows_its_room_on_request(server, affix):
    call = letter("Bartholomew the Elder")
    with Client() as client:
        answer = client.complete(call, **GREEDY, long_arguments=True, return_prompt_pieces=True)
        assert "Write to Bartholomew the Elder about" in shown(answer)
        with pytest.raises(ServerError, match='needs positions "packed"'):
            client.complete(call, long_arguments=True, positions="schema")
    affix("rm", letter.schema.name)


def test_a_reply_takes_the_room_that_is_left():
    short = local_server(tiny_model("llama"), engine={"max_model_len": 128})
    with short as server, Client(server.url) as client:
        assert client.complete(letter("Bo"), ignore_eos=True)["usage"]["total_tokens"] == 128


def test_a_prompt_opens_a_chat_whose_later_messages_stay_text(server, affix):
    later = [
        {"role": "assistant", "content": [span("0")]},
        {"role": "user", "content": "<prompt>More.</prompt>"},
    ]
    with Client() as client:
        alone = client.chat(letter("Bo"), **GREEDY)
        assert generated(alone) == generated(client.complete(letter("Bo"), **GREEDY))
        answer = client.chat(letter("Bo"), later, **GREEDY, cache=False)
        chunks = list(client.stream_chat(letter("Bo"), later, **GREEDY, cache=False))
    messages = [{"role": "user", "content": "Write to Bo about the harvest."}, *later]
    plain = chat(server, "", messages=messages, cache=False)
    assert answer["prompt_token_ids"] == plain["prompt_token_ids"]
    streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert streamed == plain["choices"][0]["message"]["content"]
    affix("rm", letter.schema.name)


def test_the_async_client_does_the_same(server, affix):
    async def ask(call):
        async with AsyncClient() as client:
            whole = await client.complete(call, **GREEDY)
            affix("rm", letter.schema.name)
            pieces = [piece async for piece in client.stream(call, **GREEDY)]
            assert "".join(pieces) == whole["choices"][0]["text"]
            assert generated(await client.chat(call, **GREEDY)) == generated(whole)
            chunks = [chunk async for chunk in client.stream_chat(call, **GREEDY)]
            assert chunks[-1]["choices"][0]["finish_reason"] == "length"
            with pytest.raises(ServerError, match="too long"):
                await client.chat(letter("Bartholomew"))
            return whole

    with Client() as client:
        expected = client.complete(letter("Bo"), **GREEDY)
    assert generated(asyncio.run(ask(letter("Bo")))) == generated(expected)
    affix("rm", letter.schema.name)


def test_add_list_show_edit_and_remove(server, affix, tmp_path):
    path, body = tmp_path / "s.xml", '<module name="a" src="a.txt"/><module name="b">Kept.</module>'
    path.write_text(f'<schema name="files">{body}</schema>')
    (tmp_path / "a.txt").write_text("if a < b: <user>")

    def ask():
        pml = '<prompt schema="files"><a/><b/>Why?</prompt>'
        return sources(complete(server, pml, prompt_format="pml"))

    assert affix("add", path, "--warm") == "Added files: 2 spans, 21 tokens.\n"
    assert ask() == ["device", "device"]
    assert affix("list").splitlines()[1].split() == ["files", "2", "21", "no", "never"]
    shown = parse_schema(affix("show", "files"))
    assert shown.children[0].children[0].pieces == ("if a < b: <user>",)

    (tmp_path / "a.txt").write_text("Edited.")
    affix("add", path)
    assert ask() == ["computed", "device"]
    affix("rm", "files")
    assert affix("list") == "There are no schemas.\n"
    assert "files" in affix("show", "files", status=1)


@pytest.mark.parametrize("positions", ["packed", "schema"])
def test_all_anchors_equal_no_reuse(server, affix, positions):
    path = FIXTURES / "pml/long-spelling.xml"
    affix("add", path)
    assert affix("show", "garden") == path.read_text("utf-8")
    pml = '<prompt schema="garden"><plot town=" Rome"><sun/></plot><notes/>What grows?</prompt>'
    answers = [
        generated(complete(server, pml, prompt_format="pml", positions=positions, **options))
        for options in ({"anchor_ratio": 1}, {"cache": False})
    ]
    assert answers[0] == answers[1]
    affix("rm", "garden")


def test_check_needs_no_weights(affix, tmp_path):
    folder = shutil.copytree(
        builder("smollm").spec.folder,
        tmp_path / "model",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    arguments = "check", FIXTURES / "pml/long-spelling.xml", "--model", folder, "--dtype", "float32"
    modules = {
        module["name"]: module for module in json.loads(affix(*arguments, "--json"))["modules"]
    }
    tokens = len(builder("smollm").tokenizer.encode("It faces south."))
    assert modules["plot/sun"]["tokens"] == tokens
    assert modules["plot/sun"]["kv_bytes"] == tokens * 30 * 2 * 3 * 64 * 4
    assert modules["plot/sun"]["start"] == modules["plot/shade"]["start"]
    assert modules["intro/chatty"]["kv_bytes"] == 0
    assert "plot/sun/notes" in affix(*arguments)


def test_check_names_the_file_and_line(affix, tmp_path):
    (path := tmp_path / "bad.xml").write_text('<schema name="s">\n<union>a</union></schema>')
    assert affix("check", path, status=1).startswith(f"affix: {path}: line 2, column 1: a <union>")
