"""Telling latent effects and their scales from a model's other free variables."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytensor.scalar as ps
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_postbayes.core.parameters import Block, Parameters, ThetaFunction
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import operation, sources

MAX_SCALE_SIZE = 10  # the Cholesky factor of four correlated effects


@dataclass(frozen=True)
class Hierarchy:
    """Latent effects, and the scales of their priors, which collapse or diverge at a joint mode."""

    latent: list[Block]
    scales: list[Block]

    @classmethod
    def of(
        cls, parameters: Parameters, terms: Sequence[DataTerm], log_priors: Sequence[ThetaFunction]
    ) -> "Hierarchy":
        pairs = [
            (block, parent)
            for block, prior in zip(parameters.blocks, log_priors, strict=False)
            for parent in prior.blocks
            if parent is not block and block.size > 1 and prior.degree([parent]) > 2
        ]
        for term in terms:
            functions = [predictor.function for predictor in term.predictors.values()]
            for function in functions:
                elsewhere = {
                    b for other in functions if other is not function for b in other.blocks
                }
                pairs += [pair for pair in _scaled_effects(function) if pair[1] not in elsewhere]
        pairs = [(effect, scale) for effect, scale in pairs if scale.size <= MAX_SCALE_SIZE]
        latent = list(dict.fromkeys(effect for effect, _ in pairs))
        return cls(latent, list(dict.fromkeys(scale for _, scale in pairs if scale not in latent)))


def _scaled_effects(function: ThetaFunction) -> list[tuple[Block, Block]]:
    """Find non-centred effects: a vector, times something that is not linear in a smaller one."""
    blocks = {block.value: block for block in function.blocks}
    pairs = []
    for node in toposort([function.graph]):
        op = node.op.core_op if isinstance(node.op, Blockwise) else operation(node.outputs[0])
        if not isinstance(op, ps.Mul | Dot):
            continue
        sides = [
            [(blocks[var], degree(side, {var: 1}) == 1) for var in sources(side, list(blocks))]
            for side in node.inputs
        ]
        pairs += [
            (effect, scale)
            for one in sides
            for other in sides
            for effect, linear in one
            for scale, scale_linear in other
            if one is not other and linear and not scale_linear and effect.size > max(scale.size, 2)
        ]
    return pairs
