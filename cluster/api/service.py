"""What every route works with."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fastapi import Request

from affix.cluster.api.bodies import Body
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.generation.output_parser import template_efforts, thinking_tags
from affix.cluster.api.metrics import Metrics
from affix.cluster.api.tools.formats import call_format
from affix.cluster.catalog.catalog import Catalog
from affix.cluster.catalog.rows import NotFoundError
from affix.cluster.routing.interface import Backend
from affix.cluster.routing.pooling import PoolingModel
from affix.engine.errors import ContextLengthError
from affix.engine.requests.request import Lora
from affix.engine.text.builder import PromptBuilder

T = TypeVar("T")
B = TypeVar("B", bound=Body)

# Sizes of text, in bytes. Below the first, tokenizing takes about as long as a thread hop.
SMALL = 1024
LARGE = 256 * 2**10


@dataclass(frozen=True, slots=True)
class ApiOptions:
    """What an operator decides about the HTTP API."""

    model_name: str
    api_key: str | None = field(default=None, repr=False)
    """An admin key of the default tenant."""
    keys_file: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    """Names that a server without keys answers to, besides localhost and addresses. `*`: any."""
    allowed_origins: tuple[str, ...] = ()
    """Web origins that may call the API from a browser. `*`: any."""
    image_hosts: tuple[str, ...] = ()
    """Those that images may be fetched from, each with its port unless that is the usual one."""
    anchor_ratio: float | None = None
    """For requests that give none."""
    max_body_bytes: int = 16 * 2**20
    generation_config: bool = True
    """Sample as the model's publisher does, where a request doesn't say."""
    reasoning_parser: str | None = None
    reasoning_effort: str | None = None
    response_store_bytes: int = 64 * 2**20
    """For each tenant."""
    response_ttl: float = 86400.0
    several_ingresses: bool = False
    """The metrics then have every ingress's series."""
    pooling: Mapping[str, PoolingModel] = field(default_factory=dict)
    """By task: `embedding` or `rerank`."""
    outnumbered: Callable[[], bool] = lambda: False
    """Whether another cluster on the same registry has more replicas, as early in an upgrade."""


class Service:
    def __init__(
        self, backend: Backend, prompts: PromptBuilder, catalog: Catalog, options: ApiOptions
    ) -> None:
        self.backend = backend
        self.prompts = prompts
        self.catalog = catalog
        self.options = options
        self.request_defaults = prompts.spec.request_defaults if options.generation_config else {}
        self.created = int(time.time())
        peers = catalog.peers if options.several_ingresses else None
        self.metrics = Metrics(options.model_name, backend.info, backend.decisions, peers)
        self.call_format = call_format(prompts)
        self.thinking_tags = thinking_tags(prompts, options.reasoning_parser)
        self.efforts = template_efforts(prompts, self.thinking_tags)
        self._ordinary = ThreadPoolExecutor(4, "affix-text")
        # Huge inputs take turns, which bounds their memory and keeps the other threads free.
        self._huge = ThreadPoolExecutor(1, "affix-huge-text")
        self._huge_turn = asyncio.Lock()

    async def compute(self, size: int, work: Callable[[], T]) -> T:
        """Does work that grows with `size`, on a thread if it would hold up other streams."""
        if size < SMALL:
            return work()
        threads = self._ordinary if size < LARGE else self._huge
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def turn(self, size: int) -> AbstractAsyncContextManager[None]:
        """Has huge inputs take turns where others' threads do the work."""
        return nullcontext() if size < LARGE else self._huge_turn

    async def adapter_of(self, model: str | None) -> Lora | None:
        """None for the base model. Refuses a name that is neither its nor an adapter's."""
        if not model or model == (base := self.options.model_name):
            return None
        try:
            return await self.catalog.adapters.get(model)
        except NotFoundError:
            message = f"the model {quote(model)} is not served here; this server has {base!r}"
            raise ApiError(message, 404, param="model", code="model_not_found") from None

    def check_length(self, texts: Sequence[str], what: str, contexts: int = 1) -> None:
        """Refuses what is far too long, without tokenizing it all. Call it through `compute`."""
        context = self.backend.info.max_model_len
        if self.prompts.tokenizer.far_exceeds(texts, contexts * context):
            raise ContextLengthError(
                f"this model's maximum context length is {context} tokens, which {what} of "
                f"{sum(map(len, texts))} characters can't fit"
            )

    async def check_texts(self, texts: Sequence[str], what: str, contexts: int = 1) -> None:
        if (size := sum(map(len, texts))) > self.backend.info.max_model_len:
            await self.compute(size, lambda: self.check_length(texts, what, contexts))

    async def read(self, request: Request, shape: type[B]) -> tuple[B, int]:
        """The request's body, and its size."""
        raw = await request.body()
        if len(raw) < LARGE:
            return shape.parse(raw), len(raw)
        return await self.compute(len(raw), lambda: shape.parse(raw)), len(raw)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
