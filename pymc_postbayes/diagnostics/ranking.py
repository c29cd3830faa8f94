"""Ranking fits by their rows' scores, and saying what the ranking shows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pymc_postbayes.diagnostics.scores import RowScores, total
from pymc_postbayes.diagnostics.table import joined, listed

# Under 4 nats, the standard error of a difference is itself unreliable (Sivula and others, 2020).
_CLEAR_NATS, _CLEAR_ERRORS = 4.0, 2.0


def rank(
    scores: Mapping[str, Mapping[str, RowScores]], trimmed: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Total each fit's scores, and order the fits by the trimmed log score, or else CRPS."""
    first = next(iter(scores.values()))
    counts = np.concatenate([each.counts for each in first.values()])
    groups = np.concatenate([each.groups for each in first.values()])
    kept = counts * ~np.concatenate([trimmed[name] for name in first])
    logs, distances, rows = {}, {}, {}
    for fit, terms in scores.items():
        logs[fit] = np.concatenate([terms[name].log for name in first])
        distances[fit] = np.concatenate([terms[name].crps for name in first])
        totals = {
            "trimmed_log_score": total(logs[fit], kept, groups),
            "log_score": total(logs[fit], counts, groups),
        }
        for name, each in terms.items():
            column = "crps" if len(terms) == 1 else f"crps_{name}"
            totals[column] = total(each.crps / each.counts.sum(), each.counts, each.groups)
        rows[fit] = {
            key + suffix: x
            for key, pair in totals.items()
            for suffix, x in zip(("", "_se"), pair, strict=True)
        }
        rows[fit]["n_unreliable"] = sum(int(each.is_unreliable.sum()) for each in terms.values())
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="fit", tupleize_cols=False))

    if table["trimmed_log_score"].notna().all():
        by_row, weights, least = logs, kept, _CLEAR_NATS
        order = np.argsort(-table["trimmed_log_score"].to_numpy(), kind="stable")
    elif "crps" in table and table["crps"].notna().all():
        by_row, weights = {fit: x / kept.sum() for fit, x in distances.items()}, kept
        means, errors = np.transpose([total(x, kept, groups) for x in by_row.values()])
        table.insert(0, "trimmed_crps", means)
        table.insert(1, "trimmed_crps_se", errors)
        # Under a Normal model, a nat is worth about a half of one row's CRPS.
        least, order = _CLEAR_NATS * means.min() / (2 * kept.sum()), means.argsort(kind="stable")
    else:
        return pd.DataFrame()
    table = table.iloc[order]
    with np.errstate(invalid="ignore"):
        gaps, errors = np.transpose(
            [total(by_row[fit] - by_row[table.index[0]], weights, groups) for fit in table.index]
        )
    table.insert(0, "rank", np.arange(1, len(table) + 1))
    table.insert(1, "difference", gaps)
    table.insert(2, "difference_se", errors)
    return table.assign(clearly_worse=np.abs(gaps) > np.fmax(_CLEAR_ERRORS * errors, least))


def verdict(table: pd.DataFrame, trimmed: Mapping[str, pd.Index]) -> list[str]:
    """Say in words which fit to report, and which rows decided it."""
    if table.empty:
        return []
    best, is_worse = table.index[0], table["clearly_worse"]
    has_log = table["trimmed_log_score"].notna().all()
    measure = "the trimmed log score" if has_log else "the trimmed CRPS"
    notes = []
    if is_worse.any():
        leaders = table.index[~is_worse]
        verb = "predicts" if len(leaders) == 1 else "predict about equally well, and"
        notes.append(
            f"By {measure}, {joined(leaders)} {verb} clearly better than "
            f"{joined(table.index[is_worse])}."
        )
    elif len(table) > 1:
        notes.append(f"There is no clear difference in {measure}.")
    for name, labels in trimmed.items():
        if len(labels):
            dims = ", ".join(
                str(dim) for dim in labels.names if not str(dim).startswith(f"{name}_dim_")
            )
            count = "1 row" if len(labels) == 1 else f"{len(labels)} rows"
            notes.append(f"Outlying: {count} of {name}, at {dims or 'position'} {listed(labels)}.")
    widest = table["log_score"].fillna(-np.inf).idxmax()
    if is_worse[widest] and table["log_score"][widest] > table["log_score"][best] + _CLEAR_NATS:
        notes.append(
            f"{widest} has the best log score with those rows in. Prefer it if such rows are real "
            "and must be predicted."
        )
    notes += [
        f"{count} of the rows have too high a Pareto k under {fit}, which may flatter its scores."
        for fit, count in table["n_unreliable"].items()
        if count
    ]
    return notes
