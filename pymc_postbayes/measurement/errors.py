"""The two kinds of measurement error."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.graphs.walk import is_random


@dataclass(frozen=True, eq=False)
class Berkson:
    """Berkson error: the true covariate is x = w + ν, with ν independent of the recorded w.

    It arises where w is a nominal dose, or the mean of a group. Each row's true covariate has the
    prior DP(`alpha`, F_i), where F_i is the law of w_i + ν, and w_i counts as one observation.

    Parameters
    ----------
    error : distribution
        The law of ν, made with ``.dist()``. Its parameters may differ by row and by column.
    alpha : float, optional
        The trust in F_i: 0 ignores the error, and 1 puts half the mass on w_i. By default it is
        infinite, which alone gives a consistent estimate, and 1 for the published objective.
    objective : {"observed", "published"}, default "observed"
        "observed" scores y against its distribution given w. "published" pairs each y with
        draws of x that ignore it, which flattens a slope however many rows there are.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> dose = rng.uniform(0, 3, 300)
    >>> response = (dose + 0.5 * rng.normal(size=300)) ** 2 + 0.3 * rng.normal(size=300)
    >>> with pm.Model():
    ...     fitted = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("dose", dose) ** 2
    ...     y = pm.Normal("y", fitted, pm.HalfNormal("sigma", 5), observed=response)
    ...     error = {"dose": pb.Berkson(pm.Normal.dist(0, 0.5))}
    ...     fit = pb.sample_bootstrap(
    ...         25, loss=pb.MMD(), measurement_error=error, random_seed=1, progressbar=False
    ...     )
    >>> [round(float(fit.posterior[name].mean())) for name in ("a", "b")]
    [0, 1]
    """

    error: Any
    alpha: Any = None
    _: KW_ONLY
    objective: Literal["observed", "published"] = "observed"

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True, eq=False)
class Classical:
    """Classical error: the record is w = x + ν, with ν independent of the true covariate x.

    It arises from a noisy instrument. F_i, the law of x given w_i, has a density proportional to
    p_ν(w_i − x) p(x).

    Parameters
    ----------
    error : distribution
        The law of ν, made with ``.dist()``. Its parameters may differ by row and by column.
    covariate_prior : distribution, optional
        p(x). By default it is Normal given the other covariates, with the moments of w less those
        of ν. They are estimated afresh for each draw, so that their error is in the spread.
    alpha, objective
        As for `Berkson`.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> true = rng.normal(size=300)
    >>> seen, response = true + 0.7 * rng.normal(size=300), 3 * true + rng.normal(size=300)
    >>> with pm.Model():
    ...     fitted = pm.Normal("slope", 0, 10) * pm.Data("x", seen)
    ...     y = pm.Normal("y", fitted, pm.HalfNormal("sigma", 5), observed=response)
    ...     error = {"x": pb.Classical(pm.Normal.dist(0, 0.7))}
    ...     fit = pb.sample_bootstrap(
    ...         25, loss=pb.TLS(), measurement_error=error, random_seed=1, progressbar=False
    ...     )
    >>> round(float(fit.posterior["slope"].mean()))
    3
    """

    error: Any
    covariate_prior: Any = None
    alpha: Any = None
    _: KW_ONLY
    objective: Literal["observed", "published"] = "observed"

    def __post_init__(self) -> None:
        _check(self)
        if self.covariate_prior is not None:
            _require_distribution(self.covariate_prior, "Classical's covariate_prior")


def _check(law: Berkson | Classical) -> None:
    kind = type(law).__name__
    _require_distribution(law.error, f"{kind}'s error")
    if law.objective not in ("observed", "published"):
        raise ValueError(
            f'{kind}\'s objective must be "observed" or "published", not {law.objective!r}.'
        )
    if law.alpha is None:
        object.__setattr__(law, "alpha", 1.0 if law.objective == "published" else np.inf)
    if not (isinstance(law.alpha, Real) and float(law.alpha) >= 0):
        raise ValueError(f"{kind}'s alpha must be a number from 0, not {law.alpha!r}.")
    if law.objective == "published" and law.alpha in (0, np.inf):
        raise ValueError(
            f"Under the published objective, an alpha of {law.alpha} would make every draw the "
            "same, because the rows are not reweighted. Give a positive, finite one."
        )


def _require_distribution(value: Any, what: str) -> None:
    if not (isinstance(value, Variable) and is_random(value)):
        raise TypeError(
            f"{what} must be a distribution made with .dist(), as in pm.Normal.dist(0, 0.5), not "
            f"{value!r}."
        )
