"""Standard Bayes, weighted score matching and the MMD bootstrap on the stack loss data.

Run it with ``python -m pymc_postbayes.demo``.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
import pymc as pm
import xarray as xr

import pymc_postbayes as pb


def stack_loss_model() -> pm.Model:
    data = pb.datasets.stack_loss()
    conditions = data.drop(columns="stack_loss")
    with pm.Model(coords={"condition": conditions.columns, "day": data.index}) as model:
        intercept = pm.Normal("intercept", 0, 100)
        slope = pm.Normal("slope", 0, 100, dims="condition")
        sigma = pm.HalfNormal("sigma", 50)
        mean = intercept + (conditions - conditions.mean()).to_numpy() @ slope
        pm.Normal("stack_loss", mean, sigma, observed=data["stack_loss"], dims="day")
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--figure", type=Path, default=Path("postbayes_demo.png"), help="where to save the figure"
    )
    figure = parser.parse_args(arguments).figure

    model = stack_loss_model()
    samplers: dict[str, Callable[..., xr.DataTree]] = {
        "Bayes": partial(pm.sample, chains=4, quiet=True),
        "WSM": partial(pb.sample, loss=pb.WSM()),
        "MMD bootstrap": partial(pb.sample_bootstrap, loss=pb.MMD()),
    }
    fits = {}
    for name, sampler in samplers.items():
        began = time.perf_counter()
        fits[name] = sampler(model=model, random_seed=1, progressbar=False)
        print(f"{name}: {time.perf_counter() - began:.1f} s", flush=True)

    print(f"\n{pb.compare(fits, model=model)}\n")
    weights = fits["WSM"]["robust_weight"]["stack_loss"].to_series()
    print(f"Days that WSM treats as outliers: {weights.index[weights < 0.1].tolist()}")

    matplotlib.use("Agg")
    plot = pb.plot_compare(
        fits, model=model, col_wrap=3, figure_kwargs={"figsize": (11, 5), "layout": "constrained"}
    )
    plot.savefig(figure, dpi=110)
    print(f"Saved {figure}")


if __name__ == "__main__":
    main()
