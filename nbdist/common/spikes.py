"""What counts as a spike of the loss."""

import math
from collections import deque

WINDOW = 50  # steps
FEWEST = 8  # steps before the first spike can be told from the usual
ROUNDING = 1e-6  # of the first loss; a model that fits exactly has only noise below that


class RecentLosses:
    """One rank's losses, one for each optimizer step."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._was_high = False
        self._rounding = 0.0
        self.usual = math.nan  # the median, before the latest loss was added

    def add(self, loss: float) -> bool:
        """Whether this loss is a spike. Of several high ones in a row, only the first is."""
        high = False
        if len(self._losses) >= FEWEST:
            ordered = sorted(self._losses)
            self.usual = ordered[len(ordered) // 2]
            spread = ordered[(len(ordered) - 1) * 9 // 10] - self.usual
            margin = max(abs(self.usual) / 2, 5 * spread, self._rounding)
            high = not math.isfinite(loss) or (margin > 0 and loss > self.usual + margin)
        if math.isfinite(loss):
            self._rounding = self._rounding or ROUNDING * abs(loss)
            self._losses.append(loss)
        is_new, self._was_high = high and not self._was_high, high
        return is_new
