"""A cone program in matrix form, and what its multipliers prove."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from drocvx.validation import Array

DENSE_ENTRIES = 20_000_000  # above this, the decision's columns are not treated as one dense block
_FEW = 10  # entries in a column
_MARGIN = 5.0  # how many times over a residual is charged to the bound


@dataclass(frozen=True, eq=False)
class Point:
    """A solver's claim. With "infeasible", z is a Farkas ray; with "unbounded", x is a ray."""

    status: str  # "solved", "infeasible" or "unbounded"; none of them is trusted
    x: Array
    z: Array
    bound: float | None = None  # from a search over integers, which has no multipliers


@dataclass(frozen=True, eq=False)
class Program:
    """`min c @ x` with `b - A @ x` in a product of cones, in Clarabel's row order.

    Attributes:
        cones: CVXPY's counts and sizes: zero, nonneg, soc, psd, exp, p3d, pnd.
        row_block: For each row, the constraint it belongs to.
        column_block: For each column, the variable it belongs to.
        decision: The columns of the user's continuous variables.
        integer: The columns that must be whole numbers.
    """

    c: Array
    A: sp.csc_array
    b: Array
    cones: Any
    row_block: Array
    column_block: Array
    decision: Array
    integer: Array

    @property
    def linear_rows(self) -> int:
        """How many rows are plain equations or inequalities; they come first."""
        return self.cones.zero + self.cones.nonneg

    @cached_property
    def decision_block(self) -> tuple[Array, Array, Array] | None:
        """The decision's columns, the rows that they enter, and the dense matrix there.

        If that is too large, the columns with few entries are left out, such as a slack's.
        """
        counts = np.diff(self.A.indptr)[self.decision]
        for chosen in (self.decision, self.decision[counts > _FEW]):
            columns = self.A[:, chosen]
            rows = np.unique(columns.indices)
            entries = len(rows) * len(chosen)
            if 0 < entries <= DENSE_ENTRIES and entries * len(chosen) <= max(
                1e7, 2000 * columns.nnz
            ):
                return chosen, rows, columns.tocsr()[rows].toarray()
        return None

    def lower_bound(self, point: Point, feasibility: bool = False) -> float:
        """Weak duality at the multipliers z, less a charge for their not quite being feasible.

        For `feasibility` the cost is taken as zero, so a positive bound proves that no x exists.
        """
        z, x = point.z.copy(), self._horizon if feasibility else point.x
        inequalities = slice(self.cones.zero, self.linear_rows)
        z[inequalities] = z[inequalities].clip(0)
        cost = 0 * self.c if feasibility else self.c
        if not self._balance(z, cost):
            return -math.inf
        residual = self.A.T @ z + cost
        reach = np.maximum(np.abs(x), self.block_sizes(x))
        charge = np.abs(residual) @ reach
        if self.decision_block is not None:
            # The decision may be far from optimal along a direction that the data barely see. The
            # change of z that cancels the residual does not depend on the decision's basis.
            chosen, rows, columns = self.decision_block
            weights = _block_rms(z, self.row_block)[rows]
            change = _least_change(
                weights[:, None] * columns, residual[chosen], self._noise(z)[chosen]
            )
            sizes = np.abs(self.b) + abs(self.A) @ reach
            charge += np.abs(weights * change) @ _block_rms(sizes, self.row_block)[rows]
        bound = float(-self.b @ z - _MARGIN * charge)
        # The charge is an estimate, which can be trusted only for a run that has converged.
        converged = charge <= 1e-4 * (np.abs(self.b) @ np.abs(z) + np.abs(cost) @ reach) + 1e-9
        return bound if converged and math.isfinite(bound) else -math.inf

    def _balance(self, z: Array, cost: Array) -> bool:
        """Whether every cost on the decision is offset, however small. Where the solver has
        overlooked one, the multiplier of a bound on that variable is raised to offset it."""
        residual, terms = self.A.T @ z + cost, abs(self.A).T @ np.abs(z) + np.abs(cost)
        overlooked = (cost != 0) & (np.abs(residual) > 1e-2 * terms)
        for column in self.decision[overlooked[self.decision]]:
            entries = self.A[:, [column]]
            rows, slopes = entries.indices, entries.data
            usable = self._is_bound[rows] & (rows < self.linear_rows)
            usable &= (slopes * residual[column] < 0) | (rows < self.cones.zero)
            if not usable.any():
                return False
            z[rows[usable][0]] -= residual[column] / slopes[usable][0]
        return True

    @cached_property
    def _is_bound(self) -> Array:
        """Which rows have a single entry."""
        return np.diff(self.A.tocsr().indptr) == 1

    @cached_property
    def _horizon(self) -> Array:
        """Well beyond the furthest point that any one constraint asks for."""
        steepest = abs(self.A).max(axis=1).toarray().ravel()
        asked = np.where(np.arange(len(self.b)) < self.cones.zero, np.abs(self.b), -self.b)
        horizon = np.full(
            len(self.c), (asked / np.where(steepest > 0, steepest, np.inf)).max(initial=1)
        )
        whole = sp.coo_array(self.A[:, self.integer])  # these keep their units, however poor
        np.maximum.at(horizon, self.integer[whole.col], asked[whole.row] / np.abs(whole.data))
        return 1e3 * horizon

    def block_sizes(self, x: Array) -> Array:
        """For each entry of x, the root mean square of its variable."""
        return _block_rms(x, self.column_block)

    def _noise(self, z: Array) -> Array:
        return 1e-14 * (np.abs(self.c) + abs(self.A).T @ np.abs(z))


def _block_rms(values: Array, block: Array) -> Array:
    """For each entry, the root mean square of its block."""
    return np.sqrt(np.bincount(block, values**2) / np.maximum(np.bincount(block), 1))[block]


def _least_change(matrix: Array, target: Array, noise: Array) -> Array:
    """The shortest y with `matrix.T @ y = target` up to `noise`; infinite if there is none."""
    units = np.linalg.norm(matrix, axis=0)
    units[units == 0] = 1
    if not np.isfinite(units).all():
        return np.full(len(matrix), math.inf)
    target = np.where(np.abs(target) > noise, target, 0)
    y = np.linalg.lstsq(matrix.T / units[:, None], target / units, rcond=1e-13)[0]
    missed = np.abs(matrix.T @ y - target) > noise + 1e-2 * np.abs(target / units).max() * units
    return np.full_like(y, math.inf) if missed.any() else y
