"""The sentences that open the report of one run: who trained what, and what came of it."""

import math
from collections.abc import Mapping
from typing import Any

from ...common.description.table import ALL_SITES
from ...common.job import Row
from ...common.metric_info import SOURCE_NAMES, metric_info
from ...common.settings import CUSTOM, PRIVATE
from ...common.text import format_list, pluralize
from ...server.evaluation.result_tables import (
    RATIO_NAMES,
    format_effect,
    in_readable_units,
    is_intercept,
)
from ...server.evaluation.scores import coverage_note, last_scored_row, metric_of, source_of
from ...server.monitoring.view import RunView
from .participants import describe_contributors

# For each family of regression, what its coefficients raise or lower.
EFFECTS = {
    "binomial": "odds",
    "multinomial": "odds",
    "poisson": "rates",
    "cox": "hazard",
    "gaussian": "values",
}
MAX_EFFECTS = 4  # How many effects are given with their sizes.

Paragraph = str | list[str]  # A list is shown with bullets.


def describe_answer(run: RunView) -> list[Paragraph]:
    """Return the paragraphs that give a run's result in plain words, as far as it has one."""
    paragraphs: list[Paragraph] = [_describe_cohort(run)]
    if run.rows and run.outcome.round:  # A sweep does not read the rows of a run that failed.
        paragraphs = [
            f"{_describe_training(run)} {_describe_score(run)}",
            run.describe_positive(),
            *_describe_coefficients(run),
            _describe_survival(run),
            _describe_privacy(run),
        ]
    return list(filter(None, paragraphs))


def _describe_cohort(run: RunView) -> str:
    if not (description := run.results.get("description")):
        return ""
    sizes = description["sites"]
    sites = [f"{name} ({size:,})" for name, size in sizes.items() if name != ALL_SITES]
    text = (
        f"This report describes {pluralize(sizes[ALL_SITES], 'row')} at "
        f"{pluralize(run.experiment.data.clients, 'site')}"
    )
    return f"{text}: {format_list(sites)}." if sites else f"{text}."


def _describe_training(run: RunView) -> str:
    if run.is_centralized:
        return f"As a baseline, one program with all the data {_describe_task(run)}."
    count, names = describe_contributors(run)
    subject = pluralize(count, "site" if run.has_sites else "client")
    if run.withheld:
        subject = f"Up to {subject}"
    if names:
        subject += f" ({names})"
    return f"{subject} {'together ' if count > 1 else ''}{_describe_task(run)}."


def _describe_task(run: RunView) -> str:
    """Return a phrase such as "fitted a logistic regression to predict diagnosis"."""
    from ...common.regression import FAMILIES

    experiment = run.experiment
    fit = run.results.get("fit", {})
    action = "trained a model"
    if "family" in fit:
        action = f"fitted a {FAMILIES[fit['family']].title.partition(',')[0]}"
    elif "trees" in fit:
        action = "fitted boosted trees"
    elif pretrained := experiment.model.pretrained:
        action = f"fine-tuned the {'language ' if experiment.model.chat else ''}model {pretrained}"
    if run.schema and run.schema.time:
        return f"{action} of the time until {run.schema.event}"
    if run.schema:
        return f"{action} to predict {run.schema.target.name}"
    if experiment.data.dataset in (CUSTOM, PRIVATE):
        return action
    return f"{action} on {experiment.data.dataset}"


def _describe_score(run: RunView) -> str:
    """Return the run's main score, the data that it was measured on, and what it means."""
    # A regression's loss is in standardized units, so its MAE says more.
    metrics = [run.main_metric, *run.metrics]
    if not run.metric and run.schema:
        metrics.insert(0, "mae")
    elif not run.metric and "perplexity" in run.metrics:
        metrics.insert(0, "perplexity")
    columns = (run.score_column(metric) for metric in metrics)
    column = next((c for c in columns if math.isfinite(run.final_value(c))), "")
    if not column:
        return "The server has no score of it."
    info = metric_info(metric_of(column))
    data = SOURCE_NAMES[source_of(column)]
    if source_of(column) == "holdout":
        data = "records that were kept out of training"
    data += coverage_note(last_scored_row(run.rows), column)
    subject = f"Its {'' if run.outcome.is_complete else 'last measured '}{info.label}"
    if run.is_personal:
        subject = f"With each client's personalized model, the {info.label}"
    return (
        f"{subject} is {info.format(run.final_value(column))} on {data}. "
        f"The {info.label} is {info.explanation[0].lower()}{info.explanation[1:]}"
    )


