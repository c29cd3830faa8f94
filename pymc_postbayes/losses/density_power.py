"""The density-power loss."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_postbayes.core.density import LOG_FLOOR, Density
from pymc_postbayes.core.inputs import positive
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.profile import Profile, Reference, default_power
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.term import DataTerm, NoDensity
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.losses.base import Bound, Loss

_NODES, _GRID, _MAX_GRID = 49, 32, 2**15


@dataclass(frozen=True)
class DensityPower(Loss):
    """The density-power loss of Basu and others, for scalar rows with a normalised density.

        ℓ = ∫ p_θ(t)^(1+γ) dt / (1 + γ) − p_θ(y)^γ / γ

    It takes no derivative in y, so it suits kinked densities, mixtures and binary data. The
    integral is a closed form for Normal data, and otherwise a sum over nodes placed by a pilot fit.

    Parameters
    ----------
    power : "auto" or float, default "auto"
        γ. A larger one is more robust and less efficient. A number gives the formula as it stands.
        "auto" is 0.4 with two changes. Where the support has ends, p is the density of log y or
        logit y, so that values near an end have no undue pull. And rows that the pilot rejects
        lose their integral, which would otherwise inflate a scale.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Laplace("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 1000.0])
    ...     fit = pb.sample(loss=pb.DensityPower(), random_seed=1)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    5.0
    """

    power: float | str = "auto"

    needs_normaliser: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", positive(self.power, "DensityPower's power", "auto"))

    def needs_pilot(self, term: DataTerm) -> bool:
        return self.power == "auto" or term.family != "Normal"

    def check(self, density: Density) -> None:
        term = density.term
        if term.event_size > 1:
            raise ValueError(
                f"'{term.name}' ({term.family}) is multivariate, and pb.DensityPower integrates "
                f"only over scalar rows. {density.advice}"
            )
        if term.is_custom:
            require_normalised(density)

    def bind(self, term: DataTerm, density: Density, reference: Reference) -> Bound:
        columns = dict(density.columns)
        power = default_power(1) if self.power == "auto" else float(self.power)
        mass = term.column(columns, reference.keep if self.power == "auto" else 1)
        if term.family == "Normal":
            mu, sigma = term.distribution_parameters(columns)
            weight = pt.exp(-power / 2 * pt.clip((term.y - mu) / sigma, -1e100, 1e100) ** 2)
            height = (2 * np.pi * sigma**2) ** (-power / 2)
            loss = height * (mass * (1 + power) ** -1.5 - weight / power)
            return Bound(term, loss, columns, weight, {"power": power})

        log_p = density.log_q if self.power == "auto" else density.logp
        integrand = pt.exp(pt.maximum(density.log_q + power * log_p, LOG_FLOOR))
        assert reference.profile is not None
        if term.elementwise:
            integral, work = _integrate_row(integrand, reference.profile, columns), 0
        else:
            integral, work = _integrate_rows(integrand, reference)
        gone = ~(reference.deviance < -LOG_FLOOR)
        if gone.any():
            typical = density.support.from_real(reference.profile.mode)
            columns[term.y] = Column(np.where(gone, typical, term.values))
        fit = term.column(columns, ~gone) * pt.exp(power * pt.maximum(log_p, LOG_FLOOR))
        loss = mass * integral / (1 + power) - fit / power
        return Bound(term, loss, columns, None, {"power": power}, work)


def usable_nodes(
    profile: Profile, z: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give no span to nodes so remote that the density's gradient could overflow there."""
    usable = profile.density.log_q_at(z, profile.at) > profile.peak + LOG_FLOOR
    used = (usable & (spans > 0)).any(axis=1)
    return np.where(usable, z, profile.centre)[used], (spans * usable)[used]


def _integrate_row(
    integrand: Variable, profile: Profile, columns: dict[Variable, Column]
) -> Variable:
    """Return the integral over z as a mean over nodes, which move with a location."""
    density, term = profile.density, profile.density.term
    z, spans = usable_nodes(profile, *profile.nodes(_NODES))
    replace = {term.y: term.column(columns, density.support.from_real(z)[:, None])}
    for slot, predictor in term.predictors.items():
        if predictor is density.location:
            replace[slot] = pt.constant(0.0, dtype="float64")
    return term.column(columns, len(z) * spans[:, None]) * rebuild([integrand], replace)[0]


def _integrate_rows(integrand: Variable, reference: Reference) -> tuple[Variable, int]:
    """Return the integral and its number of nodes, which are even as there may be several modes."""
    profile = reference.profile
    assert profile is not None
    density, n_rows = profile.density, profile.density.term.n_rows
    kept, margin = density.z[reference.keep > 0], np.max(profile.width)
    margin = max(6 * margin, 0.25 * np.ptp(kept))
    if density.term.discrete:
        low = max(np.floor(kept.min() - margin), np.min(density.support.lower))
        grid = np.arange(low, min(kept.max() + margin, np.max(density.support.upper)) + 1)
        span = 1.0
    else:
        grid, span = _resolving_grid(reference, kept.min() - margin, kept.max() + margin)

    if density.is_identical:  # one integral serves all rows, so the rows share out the nodes
        shape = (-(-len(grid) // n_rows), n_rows)
        z = np.resize(grid, shape)
        spans = span * (np.arange(z.size) < len(grid)).reshape(shape)
    else:
        z, spans = np.repeat(grid[:, None], n_rows, axis=1), np.full((len(grid), n_rows), span)
    z, spans = usable_nodes(profile, z, spans)
    nodes = pt.specify_shape(pt.constant(density.support.from_real(z)), z.shape)
    parts = spans * vectorize_graph(integrand, {density.term.y: nodes})
    return parts.sum() if density.is_identical else parts.sum(axis=0), z.size


def _resolving_grid(reference: Reference, low: float, high: float) -> tuple[np.ndarray, float]:
    """Return even nodes, and their spacing, between which no component of a mixture can hide."""
    assert reference.profile is not None
    density, at = reference.profile.density, reference.profile.at
    n_rows, is_shared = density.term.n_rows, density.is_identical
    at_data = np.where(reference.keep > 0, density.rows.values(at)[0], -np.inf)
    name, size, coarse = f"'{density.term.name}'", _GRID, np.zeros(1)
    while size <= _MAX_GRID:
        check_memory(
            4 * size * (1 if is_shared else n_rows), f"The loss of {name}", "Use pb.WSM()."
        )
        grid = np.linspace(low, high, size + 1)
        if is_shared:  # the rows share out the nodes
            z = np.resize(grid, (size // n_rows + 1, n_rows))
            log_q = density.log_q_at(z, at).reshape(-1, 1)[: size + 1]
        else:
            log_q = density.log_q_at(grid[:, None], at)
        with np.errstate(over="ignore"):
            fine = np.exp(2 * (log_q - at_data.max())).sum(axis=0) / size
        if np.allclose(coarse, fine, 3e-3, 0) and np.all(log_q.max(axis=0) > at_data - 0.2):
            # A shared grid is cheap, so it keeps a margin for the posterior's narrower components.
            grid = np.linspace(low, high, 2 * size if is_shared else 3 * size // 4)
            return grid, grid[1] - grid[0]
        size, coarse = 2 * size, fine
    raise ValueError(
        f"{name} has a component too narrow, beside the range of its data, for "
        "pb.DensityPower to integrate. Transform the data, or use pb.WSM()."
    )


def require_normalised(density: Density) -> None:
    term, parameters = density.term, density.term.parameters
    for theta in (parameters.probe, parameters.initial):
        profile = Profile.find(density, term.at(theta))
        z, spans = profile.nodes(401)
        with np.errstate(over="ignore"):
            total = np.median((spans * np.exp(density.log_q_at(z, profile.at))).sum(axis=0))
        if not abs(total - 1) < 0.05:
            raise NoDensity(
                f"The density of '{term.name}' integrates to {total:.3g}, and this loss "
                "needs it normalised. Use pb.WSM(), which does not."
            )
