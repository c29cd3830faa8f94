"""Simulated series with known changes, and how detections are scored against them."""

import numpy as np
from scipy.signal import lfilter

LENGTH = 500
TIME = np.arange(LENGTH)
# Each has noise of sd 1.
BACKGROUNDS = {
    "White noise": lambda rng: rng.normal(size=LENGTH),
    "Student t, 3 degrees of freedom": lambda rng: rng.standard_t(3, LENGTH) / np.sqrt(3),
    "Trend of 0.02 a step": lambda rng: rng.normal(size=LENGTH) + 0.02 * TIME,
    "AR(1) at 0.8": lambda rng: lfilter([0.6], [1, -0.8], rng.normal(size=LENGTH + 50))[50:],
}


def rainfall(rng):
    """Wet and dry spells, with gamma amounts to one decimal on about 30% of the days."""
    is_wet = lfilter([0.8], [1, -0.6], rng.normal(size=LENGTH)) > 0.5
    return np.round(rng.gamma(0.7, 8, LENGTH), 1) * is_wet


AMOUNTS = {
    "Exponential": lambda rng: rng.exponential(size=LENGTH),
    "Lognormal": lambda rng: rng.lognormal(9, 1.5, LENGTH),
    "Rainfall": rainfall,
    "Intermittent counts": lambda rng: rng.poisson(8, LENGTH) * (rng.random(LENGTH) < 0.3),
}


def spiked(rng, y, size):
    """Move 2% of the points up or down by `size`."""
    at = rng.choice(len(y), max(1, round(0.02 * len(y))), replace=False)
    y = y.astype(float)
    y[at] += size * rng.choice([-1, 1], len(at))
    return y


def published_experiment(rng):
    changes = [100, 200, 300, 350, 400, 450]
    means = np.repeat([10, 5, 0, 10, 5, 12, 0], np.diff([0, *changes, LENGTH]))
    return spiked(rng, rng.normal(means), 10), changes


def staircase(rng, segments):
    """A level that wanders in steps of 3 to 5 noise sds, every 40 to 160 points."""
    lengths = rng.integers(40, 160, segments)
    levels = np.cumsum(rng.choice([-1, 1], segments) * rng.uniform(3, 5, segments))
    return spiked(rng, rng.normal(np.repeat(levels, lengths)), 10), np.cumsum(lengths)[:-1]


def matches(truth, found, margin):
    """Count the true changes that each have a detection of their own within the margin."""
    unused = set(found)
    for change in sorted(truth):
        if near := [at for at in unused if abs(at - change) <= margin]:
            unused.remove(min(near, key=lambda at: abs(at - change)))
    return len(set(found)) - len(unused)
