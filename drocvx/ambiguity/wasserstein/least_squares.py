"""Order 2 against the squared loss: the square of a root mean square plus a norm penalty."""

import math
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx.ambiguity.reformulation import Formula, Reformulation, derived
from drocvx.ambiguity.wasserstein.predictor import Branch, LinearTransport, Plan
from drocvx.ambiguity.wasserstein.sensitivity import number
from drocvx.geometry.norms import norm_expression, p_norm
from drocvx.losses.base import Arguments, Values
from drocvx.validation import Array


class LeastSquares(LinearTransport):
    """`(sqrt(E u**2) + radius*A)**2`: each sample moves in proportion to its residual."""

    def formula(self) -> Formula:
        return Formula(
            "min lambda*radius^2 + E lambda*h(u)/(lambda - A^2)  over lambda > A^2"
            "  =  (sqrt(E u^2) + radius*A)^2",
            r"\inf_{\lambda > A^2}\ \lambda r^2 + \mathbb{E}\,\frac{\lambda h(u)}{\lambda - A^2}"
            r" = \left(\sqrt{\mathbb{E}\,u^2} + r A\right)^2",
        )

    def plan(self, u: Array, sensitivity: float) -> Plan:
        radius, spread = self.ambiguity.radius, float(p_norm(np.sqrt(self.masses) * u, 2))
        root, rate = spread + radius * sensitivity, sensitivity * sensitivity
        if spread > 0 and sensitivity > 0:
            # However small the residuals, the dual function is finite only above A^2.
            best = rate + sensitivity * spread / radius if radius else math.inf
            rate = max(best, math.nextafter(rate, math.inf))
        branch = Branch(self.masses, length=radius * (u / spread) if spread else radius)
        return Plan(root * root, [branch], 2 * root * sensitivity, {"lambda": rate})

    def dual_value(self, values: Values, multipliers: dict[str, Any]) -> float:
        u, sensitivity = self.state(values)
        radius, rate, least = (
            self.ambiguity.radius,
            multipliers["lambda"],
            sensitivity * sensitivity,
        )
        if not rate >= least or (rate == least > 0 and u.any()):
            return math.inf  # moving further would always pay
        # The supremum of (u + A*t)^2 - lambda*t^2 over the length t is u^2 times this factor.
        factor = 1 + least / (rate - least) if rate > least else 1
        return float((rate * radius * radius if radius else 0) + self.masses @ (factor * u * u))

    def reformulate(self, arguments: Arguments) -> Reformulation[cp.Expression]:
        u, radius = self.error_expression(arguments), derived(float, self.ambiguity.radius)
        sensitivity = self.sensitivity(arguments)
        spread, root = norm_expression(cp.multiply(np.sqrt(self.masses), u), 2), cp.Variable()

        def saddle() -> cp.Expression | None:
            # The expected loss when samples move along the line that the duals give, each by its
            # residual's share of the radius. Fixed lengths would be loose at zero residuals.
            if (gain := sensitivity.gain()) is None:
                return None
            return cp.square(spread + number(radius) * cp.abs(gain))

        constraints = [spread + radius * sensitivity.variable <= root]
        return Reformulation(
            cp.square(root), saddle, constraints, [sensitivity], sensitivity.admissible
        )
