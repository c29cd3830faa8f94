"""Each row's predictive distribution under the fit to the other rows."""

from dataclasses import dataclass

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.carry import Carrier, row_gradients
from pymc_postbayes.diagnostics.density import LogDensity
from pymc_postbayes.diagnostics.fitted import Fitted, chunks
from pymc_postbayes.diagnostics.psis import good_k, log_sum, smooth

_EXACT_ENTRIES = 2**20  # rows left out × rows, for the bootstrap's exact minima
_REFIT_ENTRIES, _FEWEST_REFITS = 2**25, 5  # rows refitted × rows × draws
_FAR = 1.0  # posterior sds that a bootstrap's draws may be shifted by weights alone


@dataclass(frozen=True)
class HeldOut:
    """For each row, weights on the draws that undo one copy of it. The shape is (row, draw).

    A row in `moved` has draws of its own, to which its weights belong.
    """

    fitted: Fitted
    term: DataTerm
    log_weights: np.ndarray
    pareto_k: np.ndarray
    moved: dict[int, np.ndarray]

    @classmethod
    def of(cls, fitted: Fitted, term: DataTerm, refit: bool, efficiency: float = 1.0) -> "HeldOut":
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
        carrier, copies = Carrier(fitted), np.minimum(term.counts, 1)
        if fitted.is_bootstrap:
            log_weights, distance = _bootstrap_ratios(carrier, term, copies)
        else:
            log_weights, distance = _posterior_ratios(carrier, term, copies), np.zeros(term.n_rows)
        k = np.empty(term.n_rows)
        for part in chunks(term.n_rows, n_draws):
            log_weights[part], k[part] = smooth(log_weights[part], efficiency)
        k[distance > _FAR] = np.fmax(k, distance)[distance > _FAR]

        moved = {}
        n_refits = max(_REFIT_ENTRIES // (n_draws * term.values.size), _FEWEST_REFITS) * refit
        for row in np.argsort(-k)[: min(n_refits, np.sum(k > good_k(n_draws)))]:
            without = _without(fitted.objective, term, copies, np.array([row]))
            carried = carrier.carry(without)
            if carried.pareto_k < k[row]:
                moved[int(row)], k[row] = carried.theta, carried.pareto_k
                log_weights[row] = carried.log_weights
        return cls(fitted, term, log_weights, k, moved)

    def log_scores(self, density: LogDensity) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of each row's predictive density, without the row and with it."""
        term, theta = self.term, self.fitted.theta
        values = density(theta)
        within, without = np.empty((2, term.n_rows))
        for part in chunks(term.n_rows, len(theta)):
            within[part] = log_sum(values[part]) - np.log(len(theta))
            without[part] = log_sum(values[part] + self.log_weights[part])
        for row, moved in self.moved.items():
            without[row] = log_sum(density(moved)[row] + self.log_weights[row])
        return without, within


def _without(
    objective: Objective, term: DataTerm, copies: np.ndarray, rows: np.ndarray
) -> Objective:
    """Return a batch of objectives, each of which lacks one of the `rows`."""
    weights = np.tile(term.counts.astype(float), (len(rows), 1))
    weights[np.arange(len(rows)), rows] -= copies[rows]
    return objective.weighted({term: weights})


def _posterior_ratios(carrier: Carrier, term: DataTerm, copies: np.ndarray) -> np.ndarray:
    fitted = carrier.fitted
    ratios = fitted.row_losses(term)
    ratios[copies == 0] = 0
    if (top_up := fitted.resolved(term).top_up) is not None:
        # The sandwich's Gaussian term is centred on the loss's minimum, so it moves with that.
        centre = carrier.mode
        alone = Objective([pair for pair in fitted.objective.losses if pair[0] is term], [])
        gaussian = Objective([], [fitted.posterior.log_factor(top_up)]).hessian(centre)
        scale = np.outer(*[fitted.theta.std(axis=0)] * 2)
        inverse = scale * np.linalg.pinv(scale * alone.hessian(centre), 1e-8, hermitian=True)
        steps = row_gradients(alone, term, centre) @ inverse
        ratios += steps @ gaussian @ (fitted.theta - centre).T
    ratios *= copies[:, None]
    return ratios


def _bootstrap_ratios(
    carrier: Carrier, term: DataTerm, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return log ratios that shift the draws as each row's absence shifts the minimum.

    Also return the length of each shift, in posterior sds.
    """
    theta, objective, mode = carrier.fitted.theta, carrier.fitted.objective, carrier.mode
    factor = inverse_root(objective.hessian(mode))
    whitening = inverse_root(np.atleast_2d(np.cov(theta.T)))
    shifts = copies[:, None] * row_gradients(objective, term, mode) @ factor @ factor.T
    # That Newton step ignores a row's leverage, so the longest ones are replaced by exact minima.
    longest = np.argsort(-np.linalg.norm(shifts @ whitening, axis=1))
    longest = longest[: max(_EXACT_ENTRIES // term.values.size, _FEWEST_REFITS)]
    variance = np.mean(np.linalg.solve(factor, (theta - mode).T) ** 2)
    for part in chunks(len(longest), term.values.size + len(mode) ** 2):
        rows = longest[part]
        found = _without(objective, term, copies, rows).minimise(
            mode + shifts[rows], factor, tolerance=1e-5 * variance, max_evaluations=60
        )
        shifts[rows] = found.theta - mode
    shifts = shifts @ whitening
    return shifts @ ((theta - theta.mean(axis=0)) @ whitening).T, np.linalg.norm(shifts, axis=1)
