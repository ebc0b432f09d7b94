"""The registry in one SQLite file, from which deleted text is gone when the deletion returns."""

import secrets
import shutil
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from affix.actors.registry.interface import (
    FORMAT,
    JOURNAL_LENGTH,
    RESPONSE_OVERHEAD,
    Changes,
    Declaration,
    DeclarationKey,
    Members,
    RegistryError,
    Release,
    Space,
    StoredResponse,
    Written,
    check_format,
)

_PAGE_BYTES = 1024
# SQLite leaves copies of the cells that it moves between tree pages, even with `secure_delete`.
# A page of padding puts a text in overflow pages, which never move and are zeroed when freed.
_PAD = " " * _PAGE_BYTES
# From any earlier format, or from nothing. It is run again if it is cut short.
_UPGRADE = f"""
PRAGMA journal_mode = DELETE;
PRAGMA page_size = {_PAGE_BYTES};
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS revision AS SELECT '' AS value;
CREATE TABLE IF NOT EXISTS declared (tenant TEXT, kind TEXT, name TEXT, version TEXT NOT NULL,
    row TEXT NOT NULL, PRIMARY KEY (tenant, kind, name));
CREATE TABLE IF NOT EXISTS releases_v1 (tenant TEXT, span TEXT, version TEXT NOT NULL,
    PRIMARY KEY (tenant, span));
CREATE TABLE IF NOT EXISTS responses (number INTEGER PRIMARY KEY, tenant TEXT, id TEXT,
    previous TEXT, expires REAL, bytes INTEGER, UNIQUE (tenant, id));
CREATE INDEX IF NOT EXISTS responses_by_expiry ON responses (tenant, expires, bytes);
CREATE TABLE IF NOT EXISTS turns (number INTEGER PRIMARY KEY REFERENCES responses ON DELETE CASCADE,
    turn TEXT, envelope TEXT);
CREATE TABLE IF NOT EXISTS responses_v1 (tenant, id, expires, bytes, text);
INSERT INTO responses SELECT rowid, tenant, id, '', expires, bytes + {RESPONSE_OVERHEAD}
    FROM responses_v1;
INSERT INTO turns SELECT rowid, '{_PAD}' || text, '' FROM responses_v1;
DROP TABLE responses_v1;
UPDATE declared SET row = '{_PAD}' || ltrim(row);
COMMIT;
VACUUM;
PRAGMA user_version = {FORMAT};
"""
_CHAIN = """
WITH RECURSIVE chain AS (
    SELECT *, 1 AS depth FROM responses WHERE tenant = ? AND id = ? AND expires > ?
    UNION ALL
    SELECT responses.*, depth + 1 FROM chain JOIN responses
        ON responses.tenant = chain.tenant AND responses.id = chain.previous WHERE ?
)
SELECT id, previous, ifnull(ltrim(turn), ''), ifnull(CASE depth WHEN 1 THEN envelope END, '')
    FROM chain LEFT JOIN turns USING (number) ORDER BY depth
"""
_AT_KEY = "WHERE tenant = ? AND kind = ? AND name = ?"
_AT_ID = "WHERE tenant = ? AND id = ?"


