"""Whether loading KV is quicker than computing it again, from what recent loads took."""

import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from affix.kvstore.status import Place, TierName

Route = tuple[TierName, bool] | Literal["copy"]
"""From a tier, on another node or not, into this process; or from there into pages."""

PRIOR_BYTES_PER_SECOND: dict[Route, float] = {
    ("host", False): 100e9,
    ("disk", False): 2e9,
    ("host", True): 1e9,
    ("disk", True): 0.5e9,
    "copy": 8e9,
}
# A load overlaps other requests' steps, whereas computing holds them up. So a near tie loads.
MARGIN_SECONDS = 0.05
# A route that is avoided gets no new samples, so old ones must lapse.
SAMPLE_LIFE_SECONDS = 60.0
_SAMPLES = 9
_ENOUGH_SAMPLES = 3
_TELLING_BYTES = 4 << 20


class LoadCosts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._samples: defaultdict[Route, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )

    def record(self, route: Route, size: int, seconds: float) -> None:
        if not size:
            return
        # A small, quick load mostly shows the latency of a call: it can only lower an estimate.
        telling = size >= _TELLING_BYTES or seconds > MARGIN_SECONDS
        if not telling:
            seconds = min(seconds, self.seconds(route, size))
        with self._lock:
            self._samples[route].append((self._clock(), seconds / size))

    def seconds(self, route: Route, size: int) -> float:
        oldest = self._clock() - SAMPLE_LIFE_SECONDS
        with self._lock:
            rates = [rate for when, rate in self._samples[route] if when >= oldest]
        if len(rates) < _ENOUGH_SAMPLES:
            return size / PRIOR_BYTES_PER_SECOND[route]
        return size * statistics.median(rates)

    def worth_loading(self, place: Place, size: int, compute_seconds: float) -> bool:
        load_seconds = self.seconds(place.route, size) + self.seconds("copy", size)
        return load_seconds <= compute_seconds + MARGIN_SECONDS
