"""One model on one device: a scheduler plans each step, and an executor runs it."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from affix.engine import sizing
from affix.engine.attention.interface import AttentionBackend
from affix.engine.decoding.causal import CausalMode
from affix.engine.decoding.diffusion import BlockCausalMode, DiffusionMode
from affix.engine.decoding.sequence import DecodingMode, Scoring, SequenceState
from affix.engine.decoding.speculation import Speculation, speculation_for
from affix.engine.decoding.uniform_diffusion import UniformDiffusionMode
from affix.engine.errors import RequestError
from affix.engine.execution.adapters import AdapterCache
from affix.engine.execution.executor import Executor, Setup, StepWatchdog, warm_up_plans
from affix.engine.execution.plan import StepPlan
from affix.engine.models.calibration import read_calibration
from affix.engine.models.checkpoint import inspect_model, model_identity
from affix.engine.models.formats.selection import describe_kernels
from affix.engine.models.hardware import DTYPES, resolve_device, resolve_dtype, resolve_kv_dtype
from affix.engine.models.sharding import check_divides
from affix.engine.models.spec import DEFAULT_MODEL, ModelSpec
from affix.engine.models.vision import VisionTower
from affix.engine.parallel.worker_group import ChildProcesses, Launcher
from affix.engine.requests.cache_keys import span_items
from affix.engine.requests.layout import Layout, Shared
from affix.engine.requests.outputs import Output, OutputBuffer
from affix.engine.requests.request import Lora, Request, Reuse, Sampling
from affix.engine.scheduling.discovery import Discovery
from affix.engine.scheduling.image_encoder import ImageEncoder
from affix.engine.scheduling.input_processor import InputProcessor
from affix.engine.scheduling.offloading import TierLoader
from affix.engine.scheduling.scheduler import Scheduler
from affix.engine.scheduling.thin_pages import usable_thin_keys
from affix.engine.status import EngineInfo, EngineStats
from affix.engine.text.builder import PromptBuilder
from affix.kvstore.device.cache import DeviceCache, PageAllocator
from affix.kvstore.device.pool import KVPool
from affix.kvstore.entries import DEFAULT_KV_TTL, CacheEntry, expiry_interval
from affix.kvstore.shapes import RecurrentState, WindowKV, state_bytes
from affix.kvstore.status import PinError
from affix.kvstore.tiers.store import Store
from affix.kvstore.transfer.transfers import Transfers
from affix.policies import DEFAULT_EVICTION, make_policy

DEFAULT_REUSE = Reuse()
_WARM_UP_TOKENS = 32
# How long after a deletion a request from before it may still arrive.
_LATE_SECONDS = 3600.0


class Engine:
    """Serves requests with continuous batching. Use it from one thread, or through `AsyncEngine`.

    `device_cache` is in bytes. `store` adds the host and disk tiers, and stays its maker's to
    close; with `always_load`, what they hold is loaded even where computing it would be quicker.
    `kv_ttl` is how many seconds the device keeps unused KV, unless that was warmed or declared.
    With `discover`, text that an earlier request computed is reused wherever it comes back.
    `anchor_ratio` is the default for requests that give none. With `tensor_parallel_size`,
    `device_cache` and `threads` are each rank's, and `launcher` starts the ranks after the first.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        device_cache: int | None = None,
        max_model_len: int | None = None,
        eviction: str = DEFAULT_EVICTION,
        anchor_ratio: float | None = None,
        threads: int | None = None,
        token_budget: int | None = None,
        page_size: int = 16,
        store: Store | None = None,
        kv_ttl: float = DEFAULT_KV_TTL,
        discover: bool = False,
        discovery_ttl: float | None = None,
        always_load: bool = False,
        attention: AttentionBackend | None = None,
        graphs: bool = True,
        random_weights: bool = False,
        quantization: str | None = None,
        kv_dtype: str = "auto",
        speculative_tokens: int | None = None,
        chat_template: str | None = None,
        calibration: str | Path | None = None,
        max_loras: int = 8,
        tensor_parallel_size: int = 1,
        launcher: Launcher | None = None,
    ) -> None:
        counts = {"threads": threads, "token_budget": token_budget, "page_size": page_size}
        counts["max_loras"] = max_loras
        for name, value in (counts | {"tensor_parallel_size": tensor_parallel_size}).items():
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        make_policy(eviction, 1)  # Refused before any download.
        if threads or tensor_parallel_size > 1:
            torch.set_num_threads(
                threads or max(1, torch.get_num_threads() // tensor_parallel_size)
            )
        self.spec = spec = inspect_model(model, revision, quantization).for_context(max_model_len)
        check_divides(spec, tensor_parallel_size)
        fitted = None if calibration is None else read_calibration(calibration, spec)
        self.prompts = PromptBuilder(spec, chat_template)
        max_model_len = sizing.context_length(spec, max_model_len)
        where = resolve_device(device)
        dtype = resolve_dtype(dtype, where, spec)
        kv_dtype = resolve_kv_dtype(kv_dtype, dtype, spec)
        denoises = spec.diffusion or bool(spec.canvas)
        speculation = speculation_for(denoises, where.type == "cpu", speculative_tokens)
        setup = Setup(spec, dtype, kv_dtype, device_cache, page_size, random_weights, fitted)
        self._wakeup = threading.Event()
        self._images = None
        if spec.vision:  # First, since the KV pool takes what memory is left.
            self._images = ImageEncoder(VisionTower(spec, where, DTYPES[dtype]).encode, self.wake)
        if tensor_parallel_size == 1:
            loaded, pages = setup.load(where)
            self._executor = Executor(loaded, kv_dtype, pages, page_size, attention, graphs)
        else:
            from affix.engine.parallel.executor import ParallelExecutor

            self._executor = ParallelExecutor(
                setup, where, tensor_parallel_size, launcher or ChildProcesses(), self._wakeup.set
            )

        pool = self._executor.pool
        identity = model_identity(spec, dtype, random_weights, kv_dtype)
        self.info = _describe(
            self.prompts, identity, max_model_len, dtype, pool, speculation, tensor_parallel_size
        )
        budget = token_budget or sizing.default_token_budget(spec, where)
        self.info = replace(self.info, discover=discover)
        self.info = _with_shares(self.info, spec, self._executor.shares, budget)
        if fitted:
            self.info = replace(self.info, calibration=fitted.digest, calibrated_reach=fitted.reach)
        self.inputs = InputProcessor(self.info, self.prompts.tokenizer, anchor_ratio)
        self.adapters = AdapterCache(self._executor, spec, max_loras)
        self.watchdog = StepWatchdog(sizing.least_patience(where))
        self._transfers = None
        if store:
            copier = self._executor.copier()
            self._transfers = Transfers(pool, store, always_load=always_load, copier=copier)
        self._cache, self._thin = _device_caches(self.info, eviction)
        self._caches = [self._cache, self._thin] if self._thin else [self._cache]
        thin_keys = self._thin.blocks if self._thin else ()
        self._discovery = Discovery(self.info, discovery_ttl or kv_ttl, thin_keys)
        self._loader = TierLoader(self._cache, self._transfers, self._wakeup.set)
        self._scheduler = Scheduler(
            _mode_of(spec),
            self._cache,
            self._loader,
            self.info,
            budget,
            self._discovery,
            speculation,
            self._thin,
            self._images,
        )
        self._sequences: dict[str, SequenceState] = {}
        self._kv_ttl, self._expired_at = kv_ttl, time.time()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, request: Request) -> Output:
        return self.generate_all([request])[0]

    def generate_all(self, requests: Sequence[Request]) -> list[Output]:
        """Runs the requests together, and returns each one's whole output."""
        outputs = OutputBuffer()
        outputs.put(self._outputs_of(self.add_all(requests)))
        whole = {output.request_id: output for output in outputs.take()}
        return [whole[request.id] for request in requests]

    def stream(self, request: Request) -> Iterator[Output]:
        """Closing the iterator cancels the request."""
        yield from self._outputs_of(self.add_all([request]))

    def logits(self, request: Request, continuation: Sequence[int] = ()) -> Tensor:
        """What the model predicts under a request's reuse settings, as float32 [rows, vocab].

        Causal: a row for each token of `continuation`, or just the next token's if it is empty.
        Diffusion: a row for each place of the first block, from the first pass. Unless the model
        is block-causal, `continuation` opens the answer, and the rest is masks or noise.
        """
        if not self.info.diffusion:
            sampling = replace(request.sampling, max_tokens=max(1, len(continuation)))
            request = replace(request, sampling=sampling)
        self.add(request)
        scoring = self._sequences[request.id].scoring = Scoring(continuation)
        list(self._outputs_of([request.id]))
        return torch.cat([torch.from_numpy(part.values) for part in scoring.logits]).to(
            self.info.device
        )

    def warm(self, spans: Sequence[Shared], reuse: Reuse = DEFAULT_REUSE) -> None:
        """Encodes or loads the spans, and writes them through to the lower tiers."""
        list(self._outputs_of(self.add_spans(spans, reuse)))

    def pin(self, owner: str, spans: Sequence[Shared], reuse: Reuse = DEFAULT_REUSE) -> None:
        """Makes these the spans that `owner` keeps on the device; none lifts its pin."""
        try:
            self._cache.pin(owner, span_items(spans, reuse, self.info))
        except PinError as error:
            raise RequestError(str(error)) from None

    def drop(self, span_ids: Sequence[str], tenant: str = "") -> Future[None]:
        """Removes the KV of spans, or of requests by their `tag`, with all that is downstream.

        Requests that are reading it finish first. The future has the store's outcome.
        """
        for cache in self._caches:
            cache.drop(span_ids, tenant)
        self._discovery.drop(span_ids, tenant)
        self._loader.cancel_prefetches()
        if self._images:
            self._images.forget(tenant)
        if self.inputs.anchor_memo:
            self.inputs.anchor_memo.drop(span_ids, tenant)
        if self._transfers:
            return self._transfers.drop(span_ids, tenant)
        done = Future[None]()
        done.set_result(None)
        return done

    def set_adapter(self, adapter: Lora, held: bool) -> None:
        """Loads it ahead of its requests, or frees its memory unless one is using it."""
        if held:
            self.adapters.hold(adapter, self._adapters_in_use())
        elif adapter.digest not in self._adapters_in_use():
            self.adapters.drop(adapter.digest)

    def clear(self, *, keep_spans: bool = False) -> None:
        """Empties the device cache alone, once what was bound for the lower tiers has arrived."""
        self._finish_transfers()
        if self._transfers:
            self._transfers.flush()
        for cache in self._caches:
            for block in reversed(list(cache.blocks.values())):
                if not (keep_spans and block.item.is_span):
                    cache.discard(block)
        self._discovery.expire(self._loader.is_cached)
        if self.inputs.anchor_memo:
            self.inputs.anchor_memo.clear()

    def close(self) -> None:
        """Cancels what is running, and offers the cached prefixes to the lower tiers."""
        for request_id in list(self._sequences):
            self.cancel(request_id)
        try:
            if not self._executor.lost:
                self._spill_everything()
        finally:
            if self._transfers:
                self._transfers.close()
                self._transfers = None
                self._loader.disconnect()
            if self._images:
                self._images.close()
            self._executor.close()

    def add(self, request: Request) -> None:
        """Queues a request for `step`, or raises `RequestError`."""
        self.add_all([request])

    def add_all(self, requests: Sequence[Request]) -> list[str]:
        """Queues all of the requests or none, and returns their ids. They take one turn."""
        return self.enqueue(self.inputs.requests(requests))

    def add_spans(
        self, spans: Sequence[Shared], reuse: Reuse = DEFAULT_REUSE, *, background: bool = False
    ) -> list[str]:
        """Queues what `warm` does, and returns the ids that `step` will finish."""
        return self.enqueue(self.inputs.spans(spans, reuse, background))

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.cancel(sequence)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        return bool(self._sequences or self._loader.busy or self._executor.lost)

    def step(self) -> list[Output]:
        """Runs one batch. With nothing to run, it waits a moment for a transfer to end."""
        if lost := self._executor.lost:
            raise lost
        self._expire()
        plan = self._scheduler.schedule()
        if plan.chunks:
            self._execute(plan)
        outputs = self._scheduler.take_outputs()
        for output in outputs:
            if output.final:
                del self._sequences[output.request_id]
        if not plan.chunks and not outputs and self.busy:
            self.wait(0.05)
        return outputs

    def wait(self, seconds: float | None = None) -> None:
        """Until there may be something to do, or it is time to look for expired KV."""
        self._wakeup.wait(expiry_interval(self._kv_ttl) if seconds is None else seconds)
        self._wakeup.clear()
        self._expire()

    def wake(self) -> None:
        """Ends a `wait`. Any thread may call it."""
        self._wakeup.set()

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def resident(self) -> dict[bytes, CacheEntry]:
        """What the device cache holds. Any thread may ask."""
        return self._cache.contents.copy()

    def routing_keys(self) -> frozenset[bytes]:
        """The device cache's keys, marks of text that `discover` could reuse, and adapters."""
        whole = self.resident()
        thin = usable_thin_keys(self._thin.contents.copy(), whole) if self._thin else ()
        return frozenset(whole).union(thin, dict(self._discovery.marks), self.adapters.held)

    @property
    def resident_version(self) -> int:
        return (
            sum(each.version for each in self._caches)
            + self._discovery.version
            + self.adapters.version
        )

    def pin_owners(self) -> set[str]:
        return self._cache.pin_owners()

    def warm_up(self) -> None:
        """Runs a prefill and a decode step on a new engine, and leaves no trace in its figures."""
        room = min(self.info.max_model_len, self.info.pages * self.info.page_size)
        for plan in warm_up_plans(room) if self._executor.pool.kv.is_cuda else ():
            self._executor.execute(plan)
        prompt = Layout.of_tokens([0] * max(1, min(_WARM_UP_TOKENS, room // 2)))
        sampling = Sampling(max_tokens=2, temperature=1, ignore_eos=True)
        if room > 2:
            self.generate(Request(prompt, sampling, Reuse(cache=False)))
        self._scheduler.forget_figures()
        if not self.info.diffusion:
            self.inputs.grammars.build_table()

    def enqueue(self, sequences: Sequence[SequenceState]) -> list[str]:
        """Takes what `inputs` has made, on whatever thread, and returns the ids."""
        added: dict[str, SequenceState] = {}
        for sequence in sequences:
            if (id := sequence.request.id) in self._sequences or id in added:
                raise RequestError(f"A request with the id {id!r} is already running.")
            added[id] = sequence
        for adapter in filter(None, {each.request.adapter for each in sequences}):
            self.adapters.hold(adapter, self._adapters_in_use(*sequences))
        self._sequences |= added
        for sequence in sequences:
            self._scheduler.add(sequence)
        return list(added)

    def _adapters_in_use(self, *arriving: SequenceState) -> set[bytes]:
        adapters = (each.request.adapter for each in (*self._sequences.values(), *arriving))
        return {each.digest for each in adapters if each}

    def _outputs_of(self, request_ids: Sequence[str]) -> Iterator[Output]:
        unfinished = set(request_ids)
        try:
            if self._sequences.keys() - unfinished:
                raise RuntimeError("other requests are under way: drive them all with `step`")
            while unfinished:
                for output in self.step():
                    if output.error:
                        raise output.error
                    if output.final:
                        unfinished.remove(output.request_id)
                    yield output
        finally:
            for request_id in unfinished:
                self.cancel(request_id)

    def _expire(self) -> None:
        if (now := time.time()) > self._expired_at + expiry_interval(self._kv_ttl):
            oldest = min([now - _LATE_SECONDS, *(each.as_of for each in self._sequences.values())])
            for cache in self._caches:
                cache.expire(now - self._kv_ttl, oldest)
            self._discovery.expire(self._loader.is_cached)
            self._expired_at = now

    def _execute(self, plan: StepPlan) -> None:
        try:
            with self.watchdog.executing(plan):
                result = self._executor.execute(plan)
        except Exception as error:
            self._executor.synchronize()  # Raises if the device is lost, which must end the engine.
            self._scheduler.fail(error)
        else:
            self._scheduler.update(result)

    def _spill_everything(self) -> None:
        self._finish_transfers()
        # Tails first: a full backlog drops its oldest, and a prefix needs its first pages.
        for block in reversed(self._cache.blocks.values()) if self._transfers else ():
            self._loader.writer.spill(block)

    def _finish_transfers(self) -> None:
        while self._loader.busy and not self._sequences:
            self.step()


def _mode_of(spec: ModelSpec) -> DecodingMode:
    if spec.canvas:
        return UniformDiffusionMode(spec)
    if not spec.diffusion or spec.mask_token is None:
        return CausalMode()
    if spec.bidirectional:
        return DiffusionMode(spec.mask_token, spec.shifted_logits)
    return BlockCausalMode(spec.mask_token, spec.causal_block)


def _device_caches(info: EngineInfo, eviction: str) -> tuple[DeviceCache, DeviceCache | None]:
    """That of whole pages, and that of thin ones."""
    allocator, size = PageAllocator(info.pages, info.page_size), info.kv_bytes_per_token
    if not info.thin_pages:
        return DeviceCache(allocator, size, eviction), None
    thin = PageAllocator(info.thin_pages, info.page_size, first=info.pages)
    # A whole page behind the window may go before those that follow it.
    whole = DeviceCache(allocator, size, eviction, leaves_first=False)
    return whole, DeviceCache(thin, size, eviction)


def _with_shares(
    info: EngineInfo, spec: ModelSpec, shares: sizing.PoolShares, budget: int
) -> EngineInfo:
    caches = spec.caches
    if sizes := spec.recurrence:
        layers = sum(isinstance(cache, RecurrentState) for cache in caches)
        stored = state_bytes(caches), 2 * layers * sizes.heads * sizes.transition_dim**2
        state, transition = (-(-size // info.kv_bytes_per_token) for size in stored)
        info = replace(info, state_tokens=state, effect_tokens=state + transition)
        return replace(info, state_slots=shares.state_slots)
    if not shares.thin_pages:
        return info
    window = max(cache.window or 0 for cache in caches if isinstance(cache, WindowKV))
    # Neither end need be at a page's.
    image = spec.vision.longest_block if spec.vision else 0
    reach = -(-(window + max(budget, info.canvas_length, image)) // info.page_size) + 2
    info = replace(info, window=window, reach_pages=reach)
    return replace(info, thin_pages=shares.thin_pages, thin_bytes_per_token=shares.thin_bytes)


def _describe(
    prompts: PromptBuilder,
    identity: str,
    max_model_len: int,
    dtype: str,
    pool: KVPool,
    speculation: Speculation | None,
    ranks: int,
) -> EngineInfo:
    spec = prompts.spec
    return EngineInfo(
        identity=identity,
        diffusion=spec.diffusion,
        absolute_positions=spec.position_encoding == "learned",
        movable_spans=spec.movable_spans,
        vocab_size=spec.vocab_size,
        max_model_len=max_model_len,
        page_size=pool.page_size,
        pages=pool.pages,
        kv_bytes_per_token=spec.kv_shape(pool.shape.dtype).bytes_per_token,
        device=str(pool.kv.device),
        dtype=dtype,
        shifted_logits=spec.shifted_logits,
        turn_marker=prompts.turn_marker(),
        tower_cost=spec.tower_cost,
        layers=spec.layers,
        hidden_size=spec.hidden_size,
        canvas_length=spec.canvas.length if spec.canvas else 0,
        kv_dtype=pool.shape.dtype,
        quantization=spec.weight_type,
        kernels=describe_kernels(spec, pool.kv.device, DTYPES[dtype]),
        speculative_tokens=speculation.most_tokens if speculation else 0,
        causal_block=spec.causal_block,
        tensor_parallel_size=ranks,
        longest_pass=sizing.longest_pass(spec, DTYPES[dtype], pool.kv.device),
    )
