"""Keeps score between policies, and tells a real lead from luck."""

import math
from collections.abc import Sequence

_REQUESTS_PER_FADE = 64


class Scoreboard:
    """A request's entries tend to hit or miss together, so each request counts as one trial."""

    def __init__(self, players: int) -> None:
        self.scores = [0.0] * players
        # For each pair, the variance that their difference would have by chance alone.
        self._variances = [[0.0] * players for _ in range(players)]
        self._requests = 0

    def record(self, gains: Sequence[float], half_life: float) -> None:
        """Adds one request. Scores halve in `half_life` of them."""
        self._requests += 1
        if self._requests % _REQUESTS_PER_FADE == 0:
            fade = 0.5 ** (_REQUESTS_PER_FADE / half_life)
            self.scores = [fade * score for score in self.scores]
            self._variances = [[fade**2 * cell for cell in row] for row in self._variances]
        if min(gains) < max(gains):  # Only differences matter.
            for player, (gain, row) in enumerate(zip(gains, self._variances, strict=True)):
                self.scores[player] += gain
                for other, others_gain in enumerate(gains):
                    row[other] += (gain - others_gain) ** 2

    def challenger(self, leader: int) -> tuple[int, float]:
        """The top scorer, and its lead over `leader`: 0 within a standard deviation of chance."""
        best = self.scores.index(max(self.scores))
        lead = self.scores[best] - self.scores[leader]
        return best, lead if lead > math.sqrt(self._variances[best][leader]) else 0.0
