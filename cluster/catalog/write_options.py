"""What a write may come with: a time to live, and a condition on the row that it replaces."""

import enum
import hashlib
import json
import math
import time
from dataclasses import dataclass

from affix.actors.registry.interface import Declaration, DeclarationKey
from affix.engine.errors import RequestError

ANY = "*"


class PreconditionError(Exception):
    """The row isn't as the writer expected, and nothing was written."""


def etag(row: Declaration) -> str:
    """Hashes all that a write could overwrite, so it needs no place in the registry."""
    state = json.dumps([row.text, row.expires, row.pinned_salts])
    return f'"{hashlib.sha256(state.encode()).hexdigest()[:32]}"'


@dataclass(frozen=True, slots=True)
class Precondition:
    """HTTP's `If-Match` and `If-None-Match`: ETags, or `ANY`. None where one wasn't sent."""

    match: frozenset[str] | None = None
    none_match: frozenset[str] | None = None

    def check(self, key: DeclarationKey, row: Declaration | None) -> None:
        if self.match is not None and not _matches(self.match, row):
            fate = "was changed since it was read" if row else "doesn't exist"
            raise PreconditionError(f"the {key.kind} {key.name!r} {fate}")
        if self.none_match is not None and _matches(self.none_match, row):
            raise PreconditionError(f"the {key.kind} {key.name!r} already exists")


UNCONDITIONAL = Precondition()


def _matches(tags: frozenset[str], row: Declaration | None) -> bool:
    return row is not None and (ANY in tags or etag(row) in tags)


class Unchanged(enum.Enum):
    UNCHANGED = enum.auto()


UNCHANGED = Unchanged.UNCHANGED

Ttl = float | Unchanged | None


def check_ttl(ttl: Ttl) -> None:
    if ttl is not None and ttl is not UNCHANGED and not 0 < ttl < math.inf:
        raise RequestError(f"ttl must be a positive number of seconds, not {ttl}")


def expiry(ttl: Ttl, row: Declaration) -> float | None:
    if ttl is UNCHANGED:
        return row.expires
    return None if ttl is None else time.time() + ttl
