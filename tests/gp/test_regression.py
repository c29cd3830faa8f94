"""What a fit offers: files, draws and a plot."""

import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_postbayes as pb
from pymc_postbayes.gp import trees
from tests.gp.cases import contaminated, error, rejected, trend

X, Y = contaminated()


@pytest.mark.parametrize("options", [{}, {"inducing": 20}, {"weight": None}, {"weight": "imq"}])
def test_a_saved_fit_is_the_same_fit(options, tmp_path):
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60), "idle": 1.0})
    table.index = [f"row {i}" for i in range(60)]
    y = pd.Series(Y, table.index).mask(table.index == "row 3")
    fit = pb.gp.fit(table, y, **options)
    fit.save(tmp_path / "fit.npz")
    loaded = pb.gp.load(tmp_path / "fit.npz")
    assert_allclose(loaded.predict(table[["idle", "day"]]), fit.predict(), atol=1e-9)
    assert_allclose(loaded.influence(5, 2.0), fit.influence(5, 2.0))
    pd.testing.assert_series_equal(loaded.weights, fit.weights)
    assert repr(loaded) == repr(fit)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())  # for worker pools


@pytest.mark.parametrize("name", ["gp_format_1_dense.npz", "gp_format_1_sparse.npz"])
def test_files_of_the_first_format_open(name):
    fit = pb.gp.load(Path(__file__).parents[1] / "stored" / name)
    assert rejected(fit) == [7, 31]
    assert error(fit) < 0.03
    assert fit.hyperparameters["sigma"] == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize("inducing", [None, 8])
def test_draws_are_joint_and_suit_arviz(inducing):
    fit, new = pb.gp.fit(X, Y, inducing=inducing), pd.Series([0, 0, 0.1, 2.2], list("abcd"))
    tree = fit.sample(new, 5000, pred_noise=True, random_seed=1)
    assert dict(tree.posterior.sizes) == {"chain": 4, "draw": 5000, "point": 4}
    for name, pred_noise in (("f", False), ("y", True)):
        draws = np.concatenate(tree.posterior[name].values)
        expected = fit.predict(new, pred_noise=pred_noise, diag=False)[1]
        sd = np.sqrt(expected.diagonal())
        assert_allclose(sd**2, fit.predict(new, pred_noise=pred_noise)[1])
        assert_allclose((draws.mean(0) - fit.predict(new)[0]) / sd, 0, atol=0.03)
        assert_allclose((np.cov(draws.T) - expected) / np.outer(sd, sd), 0, atol=0.04)
    assert "f[d]" in az.summary(tree).index
    assert tree.posterior.f.equals(fit.sample(new, 5000, random_seed=1).posterior.f)


def test_the_plot_follows_the_chosen_column(rng):
    table = pd.DataFrame({"other": rng.normal(size=60), "x": X})
    y = pd.Series(Y + table.other, name="height")
    y[31] = 1e9
    ax = pb.gp.fit(table, y).plot(column="x")
    x, mean = ax.lines[0].get_data()
    assert_allclose(mean, trend(x) + table.other.median(), atol=0.15)
    assert (ax.get_xlabel(), ax.get_ylabel()[:6]) == ("x", "height")
    assert ax.get_ylim()[1] < 10
    plt.close(ax.figure)


def test_a_fit_does_not_wait_for_numba_to_load():
    script = "import sys, pymc_postbayes as pb; pb.gp.fit([0, 1], [1, 3]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pymc_postbayes.gp.fitting" in loaded
    assert "numba" not in loaded


def test_a_stored_kernel_holds_no_private_name_of_pymcs():
    kernel = 2 * pm.gp.cov.ExpQuad(1, 1.0) + pm.gp.cov.Linear(1, 0.0)
    plain = trees.to_plain(kernel)
    assert "'_" not in repr(plain)
    X = np.arange(4.0)[:, None]
    np.testing.assert_allclose(trees.number(trees.from_plain(plain)(X)), trees.number(kernel(X)))
