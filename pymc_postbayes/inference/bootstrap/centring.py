"""The centring measure of the Dirichlet process, as a source of pseudo-samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core.inputs import as_floats
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.graphs.forward import Sampler, resize
from pymc_postbayes.graphs.walk import is_random, rebuild


@dataclass(frozen=True)
class Centring:
    """Responses for a term's rows. `source` takes a generator, and numbers of draws and layers."""

    term: DataTerm
    source: Callable[[np.random.Generator, int, int], Any]

    @classmethod
    def read(cls, base: Any, term: DataTerm) -> "Centring":
        if isinstance(base, xr.DataTree):
            return cls(term, _predictive(base, term))
        if isinstance(base, Variable) and is_random(base):
            if not set(term.parameters.model.basic_RVs).isdisjoint(ancestors([base])):
                raise ValueError(
                    f"The base of '{term.name}' uses a variable of the model. Give it numbers as "
                    "parameters, as in pm.Normal.dist(0, 10), or pass a fitted posterior."
                )
            return cls(term, partial(_independent, _resizable(base, [], term)))
        if callable(base) and not isinstance(base, Variable | type):
            return cls(term, lambda rng, size, layers: base(rng, (size * layers, *term.shape)))
        raise ValueError(
            f"With alpha above 0, '{term.name}' needs a base to draw pseudo-samples from: a "
            "distribution made with .dist(), a function of (rng, size), or a fitted posterior, "
            f"and not {base!r}."
        )

    def draw(self, rng: np.random.Generator, size: int, layers: int) -> np.ndarray:
        """Return `layers` data sets for each of `size` draws, along one axis."""
        term, what = self.term, f"The pseudo-samples of '{self.term.name}'"
        try:
            values = as_floats(self.source(rng, size, layers), what)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ValueError(
                f"The base of '{term.name}' could not be drawn from: {error}"
            ) from error
        shape = (size * layers, *term.shape, *term.event_shape)
        if values.shape != shape:
            raise ValueError(f"{what} have shape {values.shape}, where {shape} was asked for.")
        if not np.isfinite(values).all():
            raise ValueError(f"{what} are not all finite. Check the parameters of its base.")
        return values.reshape(size * layers, *term.values.shape)


def _resizable(rv: Variable, inputs: list[Variable], term: DataTerm) -> Sampler:
    """Return a sampler of any number of data sets."""
    count = pt.lscalar()
    try:
        return Sampler([count, *inputs], resize(rv, (count, *term.shape)))
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The base of '{term.name}' cannot give a value to each of its rows, of shape "
            f"{term.shape}: {error}"
        ) from error


def _independent(sampler: Sampler, rng: np.random.Generator, size: int, layers: int) -> np.ndarray:
    return sampler(rng, size * layers)


def _predictive(fit: xr.DataTree, term: DataTerm) -> Callable[..., np.ndarray]:
    """Centre each draw on the term's distribution at one draw of a fitted posterior."""
    observation, model = term.observation, term.parameters.model
    if term.distribution is None:
        raise ValueError(
            f"'{term.name}' is a loss with no distribution, so a fitted posterior says nothing of "
            "its data. Pass a distribution or a function as the base."
        )
    used = set(ancestors(observation.arguments, blockers=model.basic_RVs))
    blanks = {rv: rv.type() for rv in model.free_RVs if rv in used}
    posterior: Any = fit["posterior"] if "posterior" in fit.children else {}
    if absent := [rv.name for rv in blanks if rv.name not in posterior]:
        raise ValueError(f"The base of '{term.name}' is a fit whose posterior lacks {absent}.")
    draws = [np.concatenate(posterior[rv.name].values) for rv in blanks]
    seen = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    rv = observation.recipe.distribution(rebuild(observation.arguments, blanks | seen))
    sampler = _resizable(rv, list(blanks.values()), term)

    def source(rng: np.random.Generator, size: int, layers: int) -> np.ndarray:
        chosen = rng.integers(len(draws[0]), size=size)
        return np.concatenate([sampler(rng, layers, *(x[i] for x in draws)) for i in chosen])

    return source
