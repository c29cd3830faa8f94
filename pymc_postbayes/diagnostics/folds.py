"""What cross-validation leaves out at one time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.term import DataTerm

type Groups = Mapping[str, np.ndarray]  # by term, the number of each row's group


@dataclass(frozen=True)
class Folds:
    """One copy of each of a term's rows, or each group of rows from every term that it spans.

    `removed` holds the weight that each fold takes from each row, with shape (fold, row).
    """

    of_row: np.ndarray
    removed: Mapping[DataTerm, sparse.csr_array]
    are_groups: bool

    @classmethod
    def of(cls, term: DataTerm, terms: Mapping[str, DataTerm], groups: Groups) -> "Folds":
        if term.name not in groups:
            rows = np.arange(term.n_rows)
            return cls(rows, {term: _matrix(rows, np.minimum(term.counts, 1), len(rows))}, False)
        size = max(each.max() for each in groups.values()) + 1
        removed = {
            terms[name]: _matrix(each, terms[name].counts, size)
            for name, each in groups.items()
            if name in terms
        }
        return cls(groups[term.name], removed, True)

    def total(self, by_row: Callable[[DataTerm], np.ndarray]) -> np.ndarray:
        """Sum an array of each term, whose first axis is its rows, over what each fold removes."""
        first, *rest = (matrix @ by_row(term) for term, matrix in self.removed.items())
        return sum(rest, first)

    def without(self, objective: Objective, folds: np.ndarray) -> Objective:
        """Return a batch of objectives, each of which lacks one of the `folds`."""
        left = {term: term.counts - each[folds].toarray() for term, each in self.removed.items()}
        return objective.weighted(left)


def _matrix(folds: np.ndarray, weights: np.ndarray, size: int) -> sparse.csr_array:
    rows = np.flatnonzero(weights)  # a stored zero would turn an infinite loss into NaN
    return sparse.csr_array((weights[rows], (folds[rows], rows)), (size, len(weights)), float)
