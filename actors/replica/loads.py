"""Tells each ingress what the others have sent to this replica, so that they don't all pile on."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from affix.actors.transport.messages import GenerateCommand, OthersLoad

# Changes that come faster than this share a message.
_LEAST_SECONDS_APART = 0.005
_NOTHING = OthersLoad({}, 0.0)


@dataclass(slots=True)
class _Account:
    tell: Callable[[OthersLoad], None]
    told: OthersLoad = _NOTHING
    requests: dict[int, tuple[str, int]] = field(default_factory=dict)
    """Each call's tenant and count."""
    work: dict[int, float] = field(default_factory=dict)


class LoadBoard:
    def __init__(self) -> None:
        self._accounts: dict[Hashable, _Account] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._told_at = 0.0

    def join(self, ingress: Hashable, tell: Callable[[OthersLoad], None]) -> None:
        self._accounts[ingress] = _Account(tell)
        self._changed()

    def leave(self, ingress: Hashable) -> None:
        self._changed()
        del self._accounts[ingress]

    def opened(self, ingress: Hashable, call: int, command: GenerateCommand) -> None:
        account = self._accounts[ingress]
        account.requests[call] = command.requests[0].reuse.tenant, len(command.requests)
        account.work[call] = command.work
        self._changed()

    def answering(self, ingress: Hashable, call: int) -> None:
        if self._accounts[ingress].work.pop(call, None):
            self._changed()

    def closed(self, ingress: Hashable, call: int) -> None:
        self.answering(ingress, call)
        del self._accounts[ingress].requests[call]
        self._changed()

    def _changed(self) -> None:
        if len(self._accounts) > 1 and self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_at(self._told_at + _LEAST_SECONDS_APART, self._tell)

    def _tell(self) -> None:
        self._timer, self._told_at = None, asyncio.get_running_loop().time()
        accounts = self._accounts.values()
        requests = [_by_tenant(account) for account in accounts]
        work = [sum(account.work.values()) for account in accounts]
        all_requests, all_work = sum(requests, Counter[str]()), sum(work)
        for account, own_requests, own_work in zip(accounts, requests, work, strict=True):
            load = OthersLoad(dict(all_requests - own_requests), all_work - own_work)
            if load != account.told:
                account.told = load
                account.tell(load)


def _by_tenant(account: _Account) -> Counter[str]:
    counts = Counter[str]()
    for tenant, count in account.requests.values():
        counts[tenant] += count
    return counts
