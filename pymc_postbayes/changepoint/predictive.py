"""Predictive densities under a Gaussian on natural parameters, cut to their valid range.

Each posterior is given by its precision J and by η = J × mean. Integrals are Gauss-Hermite rules in
the logarithms of the positive parameters, centred at the mode. A rule's rows are the nodes, and
their weights for an integral without a Gaussian factor.
"""

import math

import numpy as np
from scipy.special import erfcx, roots_hermitenorm

from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.graphs.simd import exp, log

_LOG_2PI = math.log(2 * math.pi)
_MOST_STEPS = 600  # Newton's steps grow by half each, and a value of 1e60 needs hundreds
# erfc(z) = t exp(−z² + P(2t − 1)) with t = 2 / (2 + z), where P is smooth enough to interpolate.
_ERFC = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebinterpolate(
        lambda s: np.log(erfcx(4 / (s + 1) - 2) * 2 / (s + 1)), 23
    )
)


def hermite_rule(nodes: int) -> np.ndarray:
    at, weights = roots_hermitenorm(nodes)
    return np.array([at, weights * np.exp(at**2 / 2)])


@inlined
def log_ndtr(u: float) -> float:
    """Return log Φ(u) to 13 digits, in arithmetic that can become vector instructions."""
    t = 2 / (2 + abs(u) * math.sqrt(0.5))
    s, even, odd = 2 * t - 1, 0.0, 0.0
    for i in range(11, -1, -1):
        even, odd = even * (s * s) + _ERFC[2 * i], odd * (s * s) + _ERFC[2 * i + 1]
    exponent = even + s * odd - 0.5 * u * u
    tail = 0.5 * t * exp(exponent)
    return log(0.5 * t if u < 0 else 1 - tail) + (exponent if u < 0 else 0.0)


@inlined
def _mills_tail(u: float) -> float:
    """Return 1 + u Φ(u) / φ(u) for u ≤ −20."""
    r = 1 / (u * u)
    return r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r * (1 - 11 * r * (1 - 13 * r))))))


@inlined
def known_variance(x: float, j: float, eta: float, variance: float) -> float:
    spread = 1 / j + variance
    return -0.5 * (_LOG_2PI + log(spread) + (x - eta / j) ** 2 / spread)


@inlined
def exponential(x: float, j: float, eta: float) -> float:
    """Return the log of E[θ exp(−θx)], which has a closed form."""
    sd = 1 / math.sqrt(j)
    mean, u = eta * sd, (eta - x) * sd
    if u <= -20:
        body = math.log(_mills_tail(u)) - 0.5 * (mean * mean + _LOG_2PI)
    else:
        partial = math.exp(-0.5 * (u * u + _LOG_2PI)) + u * math.exp(log_ndtr(u))
        body = math.log(partial) - 0.5 * x * sd * (u + mean)
    return math.log(sd) + body - log_ndtr(mean)


@inlined
def gaussian(x: float, slots: np.ndarray, rule: np.ndarray, log_density: np.ndarray) -> None:
    """Add every slot's log density. θ₁ integrates out, which leaves the precision τ = θ₂."""
    keep = slots.shape[1]
    work = np.empty((11, keep))
    v, a, z, lam, centre = work[0], work[1], work[2], work[3], work[4]
    mode, width, peak, total = work[5], work[6], work[7], work[8]
    height, factor = work[9], work[10]
    for k in range(keep):
        j11, j12, j22, eta1, eta2 = slots[0, k], slots[1, k], slots[2, k], slots[3, k], slots[4, k]
        v[k] = 1 / j11
        a[k], z[k], lam[k] = eta1 * v[k], x + j12 * v[k], j22 - j12 * j12 * v[k]
        centre[k] = (eta2 - j12 * a[k]) / lam[k]
    for k in range(keep):
        b = lam[k] * centre[k] - 0.5 * z[k] * z[k]
        root = math.sqrt(b * b + 6 * lam[k])
        mode[k] = (b + root) / (2 * lam[k]) if b > 0 else 3 / (root - b)
    # The slope of the log integrand is convex, so these steps rise to its root without passing it.
    for _ in range(_MOST_STEPS):
        moving = 0
        for k in range(keep):
            tau = mode[k]
            q, pull = 1 / (tau + v[k]), a[k] - tau * z[k]
            r = tau * q
            tilt = pull * (a[k] + z[k] * (tau + 2 * v[k])) * r * q / 2
            slope = 2 - 0.5 * r + tilt - lam[k] * (tau - centre[k]) * tau
            bend = 2 - 0.5 * r * r + (a[k] + z[k] * v[k]) ** 2 * r * r * q + lam[k] * tau * tau
            mode[k], width[k] = tau * (1 + slope / bend), bend
            moving += slope * slope > 0.05 * bend
        if not moving:
            break
    for k in range(keep):
        width[k], total[k] = 1 / math.sqrt(width[k]), 0.0
        peak[k] = _exponent(mode[k], 1 / math.sqrt(mode[k] + v[k]), a[k], z[k], lam[k], centre[k])
    for i in range(rule.shape[1]):
        node, weight = rule[0, i], rule[1, i]
        for k in range(keep):
            base = max(1 + node * width[k] / 8, 0.0)  # its 8th power stands for exp, and is faster
            tau = mode[k] * base**8
            root = 1 / math.sqrt(tau + v[k])
            height[k] = _exponent(tau, root, a[k], z[k], lam[k], centre[k]) - peak[k]
            factor[k] = weight * base**15 * root
        for k in range(keep):
            total[k] += factor[k] * exp(min(height[k], 700.0))
    for k in range(keep):
        area = total[k] * width[k] * math.sqrt(lam[k]) * mode[k] * mode[k]
        log_density[k] += peak[k] + log(area + 1e-300) - _LOG_2PI
    for k in range(keep):
        log_density[k] -= log_ndtr(centre[k] * math.sqrt(lam[k]))


