"""Order 1 against a Lipschitz classification loss whose labels may flip."""

from bisect import bisect_right

import cvxpy as cp
import numpy as np

from drocvx.ambiguity.reformulation import Epigraph, Formula, Reformulation, derived
from drocvx.ambiguity.wasserstein.lipschitz import Lipschitz
from drocvx.ambiguity.wasserstein.predictor import Branch, Plan
from drocvx.ambiguity.wasserstein.profiles import skew
from drocvx.ambiguity.wasserstein.sensitivity import number, shares
from drocvx.losses.base import Arguments
from drocvx.losses.linear import PiecewiseProfile
from drocvx.validation import Array

ROUNDING = 1e-13  # flips that cost the radius, to within this share, use it up


class LabelFlips(Lipschitz):
    """A fractional knapsack: buy the flips that earn most, while they beat moving the features."""

    def formula(self) -> Formula:
        return Formula(
            "min lambda*radius + E max(h(u), h(-u) - lambda*label_cost)  over lambda >= Lip(h)*A",
            r"\min_{\lambda \ge \mathrm{Lip}(h) A}\ \lambda r"
            r" + \mathbb{E}\max\{h(u),\ h(-u) - \lambda\kappa\}",
        )

    def plan(self, u: Array, sensitivity: float) -> Plan:
        radius, cost = self.ambiguity.radius, self.ambiguity.label_cost
        losses, rate = self.profile.value(u), self.constant * sensitivity
        gains = self.profile.value(-u) - losses
        queue = np.flatnonzero((gains > 0) & (gains / cost >= rate))
        queue = queue[np.argsort(-gains[queue], kind="stable")]
        bills = cost * self.masses[queue]
        # Whole sums are taken pairwise; a running sum of many rows would drift out of the ball.
        counts = range(1, len(queue) + 1)
        bought = bisect_right(counts, radius * (1 + ROUNDING), key=lambda k: bills[:k].sum())
        spare = radius - bills[:bought].sum()
        spare = float(spare) if spare > ROUNDING * radius else 0.0

        flipped = np.zeros_like(self.masses)
        flipped[queue[:bought]] = self.masses[queue[:bought]]
        if bought < len(queue):
            last = queue[bought]
            flipped[last] = min(spare / cost, self.masses[last])
            rate, spare = float(gains[last] / cost), 0.0
        value = float(self.masses @ losses + flipped @ gains + spare * rate)
        return Plan(value, self._branches(flipped), rate, {"lambda": rate}, escape=spare)

    def _branches(self, flipped: Array) -> list[Branch]:
        return [Branch(self.masses - flipped), Branch(flipped, mirror=-1.0)]

    def _net_losses(self, u: Array, rate: float) -> Array:
        toll = rate * self.ambiguity.label_cost
        return np.maximum(self.profile.value(u), self.profile.value(-u) - toll)

    def reformulate(self, arguments: Arguments) -> Reformulation[cp.Expression]:
        u, radius = self.error_expression(arguments), derived(float, self.ambiguity.radius)
        sensitivity = self.sensitivity(arguments)
        rate, cost = cp.Variable(), self.ambiguity.label_cost
        common, kept, mirrored = self._pieces(u)
        top = Epigraph(*kept, *(piece - cost * rate for piece in mirrored))

        def saddle() -> cp.Expression | None:
            if (gain := sensitivity.gain()) is None:
                return None
            flipped = self.masses * np.minimum(shares(top.masses())[len(kept) :].sum(axis=0), 1)
            budget, bill = number(radius), cost * flipped.sum()
            if bill > budget:
                flipped *= budget / bill
            return self.expectation(u, gain, self._branches(flipped), max(budget - bill, 0))

        objective = radius * rate + self.masses @ top.variable + common
        limit = self.constant * sensitivity.variable <= rate
        return Reformulation(objective, saddle, [limit], [sensitivity, top])

    def _pieces(self, u: cp.Expression) -> tuple[cp.Expression, list, list]:
        """The mean of a part that h(u) and h(-u) share, and the pieces of what remains of each."""
        h = self.profile
        if isinstance(h, PiecewiseProfile):
            kept = [a * u + b if a else b for a, b in h.lines]
            return 0, kept, [-a * u + b for a, b in h.lines if a]
        if (c := skew(h)) is not None:
            return self.masses @ h.expression(u), [0], [-c * u]
        return 0, [h.expression(u)], [h.expression(-u)]
