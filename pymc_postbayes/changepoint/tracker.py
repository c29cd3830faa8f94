"""A model, its state and the hypotheses, as `detect` and `Detector` both hold them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_postbayes.changepoint import recursion
from pymc_postbayes.changepoint.auto import Auto
from pymc_postbayes.changepoint.model import Hazard, SegmentModel, hazard_table, scaled
from pymc_postbayes.changepoint.recursion import Beam
from pymc_postbayes.core.inputs import count, first
from pymc_postbayes.core.memory import check_memory

_FEW = 1000
_FEWEST_ROWS, MOST_COLUMNS = 8, 16  # fewer rows with more columns are likely series on their side
_NO_RECORD = np.empty((0, 0)), np.empty((0, 0), dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Settings:
    model: SegmentModel
    hazard: np.ndarray
    keep: int

    @classmethod
    def of(cls, model: Any, hazard: Hazard | None, keep: int | None, longest: int) -> "Settings":
        """Check a user's arguments, and take those left out from the model."""
        model = Auto() if model is None else model
        if not isinstance(model, SegmentModel):
            raise TypeError(
                "model must be pb.changepoint.Auto(), Robust(), Standard() or ScoreMatching(), "
                f"not {model!r}."
            )
        keep = count(model.keep if keep is None else keep, "keep")
        if keep < 3:
            raise ValueError(f"keep must be at least 3, to hold old and new segments, not {keep}.")
        return cls(model, hazard_table(model.hazard if hazard is None else hazard, longest), keep)


@dataclass(frozen=True, eq=False)
class Tracker:
    model: SegmentModel
    state: Any
    beam: Beam

    @classmethod
    def of(cls, settings: Settings, columns: int) -> "Tracker":
        model, keep = settings.model, settings.keep
        if keep * columns > _FEW:  # asking the system takes as long as a short series does
            floats = columns * (keep * model.state(1, 1).slots.size + columns)
            what = f"Keeping {keep:,} hypotheses for {columns:,} columns"
            check_memory(floats, what, "Lower keep, or check that each row is one time.")
        beam = recursion.new_beam(keep, model.grace, settings.hazard, columns)
        return cls(model, model.state(columns, keep), beam)

    def prime(self, column: int, values: np.ndarray, *, ahead: bool) -> None:
        """Fix a column's scale and prior. Until then, the recursion takes it to be missing."""
        scale = self.beam.scale[column]
        scale[:] = self.model.scale(column, values)
        self.model.prime(self.state, column, scaled(values, scale), scale, ahead)

    def run(
        self, y: np.ndarray, threshold: float, record: tuple[np.ndarray, np.ndarray] = _NO_RECORD
    ) -> np.ndarray:
        """Advance over the rows of y, and return a report with a row for each."""
        report = np.empty((len(y), recursion.WEIGHT + y.shape[1]))
        recursion.run(self.state, self.beam, y, threshold, report, *record, self._work)
        return report

    @cached_property
    def _work(self) -> np.ndarray:
        return np.empty((len(self.beam.scale) + 2, len(self.beam.start)))

    @classmethod
    def before(cls, settings: Settings, y: np.ndarray) -> "Tracker":
        """Return a tracker whose scales and priors come from the rows that it is about to see."""
        tracker = cls.of(settings, y.shape[1])
        for column, values in enumerate(y.T):
            tracker.prime(column, values[~np.isnan(values)], ahead=True)
        return tracker

    def single(self) -> "Tracker":
        """Return a copy of the first slot alone, to run along a known segmentation."""
        state = type(self.state)(*(array.copy() for array in self.state))
        slots = self.state.slots.take([0], axis=self.model.slot_axis)
        return Tracker(self.model, state._replace(slots=slots), self.beam)

    def replay(self, y: np.ndarray, changes: Any) -> np.ndarray:
        """Advance a single slot, which starts again at each change, and return the weights."""
        begins, weights = np.zeros(len(y), dtype=bool), np.empty(y.shape)
        begins[changes] = True
        recursion.replay(self.state, self.beam.scale, y, begins, weights)
        return weights

    def arrays(self) -> dict[str, np.ndarray]:
        """Return every array that the recursion reads or writes, by name."""
        parts = {"state": self.state._asdict(), "beam": self.beam._asdict()}
        return {f"{part}.{name}": a for part, named in parts.items() for name, a in named.items()}


def check_orientation(rows: np.ndarray, advice: str) -> None:
    size, columns = rows.shape
    if 0 < size < _FEWEST_ROWS and columns > MOST_COLUMNS:
        raise ValueError(
            f"y has {size} row(s) and {columns:,} columns, but each row must be one time. {advice}"
        )


def checked_rows(values: np.ndarray, model: SegmentModel) -> np.ndarray:
    """Return a series as a table of contiguous rows."""
    if values.ndim > 2 or values.shape[1:] == (0,):
        raise ValueError(
            f"y must be a series, or a table with a row for each time, but its shape is "
            f"{values.shape}."
        )
    if np.isinf(values).any():
        raise ValueError(
            f"y has an infinite value at position {first(np.isinf(values))}. Correct it, or set it "
            "to NaN to leave it out."
        )
    rows = np.ascontiguousarray(values[:, None] if values.ndim == 1 else values)
    model.check(rows)
    return rows
