"""Speed and accuracy of the changepoint detectors."""

from benchmarks.changepoint.accuracy import accuracy
from benchmarks.changepoint.speed import speed

__all__ = ["accuracy", "speed"]
