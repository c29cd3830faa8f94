"""Set-up for the tests and for the examples in docstrings."""

import matplotlib
import numpy as np
import pymc as pm
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import pymc_postbayes as pb

matplotlib.use("Agg")
threadpool_limits(1)  # the tests run in one process for each core
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _namespace(doctest_namespace: dict) -> None:
    doctest_namespace.update(np=np, pm=pm, pb=pb)


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(2027)
