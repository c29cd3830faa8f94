"""The maximum mean discrepancy."""

from dataclasses import dataclass
from typing import ClassVar

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.inputs import positive
from pymc_postbayes.core.profile import Reference
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound, Loss

# In noise sds. A location's error is then about 1.05 times that of least squares on clean data.
_DEFAULT_BANDWIDTH = 1.5


@dataclass(frozen=True)
class MMD(Loss):
    """The maximum mean discrepancy between the model and each row, for Normal data.

    With Y and Y′ drawn independently from the row's distribution, and the kernel
    k(a, b) = exp(−(a − b)² / (2 l²)), a row's loss is

        ℓ = c E k(Y, Y′) − 2 E k(Y, y).

    The published loss has c = 1. It answers outliers by inflating the noise scale, to imitate the
    mass that they took away. With a free mass, c is 0 for the rows that a pilot fit rejects.

    Parameters
    ----------
    kernel : "gaussian"
        The kernel k.
    bandwidth : "auto" or float, default "auto"
        l, in the units of y. "auto" is 1.5 times each row's noise sd under a robust pilot fit.
    free_mass : bool, optional
        Whether c is free. By default it is free under the automatic bandwidth, so that a given
        bandwidth yields the published loss.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 1000.0])
    ...     fit = pb.sample_bootstrap(loss=pb.MMD(), random_seed=1, progressbar=False)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    5.0
    """

    kernel: str = "gaussian"
    bandwidth: float | str = "auto"
    free_mass: bool | None = None

    needs_normaliser: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.kernel != "gaussian":
            raise ValueError(f'MMD\'s kernel must be "gaussian", not {self.kernel!r}.')
        object.__setattr__(self, "bandwidth", positive(self.bandwidth, "MMD's bandwidth", "auto"))
        if self.free_mass is None:
            object.__setattr__(self, "free_mass", self.bandwidth == "auto")

    def needs_pilot(self, term: DataTerm) -> bool:
        return self.bandwidth == "auto" or bool(self.free_mass)

    def check(self, density: Density) -> None:
        term = density.term
        if term.family != "Normal":
            raise ValueError(
                f"'{term.name}' is {term.family}, and pb.MMD handles only Normal data. "
                f"{density.advice}"
            )

    def bind(self, term: DataTerm, density: Density, reference: Reference) -> Bound:
        columns: dict[Variable, Column] = {}
        mu, sigma = term.distribution_parameters(columns)
        bandwidth = self.bandwidth
        if bandwidth == "auto":
            bandwidth = _DEFAULT_BANDWIDTH * reference.width
        length = term.column(columns, bandwidth)
        mass = term.column(columns, reference.keep if self.free_mass else 1)

        spread = 1 + (sigma / length) ** 2
        # The clip keeps the gradient at a remote row zero, where it would be 0 × ∞.
        weight = pt.exp(-(pt.clip((term.y - mu) / length, -1e100, 1e100) ** 2) / (2 * spread))
        loss = mass / pt.sqrt(2 * spread - 1) - 2 * weight / pt.sqrt(spread)
        return Bound(term, loss, columns, weight, {"bandwidth": bandwidth})
