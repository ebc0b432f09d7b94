"""Other engines on the same tokens, each timed by its own clock and with its best settings."""

import argparse
import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import httpx
import numpy as np
import torch

from affix.bench.latency.contenders import Decoding
from affix.utils.http_client import check, connection

SETTINGS = [
    "-fa on",
    "-fa on -ctk f32 -ctv f32",
    "-fa off -ub 128",
    "-fa off -ub 128 -ctk bf16 -ctv bf16",
]
_REUSED_CHUNK_TOKENS = 64
_START_SECONDS = 600
_OPENVINO_CACHE_GIB = 4
BATCH_ANSWER_TOKENS = 64


@contextmanager
def started_rivals(
    args: argparse.Namespace, files: Sequence[Path], context: int
) -> Iterator[dict[str, "Rival"]]:
    rivals: dict[str, Rival] = {"OpenVINO": OpenVino(files[0])} if args.openvino else {}
    urls = {"llama.cpp": args.llama_url} if args.llama_url else {}
    with ExitStack() as running:
        for file in files if args.llama_server else ():
            for settings in args.llama_settings or SETTINGS:
                options = ["-m", str(file), "-c", str(context), *shlex.split(settings)]
                name = f"{file.name if len(files) > 1 else 'llama.cpp'} {settings}"
                urls[name] = running.enter_context(llama_server(args.llama_server, options))
        yield rivals | {
            name: LlamaCpp(running.enter_context(connect(url))) for name, url in urls.items()
        }


@contextmanager
def connect(url: str, api_key: str | None = None) -> Iterator[httpx.Client]:
    """A failed exchange becomes an OSError that names the server."""
    try:
        with httpx.Client(**connection(url, api_key), timeout=3600, trust_env=False) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{url}: {error}") from error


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
        try:
            pipeline = openvino_genai.ContinuousBatchingPipeline(file, scheduling, "CPU", threads)
        except RuntimeError as error:
            raise ValueError(f"OpenVINO can't load {file}: {error}") from error
        self._pipeline = pipeline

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