@inlined
def _exponent(tau: float, root: float, a: float, z: float, lam: float, centre: float) -> float:
    return -0.5 * (((tau * z - a) * root) ** 2 + lam * (tau - centre) ** 2)


@inlined
def gamma(x: float, slots: np.ndarray, k: int, rule: np.ndarray) -> float:
    """Return the log density as a ratio of two integrals over shape a = θ₁ + 1 and rate b = θ₂."""
    j11, j12, j22, log_x = slots[0, k], slots[1, k], slots[2, k], math.log(x)
    eta1, eta2, ratio = slots[3, k] + j11, slots[4, k] + j12, -log_x
    for power in (1.0, 0.0):
        linear = eta1 + power * log_x, eta2 - power * x
        ratio += (2 * power - 1) * _gamma_integral(j11, j12, j22, linear[0], linear[1], power, rule)
    return ratio


@inlined
def _gamma_integral(
    j11: float, j12: float, j22: float, eta1: float, eta2: float, power: float, rule: np.ndarray
) -> float:
    """Return log ∫∫ (bᵃ / Γ(a))^power exp(ηᵀθ − θᵀJθ / 2) dθ over positive θ = (a, b)."""
    a, b, haa, hab, hbb = 1.0, _rate_mode(1 + power, eta2 - j12, j22), 1.0, 0.0, 1.0
    for _ in range(_MOST_STEPS):
        # The digamma function and its derivative, roughly: they only place the nodes.
        psi, bend = math.log(a + 0.5) - 1 / a, 1 / (a + 0.5) + 1 / (a * a)
        slope = 1 + a * (eta1 - j11 * a - j12 * b + power * (math.log(b) - psi))
        haa, hab = 1 + a * a * (j11 + power * bend), a * (j12 * b - power)
        hbb = 1 + power * a + j22 * b * b
        curvature = haa - hab * hab / hbb
        a *= 1 + min(max(slope / curvature, -0.5), 1.0)
        b = _rate_mode(1 + power * a, eta2 - j12 * a, j22)
        if slope * slope < 1e-6 * curvature:
            break
    width, peak, total = 1 / math.sqrt(haa - hab * hab / hbb), -np.inf, 0.0
    for i in range(rule.shape[1]):
        shape = a * exp(rule[0, i] * width)
        linear = eta2 - j12 * shape
        term = log(rule[1, i] * shape * width) + shape * (eta1 - 0.5 * j11 * shape)
        if power:
            term += _rate_integral(1 + shape, linear, j22, rule) - math.lgamma(shape)
        else:
            term += 0.5 * (_LOG_2PI - log(j22) + linear * linear / j22)
            term += log_ndtr(linear / math.sqrt(j22))
        top = max(peak, term)
        peak, total = top, total * exp(peak - top) + exp(term - top)
    return peak + log(total)


@inlined
def _rate_integral(order: float, linear: float, j: float, rule: np.ndarray) -> float:
    """Return log ∫ b^(order − 1) exp(linear × b − j b² / 2) db over positive b."""
    mode = _rate_mode(order, linear, j)
    width, total = 1 / math.sqrt(order + j * mode * mode), 0.0
    for i in range(rule.shape[1]):
        s = rule[0, i] * width
        move = mode * (exp(s) - 1)
        total += rule[1, i] * exp(order * s - move * (order / mode + 0.5 * j * move))
    return order * log(mode) + mode * (linear - 0.5 * j * mode) + log(width * total)


@inlined
def _rate_mode(order: float, linear: float, j: float) -> float:
    """Return the b > 0 that maximises order × log b + linear × b − j b² / 2."""
    root = math.sqrt(linear * linear + 4 * j * order)
    return (linear + root) / (2 * j) if linear > 0 else 2 * order / (root - linear)
