"""The squared weight u = w² that score matching and the kernel Stein discrepancy share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.inputs import as_floats
from pymc_postbayes.core.profile import Reference, default_power
from pymc_postbayes.core.rows import Column

type Weight = str | Callable[[Any], Any]

_UNDERFLOW = 200  # in nats: beyond this a weight is zero, and the row's score may overflow


def check_weight(weight: Any) -> None:
    if isinstance(weight, type) or not (
        callable(weight) or (isinstance(weight, str) and weight == "auto")
    ):
        raise ValueError(
            'weight must be "auto", pb.weights.IMQ(centre, c), pb.weights.Constant() or a function '
            f"from y to w, not {weight!r}."
        )


def check_support(support: Any) -> tuple[float | None, float | None] | None:
    if support is None:
        return None
    ends = as_floats(support, "support")
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise ValueError(
            f"support must be (lower, upper), with None for an open end, not {support!r}."
        )
    lower, upper = (float(end) if np.isfinite(end) else None for end in ends)
    return lower, upper


def squared_weight(
    weight: Weight, density: Density, reference: Reference | None, columns: dict[Variable, Column]
) -> Variable:
    """Return u(y), at most 1 for the built-in weights, without any factor for units or ends.

    It has an entry for each row or, where a user's function gives them, for each component.
    """
    term = density.term
    if isinstance(weight, str):
        assert reference is not None
        return density_power_weight(density, reference, columns)
    try:
        u = term.of_data(weight, columns) ** 2
        found = term.evaluate(u, term.parameters.initial, columns)
        if found.size > 1 and found.shape not in (term.values.shape, (term.n_rows,)):
            raise ValueError(f"it has shape {found.shape}, and the data {term.values.shape}")
        if not np.isfinite(found).all():
            raise ValueError("it is not finite at every observation")
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The weight of '{term.name}' cannot be used: {error}. It must map each y to w, using "
            "operators and pm.math or pytensor.tensor functions."
        ) from error
    return u


def density_power_weight(
    density: Density, reference: Reference, columns: dict[Variable, Column]
) -> Variable:
    """Return (q̃(y) / q̃(mode))^γ, where q̃ is the row's density in z at the robust fit."""
    term = density.term
    power = default_power(term.event_size) * reference.power
    gone = ~(power * reference.deviance < _UNDERFLOW)
    if gone.any():
        typical = term.values[np.argmin(np.where(gone, np.inf, reference.deviance))]
        if reference.profile is not None:
            typical = density.support.from_real(reference.profile.mode)
        mask = gone if term.values.ndim == 1 else gone[:, None]
        columns[term.y] = Column(np.where(mask, typical, term.values))
    log_q = reference.envelope
    if log_q is None:
        log_q = density.frozen(density.log_q, reference.at, columns)
    deviance = term.column(columns, reference.peak) - log_q
    return term.column(columns, ~gone * reference.trust) * pt.exp(
        -term.column(columns, power) * deviance
    )
