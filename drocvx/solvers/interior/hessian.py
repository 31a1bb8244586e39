"""A term's Hessian in x, from sums of squares in its channels."""

import numpy as np

from drocvx.solvers.interior.term import Term
from drocvx.validation import Array


class TermHessian:
    """A sum of `strength * outer(direction, direction)` at each sample.

    Attributes:
        rows: For each design, its curvature with each channel at each sample.
        corner: The curvature among the shared channels, summed over the samples.
    """

    def __init__(self, term: Term, strengths: Array) -> None:
        """Start with the directions that all samples share, which have a row of strengths each."""
        self.term, pairs = term, term.pairs
        self.rows = pairs.products.dot(strengths).reshape(len(term.designs), *term.channel_shape)
        if len(term.shared):
            self.corner = (pairs.shared * strengths.dot(term.ones)).dot(pairs.shared.T)

    def add(self, directions: Array, strengths: Array) -> None:
        """Add a direction that differs by sample: a row for each channel."""
        scaled, count = directions * strengths, len(self.rows)
        self.rows += scaled[:count, None] * directions
        if len(self.term.shared):
            self.corner += scaled[count:].dot(directions[count:].T)

    def in_x(self) -> Array:
        """The Hessian in x."""
        term, count = self.term, len(self.rows)
        if len(term.shared):
            half = 0.5 * self.corner.dot(term.shared)
            for design, row in zip(term.designs, self.rows):
                half += np.matmul(design, row[count:, :, None])[:, :, 0]
            total = half.T.dot(term.shared)
            total = total + total.T
        else:
            total = np.zeros((term.shared.shape[1],) * 2)
        for c, row in enumerate(self.rows):
            root = np.sqrt(row[c])
            for part, block in term.blocks[c]:
                used, weighted = len(block), block * root[part]
                total[:used, :used] += weighted.dot(weighted.T)
                for other in range(c):
                    cross = (block * row[other, part]) @ term.designs[other][:, part].T
                    total[:used] += cross
                    total[:, :used] += cross.T
        return total
