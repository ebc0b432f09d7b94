"""A backend that writes down what another one serves, for `affix simulate`."""

import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from affix.cluster.routing.interface import Backend
from affix.engine.requests.arrangement import Arrangement, PreparedRequest, arrange_alone
from affix.engine.requests.cache_keys import PrefixChain
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output, Timing
from affix.engine.requests.request import Reuse
from affix.policies.recording import RecordedSpan, TraceWriter


@dataclass(slots=True)
class _TracedRequest:
    request: PreparedRequest
    timing: Timing | None = None
    """The replica's own, since requests overtake one another between the ingress and its cache."""
    replica: str = ""
    tokens: list[int] = field(default_factory=list)
    anchors: tuple[int, ...] = ()

    def add(self, output: Output) -> None:
        """A request that moves to another replica stays with the one that first answered."""
        self.tokens += output.tokens
        if output.report:
            self.anchors = output.report.anchors
        if self.timing is None:
            self.timing, self.replica = output.timing, output.replica
        elif output.timing:
            self.timing = self.timing._replace(last_output=output.timing.last_output)


class RecordingBackend:
    def __init__(self, backend: Backend, path: Path) -> None:
        self.info = info = backend.info
        self._backend = backend
        self._writer = TraceWriter(
            path,
            page_size=info.page_size,
            pages=info.pages,
            kv_bytes_per_token=info.kv_bytes_per_token,
        )

    async def generate(
        self, requests: Sequence[PreparedRequest]
    ) -> AsyncGenerator[list[Output], None]:
        unfinished = {request.id: _TracedRequest(request) for request in requests}
        try:
            async with contextlib.aclosing(self._backend.generate(requests)) as stream:
                async for outputs in stream:
                    for output in outputs:
                        unfinished[output.request_id].add(output)
                        if output.finish_reason:
                            self._record(unfinished.pop(output.request_id))
                    yield outputs
        finally:
            for traced in unfinished.values():
                self._record(traced)

    async def warm(self, spans: Sequence[Shared], reuse: Reuse, background: bool = False) -> None:
        arrived = time.time()
        await self._backend.warm(spans, reuse, background)
        now = time.time()
        alone = (_spans(arrange_alone(span, reuse, self.info)) for span in spans)
        for span in {span.key: span for [span] in alone}.values():
            self._writer.record(
                arrived=arrived,
                admitted=arrived,
                first_token=now,
                finished=now,
                spans=[span],
                query=False,
            )

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def close(self) -> None:
        self._writer.close()

    def _record(self, traced: _TracedRequest) -> None:
        """Leaves out what was refused or cancelled before its first token."""
        if traced.timing is None:
            return
        request, arrangement = traced.request, traced.request.arrangement
        chain = PrefixChain(arrangement, request.reuse.tenant, self.info.page_size)
        chain.settle(arrangement.chosen(traced.anchors))
        reusable = len(chain.reusable)
        # The last token is never fed back, so it has no KV.
        chain.extend(traced.tokens[:-1], request.layout.prompt_end)
        keys = [item.key for item in chain.items]
        self._writer.record(
            arrived=traced.timing.arrived,
            admitted=traced.timing.admitted,
            first_token=traced.timing.first_output,
            finished=traced.timing.last_output,
            spans=_spans(arrangement),
            prefix=keys[:reusable],
            generated=keys[reusable:],
            prompt_tokens=len(request.layout),
            output_tokens=len(traced.tokens),
            query=request.reuse.cache,
            replica=traced.replica,
        )


def _spans(arrangement: Arrangement) -> list[RecordedSpan]:
    read: Counter[bytes] = Counter()
    for span in arrangement.shared:
        read[arrangement.keys[span]] += len(span)
    kept = 1 - arrangement.anchor_budget / max(1, read.total())
    lead_ins = {
        key: (item.key, item.tokens)
        for span, key in arrangement.keys.items()
        if span.encoding.lead_in and (item := arrangement.lead_ins[span.encoding.lead_in])
    }
    return [
        RecordedSpan(
            item.key, item.tokens, int(read[item.key] * kept), item.union, lead_ins.get(item.key)
        )
        for item in arrangement.items
    ]
