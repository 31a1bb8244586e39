"""What drocvx adds to a sort, to a hand-written dual, and to importing CVXPY."""

import subprocess
import sys
import warnings
from functools import partial

import cvxpy as cp
import numpy as np

import drocvx as dx
from benchmarks.timing import best_time, duration, heading, row

REWEIGHTING = [
    *[kind(0.1) for kind in [dx.ChiSquare, dx.KL, dx.ReverseKL, dx.Hellinger, dx.TotalVariation]],
    *[dx.CressieRead(0.1, k) for k in [-1, 0.3, 3]],
    *[dx.CVaR(tail=0.1), dx.EVaR(tail=0.1), dx.MeanCVaR(tail=0.1, coef=0.5)],
    *[dx.Semideviation(2.5, 0.5), dx.HigherMoment(3, 2), dx.Mean(), dx.Maximum()],
]


def cvar(losses, w):
    eta = cp.Variable()
    return eta + cp.sum(cp.pos(losses - eta)) / (0.1 * losses.size), []


def chi_square(losses, w):
    eta = cp.Variable()
    return eta + np.sqrt(1.2 / losses.size) * cp.norm(cp.pos(losses - eta)), []


def kl(losses, w):
    n = losses.size
    eta, price, s, u = cp.Variable(), cp.Variable(), cp.Variable(n), cp.Variable(n)
    cones = [losses - eta <= s, cp.ExpCone(s, price * np.ones(n), u)]
    return eta - 0.9 * price + cp.sum(u) / n, cones


def total_variation(losses, w):
    eta, price, s = cp.Variable(), cp.Variable(), cp.Variable(losses.size)
    return eta + 0.1 * price + cp.mean(s), [losses - eta <= s, s <= price / 2, -s <= price / 2]


def wasserstein(losses, w):
    return cp.mean(losses) + 0.1 * cp.norm(w), []


DUALS = {
    dx.CVaR(tail=0.1): cvar,
    dx.ChiSquare(0.1): chi_square,
    dx.KL(0.1): kl,
    dx.TotalVariation(0.1): total_variation,
    dx.Wasserstein(0.1): wasserstein,
}


def model(ambiguity, X, y, by_hand):
    """Least absolute deviations, with a term that no structured solver reads."""
    w = cp.Variable(X.shape[1])
    if by_hand:
        risk, constraints = DUALS[ambiguity](cp.abs(X @ w - y), w)
    else:
        risk, constraints = dx.worst_case(dx.Absolute(X, y, w), ambiguity), []
    return cp.Problem(cp.Minimize(risk + 0.01 * cp.log_sum_exp(w)), constraints)


def plain(*arguments):
    with warnings.catch_warnings(action="ignore"):
        try:
            return model(*arguments).solve(solver="CLARABEL")
        except cp.SolverError:
            return None


def certified(*arguments):
    return dx.solve(model(*arguments, False))


def against_a_sort(rng):
    losses = rng.standard_t(3, 1_000_000)
    dx.evaluate(losses, REWEIGHTING[0])  # a first call mostly waits for fresh memory
    heading("`evaluate` on 1,000,000 losses", "sorts", "weighted")
    for ambiguity in REWEIGHTING:
        calls = [partial(dx.evaluate, losses, ambiguity, p) for p in [None, rng.random(10**6)]]
        sort = best_time(partial(np.sort, losses))[0]  # for each row, as the machine's load varies
        row(f"`{ambiguity}`", *(f"{best_time(call, 0.3)[0] / sort:.1f}" for call in calls))


def against_hand_written_duals(rng):
    heading("set", "n x d", "by hand", "`problem.solve()`", "`solve`, certified")
    for n, d in [(100, 5), (1000, 10), (5000, 20)]:
        X = rng.normal(size=(n, d))
        y = X @ rng.normal(size=d) + rng.normal(size=n)
        for ambiguity in DUALS:
            hand, hand_value = best_time(partial(plain, ambiguity, X, y, True))
            atom, atom_value = best_time(partial(plain, ambiguity, X, y, False))
            proved = best_time(partial(certified, ambiguity, X, y))[0]
            failed = [" (failed)" * (value is None) for value in (hand_value, atom_value)]
            ratios = f"{atom / hand:.2f}x{failed[1]}", f"{proved / hand:.2f}x"
            row(type(ambiguity).__name__, f"{n:,} x {d}", duration(hand) + failed[0], *ratios)


def against_importing_cvxpy():
    commands = [[sys.executable, "-c", f"import {name}"] for name in ["cvxpy", "drocvx"]]
    base, ours = (best_time(partial(subprocess.run, c, check=True), 5)[0] for c in commands)
    heading("`import cvxpy`", "`import drocvx`", "ratio")
    row(duration(base), duration(ours), f"{ours / base:.2f}x")
