"""Lists, which are paged on request."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json

Limit = Annotated[int | None, Query(ge=1, le=limits.MAX_PAGE, description="The most to list.")]
After = Annotated[str | None, Query(description="The `next` of the page before.")]
Salt = Annotated[str, Query(description="The salt to tell residency under.")]


def with_one_more(limit: int | None) -> int | None:
    """How many to fetch, to know whether a page is the last."""
    return limit and limit + 1


def listing(items: Sequence[Json], limit: int | None, key: str) -> Json:
    """`items` are in order of `key`, and may go past the limit."""
    page: Json = {"object": "list", "data": items[:limit]}
    if limit is not None:
        more = len(items) > limit
        page |= {"has_more": more, "next": items[limit - 1][key] if more else None}
    return page
