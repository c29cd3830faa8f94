"""Each row's predictive distribution under the fit to the other rows, or the other groups."""

from dataclasses import dataclass

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.carry import Carrier
from pymc_postbayes.diagnostics.density import LogDensity
from pymc_postbayes.diagnostics.fitted import Fitted, chunks
from pymc_postbayes.diagnostics.folds import Folds, Groups
from pymc_postbayes.diagnostics.gaussians import row_gradients
from pymc_postbayes.diagnostics.psis import good_k, log_sum, smooth

_EXACT_ENTRIES = 2**20  # rows left out × rows, for the bootstrap's exact minima
_REFIT_ENTRIES, _FEWEST_REFITS = 2**25, 5  # rows refitted × rows × draws
_FAR = 1.0  # posterior sds that a bootstrap's draws may be shifted by weights alone


@dataclass(frozen=True)
class HeldOut:
    """For each fold, weights on the draws that undo it. The shape is (fold, draw).

    A fold in `moved` has draws of its own, to which its weights belong.
    """

    fitted: Fitted
    term: DataTerm
    folds: Folds
    log_weights: np.ndarray
    pareto_k: np.ndarray
    moved: dict[int, np.ndarray]

    @classmethod
    def of(
        cls, fitted: Fitted, term: DataTerm, groups: Groups, refit: bool, efficiency: float = 1.0
    ) -> "HeldOut":
        n_draws = len(fitted.theta)
        if np.count_nonzero(term.counts) < 2 and term.counts.sum() < 2:
            raise ValueError(
                f"'{term.name}' ({term.family}) is one joint observation, so it has no rows to "
                "leave out."
            )
        check_memory(
            3 * n_draws * term.values.size,
            f"Leaving out each row of '{term.name}'",
            "Use fewer draws, as in fit.sel(draw=slice(None, None, 10)).",
        )
        carrier, folds = Carrier(fitted), Folds.of(term, fitted.terms, groups)
        if fitted.is_bootstrap:
            log_weights, distance = _bootstrap_ratios(carrier, folds, term.values.size)
        else:
            log_weights = folds.total(lambda each: _posterior_ratios(carrier, each))
            distance = np.zeros(len(log_weights))
        k = np.empty(len(log_weights))
        for part in chunks(len(k), n_draws):
            log_weights[part], k[part] = smooth(log_weights[part], efficiency)
        k[distance > _FAR] = np.fmax(k, distance)[distance > _FAR]

        moved = {}
        n_refits = max(_REFIT_ENTRIES // (n_draws * term.values.size), _FEWEST_REFITS) * refit
        for fold in np.argsort(-k)[: min(n_refits, np.sum(k > good_k(n_draws)))]:
            carried = carrier.carry(folds.without(fitted.objective, np.array([fold])))
            if carried.pareto_k < k[fold]:
                moved[int(fold)], k[fold] = carried.theta, carried.pareto_k
                log_weights[fold] = carried.log_weights
        return cls(fitted, term, folds, log_weights, k, moved)

    def row_log_weights(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.log_weights[self.folds.of_row[rows]]

    def moved_rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the rows of each fold that has draws of its own, with those draws."""
        return [(np.flatnonzero(self.folds.of_row == fold), x) for fold, x in self.moved.items()]

    def log_scores(self, density: LogDensity) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of each row's predictive density, without the row and with it."""
        term, theta = self.term, self.fitted.theta
        values = density(theta)
        within, without = np.empty((2, term.n_rows))
        for part in chunks(term.n_rows, len(theta)):
            within[part] = log_sum(values[part]) - np.log(len(theta))
            without[part] = log_sum(values[part] + self.row_log_weights(part))
        for rows, moved in self.moved_rows():
            without[rows] = log_sum(density(moved)[rows] + self.row_log_weights(rows))
        return without, within


def _posterior_ratios(carrier: Carrier, term: DataTerm) -> np.ndarray:
    """Return the log ratios that undo one copy of each row."""
    fitted = carrier.fitted
    ratios = fitted.row_losses(term)
    if (top_up := fitted.resolved(term).top_up) is not None:
        # The sandwich's Gaussian term is centred on the loss's minimum, so it moves with that.
        centre = carrier.mode
        alone = Objective([pair for pair in fitted.objective.losses if pair[0] is term], [])
        gaussian = Objective([], [fitted.posterior.log_factor(top_up)]).hessian(centre)
        scale = np.outer(*[fitted.theta.std(axis=0)] * 2)
        inverse = scale * np.linalg.pinv(scale * alone.hessian(centre), 1e-8, hermitian=True)
        steps = row_gradients(alone, term, centre) @ inverse
        ratios += steps @ gaussian @ (fitted.theta - centre).T
    return ratios


def _bootstrap_ratios(
    carrier: Carrier, folds: Folds, n_entries: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return log ratios that shift the draws as each fold's absence shifts the minimum.

    Also return the length of each shift, in posterior sds.
    """
    theta, objective, mode = carrier.fitted.theta, carrier.fitted.objective, carrier.mode
    factor = inverse_root(objective.hessian(mode))
    whitening = inverse_root(np.atleast_2d(np.cov(theta.T)))
    shifts = folds.total(lambda term: row_gradients(objective, term, mode)) @ factor @ factor.T
    # That Newton step ignores a row's leverage, so the longest ones are replaced by exact minima.
    longest = np.argsort(-np.linalg.norm(shifts @ whitening, axis=1))
    longest = longest[: max(_EXACT_ENTRIES // n_entries, _FEWEST_REFITS)]
    variance = np.mean(np.linalg.solve(factor, (theta - mode).T) ** 2)
    for part in chunks(len(longest), n_entries + len(mode) ** 2):
        some = longest[part]
        found = folds.without(objective, some).minimise(
            mode + shifts[some], factor, tolerance=1e-5 * variance, max_evaluations=60
        )
        shifts[some] = found.theta - mode
    shifts = shifts @ whitening
    return shifts @ ((theta - theta.mean(axis=0)) @ whitening).T, np.linalg.norm(shifts, axis=1)
