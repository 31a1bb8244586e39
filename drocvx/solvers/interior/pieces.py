"""A convex CVXPY vector as an entrywise maximum of pieces, each affine or smooth of affine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx import cvxpy_internals as atoms
from drocvx.losses.base import Arguments, Loss
from drocvx.losses.huber import ClippedSquare
from drocvx.losses.linear import LinearLoss, PiecewiseProfile, SmoothProfile
from drocvx.losses.logistic import Softplus
from drocvx.losses.squared import Square
from drocvx.solvers.interior.affine import (
    Affine,
    decline,
    is_linear,
    matrix_product,
    numbers,
    read_affine,
    read_product,
    scaling,
)
from drocvx.validation import Array

MAX_PIECES = 16
MAX_SUMS = 200  # such as the mean losses of groups, each of which becomes a constraint


@dataclass(frozen=True, eq=False)
class Form:
    """`offset` plus a combination of affine maps. Pieces that share a map share its algebra."""

    maps: dict[Affine, float] = field(default_factory=dict)
    offset: Any = 0.0

    def __add__(self, other: "Form") -> "Form":
        maps = {a: self.maps.get(a, 0) + other.maps.get(a, 0) for a in self.maps | other.maps}
        return Form(maps, self.offset + other.offset)

    def __mul__(self, factor: float) -> "Form":
        return Form({a: factor * weight for a, weight in self.maps.items()}, factor * self.offset)

    def affine(self) -> Affine:
        """The combination as one map."""
        parts = (affine.times(weight) for affine, weight in self.maps.items())
        return sum(parts, Affine({}, np.atleast_1d(self.offset)))


@dataclass(frozen=True, eq=False)
class Piece:
    """`linear + gain * profile(inner)`, or just `linear`."""

    linear: Form
    gain: float = 0.0
    profile: SmoothProfile | None = None
    inner: Form = field(default_factory=Form)

    def __add__(self, other: "Piece") -> "Piece":
        if self.profile and other.profile and self.inner is not other.inner:
            raise decline("a sum of smooth losses inside a maximum")
        curved = self if self.profile else other
        gain = self.gain + other.gain
        return Piece(self.linear + other.linear, gain, curved.profile, curved.inner)

    def __mul__(self, factor: float) -> "Piece":
        return Piece(self.linear * factor, self.gain * factor, self.profile, self.inner)

    @property
    def varies(self) -> bool:
        """Whether the piece is anything but one affine function for all samples."""
        maps, offset = self.linear.maps, self.linear.offset
        return bool(self.profile) or np.size(offset) > 1 or any(affine.varies for affine in maps)


class Rising(Square):
    """`h(max(u, 0))`, for a square h that is clipped or not."""

    def __init__(self, even: Square) -> None:
        self.even = even
        self.slopes = (0.0, even.slopes[1])

    def value(self, u: Array) -> Array:
        return self.even.value(np.maximum(u, 0))

    def slope(self, u: Array) -> Array:
        return self.even.slope(np.maximum(u, 0))

    def curvature(self, u: Array) -> Array:
        return self.even.curvature(u) * (u >= 0)


class PieceReader:
    """Reads the entries `rows` of vectors. `lift` gives a variable above a short one."""

    def __init__(
        self, lift: Callable[[cp.Expression, float], Affine], rows: Array | None = None
    ) -> None:
        self.lift, self.rows = lift, rows
        self._read: dict[int, tuple[cp.Expression, list[Piece]]] = {}

    def read(self, expression: cp.Expression, factor: float = 1.0) -> list[Piece]:
        """The pieces of `factor * expression`, which must be convex."""
        if factor == 0:
            return [Piece(Form())]
        if factor < 0 and not is_linear(expression):
            return self._decompose(expression, factor)
        if id(expression) not in self._read:
            self._read[id(expression)] = expression, self._decompose(expression, 1.0)
        return [piece * factor for piece in self._read[id(expression)][1]]

    def losses(self, loss: Loss, arguments: Arguments) -> list[Piece]:
        """The pieces of a loss. Those of a linear model come straight from its data and profile."""
        known = PiecewiseProfile | SmoothProfile
        if not (isinstance(loss, LinearLoss) and isinstance(loss.profile, known)):
            return self.read(loss.expression(arguments))
        score = read_product(loss.points, arguments[0]) + read_affine(arguments[1])
        (error,) = self._form(score.times(loss.sign) if np.ndim(loss.sign) else score)
        error = error * -1.0 + Piece(Form({}, self._select(np.atleast_1d(loss.shift))))
        if isinstance(loss.profile, SmoothProfile):
            return _bent(loss.profile, [error])
        return [
            error * slope + Piece(Form({}, offset)) if slope else Piece(Form({}, offset))
            for slope, offset in loss.profile.lines
        ]

    def _decompose(self, e: Any, factor: float) -> list[Piece]:
        if e.is_constant():
            return [Piece(Form({}, factor * self._select(numbers(e).ravel())))]
        if any(a.size not in (1, e.size) for a in e.args) or isinstance(e, cp.Variable):
            return self._irregular(e, factor)
        if isinstance(e, atoms.Promote):
            return self.read(e.args[0], factor)
        if isinstance(e, atoms.AddExpression):
            return _sum([self.read(argument, factor) for argument in e.args])
        if (scaled := scaling(e)) and scaled[0].size == 1:
            return self.read(scaled[1], factor * scaled[0].item())
        if isinstance(e, cp.maximum if factor > 0 else cp.minimum):
            return [piece for argument in e.args for piece in self.read(argument, factor)]
        if isinstance(e, cp.abs):
            signs = [1, -1] if is_linear(e.args[0]) else [-1 if e.args[0].is_concave() else 1]
            return [piece for sign in signs for piece in self.read(e.args[0], sign * factor)]
        if profile := _profile_of(e):
            return [piece * factor for piece in self.curved(profile, e.args[0])]
        return self._irregular(e, factor)

    def curved(self, profile: SmoothProfile, argument: cp.Expression) -> list[Piece]:
        """`profile(argument)`. A rising function of a maximum is the maximum of its values."""
        inner = self.read(argument, 1 if is_linear(argument) or argument.is_convex() else -1)
        if any(piece.profile for piece in inner):
            raise decline("a smooth function of a smooth loss")
        return _bent(profile, inner)

    def _irregular(self, e: Any, factor: float) -> list[Piece]:
        if is_linear(e):
            return self._form(read_affine(e))
        if isinstance(e, atoms.index | atoms.special_index):
            source = e.args[0]
            rows = np.ravel(e.numeric([np.arange(source.size).reshape(source.shape)]))
            return PieceReader(self.lift, self._select(rows).astype(int)).read(source, factor)
        if e.size == 1 or (e.size <= MAX_SUMS and matrix_product(e)):
            return self._form(self.lift(e, factor))
        raise decline(f"{type(e).__name__} inside a vector of losses")

    def _form(self, affine: Affine) -> list[Piece]:
        affine = affine.map(self._select)
        return [Piece(Form({Affine(affine.blocks, np.zeros(1)): 1.0}, affine.constant))]

    def _select(self, array: Array) -> Array:
        return array if self.rows is None or len(array) == 1 else array[self.rows]


def _bent(profile: SmoothProfile, inner: list[Piece]) -> list[Piece]:
    if len(inner) > 1 and isinstance(profile, Square):
        profile = Rising(profile)
    pieces = [Piece(Form(), 1.0, profile, piece.linear) for piece in inner]
    if isinstance(profile, Square):
        # A clipped square has no curvature outside a band that may be tiny. Its asymptotes
        # change no value, but as pieces they show the barrier where the band is.
        ends = [slope for slope in profile.slopes if 0 < abs(slope) < np.inf]
        pieces += [
            Piece(piece.linear * slope + Form({}, -slope * slope / 4))
            for piece, slope in product(inner, ends)
        ]
    return pieces


def _sum(terms: list[list[Piece]]) -> list[Piece]:
    if np.prod([len(term) for term in terms], dtype=float) > MAX_PIECES:
        raise decline(f"a loss with more than {MAX_PIECES} pieces")
    return [sum(choice[1:], choice[0]) for choice in product(*terms)]


def _profile_of(expression: cp.Expression) -> SmoothProfile | None:
    if isinstance(expression, atoms.HuberAtom):
        return ClippedSquare(float(expression.M.value))
    if isinstance(expression, cp.logistic):
        return Softplus()
    return Square() if atoms.is_square(expression) else None
