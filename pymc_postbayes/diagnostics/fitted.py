"""A result beside the posterior that it was drawn from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.core.objective import Objective, Quadratic
from pymc_postbayes.core.rows import PairedRows, Rows
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.draws import at_draws, group, labelled, read_theta, training_model
from pymc_postbayes.diagnostics.recall import recall_posterior
from pymc_postbayes.inference.bootstrap.problem import Problem
from pymc_postbayes.losses.log_loss import LogLoss

_CHUNK_ENTRIES = 2**18


@dataclass(frozen=True, eq=False)
class Fitted:
    """The draws `theta` of a result, one to a row, and their `posterior` with every loss rebuilt.

    An observed variable that kept its likelihood is a term with `LogLoss`.
    """

    tree: xr.DataTree
    posterior: Posterior
    theta: np.ndarray

    @classmethod
    def read(cls, fit: xr.DataTree, model: pm.Model | None, loss: Any = None) -> "Fitted":
        posterior = recall_posterior(fit, training_model(fit, model), loss)
        return cls(fit, posterior, read_theta(fit, posterior.parameters))

    @cached_property
    def attrs(self) -> Mapping[Any, Any]:
        return group(self.tree, "posterior").attrs

    @property
    def is_bootstrap(self) -> bool:
        return self.attrs.get("inference_method") == "bootstrap"

    @property
    def is_ordinary(self) -> bool:
        """Whether this is plain Bayes."""
        return not self.is_bootstrap and all(
            each.term.observation.loss == LogLoss() and each.term.observation.learning_rate == 1
            for each in self.posterior.resolved
        )

    @property
    def terms(self) -> dict[str, DataTerm]:
        return {term.name: term for term in self.posterior.terms}

    @property
    def groups(self) -> dict[str, np.ndarray]:
        """The number of each row's group, for the terms that a bootstrap resampled by groups."""
        return {name: term.groups for name, term in self.terms.items() if term.groups is not None}

    def resolved(self, term: DataTerm) -> ResolvedTerm:
        return next(each for each in self.posterior.resolved if each.term is term)

    @cached_property
    def centre(self) -> np.ndarray:
        """The draw nearest to the median. The median itself may lie between two modes."""
        offsets = np.abs(self.theta - np.median(self.theta, axis=0))
        return self.theta[np.argmin((offsets / (self.theta.std(axis=0) + 1e-300)).sum(axis=1))]

    @cached_property
    def objective(self) -> Objective:
        """The negative log posterior or, for a bootstrap, the mean of what its draws minimise."""
        return self.objective_of(self.posterior)

    def objective_of(self, posterior: Posterior) -> Objective:
        """Return what the same sampler would use for the same model with other data."""
        if not self.is_bootstrap:
            return posterior.objective()
        return replace(self._resampled(posterior), quadratics=self._pseudo_samples)

    def row_losses(self, term: DataTerm) -> np.ndarray:
        """Return what one copy of each row adds to the objective, with shape (row, draw)."""

        def added(rows: Rows, at: Mapping[Any, np.ndarray]) -> np.ndarray:
            values = rows.weighing(term.counts[None]).values(at)
            if not isinstance(rows, PairedRows):
                return values
            # A row is in each pair twice, and in the number of rows that divides their sum.
            return 2 * values - np.average(values, 1, term.counts, keepdims=True)

        pieces = [rows for each, rows in self.objective.losses if each is term]
        return over_draws(term, self.theta, lambda at, _: sum(added(rows, at) for rows in pieces))

    def constrained(self, theta: np.ndarray) -> xr.Dataset:
        """Return the free variables at each row of θ, labelled, along the dim `sample`."""
        parameters, arrays = self.posterior.parameters, {}
        for rv in parameters.rvs:
            values = at_draws(parameters, rv)(theta)
            dims = parameters.model.named_vars_to_dims.get(rv.name)
            one = labelled(parameters.model, rv.name, dims, values[0])
            arrays[rv.name] = xr.DataArray(values, one.coords, ("sample", *one.dims))
        return xr.Dataset(arrays)

    def per_row(self, term: DataTerm, values: np.ndarray) -> xr.DataArray:
        dims = term.observation.dims
        return labelled(self.posterior.model, term.name, dims, values.reshape(term.shape))

    def _resampled(self, posterior: Posterior) -> Objective:
        problem = Problem.of(posterior, 0.0, {}, is_guarded=True)
        given = np.broadcast_to(self.attrs.get("prior_weight", 1.0), len(posterior.penalties))
        weights = {f: float(w) for f, w in zip(posterior.penalties, given, strict=True) if w}
        weights |= dict.fromkeys(problem.guards, 1.0)
        return replace(problem.objective, log_priors=list(weights), prior_weight=weights)

    @cached_property
    def _pseudo_samples(self) -> list[Quadratic]:
        """A stand-in for the centring measure, which a result does not hold.

        It has the curvature of α rows, and the pull that puts the minimum among the draws.
        """
        if not (alpha := float(self.attrs.get("alpha", 0))):
            return []
        objective, centre = self._resampled(self.posterior), np.median(self.theta, axis=0)
        n_rows = max(term.counts.sum() for term in self.posterior.terms)
        sizes, axes = np.linalg.eigh(replace(objective, log_priors=()).hessian(centre))
        precision = alpha / n_rows * (axes * np.abs(sizes)) @ axes.T
        slope = -objective.value_and_gradient(centre[None])[1][0]
        return [Quadratic(np.arange(len(centre)), centre, precision, slope)]


def over_draws(
    term: DataTerm, theta: np.ndarray, function: Callable[[Mapping[Any, np.ndarray], slice], Any]
) -> np.ndarray:
    """Apply a function of the predictors and of a slice of the draws. The shape is (row, draw)."""
    result = np.empty((term.n_rows, len(theta)))
    with np.errstate(all="ignore"):
        for part in chunks(len(theta), term.values.size):
            result[:, part] = np.transpose(function(term.at(theta[part]), part))
    return result


def chunks(length: int, width: int) -> list[slice]:
    """Split an axis into parts whose arrays stay in the cache."""
    step = max(_CHUNK_ENTRIES // max(width, 1), 4)
    return [slice(start, start + step) for start in range(0, length, step)]
