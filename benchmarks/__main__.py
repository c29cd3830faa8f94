"""Print the tables of docs/benchmarks.md."""

import argparse
import logging
import os
import platform
from pathlib import Path

import pymc as pm

from benchmarks import accuracy, real_data, speed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="part", help="speed, real or accuracy; by default all"
)
parser.add_argument("--sets", type=int, default=200, help="simulated data sets for each row")
options = parser.parse_args()
parts = {"speed": speed.run, "real": real_data.run, "accuracy": lambda: accuracy.run(options.sets)}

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
for part in options.parts or parts:
    parts[part]()
