"""The pairs of a term's pieces. Each adds curvature along the difference of its two gradients."""

from itertools import combinations

import numpy as np

from drocvx.validation import Array


class Pairs:
    """Pair j is pieces `first[j]` and `second[j]`. The `curved` pairs come first.

    Attributes:
        products: The directions that are the same for every sample (that of each curved part, then
            of each straight pair), times their entry in each design's channel.
        shared: The same directions, in the shared channels.
    """

    def __init__(self, linear: Array, inner: Array, designs: int) -> None:
        pairs = list(combinations(range(len(linear)), 2))
        self.first, self.second = np.array(pairs, dtype=int).reshape(-1, 2).T.copy()
        self.curved = sum(first < len(inner) for first, _ in pairs)
        unit = np.eye(len(linear))
        signs = unit[self.first] - unit[self.second]
        contrasts, channels = signs.dot(linear), linear.shape[1]
        steady = np.concatenate([inner, contrasts[self.curved :]]).T
        self.products = (steady[:designs, None] * steady).reshape(designs * channels, len(steady.T))
        self.shared = steady[designs:]
        rates = signs[: self.curved, None, : len(inner)] * inner.T
        self._rates = rates.reshape(channels * self.curved, len(inner))
        self._constants = contrasts[: self.curved, :, None]

    def of(self, values: Array) -> tuple[Array, Array]:
        """From a row for each piece, the rows of each pair."""
        return values.take(self.first, axis=0), values.take(self.second, axis=0)

    def contrasts(self, slopes: Array) -> Array:
        """The direction of each curved pair, by channel, given the slopes of the curved parts."""
        contrasts = self._rates.dot(slopes).reshape(*self._constants.shape[:2], slopes.shape[1])
        contrasts += self._constants
        return contrasts
