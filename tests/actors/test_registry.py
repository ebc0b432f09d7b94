"""One contract for SQLite and Redis."""

import random
import re
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import redis

from affix.actors.registry import open_registry
from affix.actors.registry.interface import (
    FORMAT,
    JOURNAL_LENGTH,
    RESPONSE_OVERHEAD,
    Declaration,
    RegistryError,
    StoredResponse,
)
from support.redis_server import PASSWORD, RedisServer
from support.waiting import wait_for

ROW = Declaration("acme", "schema", "trips", "<schema/>", ("a", "b"), 7, 1.5, 99.25, ("", "salt"))

SIZE = 20 + RESPONSE_OVERHEAD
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


def keep(registry, id, text="å" * 5, seconds=600, budget=10**6, tenant="acme", needs=()):
    expiries = {each: time.time() + seconds + n for n, each in enumerate([id, *needs])}
    response = StoredResponse(id, needs[0] if needs else "", text, text)
    return registry.keep_response(tenant, response, expiries, budget)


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
            client.hset("affix:{affix}:meta", "format", FORMAT + 1)
    else:
        with closing(sqlite3.connect(tmp_path / "registry" / "affix.sqlite3")) as database:
            database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(RegistryError, match=f"has format {FORMAT + 1}"):
        connect()


def marks_in(folder):
    files = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return {int(mark) for each in files for mark in re.findall(rb"<(\d{4})>", each)}


def test_text_that_is_deleted_replaced_evicted_or_expired_is_in_no_file(tmp_path, connect, server):
    """Enough small rows that SQLite moves them between its pages. Nothing is closed."""
    registry, draw, rows = connect(), random.Random(0), {}
    if server:
        server.command("CONFIG", "SET", "rdbcompression", "no")
        server.command("SAVE")
    for batch in range(0, 9000, 100):
        changes = {}
        for mark in range(batch, batch + 100):
            text = f"<{mark:04}>" * draw.choice([1, 10, 30, 80, 900])
            row = replace(ROW, name=str(draw.randrange(600)), text=text)
            changes[row.key] = row if draw.random() < 0.6 else None
        registry.write(changes, registry.revision())
        rows |= changes
    for mark, seconds in ((9001, 500), (9002, 600), (9003, 700), (9004, 800)):
        keep(registry, str(mark), f"<{mark}>", seconds, 3 * SIZE + 100)
    keep(registry, "9005", "<9005>", 0.2, tenant="brief")
    registry.forget_response("acme", "9002")
    live = {int(row.text[1:5]) for row in rows.values() if row} | {9003, 9004}
    assert server or marks_in(tmp_path) == live | {9005}
    wait_for(lambda: not registry.responses("brief", "9005"))
    registry.trim_responses(10**9)
    registry.scrub()
    if server:
        busy = ("aof_rewrite_in_progress", "rdb_bgsave_in_progress")
        wait_for(lambda: server.command("INFO", "persistence")["rdb_saves"] == 2)
        wait_for(lambda: not any(map(server.command("INFO", "persistence").get, busy)))
    assert marks_in(tmp_path) == live


