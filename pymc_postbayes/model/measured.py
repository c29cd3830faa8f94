"""Giving the terms whose covariates have error a loss that allows for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.graphs.walk import sources
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.losses.mmd import MMD
from pymc_postbayes.measurement.errors import Berkson, Classical
from pymc_postbayes.measurement.loss import Measured, check_loss
from pymc_postbayes.model.observations import build_posterior


def with_errors(
    observations: Sequence[Observation], errors: Any, model: pm.Model, initvals: Any
) -> list[Observation]:
    laws = _read(errors, model)
    if not laws:
        return list(observations)
    own = [
        {data: laws[data] for x in each.arguments for data in sources(x, list(laws))}
        for each in observations
    ]
    if unused := [data.name for data in laws if not any(data in each for each in own)]:
        raise ValueError(
            f"measurement_error names {unused}, on which no observed variable depends."
        )

    ignoring = []
    for each, used in zip(observations, own, strict=True):
        if used:
            check_loss(each, next(iter(laws.values())).objective == "published")
            loss = MMD() if isinstance(each.loss, MMD) else LogLoss()
            each = replace(each, loss=loss, learning_rate=1.0)
        ignoring.append(each)
    naive = build_posterior(model, ignoring, initvals)
    start = naive.start
    if not naive.has_pilot:
        start = naive.objective().descend(start, tolerance=1e-2).theta[0]

    found = []
    for each, used, resolved in zip(observations, own, naive.resolved, strict=True):
        reference = resolved.judge.reference if resolved.judge else None
        measured = Measured(each.loss, used, start, reference)
        found.append(replace(each, loss=measured, learning_rate=None) if used else each)
    return found


def _read(errors: Any, model: pm.Model) -> dict[Variable, Berkson | Classical]:
    errors = {} if errors is None else errors
    if not isinstance(errors, Mapping) or not all(
        isinstance(law, Berkson | Classical) for law in errors.values()
    ):
        raise TypeError(
            'measurement_error must be a mapping such as {"x": pb.Berkson(pm.Normal.dist(0, 1))}, '
            f"not {errors!r}."
        )
    available = {data.name: data for data in model.data_vars}
    named = {getattr(key, "name", key): law for key, law in errors.items()}
    if unknown := [name for name in named if name not in available]:
        raise ValueError(
            f"measurement_error names {unknown}, but the model's pm.Data are {list(available)}. "
            "Wrap the covariate in pm.Data."
        )
    if len({(law.alpha, law.objective) for law in named.values()}) > 1:
        raise ValueError(
            f"The errors of {list(named)} must have one alpha and one objective, since a row's "
            "covariates share one Dirichlet process."
        )
    return {available[name]: law for name, law in named.items()}
