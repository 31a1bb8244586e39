"""A quadratic model of the risk in the scores `X @ coef`, with the intercept minimised out."""

from dataclasses import dataclass

import numpy as np

from drocvx.validation import Array


@dataclass(frozen=True, eq=False)
class Curvature:
    """The matrix `M = diag(diagonal) - flat' flat`, with one row and column per sample.

    The best intercept for a change m of the scores moves by `-centring @ m`, and the Hessian that
    remains is `M - mass * outer(centring, centring)`. Without an intercept, both are zero.
    """

    diagonal: Array
    flat: Array
    centring: Array
    mass: float

    @staticmethod
    def of(diagonal: Array, flat: Array, intercept: bool) -> "Curvature":
        """M, for a model with or without an intercept."""
        column = diagonal - flat.sum(axis=1) @ flat
        mass = float(column.sum()) if intercept else 0.0
        centring = column / mass if mass > 0 else np.zeros_like(column)
        return Curvature(diagonal, flat, centring, max(mass, 0.0))

    def times(self, change: Array) -> Array:
        """The Hessian times a change of the scores."""
        change = change - self.centring @ change
        return self.diagonal * change - (self.flat @ change) @ self.flat

    def low_rank(self) -> Array:
        """U, where the Hessian is `diag(diagonal) - U' U`."""
        return np.concatenate([self.flat, self.mass**0.5 * self.centring[None]])

    def reduce(self, pull: Array) -> Array:
        """A gradient in the scores, once the intercept has taken its Newton step."""
        return pull - pull.sum() * self.centring

    def size(self, pull: Array) -> float:
        """A cap on the gradient in any column of unit weighted length; rounding scales with it."""
        return float(pull @ (pull / np.where(self.diagonal > 0, self.diagonal, np.inf))) ** 0.5

    def intercept_step(self, pull: Array, change: Array) -> float:
        """The Newton step of the intercept that goes with a change of the scores."""
        return float(-pull.sum() / self.mass - self.centring @ change) if self.mass else 0.0