def test_an_older_file_opens_whole_and_loses_what_was_deleted_in_it(tmp_path):
    (tmp_path / "registry").mkdir()
    with closing(sqlite3.connect(tmp_path / "registry" / "affix.sqlite3")) as old, old:
        old.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF; PRAGMA user_version = 2;
            CREATE TABLE revision (value); INSERT INTO revision VALUES ('r');
            CREATE TABLE declared (tenant, kind, name, version, row);
            INSERT INTO declared VALUES ('acme', 'schema', 'trips', 'r', '{ROW.to_json()}');
            CREATE TABLE responses_v1 (tenant, id, expires, bytes, text);
            INSERT INTO responses_v1 VALUES ('acme', 'a', 1e12, 6, '<0001>');
            INSERT INTO responses_v1 VALUES ('acme', 'b', 1e12, 6, '{"<0002>" * 5000}');
            DELETE FROM responses_v1 WHERE id = 'b';
        """)
    assert marks_in(tmp_path) == {1, 2}
    with closing(open_registry(tmp_path)) as registry:
        assert (registry.revision(), registry.read([ROW.key])) == ("r", [ROW])
        assert registry.responses("acme", "a") == [("a", "", "<0001>", "")]
        assert marks_in(tmp_path) == {1}


def test_responses_that_redis_holds_from_an_older_version_are_read_and_trimmed(tmp_path):
    with RedisServer(tmp_path) as server, closing(open_registry(tmp_path, server.url)) as registry:
        server.command("HSET", "affix:{affix}:responses-v1:texts:acme", "a", "old", "", 3)
        server.command("ZADD", "affix:{affix}:responses-v1:expiries:acme", 1e12, "a")
        assert registry.responses("acme", "a") == [("a", "", "old", "")]
        assert registry.trim_responses(10**6) == [3 + RESPONSE_OVERHEAD]
        registry.trim_responses(0)
        assert server.command("KEYS", "*responses*") == []


def test_a_redis_past_its_limit_can_be_read_led_and_emptied(tmp_path):
    with RedisServer(tmp_path) as server, closing(open_registry(tmp_path, server.url)) as registry:
        write(registry, ROW)
        keep(registry, "a")
        server.command("CONFIG", "SET", "maxmemory", 1)
        for refused in (
            lambda: write(registry, replace(ROW, name="b")),
            lambda: keep(registry, "b"),
        ):
            with pytest.raises(RegistryError, match="maxmemory"):
                refused()
        assert list(registry.versions()[1]) == [ROW.key] and registry.responses("acme", "a")
        assert registry.heartbeat("", "me", "", 600).leader == "me"
        assert write(registry, replace(ROW, pinned_salts=()))
        assert registry.write({ROW.key: None}, registry.revision(), [("acme", "a")])
        registry.forget_response("acme", "a", [("acme", "b")])
        registry.settle(registry.releases())
        assert (registry.read([ROW.key]), registry.releases()) == ([], {})
        assert registry.trim_responses(0) == [0]


def test_large_writes_leave_redis_no_large_journal(tmp_path):
    with RedisServer(tmp_path) as server, closing(open_registry(tmp_path, server.url)) as registry:
        revisions = [write(registry, replace(ROW, name="x" * 400_000)) for _ in range(8)]
        followed = [bool(registry.written_after(each)) for each in revisions]
        assert followed == [False] * 4 + [True] * 3 + [False]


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
        return "".join(id for id in "abcdef" if reader.responses(tenant, id))

    writer, reader = connect(), connect()
    keep(writer, "a", tenant="other")
    for seconds, id in enumerate("abccd", 600):
        assert keep(writer, id, seconds=seconds, budget=3 * SIZE)
    assert (held("acme"), held("other")) == ("bcd", "a")
    assert reader.responses("acme", "d") == [("d", "", "å" * 5, "å" * 5)]
    assert not keep(writer, "e", seconds=-1)
    assert sorted(writer.trim_responses(2 * SIZE)) == [SIZE, 2 * SIZE]
    assert (held("acme"), reader.versions()) == ("cd", ("", {}))
    assert connect("elsewhere").responses("acme", "d") == []


def test_a_chain_outlasts_its_first_turns_time_and_gives_way_from_its_end(connect):
    def chain(id):
        return [(each.id, each.turn) for each in registry.responses("acme", id, earlier=True)]

    registry = connect()
    keep(registry, "a", "1", seconds=100)
    keep(registry, "apart", seconds=200)
    keep(registry, "b", "2", seconds=300, needs=["a"])
    assert keep(registry, "c", "3", seconds=400, needs=["b", "a"], budget=3 * SIZE)
    assert (chain("c"), chain("apart")) == ([("c", "3"), ("b", "2"), ("a", "1")], [])
    assert not keep(registry, "d", seconds=500, needs=["c", "b", "a"], budget=3 * SIZE)
    assert not keep(registry, "d", needs=["apart"])
    registry.forget_response("acme", "b")
    assert chain("c") == [("c", "3"), ("b", ""), ("a", "1")]
    assert registry.response_links("acme") == {"c": "b", "b": "a"}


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
    meet = connect().heartbeat
    assert meet("old", "b", "one", 600) == ("b", {"b": "one"})
    assert meet("old", "a", "two", 600) == ("b", {"b": "one", "a": "two"})
    assert meet("new", "c", "", 600).leader == "c"
    assert meet("old", "b", "", 600).leader == "b"
    meet("old", "b", "", 0)
    assert meet("old", "a", "three", 0.05) == ("a", {"a": "three"})
    wait_for(lambda: meet("old", "b", "", 600) == ("b", {"b": ""}))
