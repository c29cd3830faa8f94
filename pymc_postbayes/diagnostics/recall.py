"""Rebuilding a fit's losses from its model and from what the result records of them."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_postbayes import weights
from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.diagnostics.draws import SAMPLE_DIMS, group, stored_data
from pymc_postbayes.graphs.walk import sources
from pymc_postbayes.inference.record import CALIBRATION_FORMAT
from pymc_postbayes.losses.density_power import DensityPower
from pymc_postbayes.losses.ksd import KSD
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.losses.mmd import MMD
from pymc_postbayes.losses.wsm import WSM
from pymc_postbayes.model.observations import (
    assign,
    build_posterior,
    by_name,
    check_loss,
    find_observations,
)

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (WSM, MMD, DensityPower, KSD, LogLoss, weights.IMQ, weights.Constant)
}


def recall_posterior(fit: xr.DataTree, model: pm.Model, loss: Any) -> Posterior:
    """Resolve the losses that were sampled. The pilot is seeded, so they come out as they were."""
    found = [each for each in find_observations(model) if _is_informative(each, model)]
    if not found:
        raise ValueError("The model has no observed variable that depends on a free variable.")
    stored = group(fit, "calibration")
    if "loss" not in stored:
        return build_posterior(model, _unrecorded(fit, found, loss))
    if stored.attrs["format_version"] > CALIBRATION_FORMAT:
        raise ValueError("The fit was stored by a later version of pymc_postbayes. Upgrade it.")
    stored = _with_later_fields(stored)
    given = by_name(loss, [each.name for each in found], "loss")
    if absent := sorted(set(map(str, stored["loss_term"].values)) - set(given)):
        raise ValueError(f"The fit has losses on {absent}, which the model does not observe.")
    observations = [_recorded(each, stored, given[each.name]) for each in found]
    posterior = build_posterior(model, observations)
    n_rows = sum(term.counts.sum() for term in posterior.terms)
    is_updated = "loss_centre" in stored and stored["loss_centre"].attrs["n_rows"] > n_rows + 1e-6
    if is_updated:
        raise ValueError(
            "The fit was updated with previous=, and the model lacks its earlier rows. Fit all "
            "the data at once to judge it."
        )
    pilot = {rv.name: stored.get(f"pilot_{rv.name}") for rv in posterior.rvs}
    if any(value is None for value in pilot.values()) or _has_pilot(posterior, pilot, fit):
        return posterior
    # The result does not record initvals, which may have led the pilot to another mode.
    start = {name: np.asarray(value) for name, value in pilot.items()}
    posterior = build_posterior(model, observations, start)
    if not _has_pilot(posterior, pilot, fit):
        raise ValueError(
            "The model's pilot fit is not the one that the result records, so its priors or "
            "covariates differ. Pass the model that was fitted."
        )
    return posterior


def read_loss(text: str) -> Any:
    """Turn the repr of a loss back into it. Return None if the text does not hold all of it."""

    def build(node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        options = {str(each.arg): build(each.value) for each in node.keywords}
        return _CLASSES[ast.unparse(node.func)](**options)

    try:
        return build(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, ValueError, TypeError):
        return None


def _with_later_fields(stored: xr.Dataset) -> xr.Dataset:
    """Complete a record of release 0.2, which marked measurement error only in the loss's text."""
    if "has_measurement_error" in stored:
        return stored
    marks = [" with measurement error " in str(text) for text in stored["loss"].values]
    return stored.assign(has_measurement_error=("loss_term", marks))


def _is_informative(observation: Observation, model: pm.Model) -> bool:
    return any(sources(var, model.free_RVs) for var in observation.arguments)


def _ordinary(observation: Observation) -> Observation:
    return replace(observation, loss=LogLoss(), learning_rate=1.0, counts=None)


def _unrecorded(fit: xr.DataTree, found: Sequence[Observation], loss: Any) -> list[Observation]:
    """Read a result of PyMC's own samplers, in which data under a loss are not observed."""
    observations = []
    for each in assign(found, loss, None):
        if stored_data(fit, each.name) is not None and each.recipe.is_distribution:
            each = _ordinary(each)
        elif each.loss is None and "sample_stats" in fit.children:
            raise ValueError(
                f"The fit has no observed data for '{each.name}', as when pm.sample runs on a "
                "model from pb.generalise. Pass that model, which declares the loss."
            )
        observations.append(_ordinary(each) if each.loss is None else each)
    return observations


def _recorded(observation: Observation, stored: xr.Dataset, given: Any) -> Observation:
    name = observation.name
    if name not in stored["loss_term"].values:
        return _ordinary(observation)
    entry = stored.sel(loss_term=name)
    text = str(entry["loss"].item())
    if entry["has_measurement_error"].item():
        raise ValueError(
            f"'{name}' was fitted with measurement error, so its rows' true covariates, at which "
            "the model predicts, are not known."
        )
    loss = read_loss(text)
    if loss is None:
        if given is not None:
            check_loss(given, name, observation.recipe.is_distribution)
        loss = observation.loss if given is None else given
        if repr(loss).partition("(")[0] != text.partition("(")[0]:
            raise ValueError(
                f"The loss of '{name}' holds a function or an array, which a result cannot store: "
                f"{text}. Pass it again as loss=."
            )
    rate = "auto" if entry["rate_is_calibrated"].item() else float(entry["learning_rate"])
    counts, groups = (stored.get(f"{field}_{name}") for field in ("frequency_weights", "groups"))
    return replace(
        observation,
        loss=loss,
        learning_rate=rate,
        counts=None if counts is None else np.nan_to_num(counts.values),
        groups=None if groups is None else np.nan_to_num(groups.values).astype(int),
    )


def _has_pilot(posterior: Posterior, pilot: dict[str, Any], fit: xr.DataTree) -> bool:
    """Say whether the pilot lies within a posterior sd of the recorded one."""
    draws = group(fit, "posterior")
    for rv in posterior.rvs:
        found = np.ravel(posterior.parameters.at(rv, posterior.start))
        if rv.name not in draws or draws[rv.name].isel(chain=0, draw=0).size != found.size:
            return True  # reading the draws names this fault
        sd = np.ravel(draws[rv.name].std(SAMPLE_DIMS))
        if np.any(np.abs(found - np.ravel(pilot[rv.name])) > sd + 1e-9 * np.abs(found)):
            return False
    return True
