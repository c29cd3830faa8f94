"""The same data, in every form, through every entry point."""

from functools import cache

import cvxpy as cp
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_postbayes as pb
from tests.contracts.containers import CONTAINERS, GAPS
from tests.contracts.doors import (
    COUNTS,
    DOORS,
    LEVEL,
    WAVE,
    N,
    T,
    X,
    Y,
    line,
    numbers,
    resampled,
    robust,
)

MISMATCH = "parameters of 'y' do not match its data"
# Where a column could mean two things, and the words with which it is refused.
AMBIGUOUS_COLUMN = {
    "sample_observed": MISMATCH,
    "sample_imq": "weight of 'y' cannot be used",
    "potential": MISMATCH,
    "potential_own_loss": MISMATCH,
    "bootstrap_observed": MISMATCH,
    "bootstrap_base": "pseudo-samples of 'y' have shape",
    "measurement_error": "needs a vector of responses",
    "gp_inducing_and_imq": "IMQ's centre and c must be",
    "gp_suggest": "bounds must be",
    "kalman_matrices": r"H has shape \(2, 1\)",
    "kalman_ensemble": r"H has shape \(3, 1\)",
    "detector_update": "update takes one point",
}
# These leave a missing response out. Of the others, pm.Data itself refuses one.
TAKE_GAPS = {
    *("sample_observed", "potential", "potential_own_loss", "bootstrap_observed", "gp_dense"),
    *("series", "kalman", "kalman_online", "kalman_potential", "detect", "detector"),
    "detector_update",
}
THROUGH_PM_DATA = {"sample_data", "bootstrap_data", "measurement_error"}


@cache
def clean(door):
    return numbers(DOORS[door](np.array))


