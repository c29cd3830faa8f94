"""Generalised Bayesian inference for PyMC.

A loss (`WSM`, `MMD`, `DensityPower`, `KSD`, `LogLoss`) takes the place of a model's likelihood.
`sample` and `sample_bootstrap` apply one to an ordinary model, and `compare` and `plot_compare` set
the results beside those of ``pm.sample``. `loo`, `outliers`, `influence` and `sensitivity` look
into one fit, and `decide` acts on it. `Potential` and `generalise` put a loss into a model for any
PyMC sampler, and `standard` takes it out again. `gp`, `kalman` and `changepoint` hold the robust
Gaussian processes, filters and changepoint detectors.
"""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that a program
# waits only for what it calls.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
