"""The rows that a robust fit set aside."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.inputs import positive
from pymc_postbayes.diagnostics.draws import check_fit, choose, group, stored_data

THRESHOLD = 0.1  # the default weight of a Normal row at 3.4 sds


def outliers(
    idata: xr.DataTree, *, var_name: str | None = None, threshold: float = THRESHOLD
) -> pd.DataFrame:
    """List the rows whose robust weight is under a threshold, the lowest first.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `sample_bootstrap` under a robust loss.
    var_name : str, optional
        The observed variable, if several have weights.
    threshold : float, default 0.1
        On Normal data the default weight is 0.1 at 3.4 sds, which 0.07% of rows exceed by chance.

    Returns
    -------
    pandas.DataFrame
        Indexed by the rows' coords, with the `weight` and, for scalar rows, the value `observed`.

    Examples
    --------
    >>> with pm.Model(coords={"site": list("abcdef")}):
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 35.0, 5.0, 5.5, 6.0], dims="site")
    ...     fit = pb.sample(loss=pb.WSM())
    >>> pb.outliers(fit)["observed"].to_dict()
    {'c': 35.0}
    """
    weights = robust_weights(idata)
    name = choose([str(name) for name in weights], var_name)
    table = weights[name].to_series().to_frame("weight")
    is_present, data = table["weight"].notna().to_numpy(), stored_data(idata, name)
    data = np.empty(0) if data is None else data[~np.isnan(data)]
    table = table[is_present]
    if len(data) == len(table):
        table.insert(0, "observed", data)
    return table[table["weight"] < positive(threshold, "threshold")].sort_values(
        "weight", kind="stable"
    )


def robust_weights(idata: xr.DataTree) -> xr.Dataset:
    check_fit(idata)
    if not (weights := group(idata, "robust_weight")):
        raise ValueError(
            "The fit has no robust weights. They come from pb.sample or pb.sample_bootstrap with "
            "pb.WSM(), pb.MMD(), pb.DensityPower() or pb.KSD() as the loss."
        )
    return weights
