"""Order 1 against a Lipschitz loss: mean loss plus a norm penalty.

With L the Lipschitz constant, a unit of budget earns at most L*A by moving features, and earns
exactly that far out along the steepest direction.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx.ambiguity.reformulation import Formula, Reformulation, derived
from drocvx.ambiguity.wasserstein.predictor import Branch, LinearTransport, Plan
from drocvx.ambiguity.wasserstein.profiles import is_steepest, lipschitz_constant
from drocvx.ambiguity.wasserstein.sensitivity import number
from drocvx.losses.base import Arguments, Values
from drocvx.validation import Array

SHORTFALL = 1e-10  # how far, relatively, the atoms may fall below a supremum that is not attained


class Lipschitz(LinearTransport):
    """`E h(u) + radius*L*A`, when no label can flip."""

    @property
    def constant(self) -> float:
        """L."""
        return lipschitz_constant(self.profile)

    def formula(self) -> Formula:
        return Formula(
            "min lambda*radius + E h(u)  over lambda >= Lip(h)*A",
            r"\min_{\lambda \ge \mathrm{Lip}(h) A}\ \lambda r + \mathbb{E}\,h(u)",
        )

    def plan(self, u: Array, sensitivity: float) -> Plan:
        rate, radius = self.constant * sensitivity, self.ambiguity.radius
        value = float(self.masses @ self.profile.value(u) + radius * rate)
        return Plan(value, [Branch(self.masses)], rate, {"lambda": rate}, escape=radius)

    def settle(self, plan: Plan, u: Array, sensitivity: float) -> tuple[list[Branch], bool]:
        reach = plan.escape * sensitivity
        if reach == 0:
            return plan.branches, True
        attained, _, index, row, direction = max(self._carriers(plan.branches, u))
        source = plan.branches[index]
        start, mass = source.mirror * u[row], source.masses[row]
        allowed = SHORTFALL * plan.value
        while not attained and self._shortfall(start, direction, mass, reach) > allowed:
            mass /= 4
        carried = np.zeros_like(self.masses)
        carried[row] = mass
        branches = [*plan.branches, Branch(carried, source.mirror, direction * plan.escape / mass)]
        branches[index] = replace(source, masses=source.masses - carried)
        return branches, attained

    def _carriers(self, branches: list[Branch], u: Array) -> Iterator[tuple[Any, ...]]:
        """For each branch and steepest direction, the atom best placed to carry the escape: the
        heaviest that is already on the asymptote, or else the one furthest along."""
        for index, branch in enumerate(branches):
            errors, present = branch.mirror * u, branch.masses > 0
            for direction, slope in zip((-1.0, 1.0), self.profile.slopes):
                if direction * slope == self.constant and present.any():
                    ready = present & is_steepest(self.profile, errors, direction)
                    if ready.any():
                        merit = np.where(ready, branch.masses, 0)
                    else:
                        merit = np.where(present, direction * errors, -math.inf)
                    yield bool(ready.any()), merit.max(), index, merit.argmax(), direction

    def _shortfall(self, start: float, direction: float, mass: float, reach: float) -> float:
        before, after = self.profile.value(np.array([start, start + direction * reach / mass]))
        return self.constant * reach - mass * (after - before)

    def dual_value(self, values: Values, multipliers: dict[str, Any]) -> float:
        u, sensitivity = self.state(values)
        rate = multipliers["lambda"]
        if not self.constant * sensitivity <= rate < math.inf:
            return math.inf  # moving further would always pay
        return float(rate * self.ambiguity.radius + self.masses @ self._net_losses(u, rate))

    def _net_losses(self, u: Array, rate: float) -> Array:
        """Each sample's worst loss net of transport, at a rate too high for features to move."""
        return self.profile.value(u)

    def reformulate(self, arguments: Arguments) -> Reformulation[cp.Expression]:
        u, radius = self.error_expression(arguments), derived(float, self.ambiguity.radius)
        sensitivity = self.sensitivity(arguments)

        def saddle() -> cp.Expression | None:
            if (gain := sensitivity.gain()) is None:
                return None
            return self.expectation(u, gain, [Branch(self.masses)], number(radius))

        penalty = self.constant * radius * sensitivity.variable
        objective = self.masses @ self.profile.expression(u) + penalty
        return Reformulation(objective, saddle, (), [sensitivity], sensitivity.admissible)
