"""How far one observation can move a posterior."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_postbayes.core.inputs import as_floats
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.carry import Carrier
from pymc_postbayes.diagnostics.density import NoLogScore, with_expression
from pymc_postbayes.diagnostics.draws import choose, observed_array, thinned
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.replicates import CannotSimulate, replicate
from pymc_postbayes.diagnostics.summary import as_matrix
from pymc_postbayes.diagnostics.table import label_text, listed
from pymc_postbayes.model.observations import build_posterior

type Position = tuple[Any, ...]

_STEPS = np.array([0.75, 1.5, 2.25, 3, 3.75, 4.5, 6, 8, 10, 12])  # predictive sds
_ENTRIES, _FEWEST_DRAWS = 2**21, 500
_SOLVED_ENTRIES, _MOST_SOLVED, _SOLVED_PER_PARAMETER = 2**17, 1000, 50


def influence(
    idata: xr.DataTree,
    *,
    row: Any = None,
    values: Any = None,
    model: pm.Model | None = None,
    var_name: str | None = None,
    loss: Any = None,
) -> xr.Dataset:
    """Trace the posterior influence function, KL(posterior ‖ posterior with one y set to y′).

    It grows as y′² under a Normal likelihood, and is bounded under a robust loss. The pilot and the
    calibration run again for each y′, as they would in a refit, but nothing is sampled. The result
    is exact where both posteriors are Gaussian, and otherwise comes from the fit's own draws.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of ``pm.sample``, `sample` or `sample_bootstrap`, which may have been reloaded.
    row : label, tuple or dict, optional
        The coords of the observation to move, with one for each dim of the data; positions where
        there are no coords. By default, the observation nearest to the median.
    values : array_like, optional
        The values y′. By default 21, which reach 12 predictive sds each way within the support.
    model, var_name, loss
        As for `loo`.

    Returns
    -------
    xarray.Dataset
        Along the dim `value`: the divergence `kl` in nats, the `shift` of each parameter's mean in
        posterior sds, and `pareto_k`, which should be under 0.7. Its attrs say what was moved.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Flat("mu")
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0])
    ...     bayes, robust = pb.sample(loss=pb.LogLoss()), pb.sample(loss=pb.WSM())
    ...     curves = [pb.influence(fit, row=2, values=[15, 105]) for fit in (bayes, robust)]
    >>> curves[0]["kl"].values.round(1), curves[1]["kl"].values.round(1)
    (array([  10., 1000.]), array([0., 0.]))
    """
    return trace(Fitted.read(idata, model, loss), var_name, row, values)


def trace(fitted: Fitted, var_name: str | None, row: Any, values: Any) -> xr.Dataset:
    term = fitted.terms[choose(list(fitted.terms), var_name)]
    n_entries = sum(each.values.size for each in fitted.terms.values())
    fitted = replace(fitted, theta=thinned(fitted.theta, max(_ENTRIES // n_entries, _FEWEST_DRAWS)))
    data = observed_array(fitted.posterior.model, term.observation)
    where = _locate(data, term, row)
    values = default_values(fitted, var_name, row) if values is None else _read(values, term, where)

    labels, before = as_matrix(fitted.constrained(fitted.theta))
    carrier, found, shifts = Carrier(fitted, _affordable(fitted, n_entries)), [], []
    far = []
    for value in values:
        changed = data.values.copy()
        changed[where] = value
        carried = carrier.carry(_with_data(fitted, term, changed))
        found.append((carried.divergence, carried.pareto_k))
        far += [f"{value:.4g}"] * carried.is_rough
        shifts.append(as_matrix(fitted.constrained(carried.theta))[1] @ carried.weights)
    divergence, k = np.transpose(found)
    if far:
        warnings.warn(
            f"At {listed(far)} the posterior changes too much for the draws to follow, so the "
            "influence there is rough.",
            stacklevel=3,
        )
    with np.errstate(all="ignore"):
        shift = (np.array(shifts) - before.mean(axis=1)) / before.std(axis=1, ddof=1)
    coords = [data.get_index(dim)[i] for dim, i in zip(data.dims, where, strict=True)]
    return xr.Dataset(
        {
            "kl": ("value", divergence),
            "shift": (("value", "parameter"), shift),
            "pareto_k": ("value", k),
        },
        {"value": values, "parameter": labels},
        {
            "entry": f"{term.name}[{', '.join(map(label_text, coords))}]",
            "observed": float(data.values[where]),
        },
    )


def default_values(fitted: Fitted, var_name: str | None, row: Any) -> np.ndarray:
    """Return values around an entry's prediction, or around the data if there is none."""
    term = fitted.terms[choose(list(fitted.terms), var_name)]
    data = observed_array(fitted.posterior.model, term.observation)
    where = _locate(data, term, row)
    theta = thinned(fitted.theta, max(_ENTRIES // data.size, 100))
    try:
        simulated = replicate(term.observation, term.parameters, theta, np.random.default_rng(0))
        typical = np.moveaxis(simulated, 0, -1)[where]
    except CannotSimulate:
        typical = np.moveaxis(data.values.reshape(-1, *term.event_shape), 0, -1)[
            where[len(term.shape) :]
        ]
    low, centre, high = np.nanquantile(typical, [0.16, 0.5, 0.84])
    sd = (high - low) / 2 or np.nanstd(typical) or 1.0
    values = centre + sd * np.concatenate([-_STEPS[::-1], [0], _STEPS])
    values = np.round(values) + 0.0 if term.discrete else values
    is_possible = _is_possible(values, term, where, fitted.centre)
    if not is_possible.all():  # the curve then needs points between the centre and the end
        tails = [0.002, 0.02, 0.1] if not is_possible[0] else []
        tails += [0.9, 0.98, 0.998] if not is_possible[-1] else []
        inner = np.nanquantile(typical, tails, method="nearest")
        values = np.concatenate([values, inner])
        values = values[_is_possible(values, term, where, fitted.centre)]
    return np.unique(values)


def _affordable(fitted: Fitted, n_entries: int) -> int:
    """Return how many bootstrap draws to solve for each value. Too few would only add noise."""
    n_solved = min(_SOLVED_ENTRIES // n_entries, _MOST_SOLVED)
    return n_solved if n_solved >= _SOLVED_PER_PARAMETER * fitted.theta.shape[1] else 0


def _with_data(fitted: Fitted, term: DataTerm, data: np.ndarray) -> Objective:
    """Return the objective that a refit would have."""
    posterior, objective = fitted.posterior, fitted.objective
    if not posterior.has_pilot and fitted.resolved(term).bound.takes_other_data:
        y = np.where(np.isnan(data), term.values.reshape(data.shape), data)
        column = {term.y: y.reshape(term.values.shape)}
        losses = [(t, rows.rebound(column) if t is term else rows) for t, rows in objective.losses]
        return replace(objective, losses=losses)
    observations = [
        replace(each, data=pt.constant(data)) if each.name == term.name else each
        for each in posterior.observations
    ]
    return fitted.objective_of(build_posterior(posterior.model, observations, posterior.initvals))


def _locate(data: xr.DataArray, term: DataTerm, row: Any) -> Position:
    """Return the position of the entry that the user's coords name."""
    counts = term.counts.reshape(term.shape + (1,) * len(term.event_shape))
    is_used = np.broadcast_to(counts > 0, data.shape)
    if row is None:
        distance = np.abs(data.values - np.median(data.values[is_used]))
        return tuple(np.unravel_index(np.argmin(np.where(is_used, distance, np.inf)), data.shape))
    if not isinstance(row, Mapping):
        labels = row if isinstance(row, tuple) else (row,)
        row = dict(zip(data.dims, labels, strict=True)) if len(labels) == data.ndim else {}
    if set(row) != set(data.dims):
        raise ValueError(f"row must give a label for each dim of '{term.name}': {data.dims}.")
    where = []
    for dim in data.dims:
        index = data.get_index(dim)
        found = np.arange(len(index))[index.get_loc(row[dim])] if row[dim] in index else []
        if np.size(found) != 1:
            raise ValueError(
                f"'{term.name}' has {np.size(found)} rows with {dim} = {row[dim]!r}, and row must "
                f"name one. The labels are {listed(index)}."
            )
        where.append(int(np.ravel(found)[0]))
    if not is_used[tuple(where)]:
        raise ValueError(f"That row of '{term.name}' is missing or has no weight. Choose another.")
    return tuple(where)


def _read(values: Any, term: DataTerm, where: Position) -> np.ndarray:
    values = as_floats(values, "values").ravel()
    if not (len(values) and np.isfinite(values).all()):
        raise ValueError("values must be one or more finite numbers.")
    is_possible = _is_possible(values, term, where, term.parameters.probe)
    is_possible &= (values % 1 == 0) | (not term.discrete)
    if not is_possible.all():
        raise ValueError(
            f"'{term.name}' ({term.family}) cannot take the values "
            f"{listed([f'{x:g}' for x in values[~is_possible]])}."
        )
    return values


def _is_possible(
    values: np.ndarray, term: DataTerm, where: Position, theta: np.ndarray
) -> np.ndarray:
    try:
        term = with_expression(term)
    except NoLogScore:  # a simulator's range is not known
        return np.ones(len(values), bool)
    shape = term.shape + term.event_shape
    changed = np.tile(term.values.reshape(shape), (len(values), *[1] * len(shape)))
    np.moveaxis(changed, 0, -1)[where] = values
    rows = term.rows(term.expression).given({term.y: changed.reshape(-1, *term.values.shape)})
    row = np.ravel_multi_index(where[: len(term.shape)], term.shape) if term.shape else 0
    return np.isfinite(rows.values(term.at(theta))[:, row])
