import pymc as pm
import pytest

from tests.distributions import CASES, NOT_FITTED, PAGE, table_row


@pytest.mark.parametrize("name", CASES)
def test_each_loss_recovers_the_parameters_or_refuses_as_documented(name):
    assert table_row(name) in PAGE.read_text().splitlines()


def test_every_distribution_is_accounted_for():
    bases_and_aliases = {
        "Continuous",
        "Discrete",
        "Distribution",
        "SymbolicRandomVariable",
        "DensityDist",
        "Lognormal",
    }
    listed = {*CASES, *(name for names in NOT_FITTED.values() for name in names)}
    assert listed == set(pm.distributions.__all__) - bases_and_aliases
