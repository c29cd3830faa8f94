"""Total least squares."""

from dataclasses import dataclass
from typing import Any

from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound, Loss


@dataclass(frozen=True)
class TLS(Loss):
    """Total least squares, for a Normal regression with `measurement_error`. It is not robust.

    With g the regression function and X a row's true covariate, given its record,

        ℓ = (y − E g(X))² / (2 V) + ½ log V,   V = σ² + Var g(X).

    For a line, V = σ² + slope² Var X, so this is an orthogonal distance once each axis is in units
    of its own error. The published objective is instead E (y − g(X))² / (1 + ‖∇g(X)‖²), which
    takes the two errors as equal, and so depends on the units.

    Examples
    --------
    >>> pb.TLS()  # see pb.Classical for a fit
    TLS()
    """

    def density(self, term: DataTerm) -> None:
        return None

    def bind(self, term: DataTerm, density: Any, reference: Any) -> Bound:
        raise ValueError(
            f"The loss of '{term.name}' is pb.TLS(), but none of its covariates has an error. Pass "
            "measurement_error to pb.sample_bootstrap, or use pb.LogLoss() for least squares."
        )
