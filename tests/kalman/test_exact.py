"""The filters against the authors' numbers, statsmodels and dense Gaussian algebra."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from pymc_postbayes import weights
from pymc_postbayes.kalman import Extended, StateSpace
from pymc_postbayes.kalman.ensemble import masked_update
from tests.kalman.models import REFERENCE, dense_posterior, random_model, simulate

LINEAR = dict(REFERENCE["linear"]["inputs"])
LINEAR_Y = LINEAR.pop("y")


def close(found, expected, tolerance=1e-9):
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def diagonals(result):
    return np.diagonal(result.state_cov.values, axis1=1, axis2=2)


def check_against(result, expected):
    close(result.state_mean, expected["means"])
    close(result.state_cov[4::5], expected["covs"])
    close(result.weight, expected["weight"])


@pytest.mark.parametrize(
    "name, weight", [("kf", None), ("imq", weights.IMQ(c=4)), ("tmd", weights.Threshold(3))]
)
def test_published_linear_filters(name, weight):
    result = StateSpace(**LINEAR).filter(LINEAR_Y, weight)
    check_against(result, REFERENCE["linear"]["outputs"][name])


@pytest.mark.parametrize(
    "name, weight", [("kf", None), ("imq", weights.IMQ(c=0.5)), ("tmd", weights.Threshold(4))]
)
def test_published_extended_filters(name, weight):
    inputs = dict(REFERENCE["extended"]["inputs"])
    y = inputs.pop("y")
    model = Extended(
        f=lambda x: [x[0] + 0.1 * x[1], x[1] - 0.981 * pt.sin(x[0])],
        h=lambda x: pt.sin(x[0]),
        **inputs,
    )
    check_against(model.filter(y, weight), REFERENCE["extended"]["outputs"][name])


@pytest.mark.parametrize(
    "name, weight",
    [
        ("imq", weights.IMQ(c=4)),
        ("md", weights.Mahalanobis(3)),
        ("imq_innovation", weights.Mahalanobis(3, scale="predictive")),
        ("dsm_innovation", weights.ScoreMatching(3)),
        ("plateau_innovation", weights.Plateau(3)),
    ],
)
def test_weights_and_their_smoothers(name, weight):
    model, expected = StateSpace(**LINEAR), REFERENCE["variants"][name]
    filtered, smoothed = model.filter(LINEAR_Y, weight), model.smooth(LINEAR_Y, weight)
    close(filtered.weight, expected["weight"])
    close(filtered.state_mean[4::5], expected["means"])
    close(diagonals(filtered)[4::5], expected["cov_diag"])
    close(smoothed.state_mean[::5], expected["smoothed_means"])
    close(diagonals(smoothed)[::5], expected["smoothed_cov_diag"])


@pytest.mark.parametrize(
    "name, weight",
    [
        ("plain", weights.Masked(1e9)),
        ("per_particle", weights.Masked(3, per_member=True)),
        ("averaged", weights.Masked(3)),
    ],
)
def test_published_ensemble_updates(name, weight):
    X, Y, y = (np.array(REFERENCE["ensemble"]["inputs"][key]) for key in ("X", "Y", "y"))
    C, S = np.split(np.cov(X.T, Y.T)[:, X.shape[1] :], [X.shape[1]])
    close(masked_update(X, y - Y, C, S, weight)[0], REFERENCE["ensemble"]["outputs"][name])


def statsmodels(y, F, H, Q, R, m0, P0, state_offset, sensor_offset):
    """Run statsmodels, whose transition at t leads to t + 1, on matrices for every step."""
    n = len(m0)
    peer = KalmanSmoother(y.shape[1], n, tolerance=0)
    peer.bind(y.copy())
    for name, stack in {"design": H, "obs_cov": R, "obs_intercept": sensor_offset}.items():
        peer[name] = np.moveaxis(stack, 0, -1)
    for name, stack in {"transition": F, "state_cov": Q, "state_intercept": state_offset}.items():
        peer[name] = np.moveaxis(np.roll(stack, -1, axis=0), 0, -1)
    peer["selection"] = np.eye(n)
    peer.initialize_known(F[0] @ m0 + state_offset[0], F[0] @ P0 @ F[0].T + Q[0])
    return peer.smooth()


def check_against_statsmodels(y, model, tolerance=1e-9):
    peer, ours = statsmodels(y, **model), StateSpace(**model)
    filtered, smoothed = ours.filter(y, None), ours.smooth(y, None)
    close(filtered.state_mean, peer.filtered_state.T)
    close(filtered.state_cov, peer.filtered_state_cov.T)
    close(filtered.log_likelihood, peer.llf_obs)
    close(smoothed.state_mean, peer.smoothed_state.T, tolerance)
    close(smoothed.state_cov, peer.smoothed_state_cov.T, tolerance)


@pytest.mark.parametrize("n, d", [(1, 1), (3, 2), (2, 7), (4, 4), (9, 5), (21, 13)])
def test_statsmodels_with_varying_matrices_and_missing_entries(rng, n, d):
    model = random_model(rng, n, d, 25)
    model |= {"state_offset": rng.normal(size=(25, n)), "sensor_offset": rng.normal(size=(25, d))}
    y = np.where(rng.random((25, d)) < 0.3, np.nan, rng.normal(size=(25, d)))
    y[[0, 7]] = np.nan
    check_against_statsmodels(y, model)


@pytest.mark.parametrize("ar, ma", [((0.5, 0.3), 0.0), ((0.0, 0.0), 0.6), ((0.7, -0.2), -0.4)])
def test_arma_models_have_no_noise_and_singular_covariances(rng, ar, ma):
    constant = {"F": [[ar[0], 1], [ar[1], 0]], "H": [[1, 0]], "Q": np.outer([1, ma], [1, ma])}
    constant |= {"R": [[0]], "state_offset": [0, 0], "sensor_offset": [0]}
    model = {name: np.array([x] * 80, float) for name, x in constant.items()}
    y = rng.normal(size=(80, 1))
    y[60] = np.nan
    check_against_statsmodels(y, model | {"m0": np.zeros(2), "P0": np.eye(2)}, 1e-4)


@given(st.integers(0, 2**31), st.integers(1, 6), st.integers(1, 6), st.sets(st.sampled_from("FQP")))
def test_smoother_is_the_dense_posterior(seed, n, d, singular):
    rng = np.random.default_rng(seed)
    model = random_model(rng, n, d)
    for name in singular:
        direction = rng.normal(size=n) / np.sqrt(n)
        model[name.replace("P", "P0")] = np.outer(direction, direction) * (n > 1)
    y = np.where(rng.random((6, d)) < 0.2, np.nan, rng.normal(size=(6, d)))
    mean, cov = dense_posterior(y, **model)
    result = StateSpace(**model).smooth(y, None)
    assert_allclose(result.state_mean, mean, rtol=1e-6, atol=1e-6)
    assert_allclose(result.state_cov, np.einsum("titj->tij", cov), rtol=1e-6, atol=1e-6)


def test_draws_have_the_joint_posterior(rng):
    model = random_model(rng, 2, 1)
    y = simulate(rng, 4, **model)[1]
    mean, cov = dense_posterior(y, **model)
    tree = StateSpace(**model).sample(y, 10_000, None, random_seed=1)
    draws = tree.posterior["x"].values.reshape(-1, 8)
    root = np.linalg.cholesky(cov.reshape(8, 8))
    white = np.linalg.solve(root, (draws - mean.ravel()).T)
    close(white.mean(axis=1), 0, 0.02)
    close(np.cov(white), np.eye(8), 0.03)


def test_per_sensor_weights_are_noise_divided_by_the_weight(rng):
    model = random_model(rng, 3, 4) | {"R": np.diag([1.0, 2, 3, 4])}
    y = rng.standard_cauchy((20, 4))
    result = StateSpace(**model).smooth(y, weights.Mahalanobis(2), per_sensor=True)
    u = 1 / (1 + (y - result.predicted_mean.values) ** 2 / (4 * model["R"].diagonal()))
    close(result.sensor_weight, u)
    frozen = StateSpace(**model | {"R": model["R"] / u[:, None]}).smooth(y, None)
    close(result.state_mean, frozen.state_mean)


@pytest.mark.parametrize("P0", [1e7, 1e12])
def test_a_diffuse_regression_is_least_squares_at_every_step(rng, P0):
    X = rng.normal(size=(30, 3))
    y = X @ [1000, -2, 3] + rng.normal(size=30)
    model = StateSpace(F=np.eye(3), H=X[:, None], Q=0, R=1, m0=0, P0=P0)
    result = model.smooth(y, None)
    close(result.state_mean, np.tile(np.linalg.lstsq(X, y)[0], (30, 1)), 1e-3)
    close(result.state_cov, np.tile(np.linalg.inv(X.T @ X), (30, 1, 1)), 1e-3)


@pytest.mark.parametrize("weight", [None, "auto"])
def test_covariances_stay_semi_definite_for_a_million_ill_conditioned_steps(rng, weight):
    model = StateSpace(
        F=[[1, 1, 0.5], [0, 1, 1], [0, 0, 1]],
        H=[[1, 1, 1], [1, 1, 1 + 1e-7]],
        Q=[0, 0, 1e-16],
        R=1e-14,
        m0=0,
        P0=1e12,
    )
    y = 1e-7 * rng.standard_t(2, size=(1_000_000, 2))
    y[rng.random(y.shape) < 0.1] = np.nan
    covs = model.filter(y, weight).state_cov.values
    assert np.array_equal(covs, covs.mT)
    sd = np.sqrt(np.diagonal(covs, axis1=1, axis2=2))
    np.linalg.cholesky(covs / sd[:, :, None] / sd[:, None, :] + 1e-12 * np.eye(3))
