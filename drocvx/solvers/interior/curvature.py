"""A term's Hessian in x, from sums of squares in its channels."""

import numpy as np

from drocvx.solvers.interior.term import Term
from drocvx.validation import Array


class Curvature:
    """A sum of `strength * outer(direction, direction)` at each sample.

    Attributes:
        rows: For each design, its curvature with each channel at each sample.
        corner: The curvature among the shared channels, summed over the samples.
    """

    def __init__(self, term: Term, strengths: Array) -> None:
        """Start with the directions that all samples share, which have a row of strengths each."""
        self.term, pairs = term, term.pairs
        self.rows = pairs.products.dot(strengths).reshape(len(term.designs), *term.channel_shape)
        self.corner = (pairs.shared * strengths.dot(term.ones)).dot(pairs.shared.T)

    def add(self, directions: Array, strengths: Array) -> None:
        """Add directions that differ by sample: for each channel, an array like `strengths`."""
        scaled, count = directions * strengths, len(self.rows)
        for row, own in zip(self.rows, scaled):
            for k in range(len(strengths)):
                row += own[k] * directions[:, k]
        shape = len(self.corner), strengths.size
        self.corner += scaled[count:].reshape(shape).dot(directions[count:].reshape(shape).T)

    def in_x(self) -> Array:
        """The Hessian in x."""
        term, count = self.term, len(self.rows)
        total = term.shared.T.dot(self.corner).dot(term.shared)
        for c, (design, row) in enumerate(zip(term.designs, self.rows)):
            cross = np.matmul(design, row[count:, :, None])[:, :, 0].T.dot(term.shared)
            root = np.sqrt(row[c])
            for part, block in term.blocks[c]:
                used, weighted = len(block), block * root[part]
                total[:used, :used] += weighted.dot(weighted.T)
                for other in range(c):
                    cross[:used] += (block * row[other, part]) @ term.designs[other][:, part].T
            total += cross
            total += cross.T
        return total
