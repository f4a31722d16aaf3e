"""The parts of the privacy statement for a reader such as a privacy officer.

These are the opening summary, the names of the columns, and the explanation of technical terms.
"""

import re
from collections.abc import Iterable, Sequence

from ..privacy.mechanisms import (
    Privacy,
    hides_site_summaries,
    hides_site_sums,
    masks_fit,
    privacy_of,
)
from ..settings import MAX_MASKED_CLIENTS, MIN_MASKED_CLIENTS, PRIVATE, Experiment
from ..text import format_list, join_words, sanitize
from .sent_items import RunFacts, agrees_on_schema

MAX_COLUMNS_NAMED = 100

# The explanation of each term, by a pattern that finds the term in a statement.
TERMS = {
    "checksum|hash": (
        "A hash or checksum is a short code that is computed from some content. It cannot be "
        "decoded, but a guess at the content can be checked against it."
    ),
    "salt": "A salt is a value that is mixed into a hash, so that the hash differs in every run.",
    "class": "A class is one of the possible values of the outcome that the model predicts.",
    "clip": "To clip a value is to scale it down to a fixed limit.",
    "differential privacy": (
        "Differential privacy adds random noise, which sets a mathematical limit on what any "
        "result can reveal. Epsilon and delta state that limit, and smaller values are stronger."
    ),
    "gradient": "A gradient says how the model should change to make smaller errors.",
    "hessian": "A Hessian is a table of sums, with one for each pair of columns or categories.",
    "histogram": "A histogram counts how many values fall into each of several ranges.",
    "holdout": "The holdout is a part of a site's records that is set aside to test the model.",
    "ledger": "The ledger is a file in which a site adds up its epsilon over all runs.",
    "loss": "The loss is one number that measures the model's errors on many records.",
    "mask": (
        "A mask is a random number that a site adds to a figure before it sends it. The masks of "
        "all sites cancel, so the server can read only the total. This is called secure "
        "aggregation."
    ),
    "score": "A score, such as the accuracy, measures how well the model predicts.",
    "shard": "A shard is the data of one site.",
    "token": "A token is a word or a part of a word.",
    "update": "An update is the change that training on a site's records makes to the model.",
}


def summarize(experiment: Experiment, facts: RunFacts, effective: Sequence[Privacy]) -> list[str]:
    """Return a few plain lines on what a run sends, to whom, and what is not protected.

    `effective` lists the run's privacy mechanisms, without any whose noise can be subtracted.
    """
    records = "Each site keeps its records, and sends only figures that are computed from them."
    if experiment.data.dataset != PRIVATE:
        records = (
            "The server has all the data of this run, so nothing is hidden from it. The rest of "
            "this statement describes the messages that the sites send."
        )
    return [
        records,
        f"What is sent: {_main_items(experiment, facts)}.",
        "Who receives it: the server, which is the machine of the run's coordinator. Every site "
        "receives the model and some results for all sites together.",
        f"How it is protected: {_protection(experiment, effective)}",
        f"What is not protected: {_main_risk(experiment, effective)}",
    ]


def describe_fit_masks(experiment: Experiment) -> str:
    """Say whether real sites mask their sums for a regression or trees, and if not, why not.

    Returns "" for any other kind of run.
    """
    if not (experiment.fit.is_exact and experiment.data.dataset == PRIVATE):
        return ""
    if hides_site_sums(experiment):
        return "The fit's sums are masked, so the server sees only their totals."
    if masks_fit(experiment):
        return (
            "The model adjusts for the site (--site-effect), so masks hide only part of the fit's "
            "sums. The server can work out each site's own sum of each column, and its counts of "
            "outcomes, categories and missing values, even those under five."
        )
    reason = "--leave-site-out compares totals with and without each site"
    if not hides_site_summaries(experiment):
        reason = (
            f"masks need {MIN_MASKED_CLIENTS} to {MAX_MASKED_CLIENTS} sites, and the run has "
            f"{experiment.data.clients:,}"
        )
    return (
        f"The fit's sums are not masked, because {reason}. The server sees each site's own sums, "
        "including counts under five."
    )


