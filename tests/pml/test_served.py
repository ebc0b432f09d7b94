"""The client and `affix schema`, against a server."""

import json
import shutil
from typing import Annotated

import pytest

from affix.cluster.cli import main
from affix.pml import Client, MaxTokens, ServerError, parse_schema, prompt
from support.http_calls import GREEDY, cached, complete, generated, sources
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
