import matplotlib.pyplot as plt
import numpy as np
import pytest

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, regression, regression_data, sample


@pytest.fixture
def fits(rng):
    model = regression(*regression_data(rng, p=2, shift=10))
    return {
        "Bayes": sample(300, chains=2, model=model, loss=pb.LogLoss()),
        "WSM": sample(1000, chains=1, model=model, loss=pb.WSM()),
        "MMD": bootstrap(50, model=model, loss=pb.MMD()),
    }


def test_the_table_holds_each_fits_own_statistics(fits):
    table = pb.compare(fits, ci_prob=0.9)
    assert table.index.tolist() == [(p, f) for p in ("beta[0]", "beta[1]", "sigma") for f in fits]
    baseline = draws(fits["Bayes"], "sigma")
    for name, fit in fits.items():
        x = draws(fit, "sigma")
        shift = (x.mean() - baseline.mean()) / baseline.std(ddof=1)
        expected = [x.mean(), x.std(ddof=1), *np.quantile(x, [0.05, 0.95]), shift]
        np.testing.assert_allclose(table.loc["sigma", name], expected, rtol=3e-3, atol=1e-12)


def test_the_plot_shows_every_fit_in_every_panel(fits):
    figure = pb.plot_compare(fits).viz["figure"].item()
    curves = [[line.get_xydata() for line in axes.lines] for axes in figure.axes if axes.lines]
    assert [len(panel) for panel in curves] == [3, 3, 3]
    for curve, fit in zip(curves[2], fits.values(), strict=True):
        assert np.average(curve[:, 0], weights=curve[:, 1]) == pytest.approx(
            draws(fit, "sigma").mean(), rel=0.02
        )
    assert [text.get_text() for text in figure.legends[0].texts] == list(fits)
    plt.close(figure)


def test_what_cannot_be_compared_is_named(fits, rng):
    with pytest.raises(TypeError, match="dict of results"):
        pb.compare(fits["WSM"])
    with pytest.raises(ValueError, match="'Bayes' has no variable 'gamma'"):
        pb.compare(fits, var_names="gamma")
    wider = sample(model=regression(*regression_data(rng)), loss=pb.WSM())
    with pytest.raises(ValueError, match="'beta' has other dims or coords in the fit 'wider'"):
        pb.compare(fits | {"wider": wider})
