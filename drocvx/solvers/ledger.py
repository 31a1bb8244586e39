"""The best decision and the best lower bound that the routes have produced so far."""

import math

import cvxpy as cp

from drocvx.certificates.decision import Decision, Verdict, largest_entry, minimand, snapped
from drocvx.cvxpy_internals import is_plain, projected
from drocvx.solvers.attempt import Attempt, Route
from drocvx.validation import Array


class Ledger:
    """Judges each attempt. Everything is in terms of the minimand.

    Attributes:
        best: The best feasible decision or, failing that, the latest.
        route: The route that found it.
        tried: Every route that ran.
    """

    def __init__(self, problem: cp.Problem, tol: float) -> None:
        self.problem, self.tol = problem, tol
        self.best: Verdict | None = None
        self.route = Route()
        self._attempts = [Attempt(Route())]
        self._multipliers: dict[int, Array] = {}  # the latest
        self.tried: dict[Route, None] = {}
        if minimand(problem).is_nonneg():
            self._attempts.append(Attempt(Route(), lower=0.0, evidence="the sign of the objective"))

    def add(self, attempt: Attempt) -> None:
        """Keep the attempt's bound, and its decision if that is the best yet."""
        self.tried[attempt.route] = None
        self._attempts.append(attempt)
        self._multipliers = attempt.duals or self._multipliers
        if self.best and attempt.duals and not self.best.audited:
            self.best.audit(attempt.duals)
        if attempt.decision is None:
            return
        decision = {
            variable: projected(variable, value) if is_plain(variable) else value
            for variable, value in attempt.decision.items()
        }
        infeasible = self._judge(decision, attempt.route)
        if self.best and self.gap > self.tol:
            self.best.reject_if_noise()  # or its value would hide better decisions and true bounds
        at_zero = -math.inf < self.bound.lower <= 0 <= self.upper and self.gap > self.tol
        # Solvers leave dust where an entry should be zero. It breaks a constraint whose terms all
        # vanish, and misses an optimum of zero.
        for dust in (1e-10, 1e-8, 1e-6) if infeasible or at_zero else ():
            clean = snapped(decision, dust * largest_entry(decision))
            if any((clean[v] != decision[v]).any() for v in decision):
                decision = clean
                if not self._judge(clean, attempt.route) and not at_zero:
                    return
        if infeasible or at_zero:
            for chosen in [minimand(self.problem).variables(), decision]:
                self._judge(decision | {v: 0 * decision[v] for v in chosen}, attempt.route, True)

    def _judge(self, decision: Decision, route: Route, only_if_feasible: bool = False) -> bool:
        """Keep a decision if it is the best, and say whether it is infeasible."""
        verdict = Verdict(self.problem, decision, self.tol)
        if self._multipliers and verdict.upper < self.upper:
            verdict.audit(self._multipliers)
        stands_in = not only_if_feasible and (self.best is None or bool(self.best.fault))
        if verdict.upper < self.upper or stands_in:
            self.best, self.route = verdict, route
        return bool(verdict.fault)

    @property
    def upper(self) -> float:
        """The value of the best feasible decision."""
        return self.best.upper if self.best else math.inf

    @property
    def bound(self) -> Attempt:
        """The attempt with the highest lower bound that the best decision does not refute."""
        return max(filter(self._stands, self._attempts), key=lambda attempt: attempt.lower)

    @property
    def duals(self) -> dict[int, Array]:
        """The constraints' multipliers that go with the highest bound, or else the latest."""
        offers = [a for a in reversed(self._attempts) if a.duals and self._stands(a)]
        return max(offers, key=lambda attempt: attempt.lower).duals if offers else {}

    @property
    def gap(self) -> float:
        """Between the best decision and the best bound."""
        return self.best.gap(self.bound.lower) if self.best else math.inf

    def _stands(self, attempt: Attempt) -> bool:
        lower = attempt.lower
        return lower <= self.upper or (self.best is not None and self.best.gap(lower) <= self.tol)
