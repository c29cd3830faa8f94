"""The negative log-likelihood, and a user's own loss."""

from dataclasses import dataclass
from typing import Any

from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound, Loss


@dataclass(frozen=True)
class LogLoss(Loss):
    """The negative log-likelihood, ℓ = −log p_θ(y). It is not robust.

    At its default learning rate of 1 it gives ordinary Bayes, at another rate a tempered
    posterior, and in `sample_bootstrap` the weighted likelihood bootstrap.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", mu, 1, observed=[1.0, 2.0, 3.0])
    ...     fit = pb.sample(loss=pb.LogLoss(), random_seed=1)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    1.5
    """

    @property
    def default_rate(self) -> Any:
        return 1.0

    def density(self, term: DataTerm) -> None:
        return None

    def bind(self, term: DataTerm, density: Any, reference: Any) -> Bound:
        return Bound(term, -term.expression)


@dataclass(frozen=True)
class OwnLoss(Loss):
    """A loss that the user wrote as a function of y, which is the term's expression itself."""

    def __repr__(self) -> str:
        return "callable"

    def density(self, term: DataTerm) -> None:
        return None

    def bind(self, term: DataTerm, density: Any, reference: Any) -> Bound:
        return Bound(term, term.expression, needs_guard=False)
