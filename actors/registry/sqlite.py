"""The registry in one SQLite file."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from affix.actors.registry.interface import (
    FIRST_FORMAT,
    Changes,
    Declaration,
    DeclarationKey,
    Meeting,
    RegistryError,
    Release,
    Written,
    check_format,
    format_for,
)
from affix.actors.registry.memory import PassingState

_TABLES = (
    "CREATE TABLE revision (value TEXT NOT NULL)",
    "INSERT INTO revision VALUES ('')",
    "CREATE TABLE declared (tenant TEXT, kind TEXT, name TEXT, version TEXT NOT NULL,"
    " row TEXT NOT NULL, PRIMARY KEY (tenant, kind, name))",
    f"PRAGMA user_version = {FIRST_FORMAT}",
)
# Made at any format, since versions that don't know them pass them over. Names hold a version.
_LATER_TABLES = (
    "CREATE TABLE IF NOT EXISTS releases_v1 (tenant TEXT, span TEXT, version TEXT NOT NULL,"
    " PRIMARY KEY (tenant, span))",
    "CREATE TABLE IF NOT EXISTS responses_v1 (tenant TEXT, id TEXT, expires REAL NOT NULL,"
    " bytes INTEGER NOT NULL, text TEXT NOT NULL, PRIMARY KEY (tenant, id))",
    "CREATE INDEX IF NOT EXISTS responses_v1_expiry ON responses_v1 (expires)",
    "CREATE INDEX IF NOT EXISTS responses_v1_sizes ON responses_v1 (tenant, expires, bytes)",
)
_AT_KEY = "WHERE tenant = ? AND kind = ? AND name = ?"


class SqliteRegistry:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._passing = PassingState()
        with self._reporting():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            self._prepare()
        except RegistryError:
            self.close()
            raise

    def revision(self) -> str:
        with self._lock, self._reporting():
            return self._revision()

    def versions(self) -> tuple[str, dict[DeclarationKey, str]]:
        with self._transaction("DEFERRED"):
            found = self._db.execute("SELECT tenant, kind, name, version FROM declared").fetchall()
            return self._revision(), {DeclarationKey(*key): version for *key, version in found}

    def read(self, keys: Sequence[DeclarationKey]) -> list[Declaration]:
        query = f"SELECT row FROM declared {_AT_KEY}"
        with self._transaction("DEFERRED"):
            stored = [row for key in keys for (row,) in self._db.execute(query, key)]
        return [Declaration.from_json(row) for row in stored]

    def write(
        self, changes: Changes, revision: str, released: Sequence[Release] = ()
    ) -> str | None:
        version = secrets.token_hex(8)
        stored = [(*key, version, row.to_json()) for key, row in changes.items() if row]
        deleted = [key for key, row in changes.items() if row is None]
        with self._transaction("IMMEDIATE"):
            if self._revision() != revision:
                return None
            self._db.executemany(f"DELETE FROM declared {_AT_KEY}", deleted)
            self._db.executemany("REPLACE INTO declared VALUES (?, ?, ?, ?, ?)", stored)
            if (needed := format_for(changes)) > self._format():
                self._db.execute(f"PRAGMA user_version = {needed}")
            self._db.execute("UPDATE revision SET value = ?", (version,))
            owed = [(*release, version) for release in released]
            self._db.executemany("REPLACE INTO releases_v1 VALUES (?, ?, ?)", owed)
        self._passing.record(revision, Written(version, list(changes)))
        return version

    def written_after(self, revision: str) -> Written | None:
        return self._passing.written_after(revision)

    def releases(self) -> dict[Release, str]:
        with self._transaction("DEFERRED"):
            found = self._db.execute("SELECT tenant, span, version FROM releases_v1").fetchall()
        return {(tenant, span): version for tenant, span, version in found}

    def settle(self, releases: Mapping[Release, str]) -> None:
        query = "DELETE FROM releases_v1 WHERE tenant = ? AND span = ? AND version = ?"
        with self._transaction("IMMEDIATE"):
            self._db.executemany(query, [(*key, version) for key, version in releases.items()])

    def meet(self, group: str, member: str, note: str, seconds: float) -> Meeting:
        return self._passing.meet(group, member, note, seconds)

    def keep_response(self, tenant: str, id: str, text: str, seconds: float, budget: int) -> None:
        now, run = time.time(), self._db.execute
        with self._transaction("IMMEDIATE"):
            run("DELETE FROM responses_v1 WHERE expires <= ?", (now,))
            row = tenant, id, now + seconds, len(text.encode()), text
            run("REPLACE INTO responses_v1 VALUES (?, ?, ?, ?, ?)", row)
            [(held,)] = run("SELECT sum(bytes) FROM responses_v1 WHERE tenant = ?", (tenant,))
            while held > budget:
                first = "SELECT rowid, bytes FROM responses_v1 WHERE tenant = ? ORDER BY expires"
                [(oldest, size)] = run(f"{first} LIMIT 1", (tenant,))
                run("DELETE FROM responses_v1 WHERE rowid = ?", (oldest,))
                held -= size

    def response(self, tenant: str, id: str) -> str | None:
        query = "SELECT text FROM responses_v1 WHERE tenant = ? AND id = ? AND expires > ?"
        with self._transaction("DEFERRED"):
            found = self._db.execute(query, (tenant, id, time.time())).fetchall()
        return str(found[0][0]) if found else None

    def forget_response(self, tenant: str, id: str) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.execute("DELETE FROM responses_v1 WHERE tenant = ? AND id = ?", (tenant, id))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _prepare(self) -> None:
        with self._reporting():
            self._db.execute("PRAGMA journal_mode = WAL")
            # The log is synced at each commit, so an acknowledged write survives a power cut too.
            self._db.execute("PRAGMA synchronous = FULL")
        with self._transaction("IMMEDIATE"):
            found = self._format()
            if not found:
                for statement in _TABLES:
                    self._db.execute(statement)
        check_format(found or FIRST_FORMAT, str(self._path))
        with self._transaction("IMMEDIATE"):
            for statement in _LATER_TABLES:
                self._db.execute(statement)

    def _format(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def _revision(self) -> str:
        return str(self._db.execute("SELECT value FROM revision").fetchall()[0][0])

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[None]:
        with self._lock, self._reporting(), self._db:
            self._db.execute(f"BEGIN {mode}")
            yield

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise RegistryError(f"can't use the registry at {self._path}: {error}") from error
