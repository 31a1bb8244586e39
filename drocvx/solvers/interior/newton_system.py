"""The Newton equations at one iterate, reduced to a single dense system in x."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrs

from drocvx.solvers.cholesky import upper_factor
from drocvx.solvers.interior.program import Program
from drocvx.solvers.interior.samples import Samples
from drocvx.validation import Array

_ONE = np.ones(1)


class Iterate(NamedTuple):
    """x, then the slack and the mass of each constraint and of each piece of each sample."""

    x: Array
    z: Array
    pi: Array


class NewtonSystem:
    """Evaluates the program at an iterate; after `factor`, gives directions."""

    def __init__(self, program: Program, at: Iterate) -> None:
        self.program, self.at = program, at
        (self.slack, *slacks), (own, *masses) = program.split(at.z), program.split(at.pi)
        self.nu = np.concatenate([_ONE, own])  # the objective comes first
        self.affine = program.slopes.dot(at.x) + program.offsets
        self.terms: list[Samples] = []
        self.value = self.affine[0]  # the objective, with each maximum of pieces at its level
        for term, z, pi in zip(program.terms, slacks, masses):
            nu, price = self.nu[term.owner], self.slack[term.price - 1] if term.ball else 0.0
            if not (term.ball or term.cap):  # undo the drift of masses that must add up
                pi *= (nu * term.weights if term.owner else term.weights) / term.add_pieces(pi)
            self.terms.append(samples := Samples(term, at.x, z, pi, nu, price))
            self.value += 0 if term.owner else samples.value
        self.gap = at.pi.dot(at.z)

    def factor(self) -> bool:
        """Build the reduced Hessian and take its Cholesky factor, if it has one."""
        hessian = reduce(np.add, [samples.hessian() for samples in self.terms])
        self.borders, give = self.program.slopes[1:].copy(), self.slack / self.nu[1:]
        for samples in self.terms:
            if owner := samples.term.owner:
                border, yielding = samples.border()
                self.borders[owner - 1] += border
                give[owner - 1] += yielding
        self.stiffness = 1 / give
        if len(give):
            hessian += (self.borders.T * self.stiffness).dot(self.borders)
        diagonal = hessian.reshape(-1)[:: len(hessian) + 1]
        diagonal[diagonal == 0] = np.inf  # a variable that appears nowhere stays where it is
        diagonal[: self.program.pinned] = np.inf
        for shift in (1e-15, 1e-13, 1e-10, 1e-6):  # for directions that nothing constrains
            diagonal *= 1 + shift
            self.cholesky = upper_factor(hessian)
            if self.cholesky is not None:
                return True
        return False

    def direction(self, relief: Array) -> tuple[Array, Array]:
        """The steps of x and pi that meet every equation and add `pi * relief` to each `pi * z`."""
        own, *pushes = self.program.split(relief)
        gradient, values = self.nu.dot(self.program.slopes), self.affine.copy()
        for k, samples in enumerate(self.terms):
            pushes[k] = samples.residual + pushes[k]
            pull, value = samples.right_side(pushes[k])
            gradient += pull
            values[samples.term.owner] += value
        return self.complete(gradient, values[1:] + self.slack + own, pushes)

    def complete(self, gradient: Array, excess: Array, pushes: list) -> tuple[Array, Array]:
        """The steps of x and of the masses that cancel a gradient and the constraints' excess."""
        dx = -dpotrs(self.cholesky, gradient + (self.stiffness * excess).dot(self.borders))[0]
        steps = [dnu := self.stiffness * (self.borders.dot(dx) + excess)]
        for samples, push in zip(self.terms, pushes):
            owner = samples.term.owner
            steps.append(samples.step(push, dx, dnu[owner - 1] if owner else 0.0).ravel())
        return dx, np.concatenate(steps)
