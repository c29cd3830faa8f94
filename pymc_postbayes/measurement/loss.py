"""A loss on a term whose covariates have error, fitted from the fit that ignores it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_postbayes.core.inputs import first
from pymc_postbayes.core.kernels import DEFAULT_BANDWIDTH
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.profile import Reference
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.core.whole import WholeTerm
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.losses.base import Bound, Loss
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.losses.mmd import MMD
from pymc_postbayes.losses.tls import TLS
from pymc_postbayes.measurement import objectives
from pymc_postbayes.measurement.covariates import N_LEVELS, Covariates, Noisy, normal_rule
from pymc_postbayes.measurement.errors import Berkson, Classical
from pymc_postbayes.measurement.objectives import Integrand

_OUTLIER_TAIL = 7e-5
_NODE_ERROR = 0.1  # posterior sds
_MAX_WORK, _MAX_PAIRED_NODES = 4e6, 150
_MMD_RATE = 8  # about the calibrated one, at the automatic bandwidth


@dataclass(frozen=True)
class _Resampled(Bound):
    """A loss whose nodes, and their weights, are drawn afresh with each draw's row weights."""

    covariates: Any = None
    at: Any = None
    verdicts: tuple[Any, Any] = (None, None)
    """Each row's noise scale, and whether it is kept."""

    def resample(self, weights: np.ndarray, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        covariates, inputs = self.covariates, {}
        if covariates.follow_weights:
            inputs = {self.at.nodes[data]: x for data, x in covariates.values(weights).items()}
        if np.isfinite(covariates.law.alpha):
            inputs[self.at.chances] = covariates.node_weights(len(weights), rng)
        return inputs

    def statistics(self, weights: np.ndarray) -> np.ndarray:
        if not self.covariates.follow_weights:
            return super().statistics(weights)
        return self.covariates.prior_parameters(weights)


@dataclass(frozen=True, eq=False)
class Measured(Loss):
    """`loss`, where the ``pm.Data`` in `laws` have error. `start` and `reference` ignore that."""

    loss: Loss
    laws: Mapping[Variable, Berkson | Classical]
    start: np.ndarray
    reference: Reference | None

    has_measurement_error = True

    def __repr__(self) -> str:
        kinds = ", ".join(f"{data.name}: {type(law).__name__}" for data, law in self.laws.items())
        return f"{self.loss!r} with measurement error ({kinds})"

    @property
    def default_rate(self) -> Any:
        is_published = next(iter(self.laws.values())).objective == "published"
        return "auto" if isinstance(self.loss, MMD) and not is_published else 1.0

    def read(self, observation: Observation, parameters: Parameters) -> tuple[DataTerm, None]:
        term = WholeTerm(observation, parameters, observation.data.ndim)
        for data in self.laws:
            _check_rows(term, data)
        return term, None

    def bind(self, term: DataTerm, density: Any, reference: Any) -> Bound:
        return self.fit(term, Objective([], []))

    def fit(self, term: Any, prior: Objective) -> Bound:
        columns = [each for data, law in self.laws.items() for each in Noisy.columns_of(data, law)]
        if not columns:
            raise ValueError(f"Every measurement error of '{term.name}' has a scale of zero.")
        bound = self._refined(term, prior, columns)
        if (factor := self._supported_share(bound, prior)) == 1:
            return bound
        names = [each.data.name for each in columns if each.is_estimated]
        warnings.warn(
            f"The data of '{term.name}' reject a classical error as large as that stated for "
            f"{sorted(set(names))}, so {factor:g} times its scale is used. Check the scale, or "
            "pass a covariate_prior, with which the error is taken as given.",
            stacklevel=2,
        )
        return self._refined(term, prior, [each.shrunk(factor) for each in columns])

    def _refined(self, term: WholeTerm, prior: Objective, columns: list[Noisy]) -> _Resampled:
        """Refine the nodes, and any verdicts on the rows, until the minimum stays where it is."""
        exact = _exact_covariates(term, columns)
        rules = (
            Covariates(columns, exact, term.counts, *normal_rule(len(columns), k))
            for k in range(N_LEVELS)
        )
        covariates = next(rules)
        covariates.check_reliable()
        reference = self.reference
        width, keep = (reference.width, reference.keep) if reference else (None, None)
        bound = self._build(term, covariates, self.start, width, keep)
        _check_finite(bound, list(self.laws))
        bound = self._minimised(bound, prior)
        for _ in range(2 if reference else 0):
            width, tail = bound.at.predictive(bound.start)
            width, keep = np.maximum(width, 0.3 * np.median(width)), tail > _OUTLIER_TAIL
            bound = self._minimised(self._build(term, covariates, bound.start, width, keep), prior)
        for covariates in rules:
            if isinstance(self.loss, MMD) and len(covariates.chances) > _MAX_PAIRED_NODES:
                break
            finer = self._build(term, covariates, bound.start, width, keep)
            if finer.work > _MAX_WORK or not np.isfinite(_values(finer)).all():
                break
            finer = self._minimised(finer, prior)
            shift = finer.start - bound.start
            hessian = self._objective(finer, prior).hessian(finer.start)
            if abs(shift @ hessian @ shift) < _NODE_ERROR**2 * len(shift):
                break
            bound = finer
        return bound

    def _supported_share(self, bound: _Resampled, prior: Objective) -> float:
        """Return the share of a classical error's scale that the data allow, which is mostly 1.

        The covariate's variance is that of its record less the error's, so an overstated error
        leaves it almost none, and the slopes are then far too steep.
        """
        covariates, term, share = bound.covariates, bound.at.term, 1.0
        if not (covariates.is_estimated and np.isinf(covariates.law.alpha)):
            return share
        best = stated = _values(bound)
        for factor in (0.9, 0.8, 0.7, 0.6):
            smaller = replace(covariates, columns=[x.shrunk(factor) for x in covariates.columns])
            bound = self._minimised(self._build(term, smaller, bound.start, *bound.verdicts), prior)
            if not self._rate * term.counts @ (best - (rows := _values(bound))) > 1:
                break
            share, best = factor, rows
        gains = self._rate * (stated - best)
        return share if term.counts @ gains > max(2.5 * np.sqrt(term.counts @ gains**2), 5) else 1.0

    @property
    def _rate(self) -> float:
        return _MMD_RATE if self.default_rate == "auto" else 1.0

    def _objective(self, bound: Bound, prior: Objective) -> Objective:
        return replace(prior, losses=[(bound.term, bound.rows(self._rate))])

    def _minimised(self, bound: _Resampled, prior: Objective) -> _Resampled:
        found = self._objective(bound, prior).descend(bound.start, None, 1e-4, attempts=15)
        return replace(bound, start=found.theta[0])

    def _build(
        self, term: WholeTerm, covariates: Covariates, theta: np.ndarray, width: Any, keep: Any
    ) -> _Resampled:
        at, loss = Integrand.of(term, covariates), self.loss
        is_published = covariates.law.objective == "published"
        n_nodes = len(covariates.node_weights())
        work, weight, settings = n_nodes * term.n_rows, None, {}
        if isinstance(loss, MMD) and is_published:
            rows, work = objectives.published_mmd(at, covariates, loss.shape[1]), 30 * work
        elif isinstance(loss, MMD):
            kernel, unit = loss.shape
            unit, mass = unit or DEFAULT_BANDWIDTH * width, keep if loss.free_mass else 1
            rows, work = objectives.observed_mmd(at, kernel, unit, mass), n_nodes * work
            settings = {
                "bandwidth": unit,
                "outlier_share": np.average(1.0 - keep, weights=term.counts),
            }
            tail = np.maximum(at.predictive(theta)[1], 0)
            weight = at.column(np.minimum(2 * tail, 1) ** (np.log(0.1) / np.log(2 * _OUTLIER_TAIL)))
        elif isinstance(loss, TLS):
            rows = (objectives.published_squares if is_published else objectives.observed_squares)(
                at
            )
        else:
            rows = objectives.observed_log_loss(at)
        if term.family == "Normal":
            # Where the error could explain all the scatter, the noise scale would run to zero.
            floor = 0.03 * term.evaluate(at.normal()[1], self.start, at.columns).mean()
            barrier = at.mean((at.column(floor) / at.normal()[1]) ** 2)
            rows += barrier * at.column(1 / term.counts.sum())
        options: dict = {
            "work": work,
            "takes_other_data": False,
            "start": theta,
            "needs_guard": False,
        }
        return _Resampled(
            term,
            rows,
            at.columns,
            weight,
            settings,
            covariates=covariates,
            at=at,
            verdicts=(width, keep),
            **options,
        )


def check_loss(observation: Observation, is_published: bool) -> None:
    name, loss, family = observation.name, observation.loss, observation.recipe.family
    if isinstance(loss, LogLoss) and not is_published:
        return
    if not isinstance(loss, MMD | TLS):
        raise ValueError(
            f"The covariates of '{name}' have measurement error, which {loss} cannot allow for "
            "under this objective. Use pb.MMD() or pb.TLS()."
        )
    is_gaussian = not isinstance(loss, MMD) or (
        loss.kernel == "gaussian" and not (is_published and np.ndim(loss.bandwidth))
    )
    if family != "Normal" or not is_gaussian:
        raise ValueError(
            f"With measurement error, {loss} needs Normal data and a Gaussian kernel, and '{name}' "
            f"is {family}. pb.LogLoss() takes any distribution, though it is not robust."
        )


def _values(bound: Bound) -> np.ndarray:
    return bound.rows().values(bound.term.at(bound.start))[0]


def _check_finite(bound: Bound, noisy: list[Variable]) -> None:
    if np.isnan(values := _values(bound)).any():
        raise ValueError(
            f"The error of {[data.name for data in noisy]} allows true values at which the model "
            f"of '{bound.term.name}' is undefined, first in row {first(np.isnan(values))}, as for "
            "the log of a negative number. Put the error on the transformed covariate, or give an "
            "error or a covariate_prior that stays in range."
        )


def _check_rows(term: WholeTerm, data: Variable) -> None:
    recorded = evaluate(data).astype(float)
    if len(term.shape) != 1 or recorded.shape[:1] != term.shape:
        raise ValueError(
            f"'{data.name}' has shape {recorded.shape} and '{term.name}' {term.shape}. Measurement "
            "error needs a vector of responses, and a row of the covariate for each."
        )
    moved = recorded.copy()
    moved[0] += 1 + 3 * np.abs(recorded).max()
    for argument in term.observation.arguments:
        before, after = (
            term.parameters.at(
                rebuild([argument], {data: pt.constant(x)})[0], term.parameters.probe
            )
            for x in (recorded, moved)
        )
        others = slice(1, None) if before.shape[:1] == term.shape else ...
        if not np.allclose(before[others], after[others], 1e-12, 0, equal_nan=True):
            raise ValueError(
                f"A row of '{term.name}' depends on other rows of '{data.name}', as it does when "
                "the model standardises it. Do that to the data first, and rescale the error."
            )


def _exact_covariates(term: WholeTerm, noisy: list[Noisy]) -> np.ndarray:
    """Return the other data that have a row for each response, with labels as indicators."""
    columns = [np.empty((term.n_rows, 0))]
    for var in graph_inputs(term.arguments):
        if not isinstance(var, Constant | SharedVariable) or not getattr(var, "ndim", 0):
            continue
        values = evaluate(var)
        if len(values) != term.n_rows:
            continue
        values = values.reshape(term.n_rows, -1)
        levels = np.unique(values)
        if values.dtype.kind in "iu" and values.shape[1] == 1 and len(levels) <= term.n_rows / 10:
            values = values == levels
        columns.append(np.delete(values, [each.column for each in noisy if each.data is var], 1))
    return np.hstack(columns)
