"""The maximum mean discrepancy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import LOG_FLOOR, Density
from pymc_postbayes.core.inputs import positive
from pymc_postbayes.core.kernels import DEFAULT_BANDWIDTH, PROFILES, Kernel
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.profile import Reference
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.term import DataTerm, NoDensity
from pymc_postbayes.graphs.smoothing import Smooth, as_column
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.losses.base import Bound, Loss
from pymc_postbayes.losses.density_power import require_normalised, usable_nodes
from pymc_postbayes.simulation.replicates import SimulatedTerm

_NODES, _MAX_NODES, _COUNT_NODES = 41, 401, 25


@dataclass(frozen=True)
class MMD(Loss):
    """The maximum mean discrepancy between the model and the data. It needs no log-density.

    With Y and Y′ drawn independently from a row's distribution, that row's loss is

        ℓ = c E k(Y, Y′) − 2 E k(Y, y).

    The published loss has c = 1. It answers outliers by inflating a scale or a tail, to imitate
    the mass that they took away. A free mass removes that bias: the model then has to explain
    only the share of the rows that are not outliers.

    The expectations are closed forms for Normal data, quadratures for other univariate densities,
    and simulated for the rest: ``pm.CustomDist`` with no `logp`, ``pm.Simulator``, and censored,
    mixed or multivariate distributions.

    Parameters
    ----------
    kernel : {"gaussian", "laplace", "imq"}, default "gaussian"
        At a distance of r bandwidths, k is exp(−r² / 2), exp(−r) or (1 + r²)^(−1/2).
    bandwidth : "auto", float or sequence of floats, default "auto"
        In the units of y. A sequence gives the sum of those kernels. "auto" is 1.5 times each
        row's noise sd under a robust fit or, for simulated rows with one distribution, the median
        distance between rows once each column is scaled robustly.
    free_mass : bool, optional
        Whether the mass is free. By default it is free under the automatic bandwidth, so that a
        given bandwidth yields the published loss.

    Examples
    --------
    >>> def skewed(a, b, size):
    ...     z = pm.Normal.dist(size=size)
    ...     return a + b * (z + pm.math.exp(z))
    >>> z = np.random.default_rng(1).normal(size=1000)
    >>> data = 3 + 2 * (z + np.exp(z)) + 500 * (np.arange(1000) < 100)
    >>> with pm.Model():
    ...     a, b = pm.Normal("a", 0, 10), pm.HalfNormal("b", 10)
    ...     y = pm.CustomDist("y", a, b, dist=skewed, observed=data)
    ...     fit = pb.sample_bootstrap(100, loss=pb.MMD(), random_seed=1, progressbar=False)
    >>> [round(float(fit.posterior[name].mean())) for name in ("a", "b")]
    [3, 2]
    >>> round(float(fit.calibration["outlier_share_y"]), 1)
    0.1
    """

    kernel: str = "gaussian"
    bandwidth: float | str | Sequence[float] = "auto"
    free_mass: bool | None = None

    needs_normaliser: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (isinstance(self.kernel, str) and self.kernel in PROFILES):
            raise ValueError(f"MMD's kernel must be one of {list(PROFILES)}, not {self.kernel!r}.")
        given: Any = self.bandwidth
        if np.ndim(given) == 1 and len(given):
            given = tuple(positive(each, "Each of MMD's bandwidths") for each in given)
        else:
            given = positive(given, "MMD's bandwidth", "auto")
        object.__setattr__(self, "bandwidth", given)
        if self.free_mass is None:
            object.__setattr__(self, "free_mass", given == "auto")

    @property
    def shape(self) -> tuple[Kernel, float | None]:
        """The kernel in multiples of a unit, and that unit, unless the data are to set it."""
        if self.bandwidth == "auto":
            return Kernel(self.kernel), None
        lengths = np.atleast_1d(self.bandwidth)
        return Kernel(self.kernel, tuple(map(float, lengths / lengths[0]))), float(lengths[0])

    def read(
        self, observation: Observation, parameters: Parameters
    ) -> tuple[DataTerm, Density | None]:
        try:
            term = DataTerm(observation, parameters)
            is_joint = term.n_rows == 1 and not observation.recipe.is_users
            if self._is_closed(term) or term.elementwise or is_joint:
                return term, self.density(term)
        except NoDensity:
            pass
        return SimulatedTerm(observation, parameters), None

    def needs_pilot(self, term: DataTerm) -> bool:
        return self.bandwidth == "auto" or bool(self.free_mass) or not self._is_closed(term)

    def check(self, density: Density) -> None:
        if density.term.is_custom:
            require_normalised(density)

    def bind(self, term: DataTerm, density: Density, reference: Reference) -> Bound:
        columns = dict(density.columns)
        kernel, given = self.shape
        unit = DEFAULT_BANDWIDTH * reference.width if given is None else given
        settings: dict[str, Any] = {"bandwidth": unit}
        mass = term.column(columns, reference.keep if self.free_mass else 1)
        if self.free_mass:
            settings["outlier_share"] = term.counts @ (1 - reference.keep * np.ones(term.n_rows))
            settings["outlier_share"] /= term.counts.sum()
        if not self._is_closed(term):
            loss = _by_quadrature(density, reference, kernel, unit, given is None, mass, columns)
            return Bound(term, loss, columns, None, settings)

        mu, sigma = term.distribution_parameters(columns)
        length = term.column(columns, unit)
        # The clip keeps the gradient at a remote row zero, where it would be 0 × ∞.
        gap, variance = pt.clip((term.y - mu) / length, -1e100, 1e100), (sigma / length) ** 2
        fit = normal_mean(kernel, gap, variance)
        loss = mass * normal_mean(kernel, None, 2 * variance) - 2 * fit
        return Bound(term, loss, columns, fit / normal_mean(kernel, None, variance), settings)

    def _is_closed(self, term: DataTerm) -> bool:
        return term.family == "Normal" and self.kernel == "gaussian"


def normal_mean(kernel: Kernel, gap: Any, variance: Variable) -> Variable:
    """Return E k(gap + e) for a Gaussian kernel and Normal e, in its unit. No gap is one of 0."""
    parts = []
    for length in kernel.lengths:
        precision = 1 / (length**2 + variance)
        height = length * pt.sqrt(precision)
        parts.append(height if gap is None else height * pt.exp(gap * gap * (-0.5 * precision)))
    return pt.add(*parts)


def _by_quadrature(
    density: Density,
    reference: Reference,
    kernel: Kernel,
    unit: Any,
    is_automatic: bool,
    mass: Variable,
    columns: dict[Variable, Column],
) -> Variable:
    """Return the loss as a mean over nodes, which a pilot fit places and a location moves.

    The automatic kernel acts on z, where the noise is most nearly Normal, and a given one on y.
    """
    term, support, profile = density.term, density.support, reference.profile
    assert profile is not None
    on_z = is_automatic or term.discrete or support.is_real_line
    size = _COUNT_NODES if term.discrete else _NODES
    if not (is_automatic or term.discrete):  # neighbours must be nearer than the bandwidth
        ends = support.from_real(profile.mode + np.array([[-1], [1]]) * profile.width)
        finest = np.median(ends[1] - ends[0]) / (unit * min(kernel.lengths))
        size = int(np.clip(12 * finest, _NODES, _MAX_NODES))
    z, spans = usable_nodes(profile, *profile.nodes(size))

    replace = {term.y: term.column(columns, support.from_real(z)[:, None])}
    data = support.to_real_graph(term.y, density.lower, density.upper) if on_z else term.y
    for slot, predictor in term.predictors.items():
        if predictor is density.location and on_z:
            replace[slot], data = pt.constant(0.0, dtype="float64"), data - slot
        elif predictor is density.location:
            z = z + profile.shift
            replace[term.y] = term.column(columns, support.from_real(z)[:, None])
    places = (z if on_z else support.from_real(z)) / unit
    [height] = rebuild([pt.exp(pt.maximum(density.log_q, LOG_FLOOR))], replace)
    chance = term.column(columns, spans[:, None]) * height

    check_memory(3 * len(z) * places.size, f"The MMD of '{term.name}'", "Use pb.DensityPower().")
    matrices = kernel((places.T[:, :, None] - places.T[:, None]) ** 2)
    if kernel.name == "laplace" and not term.discrete:  # the sum's error at the kernel's corner
        steps = np.gradient(places, axis=0).T * sum(1 / length for length in kernel.lengths)
        np.einsum("njj->nj", matrices)[:] -= np.minimum(np.abs(steps) / 6, 0.5)
    gap = pt.clip(data / term.column(columns, unit), -1e100, 1e100)
    fit = kernel((gap - term.column(columns, places[:, None])) ** 2)
    pairs = Smooth()(chance, term.column(columns, as_column(matrices)))
    return term.column(columns, len(z)) * chance * (mass * pairs - 2 * fit)
