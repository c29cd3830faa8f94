"""Joint draws of a series, from the general filter run on the frozen pseudo-observations."""

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp.series import matern
from pymc_postbayes.gp.series.kernels import pseudo_data
from pymc_postbayes.gp.series.process import Process, Weighting
from pymc_postbayes.kalman import backward
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.rules import read_rule
from pymc_postbayes.kalman.run import Run
from pymc_postbayes.kalman.system import System


def draw_paths(
    process: Process,
    weighting: Weighting,
    gaps: Array,
    y: Array,
    judged: Array,
    steps: Array,
    size: int,
    rng: np.random.Generator,
) -> Array:
    """Return draws of f as draw × step × site. Steps that are not asked for are integrated out."""
    S, n = len(process.K), process.blocks * len(process.K)
    drawn, positions = np.unique(steps, return_inverse=True)
    check_memory(
        5 * len(y) * n**2 + size * (len(drawn) * n + 3 * len(steps) * S),
        f"Making {size:,} draws at {len(steps):,} times",
        "Ask for fewer draws or times.",
    )
    z, noise = y.copy(), np.empty(y.shape)
    pseudo_data(z, noise, judged, process.K, process.settings(weighting, False))
    x = gaps * matern.rate(process.order, process.ls)
    F, Q, P0 = matern.dynamics(x, process.order, process.level, process.K)
    R, still = noise[:, :, None] * np.eye(S), np.zeros((1, 1, n))
    system = System(F, np.eye(S, n)[None], Q, R, still, np.zeros((1, 1, S)))
    run = Run.empty(1, len(y), n, S)
    run.fill(z[None], system, still[0], P0, read_rule(None, False, None, S))
    paths = backward.draw_paths(
        F, Q, still, run.jumps[0], run.means[0], run.covs[0], drawn, size, rng
    )
    return paths[:, positions, :S]
