"""Other engines on the same tokens, each timed by its own clock and with its best settings."""

import argparse
import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Protocol

import httpx
import numpy as np
import torch
from tqdm import tqdm

from affix.bench.latency.contenders import DECODED_TOKENS, Decoding
from affix.bench.latency.served import SETTLING_SECONDS, connect
from affix.utils.http_client import check

SETTINGS = [
    "-fa on",
    "-fa on -ctk f32 -ctv f32",
    "-fa off -ub 128",
    "-fa off -ub 128 -ctk bf16 -ctv bf16",
]
_REUSED_CHUNK_TOKENS = 64
_START_SECONDS = 600

PromptSource = Callable[[bool], list[int]]
"""Gives a prompt with a new question, and with its documents in a new order if asked."""
_OPENVINO_CACHE_GIB = 4


class Best(NamedTuple):
    seconds: float
    settings: str


def race_peer(
    args: argparse.Namespace, prompts: PromptSource, ours: Callable[[], float]
) -> tuple[dict[str, Best], float]:
    """Its best at each case, and the least ratio of its prefix hit to `ours` just before.

    cold, prefix_hit and next_token go by its own clock; served_hit and reordered by ours.
    """
    servers: dict[str, Callable[[], AbstractContextManager[str]]] = {}
    if args.llama_url:
        servers["as it was started"] = lambda: nullcontext(args.llama_url)
    else:
        context = len(prompts(False)) + 2 * DECODED_TOKENS
        for gguf in args.gguf:
            for settings in args.llama_settings or SETTINGS:
                options = ["-m", str(gguf), "-c", str(context), *shlex.split(settings)]
                servers[f"{gguf.name} {settings}"] = partial(
                    llama_server, args.llama_server, options
                )

    best: dict[str, Best] = {}
    ratios = []
    for name, server in tqdm(servers.items(), "llama.cpp", leave=False, disable=None):
        with server() as url, connect(url) as http:
            seconds, ratio = _cases(http, prompts, args.rounds, ours)
            ratios.append(ratio)
            # Reordering is nearly all prefill, which takes long: only a leader in that is tried.
            if "cold" not in best or seconds["cold"] < best["cold"].seconds:
                reordered = [complete(http, prompts(True)) for _ in range(args.rounds)]
                seconds["reordered"] = median(timings["wall_ms"] for timings in reordered) / 1000
        for case, taken in seconds.items():
            best[case] = min(best.get(case, Best(taken, name)), Best(taken, name))
    return best, min(ratios)


def _cases(
    http: httpx.Client, prompts: PromptSource, rounds: int, ours: Callable[[], float]
) -> tuple[dict[str, float], float]:
    complete(http, prompts(True)[-DECODED_TOKENS:])
    cold = complete(http, prompts(False), cache_prompt=False)
    hits, ratios = [], []
    for _ in range(7 * rounds):
        time.sleep(SETTLING_SECONDS)
        beside = ours()
        time.sleep(SETTLING_SECONDS)
        hits.append(complete(http, prompts(False)))
        ratios.append(hits[-1]["prompt_ms"] / 1000 / beside)
    decodes = [complete(http, prompts(False), n_predict=DECODED_TOKENS + 1) for _ in range(rounds)]
    milliseconds = {
        "cold": cold["prompt_ms"],
        "prefix_hit": median(timings["prompt_ms"] for timings in hits),
        "served_hit": median(timings["wall_ms"] for timings in hits),
        "next_token": median(timings["predicted_per_token_ms"] for timings in decodes),
    }
    return {case: taken / 1000 for case, taken in milliseconds.items()}, median(ratios)


def complete(http: httpx.Client, tokens: list[int], **changes: object) -> dict[str, Any]:
    """The server's timings. It is sent token ids, so it spends nothing on tokenizing."""
    body = {
        "prompt": tokens,
        "n_predict": 1,
        "temperature": 0,
        "ignore_eos": True,
        "cache_prompt": True,
        "n_cache_reuse": _REUSED_CHUNK_TOKENS,
        "response_fields": ["timings"],
    }
    sent = time.perf_counter()
    answer = check(http.post("/completion", json=body | changes)).json()
    return {**answer["timings"], "wall_ms": 1000 * (time.perf_counter() - sent)}


@contextmanager
def llama_server(binary: str, options: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [binary, "--host", "127.0.0.1", "--port", str(port), "--offline", "-np", "1"]
    command += ["-t", str(torch.get_num_threads()), *options]
    environ = {
        name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG")
    }
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environ) as process,
    ):
        try:
            if not _becomes_healthy(url, process):
                log.seek(0)
                last_lines = log.read().decode(errors="replace")[-600:]
                raise ChildProcessError(f"{binary} didn't start:\n{last_lines}")
            yield url
        finally:
            process.kill()


def _becomes_healthy(url: str, process: "subprocess.Popen[bytes]") -> bool:
    deadline = time.monotonic() + _START_SECONDS
    with connect(url) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    return True
            time.sleep(0.1)
    return False


class Rival(Protocol):
    def run(self, prompt: list[int], tokens: int) -> Decoding:
        """Generates that many tokens, greedily, with its prefix cache on."""

    def run_all(self, prompts: Sequence[list[int]], tokens: int) -> float:
        """The seconds that it takes to answer them all."""


class LlamaCpp:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def run(self, prompt: list[int], tokens: int) -> Decoding:
        # Without chunk reuse, which would make a cold prompt warm.
        timings = complete(self._http, prompt, n_predict=tokens, n_cache_reuse=0)
        return Decoding(
            timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000 / max(1, tokens - 1)
        )

    def run_all(self, prompts: Sequence[list[int]], tokens: int) -> float:
        """One after another, since its server has one slot."""
        runs = (complete(self._http, prompt, n_predict=tokens) for prompt in prompts)
        return sum(float(timings["wall_ms"]) for timings in runs) / 1000


class OpenVino:
    """OpenVINO GenAI's continuous batching, with its default of 8-bit KV."""

    def __init__(self, file: Path) -> None:
        try:
            import openvino
            import openvino_genai
        except ImportError:
            raise ValueError("--openvino needs `pip install openvino-genai`") from None
        self._tensor, self._genai = openvino.Tensor, openvino_genai
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.enable_prefix_caching, scheduling.cache_size = True, _OPENVINO_CACHE_GIB
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(file, scheduling, "CPU", threads)

    def run(self, prompt: list[int], tokens: int) -> Decoding:
        [result] = self._generate([prompt], tokens)
        metrics = result.perf_metrics
        return Decoding(metrics.get_ttft().mean / 1000, metrics.get_tpot().mean / 1000)

    def run_all(self, prompts: Sequence[list[int]], tokens: int) -> float:
        started = time.perf_counter()
        self._generate(prompts, tokens)
        return time.perf_counter() - started

    def _generate(self, prompts: Sequence[list[int]], tokens: int) -> Any:
        settings = self._genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        tensors = [self._tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return self._pipeline.generate(tensors, [settings] * len(tensors))
