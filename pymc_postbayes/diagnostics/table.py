"""The table that `compare` returns, and how it shows in a terminal and in a notebook."""

import textwrap
from collections.abc import Sequence
from html import escape
from typing import Any, ClassVar

import numpy as np
import pandas as pd

_MAX_PARAMETERS, _WIDTH = 20, 100


class Comparison(pd.DataFrame):
    """A DataFrame of parameters by fit, with the fits' scores. Slices are plain DataFrames.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row for each fit that could be scored, the best first; see `compare`.
    best : str or None
        The fit of rank 1.
    is_clear : bool
        Whether any fit is clearly worse than the best.
    trimmed : dict of pandas.Index
        For each observed variable, the coords of the rows that the trimmed score leaves out.
    notes : list of str
        The verdict in words, and the reason for any score that is missing.
    """

    _metadata: ClassVar[list[str]] = ["scores", "trimmed", "notes"]  # type: ignore[misc]
    scores: pd.DataFrame
    trimmed: dict[str, pd.Index]
    notes: list[str]

    @property
    def best(self) -> Any:
        return self.scores.index[0] if len(self.scores) else None

    @property
    def is_clear(self) -> bool:
        return bool(len(self.scores) and self.scores["clearly_worse"].any())

    def __repr__(self) -> str:
        tables, notes = self._parts()
        lines = [textwrap.fill(_printable(note), _WIDTH) for note in notes]
        with pd.option_context("display.max_colwidth", None):
            texts = [table.to_string() for table in tables]
        return "\n\n".join([*texts, "\n".join(lines)]).rstrip()

    def _repr_html_(self) -> str:
        tables, notes = self._parts()
        body = [table.to_html(border=0, escape=True) for table in tables]
        body += [f"<p>{escape(note)}</p>" for note in notes]
        # These classes keep a notebook from reading a label with dollar signs as a formula.
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(body) + "\n</div>"

    def _parts(self) -> tuple[list[pd.DataFrame], list[str]]:
        table, notes = pd.DataFrame(self), list(self.notes)
        if table.index.nlevels != 2 or not {"sd", "shift"} <= set(table):  # edited in place
            return [table], notes
        shifts = table["shift"].abs().groupby(level=0, sort=False).max()
        if len(shifts) > _MAX_PARAMETERS:
            largest = shifts.fillna(0).nlargest(_MAX_PARAMETERS).index
            table = table[table.index.get_level_values(0).isin(largest)]
            notes.append(
                f"These are the {_MAX_PARAMETERS} of {len(shifts)} parameters that shift most. "
                "to_string() prints them all."
            )
        scores = [_format_scores(self.scores)] if len(self.scores) else []
        return [_format_parameters(table), *scores], notes


def listed(labels: Sequence[Any], most: int = 8) -> str:
    """Join the first few labels."""
    texts = [label_text(label) for label in labels[:most]]
    return ", ".join(texts) + (f" and {len(labels) - most} more" if len(labels) > most else "")


def joined(names: Sequence[Any]) -> str:
    """Join names as a sentence would."""
    *rest, last = map(str, names)
    return f"{', '.join(rest)} and {last}" if rest else last


def label_text(label: Any) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(label_text, label))})"
    return str(label).removesuffix(" 00:00:00")


def _format_parameters(table: pd.DataFrame) -> pd.DataFrame:
    """Round each parameter to two digits of its smallest sd."""
    errors = table["sd"].groupby(level=0, sort=False).transform("min")
    text = {
        name: [f"{x:+.1f}" for x in column]
        if name == "shift"
        else [_rounded(x, error) for x, error in zip(column, errors, strict=True)]
        for name, column in table.items()
    }
    return pd.DataFrame(text, table.index).replace({"shift": {"+0.0": "0.0", "-0.0": "0.0"}})


def _format_scores(scores: pd.DataFrame) -> pd.DataFrame:
    text = scores[["rank"]].copy()
    for name in scores:
        if f"{name}_se" in scores and scores[name].notna().any():
            pairs = zip(scores[name], scores[f"{name}_se"], strict=True)
            text[name] = [
                "" if np.isnan(x) else f"{_rounded(x, se)} ± {_rounded(se, se)}" if se else f"{x:g}"
                for x, se in pairs
            ]
    return text if len(text) > 1 else text.drop(columns=["rank", "difference"])


def _rounded(value: Any, error: float) -> str:
    if not isinstance(value, float):
        return str(value)
    if not (np.isfinite(value) and 0 < error < np.inf):
        return f"{value:.4g}"
    decimals = 1 - int(np.floor(np.log10(error)))
    if abs(value) < 1e7 and decimals < 7:
        return f"{value:z.{max(decimals, 0)}f}"
    digits = int(np.floor(np.log10(abs(value)))) + decimals if value else 0
    return f"{value:.{np.clip(digits, 1, 12)}e}"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
