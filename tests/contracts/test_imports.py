"""Importing the library, and fitting with it, load no heavy library that PyMC does not."""

import subprocess
import sys
from pathlib import Path

# ArviZ puts a lazy stand-in under the name "jax", so jaxlib shows whether JAX has been loaded.
PROGRAM = """
import sys

import pymc as pm

before = set(sys.modules)

def report():
    heavy = "arviz arviz_stats arviz_plots matplotlib jaxlib cvxpy distributed".split()
    print([name for name in heavy if name in sys.modules and name not in before])

import pymc_postbayes as pb

report()
import arviz_base  # which every result needs, and which may load JAX

before = set(sys.modules)
with pm.Model():
    pm.Normal("y", pm.Normal("mu"), 1, observed=[0.3, -0.2, 0.9, 0.1, 50])
    pb.sample(5, loss=pb.WSM())
    pb.sample_bootstrap(5, progressbar=False)
pb.gp.fit, pb.kalman.StateSpace, pb.changepoint.detect
report()
"""


def test_heavy_libraries_wait_until_they_are_needed():
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[]", "[]"], run.stderr
