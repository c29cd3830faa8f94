"""Where the default model keeps each number of a slot.

A slot is one flat block, so that the compiler can tell that its fields do not overlap. Checkpoints
hold these blocks, so a new field goes at the end, and is zero in an older file.
"""

from pymc_postbayes.changepoint.kinds import KINDS

# These have an entry for every kind: the state, and its covariances over σ²;
LEVEL, SLOPE, NOISE, LL, LS, LN, SS, SN, NN = range(0, 9 * KINDS, KINDS)
# the posterior of σ², with the prior's part of it; the last point's weight; the kind's probability;
DOF, SQUARES, PRESUMED, WEIGHT, SHARE = range(9 * KINDS, 14 * KINDS, KINDS)
# and working space.
RESIDUAL, SPREAD, NEAR, FAR, TRUST = range(14 * KINDS, 19 * KINDS, KINDS)

# Then come the same for the model of counts; whether the segment still awaits its first value; and
# the probabilities of the three laws of counts.
_COUNTS = 19 * KINDS
SHAPE, EXPOSURE, COUNT_WEIGHT, COUNT_SHARE, WAITING, COUNT_LAWS = range(_COUNTS, _COUNTS + 6)

# The model of amounts has the numbers of positive values and of all, whether the last was positive,
# and the probability that this persists;
_AMOUNTS = _COUNTS + 8
POSITIVES, VALUES, WAS_POSITIVE, PERSISTS = range(_AMOUNTS, _AMOUNTS + 4)
# and the number, mean and sum of squares of the positive values' roots.
ROOTS, ROOT, ROOT_SQUARES, AMOUNT_WEIGHT, AMOUNT_SHARE = range(_AMOUNTS + 4, _AMOUNTS + 9)
BLOCK = _AMOUNTS + 12  # a multiple of the vector width
