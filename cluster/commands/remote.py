"""For commands that talk to a running server."""

import argparse
import os
import time
from typing import Any
from urllib.parse import quote

import httpx

from affix.utils.option_types import is_loopback


class RefusalError(ValueError):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.error = error
        """The server's error object."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    port = os.environ.get("AFFIX_PORT") or 8000
    parser.add_argument(
        "--url",
        default=os.environ.get("AFFIX_URL") or f"http://127.0.0.1:{port}",
        help="the server (default: AFFIX_URL, else %(default)s)",
    )
    parser.add_argument("--api-key", metavar="KEY", help="its key (default: AFFIX_API_KEY)")


def call(
    args: argparse.Namespace, method: str, path: str, timeout: float | None = 30, **more: Any
) -> Any:
    """The server's JSON answer. `more` goes to httpx. Every failure has a one-line message."""
    url = args.url if "://" in args.url else f"http://{args.url}"
    url = url.rstrip("/").removesuffix("/v1")
    key = (args.api_key or os.environ.get("AFFIX_API_KEY", "")).strip()
    try:
        response = httpx.request(
            method,
            url + path,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            # A proxy from the environment can't reach this machine's loopback.
            trust_env=not is_loopback(httpx.URL(url).host),
            **more,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"can't reach a server at {url}: {error}") from None
    try:
        answer = response.json()
        if response.is_success:
            return answer
        refusal = RefusalError(answer["error"])
    except (ValueError, KeyError, TypeError):
        message = f"{url} answered with status {response.status_code}, and not as Affix does"
        raise ValueError(message) from None
    raise refusal


def path_to(kind: str, name: str) -> str:
    if not name.strip(".") or "/" in name:
        raise ValueError(f"{name!r} isn't a {kind}'s name")
    return f"/v1/{kind}s/{quote(name, safe='')}"


def retention(declared: dict[str, Any]) -> dict[str, object]:
    """A table's columns for how something is kept."""
    expires = declared["expires"]
    return {
        "PINNED": "yes" if declared["pinned"] else "no",
        "EXPIRES": f"in {expires - time.time():.0f} s" if expires else "never",
    }