class SqliteRegistry:
    """The journal and the members, which may be lost, are in this process's memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock, self._reader_lock = threading.Lock(), threading.Lock()
        self._journal: dict[str, Written] = {}
        self._groups = defaultdict[str, dict[str, tuple[str, float]]](dict)
        with self._using():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            # Every request reads the revision, and so mustn't wait behind a large write.
            self._reader = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            self._prepare()
        except RegistryError:
            self.close()
            raise

    def revision(self) -> str:
        with self._using(self._reader_lock):
            return _revision(self._reader)

    def versions(self) -> tuple[str, dict[DeclarationKey, str]]:
        with self._transaction("DEFERRED"):
            found = self._db.execute("SELECT tenant, kind, name, version FROM declared").fetchall()
            return _revision(self._db), {DeclarationKey(*key): version for *key, version in found}

    def read(self, keys: Sequence[DeclarationKey]) -> list[Declaration]:
        query = f"SELECT row FROM declared {_AT_KEY}"
        with self._transaction("DEFERRED"):
            stored = [row for key in keys for (row,) in self._db.execute(query, key)]
        return [Declaration.from_json(row) for row in stored]

    def write(
        self, changes: Changes, revision: str, released: Sequence[Release] = ()
    ) -> str | None:
        version = secrets.token_hex(8)
        stored = [(*key, version, _PAD + row.to_json()) for key, row in changes.items() if row]
        with self._transaction("IMMEDIATE"):
            if _revision(self._db) != revision:
                return None
            erased = self._db.executemany(f"DELETE FROM declared {_AT_KEY}", changes).rowcount
            self._db.executemany("INSERT INTO declared VALUES (?, ?, ?, ?, ?)", stored)
            self._db.execute("UPDATE revision SET value = ?", (version,))
            self._release(released, version)
        with self._lock:
            self._journal[revision] = Written(version, list(changes))
            if len(self._journal) > JOURNAL_LENGTH:
                del self._journal[next(iter(self._journal))]
        if erased:
            self.scrub()
        return version

    def written_after(self, revision: str) -> Written | None:
        return self._journal.get(revision)

    def releases(self) -> dict[Release, str]:
        with self._using():
            found = self._db.execute("SELECT tenant, span, version FROM releases_v1").fetchall()
        return {(tenant, span): version for tenant, span, version in found}

    def settle(self, releases: Mapping[Release, str]) -> None:
        query = "DELETE FROM releases_v1 WHERE tenant = ? AND span = ? AND version = ?"
        with self._transaction("IMMEDIATE"):
            self._db.executemany(query, [(*key, version) for key, version in releases.items()])

    def heartbeat(self, group: str, member: str, note: str, seconds: float) -> Members:
        with self._lock:
            now = time.monotonic()
            members = self._groups[group] | {member: (note, now + seconds)}
            members = self._groups[group] = {id: m for id, m in members.items() if m[1] > now}
        return Members(next(iter(members), ""), {id: each[0] for id, each in members.items()})

    def keep_response(
        self, tenant: str, response: StoredResponse, expiries: Mapping[str, float], budget: int
    ) -> bool:
        id, previous, turn, envelope = response
        size, run = len((turn + envelope).encode()) + RESPONSE_OVERHEAD, self._db.execute
        needed = [(expires, tenant, each) for each, expires in expiries.items() if each != id]
        with self._transaction("IMMEDIATE"):
            extend = f"UPDATE responses SET expires = max(expires, ?) {_AT_ID}"
            if self._db.executemany(extend, needed).rowcount < len(needed):
                return False
            row = tenant, id, previous, expiries[id], size
            number = run("REPLACE INTO responses VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            run("INSERT INTO turns VALUES (?, ?, ?)", (number, _PAD + turn, envelope))
            self._trim(tenant, budget)
            return bool(run(f"SELECT 1 FROM responses {_AT_ID}", (tenant, id)).fetchall())

    def responses(self, tenant: str, id: str, earlier: bool = False) -> list[StoredResponse]:
        with self._using():
            found = self._db.execute(_CHAIN, (tenant, id, time.time(), earlier)).fetchall()
        return [StoredResponse(*each) for each in found]

    def response_links(self, tenant: str) -> dict[str, str]:
        query = "SELECT id, previous FROM responses WHERE tenant = ? AND previous != ''"
        with self._using():
            return dict(self._db.execute(query, (tenant,)))

    def forget_response(self, tenant: str, id: str, released: Sequence[Release] = ()) -> None:
        run, key = self._db.execute, (tenant, id)
        with self._transaction("IMMEDIATE"):
            run(f"DELETE FROM turns WHERE number IN (SELECT number FROM responses {_AT_ID})", key)
            run(f"UPDATE responses SET bytes = {RESPONSE_OVERHEAD} {_AT_ID}", key)
            self._release(released, id)
        self.scrub()

    def trim_responses(self, budget: int) -> list[int]:
        with self._transaction("IMMEDIATE"):
            tenants = self._db.execute("SELECT DISTINCT tenant FROM responses").fetchall()
            return [self._trim(tenant, budget) for (tenant,) in tenants]

    def space(self) -> Space:
        query = "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        with self._using():
            [(pages, free, size)] = self._db.execute(query)
            return Space.of(
                (pages - free) * size, pages * size + shutil.disk_usage(self._path).free
            )

    def scrub(self, now: bool = False) -> None:
        with self._using():
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        with self._lock, self._reader_lock:
            self._reader.close()
            self._db.close()

    def _prepare(self) -> None:
        with self._using():
            # Synced at each commit, so an acknowledged write survives a power cut too.
            self._db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            [(found,)] = self._db.execute("PRAGMA user_version")
        check_format(found, str(self._path))
        with self._using():
            self._db.executescript(_UPGRADE if found < FORMAT else "")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")
        self.scrub()

    def _release(self, released: Sequence[Release], version: str) -> None:
        owed = [(*release, version) for release in released]
        self._db.executemany("REPLACE INTO releases_v1 VALUES (?, ?, ?)", owed)

    def _trim(self, tenant: str, budget: int) -> int:
        run, own = self._db.execute, "FROM responses WHERE tenant = ?"
        run(f"DELETE {own} AND expires <= ?", (tenant, time.time()))
        [(held,)] = run(f"SELECT total(bytes) {own}", (tenant,))
        while held > budget:
            [(number, size)] = run(
                f"SELECT number, bytes {own} ORDER BY expires LIMIT 1", (tenant,)
            )
            run("DELETE FROM responses WHERE number = ?", (number,))
            held -= size
        return int(held)

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[None]:
        with self._using(), self._db:
            self._db.execute(f"BEGIN {mode}")
            yield

    @contextmanager
    def _using(self, lock: "threading.Lock | None" = None) -> Iterator[None]:
        try:
            with lock or self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise RegistryError(f"can't use the registry at {self._path}: {error}") from error


def _revision(database: sqlite3.Connection) -> str:
    return str(database.execute("SELECT value FROM revision").fetchall()[0][0])
