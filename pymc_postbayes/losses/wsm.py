"""Weighted score matching."""

from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.profile import At, Reference
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.losses.base import Bound, Loss
from pymc_postbayes.losses.score import own_slope, score_and_slope
from pymc_postbayes.losses.weighting import Weight, check_support, check_weight, squared_weight


@dataclass(frozen=True)
class WSM(Loss):
    """Weighted score matching, which needs no normalising constant.

    With the score s = ∂ log p_θ(y) / ∂y and u = w(y)², a row's loss is

        ℓ = u s² + 2 ∂(u s) / ∂y,

    summed over the components of a multivariate row. Where the support has an end, u gains a factor
    that vanishes there. For counts, with r(y) = p_θ(y − 1) / p_θ(y),

        ℓ = u(y) log(1 + r(y)) + u(y + 1) log(1 + 1 / r(y + 1)).

    Parameters
    ----------
    weight : "auto" or callable, default "auto"
        "auto" takes u in proportion to p̃(y)^0.4, where p̃ is the row's density under a robust
        pilot fit. Otherwise a function from y to w, such as those in `pymc_postbayes.weights`.
    support : (lower, upper), optional
        The range of y, with None for an open end. It is read from the log-density, so give it only
        for a CustomDist whose formula does not show it.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 1000.0])
    ...     fit = pb.sample(loss=pb.WSM(), random_seed=1)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    5.0
    """

    weight: Weight = "auto"
    support: tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        check_weight(self.weight)
        object.__setattr__(self, "support", check_support(self.support))

    @property
    def follows_model(self) -> bool:
        return isinstance(self.weight, str)

    def needs_pilot(self, term: DataTerm) -> bool:
        return self.follows_model

    def check(self, density: Density) -> None:
        require_smooth(density, "score matching")
        if density.term.discrete and density.term.event_size > 1:
            raise ValueError(
                f"'{density.term.name}' ({density.term.family}) has a vector of counts in each "
                f"row, which score matching does not handle. {density.advice}"
            )

    def bind(self, term: DataTerm, density: Density, reference: Reference | None) -> Bound:
        columns = dict(density.columns)
        u = squared_weight(self.weight, density, reference, columns)
        if u.ndim == 1 and term.values.ndim == 2:
            u = u[:, None]
        if reference is None or not self.follows_model:
            per_row = u.mean(axis=1) if u.ndim == 2 else u
            return Bound(term, score_matching(density, u), columns, per_row)
        units = unit_free(density, reference.fitted, reference.width, columns)
        return Bound(term, score_matching(density, units * u), columns)


def require_smooth(density: Density, method: str) -> None:
    term = density.term
    if term.kinked:
        raise ValueError(
            f"The density of '{term.name}' ({term.family}) has a kink, a jump or a constraint in "
            f"y, where {method} is not valid. {density.advice}"
        )
    if not density.is_twice_differentiable:
        raise ValueError(
            f"PyTensor cannot differentiate the density of '{term.name}' ({term.family}) twice, "
            f"as {method} needs. {density.advice}"
        )


def score_matching(density: Density, u: Variable) -> Variable:
    """Return the loss for a squared weight `u`, which is a graph of y."""
    y = density.term.y
    if density.term.discrete:
        return _neighbour_ratios(density, u)
    u = u * density.stretch**2
    score, slope = score_and_slope(density)
    loss = u * (score**2 + 2 * slope) + 2 * own_slope(u, y) * score
    return loss.sum(axis=1) if y.ndim == 2 else loss


def unit_free(density: Density, at: At, width: Any, columns: dict[Variable, Column]) -> Variable:
    """Return the factor of u that puts the loss on the scale of a log-likelihood."""
    term = density.term
    if not term.discrete:
        return term.column(columns, width**2)
    # With this factor, the unweighted loss has the likelihood's gradient at `at` for the Poisson,
    # and a multiple of it for the binomial and the negative binomial.
    kernel = density.frozen(density.kernel, at, columns)
    [below] = rebuild([kernel], {term.y: pt.maximum(term.y - 1, density.lower)})
    steps = pt.switch(pt.isinf(density.lower), 1, term.y - density.lower)
    return steps * (1 + pt.exp(pt.minimum(kernel - below, 50)))


def _neighbour_ratios(density: Density, u: Variable) -> Variable:
    y, kernel = density.term.y, density.kernel
    [below] = rebuild([kernel], {y: pt.maximum(y - 1, density.lower)})
    above, u_above = rebuild([kernel, u], {y: pt.minimum(y + 1, density.upper)})
    from_below = pt.switch(y > density.lower, u, 0) * pt.softplus(below - kernel)
    return from_below + pt.switch(y < density.upper, u_above, 0) * pt.softplus(above - kernel)
