"""The privacy statement, which says what a run protects, what leaves a site, and who is trusted.

It is assembled from the run's `Privacy` classes, from the same attributes by which a client decides
what to send. The server stores it for the report, and each site writes its own to `privacy.txt`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..privacy.mechanisms import (
    Privacy,
    SecureAggregation,
    hides_site_summaries,
    hides_site_sums,
    masks_fit,
    privacy_of,
)
from ..settings import PRIVATE, Experiment
from .sent_items import RunFacts, sends_categories, sent_items
from .summary import describe_columns, describe_fit_masks, explain_terms, summarize

FILE = "privacy.txt"
WEAK_EPSILON = 10
MEANINGLESS_EPSILON = 50

Statement = list[tuple[str, list[str]]]  # Headings, each with its lines.


class EpsilonSpent(NamedTuple):
    """A line of the privacy statement: the epsilon and delta that hold for a site or a record."""

    subject: str
    epsilon: float
    delta: float
    # Under record DP, `epsilon` is for adding or removing one `unit`, and this for replacing one.
    replacement_epsilon: float | None = None
    unit: str = "record"

    def __str__(self) -> str:
        text = f"{self.subject}: epsilon at most {_round_up(self.epsilon)}, at delta {self.delta:g}"
        if self.replacement_epsilon is not None:
            text += (
                f", for adding or removing one {self.unit}, and at most "
                f"{_round_up(self.replacement_epsilon)} for replacing one"
            )
        return f"{text}."


def build_statement(
    experiment: Experiment,
    spending: Sequence[EpsilonSpent],
    *,
    is_seeded: bool,
    num_records: int,
    facts: RunFacts,
    about_site: Sequence[str] = (),
) -> Statement:
    """Return the sections of a run's privacy statement.

    Args:
        experiment: The run's settings.
        spending: The epsilons that have been spent so far.
        is_seeded: Whether the noise comes from the run's seed, and so protects nothing.
        num_records: The number of records at the largest site that the statement is about.
        facts: What else decides which items a site sends.
        about_site: The lines about one site, if the statement is that site's own.
    """
    privacy = privacy_of(experiment)
    effective = [each for each in privacy.mechanisms if not (is_seeded and each.adds_noise)]

    protected = []
    if not privacy.mechanisms:
        records = "Raw records stay at the site."
        if experiment.data.dataset != PRIVATE:
            records = "Nothing is hidden from the server, which already has every record."
        protected.append(f"{records} There is no formal privacy guarantee.")
    if masks_fit(experiment) and not privacy.masks_uploads:
        protected.append(describe_fit_masks(experiment))
    if is_seeded:
        protected.append("The noise is seeded, so it can be subtracted, and protects nothing.")
    protected += [each.guarantee for each in effective]
    if not is_seeded:
        protected += _epsilon_warnings(spending)
    delta = experiment.privacy.dp_delta
    if privacy.protects_records and delta * num_records >= 1:
        protected.append(
            f"Warning: a delta of {delta:g} would allow one of {num_records:,} {privacy.unit}s to "
            f"be revealed completely. It should be well below 1 / {privacy.unit}s."
        )

    sections = [
        ("Summary", summarize(experiment, facts, effective)),
        ("This site", list(about_site)),
        ("Columns", describe_columns(experiment, facts)),
        ("What is protected", protected),
        ("Epsilon and delta", _epsilon_lines(privacy, spending)),
        ("What leaves a site", [item.description for item in sent_items(experiment, facts)]),
        ("Who is trusted", _trusted_parties(experiment, effective)),
        ("What is not covered", _limitations(privacy, experiment, facts)),
    ]
    own_words = (line for heading, lines in sections if heading != "Columns" for line in lines)
    sections.append(("Terms", explain_terms(own_words)))
    return [(heading, lines) for heading, lines in sections if lines]


def format_statement(title: str, statement: Statement) -> str:
    """Return a privacy statement as plain text, with a list under each heading."""
    blocks = [title]
    for heading, lines in statement:
        blocks.append("\n".join([heading, *(f"- {line}" for line in lines)]))
    return "\n\n".join(blocks) + "\n"


def _round_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1000) / 1000:,.3f}"


def _epsilon_warnings(spending: Sequence[EpsilonSpent]) -> list[str]:
    largest = max((each.epsilon for each in spending), default=0)
    if largest <= WEAK_EPSILON:
        return []
    verdict = "too large to promise anything" if largest > MEANINGLESS_EPSILON else "weak"
    return [f"Warning: an epsilon of {largest:,.0f} is {verdict}."]


def _epsilon_lines(privacy: Privacy, spending: Sequence[EpsilonSpent]) -> list[str]:
    """Return what epsilon means and how much of it is spent, or no lines in a run without DP."""
    for mechanism in privacy.mechanisms:
        if mechanism.adds_noise:
            meaning = (
                f"{mechanism.hidden_change} changes the probability of any result by at most a "
                "factor of e^epsilon, except with probability delta. An epsilon around 1 is "
                "strong, and one around 10 is weak."
            )
            if mechanism.protects_records:
                meaning += (
                    f" Any change to one {mechanism.unit} replaces it by another, and for that "
                    "epsilon is larger, often about twice as large."
                )
            return [meaning, *map(str, spending)]
    return []


def _trusted_parties(experiment: Experiment, effective: Sequence[Privacy]) -> list[str]:
    """Return the privacy statement's lines on who must be trusted, such as the server.

    `effective` lists the privacy mechanisms that really protect the data. It leaves out any whose
    noise comes from the run's seed, since anyone who knows the seed can subtract that noise.
    """
    privacy = privacy_of(experiment)
    lines: list[str] = []
    if masks_fit(experiment) and not privacy.masks_uploads:
        lines += SecureAggregation.trusted_parties
    elif not any(each.update_protection for each in effective):
        seen = "site's sums" if experiment.fit.is_exact else "update"
        lines.append(f"The server, which sees each {seen}.")
    if privacy.sends_sums:
        lines.append("The server, to ask only for what it has announced for this run.")
    if not any(each.adds_noise for each in effective):
        lines.append("Anyone who receives the model, including every site.")
    for mechanism in privacy.mechanisms:
        lines += mechanism.trusted_parties
    return [*lines, "Each site's own machine, and the code that it runs."]


def _small_count_limitations(privacy: Privacy, experiment: Experiment) -> list[str]:
    """Return the privacy statement's lines on what can leak despite the five-row minimum.

    That minimum keeps a site from sending a score, count or sum over fewer than five rows.
    """
    if privacy.adds_noise:
        return []
    lines = [
        "A site sends no update or score that covers fewer than five rows. That is no guarantee: "
        "five rows may be one person's, and a score on all rows may depend on a few of them."
    ]
    if experiment.is_table and (experiment.receives_scores or experiment.data.validation):
        lines.append("A histogram needs five rows in all, and one of its ranges may hold fewer.")
    if hides_site_sums(experiment) and experiment.receives_scores:
        lines.append(
            "The server sees the total by class of all holdouts, even if that is under five rows. "
            "A site's own accuracy or deciding score can narrow down its part of that total."
        )
    if experiment.model.model == "trees":
        is_masked = masks_fit(experiment) or privacy.masks_uploads
        whose = "all sites together" if is_masked else "each site"
        lines.append(
            f"The server sees the trees' histograms of {whose}. A range in a branch may hold a "
            "single row. Its sums then show that row's outcome, and the branch shows ranges of its "
            "other columns. The server can find an exact number if ten rows or more share it."
        )
    if experiment.is_regression:
        is_masked = masks_fit(experiment) or privacy.masks_uploads
        where = "in all sites together" if is_masked else "at a site"
        lines.append(
            "The fit's sums for a category or a missing value cover only the rows that have it. If "
            f"just one row {where} has it, the server can work out that row's outcome and its "
            "values in the columns that are used."
        )
        if is_masked and experiment.fit.site_effect:
            lines.append(
                "If just one row at a site has a category or a missing value, the site's sums "
                "also show the model's prediction for that row in each step. From those, the "
                "server may work out the row's values."
            )
    if experiment.fit.is_exact and experiment.table.describe and not hides_site_sums(experiment):
        lines.append(
            "The description withholds a site's small counts from those who read the results. It "
            "does not hide them from the server, which can find them in the fit's sums."
        )
    summaries = {"description": experiment.table.describe, "survival curve": experiment.table.time}
    for name, is_made in summaries.items():
        if is_made and hides_site_summaries(experiment):
            lines.append(
                f"The server sees the totals over all sites for the {name} before it withholds "
                "those under five. It does not store them."
            )
    return lines


def _limitations(privacy: Privacy, experiment: Experiment, facts: RunFacts) -> list[str]:
    lines = []
    if not privacy.adds_noise:
        lines.append("The model may reveal what is in the data. Nothing in this run limits that.")
    for mechanism in privacy.mechanisms:
        lines += mechanism.limitations
    if sends_categories(experiment, facts) and experiment.data.clients > 1:
        lines.append(
            "The server knows the salt, so it could test guesses against the hashes of categories. "
            "A site cannot check the server's word that another site has a category too."
        )
    if experiment.data.dataset != PRIVATE:
        lines.append("The server has partitioned the data, and so has all of it.")
        if privacy.protects_records:
            lines.append(
                "Epsilon holds for each shard as it is. Where fedloom splits one data set into "
                "shards, one more record would change that split."
            )
    if experiment.data.dataset == PRIVATE or experiment.is_table or experiment.model.chat:
        lines += _small_count_limitations(privacy, experiment)
    if privacy.adds_noise:
        if experiment.is_table:
            lines.append(
                "The list of columns and categories, and the rows that it was made from, are not "
                "protected."
            )
        lines += [
            "The server's test set, and the scores and models that a site keeps, are not "
            "protected.",
            "Other runs on the same data are not counted. Each one adds to epsilon.",
            "The time that a site takes, and whether it fails, are not hidden.",
            "Attacks that use the rounding of floating-point noise are not prevented.",
        ]
    return [*lines, "A dishonest site can damage the model."]
