"""From a URL to a client of one Redis, or of whichever Redis a set of Sentinels names."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from affix.actors.registry.interface import RegistryError

_SENTINEL_SUFFIX = "+sentinel"
_SENTINEL_PORT = 26379
_TIMEOUT_SECONDS = 3.0


class RedisConnection(NamedTuple):
    redis: Any
    address: str
    """For messages, in place of the URL, which may hold a password."""
    sentinels: tuple[Any, ...] = ()

    def close(self) -> None:
        for each in (self.redis, *self.sentinels):
            each.close()


def connect(url: str) -> RedisConnection:
    # Once, for a connection that a restart closed. More would delay requests in an outage.
    retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    options = {
        "decode_responses": True,
        "retry": retry,
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
    }
    through_sentinels = url.partition("://")[0].endswith(_SENTINEL_SUFFIX)
    try:
        client = (_through_sentinels if through_sentinels else _direct)(url, options)
        client.redis.connection_pool.make_connection()  # Opens nothing, but checks the options.
    except (ValueError, TypeError, redis.RedisError):
        # The parser's own message can quote part of a password.
        form = (
            "redis+sentinel://[:PASSWORD@]HOST:PORT[,HOST:PORT...]/MASTER[/DB]"
            if through_sentinels
            else "redis://[:PASSWORD@]HOST:PORT[/DB]"
        )
        raise RegistryError(
            f"the Redis URL is malformed or has an unknown option: expected {form}, "
            "with special characters in the password percent-encoded"
        ) from None
    return client


def _direct(url: str, options: dict[str, Any]) -> RedisConnection:
    client = redis.Redis.from_url(url, **options)
    found = client.connection_pool.connection_kwargs
    host_and_port = f"{found.get('host', 'localhost')}:{found.get('port', 6379)}"
    return RedisConnection(client, found.get("path") or host_and_port)


def _through_sentinels(url: str, options: dict[str, Any]) -> RedisConnection:
    parts = urlsplit(url)
    credentials, _, hosts = parts.netloc.rpartition("@")
    master, _, database = parts.path.removeprefix("/").partition("/")
    listed = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(each.hostname or "", each.port or _SENTINEL_PORT) for each in listed]
    if not master or "@" in parts.path + parts.fragment or not all(h for h, _ in addresses):
        raise ValueError
    scheme = parts.scheme.removesuffix(_SENTINEL_SUFFIX)
    # What is left without the Sentinels is an ordinary URL.
    given: dict[str, Any] = parse_url(  # type: ignore[no-untyped-call]
        f"{scheme}://{credentials}@/{int(database or 0)}?{parts.query}"
    )
    given["ssl"] = given.pop("connection_class", None) is not None
    given = options | given
    for_sentinels = {
        name: value for name, value in given.items() if name.startswith(("ssl", "socket_"))
    }
    for name in ("username", "password"):
        for_sentinels[name] = given.pop(f"sentinel_{name}", None)
    # A Sentinel that doesn't answer is passed over for the next.
    for_sentinels["retry"] = Retry(NoBackoff(), 0)
    sentinel: Any = redis.Sentinel(addresses, sentinel_kwargs=for_sentinels)
    client = sentinel.master_for(unquote(master), **given)
    return RedisConnection(client, f"{master} (through {hosts})", tuple(sentinel.sentinels))
