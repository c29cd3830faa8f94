"""Gaussian processes that outliers cannot move."""

from pymc_postbayes.gp.fitting import fit
from pymc_postbayes.gp.regression import RegressionFit
from pymc_postbayes.gp.result import Fit, load

__all__ = ["Fit", "RegressionFit", "fit", "load"]
