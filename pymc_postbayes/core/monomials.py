"""The terms of a polynomial in several variables."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb

import numpy as np


def n_terms(size: int, degree: int) -> int:
    return comb(size + degree, degree)


@dataclass(frozen=True)
class Monomials:
    """All products of up to `degree` of `size` variables, in order of their degree."""

    size: int
    degree: int

    @cached_property
    def _numbers(self) -> dict[tuple[int, ...], int]:
        products = (
            picks
            for k in range(self.degree + 1)
            for picks in combinations_with_replacement(range(self.size), k)
        )
        return {picks: number for number, picks in enumerate(products)}

    @cached_property
    def _factors(self) -> np.ndarray:
        """Each one after the first is an earlier one times a variable."""
        return np.array([(self._numbers[x[:-1]], x[-1]) for x in self._numbers if x]).T

    @cached_property
    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """For each variable and each monomial of a lower degree: their product, and its power."""
        lower = [picks for picks in self._numbers if len(picks) < self.degree]
        table = [
            [(self._numbers[tuple(sorted((*picks, k)))], picks.count(k) + 1) for picks in lower]
            for k in range(self.size)
        ]
        products, powers = np.moveaxis(np.array(table), 2, 0)
        return products, powers

    def __call__(self, points: np.ndarray) -> np.ndarray:
        values, variables = np.ones((len(self._numbers), len(points))), points.T.copy()
        for k in range(self.degree):
            start, end = n_terms(self.size, k), n_terms(self.size, k + 1)
            earlier, last = self._factors[:, start - 1 : end - 1]
            values[start:end] = values[earlier] * variables[last]
        return values.T
