"""Reads `If-Match` and `If-None-Match`."""

import re

from starlette.requests import Request

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.catalog.preconditions import ANY, Precondition

_TAG = re.compile(r'(?:W/)?"[^"]*+"')
_TAGS = re.compile(rf"(?:[\s,]*+{_TAG.pattern})++[\s,]*+")


def precondition_of(http: Request) -> Precondition:
    return Precondition(_tags(http, "If-Match"), _tags(http, "If-None-Match"))


def _tags(http: Request, header: str) -> frozenset[str] | None:
    if header not in http.headers:
        return None
    value = ",".join(http.headers.getlist(header)).strip()
    if value == ANY:
        return frozenset({ANY})
    if not _TAGS.fullmatch(value):
        raise ApiError(f"{header} takes * or an ETag in its double quotes, not {quote(value)}")
    # A proxy that compresses an answer marks its ETag as weak. It still names the same version.
    return frozenset(tag.removeprefix("W/") for tag in _TAG.findall(value))
