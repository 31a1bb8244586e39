"""What a Newton step needs from the Hessian in the coefficients."""

from abc import ABC, abstractmethod

from drocvx.validation import Array

COLLINEAR = 1e-13  # columns of length one that combine to less are dependent, but for rounding


class Hessian(ABC):
    """`X' M X`, for the curvature M in the scores."""

    diagonal: Array  # positive
    exact = False  # whether solves are, up to rounding
    exhausted = False  # whether a solve gave up
    rounds: int  # how many solves one model is worth

    @abstractmethod
    def intake(self, support: int) -> int:
        """How many zeros may join a face of this size at once."""

    @abstractmethod
    def times(self, vector: Array) -> Array:
        """The product with a vector."""

    @abstractmethod
    def solve(self, face: Array, rhs: Array, ridge: Array, normal: Array | None = None) -> Array:
        """Minimise `v'(H + ridge)v/2 - rhs @ v` over the entries `face`, with `normal @ v = 0`."""
