"""Accuracy of the filters, and coverage of the variances that their objective learns."""

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize

import pymc_postbayes as pb
from benchmarks.common import header, row

TRACKING = {
    "F": np.eye(4) + 0.1 * np.eye(4, k=2),
    "H": np.eye(2, 4),
    "Q": 0.1 * np.eye(4),
    "R": 10 * np.eye(2),
    "m0": np.array([0.0, 0, 1, 1]),
    "P0": np.eye(4),
}


def simulate(rng, series, steps, F, H, Q, R, m0, P0):
    """Return the states and the observation noise, as series × step × entry."""
    x, state = rng.multivariate_normal(np.zeros(len(F)), Q, (series, steps)), m0
    for t in range(steps):
        state = x[:, t] = x[:, t] + state @ F.T
    return x, rng.multivariate_normal(np.zeros(len(H)), R, (series, steps))


def tracking_cases(rng, trials):
    x, noise = simulate(rng, trials, 1000, **TRACKING)
    position, t = x[..., :2], np.arange(1000)[:, None]
    heavy = noise / np.sqrt(rng.gamma(1.005, 1 / 1.005, (trials, 1000, 1)))
    doubled = rng.random((trials, 1000, 1)) < 0.05
    jumped = position + 300 * (t >= 500)
    return {
        "Clean": (position, position + noise),
        "Student": (position, position + heavy),
        "Mixture": (position, position * (1 + doubled) + noise),
        "Diffuse start": (position + 3000, position + 3000 + noise),
        "Burst of 8": (position, position + noise + 300 * (abs(t - 503.5) < 4)),
        "Jump": (jumped, jumped + noise),
    }


def tracking(trials):
    cases = tracking_cases(np.random.default_rng(1), trials)

    def errors(case, weight, some=slice(None)):
        truth, y = cases[case]
        start = {"P0": 1e7} if case == "Diffuse start" else {}
        means = pb.kalman.StateSpace(**TRACKING | start).filter(y[some], weight).state_mean.values
        return means[..., :2] - truth[some]

    def score(case, weight, some=slice(None)):
        return np.median(np.sqrt(np.mean(errors(case, weight, some) ** 2, axis=(1, 2))))

    def tuned(case):
        candidates = [pb.weights.IMQ(c=c) for c in np.arange(1.0, 20.5)]
        return min(candidates, key=lambda weight: score(case, weight, slice(50)))

    def recovery(weight):
        is_near = np.linalg.norm(errors("Jump", weight)[:, 500:], axis=2) < 10
        steps = np.where(is_near.any(axis=1), is_near.argmax(axis=1) + 1, np.inf)
        return "{:.0f}, {:.0f}".format(*np.quantile(steps, [0.5, 1], method="nearest"))

    scored = list(cases)[:-1]
    header("Filter", *scored, "Steps to recover from a jump: median, most")
    filters = {"Default": "auto", "Kalman": None}
    for case in ("Student", "Mixture"):
        weight = tuned(case)
        filters[f"IMQ tuned on the true states of {case} (c = {weight.c:g})"] = weight
    for name, weight in filters.items():
        row(name, *(f"{score(case, weight):.3f}" for case in scored), recovery(weight))


def lorenz_step(x):
    """One Runge-Kutta step of 0.05 in the Lorenz-96 system, with forcing 8."""

    def slope(x):
        return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8

    a = slope(x)
    b = slope(x + 0.025 * a)
    c = slope(x + 0.025 * b)
    return x + 0.05 / 6 * (a + 2 * b + 2 * c + slope(x + 0.05 * c))


def lorenz(n=100, steps=1000):
    rng = np.random.default_rng(2)
    start = rng.normal(8, 1, n)
    x, state = np.empty((steps, n)), start
    for t in range(steps):
        state = x[t] = lorenz_step(state) + 0.05 * rng.normal(size=n)  # a forcing of N(8, 1)
    clean = x + rng.normal(size=x.shape)
    dirty = np.where(rng.random(x.shape) < 0.001, 100, clean)
    around = np.abs(np.arange(n) - np.arange(n)[:, None])
    taper = np.exp(-((np.minimum(around, n - around) / 4) ** 2) / 2)
    ensembles = {
        "500 members": {"members": 500},
        "20 members, tapered, inflation 1.1": {
            "members": 20,
            "taper": (taper, taper),
            "inflation": 1.1,
        },
    }

    def error(model, y, weight):
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                means = model.filter(y, weight, random_seed=3).state_mean.values
        except FloatingPointError:
            return "diverges"
        return f"{np.sqrt(np.mean((means - x)[100:] ** 2, axis=1)).mean():.3f}"

    header("Lorenz-96", "Plain, clean data", "Plain", "Default", "Published mask, c = 8")
    for name, options in ensembles.items():
        model = pb.kalman.Ensemble(f=lorenz_step, h=1, Q=0.05**2, R=1, m0=start, P0=1, **options)
        masked = error(model, dirty, pb.weights.Masked(8))
        row(
            name,
            error(model, clean, None),
            *(error(model, dirty, w) for w in (None, "auto")),
            masked,
        )


def posterior_quantiles(y):
    """Return the 5%, 50% and 95% points of Q and R, from the model's log-density on a grid."""
    with pm.Model() as model:
        q, r = pm.LogNormal("q", 0, 3), pm.LogNormal("r", 0, 3)
        pb.kalman.Potential("y", F=1, H=1, Q=q, R=r, m0=0, P0=10, observed=y)
    logp = model.compile_logp(mode=Mode(linker="py", optimizer="fast_compile"))

    def cost(theta):
        return -logp({"q_log__": np.array(theta[0]), "r_log__": np.array(theta[1])})

    mode = minimize(cost, [0.0, 0.0], method="Nelder-Mead", options={"xatol": 0.01}).x
    axes = mode[:, None] + np.outer([24, 10], np.linspace(-1, 1, 15)) / np.sqrt(len(y))
    costs = np.array([[cost((a, b)) for b in axes[1]] for a in axes[0]])
    density, quantiles = np.exp(costs.min() - costs), []
    for axis, marginal in zip(axes, (density.sum(axis=1), density.sum(axis=0)), strict=True):
        fine = np.linspace(axis[0], axis[-1], 500)
        mass = np.exp(CubicSpline(axis, np.log(marginal + 1e-300))(fine)).cumsum()
        quantiles.append(np.exp(np.interp([0.05, 0.5, 0.95], mass / mass[-1], fine)))
    return quantiles


def variances(sets, cases=((200, 0.05), (1000, 0.05), (5000, 0.05), (1000, 0.2))):
    header("Steps", "Outliers of sd 30", "Q = 0.1", "90% interval covers", "R = 1", "Covers")
    for steps, share in cases:
        rng, found = np.random.default_rng(4), []
        for _ in range(sets):
            y = np.cumsum(rng.normal(0, 0.1**0.5, steps)) + rng.normal(size=steps)
            found.append(
                posterior_quantiles(y + rng.normal(0, 30, steps) * (rng.random(steps) < share))
            )
        cells = []
        for (low, middle, high), truth in zip(
            np.transpose(found, (1, 2, 0)), (0.1, 1), strict=True
        ):
            cells += [f"{np.median(middle):.3f}", f"{np.mean((low < truth) & (truth < high)):.2f}"]
        row(steps, f"{share:.0%}", *cells)
