"""`affix demo`: the same questions about a handbook, answered without reuse and with it."""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from importlib.resources import files

import httpx

from affix.cluster.launch.settings import Settings

_QUESTIONS = (
    (
        "<tickets/><luggage/><on-board/><weather/><summer/>",
        "a bicycle",
        "What does a bicycle cost?",
    ),
    ("<luggage/><on-board/><weather/><winter/>", "two children", "Where is the cafe?"),
)


@dataclass(frozen=True)
class _TimedAnswer:
    text: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    for name in ("--device", "--dtype"):
        parser.add_argument(name, help="as for `affix serve`")


def run(args: argparse.Namespace) -> None:
    from affix.cluster.launch.server import running_server

    given = {"model": args.model, "device": args.device, "dtype": args.dtype}
    given |= {"port": 0, "host_cache": 0, "disk_cache": 0, "log_level": "error"}
    with tempfile.TemporaryDirectory(prefix="affix-demo-") as folder:
        # The variables of a real server, such as its Redis, are none of the demo's business.
        settings = Settings.load(given | {"state_dir": folder}, variables=False)
        with (
            running_server(settings) as url,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ):
            _show(http)


def _show(http: httpx.Client) -> None:
    schema = files("affix.cluster.commands").joinpath("demo.xml").read_bytes()
    started = time.perf_counter()
    response = http.put("/v1/schemas/ferry", params={"warm": True}, content=schema)
    tokens = _checked(response).json()["tokens"]
    seconds = time.perf_counter() - started
    print(f"\nEncoded a ferry handbook of {tokens:,} tokens, once, in {seconds:.1f} s.")
    for modules, party, question in _QUESTIONS:
        imports = f'{modules}<booking party="{party}"/>'
        prompt = f'<prompt schema="ferry">{imports}<user>{question}</user></prompt>'
        print(f"\n{question}\n  from {modules}")
        plain, reused = (_ask(http, prompt, cache) for cache in (False, True))
        for label, answer in ("without reuse", plain), ("with reuse", reused):
            print(
                f"  {label:<14}first token in {1000 * answer.first_token_seconds:6,.0f} ms, "
                f"{answer.cached_tokens:,} of {answer.prompt_tokens:,} prompt tokens cached\n"
                f"  {'':<14}{' '.join(answer.text.split())}"
            )
        print(f"  {plain.first_token_seconds / reused.first_token_seconds:.1f} times sooner")
    print(
        "\nModules are encoded apart, so the answers can differ, most of all on a small model.\n"
        "A request's anchor_ratio trades some of the speed for closer ones.\n",
        flush=True,
    )


def _ask(http: httpx.Client, prompt: str, cache: bool) -> _TimedAnswer:
    body = {
        "prompt": prompt,
        "prompt_format": "pml",
        "cache": cache,
        "max_tokens": 32,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, waited, text = time.perf_counter(), 0.0, ""
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in _checked(response).iter_lines():
            if line.startswith("data: {"):
                waited = waited or time.perf_counter() - started
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise ValueError(chunk["error"]["message"])
                text += "".join(choice["text"] for choice in chunk["choices"])
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return _TimedAnswer(text, waited, usage["prompt_tokens"], cached)


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        raise ValueError(json.loads(response.read())["error"]["message"])
    return response
