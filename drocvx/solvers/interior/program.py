"""Assemble what the reader found into matrices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from typing import Any

import cvxpy as cp
import numpy as np

from drocvx.solvers.interior.affine import Affine, decline
from drocvx.solvers.interior.pairs import Pairs
from drocvx.solvers.interior.pieces import Form
from drocvx.solvers.interior.reader import Reader
from drocvx.solvers.interior.summands import Function, Summand
from drocvx.solvers.interior.term import Term
from drocvx.validation import Array


@dataclass(frozen=True, eq=False)
class Program:
    """Function j is `slopes[j] @ x + offsets[j]` plus the terms that it owns.

    Minimise function 0 plus the Euclidean `norm`, keeping the others at or below zero. Levels,
    ceilings and prices are the last entries of x, and the first `pinned` entries stay at zero.
    """

    slopes: Array
    offsets: Array
    terms: list[Term]
    floors: list[int]  # the constraints that stand for one piece of every sample
    norm: tuple[Array, Array] | None  # the slopes and offsets of a vector
    pinned: int = 0

    @property
    def decisions(self) -> int:
        """How many entries of x come before the levels, ceilings and prices."""
        levels = (term.level for term in self.terms if term.level is not None)
        return min(levels, default=self.slopes.shape[1] - self.prices)

    @property
    def prices(self) -> int:
        """How many terms have a ball."""
        return sum(term.ball is not None for term in self.terms)

    def split(self, pairs: Array) -> list[Array]:
        """Views of one number per slack and mass: for the constraints, then for each term."""
        return [pairs[part].reshape(shape) for part, shape in self._parts]

    @cached_property
    def _parts(self) -> list[tuple[slice, tuple[int, ...]]]:
        shapes = [(len(self.offsets) - 1,), *(term.shape for term in self.terms)]
        return list(zip(_end_to_end(map(math.prod, shapes)), shapes))


class Layout:
    """Where each variable sits in x, and the problem in those columns."""

    def __init__(self, reader: Reader, variables: list[cp.Variable]) -> None:
        functions = [reader.objective, *reader.inequalities]
        first_rows = list(accumulate((function.size for function in functions), initial=0))
        owned = [(row, s) for row, f in zip(first_rows, functions) for s in f.summands]
        if not owned:
            raise decline("a model with no loss or risk")
        prices = [summand.price for _, summand in owned if summand.price is not None]
        levels = [summand.level for _, summand in owned if summand.level is not None]
        tops = [top for _, s in owned if s.ceiling for top in s.ceiling.linear.maps]
        last = dict.fromkeys(v for scalar in levels + tops + prices for v in scalar.blocks)
        maps = [f.affine for f in functions + reader.equations]
        maps += [a for _, summand in owned for form in _forms(summand) for a in form.maps]
        used = dict.fromkeys([*variables, *(v for affine in maps for v in affine.blocks)])
        order = [*(v for v in used if v not in last), *last]
        self.columns = dict(zip(order, _end_to_end(variable.size for variable in order)))
        self.width = self.columns[order[-1]].stop
        self._refuse_sparse(functions + reader.equations, [summand for _, summand in owned])

        self.equations = self._rows(reader.equations)
        self._norm = self._rows([reader.norm]) if reader.norm else None
        self._owned, self._first_price = owned, first_rows[-1]
        self._floors = [row for row, f in zip(first_rows, functions) if f.is_floor]
        self._functions = functions + [Function(price.times(-1)) for price in prices]

    def program(self) -> Program:
        """The objective and the inequalities. This copies the data."""
        price_rows = count(self._first_price)
        terms = [self._term(s, row, next(price_rows) if s.ball else 0) for row, s in self._owned]
        return Program(*self._rows(self._functions), terms, self._floors, self._norm)

    def _refuse_sparse(self, functions: list[Function], summands: list[Summand]) -> None:
        """Dense algebra is the wrong tool when most variables are absent from most rows."""
        samples = [len(summand.weights) for summand in summands]
        work = (sum(samples) + sum(f.size for f in functions) + self.width) * self.width**2
        if work < 3e7:
            return
        maps = {a for summand in summands for form in _forms(summand) for a in form.maps}
        blocks = [b for a in [*maps, *(f.affine for f in functions)] for b in a.blocks.values()]
        widths = [np.count_nonzero(b[:: max(1, len(b) // 50)], axis=1).mean() for b in blocks]
        # A sparse solver is some 300 times slower for each operation, and has a cost per row.
        sparse_work = 300 * sum(len(block) * width**2 for block, width in zip(blocks, widths))
        if work > sparse_work + 1e4 * sum(samples) * (sum(samples) * self.width < 5e7):
            raise decline("a large sparse model with this loss, set or constraint")

    def _design(self, affine: Affine, samples: int) -> Array:
        """The slopes of a map, with a row per variable."""
        design = np.zeros((self.width, samples))
        for variable, block in affine.blocks.items():
            for start in range(0, samples, 4096):  # in slices, to transpose within the cache
                part = slice(start, start + 4096)
                design[self.columns[variable], part] = (block[part] if len(block) > 1 else block).T
        return design

    def _rows(self, functions: list[Function]) -> tuple[Array, Array]:
        sizes = [function.size for function in functions]
        slopes, offsets = np.zeros((sum(sizes), self.width)), np.empty(sum(sizes))
        for function, rows in zip(functions, _end_to_end(sizes)):
            offsets[rows] = function.affine.constant
            for variable, block in function.affine.blocks.items():
                slopes[rows, self.columns[variable]] = block
        return slopes, offsets

    def _term(self, summand: Summand, owner: int, price: int) -> Term:
        curved = [piece for piece in summand.pieces if piece.profile]
        if len({_signature(piece.profile) for piece in curved}) > 1:
            raise decline("a maximum of different smooth losses")
        forms = _forms(summand)
        channels = _channels(forms)
        own = [channel for channel in channels if channel.varies]
        if summand.price is not None:
            channels[summand.price] = [0.0] * len(forms)
        common = [channel for channel in channels if not channel.varies]
        coefficients = np.array([channels[c] for c in own + common]).reshape(-1, len(forms)).T
        offsets = np.empty((len(forms), max(np.size(form.offset) for form in forms)))
        for row, form in zip(offsets, forms):
            row[:] = form.offset
        pieces = len(forms) - len(curved)
        linear, inner = coefficients[:pieces], coefficients[pieces:]
        return Term(
            owner,
            summand.weights,
            summand.ball,
            price,
            summand.cap,
            self.columns[next(iter(summand.level.blocks))].start if summand.level else None,
            summand.box,
            designs=[self._design(channel, len(summand.weights)) for channel in own],
            shared=self._rows(list(map(Function, common)))[0],
            linear=linear,
            offset=offsets[:pieces],
            profile=curved[0].profile if curved else None,
            gain=np.array([piece.gain for piece in curved])[:, None],
            inner=inner,
            inner_offset=offsets[pieces:],
            pairs=Pairs(linear, inner, len(own)),
        )


def _end_to_end(sizes: Iterable[int]) -> list[slice]:
    ends = list(accumulate(sizes, initial=0))
    return list(map(slice, ends, ends[1:]))


def _forms(summand: Summand) -> list[Form]:
    """Each linear part, curved pieces first and the ceiling last; then each inner form."""
    curved = [piece for piece in summand.pieces if piece.profile]
    straight = [
        piece for piece in [*summand.pieces, summand.ceiling] if piece and not piece.profile
    ]
    return [piece.linear for piece in curved + straight] + [piece.inner for piece in curved]


def _channels(forms: list[Form]) -> dict[Affine, list[float]]:
    """Maps that always appear in the same proportion make one channel. Gives its multiples."""
    groups: dict[tuple[float, ...], tuple[Affine, list[float], float]] = {}
    for affine in dict.fromkeys(a for form in forms for a in form.maps):
        pattern = [form.maps.get(affine, 0.0) for form in forms]
        if lead := max(pattern, key=abs):
            if (key := tuple(c / lead for c in pattern)) in groups:
                channel, pattern, unit = groups[key]
                affine, lead = channel + affine.times(lead / unit), unit
            groups[key] = affine, pattern, lead
    return {channel: pattern for channel, pattern, _ in groups.values()}


def _signature(profile: Any) -> tuple[Any, ...]:
    return type(profile), profile.slopes
