"""An index from keys to holders, which picks the few replicas of a large fleet worth weighing."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from random import Random

from affix.policies.interface import Key
from affix.policies.routing.routers import Demand

Holders = Callable[[Key], Sequence[tuple[str, str]]]
"""The nodes and lower tiers that hold a key."""

# The best of a few drawn at random is nearly as lightly loaded as the best of all.
_DRAWN = 4
_RAREST_KEYS = 3
# A span on more replicas than this says little about which has most of a request.
_TELLING_HOLDERS = 128
_MOST_RECENT_KEYS = 1 << 14


class Shortlist:
    def __init__(self) -> None:
        self._holders: dict[Key, list[str]] = {}
        self._last_sent: dict[Key, str] = {}
        self._replicas: list[str] = []
        self._on_node: dict[Key, list[str]] = {}
        self._random = Random(0)

    def __len__(self) -> int:
        return len(self._replicas)

    def join(self, replica: str, node: str) -> None:
        self._replicas.append(replica)
        self._on_node.setdefault(node, []).append(replica)

    def leave(self, replica: str, node: str, keys: Iterable[Key]) -> None:
        self.change(replica, (), keys)
        self._replicas.remove(replica)
        _discard(self._on_node, node, replica)

    def change(self, replica: str, added: Iterable[Key], removed: Iterable[Key]) -> None:
        for key in removed:
            _discard(self._holders, key, replica)
        for key in added:
            self._holders.setdefault(key, []).append(replica)

    def sent(self, request: Demand, replica: str) -> None:
        """So that a burst on new text finds it before any report does."""
        if len(self._last_sent) > _MOST_RECENT_KEYS:
            self._last_sent.clear()
        for piece in (*request.prefix[-1:], *request.spans):
            self._last_sent[piece.key] = replica

    def candidates(self, request: Demand, stored: Holders | None) -> list[str]:
        """Those with most of its spans, some with its rarest pieces, and some at random."""
        keys = [span.key for span in request.spans]
        votes = Counter[str]()
        for key in keys:
            if len(holders := self._holders.get(key, ())) <= _TELLING_HOLDERS:
                votes.update(holders)
        names = [name for name, spans in votes.most_common(_DRAWN) if spans > 1]

        pages = request.prefix
        known = bisect_left(pages, True, key=lambda page: not self._is_known(page.key, stored))
        keys = [key for key in keys if self._is_known(key, stored)]
        keys.sort(key=lambda key: len(self._holders.get(key, ())))
        for key in [page.key for page in pages[known - 1 : known]] + keys[:_RAREST_KEYS]:
            names += self._near(key, stored)
        return list(dict.fromkeys(names + self._draw(self._replicas, 2 * _DRAWN)))

    def _is_known(self, key: Key, stored: Holders | None) -> bool:
        return key in self._holders or key in self._last_sent or bool(stored and stored(key))

    def _near(self, key: Key, stored: Holders | None) -> list[str]:
        names = self._draw(self._holders.get(key, ()), _DRAWN)
        if len(names) < _DRAWN:
            names += [self._last_sent[key]] if key in self._last_sent else []
            places = stored(key) if stored else ()
            for node, _ in self._random.sample(places, min(2, len(places))):
                names += self._draw(self._on_node.get(node, ()), 2)
        return names

    def _draw(self, names: Sequence[str], count: int) -> list[str]:
        return list(names) if len(names) <= count else self._random.choices(names, k=count)


def _discard(lists: dict[Key, list[str]], key: Key, name: str) -> None:
    lists[key].remove(name)
    if not lists[key]:
        del lists[key]
