"""Setting several fits side by side: their parameters, and how well they predict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_postbayes.diagnostics.draws import check_fits, for_each_fit
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.ranking import rank, verdict
from pymc_postbayes.diagnostics.scores import RowScores, score_rows, trimmed_rows
from pymc_postbayes.diagnostics.summary import beside, summarise
from pymc_postbayes.diagnostics.table import Comparison, joined


def compare(
    fits: Mapping[str, xr.DataTree],
    *,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    var_names: str | Sequence[str] | None = None,
    ci_prob: float | None = None,
    loss: Mapping[str, Any] | None = None,
    scores: bool = True,
) -> Comparison:
    """Tabulate each parameter under several fits, and rank the fits by how well they predict.

    Each row is scored by the fit to the other rows, as in `loo`. The rank comes from the trimmed
    log score, which leaves out, for all fits alike, the rows that any of them gives a chance under
    0.001 or lists among its `outliers`. A fit is clearly worse than the best if it is behind by
    more than 4 and by more than two standard errors.

    Parameters
    ----------
    fits : dict
        Results of ``pm.sample``, `sample` or `sample_bootstrap`, by name, the baseline first. They
        may differ in chains and draws, and may have been reloaded.
    model : pm.Model or dict, optional
        The model that was fitted, or one for each fit by name. The scores need it, and by default
        take that of the enclosing block. If one is given, its Deterministics are not listed.
    var_names : str or list of str, optional
        By default, the variables that all the fits have.
    ci_prob : float, optional
        The probability of the equal-tailed intervals. By default, ArviZ's ``stats.ci_prob``.
    loss : dict, optional
        By the fit's name, any loss that holds a function or an array, which a result cannot store.
    scores : bool, default True
        Whether to score the fits.

    Returns
    -------
    Comparison
        A DataFrame with a row for each parameter and fit: the `mean`, the `sd`, the interval's
        ends, and `shift` = (mean − baseline's mean) / baseline's sd. It prints with a verdict and
        with its attribute `scores`, in which each score has a standard error in ``<score>_se``:

        - `rank`, from 1, and `clearly_worse`;
        - `trimmed_log_score` and `log_score`: sums over rows, where higher is better;
        - `crps`: the mean over rows in the units of the data, where lower is better;
        - `trimmed_crps`: the ranking score, only for a simulator, which has no log score;
        - `difference`: the ranking score less the best fit's, with the error of that difference;
        - `n_unreliable`: how many rows have too high a Pareto k.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 35.0])
    ...     bayes = pb.sample(loss=pb.LogLoss(), random_seed=1)
    ...     robust = pb.sample(loss=pb.WSM(), random_seed=1)
    >>> table = pb.compare({"Bayes": bayes, "WSM": robust}, model=model)
    >>> table.loc["mu", "mean"].round(1).to_dict()
    {'Bayes': 10.0, 'WSM': 5.0}
    >>> table.best, table.is_clear, table.trimmed["y"].tolist()
    ('WSM', True, [5])
    """
    posteriors = shared_posteriors(fits, model, var_names)
    tables = {name: summarise(draws, ci_prob) for name, draws in posteriors.items()}
    table = Comparison(beside(tables, next(iter(tables)), "fit"))
    table.scores, table.trimmed, table.notes = pd.DataFrame(), {}, []
    if not scores:
        return table
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        table.notes.append("Pass model= for out-of-sample scores.")
        return table

    found, caveats = _score(fits, model, loss)
    if found:
        marks, first = trimmed_rows(found), next(iter(found.values()))
        table.scores = rank(found, marks)
        table.trimmed = {name: first[name].labels[mark] for name, mark in marks.items()}
        table.notes += verdict(table.scores, table.trimmed)
    table.notes += [*_largest_shift(table), *caveats]
    return table


def _score(
    fits: Mapping[str, xr.DataTree], model: Any, loss: Any
) -> tuple[dict[str, dict[str, RowScores]], list[str]]:
    """Return the scores of the fits that have them, and why the others have none."""
    models, losses = for_each_fit(model, fits, "model"), for_each_fit(loss, fits, "loss")
    refusals: dict[str, list[str]] = {}

    def attempt[T](step: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
        results = {}
        for name in names:
            try:
                results[name] = step(name)
            except (ValueError, NotImplementedError, MemoryError) as error:
                refusals.setdefault(str(error), []).append(name)
        return results

    read = attempt(lambda name: Fitted.read(fits[name], models[name], losses[name]), fits)
    read = attempt(lambda name: _on_same_rows(read[name], next(iter(read.values()))), read)
    # Whole groups are harder to predict than rows, so one fit's groups are left out of them all.
    grouped = [name for name, each in read.items() if each.groups]
    groups = read[grouped[0]].groups if grouped else {}
    found = attempt(lambda name: score_rows(read[name], groups), read)
    notes = [f"The scores leave out whole groups: those of {name}." for name in grouped[:1]]
    notes += [f"No scores for {joined(names)}. {cause}" for cause, names in refusals.items()]
    notes += [note for terms in found.values() for each in terms.values() for note in each.notes]
    return found, list(dict.fromkeys(notes))


def _on_same_rows(fitted: Fitted, first: Fitted) -> Fitted:
    if fitted.terms.keys() != first.terms.keys() or not all(
        np.array_equal(term.counts, first.terms[name].counts)
        and np.array_equal(term.values, first.terms[name].values)
        for name, term in fitted.terms.items()
    ):
        raise ValueError(
            "Its observed variables, their values or their frequency weights are not those of the "
            "first fit, and scores compare only on the same rows."
        )
    return fitted


def _largest_shift(table: pd.DataFrame) -> list[str]:
    shifts = table["shift"].abs().dropna()
    fits = table.index.unique("fit")
    if len(fits) < 2 or shifts.empty:
        return []
    parameter, fit = shifts.index[np.argmax(shifts)]
    return [
        f"The largest shift from {fits[0]} is {shifts.max():.1f} sds, in {parameter} under {fit}."
    ]


def shared_posteriors(
    fits: Mapping[str, xr.DataTree], model: Any, var_names: str | Sequence[str] | None
) -> dict[str, xr.Dataset]:
    """Return each fit's draws of the variables that are to be compared."""
    check_fits(fits)
    posteriors = {name: fit["posterior"].to_dataset() for name, fit in fits.items()}
    first = next(iter(posteriors.values()))
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else list(var_names)
    else:
        names = (
            [str(name) for name in first.data_vars]
            if not isinstance(model, pm.Model)
            else [rv.name for rv in model.free_RVs]
        )
        names = [name for name in names if all(name in draws for draws in posteriors.values())]
    if not names:
        raise ValueError("The fits have no variable in common.")
    for label, draws in posteriors.items():
        for name in names:
            if name not in draws:
                raise ValueError(f"The fit '{label}' has no variable '{name}'.")
            found, expected = (
                each[name].isel(chain=0, draw=0, drop=True) for each in (draws, first)
            )
            if found.sizes != expected.sizes or any(
                set(found[dim].values) != set(expected[dim].values) for dim in found.dims
            ):
                raise ValueError(
                    f"'{name}' has other dims or coords in the fit '{label}' than in the first. "
                    "Leave it out with var_names."
                )
    return {label: draws[names] for label, draws in posteriors.items()}
