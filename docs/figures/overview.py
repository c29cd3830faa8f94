"""Draw overview.png. Run `python -m docs.figures.overview` from the repository's root."""

from io import BytesIO
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from matplotlib.axes import Axes
from PIL import Image

import pymc_postbayes as pb

COLOURS = {"Ordinary": "#d95f02", "Robust": "#1f6fb4"}
WEIGHTS = {"Ordinary": None, "Robust": "auto"}


def band(ax: Axes, name: str, x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> None:
    """Draw a fit's mean, and two sds on either side."""
    ax.fill_between(x, mean - 2 * sd, mean + 2 * sd, color=COLOURS[name], alpha=0.2, linewidth=0)
    ax.plot(x, mean, color=COLOURS[name], label=name)


def regression(ax: Axes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(0, 10, 60)
    y = rng.normal(x, 0.7)
    y[-14::2] -= 11
    with pm.Model():
        line = pm.Deterministic("line", pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x)
        pm.Normal("y", line, pm.HalfNormal("sigma", 5), observed=y)
        for name, loss in {"Ordinary": pb.LogLoss(), "Robust": pb.WSM()}.items():
            draws = pb.sample(loss=loss, random_seed=rng).posterior["line"].values
            band(ax, name, x, draws.mean((0, 1)), draws.std((0, 1)))
    return x, y


def gaussian_process(ax: Axes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(0, 10, 80)
    y = rng.normal(np.sin(x), 0.15)
    y[rng.choice(80, 10, replace=False)] += rng.uniform(2, 4, 10)
    for name, weight in WEIGHTS.items():
        mean, variance = pb.gp.fit(x, y, weight=weight).predict()
        band(ax, name, x, mean, np.sqrt(variance))
    return x, y


def kalman_filter(ax: Axes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    t = np.arange(100)
    y = rng.normal(rng.normal(0, 0.5, 100).cumsum(), 0.7)
    y[[18, 42, 63, 85]] += [12, -12, 14, 12]
    ssm = pb.kalman.StateSpace(F=1, H=1, Q=0.5**2, R=0.7**2, m0=0, P0=1)
    for name, weight in WEIGHTS.items():
        state = ssm.filter(y, weight)
        band(ax, name, t, state.state_mean.values.ravel(), np.sqrt(state.state_cov.values.ravel()))
    return t, y


def changepoints(ax: Axes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    t = np.arange(180)
    y = rng.normal(np.repeat([0, 4, 1], 60), 0.5)
    y[[25, 26, 90, 91, 150]] += [7, 6, -8, -7, 7]
    for name, model in {"Ordinary": pb.changepoint.Standard(), "Robust": None}.items():
        segments = np.split(y, pb.changepoint.detect(y, model).changepoints)
        levels = np.concatenate([np.full(len(part), np.median(part)) for part in segments])
        ax.step(t, levels, where="mid", color=COLOURS[name])
    return t, y


def main() -> None:
    panels = {
        "Regression": regression,
        "Gaussian process": gaussian_process,
        "Kalman filter": kalman_filter,
        "Changepoints": changepoints,
    }
    figure, axes = plt.subplots(1, 4, figsize=(10, 2.4), layout="constrained")
    for ax, (title, draw) in zip(axes, panels.items(), strict=True):
        ax.scatter(*draw(ax, np.random.default_rng(1)), s=7, color="0.35", linewidth=0)
        ax.set(title=title, xticks=[], yticks=[])
        ax.spines[:].set_color("0.8")
    axes[0].legend(frameon=False, loc="upper left")

    png = BytesIO()
    figure.savefig(png, dpi=140)
    small = Image.open(png).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    small.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
