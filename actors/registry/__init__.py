"""The durable record of what tenants have declared: schemas, spans and collections, as text."""

from pathlib import Path
from urllib.parse import quote

from affix.actors.registry.interface import Registry
from affix.actors.registry.sqlite import SqliteRegistry


def open_registry(
    state_dir: Path, redis_url: str | None = None, namespace: str = "affix"
) -> Registry:
    """Redis if there is a URL, else SQLite. Different namespaces share nothing."""
    if redis_url:
        # Imported here, so that a server without Redis doesn't wait for its client to load.
        from affix.actors.registry.redis import RedisRegistry

        return RedisRegistry(redis_url, namespace)
    return SqliteRegistry(Path(state_dir, "registry", f"{quote(namespace, safe='')}.sqlite3"))
