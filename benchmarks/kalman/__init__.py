"""Accuracy of the Kalman filters, their objective in PyMC, and the series GP."""

from benchmarks.kalman import filters, series


def accuracy(options):
    filters.tracking(options.sets)
    filters.lorenz()
    filters.variances(options.sets)
    series.matern(options.sets // 4)
    series.space_time(options.sets // 20)
    series.flash_crash(options.data)
