"""Least squares under a Euclidean Wasserstein ball, solved along the ridge path.

The risk is `(rms + radius * ||coef||)**2`. Its minimiser is the ridge fit whose penalty satisfies
`penalty * ||coef|| = radius * rms`, and one eigendecomposition gives every ridge fit.
"""

import math

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from drocvx.ambiguity.reweighting.roots import crossing
from drocvx.ambiguity.wasserstein.least_squares import LeastSquares
from drocvx.geometry.norms import Norm
from drocvx.modeling.risk import Risk
from drocvx.solvers.attempt import Attempt, Route
from drocvx.solvers.newton.blocks import row_blocks
from drocvx.solvers.newton.terms import free_variable, number
from drocvx.validation import Array, as_radius

_EVIDENCE = "weak duality, at a move checked to be within the radius in NumPy"


def ridge_route(problem: cp.Problem) -> Attempt | None:
    """A decision and a lower bound, or None unless the problem is just that risk."""
    risk = problem.objective.expr
    if problem.constraints or not isinstance(risk, Risk):
        return None
    adversary, arguments = risk.bind(risk.args)
    if type(adversary) is not LeastSquares or type(adversary.norm) is not Norm:
        return None
    coef, intercept = map(free_variable, arguments)
    X, p, offset = adversary.loss.points, adversary.p, number(arguments[1])
    suitable = adversary.norm.p == 2 and not sp.issparse(X) and X.shape[1] < len(p)
    if not suitable or coef is None or (offset is None and intercept is None):
        return None
    radius = as_radius(risk.args[-1].value) if len(risk.args) > 2 else adversary.ambiguity.radius
    y = adversary.loss.shift - (offset or 0)
    centre, level = (p @ X, p @ y) if offset is None else (np.zeros(X.shape[1]), 0.0)
    y = y - level

    gram, moments = np.zeros((X.shape[1],) * 2), np.zeros(X.shape[1])
    for rows, block in row_blocks(X, 4096):
        block = (block - centre) * np.sqrt(p[rows, None])
        gram += block.T @ block
        moments += (y[rows] * np.sqrt(p[rows])) @ block
    theta = _ridge_fit(gram, moments, p @ y**2, radius)
    if theta is None:
        return None

    # By Cauchy-Schwarz rms >= v @ residuals at any decision. If v sums to zero and X'v is within
    # the radius, the terms in the decision only add to the penalty, and v @ y is left.
    residuals = y - (X @ theta - centre @ theta)
    residuals -= p @ residuals if offset is None else 0
    v = p * residuals / math.sqrt(p @ residuals**2)
    v /= max(1, np.linalg.norm(v @ X) / radius)
    decision = {coef: theta.reshape(coef.shape)}
    if intercept is not None:
        decision[intercept] = np.full(intercept.shape, level - centre @ theta)
    return Attempt(Route("structured", "ridge path"), decision, max(v @ y, 0) ** 2, _EVIDENCE)


def _ridge_fit(gram: Array, moments: Array, power: float, radius: float) -> Array | None:
    """The coefficients; None if the fit is too nearly perfect for the normal equations."""
    squares, basis = np.linalg.eigh(gram)
    squares, loads = np.maximum(squares, 0), moments @ basis

    def balance(penalty: Array) -> float:
        coef = loads / (squares + penalty)
        pull = penalty[0] * coef.dot(coef)
        error = max(power - loads.dot(coef) - pull, 1e-300)
        return np.log(penalty[0] * pull / error) / 2 - math.log(radius)

    if not (radius > 0 and power > 0):
        return None
    if loads @ loads <= radius**2 * power:
        return 0 * moments
    place, penalty = crossing(lambda x: squares[-1:] * math.exp(x), balance, -3.0, 35)
    return basis @ (loads / (squares + penalty)) if abs(place) < 35 else None
