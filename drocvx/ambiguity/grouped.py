"""A shift in the distribution over groups, each of which keeps its own."""

from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from drocvx.ambiguity.reformulation import Formula, Reformulation
from drocvx.ambiguity.reweighting.base import Response, Reweighting
from drocvx.ambiguity.variant import Variant
from drocvx.errors import UnsupportedError
from drocvx.validation import Array, Matrix, as_categories


class Grouped(Variant, Reweighting):
    """The inner set, applied to the mean loss of each group.

    It is made for one vector p of probabilities, and sees the rows where that is positive.
    """

    def __init__(self, inner: Any, groups: Any, p: Array) -> None:
        if not isinstance(inner, Reweighting):
            raise UnsupportedError(
                "groups= needs a reweighting set such as drocvx.KL or drocvx.Maximum; to transport "
                "mass between groups, pass their mean losses, their sizes as weights, and "
                "support=drocvx.FiniteSet(cost=...)"
            )
        self.inner = inner
        self.index = np.unique(
            as_categories(groups, "groups", len(p))[1][p > 0], return_inverse=True
        )[1]
        p = p[p > 0]
        self.sizes = np.bincount(self.index, p)
        self.within = p / self.sizes[self.index]
        self.means: Matrix = sp.csr_array((self.within, (self.index, np.arange(len(p)))))

    def __repr__(self) -> str:
        return f"{self.inner!r} over {len(self.sizes)} groups"

    @property
    def cones(self) -> frozenset[str]:
        return self.inner.cones

    def formulas(self) -> tuple[Formula, Formula]:
        note = "w and p are the mean loss and the probability of each group"
        primal, dual = (
            Formula(f"{each.text},  where {note}", rf"{each.latex}, \quad \text{{{note}}}")
            for each in self.inner.formulas()
        )
        return primal, dual

    def oracle(self, w: Array, p: Array) -> Response:
        response = self.inner.oracle(self.means @ w, self.sizes)
        return replace(response, weights=self._spread(response.weights))

    def dual_value(self, w: Array, p: Array, multipliers: dict[str, float]) -> float:
        return self.inner.dual_value(self.means @ w, self.sizes, multipliers)

    def contains(self, q: Array, p: Array) -> bool:
        totals = np.bincount(self.index, q)
        unchanged = np.allclose(q, self._spread(totals), rtol=1e-9, atol=1e-300)
        return unchanged and self.inner.contains(totals, self.sizes)

    def repair(self, q: Array, p: Array) -> Array:
        return self._spread(self.inner.repair(np.bincount(self.index, q), self.sizes))

    def as_vector_risk(self, w: cp.Expression, p: Array) -> tuple[Any, cp.Expression, Array] | None:
        return self.inner.as_vector_risk(self.means @ w, self.sizes)

    def reformulate(self, w: cp.Expression, p: Array) -> Reformulation[Array]:
        dual = self.inner.reformulate(self.means @ w, self.sizes)

        def saddle() -> Array | None:
            totals = dual.saddle()
            return None if totals is None else self._spread(np.ravel(totals))

        return replace(dual, saddle=saddle)

    def envelope(self, q: cp.Expression, p: Any = None) -> list[cp.Constraint]:
        totals = self.means.sign() @ q
        return [q == self.means.T @ totals, *self.inner.envelope(totals, self.sizes)]

    def _spread(self, totals: Array) -> Array:
        return totals[self.index] * self.within
