"""Other engines on the same GGUF file. Each is sent token ids, and timed by its own clock."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import httpx
import numpy as np
import torch

from affix.bench.latency.contenders import Decoding
from affix.bench.latency.peer import complete

_OPENVINO_CACHE_GIB = 4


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
