"""Which LoRA adapters an executor holds. A request brings its own, and idle ones make way."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from affix.engine.errors import ModelError, RequestError
from affix.engine.execution.executor import Executor
from affix.engine.models.low_rank import Factors
from affix.engine.models.peft_adapters import read_factors
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.request import Lora


class AdapterCache:
    """Its methods raise `RequestError`. Adapters go by their digests."""

    def __init__(self, executor: Executor, spec: ModelSpec, capacity: int) -> None:
        self.held: dict[bytes, None] = {}
        """The least recently used first."""
        self.version = 0
        self._executor, self._spec, self._capacity = executor, spec, capacity
        self._fetched: dict[bytes, Factors] = {}
        self._fetching = threading.Lock()

    def fetch(self, adapter: Lora) -> None:
        """Does the downloading and reading for `hold`, on any thread."""
        with self._fetching, _explained(adapter):
            if adapter.digest not in self.held and adapter.digest not in self._fetched:
                self._fetched[adapter.digest] = read_factors(adapter, self._spec)
            for abandoned in list(self._fetched)[: -self._capacity]:
                self._fetched.pop(abandoned, None)

    def hold(self, adapter: Lora, in_use: Collection[bytes]) -> None:
        """Those `in_use` stay, even beyond the capacity."""
        factors = self._fetched.pop(digest := adapter.digest, None)
        if digest not in self.held:
            with _explained(adapter):
                factors = factors or read_factors(adapter, self._spec)
                self._executor.set_adapter(digest, factors, self._spec)
            self.version += 1
        self.held = {each: None for each in self.held if each != digest} | {digest: None}
        idle = [each for each in self.held if each not in in_use and each != digest]
        for each in idle[: max(0, len(self.held) - self._capacity)]:
            self.drop(each)

    def drop(self, digest: bytes) -> None:
        if digest in self.held:
            self.held = {each: None for each in self.held if each != digest}
            self._executor.set_adapter(digest, None, self._spec)
            self.version += 1


@contextmanager
def _explained(adapter: Lora) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise RequestError(f"The adapter {adapter.source} can't be used: {error}") from error
