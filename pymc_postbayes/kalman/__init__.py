"""Kalman filters that outliers cannot move.

`StateSpace` is a linear model, and `Extended` and `Ensemble` are nonlinear ones. `Potential` learns
a linear model's parameters inside PyMC, and `sample_states` then draws its states. `load` opens the
checkpoint of an `OnlineFilter`.
"""

from pymc_postbayes.kalman.ensemble import Ensemble
from pymc_postbayes.kalman.extended import Extended
from pymc_postbayes.kalman.model import StateSpace
from pymc_postbayes.kalman.online import OnlineFilter, Update, load
from pymc_postbayes.kalman.potential import Potential, sample_states

__all__ = [
    "Ensemble",
    "Extended",
    "OnlineFilter",
    "Potential",
    "StateSpace",
    "Update",
    "load",
    "sample_states",
]
