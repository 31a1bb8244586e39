"""Judge a decision in NumPy: is it feasible, what does it cost, how far is that from a bound?"""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import product

import cvxpy as cp
import numpy as np

from drocvx.certificates.feasibility import ENTRYWISE, largest_term, magnitude, violations
from drocvx.cvxpy_internals import assign
from drocvx.validation import Array

Decision = dict[cp.Variable, Array]

_ROUNDING = 1e-13  # a relative change that float64 arithmetic can cause
_CANCELLED = 1e-7  # a value counts as at least this share of the terms that add up to it
_ZERO = 1e-10  # and as zero when both bounds are within this share
_EXCUSED = 1e-9  # the most that rounding excuses, as a share of the terms at a modest decision


def minimand(problem: cp.Problem) -> cp.Expression:
    """The objective, negated if it is maximised."""
    expression = problem.objective.expr
    return -expression if isinstance(problem.objective, cp.Maximize) else expression


class Verdict:
    """A decision, with the exact value of the minimand. Making one sets the variables.

    Attributes:
        fault: Why the decision does not count, such as a broken constraint; or empty.
        upper: `value` if there is no fault, else infinity.
    """

    def __init__(self, problem: cp.Problem, decision: Decision, tol: float) -> None:
        self.problem, self.objective = problem, minimand(problem)
        self.decision, self.tol, self.audited = decision, tol, False
        self.value, self.fault = math.inf, "a variable is not finite"
        if all(np.isfinite(value).all() for value in decision.values()):
            self.value = self._value_at(decision)
            broken = self._violations(slack=min(tol / 100, 1e-7))
            self.fault = next((f"{name} is violated by {broken[name]:.3g}" for name in broken), "")
        self.upper = math.inf if self.fault else self.value

    def gap(self, lower: float) -> float:
        """The distance to a lower bound, relative to the size of the objective."""
        distance = abs(self.upper - lower)
        if not 0 < distance < math.inf:
            return math.inf if distance else 0.0
        size = max(abs(self.upper), abs(lower))
        if distance <= self.tol * size:
            return distance / size
        lenient = self._gap_near_zero(lower, distance, size)
        # A needlessly huge decision makes rounding noise of its own, which excuses nothing.
        if lenient <= self.tol and distance > self._allowance:
            return distance / size
        return lenient

    def audit(self, duals: dict[int, Array]) -> None:
        """Reject a decision that gains from its violations, each too small to be a fault alone.

        By weak duality it gains at most their product with the constraints' multipliers.
        """
        self.audited = True
        assign(self.decision)
        gain = sum(
            np.sum(np.abs(duals[c.id]) * np.abs(c.residual))
            for c in self.problem.constraints
            if isinstance(c, ENTRYWISE) and duals.get(c.id) is not None and not self.fault
        )
        if gain > self.tol * abs(self.value) and gain > self._allowance:
            self._reject(f"small violations of the constraints are worth up to {gain:.3g}")

    def reject_if_noise(self) -> None:
        """Reject a decision so large that its value is lost in rounding."""
        if not self.fault and self._digits / 200 > max(self.tol * abs(self.value), self._allowance):
            self._reject("the variables are so large that rounding hides the objective")

    def _reject(self, fault: str) -> None:
        self.fault, self.upper = fault, math.inf

    def _gap_near_zero(self, lower: float, distance: float, size: float) -> float:
        """A relative gap means nothing at an optimum of zero, reached by cancellation or not."""
        straddles = min(lower, self.upper) <= 0 <= max(lower, self.upper)
        if (straddles and size <= _ZERO * self._terms) or size <= self._noise:
            return 0.0
        distance = max(distance - self._digits / 200, 0)  # less the rounding of the value itself
        return distance / max(size, _CANCELLED * self._terms)

    def _violations(self, slack: float) -> dict[str, float]:
        """A row whose terms all vanish has no scale, so dust that a solver leaves in place of
        zero is forgiven, if the decision is feasible without it."""
        broken = violations(self.problem, slack)
        if not broken:
            return broken
        dust = slack * np.clip(largest_entry(self.decision), 1e-4, 1)
        if (worst := max(broken.values())) <= dust:
            assign(snapped(self.decision, min(dust, 10 * worst)))
            broken = broken if violations(self.problem, slack) else {}
            assign(self.decision)
        return broken

    @cached_property
    def _terms(self) -> float:
        assign(self.decision)
        return float(np.max(magnitude(self.objective)))

    @cached_property
    def _allowance(self) -> float:
        """What rounding may excuse. Modest decisions reach as far as the constraints force."""

        def terms(decision: Decision) -> float:
            assign(decision)
            return largest_term(self.objective)

        at_zero = terms({v: 0 * x for v, x in self.decision.items()})
        reach = max(violations(self.problem, 0).values(), default=0 if at_zero else 1)
        sizes = [at_zero, terms({v: np.clip(x, -reach, reach) for v, x in self.decision.items()})]
        for way in () if at_zero else (reach, -reach):
            sizes.append(terms({v: 0 * x + way for v, x in self.decision.items()}))
        assign(self.decision)
        return _EXCUSED * max(sizes) or math.inf

    @cached_property
    def _digits(self) -> float:
        """How far the objective moves when the decision is `disturbed`."""
        return max(self._change(disturbed(self.decision.values(), way)) for way in (1, -1))

    @cached_property
    def _noise(self) -> float:
        """The value that float64 cannot tell from zero at this decision."""
        values, rng = list(self.decision.values()), np.random.default_rng(0)
        # Last digits say nothing on a flat stretch, so take longer steps. Away from an exact zero
        # they are relative, because entries may differ in their units.
        steps = [1e-6 * np.abs(x) if self.value else np.maximum(np.abs(x), 1) for x in values]
        mixed = [step * rng.choice([-1, 1], np.shape(step)) for step in steps]
        swings = [
            self._change([x + way * step for x, step in zip(values, moves)])
            for moves, way in product([steps, mixed], (1, -1))
        ]
        return max(self._digits, 1e-12 * min(filter(None, swings), default=0))

    def _change(self, values: list[Array]) -> float:
        change = abs(self._value_at(dict(zip(self.decision, values))) - self.value)
        return change if math.isfinite(change) else 0.0

    def _value_at(self, decision: Decision) -> float:
        assign(decision)
        value = value_or_nan(self.objective).item()
        return math.inf if math.isnan(value) else value


def largest_entry(decision: Decision) -> float:
    """The largest absolute value of any variable."""
    return float(max((np.abs(value).max() for value in decision.values()), default=0))


def snapped(decision: Decision, dust: float) -> Decision:
    """The decision with every entry that is no larger than `dust` set to zero."""
    return {variable: np.where(np.abs(x) > dust, x, 0) for variable, x in decision.items()}


def disturbed(arrays: Iterable[Array], way: int = 1) -> list[Array]:
    """Copies that differ in their last digits. A value that this can double is zero, in effect."""
    rng = np.random.default_rng(0)
    return [x * (1 + way * _ROUNDING * rng.uniform(-1.5, 1.5, np.shape(x))) for x in arrays]


def value_or_nan(expression: cp.Expression) -> Array:
    """The value, with NaN outside the domain: there, a risk refuses its losses."""
    try:
        return np.asarray(expression.value, dtype=float)
    except ValueError:
        return np.array(math.nan)
