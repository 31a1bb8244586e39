"""Follow the central path with predictor and corrector steps."""

from collections.abc import Iterator

import numpy as np

from drocvx.progress import progress
from drocvx.solvers.interior.newton_system import Iterate, NewtonSystem
from drocvx.solvers.interior.program import Program
from drocvx.solvers.interior.screening import screened
from drocvx.validation import Array

_ITERATIONS = 120
_CHECKS = 5  # accurate iterates that may fail to certify before the method gives up
_STALLS = 6  # tiny steps in a row, likewise


def checkpoints(
    program: Program, start: Iterate, tol: float, screen: bool
) -> Iterator[NewtonSystem]:
    """Each factored iterate that looks accurate enough to try for a certificate."""
    first = NewtonSystem(program, start)
    first_gap, runaway = first.gap, first.value - 1e10 * first.gap  # as if unbounded
    linear = not any(term.profile or term.ball for term in program.terms)

    def follow(
        system: NewtonSystem, shares: Array, infeasibility: float, screen: bool
    ) -> Iterator[NewtonSystem]:
        error, checks, stalls = 0.0, 0, 0
        for _ in range(_ITERATIONS):
            gap, size = system.gap, abs(system.value)
            sound = 1e-40 * first_gap < gap + error < np.inf and system.value > runaway
            if not (sound and system.factor()):
                return
            accurate = gap + error <= tol / 100 * size and infeasibility <= 1e-6
            if accurate or size <= 100 * gap <= 1e-7 * first_gap:  # or the optimum may be zero
                yield system
            if (checks := checks + accurate) == _CHECKS or stalls == _STALLS:
                return
            least = min(gap, max(error / 10, tol / 3000 * size))
            step, primal, dual = _corrected_step(system, shares, least, linear)
            for _ in range(30):
                trial = _moved(system, step, primal, dual)
                error, expected = _surprise(system, trial, primal)
                if error <= min(expected, size) + gap:
                    break
                primal, dual = primal / 2, dual / 2
            infeasibility *= 1 - min(primal, dual)
            stalls = stalls + 1 if max(primal, dual) < 0.02 else 0
            bar.update()
            worth_screening = screen and 1e-5 * size < gap < 0.3 * size
            if worth_screening and (smaller := screened(system, trial, shares)):
                yield from follow(*smaller, infeasibility, screen)
                screen = False  # that was no proof, so the wrong samples were set aside
            system = trial

    with progress("interior point") as bar:
        shares = start.pi * start.z / first_gap  # the path runs through the starting point
        yield from follow(first, shares, 1.0, screen)


def _corrected_step(
    system: NewtonSystem, shares: Array, least: float, linear: bool
) -> tuple[Iterate, float, float]:
    """Mehrotra's step and its lengths: see how far the gap could fall, then aim there.

    Changes are relative, so that `dz/z + dpi/pi` is the change asked of `pi * z`.
    """
    _, z, pi = system.at
    products, gap = pi * z, system.gap
    masses = system.direction(-z)[1] / pi
    primal, dual = _longest(-1 - masses[masses.argmax()], masses[masses.argmin()], 1.0, linear)
    second_order = masses * (1 + masses)
    reached = (1 - primal) * gap + (dual - primal) * products.dot(masses)
    reached -= primal * dual * products.dot(second_order)
    target = max(gap * min(reached / gap, 1) ** 3, least)
    if min(primal, dual) < 0.02:  # too wild a guess to learn from
        second_order *= primal * dual
    else:  # a change of many times a mass is never taken whole, so it counts for less
        second_order /= 1 + 0.2 * np.sqrt(np.abs(second_order))
    asked = target * shares / products + second_order - 1
    dx, dpi = system.direction(asked * z)
    masses = dpi / pi
    slacks = asked - masses
    fraction = 1 - min(max(target / gap, 1e-4), 5e-3)
    lengths = _longest(slacks[slacks.argmin()], masses[masses.argmin()], fraction, linear)
    return Iterate(dx, slacks * z, dpi), *lengths


def _longest(slack: float, mass: float, fraction: float, linear: bool) -> tuple[float, float]:
    """A fraction of the way to where a slack or a mass reaches zero, given the steepest relative
    fall of each; at most a full step. Only in a linear program can the two lengths differ."""
    primal, dual = fraction / max(-slack, fraction), fraction / max(-mass, fraction)
    return (primal, dual) if linear else (min(primal, dual), min(primal, dual))


def _moved(system: NewtonSystem, step: Iterate, primal: float, dual: float) -> NewtonSystem:
    x, z, pi = system.at
    moved = Iterate(x + primal * step.x, z + primal * step.z, pi + dual * step.pi)
    return NewtonSystem(system.program, moved)


def _surprise(before: NewtonSystem, after: NewtonSystem, length: float) -> tuple[float, float]:
    """How far the curved pieces left their tangents in a step, and how far they were meant to."""
    error = expected = 0.0
    for old, new in zip(before.terms, after.terms):
        if old.term.profile:
            error += np.vdot(new.pi, np.abs(new.heights - old.heights - length * old.rise))
            expected += 0.9 * length * np.vdot(old.bend, old.du**2)
    return error, expected
