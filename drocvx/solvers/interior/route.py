"""From a CVXPY problem to attempts, by the interior-point method."""

from collections.abc import Iterator

import cvxpy as cp
import numpy as np

from drocvx.solvers.attempt import Attempt, Route
from drocvx.solvers.interior.bound import Multipliers, dual_bound
from drocvx.solvers.interior.coordinates import Coordinates
from drocvx.solvers.interior.path import checkpoints
from drocvx.solvers.interior.program import Layout
from drocvx.solvers.interior.reader import Reader
from drocvx.solvers.interior.start import starting_point
from drocvx.validation import Array

_ROUTE = Route("structured", "interior point")
_EVIDENCE = "weak duality, at the adversary's weights and moves, checked for feasibility in NumPy"


def interior_route(problem: cp.Problem, tol: float) -> Iterator[Attempt]:
    """Attempts at successive accurate iterates. Raises `UnsupportedError` on other models."""
    reader, variables = Reader(problem), problem.variables()
    layout = Layout(reader, variables)
    coordinates = Coordinates(layout.program(), layout.equations)
    program = coordinates.program
    normals = layout.equations[0] @ coordinates.basis[:, : program.pinned]
    every_dual_is_wanted = any(s.origin is not None for s in reader.objective.summands)
    # A start that is too near the boundary stalls.
    for caution, screen in [(1, not every_dual_is_wanted), (1e6, False)]:
        start = starting_point(program, coordinates.probe, caution)
        for system, factored in checkpoints(program, start, tol, screen):
            lower, multipliers, gradient = dual_bound(system, factored)
            x = coordinates.origin + coordinates.basis @ system.at.x
            decision = {v: x[layout.columns[v]].reshape(v.shape) for v in variables}
            duals = {}
            if problem.constraints and np.isfinite(gradient).all():
                equations = np.linalg.lstsq(normals.T, -gradient[: program.pinned])[0]
                duals = _duals(reader, multipliers, equations)
            yield Attempt(_ROUTE, decision, lower, _EVIDENCE, duals)


def _duals(reader: Reader, multipliers: Multipliers, equations: Array) -> dict[int, Array]:
    """The multipliers of the user's constraints, by id."""
    duals = {}
    for functions, values in [
        (reader.inequalities, multipliers.nu[1:]),
        (reader.equations, equations),
    ]:
        parts = np.split(values, np.cumsum([function.size for function in functions], dtype=int))
        for function, part in zip(functions, parts):
            if function.origin is not None:
                duals[function.origin.id] = part.reshape(function.origin.shape)[()]
    for summand, masses in zip(reader.objective.summands, multipliers.masses):
        if summand.origin is not None:
            duals[summand.origin.id] = masses.sum(axis=0).reshape(summand.origin.shape)
    return duals
