"""Generalised Bayesian inference for PyMC.

A loss (`WSM`, `MMD`, `DensityPower`, `KSD`, `LogLoss`) takes the place of a model's likelihood.
`sample` and `sample_bootstrap` apply one to an ordinary model, and `compare` and `plot_compare` set
the results beside those of ``pm.sample``. `loo`, `outliers`, `influence` and `sensitivity` look
into one fit, and `decide` acts on it. `Potential` and `generalise` put a loss into a model for any
PyMC sampler, and `standard` takes it out again. `gp`, `kalman` and `changepoint` hold the robust
Gaussian processes, filters and changepoint detectors.
"""

from importlib import import_module
from types import ModuleType

from pymc_postbayes import datasets, weights
from pymc_postbayes.decisions.decide import decide
from pymc_postbayes.diagnostics.compare import compare
from pymc_postbayes.diagnostics.influence import influence
from pymc_postbayes.diagnostics.loo import loo
from pymc_postbayes.diagnostics.outliers import outliers
from pymc_postbayes.diagnostics.plots import plot_compare, plot_influence, plot_weights
from pymc_postbayes.diagnostics.predictive import plot_predictive
from pymc_postbayes.diagnostics.sensitivity import sensitivity
from pymc_postbayes.inference.bootstrap.sample import sample_bootstrap
from pymc_postbayes.inference.sample import sample
from pymc_postbayes.losses.density_power import DensityPower
from pymc_postbayes.losses.ksd import KSD
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.losses.mmd import MMD
from pymc_postbayes.losses.tls import TLS
from pymc_postbayes.losses.wsm import WSM
from pymc_postbayes.measurement.errors import Berkson, Classical
from pymc_postbayes.model.potential import Potential
from pymc_postbayes.model.rewrite import generalise, standard
from pymc_postbayes.version import __version__

__all__ = [
    "KSD",
    "MMD",
    "TLS",
    "WSM",
    "Berkson",
    "Classical",
    "DensityPower",
    "LogLoss",
    "Potential",
    "__version__",
    "compare",
    "datasets",
    "decide",
    "generalise",
    "influence",
    "loo",
    "outliers",
    "plot_compare",
    "plot_influence",
    "plot_predictive",
    "plot_weights",
    "sample",
    "sample_bootstrap",
    "sensitivity",
    "standard",
    "weights",
]


def __getattr__(name: str) -> ModuleType:
    """Import the closed-form families on first use, so that only their users wait for them."""
    if name in ("changepoint", "gp", "kalman"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
