"""Evaluating the objective with one of PyTensor's compilers, which can put it on a GPU."""

import threading
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from pymc_postbayes.core.minimise import Evaluate
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.rows import PairedRows
from pymc_postbayes.graphs.calculus import derivative, simplify
from pymc_postbayes.graphs.walk import inline, rebuild

_MODES = {"jax": "JAX", "numba": "NUMBA", "c": "CVM"}
BACKENDS = tuple(_MODES)
_RUNNING = threading.Lock()  # a compiled function keeps its arrays in storage of its own


class CompiledEngine:
    """Compiles each objective once, and evaluates whole batches, so that shapes never change."""

    def __init__(self, parameters: Parameters, backend: str) -> None:
        self.parameters, self.backend = parameters, backend
        self._functions: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_functions": {}}

    def __call__(self, objective: Objective) -> Evaluate:
        key = (*(rows for _, rows in objective.losses), *objective.inputs)
        with _RUNNING:
            if key not in self._functions:
                self._functions[key] = self._compile(objective)
        function = self._functions[key]
        arrays = [*objective.weights.values(), *objective.inputs.values()]
        if self.backend == "jax":
            import jax

            arrays = jax.device_put(arrays)  # once for all the steps of a chunk
        whole = np.zeros((len(arrays[0]), self.parameters.size))

        def evaluate(theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            whole[which] = theta
            with _RUNNING, np.errstate(all="ignore"):
                value, gradient = map(np.asarray, function(whole, *arrays))
            return value[which], gradient[which]

        return evaluate

    def _compile(self, objective: Objective) -> Any:
        parameters = self.parameters
        theta = pt.tensor(shape=(parameters.size,))
        weights = {term: pt.tensor(shape=(term.n_rows,)) for term in objective.weights}
        inputs = {slot: pt.tensor(shape=x.shape[1:]) for slot, x in objective.inputs.items()}
        total = -sum(weight * prior.graph for prior, weight in objective.weighted_priors)
        for term, rows in objective.losses:
            given = {slot: predictor.function.graph for slot, predictor in rows.slots.items()}
            if isinstance(rows, PairedRows):
                given[rows.weights_slot] = weights[term]
            stable = rows.with_expression(simplify([rows.expression])[0], rows.columns)
            values = parameters.in_values(stable.graph(given | inputs))
            total += pt.switch(weights[term] > 0, weights[term] * values, 0).sum()
        pieces = {
            block.value: theta[block.index[0] : block.index[-1] + 1].reshape(block.shape)
            for block in parameters.blocks
        }
        [total] = rebuild(inline([total]), pieces)
        single = [theta, *weights.values(), *inputs.values()]
        batched = [pt.tensor(shape=(None, *var.type.shape)) for var in single]
        value = vectorize_graph(total, dict(zip(single, batched, strict=True)))
        return pm.compile(
            batched,
            [value, derivative(value, batched[0])],
            trust_input=True,
            on_unused_input="ignore",
            mode=_MODES[self.backend],
        )
