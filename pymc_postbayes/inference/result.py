"""Turning draws into the DataTree that ``pm.sample`` would return, with this library's groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.draws import as_dataset, in_chains
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import ThetaFunction
from pymc_postbayes.graphs.walk import rebuild, sources
from pymc_postbayes.inference import record
from pymc_postbayes.inference.sequential import summarise
from pymc_postbayes.model.rewrite import restore_distributions

_CHUNK_ENTRIES = 2**22


class Result:
    """Builds the result of sampling one posterior."""

    def __init__(self, posterior: Posterior, var_names: Sequence[str] | None, n_draws: int) -> None:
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
        var_names = [var_names] if isinstance(var_names, str) else var_names
        self.names = available if var_names is None else list(var_names)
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

        parameters = posterior.parameters
        sizes = [parameters.at(model[name], parameters.initial).size for name in self.computed]
        for term in posterior.terms:  # each imputed name is at most as large as the data
            sizes += [term.values.size * len(self.imputed)] if term.missing.any() else []
        check_memory(
            n_draws * (3 * parameters.size + sum(sizes)),
            f"Storing {n_draws:,} draws of {self.names}",
            "Take fewer draws, or leave large variables out with var_names.",
        )

    def from_draws(
        self, theta: np.ndarray, chains: int, stats: Mapping[str, np.ndarray]
    ) -> xr.DataTree:
        """Return the `posterior` and `sample_stats` groups for independent draws of θ."""
        draws = {name: self._evaluate(self.posterior.model[name], theta) for name in self.computed}
        groups = {"posterior": draws, "sample_stats": stats}
        return xr.DataTree.from_dict({name: self._draws(x, chains) for name, x in groups.items()})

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
            **attrs, inference_method=method, **record.describe(self.posterior)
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
        if weights := record.robust_weights(self.posterior, theta, self._dataset):
            tree["robust_weight"] = weights
        tree["calibration"] = record.calibration(self.posterior, self._dataset).assign(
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
        stacked = [draws[name].values.reshape(-1, *draws[name].shape[2:]) for name in free]
        columns = zip(*(draw(*point) for point in zip(*stacked, strict=True)), strict=True)
        values = dict(zip(self.imputed, map(np.array, columns), strict=True))
        return self._draws(values, draws.sizes["chain"]).data_vars

    def _dataset(
        self,
        values: Mapping[str, np.ndarray],
        dims: dict | None = None,
        sample_dims: Sequence[str] = (),
    ) -> xr.Dataset:
        return as_dataset(values, self.coords, dims or self.dims, sample_dims)

    def _draws(self, values: Mapping[str, np.ndarray], chains: int) -> xr.Dataset:
        return self._dataset(in_chains(values, chains), sample_dims=["chain", "draw"])
