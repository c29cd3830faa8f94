"""A user's choice of weight, as the numbers that the filter's loop reads."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri

from pymc_postbayes import weights
from pymc_postbayes.core.inputs import count
from pymc_postbayes.kalman import weighing as w
from pymc_postbayes.kalman.algebra import Array

_FALSE_ALARMS = 0.01
_RESET_AFTER = 10
_SHAPES = {
    weights.Mahalanobis: w.IMQ,
    weights.ScoreMatching: w.IMQ,
    weights.Threshold: w.THRESHOLD,
    weights.Plateau: w.PLATEAU,
}


class Rule(NamedTuple):
    codes: Array
    gates: Array


def read_rule(weight: Any, per_sensor: bool, reset_after: Any, d: int) -> Rule:
    gates = np.zeros((2, d + 1))
    gates[:, 1:] = chdtri(np.arange(1, d + 1), _FALSE_ALARMS)
    scale = w.UNSCALED
    if weight is None or isinstance(weight, weights.Constant):
        shape = w.PLAIN
    elif isinstance(weight, str) and weight == "auto":
        shape = w.AUTO
    elif isinstance(weight, weights.IMQ):
        if np.any(weight.centre != 0) or np.ndim(weight.c):
            raise ValueError(
                "A filter centres IMQ on its own prediction, with one threshold. Pass "
                "pb.weights.IMQ(c=number)."
            )
        shape, gates[1] = w.IMQ, weight.c**2
    elif type(weight) in _SHAPES:
        shape = _SHAPES[type(weight)]
        scale = w.BY_NOISE if weight.scale == "noise" else w.BY_PREDICTIVE
        if weight.c != "auto":
            gates[1] = weight.c**2
    else:
        raise ValueError(
            'weight must be "auto", None, or one of pb.weights.IMQ(c=...), Mahalanobis(), '
            f"Threshold(), Plateau() and ScoreMatching(), not {weight!r}."
        )
    if isinstance(reset_after, str) and reset_after == "auto":
        reset_after = _RESET_AFTER if shape == w.AUTO else None
    patience = 0 if reset_after is None else count(reset_after, "reset_after")
    if patience and shape == w.PLAIN:
        raise ValueError("The plain filter rejects nothing, so reset_after needs a weight.")
    is_shifted = isinstance(weight, weights.ScoreMatching)
    return Rule(np.array([shape, scale, bool(per_sensor), is_shifted, patience], np.int64), gates)
