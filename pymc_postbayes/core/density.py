"""A data term's distribution: its support, and its log-density with and without the normaliser."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.shape import Reshape

from pymc_postbayes.core import inputs
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.core.support import Support, dissect, ends
from pymc_postbayes.core.term import DataTerm, NoDensity
from pymc_postbayes.graphs.calculus import simplify
from pymc_postbayes.graphs.walk import dependents, operation, rebuild

LOG_FLOOR = -1e4  # of a log-density, below which the density and its gradient are zero
NOT_ROBUST = (
    "pb.LogLoss() works, though it is not robust, and so does your own loss for each row in "
    "pb.Potential."
)
_SIMULATE = "Use pb.MMD(), which needs only to simulate it."


class Density:
    """The density of one row, for the losses that need it to have a fixed support and no atoms.

    `logp` is the log-density inside the support, and `kernel` the part of it that varies with y.
    Unless the density is `normalised`, nothing evaluates `logp`.
    """

    def __init__(self, term: DataTerm, bounds: tuple[Any, Any] | None, normalised: bool) -> None:
        self.term, self.normalised = term, normalised
        self._refuse_other_shapes()
        anatomy = dissect(term.expression, term.y, term.discrete)
        self.logp, self.kernel = anatomy.interior, _drop_constants(anatomy.interior, term.y)
        # A constraint that ties a row's components together is no interval, and counts as a kink.
        edges = [] if term.event_size > 1 and term.kinked else anatomy.edges
        self.support = self._find_support(edges, bounds)
        self._check_data(anatomy.atoms)
        if not term.elementwise:
            self.logp, self.kernel = simplify([self.logp])[0], simplify([self.kernel])[0]

        self.columns: dict[Variable, Column] = {}
        self.lower = term.column(self.columns, self.support.lower)
        self.upper = term.column(self.columns, self.support.upper)
        self.stretch = self.support.stretch(term.y, self.lower, self.upper)
        log_stretch = 0 if self.stretch.owner is None else pt.log(self.stretch)
        if term.values.ndim > 1 and self.stretch.owner:
            log_stretch = pt.sum(log_stretch, axis=1)
        self.log_q = (self.logp if normalised else self.kernel) + log_stretch
        """The log-density of z, the unconstrained form of y."""

    @property
    def is_twice_differentiable(self) -> bool:
        return not self.term.kinked and self.term.family != "Rice"

    @property
    def advice(self) -> str:
        """A sentence that names a loss which works for this density."""
        if self.term.event_size > 1 and (self.term.discrete or self.term.kinked):
            return _SIMULATE
        return "Use pb.WSM()." if self.is_twice_differentiable else "Use pb.DensityPower()."

    @cached_property
    def z(self) -> np.ndarray:
        return self.support.to_real(self.term.values)

    @cached_property
    def rows(self) -> Rows:
        """`log_q`, ready to evaluate."""
        return self.term.rows(self.log_q, self.columns)

    @cached_property
    def is_identical(self) -> bool:
        """Whether all rows have the same distribution."""
        at = self.term.at(self.term.parameters.probe)
        # In large units the probe moves the rows' parameters too little to show in their densities.
        for predictor, value in at.items():
            if predictor.size == self.term.values.size:
                by_row = value.reshape(self.term.n_rows, -1)
                if not np.allclose(by_row, by_row[0], 1e-14, 0):
                    return False
        values = np.broadcast_to(np.quantile(self.z, 0.5, axis=0, method="lower"), self.z.shape)
        if self.term.elementwise:
            values = values[:1]
        found = self.log_q_at(values[None], at)[0]
        return bool(np.ptp(found) <= 1e-12 * np.abs(found).max())

    @cached_property
    def location(self) -> Predictor | None:
        """The predictor that only shifts z, if there is one."""
        if self.term.discrete or not self.term.elementwise:
            return None
        # The offset leaves special values, such as a mean of zero, at which a scale is a shift.
        probe = self.term.at(self.term.parameters.probe)
        at = {each: value[:, :1] + 0.37 for each, value in probe.items()}
        z, shift = np.array([[-0.7], [0.3], [1.1]]), 0.9

        def shifts(predictor: Predictor, origin: np.ndarray) -> bool:
            before = self.log_q_at(origin + z, {**at, predictor: origin})
            after = self.log_q_at(origin + z + shift, {**at, predictor: origin + shift})
            with np.errstate(invalid="ignore"):
                allowed = 1e-6 * np.ptp(before, axis=0) + 1e-15 * np.abs(before)
                return bool(np.all(np.abs(after - before) <= allowed))

        for predictor in self.rows.predictors:
            if shifts(predictor, np.zeros((1, 1))) and shifts(
                predictor, at[predictor].clip(-99, 99)
            ):
                return predictor
        return None

    def log_q_at(self, z: np.ndarray, at: Mapping[Predictor, np.ndarray]) -> np.ndarray:
        """Evaluate `log_q` at a batch of other values for the rows; −∞ where it is undefined."""
        y = self.support.from_real(z)
        if self.term.elementwise:
            found = self.rows.rebound({self.term.y: y}).values(at)
        else:
            whole = (np.broadcast_to(each, self.term.values.shape) for each in y)
            found = np.concatenate([self.rows.rebound({self.term.y: w}).values(at) for w in whole])
        if self.term.discrete:
            found = np.where((y < self.support.lower) | (y > self.support.upper), -np.inf, found)
        return np.where(np.isnan(found), -np.inf, found)

    def frozen(
        self,
        expression: Variable,
        at: Mapping[Predictor, np.ndarray],
        columns: dict[Variable, Column],
    ) -> Variable:
        """Fix the predictors in an expression at given values, which join `columns`."""
        fixed = {
            slot: self.term.column(columns, at[predictor][0])
            for slot, predictor in self.term.rows(expression).slots.items()
        }
        if not self.term.elementwise:
            fixed = {slot: pt.as_tensor(var).ravel() for slot, var in fixed.items()}
        return rebuild([expression], fixed)[0]

    def _refuse_other_shapes(self) -> None:
        term = self.term
        if term.n_rows == 1 and term.event_size > 1:
            raise ValueError(
                f"'{term.name}' is one joint {term.family} density over all its data, so it has no "
                f"rows to weigh. Write it as one conditional density for each row. {NOT_ROBUST} "
                "For a Gaussian process or a state-space model, see pb.gp and pb.kalman."
            )
        if term.family == "VonMises":
            raise NoDensity(
                f"'{term.name}' (VonMises) lies on a circle, and this loss weighs rows "
                f"along a line. {_SIMULATE}"
            )
        if term.family in ("Censored", "Hurdle") and not term.discrete:
            raise self._atom_error()

    def _find_support(self, edges: list[tuple[Variable, bool]], bounds: Any) -> Support:
        term, parameters = self.term, self.term.parameters

        def solve(theta: np.ndarray) -> tuple[Any, Any]:
            def at(edge: Variable, y: float) -> np.ndarray:
                values = y if term.elementwise else np.full(term.values.shape, y)
                return term.evaluate(edge, theta, {term.y: Column(values)})

            return ends(edges, at, term.discrete)

        lower, upper = solve(parameters.probe)
        other = solve(2 * parameters.probe - parameters.initial)
        if not all(np.allclose(a, b, 1e-9, 0) for a, b in zip((lower, upper), other, strict=True)):
            raise NoDensity(
                f"The support of '{term.name}' ({term.family}) depends on a free variable, so its "
                f"density is not smooth in the parameters. {_SIMULATE}"
            )
        if term.elementwise and not term.discrete:
            lower, upper = self._probe_unit_ends(lower, upper)
        if bounds is not None:
            lower = lower if bounds[0] is None else np.maximum(lower, bounds[0])
            upper = upper if bounds[1] is None else np.minimum(upper, bounds[1])
        for end in (lower, upper):
            if np.ndim(end) and (np.shape(end) != term.values.shape or not np.isfinite(end).all()):
                raise NoDensity(
                    f"The support of '{term.name}' ({term.family}) is not one kind of interval for "
                    f"all rows. {_SIMULATE}"
                )
        if term.discrete and np.all(np.isneginf(lower)) and term.values.min() >= 0:
            lower = 0.0
        if term.discrete and not term.elementwise and term.values.ndim == 1:
            above = term.evaluate(
                term.expression, parameters.probe, {term.y: Column(term.values + 1)}
            )
            upper = np.where(np.isneginf(above), term.values, upper)
        return Support(lower, upper, term.discrete)

    def _probe_unit_ends(self, lower: Any, upper: Any) -> tuple[Any, Any]:
        """Find ends at 0 and 1 that show only as NaN, as for a transformed variable."""
        term, values = self.term, self.term.values
        near = {term.y: Column([[-0.01], [1.01]])}
        negative, large = np.isnan(term.evaluate(self.logp, term.parameters.probe, near)).all(
            axis=1
        )
        return (
            0.0 if negative and np.all(np.isinf(lower)) and np.median(values) > 0 else lower,
            1.0 if large and np.all(np.isinf(upper)) and np.median(values) < 1 else upper,
        )

    def _check_data(self, atoms: list[Variable]) -> None:
        term, support, theta = self.term, self.support, self.term.parameters.probe
        outside = (term.values < support.lower) | (term.values > support.upper)
        if term.discrete:
            outside |= term.values != np.round(term.values)
        else:
            on_edge = (term.values == support.lower) | (term.values == support.upper)
            if on_edge.any() and term.values.ndim == 1:
                outside |= on_edge & ~np.isfinite(term.evaluate(self.kernel, theta))
        if outside.any():
            raise NoDensity(
                f"'{term.name}' has the value {term.values[outside][0]:g}, at position "
                f"{inputs.first(outside)}, outside the support of its {term.family} distribution. "
                "Correct such values, set them to NaN to leave them out, or choose a distribution "
                "that allows them."
            )
        tests = (term.evaluate(atom, theta) for atom in atoms if not term.rows(atom).slots)
        if (term.is_custom or not term.elementwise) and any(test.any() for test in tests):
            raise self._atom_error()

    def _atom_error(self) -> ValueError:
        return NoDensity(
            f"'{self.term.name}' ({self.term.family}) is censored or has a point mass, so it has "
            f"no smooth density. {_SIMULATE}"
        )


def _drop_constants(logp: Variable, y: Variable) -> Variable:
    """Remove the addends that do not vary with y, among them any normalising constant."""
    varying = dependents([logp], [y])

    def strip(var: Variable) -> Variable:
        if var not in varying:
            return pt.constant(0.0, dtype="float64")
        if isinstance(operation(var), ps.Add | ps.Sub | ps.Neg):
            return var.owner.op(*map(strip, var.owner.inputs))
        if isinstance(operation(var), Reshape) and var.ndim == 1:
            return strip(var.owner.inputs[0]).ravel()
        return var

    return strip(logp)
