"""The registry in Redis, as three hashes, with other keys for what is not a row.

A script whose first write takes no memory may go on past `maxmemory`, where MULTI is refused. So
whatever must work in a full Redis is a script that opens with a deletion.
"""

import json
import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import redis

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
from affix.actors.registry.redis_client import connect

log = logging.getLogger(__name__)

_REPLICA_MILLISECONDS = 2000
_JOURNAL_BYTES = 1 << 20
_REWRITE_SECONDS = 60

# Every script begins so. `erased` counts the times that text has gone, for `scrub`.
_PRELUDE = """
local call, prefix = redis.call, KEYS[1]
local meta, releases = prefix .. 'meta', prefix .. 'releases-v1'
local function even_if_full() call('HDEL', meta, '') end
local function erased() call('HINCRBY', meta, 'erased', 1) end
"""
_VERSIONS = "return {call('HGET', meta, 'revision'), call('HGETALL', prefix .. 'versions')}"
# A write whose reply was lost is sent again, and then finds its own revision.
_WRITE = f"""
local versions, rows = prefix .. 'versions', prefix .. 'rows'
local journal, order = prefix .. 'journal-v1', prefix .. 'journal-order-v1'
local expected, version, entry, released = unpack(ARGV, 1, 4)
local revision = call('HGET', meta, 'revision') or ''
if revision == version then even_if_full() erased() return 1 end
if revision ~= expected then return 0 end
local before, after = 0, 0
for index = 5 + released, #ARGV, 2 do
    before, after = before + call('HSTRLEN', rows, ARGV[index]), after + #ARGV[index + 1]
end
if after <= before then even_if_full() end
call('HSET', meta, 'revision', version, 'format', {FORMAT})
if before > 0 then erased() end
call('HSET', journal, expected, entry)
call('RPUSH', order, expected)
local entries, bytes = call('LRANGE', order, 0, -1), 0
for index = #entries - 1, 1, -1 do
    bytes = bytes + call('HSTRLEN', journal, entries[index])
    if bytes > {_JOURNAL_BYTES} or #entries - index >= {JOURNAL_LENGTH} then
        call('HDEL', journal, entries[index])
        call('LPOP', order)
    end
end
for index = 5, 4 + released do call('HSET', releases, ARGV[index], version) end
for index = 5 + released, #ARGV, 2 do
    local key, row = ARGV[index], ARGV[index + 1]
    if row == '' then
        call('HDEL', versions, key)
        call('HDEL', rows, key)
    else
        call('HSET', versions, key, version)
        call('HSET', rows, key, row)
    end
end
return 1
"""
_SETTLE = """
for index = 1, #ARGV, 2 do
    local key, version = unpack(ARGV, index, index + 1)
    if call('HGET', releases, key) == version then call('HDEL', releases, key) end
end
"""
# By Redis's clock, so that the members' needn't agree.
_HEARTBEAT = """
local group, member, note, seconds = unpack(ARGV)
local function key(name) return prefix .. 'peers-v1:' .. name .. ':' .. group end
local notes, expiries, lead = key('notes'), key('expiries'), key('lead')
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
even_if_full()
call('HSET', notes, member, note)
call('ZADD', expiries, now + seconds * 1000, member)
for _, gone in ipairs(call('ZRANGEBYSCORE', expiries, '-inf', now)) do
    call('HDEL', notes, gone)
    call('ZREM', expiries, gone)
end
local leader = call('GET', lead)
if not (leader and call('ZSCORE', expiries, leader)) then
    leader = member
    call('SET', lead, leader)
end
for _, each in ipairs({notes, expiries, lead}) do call('EXPIRE', each, math.ceil(seconds) + 600) end
return {leader, call('HGETALL', notes)}
"""
# In a tenant's `texts`, the field '' counts the bytes of the others.
_RESPONSES = f"""
local tenants, now = prefix .. 'responses-v1:tenants', tonumber(ARGV[1])
local texts, expiries, links
local function open(tenant)
    local function key(name) return prefix .. 'responses-v1:' .. name .. ':' .. tenant end
    texts, expiries, links = key('texts'), key('expiries'), key('links')
end
local function size(id)
    return call('HSTRLEN', texts, id) + call('HSTRLEN', texts, id .. ':envelope')
end
local function erase(id)
    local bytes = size(id)
    call('HDEL', texts, id, id .. ':envelope')
    if bytes > 0 then call('HINCRBY', texts, '', -bytes) erased() end
end
local function trim(budget)
    while true do
        local id, expires = unpack(call('ZRANGE', expiries, 0, 0, 'WITHSCORES'))
        if not id then call('DEL', texts, links) return 0 end
        local held = (call('HGET', texts, '') or 0) + {RESPONSE_OVERHEAD} * call('ZCARD', expiries)
        if held <= tonumber(budget) and tonumber(expires) > now then return held end
        erase(id)
        call('HDEL', links, id)
        call('ZREM', expiries, id)
    end
end
"""
_KEEP_RESPONSE = """
local tenant, budget, id, previous, turn, envelope = unpack(ARGV, 2, 7)
open(tenant)
for index = 8, #ARGV, 2 do
    if ARGV[index] ~= id and not call('ZSCORE', expiries, ARGV[index]) then return 0 end
end
call('HINCRBY', texts, '', #turn + #envelope - size(id))
call('HSET', texts, id, turn, id .. ':envelope', envelope)
if previous ~= '' then call('HSET', links, id, previous) end
for index = 8, #ARGV, 2 do call('ZADD', expiries, 'GT', ARGV[index + 1], ARGV[index]) end
call('SADD', tenants, tenant)
trim(budget)
-- For when no server is left to trim them.
local left = math.ceil((call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2] or now) - now)
for _, key in ipairs({texts, expiries, links}) do call('EXPIRE', key, left + 600) end
return call('ZSCORE', expiries, id) and 1
"""
_READ_RESPONSES = """
local tenant, id, earlier = unpack(ARGV, 2)
local found = {}
open(tenant)
repeat
    if tonumber(call('ZSCORE', expiries, id) or 0) <= now then break end
    local previous = call('HGET', links, id) or ''
    local envelope = #found == 0 and call('HGET', texts, id .. ':envelope') or ''
    found[#found + 1] = {id, previous, call('HGET', texts, id) or '', envelope}
    id = previous
until earlier == '0'
return found
"""
_FORGET_RESPONSE = """
open(ARGV[2])
erase(ARGV[3])
for index = 4, #ARGV do call('HSET', releases, ARGV[index], ARGV[3]) end
"""
_TRIM_RESPONSES = """
local held = {}
even_if_full()
for index = 3, #ARGV do call('SADD', tenants, ARGV[index]) end
for index, tenant in ipairs(call('SMEMBERS', tenants)) do
    open(tenant)
    held[index] = trim(ARGV[2])
    if held[index] == 0 then call('SREM', tenants, tenant) end
end
return held
"""


