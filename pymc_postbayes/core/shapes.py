"""Refusing data whose shape does not match that of their distribution's parameters."""

from collections.abc import Sequence

from pytensor.graph.basic import Variable

from pymc_postbayes.core.parameters import Parameters


def mismatch(name: str, shape: tuple[int, ...], cause: object) -> ValueError:
    return ValueError(
        f"The parameters of '{name}' do not match its data of shape {shape}: {cause}. Give both "
        "one entry for each row; ravel a column."
    )


def refuse_column(
    name: str, shape: tuple[int, ...], arguments: Sequence[Variable], parameters: Parameters
) -> None:
    """Refuse a column of rows against a vector, before they broadcast to an enormous square."""
    for var in arguments if shape[1:] == (1,) and shape[0] > 1 else ():
        if (found := parameters.at(var, parameters.probe).shape)[-1:] == shape[:1]:
            raise mismatch(name, shape, f"one has shape {found}")