def assert_same(found, expected):
    np.testing.assert_allclose(numbers(found), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("door", DOORS)
def test_any_container_gives_the_clean_result_or_names_the_cause(door, container):
    if container == "column" and door in AMBIGUOUS_COLUMN:
        with pytest.raises(ValueError, match=AMBIGUOUS_COLUMN[door]):
            numbers(DOORS[door](CONTAINERS[container]))
    else:
        assert_same(DOORS[door](CONTAINERS[container]), clean(door))


@pytest.mark.parametrize("door", DOORS)
def test_results_are_finite_and_the_callers_arrays_are_neither_changed_nor_kept(door):
    lent = []

    def lend(x):
        lent.append((x.copy(), x))
        return lent[-1][0]

    result = DOORS[door](lend)
    assert lent
    for copy, original in lent:
        np.testing.assert_array_equal(copy, original)
        copy.fill(-7)
    assert_same(result, clean(door))
    assert np.isfinite(clean(door)).all()


def with_gap(x):
    return x if x is T else np.where(np.arange(len(x)) == 1, np.nan, x)


@pytest.mark.parametrize("door", sorted(TAKE_GAPS))
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_every_mark_of_a_gap_is_nan(door):
    expected = numbers(DOORS[door](with_gap))
    assert not np.array_equal(expected, clean(door))
    for mark in GAPS.values():
        assert_same(DOORS[door](lambda x, mark=mark: mark(with_gap(x))), expected)


@pytest.mark.parametrize("door", sorted(set(DOORS) - TAKE_GAPS - THROUGH_PM_DATA))
def test_a_gap_that_cannot_be_left_out_is_refused(door):
    for mark in (np.array, *GAPS.values()):
        with pytest.raises(ValueError, match=r"missing|finite|lack a label"):
            numbers(DOORS[door](lambda x, mark=mark: mark(with_gap(x))))


LABELS = [f"r{i}" for i in range(N)]
LABELLERS = {
    "pandas": lambda x: pd.Series(x, LABELS),
    "xarray": lambda x: xr.DataArray(x, {"row": LABELS}),
}


def potential(observed, **options):
    with pm.Model(coords={"row": LABELS}):
        dist = pm.Normal.dist(pm.Normal("slope") * X, 10)
        pb.Potential("y", dist, observed=observed, loss=pb.LogLoss(), **options)


def with_coords():
    with pm.Model(coords={"row": LABELS}) as model:
        pm.Normal("y", pm.Normal("slope") * X, 10, observed=Y, dims="row")
    return model


def level(**changes):
    return pb.kalman.StateSpace(**LEVEL | changes)


def rcgp(*data):
    with pm.Model():
        pb.gp.RCGP(cov_func=pm.gp.cov.ExpQuad(1, 6)).marginal_likelihood("y", *data, weight="imq")


# Each call gives one vector the labels `a`, and another the labels `b`.
PAIRS = {
    "Potential weights": lambda a, b: potential(a(Y), frequency_weights=b(COUNTS)),
    "Potential coords": lambda a, b: potential(b(Y), dims="row"),
    "sample weights": lambda a, b: robust(with_coords(), frequency_weights=b(COUNTS)),
    "bootstrap groups": lambda a, b: resampled(with_coords(), groups=b(T // 3)),
    "groups, weights": lambda a, b: resampled(
        line(), groups=a(T // 3), frequency_weights=b(COUNTS)
    ),
    "IMQ": lambda a, b: pb.weights.IMQ(a(Y), b(COUNTS)),
    "gp.fit": lambda a, b: pb.gp.fit(a(T), b(WAVE)),
    "RCGP rows": lambda a, b: rcgp(a(T), b(WAVE), 10.0),
    "RCGP sigma": lambda a, b: rcgp(T, a(WAVE), b(COUNTS)),
    "Kalman offset": lambda a, b: level(sensor_offset=b(COUNTS)).filter(a(WAVE)),
    "series times": lambda a, b: pb.gp.fit_series(a(T), b(WAVE)),
    "series sites": lambda a, b: pb.gp.fit_series(
        T // 3, a(WAVE), sites=b(T % 3), ls=3, ls_sites=5
    ),
}


@pytest.mark.parametrize("labeller", LABELLERS)
@pytest.mark.parametrize("pair", PAIRS)
def test_rows_in_two_orders_are_not_paired_by_position(pair, labeller):
    label = LABELLERS[labeller]
    PAIRS[pair](label, label)
    with pytest.raises(ValueError, match="different indexes"):
        PAIRS[pair](label, lambda x: label(x)[::-1])


def test_times_that_contradict_the_dates_of_y_are_refused():
    dates = pd.date_range("2020", periods=N)
    with pytest.raises(ValueError, match="different indexes"):
        pb.gp.fit_series(dates, pd.Series(WAVE, dates)[::-1])


TABLE = pd.DataFrame({"a": WAVE, "b": 5 * WAVE + Y})


def stream(updater, table):
    return [updater.update(row) for _, row in (*TABLE[:20].iterrows(), *table[20:].iterrows())]


# Each has seen the columns of TABLE in their own order, and then meets those of `table`.
COLUMNS = {
    "gp predict": lambda table: pb.gp.fit(TABLE, T).predict(table),
    "series sites": lambda table: pb.gp.fit_series(
        T, table, sites=pd.Series({"a": 0, "b": 3}), ls=3, eta=70, sigma=20, ls_sites=5
    ).predict(T, sites=[0]),
    "Kalman online": lambda table: stream(level(H=[[1], [5]]).online(), table)[-1].state_mean,
    "Detector": lambda table: stream(pb.changepoint.Detector(warmup=5), table)[-1].log_density,
    "decide support": lambda table: (
        pb.decide(
            TABLE,
            lambda x, y: cp.abs(x - y[:, 0]),
            cp.Variable(),
            radius=0.1,
            support=table[:3] + 1,
        ).scenarios
    ),
}


@pytest.mark.parametrize("call", COLUMNS)
def test_columns_in_another_order_are_matched_by_name_or_refused(call):
    expected = numbers(COLUMNS[call](TABLE))
    try:
        found = COLUMNS[call](TABLE[["b", "a"]])
    except ValueError as error:
        assert "different indexes" in str(error)
    else:
        assert_same(found, expected)
