"""Read the coefficients of an affine CVXPY expression, without compiling a problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from drocvx import cvxpy_internals as atoms
from drocvx.errors import UnsupportedError
from drocvx.validation import Array, Matrix, dense

MAX_VARIABLES = 2_000
MAX_DENSIFIED = 20_000_000  # entries of a sparse matrix that may be made dense


class Auxiliary:
    """A scalar variable of the solver's own, which is cheaper to make than CVXPY's."""

    size = 1


@dataclass(frozen=True, eq=False)
class Affine:
    """`sum(blocks[v] @ vec(v)) + constant`, in C order. A single row stands for every entry."""

    blocks: dict[Any, Array]
    constant: Array

    @property
    def varies(self) -> bool:
        """Whether the entries differ in their slopes."""
        return any(len(block) > 1 for block in self.blocks.values())

    def map(self, function: Callable[[Array], Array], rows: int | None = None) -> "Affine":
        """Apply a linear function of matrices, first spelling out single rows if `rows` is set."""

        def apply(block: Array) -> Array:
            full = rows is None or len(block) == rows
            return function(block if full else np.repeat(block, rows or 1, axis=0))

        blocks = {variable: apply(block) for variable, block in self.blocks.items()}
        return Affine(blocks, apply(self.constant[:, None])[:, 0])

    def times(self, factor: Any) -> "Affine":
        """Scale by a number, or each entry by its own."""
        column = np.asarray(factor).reshape(-1, 1)
        blocks = {variable: column * block for variable, block in self.blocks.items()}
        return Affine(blocks, column[:, 0] * self.constant)

    def __add__(self, other: "Affine") -> "Affine":
        both = {v: self.blocks[v] + block for v, block in other.blocks.items() if v in self.blocks}
        return Affine(self.blocks | other.blocks | both, self.constant + other.constant)


def auxiliary() -> Affine:
    """A new scalar variable."""
    return Affine({Auxiliary(): np.ones((1, 1))}, np.zeros(1))


def decline(what: str) -> UnsupportedError:
    """The error for a model that this solver cannot read."""
    return UnsupportedError(f'the structured solvers do not take {what}; use method="auto"')


def is_linear(expression: cp.Expression) -> bool:
    """`is_affine` for part of a convex problem, without CVXPY's scan of the data for signs."""
    if isinstance(expression, atoms.AffAtom):
        return all(map(is_linear, expression.args))
    return not expression.args or not expression.variables()


def numbers(expression: cp.Expression) -> Array:
    """The dense value of a constant expression; one number if it only repeats that."""
    promoted = isinstance(expression, atoms.Promote)
    return _densified((expression.args[0] if promoted else expression).value)


def _densified(value: Any) -> Array:
    if sp.issparse(value):
        if np.prod(value.shape) > MAX_DENSIFIED:
            raise decline("a large sparse matrix with this loss, set or constraint")
        return value.toarray()
    return np.asarray(value, dtype=float)


def read_affine(expression: cp.Expression) -> Affine:
    """The coefficients of an affine expression."""
    if isinstance(expression, cp.Variable):
        if expression.size > MAX_VARIABLES:
            raise decline(f"more than {MAX_VARIABLES} variables")
        return Affine({expression: np.eye(expression.size)}, np.zeros(1))
    if expression.is_constant():
        return Affine({}, numbers(expression).ravel())
    arguments = expression.args
    aligned = all(a.shape == expression.shape or a.size == 1 for a in arguments)
    if isinstance(expression, atoms.Promote):
        return read_affine(arguments[0])
    if isinstance(expression, atoms.AddExpression) and aligned:
        return sum(map(read_affine, arguments[1:]), read_affine(arguments[0]))
    if aligned and (scaled := scaling(expression)):
        return read_affine(scaled[1]).times(scaled[0])
    if product := matrix_product(expression):
        return read_product(*product)
    if isinstance(expression, atoms.Sum) and expression.size == 1:
        return read_affine(arguments[0]).map(lambda b: b.sum(0, keepdims=True), arguments[0].size)
    return _by_columns(expression)


def read_product(matrix: Matrix, vector: cp.Expression) -> Affine:
    """The coefficients of `matrix @ vector`."""
    matrix = _densified(matrix)
    if isinstance(vector, cp.Variable) and vector.size <= MAX_VARIABLES:
        return Affine({vector: matrix}, np.zeros(1))
    return read_affine(vector).map(matrix.__matmul__, vector.size)


def scaling(expression: cp.Expression) -> tuple[Array, cp.Expression] | None:
    """The factors and the operand, if an expression multiplies something by constants."""
    first, last = expression.args[0], expression.args[-1]
    if isinstance(expression, atoms.NegExpression):
        return np.array(-1.0), first
    if isinstance(expression, atoms.DivExpression):
        return 1 / numbers(last), first
    if isinstance(expression, cp.multiply):
        return (numbers(first), last) if first.is_constant() else (numbers(last), first)
    return None


def matrix_product(expression: cp.Expression) -> tuple[Matrix, cp.Expression] | None:
    """The matrix and the vector, if an expression is `matrix @ vector` or `vector @ matrix.T`."""
    if type(expression) is not atoms.MulExpression:
        return None
    left, right = expression.args
    if left.is_constant() and right.ndim == 1 and left.ndim <= 2:
        return _two_dimensional(left.value), right
    if right.is_constant() and left.ndim == 1 and right.ndim <= 2:
        return _two_dimensional(right.value.T), left
    return None


def _two_dimensional(value: Any) -> Matrix:
    return value if value.ndim == 2 else dense(value)[None]


def _by_columns(atom: Any) -> Affine:
    """Any other affine atom: run it on the constant part, then on each variable's column."""
    if not isinstance(atom, atoms.AffAtom) or atom.is_complex():
        raise decline(type(atom).__name__)
    parts = [read_affine(a).map(np.asarray, a.size) for a in atom.args]
    variables = {variable: None for part in parts for variable in part.blocks}
    if atom.size * sum(variable.size for variable in variables) > MAX_DENSIFIED:
        raise decline("so large a dense model")

    def run(column: Callable[[Affine], Any]) -> Array:
        inputs = [column(part) if part.blocks else part.constant for part in parts]
        result = atom.numeric([x.reshape(a.shape) for x, a in zip(inputs, atom.args)])
        return np.ravel(dense(result))

    base = run(lambda part: 0 * part.constant)

    def block(v: cp.Variable) -> Array:
        def column(k: int) -> Array:
            return run(lambda p: p.blocks[v][:, k] if v in p.blocks else 0 * p.constant) - base

        return np.column_stack([column(k) for k in range(v.size)])

    return Affine({v: block(v) for v in variables}, run(lambda part: part.constant))
