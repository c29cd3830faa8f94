"""How a posterior depends on its learning rate."""

import warnings
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.core.inputs import as_floats, positive
from pymc_postbayes.diagnostics.carry import Carried, Carrier
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.summary import beside, summarise
from pymc_postbayes.diagnostics.table import listed
from pymc_postbayes.inference.metropolis.chains import run_chains


def sensitivity(
    idata: xr.DataTree,
    factors: Any = (0.5, 2.0),
    *,
    model: pm.Model | None = None,
    ci_prob: float | None = None,
    loss: Any = None,
) -> pd.DataFrame:
    """Tabulate each parameter with the learning rate multiplied by some factors.

    Where the data outweigh the prior, a factor c leaves the means alone and divides the sds by √c.
    A mean that shifts shows a prior in conflict with the data. The fit's own draws are moved and
    reweighted. Where that would be rough, as in a hierarchy, new ones are drawn without compiling.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of ``pm.sample`` or `sample`, which may have been reloaded.
    factors : array_like, default (0.5, 2)
        The multiples of every term's rate. 1 is always listed.
    model, loss
        As for `loo`.
    ci_prob : float, optional
        As for `compare`.

    Returns
    -------
    pandas.DataFrame
        A row for each parameter and factor, with the columns of `compare`, where `shift` is from
        the fit itself, and `pareto_k`, which should be under 0.7.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", mu, 1, observed=[3.0, 4.0, 5.0])
    ...     table = pb.sensitivity(pb.sample(loss=pb.LogLoss(), random_seed=1), [1 / 3, 3])
    >>> table.loc["mu", "mean"].round(1).tolist()
    [2.0, 3.0, 3.6]
    """
    factors = {positive(float(x), "A factor") for x in as_floats(factors, "factors").ravel()}
    fitted = Fitted.read(idata, model, loss)
    if fitted.is_bootstrap:
        raise ValueError(
            "A bootstrap takes its spread from the data, and not from a learning rate. To see "
            "what its prior does, compare it with a fit that has prior_weight=0."
        )
    carrier, tables, k, far = Carrier(fitted), {}, [], []
    for factor in sorted(factors | {1.0}):
        carried = _at_factor(carrier, factor)
        tables[factor] = summarise(fitted.constrained(carried.theta), ci_prob, carried.weights)
        k.append(carried.pareto_k)
        far += [f"{factor:g}"] * carried.is_rough
    if far:
        warnings.warn(
            f"At the factors {listed(far)} the posterior changes too much for the draws to follow, "
            "so those rows are rough. Use factors nearer to 1, or fit again at those rates.",
            stacklevel=2,
        )
    table = beside(tables, 1.0, "factor")
    return table.assign(pareto_k=np.tile(k, len(tables[1.0])))


def _at_factor(carrier: Carrier, factor: float) -> Carried:
    theta = carrier.fitted.theta
    if factor == 1:
        return Carried.unweighted(theta, 0.0)
    posterior = _scaled(carrier.fitted.posterior, factor)
    carried = carrier.carry(posterior.objective())
    if carried.is_rough and posterior.parameters.is_continuous:
        chains = run_chains(posterior, 1, len(theta), np.random.default_rng(0))
        return Carried.unweighted(chains.theta, carried.divergence) if chains else carried
    return carried


def _scaled(posterior: Posterior, factor: float) -> Posterior:
    """Multiply the losses, and the Gaussian terms that calibrate them, by a factor."""

    def scaled(resolved: ResolvedTerm) -> ResolvedTerm:
        pieces = []
        for rows in resolved.pieces:
            columns = dict(rows.columns)
            expression = resolved.term.column(columns, factor) * rows.expression
            pieces.append(rows.with_expression(expression, columns))
        top_up = None if resolved.top_up is None else factor * resolved.top_up
        return replace(resolved, pieces=pieces, top_up=top_up)

    other = copy(posterior)
    other.resolved = [scaled(each) for each in posterior.resolved]
    return other
