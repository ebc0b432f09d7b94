"""`affix collection`, against a server."""

import json
import struct

import pyarrow
import pyarrow.parquet
import pytest

from affix.cluster.catalog import collections, upkeep
from affix.cluster.cli import main
from affix.cluster.commands import sync
from support.http_calls import chat, fresh, ok, sources
from support.local_server import local_server
from support.tiny_models import tiny_model

NOTICE = "Færgen går kl. 7:40 fra den nordre kaj.\nCafé og “vafler” om bord."


@pytest.fixture(scope="module")
def server():
    with local_server(tiny_model("llama"), max_body_bytes=2**14) as running:
        yield running


@pytest.fixture
def affix(server, capsys):
    def run(*arguments, status=0):
        assert main(["collection", *map(str, arguments), "--url", server.url]) == status
        return "".join(capsys.readouterr())

    yield run
    server.http.delete("/v1/collections/c")


def held(server):
    path = "/v1/collections/c/documents"
    names = [each["name"] for each in ok(server.http.get(path))["data"]]
    return {name: ok(server.http.get(f"{path}/{name}"))["text"] for name in names}


def test_a_folder_is_sent_once_and_then_only_its_changes(server, affix, tmp_path):
    (tmp_path / "sub").mkdir()
    texts = {"a.txt": fresh(), "b.md": fresh(), "sub/c.txt": fresh()}
    for name, words in texts.items():
        (tmp_path / name).write_text(words + "\n")
    said = affix("sync", "c", tmp_path, "--match", "--warm")
    assert "3 sent, 0 removed, 0 unchanged" in said and "3 of 3 documents are warm" in said
    assert held(server) == texts
    assert sources(chat(server, f"{texts['b.md']} {texts['a.txt']}?")) == ["device"] * 2

    (tmp_path / "a.txt").unlink()
    (tmp_path / "b.md").write_text("Edited.")
    assert "1 sent, 1 removed, 1 unchanged" in affix("sync", "c", tmp_path, "--no-warm")
    assert affix("list").splitlines()[1].split()[:5] == ["c", "2", "1", "off", "71"]
    assert affix("show", "c").splitlines()[-1].split()[1:] == ["64", "device", "sub/c.txt"]
    assert json.loads(affix("show", "c", "--json"))["collection"]["match"]
    assert "idle time" in affix("sync", "c", tmp_path)
    affix("rm", "c")
    assert affix("list") == "There are no collections.\n"
    assert "no collection 'c'" in affix("show", "c", status=1)


def test_files_as_people_save_them(server, affix, tmp_path):
    encodings = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
    for encoding in encodings:
        (tmp_path / encoding).write_text(NOTICE + "\n", encoding, newline="\r\n")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    (tmp_path / "table.bin").write_bytes(struct.pack("<100h", *range(100)))
    (tmp_path / "blank.txt").write_text("\n")
    (tmp_path / ".hidden").write_text("Not a document.")
    said = affix("sync", "c", tmp_path, "--no-warm")
    assert held(server) == dict.fromkeys(encodings, NOTICE)
    for skipped in ("photo.png: it is binary", "table.bin: it is binary", "blank.txt: it is empty"):
        assert f"Skipped {skipped}" in said


def test_what_the_server_refuses_is_named_and_the_rest_arrives(server, affix, tmp_path):
    texts = {f"{number:02}": fresh(1000) for number in range(40)}
    for name, words in (texts | {"07-long": "x" * 5000, "08-huge": "x" * 20_000}).items():
        (tmp_path / name).write_text(words)
    said = affix("sync", "c", tmp_path, "--no-warm", status=1)
    assert "07-long: it is longer than the context" in said and "08-huge: it is larger" in said
    assert held(server) == texts


def test_an_interrupted_sync_goes_on_from_there(server, affix, tmp_path, monkeypatch):
    rows = [{"id": number, "page_content": fresh()} for number in range(10)]
    (path := tmp_path / "chunks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sync, "_BATCH_DOCUMENTS", 3)
    monkeypatch.setattr(sync, "_PAGE", 4)
    call = sync.RemoteCollection.call

    def interrupted(self, method, **body):
        if any(each["name"] == "6" for each in body.get("documents", ())):
            raise KeyboardInterrupt
        return call(self, method, **body)

    with monkeypatch.context() as patched:
        patched.setattr(sync.RemoteCollection, "call", interrupted)
        affix("sync", "c", path, "--no-warm", status=130)
    assert "4 sent, 0 removed, 6 unchanged" in affix("sync", "c", path, "--no-warm")
    assert held(server) == {str(row["id"]): row["page_content"] for row in rows}

    for module in (collections, upkeep):
        monkeypatch.setattr(module, "DELETIONS_AT_ONCE", 3)
    assert ok(server.http.put("/v1/collections/c", json={"documents": []}))["documents"] == 0
    affix("sync", "c", path, "--no-warm")
    affix("rm", "c")
    assert "10 sent" in affix("sync", "c", path, "--no-warm")


def test_parquet_chunks_without_names_are_known_by_their_text(server, affix, tmp_path):
    texts, path = [fresh() for _ in range(3)], tmp_path / "chunks.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": texts}), path)
    assert "give --text-field, from body" in affix("sync", "c", path, status=1)
    affix("sync", "c", path, "--text-field", "body", "--no-warm")
    pyarrow.parquet.write_table(pyarrow.table({"Text": [*texts[::-1], texts[0]]}), path)
    assert "0 sent, 0 removed, 3 unchanged" in affix("sync", "c", path, "--no-warm")
    assert sorted(held(server).values()) == sorted(texts)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no documents"),
        ('{"name": "b", "text": "new"}\n{"text": ', "line 2: not valid JSON"),
        ('{"name": "b", "text": "x"}\n{"name": "b", "text": "y"}', "line 1 is also named 'b'"),
    ],
)
def test_a_bad_file_changes_nothing(server, affix, tmp_path, content, cause):
    (path := tmp_path / "chunks.jsonl").write_text('{"name": "a", "text": "kept"}')
    affix("sync", "c", path, "--no-warm")
    path.write_text(content)
    assert cause in affix("sync", "c", path, status=1)
    assert "No such file" in affix("sync", "c", tmp_path / "missing", status=1)
    assert held(server) == {"a": "kept"}
