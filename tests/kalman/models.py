"""Models, simulated data and plain calculations that the filter's tests share."""

import json
from pathlib import Path

import numpy as np

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
LEVEL = {"F": 1, "H": 1, "Q": 0.1, "R": 1, "m0": 0, "P0": 10}
TRACKING = {
    "F": np.eye(4) + 0.1 * np.eye(4, k=2),
    "H": np.eye(2, 4),
    "Q": 0.1 * np.eye(4),
    "R": 10 * np.eye(2),
    "m0": np.array([0.0, 0, 1, 1]),
    "P0": np.eye(4),
}


def covariance(rng, size, *steps):
    root = rng.normal(size=(*steps, size, size + 2))
    return root @ root.mT / size


def random_model(rng, n, d, *steps):
    return {
        "F": 0.9 * np.linalg.qr(rng.normal(size=(*steps, n, n)))[0],
        "H": rng.normal(size=(*steps, d, n)),
        "Q": covariance(rng, n, *steps),
        "R": covariance(rng, d, *steps),
        "m0": rng.normal(size=n),
        "P0": covariance(rng, n),
    }


def simulate(rng, steps, F, H, Q, R, m0, P0):
    """Return the states and the observations of a constant model that starts at m0."""
    F, H, Q, R = map(np.atleast_2d, (F, H, Q, R))
    x, state = rng.multivariate_normal(np.zeros(len(F)), Q, steps), np.atleast_1d(m0)
    for t in range(steps):
        state = x[t] = x[t] + F @ state
    return x, x @ H.T + rng.multivariate_normal(np.zeros(len(H)), R, steps)


def dense_posterior(y, F, H, Q, R, m0, P0):
    """Return the mean and covariance of the whole path, by conditioning one large Gaussian."""
    steps, n = len(y), len(F)
    powers = [np.linalg.matrix_power(F, k) for k in range(steps + 1)]
    start = np.vstack(powers[1:])
    shocks = np.block(
        [[powers[max(t - s, 0)] * (s <= t) for s in range(steps)] for t in range(steps)]
    )
    mean = start @ m0
    cov = start @ P0 @ start.T + shocks @ np.kron(np.eye(steps), Q) @ shocks.T
    seen = ~np.isnan(y.ravel())
    design, noise = np.kron(np.eye(steps), H)[seen], np.kron(np.eye(steps), R)[np.ix_(seen, seen)]
    gain = np.linalg.solve(design @ cov @ design.T + noise, design @ cov).T
    mean = mean + gain @ (y.ravel()[seen] - design @ mean)
    return mean.reshape(steps, n), (cov - gain @ design @ cov).reshape(steps, n, steps, n)


def rmse(result, x, states=slice(None)):
    return np.sqrt(np.mean((result.state_mean.values - x)[..., states] ** 2))
