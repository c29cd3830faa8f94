"""A few small, public-domain tables with outliers, for examples."""

from importlib.resources import files

import pandas as pd

__all__ = ["newcomb", "nile", "stack_loss"]


def stack_loss() -> pd.DataFrame:
    """Return 21 days of operation of a plant that oxidises ammonia to nitric acid.

    `stack_loss` is ten times the percentage of ammonia that escapes, and `air_flow`, `water_temp`
    and `acid_conc` are the operating conditions. Days 1, 3, 4 and 21 are outliers.

    References
    ----------
    Brownlee, K. A. (1965). Statistical Theory and Methodology in Science and Engineering, 2nd
    edition. Wiley.

    Examples
    --------
    >>> pb.datasets.stack_loss().shape
    (21, 4)
    """
    table = _read("stack_loss")
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="day"))


def newcomb() -> pd.DataFrame:
    """Return Simon Newcomb's 66 measurements, made in 1882, of the passage time of light.

    `time` is in nanoseconds beyond 24,800. Two values, −44 and −2, are outliers.

    References
    ----------
    Stigler, S. M. (1977). Do robust estimators work with real data? Annals of Statistics 5.

    Examples
    --------
    >>> int(pb.datasets.newcomb()["time"].min())
    -44
    """
    return _read("newcomb")


def nile() -> pd.DataFrame:
    """Return the annual flow of the Nile at Aswan from 1871 to 1970, which drops after 1898.

    `volume` is in units of 10⁸ m³.

    References
    ----------
    Cobb, G. W. (1978). The problem of the Nile: conditional solution to a changepoint problem.
    Biometrika 65.

    Examples
    --------
    >>> int(pb.datasets.nile().loc[1871, "volume"])
    1120
    """
    return _read("nile").set_index("year")


def _read(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open() as file:
        return pd.read_csv(file)
