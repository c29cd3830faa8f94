"""Leave-one-out cross-validation that is valid for a generalised posterior."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.density import LogDensity
from pymc_postbayes.diagnostics.draws import choose, group
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.held_out import HeldOut
from pymc_postbayes.diagnostics.psis import good_k
from pymc_postbayes.diagnostics.scores import UNGROUPED, total

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO

_MAX_COPIES = 10**7


def loo(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    var_name: str | None = None,
    loss: Any = None,
    refit: bool | None = None,
) -> "ELPDDataLOO":
    """Estimate the log score Σ_i log p(y_i | the other rows), for any kind of fit.

    Row i is removed by weighting each draw by exp(+learning_rate × loss_i), with Pareto
    smoothing, and is then scored by its true log-density. ``az.loo`` weights by the likelihood,
    which a robust fit did not use. For a bootstrap, the weights shift the draws by as much as
    leaving the row out shifts the loss's minimum.

    Outliers dominate this total, so it tends to favour a fit that stretches to cover them.
    `compare` gives a trimmed score and the CRPS beside it.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of ``pm.sample``, `sample` or `sample_bootstrap`, which may have been reloaded.
    model : pm.Model, optional
        The model that was fitted, by default that of the enclosing block. It is not changed.
    var_name : str, optional
        The observed variable to score, if there are several.
    loss : loss or dict, optional
        The fit's loss, needed only if it holds a function or an array.
    refit : bool, optional
        Whether a row with unreliable weights gets draws moved to the fit without it. By default it
        does, except in an ordinary fit, whose result is then that of ``az.loo``.

    Returns
    -------
    arviz_stats.utils.ELPDDataLOO
        With `elpd_i` and `pareto_k` for each row, so that ``az.compare`` takes it. Under frequency
        weights the unit is one copy of a row, and the result is that of the repeated rows. For a
        bootstrap with `groups` the unit is a group, which is left out and scored as a whole.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 15.0])
    ...     score = pb.loo(pb.sample(loss=pb.WSM(), random_seed=1))
    >>> score.elpd_i.values[:5].round()
    array([-2., -1., -1., -1., -2.])
    """
    from arviz_stats.utils import ELPDDataLOO  # it takes a second to import

    fitted = Fitted.read(idata, model, loss)
    term = fitted.terms[choose(list(fitted.terms), var_name)]
    density = LogDensity(term)
    refit = not fitted.is_ordinary if refit is None else refit
    held = HeldOut.of(fitted, term, fitted.groups, refit, _efficiency(fitted))
    without, within = held.log_scores(density)
    elpd, error = total(without, term.counts, fitted.groups.get(term.name, UNGROUPED))
    limit, is_scored = good_k(len(fitted.theta)), held.folds.removed[term].sum(axis=1) > 0
    if n_unreliable := np.count_nonzero((held.pareto_k > limit) & is_scored):
        advice = "" if refit else " Pass refit=True to move the draws to the fit without each."
        warnings.warn(
            f"{n_unreliable} of the {'groups' if held.folds.are_groups else 'rows'} of "
            f"'{term.name}' have a Pareto k above {limit:.2f}, so their scores may be too "
            f"high.{advice}",
            stacklevel=2,
        )
    if held.folds.are_groups:
        coords = [(f"{term.name}_group", np.flatnonzero(is_scored))]
        by_group = held.folds.removed[term] @ without, held.pareto_k
        scores, k = (xr.DataArray(each[is_scored], coords, name=term.name) for each in by_group)
    else:
        rows, shares = _copies(term)
        scores = _pointwise(fitted, term, without, rows) * shares
        k = _pointwise(fitted, term, held.pareto_k, rows)
    return ELPDDataLOO(
        elpd=elpd,
        se=error,
        p=total(within, term.counts)[0] - elpd,
        n_samples=len(fitted.theta),
        n_data_points=scores.size,
        scale="log",
        warning=bool(n_unreliable),
        good_k=limit,
        elpd_i=scores,
        pareto_k=k,
    )


def _efficiency(fitted: Fitted) -> float:
    """Return the effective share of the draws, which sets the tail's length, as ArviZ finds it."""
    from arviz_stats import ess

    draws = group(fitted.tree, "posterior")
    is_independent = fitted.attrs.get("inference_method") in ("analytic", "bootstrap")
    if draws.sizes["chain"] == 1 or (is_independent and not fitted.is_ordinary):
        return 1.0
    sizes = ess(draws, method="mean")
    return float(np.nanmean(np.hstack([np.ravel(x) for x in sizes.values()])) / len(fitted.theta))


def _copies(term: DataTerm) -> tuple[np.ndarray, np.ndarray | float]:
    """Return the rows to list, each as often as it counts; failing that, once and with a factor."""
    counts = term.counts
    if np.all(counts % 1 == 0) and counts.sum() <= max(_MAX_COPIES, term.n_rows):
        return np.repeat(np.arange(term.n_rows), counts.astype(int)), 1.0
    return np.flatnonzero(counts), counts[counts > 0]


def _pointwise(
    fitted: Fitted, term: DataTerm, values: np.ndarray, rows: np.ndarray
) -> xr.DataArray:
    array = fitted.per_row(term, values)
    if np.all(term.counts == 1):
        return array
    where = np.unravel_index(rows, term.shape)
    along = array.dims[0] if array.ndim == 1 else f"{term.name}_row"
    return array.isel(
        {dim: xr.Variable([along], index) for dim, index in zip(array.dims, where, strict=True)}
    )
