"""The worst case over a divergence ball, smoothed where it has a kink, and its Hessian.

The risk is `min over lambda >= 0` of a dual function, and has a kink wherever the best lambda is
zero: when all losses tie, or the ball reaches the largest. Keeping lambda above a floor removes
the kinks and changes nothing elsewhere. The weights stay in the ball, so they still give bounds.
"""

import numpy as np

from drocvx.ambiguity.reweighting.base import Response
from drocvx.ambiguity.reweighting.divergence import Divergence
from drocvx.validation import Array


def smoothed(ball: Divergence, w: Array, p: Array, floor: float) -> Response:
    """The oracle's answer with `lambda >= floor`. Its value is at least the worst case."""
    response = ball.oracle(w, p)
    if response.multipliers["lambda"] >= floor:
        return response
    t = ball.ratios_at_price(w, p, floor)
    q = p * t
    return Response(
        float(q @ w) + floor * (ball.radius - ball.distance(t, p)), q, {"lambda": floor}
    )


def hessian(
    ball: Divergence, w: Array, p: Array, response: Response, floor: float
) -> tuple[Array, Array]:
    """c and N, where the Hessian in the losses is `diag(c) - N'N`.

    Differentiating `f'(q/p) = (w - eta)/lambda` gives c. The rows of N keep q on the simplex and,
    unless lambda is held at its floor, on the edge of the ball.
    """
    ratios, price = response.weights / p, response.multipliers["lambda"]
    give = p / (price * ball.curvature(ratios))
    give[ratios <= 0] = 0
    total = give.sum()
    normals = [give / total**0.5]
    if price > floor:
        centred = w - give @ w / total
        moment = give * centred
        normals.append(moment / ((moment @ centred) ** 0.5 or 1))
    return give, np.array(normals)
