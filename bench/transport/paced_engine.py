"""An engine with no model, whose tokens come at a fixed pace and cost next to nothing."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from affix.engine.pace import Pace
from affix.engine.requests.outputs import Output, ReuseReport, SpanUse, Timing
from affix.engine.requests.request import Request
from affix.engine.status import Counters, EngineInfo, EngineStats, PageCounts
from affix.kvstore.items import Item

INFO = EngineInfo(
    identity="paced",
    diffusion=False,
    absolute_positions=False,
    movable_spans=True,
    vocab_size=50_000,
    max_model_len=2**20,
    page_size=16,
    pages=2**20,
    kv_bytes_per_token=1,
    device="cpu",
    dtype="float32",
)
# Longer than the time for which a replica holds tokens back, so that each step is a message.
STEP_SECONDS = 0.02


@dataclass(slots=True)
class _Answer:
    request: Request
    arrived: float
    tokens: int = 0

    def next_output(self) -> Output:
        self.tokens += 1
        timing = Timing(self.arrived, self.arrived, self.arrived, time.time())
        output = Output(self.request.id, [self.tokens], " word", timing=timing)
        if self.tokens == 1:
            layout = self.request.layout
            spans = tuple(SpanUse(span.span_id, len(span), "device") for span in layout.shared)
            output.report = ReuseReport(len(layout), sum(map(len, layout.shared)), 0, (), spans)
        if self.tokens == self.request.sampling.max_tokens:
            output.finish_reason = "length"
        return output


class PacedEngine:
    """As much of `Engine` as an `EngineLoop` needs to generate. A first token comes at once."""

    info = INFO
    resident_version = 0

    def __init__(self) -> None:
        self._answers: dict[str, _Answer] = {}
        self._woken = threading.Event()
        self._intake = SimpleNamespace(requests=list)
        self._pace = Pace(math.inf)

    @property
    def busy(self) -> bool:
        return bool(self._answers)

    def _queue(self, requests: Sequence[Request]) -> list[str]:
        self._answers |= {request.id: _Answer(request, time.time()) for request in requests}
        return [request.id for request in requests]

    def cancel(self, request_id: str) -> None:
        del self._answers[request_id]

    def step(self) -> list[Output]:
        due = [answer for answer in self._answers.values() if not answer.tokens]
        if not due:
            time.sleep(STEP_SECONDS)
            due = list(self._answers.values())
        outputs = [answer.next_output() for answer in due]
        for output in outputs:
            if output.final:
                del self._answers[output.request_id]
        return outputs

    def wait(self) -> None:
        self._woken.wait()
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    def stats(self) -> EngineStats:
        pages = PageCounts(INFO.pages, INFO.pages, 0, 0)
        return EngineStats(len(self._answers), 0, 0, None, pages, Counters())

    def resident(self) -> dict[bytes, Item]:
        return {}

    def close(self) -> None:
        pass
