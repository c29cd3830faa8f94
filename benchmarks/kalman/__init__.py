"""The Kalman filters, their objective in PyMC, and the series GP."""

from benchmarks.kalman import filters, series, timings


def speed(options):
    timings.filtering()
    timings.objective()
    timings.series()
    timings.first_use()


def accuracy(options):
    filters.tracking(options.sets)
    filters.lorenz()
    filters.variances(options.sets)
    series.matern(options.sets // 4)
    series.space_time(options.sets // 20)
    series.flash_crash(options.data)
