"""Order inf against any loss of a linear predictor: every sample makes its own worst move."""

from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx.ambiguity.reformulation import Epigraph, Formula, Reformulation, derived
from drocvx.ambiguity.wasserstein.predictor import Branch, LinearTransport, Plan
from drocvx.ambiguity.wasserstein.profiles import rise, skew
from drocvx.ambiguity.wasserstein.sensitivity import number, shares
from drocvx.losses.base import Arguments, Values
from drocvx.losses.linear import PiecewiseProfile
from drocvx.validation import Array

Move = tuple[Any, float, Any]  # mirror, direction, and the length that is left for the features


class Perturbation(LinearTransport):
    """A convex h is largest at an end of the interval of errors that a sample can reach."""

    def formula(self) -> Formula:
        text, latex = "h(u +- radius*A)", r"h(u \pm r A)"
        if self.labels_flip:
            text += ", h(-u +- (radius - label_cost)*A) if label_cost <= radius"
            latex += r",\ h(-u \pm (r - \kappa) A) \text{ if } \kappa \le r"
        return Formula(f"E max({text})", rf"\mathbb{{E}}\max\{{{latex}\}}")

    def _moves(self) -> list[Move]:
        radius, cost = self.ambiguity.radius, self.ambiguity.label_cost
        options = [(1.0, derived(float, radius))]
        if self.labels_flip and (isinstance(radius, cp.Expression) or cost <= radius):
            # While a parameter cannot pay for the flip, this option repeats the first.
            mirror = 1 - 2 * derived(partial(_affordable, cost), radius)
            options.append((mirror, derived(partial(_remainder, cost), radius)))
        directions = [1.0] if self.profile.slopes[0] >= 0 else [1.0, -1.0]
        return [(mirror, way, length) for mirror, length in options for way in directions]

    def _ends(self, u: Array, sensitivity: float) -> Array:
        return np.array([m * u + way * length * sensitivity for m, way, length in self._moves()])

    def plan(self, u: Array, sensitivity: float) -> Plan:
        moves, ends = self._moves(), self._ends(u, sensitivity)
        losses = np.array([self.profile.value(end) for end in ends])
        worst = losses.max(axis=0)
        # Among equally bad moves take the one that worsens fastest, which sets the price.
        rates = np.array([rise(self.profile, end, way) for end, (_, way, _) in zip(ends, moves)])
        rates[losses < worst] = -np.inf
        choice = rates.argmax(axis=0) == np.arange(len(moves))[:, None]
        price = sensitivity * float(self.masses @ rates.max(axis=0))
        return Plan(float(self.masses @ worst), self._branches(moves, choice), price)

    def _branches(self, moves: list[Move], splits: Array) -> list[Branch]:
        return [
            Branch(self.masses * split, number(mirror), way * number(length))
            for (mirror, way, length), split in zip(moves, splits)
        ]

    def dual_value(self, values: Values, multipliers: dict[str, Any]) -> float:
        # No budget is shared, so there is no multiplier: only each sample's own supremum.
        ends = self._ends(*self.state(values))
        return float(self.masses @ np.max([self.profile.value(end) for end in ends], axis=0))

    def reformulate(self, arguments: Arguments) -> Reformulation[cp.Expression]:
        moves, u = self._moves(), self.error_expression(arguments)
        sensitivity = self.sensitivity(arguments)
        constraints, errors = [], u
        if isinstance(moves[-1][0], cp.Expression) and u.parameters():
            # A product of two parameters is not DPP, so the mirror acts on copies.
            copies = [cp.Variable(argument.shape) for argument in arguments]
            constraints = [copy == argument for copy, argument in zip(copies, arguments)]
            errors = self.error_expression(copies)
        ends = [
            _mirrored(errors, mirror) + way * length * sensitivity.variable
            for mirror, way, length in moves
        ]
        objective, top, owners = self._mean_of_worst(ends, [way for _, way, _ in moves])

        def saddle() -> cp.Expression | None:
            if (gain := sensitivity.gain()) is None:
                return None
            splits = np.ones((1, 1)) if top is None else shares(top.masses())
            return self.expectation(u, gain, self._branches([moves[k] for k in owners], splits))

        return Reformulation(objective, saddle, constraints, [sensitivity, *filter(None, [top])])

    def _mean_of_worst(
        self, ends: list[cp.Expression], ways: list[float]
    ) -> tuple[cp.Expression, Epigraph | None, list[int]]:
        """`E max h(end)` with the fewest cones; its epigraph; and the end behind each piece."""
        h, owners = self.profile, list(range(len(ends)))
        if len(ends) == 1:
            return self.masses @ h.expression(ends[0]), None, owners
        if isinstance(h, PiecewiseProfile):  # a line is highest at the end that it slopes up to
            lines = [
                (k, a, b) for k in owners for a, b in h.lines if a * ways[k] > 0 or a == k == 0
            ]
            top = Epigraph(*(a * ends[k] + b if a else b for k, a, b in lines))
            return self.masses @ top.variable, top, [k for k, _, _ in lines]
        if min(ways) < 0 and skew(h) != 0:
            top = Epigraph(*map(h.expression, ends))
            return self.masses @ top.variable, top, owners
        top = Epigraph(*map(_mirrored, ends, ways))  # h increases, or is even: apply it once
        return self.masses @ h.expression(top.variable), top, owners


def _mirrored(u: cp.Expression, mirror: Any) -> cp.Expression:
    if isinstance(mirror, cp.Expression):
        return mirror * u
    return u if mirror > 0 else -u


def _affordable(cost: float, radius: float) -> float:
    return float(cost <= radius)


def _remainder(cost: float, radius: float) -> float:
    return radius - cost if cost <= radius else radius
