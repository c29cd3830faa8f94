"""A term that is known through its simulator, and calls of that simulator."""

import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
from pytensor.tensor.random.op import RandomVariable
from scipy import special

from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.whole import WholeTerm
from pymc_postbayes.graphs.forward import Sampler

# From simulations of shape (batch, component, simulation, row) to an array with that batch axis.
type Summary = Callable[[np.ndarray], np.ndarray]

_MAX_EVENT = 20
_TRIALS = 12  # data sets from which the rows' likeness and independence are judged
_MAX_COMPARED = 20000  # rows
_SIGNIFICANT = 1e-7


class SimulatedTerm(WholeTerm):
    """A term that is only ever drawn from. `points` are its data, as (component, row)."""

    def __init__(self, observation: Observation, parameters: Parameters) -> None:
        shape = parameters.at(observation.data, parameters.initial).shape
        rv = observation.recipe.template.outputs[0]
        row_ndim = max(len(shape) - rv.owner.op.ndim_supp, 1)
        # A user's simulator may tie a row's entries together, whatever its signature says.
        if observation.recipe.is_users and np.prod(shape[1:]) <= _MAX_EVENT:
            row_ndim = 1
        super().__init__(observation, parameters, row_ndim)
        if self.is_custom and isinstance(rv.owner.op, RandomVariable) and not self.can_simulate:
            raise ValueError(
                f"'{self.name}' cannot be simulated, and has no normalised univariate density, one "
                "of which pb.MMD needs. Give it dist= or random=, or use pb.WSM()."
            )
        self.points = self.values.reshape(self.n_rows, -1).T

    def describe(self, theta: np.ndarray) -> str:
        values = {rv.name: self.parameters.at(rv, theta) for rv in self.variables}
        return ", ".join(
            f"{name} = {np.array2string(x, precision=4)}" for name, x in values.items()
        )


