"""`affix collection`, against a server."""

import csv
import gzip
import json
import os
import shutil
import struct

import pyarrow
import pyarrow.parquet
import pytest

from affix.cluster.catalog import collections, reconciler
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
    said = affix("sync", "c", tmp_path, "--no-warm", status=1)
    assert held(server) == dict.fromkeys(encodings, NOTICE)
    for skipped in (
        "photo.png: it is a damaged PNG image",
        "table.bin: it is binary",
        "blank.txt: it is empty",
    ):
        assert f"Skipped {skipped}" in said


FERRY = {
    "cp1251": "Паром отходит от северного причала в семь сорок утра.",
    "koi8-r": "Паром отходит от северного причала в семь сорок утра.",
    "cp1250": "Přívoz odplouvá ze severního mola v sedm čtyřicet ráno.",
    "mac-roman": "Le bac quitte le quai nord à sept heures, café et crêpes à bord.",
    "shift_jis": "フェリーは朝七時四十分に北の桟橋から出発します。",
    "gbk": "渡轮早上七点四十分从北码头出发。船上有咖啡。",
    "utf-8": NOTICE,
}


def test_each_code_page_is_read_and_named(server, affix, tmp_path):
    for encoding, text in FERRY.items():
        (tmp_path / encoding).write_text(text, encoding)
    said = affix("sync", "c", tmp_path, "--no-warm")
    assert held(server) == FERRY
    assert [name for name in FERRY if f"Read {name} as " not in said] == ["utf-8"]


def test_a_stated_encoding_is_for_the_files_that_are_not_unicode(server, affix, tmp_path):
    (tmp_path / "short").write_text("Ёж", "cp866")
    (tmp_path / "unicode").write_text(NOTICE, "utf-8")
    affix("sync", "c", tmp_path, "--no-warm", "--encoding", "cp866")
    assert held(server) == {"short": "Ёж", "unicode": NOTICE}
    (tmp_path / "short").write_bytes(NOTICE.encode() + b"\x92 and more")
    said = affix("sync", "c", tmp_path, "--no-warm", "--encoding", "utf-8", status=1)
    assert "Skipped short: line 2: byte 0x92" in said and held(server)["short"] == "Ёж"
    assert "Read short as " in affix("sync", "c", tmp_path, "--no-warm")


def test_any_name_is_synced_and_a_file_matches_its_own_text(server, affix, tmp_path):
    names = [f"a{mark}b.txt" for mark in "\u3000\xa0\u202f\u200c\xad"] + ["c\u3000"]
    texts = {name: f"{fresh()}\ufeff{fresh()}" for name in names}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8-sig")
    affix("sync", "c", tmp_path, "--match", "--warm")
    assert held(server) == texts
    assert sources(chat(server, (tmp_path / names[0]).read_text("utf-8") + "?")) == ["device"]
    assert "0 sent, 0 removed, 6 unchanged" in affix("sync", "c", tmp_path, "--no-warm")


def relink(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


UNREAD = {
    "too large": lambda file: os.truncate(file, 17 << 20),
    "unpacks too large": lambda file: file.write_bytes(gzip.compress(b"a" * (17 << 20))),
    "undecodable": lambda file: file.write_bytes("Cut short".encode("utf-16")[:-1]),
    "a NUL": lambda file: file.write_text(fresh(1000) + "\0"),
    "emptied": lambda file: file.write_text(""),
    "refused": lambda file: file.write_text("x" * 20_000),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
    "a dangling link": lambda file: relink(file, "nowhere"),
    "a link to itself": lambda file: relink(file, file),
    "its folder dangles": lambda file: relink(file.parents[1], "nowhere"),
    "its folder is a link": lambda file: relink(file.parent, file.parents[1]),
}


@pytest.mark.parametrize("change", [*UNREAD, "its folder can't be listed"])
def test_only_a_file_that_is_gone_removes_its_document(
    server, affix, tmp_path, monkeypatch, change
):
    (tmp_path / "a/b").mkdir(parents=True)
    texts = {name: fresh() for name in ("a/b/unread", "kept", "a.gone")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    affix("sync", "c", tmp_path, "--no-warm")

    def denied(path, scandir=os.scandir):  # Permissions wouldn't stop root.
        if str(path).endswith("/a/b"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    UNREAD.get(change, lambda _: monkeypatch.setattr(os, "scandir", denied))(
        tmp_path / "a/b/unread"
    )
    (tmp_path / "a.gone").unlink()
    del texts["a.gone"]
    said = affix("sync", "c", tmp_path, "--no-warm", status=1)
    assert "Skipped " in said and "0 sent, 1 removed" in said and held(server) == texts


def test_an_empty_folder_removes_nothing(server, affix, tmp_path):
    (tmp_path / "a").write_text("Kept.")
    affix("sync", "c", tmp_path, "--no-warm")
    (tmp_path / "a").unlink()
    assert "holds no documents" in affix("sync", "c", tmp_path, status=1)
    assert held(server) == {"a": "Kept."}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("text", [" ", "x" * 20_000], ids=["emptied", "refused"])
def test_a_chunk_that_is_skipped_keeps_its_document(server, affix, tmp_path, named, text):
    def sync_chunks(*texts, status=0):
        rows = [{"text": text, "id": id if named else None} for id, text in enumerate(texts)]
        (tmp_path / "chunks").write_text("\n".join(map(json.dumps, rows)))
        affix("sync", "c", tmp_path / "chunks", "--no-warm", status=status)

    sync_chunks("One.", "Two.")
    sync_chunks("One.", text, status=1)
    assert sorted(held(server).values()) == ["One.", "Two."]


def test_a_name_that_the_server_refuses_holds_up_no_other(server, affix, tmp_path):
    rows = [{"name": name, "text": "Text."} for name in ("a", "b" * 5000, "c")]
    (path := tmp_path / "chunks.json").write_text(json.dumps(rows))
    assert "it was refused" in affix("sync", "c", path, "--no-warm", status=1)
    assert held(server).keys() == {"a", "c"}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_csv_file_holds_chunks_and_any_other_is_one_document(server, affix, tmp_path, delimiter):
    texts = {"007": NOTICE, "1.0": 'Say "yes", or; no.', "NA": "2024-01-02"}
    with (tmp_path / "chunks.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("ID", "Text"), *texts.items()])
    affix("sync", "c", tmp_path / "chunks.csv", "--no-warm")
    assert held(server) == texts
    (tmp_path / "notes.md").write_text(notes := "# Notes\n\ntext\n{a}, b")
    affix("sync", "c", tmp_path / "notes.md", "--no-warm")
    assert held(server) == texts | {"notes.md": notes}


def test_what_the_server_refuses_is_named_and_the_rest_arrives(server, affix, tmp_path):
    texts = {f"{number:02}": fresh(1000) for number in range(40)}
    texts["07-longer-than-the-context"] = "x" * 5000
    for name, words in (texts | {"08-huge": "x" * 20_000}).items():
        (tmp_path / name).write_text(words)
    said = affix("sync", "c", tmp_path, "--no-warm", status=1)
    assert "08-huge: it is larger" in said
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

    for module in (collections, reconciler):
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
        ('{"text": "a"}\n{"text": "Cut \\ud83d"}', "chunks.jsonl: line 2: '\\ud83d' is half"),
        ('[{"text": "a"},\n', "the array is cut short"),
        ('id,text\n1,"5 inch\n2,"Two"\n', "line 2: not valid CSV"),
        ("id,body\n1,One\n", "give --text-field"),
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
