"""What a result records of the losses: its attrs, `robust_weight` and `calibration`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.version import __version__

# From arrays, and any dims that differ from the model's, to a Dataset with the model's coords.
type Labeller = Callable[..., xr.Dataset]

CALIBRATION_FORMAT = 1
_DOWNWEIGHTED = 0.1


def describe(posterior: Posterior) -> dict[str, Any]:
    """Return the attrs of the posterior group: one value for one term, and otherwise lists."""
    columns: Mapping[str, list] = {
        "loss_terms": [term.name for term in posterior.terms],
        "loss": [repr(term.observation.loss) for term in posterior.terms],
        "learning_rate": [each.rate for each in posterior.resolved],
    }
    return {
        **{name: values if len(values) > 1 else values[0] for name, values in columns.items()},
        "pymc_postbayes_version": __version__,
        "pymc_version": pm.__version__,
        "pytensor_version": pytensor.__version__,
    }


def robust_weights(posterior: Posterior, theta: np.ndarray, label: Labeller) -> xr.Dataset:
    arrays = {}
    for resolved in posterior.resolved:
        term, weights = resolved.term, resolved.robust_weights(theta)
        if weights is None:
            continue
        low = term.counts * (weights < _DOWNWEIGHTED) / term.counts.sum()
        attrs = {"share_downweighted": low.sum()}
        if resolved.judge is not None and term.event_size == 1:
            above = resolved.judge.density.z > resolved.judge.reference.mode
            attrs |= {"share_above": low @ above, "share_below": low @ ~above}
        arrays[term.name] = _per_row(term, weights, label).assign_attrs(attrs)
    return xr.Dataset(arrays)


def calibration(posterior: Posterior, label: Labeller) -> xr.Dataset:
    parameters, terms = posterior.parameters, posterior.terms
    table: Mapping[str, Any] = {
        "loss": np.array([repr(term.observation.loss) for term in terms], object),
        "learning_rate": [each.rate for each in posterior.resolved],
        "rate_is_calibrated": [term.observation.learning_rate == "auto" for term in terms],
        "is_guarded": [each.is_guarded for each in posterior.resolved],
        "has_measurement_error": [term.observation.loss.has_measurement_error for term in terms],
    }
    arrays: dict[str, Any] = {name: ("loss_term", column) for name, column in table.items()}
    if posterior.has_pilot:
        pilot = label({rv.name: parameters.at(rv, posterior.start) for rv in parameters.rvs})
        arrays |= {f"pilot_{name}": array for name, array in pilot.items()}
    for term, resolved in zip(terms, posterior.resolved, strict=True):
        settings = dict(resolved.bound.settings)
        if term.observation.counts is not None:
            settings["frequency_weights"] = term.counts
        if term.groups is not None:
            settings["groups"] = term.groups
        for setting, value in settings.items():
            by_row = np.size(value) == term.n_rows > 1
            stored = _per_row(term, np.ravel(value), label) if by_row else np.mean(value)
            arrays[f"{setting}_{term.name}"] = stored
    coords = {"loss_term": [term.name for term in terms]}
    return xr.Dataset(arrays, coords, {"format_version": CALIBRATION_FORMAT})


def _per_row(term: DataTerm, values: np.ndarray, label: Labeller) -> xr.DataArray:
    values = np.where(term.missing, np.nan, values).reshape(term.shape)
    dims = list(term.observation.dims or ())[: len(term.shape)]
    return label({term.name: values}, dims={term.name: dims})[term.name]
