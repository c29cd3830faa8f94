"""Refusing the models and data on which a pilot fit would mislead."""

import numpy as np

from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.core.term import DataTerm

_LEAST_SHARE = 0.4
_SMALL_BATCH = 20
_SPIKE = 10.0  # nats above a typical row


def refuse_jumps(term: DataTerm, theta: np.ndarray) -> None:
    """Refuse a variable, such as a changepoint, that moves a predictor only in steps."""
    for predictor in term.predictors.values():
        if predictor.affine:
            continue
        function = predictor.function
        slopes = abs(predictor.jacobian(term.parameters.probe)).sum(axis=0)
        for block in function.blocks:
            if slopes[np.isin(predictor.index, block.index)].any():
                continue
            far = np.tile(term.parameters.probe, (5, 1))
            far[:, block.index] += np.array([[-1e3], [-1], [0], [1], [1e3]])
            if (
                np.ptp(function.value(far), axis=0).any()
                and not function.derivatives(theta, block.index).any()
            ):
                raise ValueError(
                    f"'{term.name}' depends on '{block.name}' only through jumps, which give a "
                    "fit no gradient to follow. Smooth the jump, for example with a sigmoid."
                )


def check_fit(judge: Judge) -> None:
    term, density = judge.term, judge.density
    if not density.normalised and term.event_size == 1 and density.support.is_real_line:
        _check_decay(judge)
    size = np.median(np.abs(density.z))
    if not term.discrete and not np.median(judge.reference.width) > max(1e-13 * size, 1e-100):
        raise ValueError(
            f"Most rows of '{term.name}' are fitted exactly, because they are tied or the model is "
            "too flexible, so their noise scale is zero. Fix the noise scale, give it a prior that "
            "keeps it from zero, or use a discrete distribution."
        )
    if judge.is_mixture:
        losses = -density.rows.values(judge.reference.fitted)[0]
        if (on_spike := judge.sits_on_spike(losses, np.median(losses) - _SPIKE)).any():
            raise ValueError(
                f"A component of '{term.name}' collapses onto the repeated value "
                f"{term.values[on_spike][0]:g}. Give its scale a prior that keeps it from zero, or "
                "set that value to NaN if it is a code."
            )
    share = judge.weights.sum() / term.counts.sum()
    if not share >= _LEAST_SHARE and term.counts.sum() > min(judge.n_earlier, _SMALL_BATCH):
        raise ValueError(
            f"The model describes only {share:.0%} of the rows of '{term.name}', too few to tell "
            "outliers from the rest. Check its priors and any fixed noise scale against the data."
        )


def _check_decay(judge: Judge) -> None:
    """Refuse a formula for positive data that was given the whole line, and keeps rising there."""
    z = judge.density.z
    if z.min() < 0:
        return
    reach = np.quantile(z, 0.9) * np.array([[0], [-1], [-10], [-100]])
    if np.all(np.diff(judge.density.log_q_at(reach, judge.reference.fitted), axis=0) >= 0):
        raise ValueError(
            f"The data of '{judge.term.name}' are never negative, but its log-density does not "
            "fall off below zero, so it is no density on the whole line. Pass support=(0, None) "
            "to the loss."
        )