def _describe_coefficients(run: RunView) -> list[Paragraph]:
    """Give the clearest of a regression's effects whose 95% intervals exclude no effect."""
    fit = run.results.get("fit", {})
    rows = [
        row
        for row in run.results.get("coefficients.csv", ())
        if row["low"] is not None and not is_intercept(row["term"])
    ]
    if not rows:
        return []
    adjusted = "the other columns"
    if run.experiment.fit.site_effect:
        adjusted = f"the site and {adjusted}"
    clear = sorted((row for row in rows if row["low"] > 0 or row["high"] < 0), key=_priority)
    if not clear:
        return [
            f"Adjusted for {adjusted}, no column has a clear effect: every 95% interval includes "
            "no effect."
        ]
    outcome = fit.get("outcome") or "the outcome"
    if fit["family"] == "binomial" and run.schema:
        outcome = run.schema.positive_class
    elif fit["family"] == "cox":
        outcome = "the event"
    name = RATIO_NAMES.get(fit["family"], "coefficient")
    introduction = (
        f"These are the clearest effects on the {EFFECTS[fit['family']]} of {outcome}, adjusted "
        f"for {adjusted}. Each is given as the {name}, with its 95% interval:"
    )
    effects = [_describe_effect(row, fit) for row in clear[:MAX_EFFECTS]]
    sentences = []
    if more := len(clear[MAX_EFFECTS:]):
        sentences.append(f"The effect is also clear for {pluralize(more, 'more term')}.")
    if unclear := len(rows) - len(clear):
        sentences.append(f"For {pluralize(unclear, 'other term')}, the effect may be chance.")
    sentences.append("These are associations, and do not prove a cause.")
    return [introduction, effects, " ".join(sentences)]


def _priority(row: Row) -> tuple[bool, float]:
    """Order coefficients by their z-scores, with those of sites and of missing values last."""
    name = row["term"].rpartition(": ")[2]
    is_adjustment = name.startswith("site=") or name.endswith(" missing")
    return is_adjustment, -abs(row["estimate"] / row["std_error"])


def _describe_effect(row: Row, fit: Mapping[str, Any]) -> str:
    """Return a list item such as "pain=sharp compared with none: 3.21 (1.55 to 6.64)"."""
    [shown] = in_readable_units([row], fit)
    term = shown["term"]
    if reference := fit.get("references", {}).get(term):
        term += f" compared with {reference.partition('=')[2]}"
    elif term == row["term"] and not term.endswith(" missing"):
        term += ", per unit"
    effect = format_effect(shown, fit["family"]).replace(" ", "\N{NO-BREAK SPACE}")
    return f"{term}: {effect}"


def _describe_survival(run: RunView) -> str:
    if not (rows := run.results.get("survival.csv")):
        return ""
    last = rows[-1]
    return (
        f"When {run.results['survival']['time']} reaches {last['time']:,.10g}, an estimated "
        f"{last['survival']:.0%} have not had the event (95% interval {last['low']:.0%} to "
        f"{last['high']:.0%})."
    )


def _describe_privacy(run: RunView) -> str:
    if (epsilon := run.rows[-1].get("epsilon")) is None or run.experiment.privacy.dp_seeded:
        return ""
    return (
        f"Training used differential privacy, and spent a budget of epsilon {epsilon:,.2f} at "
        f"delta {run.experiment.privacy.dp_delta:g}. A lower epsilon means stronger privacy."
    )