class RedisRegistry:
    def __init__(self, url: str, namespace: str = "affix") -> None:
        self._prefix = f"affix:{{{namespace}}}:"
        self._client = connect(url)
        self._redis, self._address = self._client.redis, self._client.address
        self._tenants_listed = False
        self._scrubbed: str | None = None
        self._next_scrub = 0.0
        check_format(self._call("HGET", "meta", "format") or 0, self._address)
        info = self._info("persistence") | self._info("memory")
        if not info.get("aof_enabled", True) or "allkeys" in info.get("maxmemory_policy", ""):
            log.warning(
                "Redis at %s can lose schemas: start it with "
                "--appendonly yes --appendfsync always --maxmemory-policy noeviction",
                self._address,
            )

    def revision(self) -> str:
        return self._call("HGET", "meta", "revision") or ""

    def versions(self) -> tuple[str, dict[DeclarationKey, str]]:
        revision, found = self._run(_VERSIONS)
        versions = {DeclarationKey(*json.loads(key)): each for key, each in _pairs(found)}
        return revision or "", versions

    def read(self, keys: Sequence[DeclarationKey]) -> list[Declaration]:
        stored = self._call("HMGET", "rows", *map(json.dumps, keys)) if keys else []
        return [Declaration.from_json(row) for row in stored if row is not None]

    def write(
        self, changes: Changes, revision: str, released: Sequence[Release] = ()
    ) -> str | None:
        version = secrets.token_hex(8)
        values = [revision, version, json.dumps(Written(version, list(changes))), len(released)]
        values += map(json.dumps, released)
        for key, row in changes.items():
            values += [json.dumps(key), row.to_json() if row else ""]
        return version if self._run(_WRITE, *values, replicated=True) else None

    def written_after(self, revision: str) -> Written | None:
        if (entry := self._call("HGET", "journal-v1", revision)) is None:
            return None
        version, keys = json.loads(entry)
        return Written(version, [DeclarationKey(*key) for key in keys])

    def releases(self) -> dict[Release, str]:
        found = self._call("HGETALL", "releases-v1")
        return {tuple(json.loads(key)): version for key, version in found.items()}

    def settle(self, releases: Mapping[Release, str]) -> None:
        self._run(_SETTLE, *chain(*((json.dumps(key), each) for key, each in releases.items())))

    def heartbeat(self, group: str, member: str, note: str, seconds: float) -> Members:
        leader, notes = self._run(_HEARTBEAT, group, member, note, seconds)
        return Members(leader, dict(_pairs(notes)))

    def keep_response(
        self, tenant: str, response: StoredResponse, expiries: Mapping[str, float], budget: int
    ) -> bool:
        values = tenant, budget, *response, *chain(*expiries.items())
        return bool(self._on_responses(_KEEP_RESPONSE, *values, replicated=True))

    def responses(self, tenant: str, id: str, earlier: bool = False) -> list[StoredResponse]:
        found = self._on_responses(_READ_RESPONSES, tenant, id, int(earlier))
        return [StoredResponse(*each) for each in found]

    def response_links(self, tenant: str) -> dict[str, str]:
        return dict(self._call("HGETALL", f"responses-v1:links:{tenant}"))

    def forget_response(self, tenant: str, id: str, released: Sequence[Release] = ()) -> None:
        values = tenant, id, *map(json.dumps, released)
        self._on_responses(_FORGET_RESPONSE, *values, replicated=True)

    def trim_responses(self, budget: int) -> list[int]:
        # Responses of version 1 were stored without a list of their tenants.
        start = f"{self._prefix}responses-v1:texts:"
        with self._reporting():
            keys = [] if self._tenants_listed else [*self._redis.scan_iter("*:texts:*", 10_000)]
        tenants = [key.removeprefix(start) for key in keys if key.startswith(start)]
        held = self._on_responses(_TRIM_RESPONSES, budget, *tenants)
        self._tenants_listed = True
        return list(held)

    def space(self) -> Space:
        info = self._info("memory")
        used = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
        return Space.of(used, info.get("maxmemory") or info.get("total_system_memory") or 1 << 60)

    def scrub(self, now: bool = False) -> None:
        """Has Redis write its files afresh: at most once a minute, and a twentieth of the time."""
        if not now and time.monotonic() < self._next_scrub:
            return
        erased, info = self._call("HGET", "meta", "erased"), self._info("persistence")
        failed = "err" in (
            info.get("aof_last_bgrewrite_status"),
            info.get("rdb_last_bgsave_status"),
        )
        if erased == self._scrubbed and not failed:
            return
        last = max(
            info.get("aof_last_rewrite_time_sec", 0), info.get("rdb_last_bgsave_time_sec", 0)
        )
        self._next_scrub = time.monotonic() + max(_REWRITE_SECONDS, 20 * last)
        with self._reporting():
            try:
                if info.get("aof_enabled"):
                    self._redis.bgrewriteaof()
                if info.get("rdb_saves") or self._redis.config_get("save").get("save"):
                    self._redis.bgsave(schedule=True)
            except redis.ResponseError as error:
                if "in progress" in str(error):  # That one may have begun too early.
                    return
                log.warning(
                    "deleted text stays in the files of Redis at %s: %s", self._address, error
                )
        self._scrubbed = erased

    def close(self) -> None:
        self._client.close()

    def _call(self, command: str, key: str, *values: object) -> Any:
        with self._reporting():
            return self._redis.execute_command(command, self._prefix + key, *values)

    def _on_responses(self, script: str, *values: object, replicated: bool = False) -> Any:
        return self._run(_RESPONSES + script, time.time(), *values, replicated=replicated)

    def _run(self, script: str, *values: object, replicated: bool = False) -> Any:
        """With `replicated`, it returns only once a replica has the change, if there are any."""
        with self._reporting():
            try:
                return self._run_once(script, values, replicated)
            except redis.ReadOnlyError:
                # After a failover the address leads to the new primary, but open sockets don't.
                self._redis.connection_pool.disconnect(inuse_connections=False)
                return self._run_once(script, values, replicated)

    def _run_once(self, script: str, values: Sequence[object], replicated: bool) -> Any:
        # WAIT goes by its own connection's writes.
        with self._redis.pipeline(transaction=False) as commands:
            commands.eval(_PRELUDE + script, 1, self._prefix, *values)
            if replicated and self._info("replication").get("connected_slaves"):
                commands.wait(1, _REPLICA_MILLISECONDS)
            replies = commands.execute(raise_on_error=False)  # Its own error would quote the text.
        for reply in replies:
            if isinstance(reply, redis.RedisError):
                raise reply
        if replies[1:] == [0]:
            raise redis.RedisError("no replica has confirmed the write, so a failover may undo it")
        return replies[0]

    def _info(self, section: str) -> dict[str, Any]:
        with self._reporting():
            try:
                return dict(self._redis.info(section))
            except redis.ResponseError:  # Managed servers may not allow INFO.
                return {}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise RegistryError(f"can't use Redis at {self._address}: {error}") from error


def _pairs(flat: list[str]) -> Iterator[tuple[str, str]]:
    return zip(flat[::2], flat[1::2], strict=True)
