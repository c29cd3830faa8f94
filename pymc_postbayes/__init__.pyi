from . import changepoint, datasets, gp, kalman, weights
from .decisions.decide import decide
from .diagnostics.compare import compare
from .diagnostics.influence import influence
from .diagnostics.loo import loo
from .diagnostics.outliers import outliers
from .diagnostics.plots import plot_compare, plot_influence, plot_weights
from .diagnostics.predictive import plot_predictive
from .diagnostics.sensitivity import sensitivity
from .inference.bootstrap.sample import sample_bootstrap
from .inference.sample import sample
from .losses.density_power import DensityPower
from .losses.ksd import KSD
from .losses.log_loss import LogLoss
from .losses.mmd import MMD
from .losses.tls import TLS
from .losses.wsm import WSM
from .measurement.errors import Berkson, Classical
from .model.potential import Potential
from .model.rewrite import generalise, standard
from .version import __version__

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
    "changepoint",
    "compare",
    "datasets",
    "decide",
    "generalise",
    "gp",
    "influence",
    "kalman",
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
