"""Carrying a quadratic loss from one fit to the next, so that earlier data are never read again."""

from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_postbayes.calibration.posterior import Earlier, Posterior
from pymc_postbayes.core.objective import Quadratic

_MAX_SIZE = 1000


def summarise(posterior: Posterior, theta: np.ndarray) -> dict[str, xr.DataArray]:
    """Return the whole loss, earlier data included, as arrays; or none if it is not quadratic."""
    parameters, objective = posterior.parameters, posterior.objective()
    loss = replace(objective, log_priors=objective.log_priors[len(posterior.log_priors) :])
    has_plain_data = any(var in posterior.model.observed_RVs for var in posterior.others)
    if has_plain_data or parameters.size > _MAX_SIZE or loss.degree(parameters.blocks) > 2:
        return {}
    labels = parameters.labels
    n_rows = sum(term.counts.sum() for term in posterior.terms) + (
        posterior.earlier.n_rows if posterior.earlier else 0
    )
    return {
        "loss_centre": xr.DataArray(theta, {"entry": labels}, "entry", attrs={"n_rows": n_rows}),
        "loss_gradient": xr.DataArray(loss.value_and_gradient(theta[None])[1][0], dims="entry"),
        "loss_hessian": xr.DataArray(
            loss.hessian(theta, exact=True), dims=("entry", "other_entry")
        ),
    }


def recall(previous: xr.DataTree | None) -> Earlier | None:
    """Read back what `summarise` stored."""
    if previous is None:
        return None
    if not isinstance(previous, xr.DataTree) or "calibration" not in previous.children:
        raise TypeError("previous must be a result of pb.sample.")
    stored = previous.children["calibration"].to_dataset()
    if "loss_hessian" not in stored:
        raise ValueError(
            "The previous fit cannot be updated, because its loss is not quadratic in the free "
            f"variables, they are over {_MAX_SIZE}, or it was not drawn exactly. Fit all the "
            "data at once."
        )
    centre = stored["loss_centre"]
    loss = Quadratic(
        np.arange(centre.size),
        centre.values,
        stored["loss_hessian"].values,
        stored["loss_gradient"].values,
    )
    return Earlier(
        loss, [str(label) for label in centre["entry"].values], float(centre.attrs["n_rows"])
    )
