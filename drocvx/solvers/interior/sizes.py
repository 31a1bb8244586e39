"""How large the numbers in a program are, judged by what a typical step changes."""

import numpy as np

from drocvx.solvers.interior.program import Program
from drocvx.validation import Array


def typical_sizes(
    program: Program, probe: Array, heights: list[Array]
) -> tuple[Array, list[float]]:
    """The size of each function, and of one sample of each term, given its heights at zero."""
    probe = probe * _reach(program, probe)
    for _ in range(3):
        sizes, spans = _sizes(program, probe, heights)
        if not _size_other_variables(program, probe, sizes, spans):
            break
    return sizes, spans


def _reach(program: Program, probe: Array) -> float:
    """How many such steps it takes to meet the constraint that is most broken."""
    if len(program.offsets) == 1:
        return 1.0
    changes = np.abs(program.slopes[1:]).dot(np.abs(probe))
    steps = np.divide(program.offsets[1:], changes, out=0 * changes, where=changes > 0)
    return max(steps.max(), 1.0)


def _sizes(program: Program, probe: Array, heights: list[Array]) -> tuple[Array, list[float]]:
    sizes = np.abs(program.offsets) + np.abs(program.slopes).dot(np.abs(probe))
    sizes[0] -= abs(program.offsets[0])
    if program.norm:
        slopes, offsets = program.norm
        sizes[0] += np.linalg.norm(offsets) + np.linalg.norm(slopes.dot(probe))
    spans = []
    for term, here in zip(program.terms, heights):
        there = term.pieces(term.channels(probe))[0]
        total = term.weights.dot(np.abs(here.max(axis=0)) + np.abs(there - here).max(axis=0))
        sizes[term.owner] += total
        spans.append(total / term.weights.sum())
    return sizes, spans


def _size_other_variables(program: Program, probe: Array, sizes: Array, spans: list[float]) -> bool:
    """A variable that the data do not touch is as large as what it has to balance."""
    unknown = np.flatnonzero(probe[: program.decisions] == 0)[program.pinned :]
    if not len(unknown):
        return False
    rows = [
        program.slopes[1:],
        *(term.linear[:, len(term.designs) :] @ term.shared for term in program.terms),
    ]
    against = [
        sizes[1:],
        *(np.full(term.shape[0], span) for term, span in zip(program.terms, spans)),
    ]
    slopes, balanced = np.abs(np.vstack(rows)[:, unknown]), np.hstack(against)[:, None]
    ratios = np.where(slopes * balanced > 0, balanced / slopes, np.inf).min(axis=0, initial=np.inf)
    probe[unknown] = np.where(np.isfinite(ratios), ratios, 0)
    return bool(probe[unknown].any())
