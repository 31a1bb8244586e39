"""A lower bound by weak duality, at multipliers that are checked to be feasible."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from drocvx.solvers.interior.length import shortened
from drocvx.solvers.interior.newton_system import NewtonSystem
from drocvx.validation import Array

_ROUNDING = 1e-12  # the share of its terms that a sum may miss zero by
_REACH = 10  # what is left is charged over this multiple of x
_PROJECTIONS = 6


@dataclass(frozen=True, eq=False)
class Multipliers:
    """One for each function; and for each term, its masses and its forces on the channels."""

    nu: Array
    masses: list[Array]
    slopes: list[Array]  # mass times slope, for each curved piece
    forces: list[Array]
    move: Any  # for the program's norm


def dual_bound(system: NewtonSystem, factored: NewtonSystem) -> tuple[float, Multipliers, Array]:
    """Project the iterate's multipliers so that x drops out of the Lagrangian, and evaluate it.

    A curved piece is replaced by its affine minorant `slope * u - h*(slope)`. What is left is
    constant in x, so it bounds the minimum. The projection uses the equations of an earlier,
    `factored` iterate. The bound is minus infinity if the projection leaves
    a mass negative, a slope outside the domain of h*, or the weights outside their ball.
    The Lagrangian's gradient comes last: it is zero but in the pinned columns.
    """
    program, pi, move = system.program, system.at.pi, system.length and system.length.move
    slopes = [s.pi[: len(s.u)] * (s.slope if s.term.profile else 0) for s in system.terms]
    gross: Any = None
    for remaining in reversed(range(_PROJECTIONS)):
        multipliers = _admissible(system, pi, slopes, move)
        gradient = _gradient(system, multipliers)
        gross = _gross(system, multipliers) if gross is None else gross
        missed = np.abs(gradient) > _ROUNDING * gross * (1 if remaining else 100)
        if not missed[program.pinned :].any():
            charge = _REACH * np.abs(gradient) @ np.abs(system.at.x)
            return _lagrangian(system, multipliers) - charge, multipliers, gradient
        pi = np.concatenate([multipliers.nu[1:], *map(np.ravel, multipliers.masses)])
        dx, change = factored.complete(gradient, 0 * system.slack, [0.0] * len(system.terms))
        move = factored.length and multipliers.move + factored.length.turn(dx)
        pi, slopes = pi + change, multipliers.slopes
        for k, (s, part) in enumerate(zip(factored.terms, program.split(change)[1:])):
            if s.term.profile:
                slopes[k] = slopes[k] + part[: len(s.u)] * s.slope + s.bend * s.du
    return -math.inf, multipliers, gradient


def _admissible(system: NewtonSystem, pi: Array, slopes: list[Array], move: Any) -> Multipliers:
    """Force every condition except stationarity, which `dual_bound` then tests."""
    signs = np.sign(system.at.z)
    own, *masses = system.program.split(signs * np.maximum(signs * pi, 1e-100))
    nu, slopes = np.concatenate([[1.0], own]), list(slopes)
    for k, term in enumerate(system.program.terms):
        nominal, total = nu[term.owner] * term.weights, masses[k].sum(axis=0)
        if term.ball:
            # The price is not negative, so it drops out if the budget is kept. By convexity, any
            # overspending is cured by moving the ratios that much nearer to where f is zero.
            spent = term.weights @ term.ball.f(total / nominal)
            if spent > term.ball.radius:
                kept = term.ball.radius / spent
                centre = term.level is not None  # one for a divergence, zero for a norm
                masses[k] *= kept + (1 - kept) * centre * nominal / total
                spent = term.weights @ term.ball.f(masses[k].sum(axis=0) / nominal)
            nu[term.price] = nu[term.owner] * max(term.ball.radius - spent, 0)
        elif term.free:
            masses[k][:-1] *= (nominal - masses[k][-1]) / masses[k][:-1].sum(axis=0)
        elif not term.cap:
            masses[k] *= nominal / total
        if term.profile:
            weight = masses[k][: len(term.gain)] * term.gain
            slopes[k] = np.clip(slopes[k], *(weight * end for end in term.profile.slopes))
    forces = [s.forces(*pair) for s, *pair in zip(system.terms, masses, slopes)]
    return Multipliers(nu, masses, slopes, forces, system.length and shortened(move))


def _gradient(system: NewtonSystem, multipliers: Multipliers) -> Array:
    """The Lagrangian's gradient in x."""
    nu = multipliers.nu
    gradient = nu.dot(system.program.slopes)
    if system.length:
        gradient += multipliers.move.dot(system.length.slopes)
    for term, masses, forces in zip(system.program.terms, multipliers.masses, multipliers.forces):
        gradient += term.pull(forces)
        if term.ball:
            ratio = term.add_pieces(masses) / (nu[term.owner] * term.weights)
            gradient -= nu[term.owner] * term.weights.dot(term.ball.f(ratio)) * term.shared[-1]
    return gradient


def _gross(system: NewtonSystem, multipliers: Multipliers) -> Array:
    """The size of the terms that cancel in that gradient."""
    nu = multipliers.nu
    gross = nu.dot(np.abs(system.program.slopes))
    if system.length:
        gross += np.abs(multipliers.move).dot(np.abs(system.length.slopes))
    for term, masses, curved in zip(system.program.terms, multipliers.masses, multipliers.slopes):
        sizes = np.abs(masses.dot(term.ones)).dot(np.abs(term.linear))
        sizes += np.abs(curved).dot(term.ones).dot(np.abs(term.inner))
        gross += sizes.dot(np.vstack([*term.design_sizes, np.abs(term.shared)]))
        if term.ball:
            gross += nu[term.owner] * math.sqrt(term.ball.radius) * term.shared[-1]
    return gross


def _lagrangian(system: NewtonSystem, multipliers: Multipliers) -> float:
    """At the current x with every price zero; any other x would give the same."""
    program, x = system.program, system.at.x.copy()
    x[len(x) - program.prices :] = 0
    total = multipliers.nu @ (program.slopes @ x + program.offsets)
    if system.length:
        total += multipliers.move.dot(system.length.vector)
    for s, masses, slopes in zip(system.terms, multipliers.masses, multipliers.slopes):
        term = s.term
        total += np.vdot(masses, s.heights)
        if term.profile:
            weight = masses[: len(s.u)] * term.gain
            slope = np.clip(slopes / weight, *term.profile.slopes)
            minorant = slope * s.u - term.profile.conjugate(slope)
            total += np.vdot(weight, minorant - term.profile.value(s.u))
    return float(total) if math.isfinite(total) else -math.inf
