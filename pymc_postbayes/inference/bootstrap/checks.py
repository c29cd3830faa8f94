"""Refusing the models on which a bootstrap would mislead."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from pymc_postbayes.calibration.checks import refuse_jumps
from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block
from pymc_postbayes.inference.bootstrap.modes import Mode
from pymc_postbayes.inference.bootstrap.penalty import Tilt
from pymc_postbayes.inference.bootstrap.problem import Problem
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.model.observations import build_posterior

_RIVAL_CHANCE = 0.025
_PIT = 8  # nats by which a row is likelier than the typical one


def check_model(posterior: Posterior) -> None:
    posterior.parameters.require_continuous("the bootstrap")
    if scales := posterior.hierarchy.scales:
        raise ValueError(
            f"'{scales[0].name}' is the scale of latent effects, and would collapse in a "
            "bootstrap, which minimises over the effects. Use pb.sample."
        )
    for term in posterior.terms:
        refuse_jumps(term, posterior.start)


def check_minimum(problem: Problem, mode: Mode, blocks: Sequence[Block]) -> None:
    """Refuse a descent that has ended at no value, against a wall, or in a bottomless pit."""
    if not np.isfinite(mode.value + mode.theta.sum()):
        raise ValueError(
            "The loss is not finite at the bootstrap's start. Check the model with "
            "model.debug(), and give initvals at which its log-density is finite."
        )
    if mode.converged:
        return
    nudges = np.diag(1e-4 * np.abs(mode.theta) + 1e-12)
    for term, rows in problem.objective.losses:
        if term.observation.loss != LogLoss():
            continue
        values = rows.values(term.at(mode.theta))[0]
        in_pit = values < np.median(values) - _PIT
        if (
            not term.discrete
            and term.counts @ in_pit > 1
            and not np.ptp(term.values[in_pit], 0).any()
        ):
            raise ValueError(
                f"The likelihood of '{term.name}' has no maximum: a scale shrinks to zero on the "
                f"{term.counts @ in_pit:.0f} rows that equal {term.values[in_pit][0]}. If those "
                "are outliers, use a robust loss, such as pb.MMD(). If not, give the scale a prior "
                "that keeps it from zero, such as pm.InverseGamma."
            )
        for block in blocks:
            moved = mode.theta + np.vstack([nudges[block.index], -nudges[block.index]])
            if np.isinf(Objective([(term, rows)], []).value(moved)).any():
                raise ValueError(
                    f"'{block.name}' sets an end of the support of '{term.name}'. The most extreme "
                    "row fixes it under any weights, so every draw would be the same. Use "
                    "pb.MMD() as the loss."
                )


def check_identified(
    problem: Problem, mode: Mode, curvature: np.ndarray, tilt: Tilt, blocks: Sequence[Block]
) -> None:
    """Refuse a variable whose draws would have no spread, or no finite value."""
    factor = mode.factor

    def involved(directions: np.ndarray) -> list[Block]:
        share = (directions**2).sum(axis=1) / (factor**2).sum(axis=1)
        return [block for block in blocks if share[block.index].max() > 0.1 * share.max()]

    def names(directions: np.ndarray) -> str:
        return ", ".join(f"'{block.name}'" for block in involved(directions))

    shares, axes = np.linalg.eigh(factor.T @ curvature @ factor)
    if (silent := factor @ axes[:, np.abs(shares) < 1e-9]).size:
        spread = np.linalg.eigvalsh(silent.T @ tilt.root @ tilt.root.T @ silent).min()
        is_gaussian = all(np.isinf(tilt.reach[block.index]).all() for block in involved(silent))
        if not (is_gaussian and spread > 1e-12):
            raise ValueError(
                f"The data leave {names(silent)} undetermined in some direction, or at the edge "
                "of its range, where a bootstrap would give no spread. Remove what is redundant, "
                'such as a collinear column; give it a Normal prior, with prior_weight="auto"; or '
                "use pb.sample."
            )
    # Towards a minimum at infinity, a long step downhill never starts to climb.
    objective = problem.mean
    value, gradient = objective.value_and_gradient(mode.theta[None])
    slope = gradient[0] @ factor
    if slope.any() and not problem.is_kinked:
        step = -factor @ slope / np.linalg.norm(slope)
        if objective.value((mode.theta + step)[None]) < value + 1e-6:
            raise ValueError(
                f"The loss has no minimum at a finite value of {names(step[:, None])}, as happens "
                "when a covariate separates binary data. Give it a proper prior, or use pb.sample."
            )


def warn_of_rival_bulk(posterior: Posterior) -> None:
    """Warn if the rows that the pilot rejects have their own fit, and may outweigh the rest."""
    for resolved in posterior.resolved:
        term, judge = resolved.term, resolved.judge
        if judge is None:
            continue
        kept, rejected = judge.weights.sum(), term.counts * (judge.keep < 0.5)
        if not _may_outweigh(rejected.sum(), kept):
            continue
        alone = replace(term.observation, counts=rejected.reshape(term.shape))
        others = [each for each in posterior.observations if each is not term.observation]
        try:
            with warnings.catch_warnings(action="ignore"):
                rival = build_posterior(posterior.model, [alone, *others], posterior.initvals)
        except ValueError:  # they have no fit
            continue
        other = rival.resolved[0].judge
        assert other is not None
        is_as_tight = np.median(other.reference.width / judge.reference.width) < 3
        if is_as_tight and _may_outweigh(other.weights.sum(), kept):
            warnings.warn(
                f"The loss has a second mode: {other.weights.sum():.0f} rows of '{term.name}' "
                f"agree on another fit, against {kept:.0f} for this one. The draws describe only "
                "the rows with a high robust_weight. A mixture would describe both sets.",
                stacklevel=4,
            )


def _may_outweigh(rival: float, kept: float) -> bool:
    return rival >= 3 and special.betaincc(rival, kept, 0.5) > _RIVAL_CHANCE
