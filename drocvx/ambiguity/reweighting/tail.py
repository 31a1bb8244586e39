"""The upper tail of the losses, and the two ways to give its size."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from drocvx.ambiguity.reweighting.ball import Ball
from drocvx.errors import InputError
from drocvx.validation import Array, as_number


@dataclass(frozen=True, init=False)
class TailRisk(Ball):
    """A set that takes exactly one of `tail` and `level = 1 - tail`, by keyword."""

    tail: float

    def __init__(self, *, tail: Any = None, level: Any = None) -> None:
        if (tail is None) == (level is None):
            raise InputError(
                f"{type(self).__name__} takes exactly one of tail and level, by keyword: "
                "tail=0.05 and level=0.95 both mean the worst 5%"
            )
        if tail is None:
            tail = _complement(as_number(level, "level", 0, 1))
        vars(self).update(tail=as_number(tail, "tail", 0, 1, "(]"))

    @property
    def level(self) -> float:
        """`1 - tail`."""
        return _complement(self.tail)

    def replace(self, **changes: Any) -> Self:
        return super().replace(**({"tail": None} if "level" in changes else {}) | changes)


def upper_tail(w: Array, p: Array, mass: float) -> tuple[float, Array]:
    """The loss at which the worst `mass` of probability ends, and the share of each row that
    lies within it. Rows that tie have equal shares."""
    if mass > 0.5:  # count from the nearer end, where rounding is smaller
        threshold, shares = upper_tail(-w, p, 1 - mass)
        return -threshold, 1 - shares
    if p[0] == p[-1] and (p == p[0]).all():  # the rank is known, so nothing needs sorting
        rank = len(w) - 1 - p.cumsum().searchsorted(mass)
        threshold = np.partition(w, rank)[rank]
    else:
        order = np.argsort(w)[::-1]
        threshold = w[order[np.searchsorted(np.cumsum(p[order]), mass)]]
    shares, ties = (w > threshold).astype(float), w == threshold
    shares[ties] = min(max(mass - p @ shares, 0) / p[ties].sum(), 1)
    return float(threshold), shares


def _complement(probability: float) -> float:
    """In decimal, so that a level of 0.8 is a tail of 0.2 and not of 0.19999999999999996."""
    return float(1 - Fraction(repr(probability)))
