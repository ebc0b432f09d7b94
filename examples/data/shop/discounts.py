PERCENT_OFF = {"WELCOME": 10, "WINTER": 25}


def apply_coupon(total: int, code: str) -> int:
    """An unknown code changes nothing."""
    return total - total * PERCENT_OFF.get(code.upper(), 0) // 100
