"""The independent units of the data, and random weights on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pymc_postbayes.core.term import DataTerm

# Sticks are broken until what is left is this many sds of a draw's weights, 1 / √(n + α).
_REMAINDER = 0.1


@dataclass(frozen=True)
class Units:
    """Rows or groups, each of which gets one weight, and counts `sizes` times.

    `members` gives the unit of each row of each term, or None where the units are the rows.
    `alpha` is the concentration of the Dirichlet process, in units.
    """

    members: Mapping[DataTerm, np.ndarray | None]
    sizes: np.ndarray
    alpha: float
    steady: Any = ()
    """The units whose weights do not vary."""

    @property
    def total(self) -> float:
        return float(self.sizes.sum())

    @property
    def n_atoms(self) -> int:
        """How many sticks to break. They shrink by a factor e for every `alpha` breaks."""
        if not self.alpha:
            return 0
        share = self.alpha / (self.alpha + self.total)
        expected = self.alpha * max(
            np.log(share * np.sqrt(self.alpha + self.total) / _REMAINDER), 1
        )
        return int(expected + 3 * np.sqrt(expected)) + 2

    @property
    def n_layers(self) -> int:
        """About how many pseudo-samples the unit with most of them gets in a draw."""
        each = self.n_atoms * self.sizes.max() / self.total
        return int(each + 4 * np.sqrt(each)) + 2 if self.alpha else 0

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Return weights that sum to n + α: on the units, and on layers of pseudo-samples.

        A pseudo-sample has the covariates of a unit and new responses. A layer has at most one for
        each unit, so it has the shape of the data.
        """
        shape = (size, len(self.sizes))
        is_plain = np.all(self.sizes == 1)
        data = (
            rng.standard_exponential(shape) if is_plain else rng.standard_gamma(self.sizes, shape)
        )
        share = rng.beta(self.alpha, self.total, (size, 1)) if self.alpha else 0.0
        data *= (self.total + self.alpha) * (1 - share) / data.sum(axis=1, keepdims=True)
        if len(self.steady):
            data[:, self.steady] = self.sizes[self.steady]
        if not self.alpha:
            return data, None

        left = np.exp(-rng.standard_exponential((size, self.n_atoms - 1)).cumsum(1) / self.alpha)
        sticks = -np.diff(left, axis=1, prepend=1, append=0)
        units = rng.choice(len(self.sizes), sticks.shape, p=self.sizes / self.total)
        order = np.argsort(units, axis=1, kind="stable")
        units, position = np.take_along_axis(units, order, axis=1), np.arange(self.n_atoms)
        is_first = np.diff(units, axis=1, prepend=-1) > 0
        layer = position - np.maximum.accumulate(position * is_first, axis=1)
        layers = np.zeros((size, layer.max() + 1, len(self.sizes)))
        layers[np.arange(size)[:, None], layer, units] = np.take_along_axis(sticks, order, axis=1)
        return data, layers * (self.total + self.alpha) * np.reshape(share, (size, 1, 1))

    def on_rows(self, term: DataTerm, weights: np.ndarray) -> np.ndarray:
        """Turn weights on the units, along the last axis, into weights on a term's rows."""
        index = self.members[term]
        return weights if index is None else weights[..., index] * term.counts

    def summing(self, term: DataTerm) -> sparse.csr_array:
        """Return the matrix that sums a term's rows within one copy of each unit."""
        rows, index = np.arange(term.n_rows), self.members[term]
        entries = (term.counts > 0) * 1.0 if index is None else term.counts
        where = (rows if index is None else index, rows)
        return sparse.csr_array((entries, where), shape=(len(self.sizes), term.n_rows))


def find_units(terms: Sequence[DataTerm], alpha: float) -> list[Units]:
    """Share weights among terms with groups, and among terms whose rows have the same dims."""
    families: dict[object, list[DataTerm]] = {}
    for term in terms:
        dims = (term.observation.dims or ())[: len(term.shape)]
        is_aligned = bool(dims) and all(dims) and term.observation.counts is None
        key = "groups" if term.groups is not None else (dims, term.shape) if is_aligned else term
        families.setdefault(key, []).append(term)

    found = []
    for family in families.values():
        if len(family) == 1 and family[0].groups is None:
            found.append(Units({family[0]: None}, family[0].counts, alpha))
            continue
        members = {t: np.arange(t.n_rows) if t.groups is None else t.groups for t in family}
        sizes = np.zeros(max(index.max() for index in members.values()) + 1)
        for term, index in members.items():
            sizes[index[term.counts > 0]] = 1
        if sizes.sum() < 2 and family[0].groups is not None:
            raise ValueError(
                f"The rows of '{family[0].name}' are all in one group, so every draw would be the "
                "same. A bootstrap needs several independent groups."
            )
        found.append(Units(members, sizes, alpha))
    return found