class Replicates:
    """Whole data sets from the simulator, called with the data's own shape, as PyMC would call it.

    Where it raises or gives NaN there is no data set, and `failure` says why.
    """

    def __init__(self, term: SimulatedTerm) -> None:
        self.term = term
        self.failure: tuple[str, Exception | None] = ("", None)
        rv, slots = term.observation.recipe.distribution(term.arguments), list(term.predictors)
        self._samplers = [Sampler(slots, rv, unpadded) for unpadded in (False, True)]

    def draw(self, theta: np.ndarray, seed: int, count: int) -> np.ndarray | None:
        """Return `count` data sets, as (component, data set, row)."""
        term = self.term
        values = [each[0] for each in term.at(theta).values()]
        sets = []
        for k in range(count):
            try:
                found = self._call(values, (seed, k))
            except Exception as error:
                self._fail(theta, f"raised {type(error).__name__}: {error}", error)
                return None
            if found.squeeze().shape != np.empty(term.shape + term.event_shape).squeeze().shape:
                raise ValueError(
                    f"The simulator of '{term.name}' returned shape {found.shape} at "
                    f"{term.describe(theta)}, but the data have shape "
                    f"{term.shape + term.event_shape}. Return one simulated data set of that shape."
                )
            if np.isnan(found).any() or not np.isfinite(found).any():
                self._fail(theta, "returned NaN or nothing finite", None)
                return None
            sets.append(found.reshape(term.n_rows, -1))
        return np.array(sets, float).transpose(2, 0, 1)

    def summarise(
        self, summary: Summary, thetas: np.ndarray, seeds: np.ndarray | int, count: int
    ) -> np.ndarray:
        """Summarise `count` data sets at each θ, giving NaN where there are none."""
        found = []
        for theta, seed in zip(thetas, np.broadcast_to(seeds, len(thetas)), strict=True):
            sets = self.draw(theta, seed, count)
            found.append(None if sets is None else summary(sets[None])[0])
        blank = next((x for x in found if x is not None), None)
        if blank is None:
            blank = summary(np.tile(self.term.points[None, :, None], (1, 1, count, 1)))[0]
        return np.array([np.nan * blank if x is None else x for x in found])

    def refuse(self, where: str) -> ValueError:
        """Return the error for a simulator that fails too widely to be fitted."""
        message, cause = self.failure
        error = ValueError(f"The simulator of '{self.term.name}' fails {where}. {message}")
        error.__cause__ = cause
        return error

    def examine(self, candidates: np.ndarray) -> tuple[bool, bool]:
        """Check the simulator, and say whether its rows are alike and whether it has noise."""
        is_alike, is_noisy, n_valid = True, False, 0
        for theta in candidates:
            sets, again = self.draw(theta, 0, _TRIALS), self.draw(theta, 0, 1)
            if sets is None or again is None:
                continue
            if not np.allclose(sets[:, :1], again, 1e-9, 0):
                raise self._ignores_generator(theta, "two calls with the same generator differ")
            is_noisy |= bool(np.any(sets != sets[:, :1]))
            is_alike &= _rows_are_alike(sets)
            if (n_valid := n_valid + 1) == 3:
                break
        if not n_valid:
            raise self.refuse("everywhere that it was tried")
        if is_alike and not is_noisy:
            raise self._ignores_generator(theta, "different generators give the same values")
        return is_alike and not self._has_covariates, is_noisy

    def _ignores_generator(self, theta: np.ndarray, sign: str) -> ValueError:
        return ValueError(
            f"The simulator of '{self.term.name}' ignores its random generator: at "
            f"{self.term.describe(theta)}, {sign}. Draw all noise from the rng that it is given."
        )

    def check_trend(self, theta: np.ndarray) -> None:
        """Tell a noiseless curve, such as an ODE's solution, from noise with a seed of its own."""
        data, sets = self.term.points, self.draw(theta, 0, 1)
        assert sets is not None
        errors = np.median(np.abs(data - sets[:, 0]), axis=1)
        spread = np.median(np.abs(data - np.median(data, axis=1, keepdims=True)), axis=1)
        if np.all(errors > 0.8 * spread):
            sign = "its best fit, all generators give the same values, which do not follow the rows"
            raise self._ignores_generator(theta, sign)

    def check_independent(self, theta: np.ndarray) -> None:
        sets = self.draw(theta, 1, _TRIALS) if self.term.groups is None else None
        if sets is None:
            return
        ranks = scipy.stats.rankdata(sets, axis=1)
        ranks -= ranks.mean(axis=1, keepdims=True)
        pairs = ranks[..., 1:] * ranks[..., :-1]
        correlation = pairs.sum() / max(np.sum(ranks**2), 1e-300)
        if abs(correlation) > max(0.1, 6 / np.sqrt(pairs[0].size + 1)):
            raise ValueError(
                f"The simulator of '{self.term.name}' gives dependent rows: neighbours have a rank "
                f"correlation of {correlation:.2f}, so intervals would be too short. Make each row "
                "one independent run, and do not sort them; or pass blocks of rows as groups to "
                "pb.sample_bootstrap."
            )

    @cached_property
    def _has_covariates(self) -> bool:
        term = self.term
        at = [term.parameters.at(x, term.parameters.probe) for x in term.observation.arguments]
        return any(x.shape[:1] == term.shape[:1] and np.any(x != x[:1]) for x in at)

    def _call(self, values: list[np.ndarray], seed: tuple[int, int]) -> np.ndarray:
        """Call it with PyMC's padded parameters or, if it cannot take those, with plain ones."""
        with warnings.catch_warnings(action="ignore"):
            try:
                found = self._samplers[0](np.random.default_rng(seed), *values)
            except Exception:
                if len(self._samplers) == 1:
                    raise
                found = self._samplers[1](np.random.default_rng(seed), *values)
                del self._samplers[0]
        del self._samplers[1:]
        return found

    def _fail(self, theta: np.ndarray, what: str, cause: Exception | None) -> None:
        self.failure = f"At {self.term.describe(theta)}, it {what}.", cause


def _rows_are_alike(sets: np.ndarray) -> bool:
    """Test whether the rows differ in level or spread, by an analysis of variance of ranks."""
    if sets.shape[2] > _MAX_COMPARED:
        sets = sets[..., np.random.default_rng(0).choice(sets.shape[2], _MAX_COMPARED, False)]
    _, n_sets, n_rows = sets.shape
    ranks = scipy.stats.rankdata(sets, axis=2) / n_rows
    for scores in (*ranks, *np.abs(ranks - 0.5)):
        between, within = n_sets * scores.mean(axis=0).var(), scores.var(axis=0, ddof=1).mean()
        if between > 1e-12:
            ratio = between / max(within, 1e-300)
            # The margin allows for the heavy tails of rare counts, which the F law does not.
            if ratio > 1.5 and special.fdtrc(n_rows, n_rows * (n_sets - 1), ratio) < _SIGNIFICANT:
                return False
    return True
