"""Who has pinned what, within a budget."""

from collections import Counter
from collections.abc import Iterator, KeysView, Mapping

from affix.kvstore.status import PinError
from affix.utils.sizes import format_size


class Pins:
    """Keys count against the budget once, however many own them, and whether held yet or not."""

    def __init__(self, budget: int, tier: str) -> None:
        """`budget` and the sizes are in bytes. `tier` is "device" or "host"."""
        self._budget = budget
        self._tier = tier
        self._total = 0
        self._owned: dict[str, Mapping[bytes, int]] = {}
        self._owners: Counter[bytes] = Counter()

    def __contains__(self, key: bytes) -> bool:
        return key in self._owners

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._owners)

    @property
    def owners(self) -> KeysView[str]:
        return self._owned.keys()

    def set(self, owner: str, sizes: Mapping[bytes, int]) -> list[bytes]:
        """Replaces an owner's pins, and returns the keys that it has or had."""
        before = self._owned.get(owner, {})
        freed = [key for key in before if key not in sizes and self._owners[key] == 1]
        added = sum(size for key, size in sizes.items() if key not in self)
        total = self._total + added - sum(before[key] for key in freed)
        if total > self._budget:
            raise PinError(
                f"pins would take {format_size(total)}, over the {self._tier} cache's budget of "
                f"{format_size(self._budget)}: unpin something, or raise --{self._tier}-cache"
            )
        self._total = total
        self._owners.update(sizes.keys())
        self._owners.subtract(before.keys())
        for key in freed:
            del self._owners[key]
        self._owned[owner] = sizes
        if not sizes:
            del self._owned[owner]
        return [*{**before, **sizes}]
