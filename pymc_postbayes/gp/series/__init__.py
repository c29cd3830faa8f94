"""Gaussian processes in time, and in space and time, at a cost linear in the number of times."""