def describe_columns(experiment: Experiment, facts: RunFacts) -> list[str]:
    """Return lines that name the columns of a table that a run uses, and those that it does not."""
    schema = facts.schema
    if not schema:
        return []
    outcome = [schema.target.name, *([schema.time.name] if schema.time else [])]
    lines = [
        f"Outcome: {_column_list(outcome)}.",
        f"Used to predict it: {_column_list(column.source for column in schema.columns)}.",
    ]
    if schema.is_text or not agrees_on_schema(experiment, facts):
        return [*lines, "No value of any other column is sent, and neither is its name."]
    # These are the starts of the reasons for which a site reveals nothing of a column's values.
    private_reasons = ("as the settings say", "looks like an identifier", "it groups the rows")
    kept = [name for name, reason in schema.left_out if reason.startswith(private_reasons)]
    others = [name for name, _ in schema.left_out if name not in kept]
    if kept:
        lines.append(
            f"Left out as identifiers or by the settings: {_column_list(kept)}. The names of "
            "these columns are sent, but their values stay at the site."
        )
    if others:
        lines.append(
            f"Left out after the sites had described them, as listed below: {_column_list(others)}."
        )
    return lines


def explain_terms(lines: Iterable[str]) -> list[str]:
    """Return an explanation of each technical term that occurs in these lines."""
    text = " ".join(lines).lower()
    return [meaning for term, meaning in TERMS.items() if re.search(rf"\b({term})", text)]


def _column_list(names: Iterable[str]) -> str:
    return format_list((sanitize(name) for name in dict.fromkeys(names)), MAX_COLUMNS_NAMED)


def _main_items(experiment: Experiment, facts: RunFacts) -> str:
    """Return a phrase that names the main kinds of information that a site sends."""
    privacy = privacy_of(experiment)
    items = ["the changes that its training makes to the model"]
    if experiment.fit.is_exact:
        items = ["counts and sums over its records to fit the model"]
    if privacy.sends_size:
        items.append(f"its number of {privacy.unit}s")
    if agrees_on_schema(experiment, facts):
        items.append("the names of its columns and common categories")
    if experiment.table.describe or agrees_on_schema(experiment, facts):
        items.append("summary statistics of its columns")
    if experiment.table.time:
        items.append("counts of events over time")
    if privacy.sends_sums:
        items.append("measures of how well the model predicts")
    return join_words(["each site's name", *items])


def _main_risk(experiment: Experiment, effective: Sequence[Privacy]) -> str:
    """Return the sentences that say what a run leaves unprotected."""
    if not any(each.adds_noise for each in effective):
        return (
            "there is no formal privacy guarantee. The model and the figures may reveal facts "
            "about individuals, especially about those with rare values."
        )
    if privacy_of(experiment).protects_records:
        return "a site's size, facts about its records as a whole, and other runs on the same data."
    if not any(each.update_protection for each in effective):
        return "the server sees each site's update before it adds the noise, and must be trusted."
    return "other runs on the same data, and the time that a site takes."


def _protection(experiment: Experiment, effective: Sequence[Privacy]) -> str:
    """Return the sentences that say what hides a site's figures from the server."""
    privacy = privacy_of(experiment)
    sentences = [each.guarantee for each in effective if each.adds_noise]
    if fit_masks := describe_fit_masks(experiment):
        sentences.append(fit_masks)
    elif privacy.masks_uploads:
        sentences.append("Masks let the server read only the total of the sites' contributions.")
    if not sentences:
        return (
            "neither masks nor secret noise hide from the server what each site sends to train the "
            "model."
        )
    if privacy.sends_metrics and masks_fit(experiment):
        sentences.append(
            "It also sees each site's size, column and category names, scores and any description."
        )
    text = " ".join(sentences)
    return text[0].lower() + text[1:]
