import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, mean_model, regression, regression_data, sample


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    return regression(*regression_data(np.random.default_rng(0), p=2, shift=10))


@pytest.fixture(scope="module")
def fits(model):
    return {
        "Bayes": sample(300, chains=2, model=model, loss=pb.LogLoss()),
        "WSM": sample(1000, chains=1, model=model, loss=pb.WSM()),
        "MMD": bootstrap(50, model=model, loss=pb.MMD()),
    }


def figure_of(plot):
    figure = plot.viz["figure"].item()
    figure.draw_without_rendering()
    return figure


def test_the_plot_shows_every_fit_in_every_panel(fits):
    figure = figure_of(pb.plot_compare(fits))
    curves = [[line.get_xydata() for line in axes.lines] for axes in figure.axes if axes.lines]
    assert [len(panel) for panel in curves] == [3, 3, 3]
    for curve, fit in zip(curves[2], fits.values(), strict=True):
        assert np.average(curve[:, 0], weights=curve[:, 1]) == pytest.approx(
            draws(fit, "sigma").mean(), rel=0.02
        )
    assert [text.get_text() for text in figure.legends[0].texts] == list(fits)


def test_each_fit_has_its_own_predictive_check(fits, model):
    axes = figure_of(pb.plot_predictive(fits, model=model, random_seed=1)).axes
    assert [ax.get_title() for ax in axes[:3]] == list(fits)
    tallest = [ax.patches[0].get_data().values.max() for ax in axes[:3]]
    assert tallest[1] > 1.5 * tallest[0]
    assert [ax.patches[1].get_data().values.sum() for ax in axes[:3]] == [200] * 3
    coverage = [int(ax.get_title().split("%")[0]) for ax in axes[3:]]
    np.testing.assert_allclose(coverage, [90, 80, 80], atol=4)


def test_a_remote_outlier_does_not_squeeze_the_predictive_check(rng):
    model = mean_model(np.append(rng.normal(size=50), 1e8))
    top, bottom = figure_of(
        pb.plot_predictive(sample(model=model, loss=pb.WSM()), model=model)
    ).axes
    assert top.get_xlim()[1] < 10
    assert bottom.get_ylim()[1] < 10
    assert top.texts[0].get_text() == "1 off the scale"


def test_the_influence_plot_draws_each_fits_curve(fits, model):
    [ax] = figure_of(pb.plot_influence(fits, model=model, row=50, values=[30, 1])).axes
    for line, fit in zip(ax.lines, fits.values(), strict=False):
        expected = pb.influence(fit, model=model, row=50, values=[1, 30])["kl"]
        np.testing.assert_allclose(line.get_ydata(), expected)
    assert [text.get_text() for text in ax.get_legend().texts] == [*fits, "observed"]


def test_outliers_are_listed_and_drawn_by_their_coords():
    labels, y = ["a", r"$\nope$", "c", "d", "e", "f", "g"], [4, 50, 5, np.nan, 6, 5.5, -9]
    with pm.Model(coords={"site": labels}) as model:
        pb.Potential("y", pm.Normal.dist(pm.Flat("mu"), 1), observed=y, loss=pb.WSM(), dims="site")
    fit = sample(100, model=model)
    assert pb.outliers(fit)["observed"].to_dict() == {labels[1]: 50, "g": -9}
    assert pb.outliers(fit).index.name == "site"
    [ax] = figure_of(pb.plot_weights(fit)).axes
    assert [text.get_text() for text in ax.texts] == [labels[1], "g"]
    assert ax.get_title() == "y: 2 of 6 rows under 0.1"
    assert ax.collections[1].get_offsets()[:, 0].tolist() == [1, 6]


def test_outliers_of_a_table_have_both_coords(rng):
    y, days = rng.normal(size=(10, 3)), pd.date_range("2024-01-01", periods=10)
    y[4, 2] = 20
    with pm.Model(coords={"day": days, "probe": list("abc")}):
        pm.Normal("y", pm.Flat("mu"), 1, observed=y, dims=("day", "probe"))
        fit, bayes = sample(100, loss=pb.WSM()), sample(100, loss=pb.LogLoss())
    assert pb.outliers(fit).index.tolist() == [(days[4], "c")]
    assert figure_of(pb.plot_weights(fit)).axes[0].texts[0].get_text() == "(2024-01-05, c)"
    with pytest.raises(ValueError, match="no robust weights"):
        pb.outliers(bayes)
