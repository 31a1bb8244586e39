"""The Newton equations at one iterate, reduced to a single dense system in x."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrs

from drocvx.solvers.cholesky import upper_factor
from drocvx.solvers.interior.length import Length
from drocvx.solvers.interior.program import Program
from drocvx.solvers.interior.samples import Samples
from drocvx.validation import Array

_ONE = np.ones(1)


class Iterate(NamedTuple):
    """x, then the slack and the mass of each constraint and of each piece of each sample."""

    x: Array
    z: Array
    pi: Array
    move: Any = None  # for the program's norm, if it has one


class NewtonSystem:
    """Evaluates the program at an iterate; after `factor`, gives directions.

    On small data a step costs what its NumPy calls do, so absent constraints make none.
    """

    def __init__(self, program: Program, at: Iterate) -> None:
        self.program, self.at = program, at
        (self.slack, *slacks), (own, *masses) = program.split(at.z), program.split(at.pi)
        self.nu = np.concatenate([_ONE, own]) if len(own) else _ONE  # the objective comes first
        values = program.slopes.dot(at.x) + program.offsets
        self.terms: list[Samples] = []
        for term, z, pi in zip(program.terms, slacks, masses):
            nu, price = self.nu[term.owner], self.slack[term.price - 1] if term.ball else 0.0
            if not (term.ball or term.cap):  # undo the drift of masses that must add up
                pi *= (nu * term.weights if term.owner else term.weights) / term.add_pieces(pi)
            self.terms.append(samples := Samples(term, at.x, z, pi, nu, price))
            values[term.owner] += samples.value
        self.value, self.values = values[0], values[1:]  # with each maximum of pieces at its level
        self.gap = at.pi.dot(at.z)
        self.length = program.norm and Length(*program.norm, at.x, at.move, self.gap / 100)
        self.value += self.length.value if self.length else 0

    def factor(self) -> bool:
        """Build the reduced Hessian and take its Cholesky factor, if it has one."""
        hessian = reduce(np.add, [samples.hessian() for samples in self.terms])
        self.gradient = self.nu.dot(self.program.slopes)
        if self.length:
            gradient, curvature = self.length.derivatives()
            self.gradient += gradient
            hessian += curvature
        if len(self.slack):
            self.borders, give = self.program.slopes[1:].copy(), self.slack / self.nu[1:]
            for samples in self.terms:
                if owner := samples.term.owner:
                    border, yielding = samples.border()
                    self.borders[owner - 1] += border
                    give[owner - 1] += yielding
            self.responses, self.give = self.borders.T / give, give
            hessian += self.responses.dot(self.borders)
        diagonal = hessian.ravel()[:: len(hessian) + 1]
        diagonal[: self.program.pinned] = np.inf
        for shift in (1e-15, 1e-13, 1e-10, 1e-6):  # for directions that nothing constrains
            diagonal *= 1 + shift
            self.cholesky = upper_factor(hessian)
            if self.cholesky is not None:
                return True
            diagonal[diagonal == 0] = np.inf  # a variable that appears nowhere stays where it is
        return False

    def direction(self, relief: Array) -> tuple[Array, Array]:
        """The steps of x and pi that meet every equation and add `pi * relief` to each `pi * z`."""
        excess, *pushes = self.program.split(relief)
        if len(excess):
            excess = excess + self.values + self.slack
        gradient = self.gradient
        for k, samples in enumerate(self.terms):
            pushes[k] = samples.residual + pushes[k]
            pull, mean = samples.right_side(pushes[k])
            gradient = gradient + pull
            if owner := samples.term.owner:
                excess[owner - 1] += samples.share.dot(mean)
        return self.complete(gradient, excess, pushes)

    def complete(self, gradient: Array, excess: Array, pushes: list) -> tuple[Array, Array]:
        """The steps of x and of the masses that cancel a gradient and the constraints' excess."""
        if len(excess):
            gradient = gradient + self.responses.dot(excess)
        dx = -dpotrs(self.cholesky, gradient)[0]
        steps = [(self.borders.dot(dx) + excess) / self.give] if len(excess) else []
        for samples, push in zip(self.terms, pushes):
            owner = samples.term.owner
            steps.append(samples.step(push, dx, steps[0][owner - 1] if owner else 0.0).ravel())
        return dx, np.concatenate(steps) if len(steps) > 1 else steps[0]
