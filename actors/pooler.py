"""A Serve deployment around a sentence-transformers model, which embeds texts or scores pairs."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray import serve

from affix.actors.replica.decoder import refusal
from affix.actors.serve_internals import keep_replica_on_loopback

Inputs = Sequence[str | tuple[str, str]]


def _count(calls: list[Inputs]) -> int:
    return sum(map(len, calls))


class Pooler:
    def __init__(self, task: str, name: str, threads: int | None) -> None:
        keep_replica_on_loopback()
        try:
            self._load(task, name, threads)
        except ImportError as error:
            raise refusal(f"--{task}-model needs `pip install '.[retrieval]'`: {error}") from None
        except (ValueError, OSError) as error:
            raise refusal(f"--{task}-model {name}: {error}") from None
        # One, since the tokenizer keeps each call's settings.
        self._thread = ThreadPoolExecutor(1, "affix-pooler")

    async def max_tokens(self) -> int:
        return int(min(self._model.max_seq_length or 2**31, 2**31))

    async def lengths(self, inputs: Inputs) -> list[int]:
        """In tokens, uncut, with all that the model puts around them."""
        prompt = self._model.prompts.get(self._model.default_prompt_name)
        whole = {"text": {"truncation": False, "verbose": False}}

        def count() -> list[int]:
            tokenize = partial(self._model.preprocess, prompt=prompt, processing_kwargs=whole)
            return [tokenize([each])["input_ids"].numel() for each in inputs]

        return await asyncio.wrap_future(self._thread.submit(count))

    @serve.batch(max_batch_size=64, batch_wait_timeout_s=0, batch_size_fn=_count)
    async def compute(self, calls: list[Inputs]) -> list[NDArray[np.float32]]:
        """A vector for each text, or a logit for each pair."""
        work = self._thread.submit(self._compute, [*chain(*calls)], show_progress_bar=False)
        return np.split(await asyncio.wrap_future(work), [*accumulate(map(len, calls[:-1]))])

    def _load(self, task: str, name: str, threads: int | None) -> None:
        import torch
        from sentence_transformers import CrossEncoder, SentenceTransformer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # type: ignore[no-untyped-call]
        torch.set_num_threads(threads or 1)
        kind: Any = CrossEncoder if task == "rerank" else SentenceTransformer
        self._model = kind(name, device="cpu")
        # The library would give the wrong kind of model a random head, or drop the one that it has.
        stored = " ".join(getattr(self._model.config, "architectures", None) or ())
        if task == "rerank":
            scores = "ForSequenceClassification" in stored or "ForCausalLM" in stored
            if not scores or self._model.num_labels != 1:
                raise ValueError("it isn't a cross-encoder that gives a pair one score")
            self._compute = partial(self._model.predict, activation_fn=torch.nn.Identity())
        elif "ForSequenceClassification" in stored:
            raise ValueError("it is a classifier or a reranker, and gives no embeddings")
        else:
            self._compute = self._model.encode
