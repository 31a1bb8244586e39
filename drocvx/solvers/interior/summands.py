"""The form of function that the method minimises: affine, plus reweighted sums of pieces."""

from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx.ambiguity.reweighting.base import RatioBox
from drocvx.solvers.interior.affine import Affine, auxiliary
from drocvx.solvers.interior.pieces import Form, Piece
from drocvx.validation import Array


@dataclass(frozen=True)
class PowerBall:
    """`E t**k / k <= 1/k`: the ratios t whose support function is the norm dual to l_k."""

    k: float

    @property
    def radius(self) -> float:
        return 1 / self.k

    def f(self, t: Array) -> Array:
        return t**self.k / self.k

    def slope(self, t: Array) -> Array:
        return t ** (self.k - 1)

    def curvature(self, t: Array) -> Array:
        return (self.k - 1) * t ** (self.k - 2)


@dataclass(frozen=True, eq=False)
class Summand:
    """With `w = max(pieces)`, one of three things:

    - `weights @ w`, with the constraints `w <= ceiling` if there is one;
    - `weights @ (price * f*(w / price))`, for the `ball` of f, where `price` is a variable;
    - nothing, but the constraints `w <= 0`, when it is a `cap`.
    """

    pieces: list[Piece]
    weights: Array
    ball: Any = None
    price: Affine | None = None
    cap: bool = False
    origin: cp.Constraint | None = None
    ceiling: Piece | None = None
    free: float = 0.0  # what a unit of the ceiling adds to the function


@dataclass(eq=False)
class Function:
    """`affine + sum(summands)`. One with summands is a scalar."""

    affine: Affine = field(default_factory=lambda: Affine({}, np.zeros(1)))
    summands: list[Summand] = field(default_factory=list)
    size: int = 1
    origin: cp.Constraint | None = None  # the user's constraint, which gets the multipliers
    is_floor: bool = False  # a constraint that stands for one piece of every sample

    def add_maximum(self, pieces: list[Piece], size: int) -> None:
        """Add the largest entry of a vector."""
        self.summands.append(Summand(self._above_level(pieces), np.full(size, 1 / size), cap=True))

    def add_ball(self, pieces: list[Piece], p: Array, ball: Any) -> None:
        """Add the largest `p @ (t * w)` over the ratios t in a ball, whatever their mean."""
        self.affine += (price := auxiliary()).times(ball.radius)
        self.summands.append(Summand(pieces, p, ball, price))

    def add_worst_case(self, pieces: list[Piece], p: Array, outline: Any) -> list["Function"]:
        """Add the worst case over a smooth ball or a box, and return the constraints it needs."""
        pieces = self._above_level(pieces)
        if isinstance(outline, RatioBox):
            return self._add_box(pieces, p, outline)
        self.add_ball(pieces, p, outline)
        return []

    def _add_box(self, pieces: list[Piece], p: Array, box: RatioBox) -> list["Function"]:
        """For the excess e of the losses over a level, `E max(low*e, high*e) + free * max(e)`.

        The best level is one of the losses, so it is above any piece that they all share.
        """
        own = [piece for piece in pieces if piece.varies] or pieces
        tail = [piece * box.high for piece in own]
        body = [piece * box.low for piece in pieces] if box.low else [Piece(Form())]
        ceiling, free = None, box.free / box.high
        if free:
            self.affine += (top := auxiliary()).times(free)
            ceiling = Piece(Form({top: 1.0}))
        self.summands.append(Summand(tail + body, p, ceiling=ceiling, free=free))
        return [Function(each.linear.affine(), is_floor=True) for each in pieces if each not in own]

    def _above_level(self, pieces: list[Piece]) -> list[Piece]:
        """Add a new variable to the function, and take it from every piece."""
        self.affine += (level := auxiliary())
        return [piece + Piece(Form({level: -1.0})) for piece in pieces]
