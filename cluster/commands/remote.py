"""For commands that talk to a running server."""

import argparse
import os
from typing import Any

import httpx

from affix.cluster.settings import is_loopback


def add_arguments(parser: argparse.ArgumentParser) -> None:
    port = os.environ.get("AFFIX_PORT") or 8000
    parser.add_argument(
        "--url",
        default=os.environ.get("AFFIX_URL") or f"http://127.0.0.1:{port}",
        help="the server (default: AFFIX_URL, else %(default)s)",
    )
    parser.add_argument("--api-key", metavar="KEY", help="its key (default: AFFIX_API_KEY)")


def call(args: argparse.Namespace, method: str, path: str, timeout: float = 30, **more: Any) -> Any:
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
        message = answer["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{url} answered with status {response.status_code}, and not as Affix does"
    raise ValueError(message)
