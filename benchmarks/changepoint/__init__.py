"""Accuracy of the changepoint detectors."""

from benchmarks.changepoint.accuracy import accuracy

__all__ = ["accuracy"]
