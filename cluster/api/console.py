"""Serves the console's files. They hold no data, so they need no key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from starlette.responses import Response

from affix.cluster.api.errors import ApiError, quote

router = APIRouter(include_in_schema=False)

_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".xml": "text/plain",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def index() -> Response:
    return await console_file("index.html")


@router.api_route("/console/{name}", methods=["GET", "HEAD"])
async def console_file(name: str) -> Response:
    # Looked up by name, so that no request's text ever becomes a path.
    if (content := _files().get(name)) is None:
        raise ApiError(f"the console has no file {quote(name)}", 404)
    return Response(content, headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    folder = files("affix.cluster") / "console"
    return {
        file.name: file.read_bytes()
        for file in (folder.iterdir() if folder.is_dir() else ())
        if PurePath(file.name).suffix in _TYPES
    }
