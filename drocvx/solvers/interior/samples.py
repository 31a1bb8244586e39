"""The optimality conditions of one term, linearised, with each sample's unknowns eliminated.

Sample i has a level s. Each piece has a slack `z = s - height` and a mass `pi`, both positive or,
for a ceiling, both negative, with `pi * z` driven to zero. The masses add up to q, the adversary's
weight on the sample, and nu is the multiplier of the function that owns the term. One more
equation closes the system:

    sum:   q = nu * p          cap:   s = 0          ball:   s = price * f'(q / (nu * p))

After linearising, all three read `dq = softness * (d mean height - f' * d price) + share * dnu`,
where the mean is over the pieces, weighted by their stiffness `pi / z`.
"""

from typing import Any

import numpy as np

from drocvx.solvers.interior.hessian import TermHessian
from drocvx.solvers.interior.term import Term
from drocvx.validation import Array


class Samples:
    """One term at one iterate.

    Attributes:
        value: What the term adds to its owner.
        residual: `height + z - s`, which the step has to cancel.
    """

    def __init__(self, term: Term, x: Array, z: Array, pi: Array, nu: float, price: float) -> None:
        self.term, self.z, self.pi, self.nu, p = term, z, pi, nu, term.weights
        self.heights, self.u = term.pieces(term.channels(x))
        if term.profile:
            self.slope = term.gain * term.profile.slope(self.u)
        self.stiffness = pi / z
        self.total = term.add_pieces(self.stiffness)
        self.mix = self.stiffness / self.total
        self.residual = self.heights + z
        self.softness: Any = None
        if term.ball:
            nominal = nu * p if term.owner else p
            ratio = term.add_pieces(pi) / nominal
            self.marginal, self.spent = term.ball.slope(ratio), p.dot(term.ball.f(ratio))
            level, give = price * self.marginal, price * term.ball.curvature(ratio) / nominal
            self.yielding = 1 / (1 + give * self.total)  # the share of a push that moves q
            self.softness = self.yielding * self.total
            self.follow = self.softness * give  # and the share that moves s
            self.weights = ratio * p
            self.share = self.follow * self.weights
            self.value = self.weights.dot(level) - price * self.spent
            self.residual -= level
        elif term.cap:
            self.softness, self.value = self.total, 0.0
            self.weights = self.share = np.zeros(len(p))
        else:
            level, self.weights, self.share = term.add_pieces(self.mix * self.residual), p, p
            self.value = p.dot(level)
            self.residual -= level

    def hessian(self) -> Array:
        """The curvature in x that is left once the samples' unknowns are eliminated.

        Its main part is the variance of the pieces' gradients, written as a sum of squares
        because the stiffnesses span twenty orders of magnitude.
        """
        term, pairs = self.term, self.term.pairs
        strengths = self.stiffness.take(pairs.first, axis=0) * self.mix.take(pairs.second, axis=0)
        if not term.profile:
            curvature = TermHessian(term, strengths)
        else:
            bend = term.gain * term.profile.curvature(self.u)
            if term.profile.slopes[1] < np.inf:  # flat far out, so add what a barrier would
                bend += 0.01 * self.z[: len(self.u)] / (1 + self.u * self.u)
            self.bend = self.pi[: len(self.u)] * bend
            curvature = TermHessian(term, np.concatenate([self.bend, strengths[pairs.curved :]]))
            for contrast, strength in zip(pairs.contrasts(self.slope), strengths):
                curvature.add(contrast, strength)
        if self.softness is not None:
            mean = self.forces(self.mix)
            if term.ball:
                mean[-1] = -self.marginal
            curvature.add(mean, self.softness)
        return curvature.in_x()

    def border(self) -> tuple[Array, float]:
        """How the owner's value responds to x, and how it gives way to its own multiplier."""
        forces = self.forces(self.mix * self.share)
        if self.term.ball:
            forces[-1, 0] = (self.weights - self.share).dot(self.marginal) - self.spent
        return self.term.pull(forces), self.share.dot(self.weights / self.total)

    def right_side(self, push: Array) -> tuple[Array, Array]:
        """The term's gradient once its masses have answered to `push`, and the mean push."""
        masses, mean = self._answer(push, 0.0, 0.0)
        masses += self.pi
        forces = self.forces(masses)
        if self.term.ball:
            forces[-1, 0] = -self.nu * self.spent - self.marginal.dot(self.softness * mean)
        return self.term.pull(forces), mean

    def step(self, push: Array, dx: Array, dnu: float) -> Array:
        """The change of the masses. Keeps `du` and `rise`, the changes of `u` and `heights`."""
        term = self.term
        channels = term.channels(dx)
        self.rise = term.linear.dot(channels)
        if term.profile:
            self.du = term.inner.dot(channels)
            self.rise[: len(self.u)] += self.slope * self.du
        return self._answer(push + self.rise, channels[-1, 0] if term.ball else 0.0, dnu)[0]

    def forces(self, masses: Array, slopes: Array | None = None) -> Array:
        """The gradient of `sum(masses * heights)` in the channels; `slopes` overrides that in u."""
        forces = self.term.linear.T.dot(masses)
        if self.term.profile:
            curved = masses[: len(self.u)] * self.slope if slopes is None else slopes
            forces += self.term.inner.T.dot(curved)
        return forces

    def _answer(self, push: Array, dprice: float, dnu: float) -> tuple[Array, Array]:
        """The change of the masses, and the mean push."""
        if self.term.cap:
            return self.stiffness * push, self.share
        ds = mean = self.term.add_pieces(self.mix * push)
        if self.term.ball:
            ds = self.follow * mean
            if dprice:
                ds += self.yielding * (dprice * self.marginal)
        change = push - ds
        change *= self.stiffness
        if dnu:
            change += self.mix * (dnu * self.share)
        return change, mean
