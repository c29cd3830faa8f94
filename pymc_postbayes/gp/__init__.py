"""Gaussian processes that outliers cannot move.

`fit` is one call from data to predictions, and `load` opens a saved fit. `RCGP` is the same model
in a PyMC model block. `suggest`, `ucb` and `expected_improvement` serve Bayesian optimisation.
"""

from pymc_postbayes.gp.acquisition import expected_improvement, suggest, ucb
from pymc_postbayes.gp.fitting import fit
from pymc_postbayes.gp.rcgp import RCGP
from pymc_postbayes.gp.regression import RegressionFit
from pymc_postbayes.gp.result import Fit, load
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
