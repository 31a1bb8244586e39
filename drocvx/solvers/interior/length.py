"""A Euclidean norm in the objective. As a term it would double the cost of a step.

The norm is the largest `move @ vector` over moves of length at most one. Newton's method is applied
to `length * move = vector`, where the length is the norm with its kink rounded off. With the move
as an unknown of its own, steps stay good near that kink.
"""

import math
from typing import Any

import numpy as np

from drocvx.validation import Array


class Length:
    """`||slopes @ x + offsets||` at one iterate, at most `blur` too high.

    Attributes:
        mismatch: How far the move is from gaining the whole norm.
    """

    def __init__(self, slopes: Array, offsets: Array, x: Array, move: Any, blur: float) -> None:
        self.slopes, self.vector = slopes, slopes.dot(x) + offsets
        norm = math.sqrt(self.vector.dot(self.vector))
        self.value = math.hypot(norm, blur)
        self.direction = self.vector / self.value
        self.move = self.direction if move is None else move
        self.mismatch = norm - self.move.dot(self.vector)

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient and the Hessian in x, once the move is eliminated."""
        gradient = self.direction.dot(self.slopes)
        straight = (0.5 * gradient)[:, None] * self.move.dot(self.slopes)
        return gradient, (self.slopes.T.dot(self.slopes) - straight - straight.T) / self.value

    def turn(self, dx: Array) -> Array:
        """The change of the move that goes with a step of x."""
        change, move, direction = self.slopes.dot(dx), self.move, self.direction
        change -= move * (direction.dot(change) / 2) + direction * (move.dot(change) / 2)
        return change / self.value

    def next_move(self, dx: Array) -> Array:
        """The move after its Newton step."""
        return shortened(self.direction + self.turn(dx))


def shortened(move: Array) -> Array:
    """The nearest move of length at most one."""
    square = move.dot(move)
    return move / np.sqrt(square) if square > 1 else move
