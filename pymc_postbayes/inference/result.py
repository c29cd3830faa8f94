"""Turning draws into the DataTree that ``pm.sample`` would return, with this library's groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.calibration.posterior import Posterior, ResolvedTerm
from pymc_postbayes.core.parameters import ThetaFunction
from pymc_postbayes.graphs.walk import rebuild, sources
from pymc_postbayes.inference.sequential import summarise
from pymc_postbayes.model.rewrite import restore_distributions
from pymc_postbayes.version import __version__

CALIBRATION_FORMAT = 1
_DOWNWEIGHTED = 0.1
_CHUNK_ENTRIES = 2**22


class Result:
    """Builds the result of sampling one posterior."""

    def __init__(self, posterior: Posterior, var_names: Sequence[str] | None) -> None:
        self.posterior, model = posterior, posterior.model
        declared = [
            term.observation.variable for term in posterior.terms if term.distribution is not None
        ]
        # The ordinary model says what the observed data are called, and predicts the missing ones.
        has_potentials = any(var in model.potentials for var in declared)
        self.ordinary = restore_distributions(model) if has_potentials else model
        self.coords, self.dims = coords_and_dims_for_inferencedata(self.ordinary)
        self.dims |= {
            term.name: list(term.observation.dims)
            for term in posterior.terms
            if term.observation.dims
        }

        available = [var.name for var in (*self.ordinary.free_RVs, *self.ordinary.deterministics)]
        self.names = (
            available
            if var_names is None
            else [var_names]
            if isinstance(var_names, str)
            else list(var_names)
        )
        if unknown := [name for name in self.names if name not in available]:
            raise ValueError(f"var_names has {unknown}, but the model's variables are {available}.")
        inferred = {rv.name for rv in posterior.parameters.rvs}
        missing = [rv for rv in self.ordinary.free_RVs if rv.name not in inferred]
        self.imputed = [
            name
            for name in self.names
            if not set(missing).isdisjoint(sources(self.ordinary[name], self.ordinary.free_RVs))
        ]
        self.computed = [name for name in self.names if name not in self.imputed]
        if self.imputed:
            self.computed += sorted(inferred.difference(self.computed))

    def from_draws(
        self, theta: np.ndarray, chains: int, stats: Mapping[str, np.ndarray]
    ) -> xr.DataTree:
        """Return the `posterior` and `sample_stats` groups for independent draws of θ."""
        draws = {name: self._evaluate(self.posterior.model[name], theta) for name in self.computed}

        def group(values: Mapping[str, np.ndarray]) -> xr.Dataset:
            shaped = {
                name: x.reshape(chains, -1, *x.shape[1:])
                if x.size
                else x.reshape(chains, len(x) // chains, *x.shape[1:])
                for name, x in values.items()
            }
            return dict_to_dataset(
                shaped,
                coords=self.coords,
                dims=self.dims,
                sample_dims=["chain", "draw"],
                check_conventions=False,
            )

        return xr.DataTree.from_dict({"posterior": group(draws), "sample_stats": group(stats)})

    def complete(
        self,
        tree: xr.DataTree,
        method: str,
        theta: np.ndarray,
        rng: np.random.Generator,
        **attrs: Any,
    ) -> xr.DataTree:
        """Add the data, weights and calibration to a sampler's draws, whose centre is θ."""
        draws = tree["posterior"].to_dataset()
        if self.imputed:
            draws = draws.assign(self._impute(draws, rng))
        tree["posterior"] = draws[[name for name in self.names if name in draws]].assign_attrs(
            **attrs, **self._describe(method)
        )
        observed, constants = find_observations(self.ordinary), find_constants(self.ordinary)
        for term in self.posterior.terms:
            if term.distribution is None:
                observed[term.name] = term.parameters.at(term.observation.data, theta)
                for var in ancestors([term.observation.data]):
                    constants.pop(var.name, None)
        tree["observed_data"] = self._dataset({name: np.array(x) for name, x in observed.items()})
        if constants:
            tree["constant_data"] = self._dataset(constants)
        elif "constant_data" in tree.children:
            del tree["constant_data"]
        if weights := self._robust_weights(theta):
            tree["robust_weight"] = weights
        tree["calibration"] = self._calibration().assign(
            summarise(self.posterior, theta) if method == "analytic" else {}
        )
        return tree

    def _evaluate(self, var: Variable, theta: np.ndarray) -> np.ndarray:
        parameters = self.posterior.parameters
        function = ThetaFunction(parameters, parameters.in_values(var))
        one = function.value(theta[:1])
        values = np.empty((len(theta), *one.shape[1:]), one.dtype)
        step = max(_CHUNK_ENTRIES // max(one.size, 1), 1)
        for start in range(0, len(theta), step):
            values[start : start + step] = function.value(theta[start : start + step])
        return values

    def _impute(self, draws: xr.Dataset, rng: np.random.Generator) -> Mapping[Any, xr.DataArray]:
        """Draw the missing responses from the model, given each draw of its parameters."""
        if any(
            term.is_custom and term.missing.any() and not term.can_simulate
            for term in self.posterior.terms
        ):
            return {}
        free = [rv.name for rv in self.posterior.parameters.rvs]
        seen = {rv: self.ordinary.rvs_to_values[rv] for rv in self.ordinary.observed_RVs}
        graphs = rebuild([self.ordinary[name] for name in self.imputed], seen)
        inputs = [self.ordinary[name] for name in free]
        draw = pm.compile(
            inputs,
            graphs,
            random_seed=int(rng.integers(2**30)),
            mode="FAST_COMPILE",
            on_unused_input="ignore",
        )
        shape = draws.sizes["chain"], draws.sizes["draw"]
        stacked = [draws[name].values.reshape(-1, *draws[name].shape[2:]) for name in free]
        columns = zip(*(draw(*point) for point in zip(*stacked, strict=True)), strict=True)
        values = {
            name: np.reshape(x, shape + x[0].shape)
            for name, x in zip(self.imputed, columns, strict=True)
        }
        return dict(
            dict_to_dataset(
                values, coords=self.coords, dims=self.dims, sample_dims=["chain", "draw"]
            ).data_vars
        )

    def _describe(self, method: str) -> dict[str, Any]:
        resolved = self.posterior.resolved
        losses = [repr(each.term.observation.loss) for each in resolved]
        rates = [each.rate for each in resolved]
        return {
            "inference_method": method,
            "loss_terms": [each.term.name for each in resolved]
            if len(resolved) > 1
            else resolved[0].term.name,
            "loss": losses if len(resolved) > 1 else losses[0],
            "learning_rate": rates if len(resolved) > 1 else rates[0],
            "pymc_postbayes_version": __version__,
            "pymc_version": pm.__version__,
            "pytensor_version": pytensor.__version__,
        }

    def _dataset(self, values: Mapping[str, np.ndarray], dims: dict | None = None) -> xr.Dataset:
        return dict_to_dataset(values, coords=self.coords, dims=dims or self.dims, sample_dims=[])

    def _per_row(self, resolved: ResolvedTerm, values: np.ndarray) -> xr.DataArray:
        term = resolved.term
        values = np.where(term.missing, np.nan, np.broadcast_to(values, term.n_rows)).reshape(
            term.shape
        )
        dims = {term.name: self.dims.get(term.name, [])[: len(term.shape)]}
        return self._dataset({term.name: values}, dims)[term.name]

    def _robust_weights(self, theta: np.ndarray) -> xr.Dataset:
        arrays = {}
        for resolved in self.posterior.resolved:
            term, weights = resolved.term, resolved.robust_weights(theta)
            if weights is None:
                continue
            low = term.counts * (weights < _DOWNWEIGHTED) / term.counts.sum()
            attrs = {"share_downweighted": low.sum()}
            if resolved.judge is not None and term.event_size == 1:
                above = resolved.judge.density.z > resolved.judge.reference.mode
                attrs |= {"share_above": low @ above, "share_below": low @ ~above}
            arrays[term.name] = self._per_row(resolved, weights).assign_attrs(attrs)
        return xr.Dataset(arrays)

    def _calibration(self) -> xr.Dataset:
        posterior = self.posterior
        arrays: dict[str, xr.DataArray] = {}
        resolved = posterior.resolved
        if posterior.has_pilot:
            pilot = {
                block.name: posterior.parameters.at(block.rv, posterior.start)
                for block in posterior.parameters.blocks
            }
            arrays |= {f"pilot_{name}": array for name, array in self._dataset(pilot).items()}
        for each in resolved:
            counts = (
                {}
                if each.term.observation.counts is None
                else {"frequency_weights": each.term.counts}
            )
            for setting, value in (each.bound.settings | counts).items():
                by_row = np.size(value) == each.term.n_rows > 1
                arrays[f"{setting}_{each.term.name}"] = (
                    self._per_row(each, np.ravel(value)) if by_row else xr.DataArray(np.mean(value))
                )
        table = {
            "loss": np.array([repr(each.term.observation.loss) for each in resolved], object),
            "learning_rate": [each.rate for each in resolved],
            "rate_is_calibrated": [
                each.term.observation.learning_rate == "auto" for each in resolved
            ],
            "is_guarded": [each.is_guarded for each in resolved],
        }
        arrays |= {
            name: xr.DataArray(
                column, {"loss_term": [term.name for term in posterior.terms]}, "loss_term"
            )
            for name, column in table.items()
        }
        return xr.Dataset(arrays, attrs={"format_version": CALIBRATION_FORMAT})
