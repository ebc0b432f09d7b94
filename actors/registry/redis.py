"""The registry in Redis, as three hashes, and two keys for each tenant's responses."""

import json
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis

from affix.actors.registry.interface import (
    FIRST_FORMAT,
    Changes,
    Declaration,
    DeclarationKey,
    RegistryError,
    check_format,
    format_for,
)
from affix.actors.registry.redis_client import connect

log = logging.getLogger(__name__)

# A write whose reply was lost is sent again, and then finds its own revision.
_WRITE = """
local meta, versions, rows = unpack(KEYS)
local expected, version, format = unpack(ARGV, 1, 3)
local revision = redis.call('HGET', meta, 'revision') or ''
if revision == version then return 1 end
if revision ~= expected then return 0 end
format = math.max(tonumber(format), tonumber(redis.call('HGET', meta, 'format') or format))
redis.call('HSET', meta, 'revision', version, 'format', format)
for index = 4, #ARGV, 2 do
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
        self._meta, self._versions, self._rows = (
            f"affix:{{{namespace}}}:{name}" for name in ("meta", "versions", "rows")
        )
        self._responses = f"affix:{{{namespace}}}:responses-v1"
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

    def write(self, changes: Changes, revision: str) -> str | None:
        version = secrets.token_hex(8)
        hashes = (self._meta, self._versions, self._rows)
        values = [revision, version, format_for(changes)]
        for key, row in changes.items():
            values += [json.dumps(key), row.to_json() if row else ""]
        return version if self._change(_WRITE, hashes, *values) else None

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
