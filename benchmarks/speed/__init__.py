"""Every public call beside its peer: cold, cached and repeated, at three sizes."""

import re
import statistics
import subprocess
import sys
from importlib import import_module

from benchmarks.common import header, row
from benchmarks.speed.measure import OURS, PEER, measure

PARTS = ("posteriors", "bootstrap", "judging", "filters")
OCCASIONS = ("cold", "cached", "tiny", "usual", "large")
TIME_IMPORT = """
import time, pymc
began = time.perf_counter()
import pymc_postbayes
print(time.perf_counter() - began)
"""


def tables(options):
    print(f"\n`import pymc_postbayes` adds {import_seconds():.3f} s to `import pymc`.")
    worst = []
    for part in PARTS:
        cases = import_module(f"{__name__}.{part}").CASES
        cases = [case for case in cases if re.search(options.match, f"{part} {case.title}")]
        if cases:
            header("Call", "Peer", "Tiny, usual n", *map(str.title, OCCASIONS), "Time, memory")
        for case in cases:
            ours, theirs = measure(case, OURS), measure(case, PEER)
            cells = [cell(ours[key], theirs.get(key)) for key in OCCASIONS]
            row(case.title, case.peer, f"{case.tiny:,}; {case.usual:,}", *cells, growth(case, ours))
            if theirs:
                worst.append(min((theirs[key] / ours[key], case.title, key) for key in OCCASIONS))
    header("Worst ratios", "When", "Peer ÷ ours")
    for ratio, title, occasion in sorted(worst)[:5]:
        row(title, occasion, digits(ratio))


def import_seconds():
    command = [sys.executable, "-c", TIME_IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def digits(number):
    return f"{float(f'{number:.2g}'):g}" if number >= 1e-4 else f"{number:.1e}"


def cell(ours, theirs):
    return digits(ours) + (f" ({digits(theirs / ours)}×)" if theirs else "")


def growth(case, ours):
    """Describe how time and peak memory grow at ten times the size, with any bound above 10."""
    found = (ours["large"] / ours["usual"], ours["large_bytes"] / ours["usual_bytes"])
    bounds = (10**case.time_power, 10**case.memory_power)
    return ", ".join(
        f"×{digits(ratio)}" + (f" of {bound:.0f}" if bound != 10 else "")
        for ratio, bound in zip(found, bounds, strict=True)
    )
