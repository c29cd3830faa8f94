"""Row order, units, and copies of rows in place of frequency weights change nothing."""

from dataclasses import dataclass, replace
from functools import partial

import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, laplace, sample

N = 60
GRID = np.linspace(-1, 1, 5)
seeds = st.integers(0, 2**32 - 1)
few = settings(max_examples=2, phases=[Phase.generate])  # a seed has nothing to shrink


@dataclass(frozen=True)
class Table:
    """A line with unit noise and three outliers. The user sees it as offset + unit × y."""

    x: np.ndarray
    y: np.ndarray
    counts: np.ndarray | None = None
    unit: float = 1.0
    offset: float = 0.0

    @classmethod
    def draw(cls, rng):
        x = np.sort(rng.normal(size=N))
        y = 2 * x + rng.normal(size=N)
        y[rng.choice(N, 3, replace=False)] += rng.uniform(15, 100, 3)
        return cls(x, y)

    @property
    def seen(self):
        return self.offset + self.unit * self.y

    def take(self, rows):
        return replace(self, x=self.x[rows], y=self.y[rows])

    def model(self):
        with pm.Model() as model:
            beta = pm.Normal("beta", [self.offset, 0], 100 * self.unit)
            sigma = pm.HalfNormal("sigma", 50 * self.unit)
            pm.Normal("y", beta[0] + beta[1] * self.x, sigma, observed=self.seen)
        return model

    def undo(self, mean, sd, offset=1):
        return (mean - self.offset * np.asarray(offset)) / self.unit, sd / self.unit


# Each entry point returns an estimate and its scale, in the table's own units.


def sampled(sampler, loss, table):
    beta = draws(sampler(model=table.model(), loss=loss, frequency_weights=table.counts), "beta")
    return table.undo(beta.mean(axis=0), beta.std(axis=0), [1, 0])


def at_the_mode(loss, table):
    return table.undo(*laplace(table.model(), loss, table.counts)["beta"], [1, 0])


def fit_and_model(table):
    model = table.model()
    return sample(500, model=model, loss=pb.WSM(), frequency_weights=table.counts), model


def influence(table):
    fit, model = fit_and_model(table)
    row, values = np.argmin(np.abs(table.x)), table.offset + table.unit * np.array([2.0, 30])
    return pb.influence(fit, model=model, row=row, values=values)["shift"].values.ravel(), 1.0


def loo(table):
    fit, model = fit_and_model(table)
    scores = pb.loo(fit, model=model).elpd_i.values + np.log(table.unit)
    return np.median(scores), 1.0


def decide(table):
    found = pb.decide(table.seen, lambda x, y: cp.abs(x - y), cp.Variable(), radius=0.1)
    return found.worst_case_cost / table.unit, 1.0


def process(fit, table):
    mean, variance = fit(table.x, table.seen).predict(GRID)
    return table.undo(mean, np.sqrt(variance))


def kalman(method, table):
    noise = {"Q": 0.1 * table.unit**2, "R": table.unit**2, "P0": 100 * table.unit**2}
    states = getattr(pb.kalman.StateSpace(F=1, H=1, m0=table.offset, **noise), method)(table.seen)
    return table.undo(
        states["state_mean"].values.ravel(), states["state_cov"].values.ravel() ** 0.5
    )


FAR = 1e6  # Near zero, the default detector also tries a law of amounts, which an offset changes.


def detect(table):
    found = pb.changepoint.detect(replace(table, y=FAR + table.y + 20 * (np.arange(N) > 30)).seen)
    return np.r_[found.changepoints, found.weights, found.change_probability], 1.0


def detector(table):
    stream = pb.changepoint.Detector()
    stream.extend(replace(table, y=FAR + table.y).seen)
    mean, variance = stream.predict()
    return table.undo(mean, variance**0.5)


EXACT, SEARCHED, SIMULATED = 1e-6, 0.02, 0.15  # in sds; the last is 4.7 standard errors
WEIGHTED = {
    "exact WSM": (partial(sampled, partial(sample, 500), pb.WSM()), SEARCHED),
    "exact LogLoss": (partial(sampled, partial(sample, 500), pb.LogLoss()), SEARCHED),
    **{
        f"mode of {loss.__name__}": (partial(at_the_mode, loss()), SEARCHED)
        for loss in (pb.MMD, pb.DensityPower, pb.KSD)
    },
    **{
        f"bootstrap {loss.__name__}": (partial(sampled, partial(bootstrap, 500), loss()), SIMULATED)
        for loss in (pb.WSM, pb.MMD)
    },
}
UNORDERED = WEIGHTED | {
    "influence": (influence, SEARCHED),
    "loo": (loo, SEARCHED),
    "decide": (decide, 1e-4),
    "gp.fit": (partial(process, pb.gp.fit), SEARCHED),
    "gp.fit_series": (partial(process, pb.gp.fit_series), SEARCHED),
}
ALL = UNORDERED | {
    "filter": (partial(kalman, "filter"), EXACT),
    "smooth": (partial(kalman, "smooth"), EXACT),
    "detect": (detect, EXACT),
    "Detector": (detector, EXACT),
}


def assert_alike(name, one, other):
    entry_point, tolerance = ALL[name]
    (mean, sd), (other_mean, other_sd) = entry_point(one), entry_point(other)
    assert all(np.isfinite(x).all() for x in (mean, sd, other_mean, other_sd))
    np.testing.assert_array_less(np.abs(other_mean - mean), tolerance * sd)
    np.testing.assert_allclose(other_sd, sd, rtol=tolerance)


@pytest.mark.parametrize("name", UNORDERED)
@few
@given(seed=seeds)
def test_row_order(name, seed):
    rng = np.random.default_rng(seed)
    table = Table.draw(rng)
    assert_alike(name, table, table.take(rng.permutation(N)))


@pytest.mark.parametrize("name", ALL)
@few
@given(seed=seeds)
def test_units_and_offset(name, seed):
    rng = np.random.default_rng(seed)
    table, unit = Table.draw(rng), 10 ** rng.uniform(-8, 8)
    assert_alike(name, table, replace(table, unit=unit, offset=unit * rng.uniform(-1e5, 1e5)))


@pytest.mark.parametrize("name", WEIGHTED)
@few
@given(seed=seeds)
def test_frequency_weights_are_copies_of_rows(name, seed):
    rng = np.random.default_rng(seed)
    table, counts = Table.draw(rng), rng.integers(0, 4, N)
    copies = table.take(rng.permutation(np.repeat(np.arange(N), counts)))
    assert_alike(name, replace(table, counts=counts), copies)
