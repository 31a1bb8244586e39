"""Change a cone program's units so that its numbers are near one, whatever the data's units."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from drocvx.solvers.conic.program import Program
from drocvx.validation import Array

_WORST_CONDITION = 1e3  # beyond this the decision is rotated, at the cost of sparsity
_HUGE = 1e3
_RANK_TOLERANCE = 1e-13


class Rescaled:
    """`program` in new units: `x = columns @ x_new`, `z = cost * rows * z_new`."""

    def __init__(self, original: Program, data_only: bool) -> None:
        self.original = original
        self.columns = sp.eye_array(len(original.c), format="csc")
        self.change(sp.diags_array(_column_units(original), format="csc"))
        if (rotation := _whitening(self.program, data_only)) is not None:
            self.change(rotation)

    def change(self, columns: sp.sparray) -> None:
        """Change the variables once more, then balance the rows and the cost."""
        self.columns = self.columns @ columns
        A, c = (self.original.A @ self.columns).tocsr(), self.columns.T @ self.original.c
        self.rows, self.cost = 1 / _row_units(self.original, A), float(np.abs(c).sum()) or 1.0
        A = sp.csc_array(sp.diags_array(self.rows) @ A)
        self.program = replace(self.original, c=c / self.cost, A=A, b=self.rows * self.original.b)

    def rests_on_rounding(self, z: Array) -> bool:
        """Whether multipliers are so large that the rounding errors of a rotation decide the bound.

        Those errors can split two constraints that say the same into two that bind.
        """
        gross = abs(self.original.A) @ (abs(self.columns) @ np.ones(len(self.original.c)))
        return bool(1e-16 * np.abs(self.rows * z) @ gross > 1e-5)

    def shrink(self, x: Array) -> bool:
        """Take larger units for the variables that turned out huge, if there are any."""
        sizes = self.program.block_sizes(x)
        sizes[self.program.integer] = 1
        if not _HUGE < sizes.max() < np.inf:
            return False
        self.change(sp.diags_array(np.maximum(sizes, 1), format="csc"))
        return True


def _column_units(program: Program) -> Array:
    """Fit a unit to each variable and each constraint, so that every block of [A b] is near 1.

    This is a least-squares problem in the logarithms. It has a unique answer only once b ties
    the units down, and that answer follows any change in the user's units exactly. Each entry
    of the decision counts as a variable, because features differ in scale.
    """
    group = program.column_block.copy()
    group[program.decision] = group.max() + 1 + np.arange(len(program.decision))
    anchor = group.max() + 1  # b, and the integers, cannot be rescaled
    group[program.integer] = anchor
    entries = sp.coo_array(sp.hstack([program.A, sp.csc_array(program.b[:, None])]))
    entries.eliminate_zeros()
    if not entries.nnz:
        return np.ones(len(group))
    keys = program.row_block[entries.row] * (anchor + 1) + np.append(group, anchor)[entries.col]
    blocks, member, counts = np.unique(keys, return_inverse=True, return_counts=True)
    constraint, variable = np.divmod(blocks, anchor + 1)
    counts = np.minimum(counts, np.bincount(program.row_block)[constraint])  # a long row is a sum
    sizes = np.bincount(member, np.abs(entries.data)) / counts
    weight, edge = counts**0.25, np.arange(len(blocks))
    incidence = sp.hstack([
        sp.coo_array((weight * (variable != anchor), (edge, variable)), (len(edge), anchor + 1)),
        sp.coo_array((weight, (edge, constraint))),
    ])  # fmt: skip
    logs = lsqr(incidence.tocsr(), -weight * np.log2(sizes), atol=1e-4, btol=1e-4)[0]
    return np.exp2(logs[group].round())


def _row_units(program: Program, A: sp.csr_array) -> Array:
    """The largest coefficient in each linear row, or in each constraint of another kind."""
    units = abs(A).max(axis=1).toarray().ravel()
    linear = np.arange(len(units)) < program.linear_rows
    largest = np.zeros(program.row_block.max(initial=0) + 1)
    np.maximum.at(largest, program.row_block, units)
    # A slack bound that is far away is scaled down too, or it would swamp the solver's tolerances.
    room = np.where(np.arange(len(units)) < program.cones.zero, 0, program.b)
    units = np.where(linear, np.maximum(units, room / _HUGE), largest[program.row_block])
    return np.where(units > 0, units, 1)


def _whitening(program: Program, data_only: bool) -> sp.csc_array | None:
    """Rotate nearly collinear features apart.

    A penalty or bound on the decision usually does that already. If it is too weak to, then
    `data_only` looks at nothing but the constraint that holds most of the data.
    """
    if program.decision_block is None:
        return None
    chosen, rows, block = program.decision_block
    owner = program.row_block[rows]
    fullest = np.bincount(owner, np.count_nonzero(block, axis=1)).argmax()
    leading = (owner == fullest) | (not data_only)
    used = np.flatnonzero(block[leading].any(axis=0))
    triangle = np.linalg.qr(block[np.ix_(leading, used)], mode="r")
    _, values, basis = np.linalg.svd(triangle)
    rank = (values > _RANK_TOLERANCE * values[0]).sum()
    if values[0] < _WORST_CONDITION * values[rank - 1]:
        return None
    stretch = np.ones(len(used))
    stretch[:rank] = values[0] / values[:rank]
    columns = chosen[used]
    rotation = sp.eye_array(len(program.c), format="lil")
    rotation[np.ix_(columns, columns)] = basis.T * stretch
    return rotation.tocsc()
