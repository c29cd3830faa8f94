"""Robust Bayesian changepoint detection.

`detect` segments a whole series, and `Detector` raises alarms on a stream. Both take a model of one
segment: `Auto` (the default), `Robust`, `Standard`, or the published `ScoreMatching` with a
`Gaussian`, `GaussianMean`, `Exponential` or `Gamma` family for each column.
"""

from pymc_postbayes.changepoint.auto import Auto
from pymc_postbayes.changepoint.batch import detect
from pymc_postbayes.changepoint.conjugate import Robust, Standard
from pymc_postbayes.changepoint.families import Exponential, Gamma, Gaussian, GaussianMean
from pymc_postbayes.changepoint.online import Alarm, Detector, Update
from pymc_postbayes.changepoint.result import Segmentation
from pymc_postbayes.changepoint.score_matching import ScoreMatching

__all__ = [
    "Alarm",
    "Auto",
    "Detector",
    "Exponential",
    "Gamma",
    "Gaussian",
    "GaussianMean",
    "Robust",
    "ScoreMatching",
    "Segmentation",
    "Standard",
    "Update",
    "detect",
]
