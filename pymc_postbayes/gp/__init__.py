"""Gaussian processes that outliers cannot move."""

from pymc_postbayes.gp.result import Fit, load

__all__ = ["Fit", "load"]
