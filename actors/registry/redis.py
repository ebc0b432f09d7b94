"""The registry in Redis, as three hashes, with other keys for what is not a row."""

import json
import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis

from affix.actors.registry.interface import (
    FIRST_FORMAT,
    JOURNAL_LENGTH,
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
from affix.actors.registry.redis_client import connect

log = logging.getLogger(__name__)

# A write whose reply was lost is sent again, and then finds its own revision.
_WRITE = """
local meta, versions, rows, releases, journal, order = unpack(KEYS)
local expected, version, format, entry, length, released = unpack(ARGV, 1, 6)
local revision = redis.call('HGET', meta, 'revision') or ''
if revision == version then return 1 end
if revision ~= expected then return 0 end
format = math.max(tonumber(format), tonumber(redis.call('HGET', meta, 'format') or format))
redis.call('HSET', meta, 'revision', version, 'format', format)
redis.call('HSET', journal, expected, entry)
if redis.call('RPUSH', order, expected) > tonumber(length) then
    redis.call('HDEL', journal, redis.call('LPOP', order))
end
for index = 7, 6 + released do redis.call('HSET', releases, ARGV[index], version) end
for index = 7 + released, #ARGV, 2 do
    local key, row = ARGV[index], ARGV[index + 1]
    if row == '' then
        redis.call('HDEL', versions, key)
        redis.call('HDEL', rows, key)
    else
        redis.call('HSET', versions, key, version)
        redis.call('HSET', rows, key, row)
    end
end
return 1
"""
_SETTLE = """
for index = 1, #ARGV, 2 do
    if redis.call('HGET', KEYS[1], ARGV[index]) == ARGV[index + 1] then
        redis.call('HDEL', KEYS[1], ARGV[index])
    end
end
"""
# By Redis's clock, so that the members' needn't agree.
_MEET = """
local notes, expiries, lead = unpack(KEYS)
local member, note, seconds = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', notes, member, note)
redis.call('ZADD', expiries, now + seconds * 1000, member)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now)) do
    redis.call('HDEL', notes, gone)
    redis.call('ZREM', expiries, gone)
end
local leader = redis.call('GET', lead)
if not (leader and redis.call('ZSCORE', expiries, leader)) then
    leader = member
    redis.call('SET', lead, leader)
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, math.ceil(seconds) + 600) end
return {leader, redis.call('HGETALL', notes)}
"""
# The field '' of `texts` counts the bytes of the others. Without a text, it only drops `id`.
_KEEP_RESPONSE = """
local texts, expiries = unpack(KEYS)
local id, text, now, expires, budget = unpack(ARGV)
local function drop(old)
    local size = redis.call('HSTRLEN', texts, old)
    if size > 0 then redis.call('HINCRBY', texts, '', -size) end
    redis.call('HDEL', texts, old)
    redis.call('ZREM', expiries, old)
end
drop(id)
if not text then return end
for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now)) do drop(old) end
redis.call('HSET', texts, id, text)
redis.call('ZADD', expiries, expires, id)
redis.call('HINCRBY', texts, '', #text)
while tonumber(redis.call('HGET', texts, '')) > tonumber(budget) do
    drop(redis.call('ZRANGE', expiries, 0, 0)[1])
end
local last = redis.call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2] or now
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, math.ceil(last - now)) end
"""


class RedisRegistry:
    def __init__(self, url: str, namespace: str = "affix") -> None:
        self._prefix = prefix = f"affix:{{{namespace}}}:"
        names = ("meta", "versions", "rows", "releases-v1", "journal-v1", "journal-order-v1")
        self._written_keys = [prefix + name for name in names]
        self._meta, self._versions, self._rows, self._releases, self._journal, _ = (
            self._written_keys
        )
        self._responses = prefix + "responses-v1"
        self._client = connect(url)
        self._redis, self._address = self._client.redis, self._client.address
        with self._reporting():
            found = self._redis.hget(self._meta, "format")
        check_format(found or FIRST_FORMAT, self._address)
        self._warn_if_not_durable()

    def revision(self) -> str:
        with self._reporting():
            return self._redis.hget(self._meta, "revision") or ""

    def versions(self) -> tuple[str, dict[DeclarationKey, str]]:
        with self._reporting(), self._redis.pipeline(transaction=True) as both:
            revision, found = both.hget(self._meta, "revision").hgetall(self._versions).execute()
        return revision or "", {
            DeclarationKey(*json.loads(key)): version for key, version in found.items()
        }

    def read(self, keys: Sequence[DeclarationKey]) -> list[Declaration]:
        with self._reporting():
            stored = self._redis.hmget(self._rows, [json.dumps(k) for k in keys]) if keys else []
        return [Declaration.from_json(row) for row in stored if row is not None]

    def write(
        self, changes: Changes, revision: str, released: Sequence[Release] = ()
    ) -> str | None:
        version = secrets.token_hex(8)
        entry = json.dumps(Written(version, list(changes)))
        values = [revision, version, format_for(changes), entry, JOURNAL_LENGTH, len(released)]
        values += map(json.dumps, released)
        for key, row in changes.items():
            values += [json.dumps(key), row.to_json() if row else ""]
        return version if self._change(_WRITE, self._written_keys, *values) else None

    def written_after(self, revision: str) -> Written | None:
        with self._reporting():
            entry = self._redis.hget(self._journal, revision)
        if entry is None:
            return None
        version, keys = json.loads(entry)
        return Written(version, [DeclarationKey(*key) for key in keys])

    def releases(self) -> dict[Release, str]:
        with self._reporting():
            found = self._redis.hgetall(self._releases)
        return {tuple(json.loads(key)): version for key, version in found.items()}

    def settle(self, releases: Mapping[Release, str]) -> None:
        values = [each for key, version in releases.items() for each in (json.dumps(key), version)]
        self._change(_SETTLE, [self._releases], *values)

    def meet(self, group: str, member: str, note: str, seconds: float) -> Meeting:
        keys = [f"{self._prefix}peers-v1:{name}:{group}" for name in ("notes", "expiries", "lead")]
        leader, notes = self._change(_MEET, keys, member, note, seconds)
        return Meeting(leader, dict(zip(notes[::2], notes[1::2], strict=True)))

    def keep_response(self, tenant: str, id: str, text: str, seconds: float, budget: int) -> None:
        now, keys = time.time(), self._response_keys(tenant)
        self._change(_KEEP_RESPONSE, keys, id, text, now, now + seconds, budget)

    def response(self, tenant: str, id: str) -> str | None:
        texts, expiries = self._response_keys(tenant)
        with self._reporting(), self._redis.pipeline(transaction=True) as both:
            text, expires = both.hget(texts, id).zscore(expiries, id).execute()
        return str(text) if (expires or 0) > time.time() else None

    def forget_response(self, tenant: str, id: str) -> None:
        self._change(_KEEP_RESPONSE, self._response_keys(tenant), id)

    def close(self) -> None:
        self._client.close()

    def _change(self, script: str, keys: Sequence[str], *values: object) -> Any:
        with self._reporting():
            try:
                return self._redis.eval(script, len(keys), *keys, *values)
            except redis.ReadOnlyError:
                # After a failover the address leads to the new primary, but open sockets don't.
                self._redis.connection_pool.disconnect(inuse_connections=False)
                return self._redis.eval(script, len(keys), *keys, *values)

    def _response_keys(self, tenant: str) -> tuple[str, str]:
        return f"{self._responses}:texts:{tenant}", f"{self._responses}:expiries:{tenant}"

    def _warn_if_not_durable(self) -> None:
        with suppress(redis.RedisError):  # Managed servers may not allow INFO.
            if not self._redis.info("persistence").get("aof_enabled", True):
                log.warning(
                    "Redis at %s can lose schemas if it crashes: "
                    "start it with --appendonly yes --appendfsync always",
                    self._address,
                )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise RegistryError(f"can't use Redis at {self._address}: {error}") from error
