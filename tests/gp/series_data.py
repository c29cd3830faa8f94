"""Simulated series, and the dense Gaussian process that the series tests compare with."""

import numpy as np
from sklearn.gaussian_process.kernels import Matern


def kernel(a, b, nu, ls):
    a, b = (np.reshape(x, (len(x), -1)) for x in (a, b))
    return Matern(ls, nu=nu)(a, b)


def draw(rng, K):
    return np.linalg.cholesky(K + 1e-10 * np.eye(len(K))) @ rng.normal(size=len(K))


def matern_series(rng, n=400, nu=1.5):
    t = np.linspace(0, 20, n)
    f = draw(rng, kernel(t, t, nu, 2.0))
    return t, f, f + 0.2 * rng.normal(size=n)


def contaminate(rng, y, share=0.1):
    is_outlier = rng.random(y.shape) < share
    return y + is_outlier * rng.uniform(3, 9, y.shape), is_outlier


def dense_posterior(K, cross, prior, z, noise):
    seen = ~np.isnan(z)
    A = K[np.ix_(seen, seen)] + np.diag(np.broadcast_to(noise, z.shape)[seen])
    gain = np.linalg.solve(A, cross[seen]).T
    return gain @ z[seen], prior - gain @ cross[seen]
