import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
from distributed import Client, LocalCluster
from pymc.progress_bar import create_simple_progress

import pymc_postbayes as pb
from pymc_postbayes.inference.bootstrap import schedule
from tests.helpers import bootstrap, draws, regression, regression_data


@pytest.fixture(scope="module")
def model():
    return regression(*regression_data(np.random.default_rng(0), n=20000))


@pytest.fixture(scope="module")
def expected(model):
    return draws(bootstrap(750, model=model, cores=1), "beta")


def after_chunks(monkeypatch, count, action):
    """Act once, when some chunks are finished."""
    results = schedule._results

    def interrupted(*arguments):
        for number, result in enumerate(results(*arguments)):
            if number == count:
                action()
            yield result

    monkeypatch.setattr(schedule, "_results", interrupted)


def test_draws_do_not_depend_on_threads_and_a_bar_shows_progress(model, expected, monkeypatch):
    bars = []

    def recorded(*arguments):
        bars.append(create_simple_progress(*arguments))
        return bars[-1]

    monkeypatch.setattr(schedule, "create_simple_progress", recorded)
    with ThreadPoolExecutor(3) as pool:
        for options in ({"cores": 2, "progressbar": True}, {"executor": pool}):
            found = draws(bootstrap(750, model=model, **options), "beta")
            np.testing.assert_array_equal(found, expected)
    assert [(task.completed, task.total) for task in bars[0].tasks] == [(3000, 3000)]


def test_ctrl_c_returns_the_finished_draws(model, expected, monkeypatch):
    after_chunks(monkeypatch, 3, lambda: signal.default_int_handler(signal.SIGINT, None))
    found = draws(bootstrap(750, model=model), "beta")
    assert 0 < len(found) < 3000
    np.testing.assert_array_equal(found, expected[: len(found)])


def test_a_process_pool_gets_the_data_once_and_may_break(model, expected, monkeypatch):
    class Counting(ProcessPoolExecutor):
        sent = 0

        def submit(self, function, *arguments):
            self.sent += any(isinstance(each, bytes) for each in arguments)
            return super().submit(function, *arguments)

    with Counting(1, multiprocessing.get_context("spawn")) as pool:
        worker = pool.submit(os.getpid).result()
        found = draws(bootstrap(750, model=model, executor=pool), "beta")
        np.testing.assert_allclose(found, expected, rtol=1e-9)
        assert pool.sent == 1

        after_chunks(monkeypatch, 2, lambda: os.kill(worker, signal.SIGKILL))
        with pytest.warns(UserWarning, match="executor failed"):
            found = draws(bootstrap(750, model=model, executor=pool), "beta")
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_killed_dask_worker_loses_no_draw(model, expected, monkeypatch):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
        after_chunks(monkeypatch, 3, lambda: os.kill(victim, signal.SIGKILL))
        found = draws(bootstrap(750, model=model, executor=client), "beta")
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [{"loss": pb.WSM()}, {"loss": pb.KSD()}, {"alpha": 1, "base": pm.Normal.dist(0, 3)}],
    ids=["WSM", "KSD", "alpha"],
)
def test_jax_gives_the_same_draws(rng, options):
    model = regression(*regression_data(rng, n=60))
    plain, compiled = (bootstrap(5, model=model, backend=x, **options) for x in (None, "jax"))
    np.testing.assert_allclose(draws(compiled, "beta"), draws(plain, "beta"), atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"executor": 4}, {"backend": "gpu"}, {"restarts": -1}, {"alpha": -1}]
)
def test_a_bad_argument_is_named(model, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        bootstrap(model=model, **options)
