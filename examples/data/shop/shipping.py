FREE_ABOVE = 5000


def shipping_cost(total: int, express: bool = False) -> int:
    """Shipping is free for large orders, unless they are sent express."""
    if express:
        return 1200
    return 0 if total > FREE_ABOVE else 450
