"""Whether a replica has room for one more of a tenant's requests."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping


class Queue:
    """Counts unfinished requests, by tenant."""

    def __init__(self) -> None:
        self.total = 0
        self._of_tenant = Counter[str]()
        self._of_others = Counter[str]()

    def admits(self, tenant: str, limit: int) -> bool:
        """A full queue still takes a tenant that has less than an equal share of it."""
        if self.total < limit:
            return True
        counts = self._of_tenant + self._of_others
        return counts[tenant] < limit // (len(counts) + (tenant not in counts))

    def set_others(self, requests: Mapping[str, int]) -> None:
        """Those that came through other ingresses."""
        self.total += sum(requests.values()) - self._of_others.total()
        self._of_others = Counter(requests)

    @contextlib.contextmanager
    def holding(self, tenant: str, requests: int) -> Iterator[None]:
        self.total += requests
        self._of_tenant[tenant] += requests
        try:
            yield
        finally:
            self.total -= requests
            self._of_tenant -= Counter({tenant: requests})
