"""What `detect` returns."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_postbayes.changepoint.model import scaled
from pymc_postbayes.changepoint.plot import plot_segmentation
from pymc_postbayes.changepoint.score_matching import ScoreMatching
from pymc_postbayes.changepoint.tracker import Tracker
from pymc_postbayes.core.draws import as_datatree
from pymc_postbayes.core.inputs import count
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNIT_POWERS = {"level": 1, "slope": 1, "sigma": 1, "rate": -1, "shape": 0, "rho": 0}


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The changes in a series, and what lies between them.

    Attributes
    ----------
    changepoints : ndarray of int
        The 0-based position of each new segment's first point.
    labels : pandas.Index
        The same points, as labels of the data's index.
    probabilities : ndarray
        For each changepoint, the probability of a change near it: within a quarter of the segment
        on either side, or within 5 points if that is more.
    change_probability : ndarray
        For each point, the recursion's probability that a segment starts there, given all the data.
    run_length : scipy.sparse.csr_array
        Entry [t, r] is the probability, given y[:t + 1], that the current segment holds the last r
        points. r = 0 means that the next point starts a new one.
    weights : ndarray
        Each value's weight in its segment, from 0 for an outlier to 1. NaN where it is missing.
    periods : tuple
        Each column's seasonal period, or None.
    seasonal : ndarray
        The seasonal part that was taken out of the data.
    log_evidence : float
        The sum of the log one-step predictive densities. `Auto` discounts its evidence, so its
        value is not comparable with the other models'.
    learning_rates : ndarray or None
        Each column's learning rate, under `ScoreMatching`.

    Examples
    --------
    >>> found = pb.changepoint.detect(pb.datasets.nile())
    >>> found.summary().round(1).to_dict("index")
    {1899: {'position': 28, 'probability': 1.0}}
    """

    changepoints: np.ndarray
    probabilities: np.ndarray
    change_probability: np.ndarray
    weights: np.ndarray
    periods: tuple[int | None, ...]
    seasonal: np.ndarray
    log_evidence: float
    series: Series
    _start: Tracker
    _record: tuple[np.ndarray, np.ndarray]

    @property
    def labels(self) -> pd.Index:
        return self.series.index[self.changepoints]

    @property
    def learning_rates(self) -> np.ndarray | None:
        model = self._start.model
        return model.learning_rates(self._start.state) if isinstance(model, ScoreMatching) else None

    @cached_property
    def run_length(self) -> sparse.csr_array:
        (probabilities, lengths), hazard = self._record, self._start.beam.hazard[:, 0]
        size, keep = lengths.shape
        check_memory(6 * lengths.size, "The run-length matrix", "Detect on a part of the series.")
        ending = probabilities * hazard[np.minimum(lengths, len(hazard)) - 1]
        values = np.column_stack([ending.sum(axis=1), probabilities - ending])
        columns = np.pad(lengths, ((0, 0), (1, 0)))
        matrix = sparse.csr_array(
            (values.ravel(), columns.ravel(), (keep + 1) * np.arange(size + 1)), (size, size + 1)
        )
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix

    def summary(self) -> pd.DataFrame:
        """Return a table of the changepoints' positions and probabilities, indexed by label."""
        columns = {"position": self.changepoints, "probability": self.probabilities}
        return pd.DataFrame(columns, index=self.labels)

    def __repr__(self) -> str:
        title = f"Segmentation of {len(self.weights):,} points"
        if not len(self.changepoints):
            return f"{title}, with no changes"
        return f"{title}, with changes at\n{self.summary().round(2)}"

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Any = None) -> xr.DataTree:
        """Draw each segment's parameters, given the segmentation, in the units of the data.

        `Auto` gives `level` (at the segment's middle), `slope` (for each step), `sigma` and `rho`,
        of a line with AR(1) noise through the points that are not outliers. The other models give
        `level` and `sigma`, or `shape` and `rate`. A parameter that a column lacks is NaN, and so
        are those of `Auto` where a column has under 3 good values in a segment.

        Returns
        -------
        xarray.DataTree
            Its `posterior` has the dimension `segment`, which is labelled by each segment's first
            point, and `column` if there are several.

        Examples
        --------
        >>> fit = pb.changepoint.detect(pb.datasets.nile()).sample(random_seed=0)
        >>> fit.posterior["level"].median(["chain", "draw"]).values.round(-1)
        array([1100.,  850.])
        """
        size = count(draws, "draws") * count(chains, "chains")
        drawn = self._draw(size, np.random.default_rng(random_seed))
        if all(np.isnan(values).all() for values in drawn.values()):
            raise ValueError("No segment has the 3 good values that a line and its noise need.")
        starts, names = self.series.index[[0, *self.changepoints]], self.series.columns
        starts = starts.to_timestamp() if isinstance(starts, pd.PeriodIndex) else starts
        starts = starts.tz_localize(None) if isinstance(starts, pd.DatetimeIndex) else starts
        coords: dict[str, Any] = {"segment": starts.to_flat_index().values}
        if len(self.periods) == 1:
            drawn = {name: values[..., 0] for name, values in drawn.items()}
        else:
            coords["column"] = list(range(len(self.periods)) if names is None else names)
        dims, attrs = (
            {name: [*coords] for name in drawn},
            {"segment_model": repr(self._start.model)},
        )
        return as_datatree(drawn, chains=chains, dims=dims, coords=coords, attrs=attrs)

    def _draw(self, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return each parameter's draws, shaped as draw × segment × column."""
        rows = (self.series.values - self.seasonal).reshape(len(self.weights), -1)
        bounds, tracker = [0, *self.changepoints, len(rows)], self._start.single()
        shape = size, len(bounds) - 1, rows.shape[1]
        check_memory(4 * np.prod(shape, dtype=float), "Sampling every segment", "Lower draws.")
        drawn: dict[str, np.ndarray] = {}
        for segment, (start, stop) in enumerate(pairwise(bounds)):
            part = rows[start:stop]
            weights = tracker.replay(part, [0] if start else [])
            for column, (origin, unit) in enumerate(tracker.beam.scale):
                z = scaled(part[:, column], (origin, unit))
                found = tracker.model.draw(tracker.state, column, z, weights[:, column], size, rng)
                for name, values in found.items():
                    if name not in drawn:
                        drawn[name] = np.full(shape, np.nan)
                    shift = origin if name == "level" else 0.0
                    drawn[name][:, segment, column] = shift + values * unit ** _UNIT_POWERS[name]
        return drawn

    def plot(self, figure: "Figure | None" = None) -> np.ndarray:
        """Draw the series with its changes and outliers, above the run-length probabilities.

        Returns the axes: one for each column, and the run lengths' last.
        """
        return plot_segmentation(self.series, self.changepoints, self.weights, self._record, figure)
