import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import pymc_postbayes as pb

cp = pb.changepoint


def test_default_posterior_agrees_with_maximum_likelihood(rng):
    t = np.arange(600) - 299.5
    y = 1000 + 0.05 * t + 3 * lfilter([0.8], [1, -0.6], rng.normal(size=600))
    y[rng.choice(600, 40, replace=False)] = np.nan
    y[100] = 1e6
    found = cp.detect(y)
    draws = found.sample(random_seed=0).posterior.to_dataset().squeeze("segment")
    good = np.where(found.weights > 0.5, y, np.nan)
    peer = sm.tsa.ARIMA(good, t, (1, 0, 0)).fit(cov_type="oim")
    for name, estimate, error in zip(
        ["level", "slope", "rho"], peer.params, peer.bse, strict=False
    ):
        assert draws[name].mean() == pytest.approx(estimate, abs=0.3 * error)
        assert draws[name].std() == pytest.approx(error, rel=0.15)
    *_, rho, innovation = peer.params
    assert draws["sigma"].mean() == pytest.approx(np.sqrt(innovation / (1 - rho**2)), rel=0.02)


def test_conjugate_posterior_has_the_closed_form(rng):
    y = rng.normal(np.repeat([0, 30], 100))
    found = cp.detect(y, cp.Standard(kappa=0.01, standardise=False))
    draws = found.sample(4000, random_seed=0).posterior.sel(segment=100)
    last = y[100:]
    beta = 1 + 50 * last.var() + 0.01 * 100 * last.mean() ** 2 / (2 * 100.01)
    assert draws["level"].mean() == pytest.approx(last.sum() / 100.01, abs=0.005)
    assert (draws["sigma"] ** 2).mean() == pytest.approx(beta / 50, rel=0.01)


@pytest.fixture
def monthly(rng):
    late, months = np.arange(120) >= 60, pd.period_range("2001-01", periods=120, freq="M")
    table = pd.DataFrame(
        {"sales": rng.normal(6 * late), "visits": rng.poisson(3 + 6 * late)}, months
    )
    table.iloc[30, 0] = 1e300
    return cp.detect(table)


def test_draws_are_labelled_and_survive_netcdf(monthly, tmp_path):
    monthly.sample(100, random_seed=0).to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as fit:
        level = fit.posterior["level"].sel(segment="2006-01-01", column=["sales", "visits"])
        assert_allclose(level.median(["chain", "draw"]), [6, 9], atol=1)
        assert len(az.summary(fit, kind="stats")) == 16
    assert "2006-01" in repr(monthly)


def test_plot(monthly):
    axes = monthly.plot()
    axes[0].figure.canvas.draw()
    assert [ax.get_ylabel() for ax in axes] == ["sales", "visits", "run length"]
    assert axes[0].get_ylim()[1] < 20
    plt.close("all")
