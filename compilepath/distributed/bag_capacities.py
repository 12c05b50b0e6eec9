"""How many bags each feature of a variable batch is padded to, so that one CUDA graph serves many batches."""

import numpy as np

_SMALL = 64  # bags that cost too little to count
_BATCHES_BEFORE_SHRINKING = 1000


class BagCapacities:
    """A change makes every rank record again, so all features change at once, and with room to spare."""

    def __init__(self, features: int) -> None:
        self._capacities = np.zeros(features, dtype=np.int64)
        self._largest = self._capacities.copy()  # in this period
        self._batches = 0

    def holding(self, bags: np.ndarray, samples: int) -> np.ndarray:
        self._largest, self._batches = np.maximum(self._largest, bags), self._batches + 1
        wanted = np.maximum(self._largest, np.minimum(self._largest * 9 // 8 + _SMALL, samples))
        if (bags > self._capacities).any():
            self._capacities = np.maximum(self._capacities, wanted)
        if self._batches == _BATCHES_BEFORE_SHRINKING:
            if 4 * self._capacities.sum() > 5 * wanted.sum():  # an outlier has set them
                self._capacities = wanted
            self._largest, self._batches = np.zeros_like(bags), 0
        return np.minimum(self._capacities, np.maximum(bags, samples))
