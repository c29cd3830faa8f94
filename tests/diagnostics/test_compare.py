import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pymc_postbayes as pb
from pymc_postbayes.diagnostics.scores import crps
from tests.helpers import bootstrap, draws, mean_model, regression, regression_data, sample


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


def test_what_cannot_be_compared_is_named(fits, rng):
    with pytest.raises(TypeError, match="dict of results"):
        pb.compare(fits["WSM"])
    with pytest.raises(ValueError, match="'Bayes' has no variable 'gamma'"):
        pb.compare(fits, var_names="gamma")
    wider = sample(model=regression(*regression_data(rng)), loss=pb.WSM())
    with pytest.raises(ValueError, match="'beta' has other dims or coords in the fit 'wider'"):
        pb.compare(fits | {"wider": wider})


def pair(model, size=500):
    losses = {"Bayes": pb.LogLoss(), "WSM": pb.WSM()}
    return {name: sample(size, model=model, loss=loss) for name, loss in losses.items()}


def test_the_parameters_are_those_of_arviz(fits):
    expected = az.summary(fits["MMD"], kind="stats", round_to="none")
    found = pb.compare(fits).xs("MMD", level="fit").drop(columns="shift")
    pd.testing.assert_frame_equal(found, expected, check_names=False, rtol=3e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1e5, 1e9)])
def test_outliers_make_the_robust_fit_the_clear_choice_in_any_units(unit, offset, rng):
    model = regression(*regression_data(rng, n=100, p=2, shift=10), unit, offset)
    table = pb.compare(pair(model), model=model)
    assert (table.best, table.is_clear) == ("WSM", True)
    assert table.trimmed["y"].tolist() == list(range(10))
    assert table.scores["log_score"].idxmax() == "Bayes"
    assert table.scores.loc["WSM", "crps"] / unit == pytest.approx(1.45, abs=0.15)
    assert "WSM predicts clearly better than Bayes" in repr(table)


def test_clean_data_show_no_clear_difference(rng):
    for n in (30, 100, 1000):
        model = regression(*regression_data(rng, n=n, p=3))
        table = pb.compare(pair(model, 250), model=model)
        assert not table.is_clear
        assert "no clear difference" in repr(table)


def test_a_fit_gains_nothing_by_being_too_sharp(rng):
    y, models = rng.normal(size=300), {}
    for sigma in (0.1, 0.5, 0.7, 1.0):
        with pm.Model() as models[sigma]:
            pm.Normal("y", pm.Flat("mu"), sigma, observed=y)
    fits = {sigma: sample(model=model, loss=pb.LogLoss()) for sigma, model in models.items()}
    assert pb.compare(fits, model=models).scores.index[-2:].tolist() == [0.5, 0.1]
    del fits[0.5], fits[0.1], models[0.5], models[0.1]
    assert pb.compare(fits, model=models).best == 1.0


def test_the_scores_match_closed_forms(rng):
    y = rng.normal(size=25)
    model = mean_model(y)
    scores = pb.compare({"a": sample(5000, model=model, loss=pb.LogLoss())}, model=model).scores
    sd = np.sqrt(25 / 24)
    z = (y - (y.sum() - y) / 24) / sd
    logs = stats.norm.logpdf(z) - np.log(sd)
    gaps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    expected = [logs.sum(), 5 * logs.std(ddof=1), gaps.mean(), gaps.std(ddof=1) / 5]
    found = scores.loc["a", ["log_score", "log_score_se", "crps", "crps_se"]].astype(float)
    np.testing.assert_allclose(found, expected, rtol=0.015)


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_crps_equals_its_double_sum(seed, size):
    rng = np.random.default_rng(seed)
    x, w, y = rng.integers(0, 5, size) * 1.0, rng.dirichlet(np.ones(size)), rng.normal(2, 2, ())
    expected = w @ np.abs(x - y) - w @ np.abs(x - x[:, None]) @ w / 2
    assert crps(x, w, y) == pytest.approx(expected)


def test_several_variables_with_counts_and_vectors(rng):
    y = rng.normal(size=(40, 2))
    y[7] += 9
    with pm.Model(coords={"day": pd.date_range("2024-01-01", periods=40), "axis": ["u", "v"]}):
        mu = pm.Normal("mu", 0, 10, dims="axis")
        pm.MvNormal("y", mu, np.eye(2), observed=y, dims=("day", "axis"))
        pm.Poisson("n", pm.HalfNormal("rate", 10), observed=rng.poisson(4, 30))
        table = pb.compare(pair(None))
    assert table.trimmed["y"].tolist() == [pd.Timestamp("2024-01-08")]
    assert "1 row of y, at day 2024-01-08." in repr(table)
    np.testing.assert_allclose(table.scores[["crps_y", "crps_n"]], [[0.75, 1.1]] * 2, rtol=0.25)


def test_a_fit_that_cannot_be_scored_keeps_its_parameters(rng):
    model, loss = mean_model(rng.normal(size=30)), pb.WSM(lambda y: 1 / (1 + y**2))
    fits = pair(model) | {"own": sample(model=model, loss=loss)}
    fits["doubled"] = sample(model=model, loss=pb.WSM(), frequency_weights=np.full(30, 2))
    table = pb.compare(fits, model=model)
    assert table.loc["mu"].index.tolist() == list(fits)
    assert set(table.scores.index) == {"Bayes", "WSM"}
    assert "No scores for own. The loss of 'y' holds a function" in table.notes[-2]
    assert "No scores for doubled" in table.notes[-1]
    assert "own" in pb.compare(fits, model=model, loss={"own": loss}).scores.index
    assert pb.compare(fits).notes[0] == "Pass model= for out-of-sample scores."
    assert pb.compare(fits, model=model, scores=False).best is None


def test_labels_stay_text():
    labels = ["<b>x</b>", "$1 & $2", "c", "d", "e", "\x1b[31mf"]
    with pm.Model(coords={"site": labels}) as model:
        pm.Normal("y", pm.Flat("<i>"), 1, observed=[40, 4.5, 5, 5.5, 6, -30], dims="site")
    fits = dict(zip(["<script>", "a & b"], pair(model).values(), strict=True))
    table = pb.compare(fits, model=model)
    html = table._repr_html_()
    assert all(tag not in html for tag in ("<script>", "<b>", "<i>"))
    assert all(text in html for text in ("&lt;script&gt;", "&lt;b&gt;x", "mathjax_ignore"))
    assert "<b>x</b>" in repr(table)
    assert "\x1b" not in repr(table)
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)
    assert type(table.round(2)) is pd.DataFrame


def test_a_long_table_shows_the_largest_shifts(rng):
    base = rng.normal(size=(2, 100, 50))
    fits = {
        name: az.from_dict({"posterior": {"v": base + shift * (np.arange(50) == 44)}})
        for name, shift in (("a", 0), ("b", 5))
    }
    table = pb.compare(fits)
    assert len(table) == 100
    assert "v[44]" in repr(table)
    assert "20 of 50 parameters" in repr(table)
