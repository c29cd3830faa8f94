"""Setting up a solver: the modes, the prior's weight, and the cheapest way to the draws."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import ThetaFunction
from pymc_postbayes.inference.bootstrap import checks
from pymc_postbayes.inference.bootstrap.backend import CompiledEngine
from pymc_postbayes.inference.bootstrap.leverage import steady_deciders
from pymc_postbayes.inference.bootstrap.modes import Mode, Search
from pymc_postbayes.inference.bootstrap.penalty import Moments, Tilt, calibrated_weights
from pymc_postbayes.inference.bootstrap.problem import Problem
from pymc_postbayes.inference.bootstrap.solver import Solver
from pymc_postbayes.inference.bootstrap.surrogate import Frame, Surrogate, worthwhile_degree

_BATCH_ENTRIES, _DEVICE_BATCH_ENTRIES, _CHUNK_ENTRIES = 2**19, 2**23, 2**22
_MAX_CHUNK = 250
_WORTH_COMPILING = 1e7  # entries in all draws, on which NumPy would spend about a second
_SET_UP = 20  # draws that cost as much as finding the mode
_COSTLY = 80  # numbers worked on for each row, as in a sum over pairs of nodes
_TRIALS = 96
_CLOSE, _USELESS = 0.05, 0.5  # a surrogate's typical error, in sds


@dataclass(frozen=True)
class Settings:
    """The arguments of `sample_bootstrap` that shape the solver."""

    n_draws: int
    alpha: float
    bases: Mapping[str, Any]
    prior_weight: Any
    restarts: Any
    tolerance: float
    backend: str | None


def prepare(posterior: Posterior, settings: Settings) -> Solver:
    checks.check_model(posterior)
    blocks, size = posterior.parameters.blocks, posterior.parameters.size
    check_memory(20 * size**2, f"A bootstrap of {size} parameters", "Use pb.sample.")
    problem = Problem.of(posterior, settings.alpha, settings.bases, is_guarded=True)
    check_memory(40 * problem.n_entries, "A chunk of bootstrap draws", "Lower alpha.")
    entries = problem.n_entries + size**2 // 4
    limit = _DEVICE_BATCH_ENTRIES if settings.backend == "jax" else _BATCH_ENTRIES
    batch_size = int(np.clip(limit // entries, 4, _MAX_CHUNK))

    def for_draws(problem: Problem, count: float) -> Problem:
        is_long = count * entries > _WORTH_COMPILING and settings.backend is None
        return problem.fused() if is_long else problem

    solver = _around(for_draws(problem, _SET_UP), problem.start, settings, batch_size, blocks)
    if _needs_search(problem, settings.restarts, bool(posterior.initvals)):
        free = problem
        if problem.guards:
            free = Problem.of(posterior, settings.alpha, settings.bases, is_guarded=False)
        free = for_draws(free, _SET_UP)
        solver = _with_rivals(solver, free, posterior, settings)
    best = solver.families[0][0]
    checks.check_identified(solver.problem, best, solver.curvature, solver.tilt, blocks)
    if settings.restarts:
        checks.warn_of_rival_bulk(posterior)

    if settings.backend is None:
        solver, share = _with_surrogate(solver, settings.n_draws)
        problem = for_draws(solver.problem, share * settings.n_draws)
    else:
        engine = CompiledEngine(posterior.parameters, settings.backend)
        problem = replace(solver.problem, engine=engine)
    # Deriving and compiling now keeps threads from racing to do so.
    first = np.arange(min(batch_size, settings.n_draws) if settings.backend else 4)
    starts = solver.optimum + 1e-9 * first[:, None] * best.factor[:, 0]
    problem.draw(len(first), np.random.default_rng(0))(starts, first)
    return replace(solver, problem=problem)


def _needs_search(problem: Problem, restarts: Any, has_initvals: bool) -> bool:
    if problem.is_local:
        return False
    if restarts not in ("auto", 0):
        return True
    # Such a loss, as is MMD under measurement error, starts from a pilot that has had its search.
    is_costly = any(
        b.start is not None and b.work > _COSTLY * b.term.n_rows for b in problem.bounds
    )
    return not is_costly and (restarts == "auto" or not has_initvals)


def _around(
    problem: Problem, start: np.ndarray, settings: Settings, batch_size: int, blocks: Any
) -> Solver:
    """Find the minimum nearest to `start`, and weigh the prior there."""
    is_calibrated = settings.prior_weight == "auto"
    weight = 1.0 if is_calibrated else settings.prior_weight
    problem = _weighed(problem, dict.fromkeys(problem.objective.log_priors, weight))
    mode = Mode.near(problem.mean, start)
    checks.check_minimum(problem, mode, blocks)
    moments = Moments.at(problem, mode.theta)
    if is_calibrated:
        own = _unpulled(problem, mode, moments)
        problem = _weighed(problem, calibrated_weights(problem, own, blocks))
        if own is not moments:
            mode = Mode.near(problem.mean, mode.theta)
            moments = Moments.at(problem, mode.theta)
        moments = moments.reweighed(problem, mode.theta)
        mode = replace(mode, value=problem.mean.value(mode.theta[None])[0])
    problem = steady_deciders(problem, mode.theta, mode.factor)
    tilt = Tilt.of(problem, moments, mode.theta, is_calibrated)
    variance = _mean_variance(moments, tilt, mode)
    tolerance = settings.tolerance
    return Solver(
        problem, [[mode]], tilt, moments.curvature, variance, tolerance, batch_size, batch_size
    )


def _with_rivals(solver: Solver, free: Problem, posterior: Posterior, settings: Settings) -> Solver:
    """Search the `free` problem, which has no guards, for other modes."""
    [[first]], parameters = solver.families, posterior.parameters
    weights = dict(zip(free.objective.log_priors, solver.prior_weights, strict=False))
    free = _weighed(free, weights)
    has_pilot = any(each.judge is not None for each in posterior.resolved)
    search = Search(
        free, parameters, posterior.log_priors, solver.variance, solver.batch_size, has_pilot
    )
    breadth = 1 if settings.restarts in ("auto", 0) else max(settings.restarts, 4)
    first = replace(first, value=free.mean.value(first.theta[None])[0])
    families = search.run(first, breadth, np.random.default_rng(0))
    if settings.restarts == "auto" and any(len(family) > 1 for family in families):
        _warn_of_twins(next(family for family in families if len(family) > 1), parameters)
        families = [family[:1] for family in families]
    families = families if settings.restarts else [families[0][:1]]
    if families == [[first]]:
        return solver
    best = _around(free, families[0][0].theta, settings, solver.batch_size, parameters.blocks)
    # The prior's weight has changed, and with it the modes.
    families = [[Mode.near(best.problem.mean, m.theta) for m in family] for family in families]
    return replace(best, families=families)


def _with_surrogate(solver: Solver, n_draws: int) -> tuple[Solver, float]:
    """Add a surrogate if it helps. Also return roughly the share of the work that it leaves."""
    problem, [[mode, *twins], *rivals] = solver.problem, solver.families
    if twins or rivals or not mode.converged or not worthwhile_degree(problem, 0, n_draws):
        return solver, 1.0
    # Large data are read once for each batch, so it pays to make these somewhat larger.
    size = int(np.clip(_CHUNK_ENTRIES // problem.n_entries, 4, max(solver.batch_size, 16)))
    size, rng = min(size, _TRIALS), np.random.default_rng(0)
    batches = range(-(-_TRIALS // size))
    steps = [solver.first_steps(size, rng) for _ in batches]
    statistics, theta = map(np.vstack, zip(*steps, strict=True))
    frame = Frame.of(statistics, theta, mode.theta)
    degree = worthwhile_degree(problem, statistics.shape[1], n_draws)
    if not (frame and degree and (surrogate := Surrogate.fit(problem, frame, degree, size))):
        return solver, 1.0
    trials = np.hstack([replace(solver, surrogate=surrogate).trials(size, rng) for _ in batches])
    distances, errors, _ = trials
    if not np.median(errors) < _USELESS:
        return solver, 1.0
    if np.median(errors) < _CLOSE:  # few draws need more memory than their weights and inputs
        entries = problem.n_rows + sum(x.size for x in problem.draw(1, rng).inputs.values())
        size = int(np.clip(_CHUNK_ENTRIES // entries, solver.batch_size, _MAX_CHUNK))
        solver = replace(solver, chunk_size=size)
    surrogate = surrogate.trusting(trials, solver.tolerance)
    return replace(solver, surrogate=surrogate), np.mean(~(distances < surrogate.trusted)) / 2


def _weighed(problem: Problem, weights: Mapping[ThetaFunction, float]) -> Problem:
    """Keep the priors that have a weight. Guards stay as they are."""
    weights = {f: w for f, w in weights.items() if w} | dict.fromkeys(problem.guards, 1.0)
    objective = replace(problem.objective, log_priors=list(weights), prior_weight=weights)
    return replace(problem, objective=objective)


def _unpulled(problem: Problem, mode: Mode, moments: Moments) -> Moments:
    """Return the moments where the priors hardly pull, since a pull distorts the residuals."""
    priors = [f for f in problem.objective.log_priors if f not in problem.guards]
    for weight in (1e-2, 1e-4, 1e-7):
        pull = replace(problem.objective, losses=()).value_and_gradient(mode.theta[None])[1][0]
        spread = np.trace(mode.factor.T @ moments.variance @ mode.factor) / len(mode.theta)
        if not np.sum((pull @ mode.factor) ** 2) > 0.01 * min(spread, 1 / (spread + 1e-300)):
            break
        problem = _weighed(problem, dict.fromkeys(priors, weight))
        mode = Mode.near(problem.mean, mode.theta, 8)
        moments = Moments.at(problem, mode.theta)
    return moments


def _mean_variance(moments: Moments, tilt: Tilt, mode: Mode) -> float:
    if not np.linalg.eigvalsh(np.nan_to_num(mode.factor.T @ moments.whole @ mode.factor))[0] > 0:
        return 1.0  # a saddle, as at a mixture's symmetric start, says nothing of the draws
    variance = np.trace(mode.factor.T @ moments.variance @ mode.factor)
    variance = (variance + np.sum((mode.factor.T @ tilt.root) ** 2)) / len(mode.theta)
    return float(variance) if variance > 1e-300 else 1.0


def _warn_of_twins(twins: Sequence[Mode], parameters: Any) -> None:
    moved = np.abs(twins[1].theta - twins[0].theta) > np.linalg.norm(twins[0].factor, axis=1)
    names = ", ".join(f"'{b.name}'" for b in parameters.blocks if moved[b.index].any())
    warnings.warn(
        f"The loss has several modes in {names} that fit the data equally well, as with label "
        "switching or a free sign, and the draws stay at one. Pass restarts=10 to visit them all, "
        "or restarts=0 to keep one without this warning.",
        stacklevel=5,
    )
