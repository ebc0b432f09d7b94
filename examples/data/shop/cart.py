from dataclasses import dataclass, field


@dataclass
class Cart:
    """Prices are in cents."""

    items: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, price: int) -> None:
        if price < 0:
            raise ValueError("a price can't be negative")
        self.items[name] = price

    def total(self) -> int:
        return sum(self.items.values())
