"""Independent draws as the DataTree that ArviZ reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_postbayes.version import __version__


def in_chains(draws: Mapping[str, np.ndarray], chains: int) -> dict[str, np.ndarray]:
    """Split each array's first axis into chains of equal length."""
    return {name: x.reshape(chains, len(x) // chains, *x.shape[1:]) for name, x in draws.items()}


def as_dataset(
    values: Mapping[str, np.ndarray],
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
    sample_dims: Sequence[str] = (),
) -> xr.Dataset:
    """Label arrays as ArviZ does. `dims` names each one's axes after the `sample_dims`."""
    from arviz_base import dict_to_dataset  # it may import JAX, which only a result should wait for

    return dict_to_dataset(
        values,
        coords=dict(coords or {}),
        dims={name: list(names) for name, names in (dims or {}).items()},
        sample_dims=list(sample_dims),
        check_conventions=False,
    )


def as_datatree(
    draws: Mapping[str, np.ndarray],
    *,
    chains: int = 4,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> xr.DataTree:
    """Return a tree whose `posterior` group holds the draws, split into chains of equal length.

    Each array's first axis runs over chains × draws, and `dims` names its other axes.
    """
    attrs = {"inference_method": "analytic", "pymc_postbayes_version": __version__, **(attrs or {})}
    posterior = as_dataset(in_chains(draws, chains), coords, dims, ("chain", "draw"))
    posterior.attrs.update(attrs)
    return xr.DataTree.from_dict({"posterior": posterior})
