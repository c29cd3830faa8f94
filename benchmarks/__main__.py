"""Print the tables of docs/benchmarks.md."""

import argparse
import logging
import os
import platform
from importlib import import_module
from pathlib import Path

import pymc as pm

PARTS = [
    "speed",
    "posterior_accuracy",
    "real_data",
    "bootstrap",
    "mmd",
    "diagnostics",
    "gp",
    "kalman",
    "changepoint",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="part", help=f"of {PARTS}; by default all")
parser.add_argument(
    "--match", default="", help="a pattern for the rows of speed or posterior_accuracy"
)
parser.add_argument("--sets", type=int, default=200, help="simulated data sets for each row")
parser.add_argument("--data", type=Path, help="the folder of public data sets; see the docs")
options = parser.parse_args()

logging.getLogger("pymc").setLevel(logging.ERROR)
cpuinfo = Path("/proc/cpuinfo")
names = (
    [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
    if cpuinfo.exists()
    else []
)
processor = names[0].split(": ")[1] if names else platform.processor()
print(
    f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, "
    f"PyMC {pm.__version__}"
)
for part in options.parts or PARTS:
    module = import_module(f"benchmarks.{part}")
    (module.tables if part == "speed" else module.accuracy)(options)
