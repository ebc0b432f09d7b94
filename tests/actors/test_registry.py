"""One contract for SQLite and Redis."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import redis

from affix.actors.registry import open_registry
from affix.actors.registry.interface import JOURNAL_LENGTH, Declaration, RegistryError
from support.redis_server import PASSWORD, RedisServer
from support.waiting import wait_for

ROW = Declaration("acme", "schema", "trips", "<schema/>", ("a", "b"), 7, 1.5, 99.25, ("", "salt"))

KINDS = ("schema", "span")

WRITER = """
import sys
from affix.actors.registry import open_registry
from affix.actors.registry.interface import Declaration

registry, revision = open_registry(sys.argv[1], sys.argv[2]), ""
assert "ray" not in sys.modules
for number in range(100_000):
    row = Declaration("", "span", str(number), "text " * 1000)
    revision = registry.write({row.key: row}, revision)
    print(number, flush=True)
"""


@pytest.fixture(params=["sqlite", "redis"])
def server(request, tmp_path):
    with ExitStack() as stack:
        yield stack.enter_context(RedisServer(tmp_path)) if request.param == "redis" else None


@pytest.fixture
def connect(server, tmp_path):
    with ExitStack() as stack:
        yield lambda namespace="affix": stack.enter_context(
            closing(open_registry(tmp_path, server and server.url, namespace))
        )


def write(registry, row):
    return registry.write({row.key: row}, registry.revision())


def test_rows_are_written_replaced_and_deleted(connect):
    writer, reader = connect(), connect()
    assert (reader.versions(), reader.read([ROW.key]), reader.read([])) == (("", {}), [], [])
    first = write(writer, ROW)
    assert (reader.versions(), reader.read([ROW.key])) == ((first, {ROW.key: first}), [ROW])
    second = write(writer, replace(ROW, text="new"))
    assert reader.revision() == second != first
    assert reader.read([ROW.key])[0].text == "new"
    third = writer.write({ROW.key: None}, second)
    assert (reader.versions(), reader.read([ROW.key])) == ((third, {}), [])


def test_a_write_from_an_old_revision_changes_nothing(connect):
    registry = connect()
    revision = write(registry, ROW)
    assert registry.write({ROW.key: None}, "") is None
    assert (registry.revision(), registry.read([ROW.key])) == (revision, [ROW])


def test_tenants_kinds_and_namespaces_keep_apart_whatever_their_text(connect):
    registry = connect()
    texts = ["", "a:b", "a", "b", "'; DROP TABLE declared; --", '"]', "../é\r\n😀", "1", "01"]
    rows = [
        Declaration(t, kind, n, t + "\0\ud800" + n) for t in texts for n in texts for kind in KINDS
    ]
    for row in rows:
        write(registry, row)
    assert set(registry.versions()[1]) == {row.key for row in rows}
    assert registry.read([row.key for row in rows]) == rows
    assert connect("../other").versions() == ("", {})


def test_concurrent_writers_lose_no_update(connect):
    def add_twenty(registry):
        for _ in range(20):
            while True:
                revision = registry.revision()
                (row,) = registry.read([ROW.key])
                if registry.write({row.key: replace(row, tokens=row.tokens + 1)}, revision):
                    break

    first, second = connect(), connect()
    write(first, replace(ROW, tokens=0))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add_twenty, [first, first, second]))
    assert second.read([ROW.key])[0].tokens == 60


def test_acknowledged_writes_survive_killing_everything(server, connect, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path, server.url if server else ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(50)]
        writer.kill()
        if server:
            server.kill()
        acknowledged += writer.stdout.readlines()
    if server:
        server.start()
    registry = connect()
    rows = registry.read(list(registry.versions()[1]))
    assert {row.name for row in rows} >= {line.strip() for line in acknowledged}
    assert {row.text for row in rows} == {"text " * 1000}


def test_another_format_is_refused(server, connect, tmp_path):
    write(connect(), ROW)
    if server:
        with redis.Redis.from_url(server.url) as client:
            client.hset("affix:{affix}:meta", "format", 3)
    else:
        with closing(sqlite3.connect(tmp_path / "registry" / "affix.sqlite3")) as database:
            database.execute("PRAGMA user_version = 3")
    with pytest.raises(RegistryError, match="has format 3"):
        connect()


def test_the_format_rises_with_the_first_lead_in_and_stays(server, connect, tmp_path):
    def stored_format():
        if server:
            with redis.Redis.from_url(server.url) as client:
                return int(client.hget("affix:{affix}:meta", "format"))
        with closing(sqlite3.connect(tmp_path / "registry" / "affix.sqlite3")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    sampled = replace(ROW, kind="span", name="id", lead_in="A sample.")
    formats = []
    for row in (ROW, sampled, ROW):
        write(connect(), row)
        formats.append(stored_format())
    assert formats == [1, 2, 2]
    assert "lead_in" not in ROW.to_json()
    assert connect().read([ROW.key, sampled.key]) == [ROW, sampled]


def test_a_damaged_file_is_named_and_kept(tmp_path):
    path = tmp_path / "registry" / "affix.sqlite3"
    path.parent.mkdir()
    path.write_text("not a database " * 100)
    with pytest.raises(RegistryError, match=r"affix\.sqlite3: file is not a database"):
        open_registry(tmp_path)
    assert path.read_text() == "not a database " * 100


def test_a_client_outlasts_a_restart_of_redis(tmp_path):
    with RedisServer(tmp_path) as server, closing(open_registry(tmp_path, server.url)) as registry:
        write(registry, ROW)
        server.kill()
        with pytest.raises(RegistryError, match=f"127.0.0.1:{server.port}"):
            registry.revision()
        server.start()
        assert registry.read([ROW.key]) == [ROW]


def test_redis_errors_are_one_line_without_the_password(tmp_path):
    with RedisServer(tmp_path) as server:
        wrong, malformed = (server.url.replace(PASSWORD, PASSWORD + end) for end in ("x", "/x"))
        for url in (wrong, malformed, server.url.replace("redis:", "http:")):
            with pytest.raises(RegistryError) as caught:
                open_registry(tmp_path, url)
            assert PASSWORD not in str(caught.value) and "\n" not in str(caught.value)


def test_a_batch_is_written_whole_or_not_at_all(connect):
    registry = connect()
    revision = write(registry, ROW)
    settings = {"match": True, "anchor_ratio": 0.1, "salt": "s", "warm": True, "edition": "e"}
    rows = [Declaration("", "collection", "c", "", **settings)]
    rows += [Declaration("", "document", f"c/{n}", f"text {n}", (str(n),)) for n in range(10_000)]
    changes = {ROW.key: None} | {row.key: row for row in rows}
    assert registry.write(changes, "") is None
    assert registry.versions() == (revision, {ROW.key: revision})
    assert registry.write(changes, revision)
    assert connect().read(list(changes)) == rows


def test_responses_are_each_tenants_own_bounded_and_expiring(connect):
    def held(tenant):
        return "".join(id for id in "abcdef" if reader.response(tenant, id))

    writer, reader = connect(), connect()
    writer.keep_response("other", "a", "å" * 5, 600, 30)
    for seconds, id in enumerate("abccd", 600):
        writer.keep_response("acme", id, "å" * 5, seconds, 30)
    assert (held("acme"), held("other"), reader.response("acme", "d")) == ("bcd", "a", "å" * 5)
    writer.forget_response("acme", "c")
    writer.keep_response("acme", "e", "expired", -1, 30)
    writer.keep_response("acme", "f", "x" * 10, 700, 30)
    assert (held("acme"), reader.versions()) == ("bdf", ("", {}))
    assert connect("elsewhere").response("acme", "f") is None


def test_recent_writes_can_be_followed_one_by_one(connect):
    registry, rows = connect(), [replace(ROW, name=f"é{n}") for n in range(JOURNAL_LENGTH + 2)]
    revisions = [write(registry, row) for row in rows]
    assert registry.written_after(revisions[0]) is None
    assert registry.written_after(revisions[1]) == (revisions[2], [rows[2].key])
    assert registry.written_after(revisions[-1]) is None


def test_a_release_is_stored_with_its_write_until_it_is_settled(connect):
    registry, a, b = connect(), ("acme", "a"), ("", '"b')
    assert registry.write({ROW.key: None}, "stale", [a]) is None
    assert registry.releases() == {}
    first = registry.write({ROW.key: None}, "", [a, b])
    second = registry.write({ROW.key: ROW}, first, [a])
    connect().settle({a: first, b: first})
    assert connect().releases() == {a: second}


def test_a_member_leads_its_group_until_it_leaves_or_lapses(connect):
    meet = connect().meet
    assert meet("old", "b", "one", 600) == ("b", {"b": "one"})
    assert meet("old", "a", "two", 600) == ("b", {"b": "one", "a": "two"})
    assert meet("new", "c", "", 600).leader == "c"
    assert meet("old", "b", "", 600).leader == "b"
    meet("old", "b", "", 0)
    assert meet("old", "a", "three", 0.05) == ("a", {"a": "three"})
    wait_for(lambda: meet("old", "b", "", 600) == ("b", {"b": ""}))
