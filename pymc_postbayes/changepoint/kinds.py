"""The kinds of segment over which the default model averages.

Each is z = level + noise + error, where the level has a slope and the noise is AR(1). Its variances
are multiples of one unknown σ². The columns of the table are:

1. to 4. the variances of the error, of the noise's innovation, and of the steps in level and slope;
5. the noise's autocorrelation;
6. whether there is a slope;
7. whether σ² drifts;
8. whether σ² is firm, so that it keeps an early spike out but cannot leap from its prior;
9. the chance of an outlier after a good point;
10. a toll in nats for each point, without which a run of steps would pass for a random walk;
11. the prior weight.

The number of rows is a multiple of the vector width.
"""

import numpy as np

# fmt: off
_TABLE = np.array([
    [1, 0, 0.0, 0.000, 0.00, 0, 0, 1, 0.01, 0.00, 6.0],  # a level
    [1, 0, 0.0, 0.000, 0.00, 0, 0, 0, 0.01, 0.00, 3.0],
    [1, 0, 0.0, 0.000, 0.00, 0, 1, 0, 0.01, 0.02, 0.5],
    [1, 0, 0.0, 0.000, 0.00, 0, 0, 1, 0.20, 0.00, 1.0],  # with heavy tails
    [0, 1, 0.0, 0.000, 0.45, 0, 0, 1, 0.01, 0.04, 1.0],  # with autocorrelated noise
    [0, 1, 0.0, 0.000, 0.80, 0, 0, 1, 0.01, 0.10, 1.0],
    [0, 1, 0.0, 0.000, 0.75, 0, 0, 0, 0.01, 0.10, 0.5],
    [1, 0, 0.0, 0.000, 0.00, 1, 0, 1, 0.01, 0.00, 2.0],  # a line
    [0, 1, 0.0, 0.000, 0.77, 1, 0, 0, 0.01, 0.10, 1.0],
    [0, 1, 0.0, 0.000, 0.20, 1, 1, 0, 0.01, 0.03, 1.0],
    [0, 0, 1.0, 0.000, 0.00, 0, 1, 0, 0.01, 0.10, 1.0],  # a random walk
    [0, 0, 1.0, 0.000, 0.00, 0, 1, 1, 0.10, 0.10, 0.5],
    [0, 0, 1.0, 0.000, 0.00, 1, 1, 0, 0.01, 0.10, 1.0],
    [1, 0, 0.3, 0.000, 0.00, 1, 1, 0, 0.01, 0.10, 1.0],
    [0, 0, 0.5, 0.500, 0.00, 1, 1, 0, 0.01, 0.10, 0.5],  # a smooth curve
    [1, 0, 0.0, 0.001, 0.00, 1, 1, 0, 0.01, 0.05, 0.5],
]).T.copy()
# fmt: on
KINDS = _TABLE.shape[1]
ERROR, INNOVATION, LEVEL_STEP, SLOPE_STEP, RHO, SLOPED, _DRIFTS, FIRM, OUTLIER = _TABLE[:9]
PASSAGE, PRIOR = np.exp(-_TABLE[9]), _TABLE[10] / _TABLE[10].sum()
BURST = np.where(OUTLIER > 0.05, OUTLIER, 0.6)  # the chance of an outlier after an outlier
FORGET = 0.05 * _DRIFTS  # a σ² that drifts is learnt from about the last 20 points
REACH = np.where(FIRM, 12.0, 1e250)  # a squared distance beyond this lowers a point's weight
FADE = np.where(FIRM, 1.0, 0.4)  # what each point leaves of the prior's sum of squares
NOISE_VARIANCE = INNOVATION / (1 - RHO**2)
# The variance of a second difference, over σ².
ROUGHNESS = 6 * ERROR + INNOVATION * (6 - 2 * RHO) / (1 + RHO) + 2 * LEVEL_STEP + SLOPE_STEP
