"""Gaussian processes that outliers cannot move.

`fit` is one call from data to predictions, `fit_series` does it in linear time for series, and
`load` opens a saved fit. `RCGP` is the same model in a PyMC model block. `suggest`, `ucb` and
`expected_improvement` serve Bayesian optimisation.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pymc_postbayes.gp.acquisition import expected_improvement, suggest, ucb
from pymc_postbayes.gp.fitting import fit
from pymc_postbayes.gp.rcgp import RCGP
from pymc_postbayes.gp.regression import RegressionFit
from pymc_postbayes.gp.result import Fit, load

if TYPE_CHECKING:
    from pymc_postbayes.gp.series.fitting import fit_series

__all__ = [
    "RCGP",
    "Fit",
    "RegressionFit",
    "expected_improvement",
    "fit",
    "fit_series",
    "load",
    "suggest",
    "ucb",
]


def __getattr__(name: str) -> Any:
    """Import the series GP on first use: Numba takes longer to load than a small fit to run."""
    if name == "fit_series":
        return import_module(f"{__name__}.series.fitting").fit_series
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
