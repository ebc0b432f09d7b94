"""`affix demo`: the same questions about a handbook, answered without reuse and with it."""

import argparse
import tempfile
import time
from functools import partial
from importlib.resources import files

import httpx

from affix.cluster.launch.settings import Settings
from affix.utils.http_client import check, timed_completion

_QUESTIONS = (
    (
        "<tickets/><luggage/><on-board/><weather/><summer/>",
        "a bicycle",
        "What does a bicycle cost?",
    ),
    ("<luggage/><on-board/><weather/><winter/>", "two children", "Where is the cafe?"),
)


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
    tokens = check(response).json()["tokens"]
    seconds = time.perf_counter() - started
    print(f"\nEncoded a ferry handbook of {tokens:,} tokens, once, in {seconds:.1f} s.")
    for modules, party, question in _QUESTIONS:
        imports = f'{modules}<booking party="{party}"/>'
        prompt = f'<prompt schema="ferry">{imports}<user>{question}</user></prompt>'
        print(f"\n{question}\n  from {modules}")
        ask = partial(timed_completion, http, prompt=prompt, prompt_format="pml", max_tokens=32)
        plain, reused = ask(cache=False), ask(cache=True)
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
