"""The privacy statement, which says what a run protects, what leaves a site, and who is trusted.

It is assembled from the run's `Privacy` classes, from the same attributes by which a client decides
what to send. The server stores it for the report, and each site writes its own to `privacy.txt`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..settings import PRIVATE, Experiment
from ..text import sanitize
from .mechanisms import (
    Privacy,
    SecureAggregation,
    has_diagnostics,
    hides_site_classes,
    hides_site_summaries,
    hides_site_sums,
    masks_fit,
    masks_summaries,
    privacy_of,
)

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


class SentItem(NamedTuple):
    """One kind of information that a site sends to the server."""

    description: str
    # The fields of a ClientMessage that carry it, with spaces between them. A test checks that a
    # site's traffic has no other fields.
    fields: str


def build_statement(
    experiment: Experiment,
    spending: Sequence[EpsilonSpent],
    *,
    is_seeded: bool,
    num_records: int,
    has_sites: bool = False,
) -> Statement:
    """Return the sections of a run's privacy statement.

    Args:
        experiment: The run's settings.
        spending: The epsilons that have been spent so far.
        is_seeded: Whether the noise comes from the run's seed, and so protects nothing.
        num_records: The number of records at the largest site that the statement is about.
        has_sites: Whether a simulated or partitioned run treats its clients as sites.
    """
    privacy = privacy_of(experiment)
    effective = [each for each in privacy.mechanisms if not (is_seeded and each.adds_noise)]

    protected = []
    if not privacy.mechanisms:
        protected.append("Raw records stay at the site. There is no formal privacy guarantee.")
    if masks_fit(experiment) and not privacy.masks_uploads:
        protected.append(
            "Masks hide each site's sums for the schema and the fit from the server, which learns "
            "only their total. Any description, and a holdout's loss and accuracy or errors, also "
            "arrive by site."
        )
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
        ("What is protected", protected),
        ("Epsilon and delta", _epsilon_lines(privacy, spending)),
        ("What leaves a site", [item.description for item in sent_items(experiment, has_sites)]),
        ("Who is trusted", _trusted_parties(experiment, effective)),
        ("What is not covered", _limitations(privacy, experiment)),
    ]
    return [(heading, lines) for heading, lines in sections if lines]


def format_statement(title: str, statement: Statement) -> str:
    """Return a privacy statement as plain text, with a list under each heading."""
    blocks = [title]
    for heading, lines in statement:
        blocks.append("\n".join([heading, *(f"- {line}" for line in lines)]))
    return "\n\n".join(blocks) + "\n"


def sent_items(experiment: Experiment, has_sites: bool = False) -> list[SentItem]:
    """Return everything that a site sends to the server in a run with these settings.

    Set `has_sites` if the server has each site's data, but the sites withhold what real ones would.
    """
    privacy = privacy_of(experiment)
    has_private_data = experiment.data.dataset == PRIVATE
    items = []

    def add(description: str, fields: str) -> None:
        items.append(SentItem(description, fields))

    protections = [each.update_protection for each in privacy.mechanisms if each.update_protection]
    protection = ", and then ".join(protections) or "without noise or masks"
    is_exact = experiment.fit.is_exact
    if is_exact:
        items += _sums_of_exact_fit(experiment, "masked" if masks_fit(experiment) else protection)
    else:
        add(
            f"The site's update to the model in each of its rounds, {protection}.",
            "chunk reply.exchange reply.size reply.train.is_stateless reply.train.lost_state",
        )
    if privacy.sends_size or not has_private_data:
        add(
            f"The site's number of {privacy.unit}s, and the progress of its work.",
            "ready.samples reply.train.samples progress.done",
        )
    if privacy.sends_sums and experiment.model.chat:
        add(
            "The number of tokens in the answers that the site trains on, and in any that it sends "
            "a score of.",
            "ready.tokens",
        )
    if privacy.sends_metrics and has_private_data:
        counts = "their counts unless one is from one to four"
        if hides_site_classes(experiment):
            counts = "without their counts"
        add(
            f"The site's classes, {counts}, and a hash of its data, salted for this run.",
            "ready.class_counts ready.numbering ready.data_hash",
        )
    if privacy.sends_metrics and not is_exact:
        add(
            "The site's training loss, and any other training metrics.",
            "reply.train.loss reply.train.metrics",
        )
    elif privacy.sends_sums and not is_exact:
        add("The site's training loss, masked.", "chunk")
    if privacy.sends_metrics and experiment.data.holdout:
        withholds = has_private_data or has_sites
        scores = "The size of the site's holdout and the scores on it."
        if withholds:
            scores = (
                "Only if the site's holdout has five rows or more: its size and the scores on it."
            )
        tally = ""
        if experiment.is_table:
            tally = (
                " Also the counts, sums and histograms of predictions from which scores are pooled."
            )
            if withholds and not hides_site_sums(experiment):
                tally += (
                    " If a class has one to four of those rows, the site withholds them, and every "
                    "score by class, such as AUC."
                )
            if hides_site_sums(experiment):
                tally += (
                    " Those by class are masked, and a score by class, such as AUC, is sent only "
                    "if it decides a comparison."
                )
        add(
            f"{scores}{tally} If the server asks, also the scores of a model that the site trains "
            "alone, and the size of the holdout.",
            "reply.evaluate reply.comparison",
        )
    if experiment.data.validation:
        masked = ", masked" if privacy.masks_uploads or masks_fit(experiment) else ""
        tally = ", with counts and histograms of predictions" if experiment.is_table else ""
        add(
            f"The size of the site's validation set and the scores on it{tally}{masked}.",
            "reply.vector",
        )
    if has_diagnostics(experiment):
        masked = ", masked" if privacy.masks_uploads or masks_fit(experiment) else ""
        add(
            "At the end, unless the server has a test set: the sums of predictions and of outcomes "
            "in groups of five rows or more, for the calibration plot, and the rise in the loss "
            f"when each column is shuffled{masked}.",
            "reply.vector",
        )
    if experiment.table.time:
        protection = "masked" if hides_site_summaries(experiment) else "each of five rows or more"
        add(
            "For the survival curve, the counts of events and of censored rows between round "
            f"times, and the summed time at risk of those censored, {protection}. Also the counts "
            "of concordant pairs and of negative times. No row's time is sent, not even the first "
            "or the last.",
            "chunk reply.vector",
        )
    if experiment.table.describe:
        add(_describe_description(privacy, experiment), "chunk reply.vector")
    if _agrees_on_schema(privacy, experiment):
        masked = ", masked" if privacy.masks_uploads or masks_fit(experiment) else ""
        add(
            "Unless the server has a schema: the names of the site's columns and of the target's "
            f"classes, and each numeric column's count and sums{masked}.",
            "reply.outline reply.vector",
        )
        add(_describe_category_names(experiment), "reply.outline")
        add(
            "Unless the server has a schema, for each column: its kind, whether it has rarer "
            "categories than those sent, and whether it alone predicts the target almost "
            "perfectly. Of dates: whether the day comes first, and the sums of the years and hours"
            f"{masked}. The names of categories are sent by frequency, in sorted blocks of 20.",
            "reply.outline",
        )
    if privacy.masks_uploads or masks_fit(experiment) or masks_summaries(experiment):
        add(
            "Random public keys, and shares of the secrets from which the site's masks are made.",
            "reply.keys reply.shares reply.revealed",
        )
    add(
        "The site's name, process id and fedloom version, random identifiers for reconnecting, and "
        "the shapes and checksums of the model and of any data or schema from the server.",
        "hello shard_request ready.site ready.tensors ready.frozen_sha256 ready.partition_hash",
    )
    cause = "but not why" if privacy.adds_noise else "and the kind of failure"
    add(f"If the site's training fails: that it has failed, {cause}.", "reply.failure")
    reason = "one reason from a fixed list, such as a missing column, without any name or value"
    if privacy.adds_noise:
        reason = (
            "one reason from a fixed list, such as a spent budget. Of an error that may depend on "
            "its records, it says only that there was one"
        )
    add(f"If the site leaves early: {reason}.", "leave")
    return items


def _sums_of_exact_fit(experiment: Experiment, protection: str) -> list[SentItem]:
    """List what a site sends for a regression or boosted trees, for the privacy statement."""
    sums = (
        "the counts of each column's values in bins, the loss, and for each node of each tree the "
        "count and the sums of the loss's derivatives in each bin"
    )
    if experiment.is_regression:
        covered = "all sites" if hides_site_sums(experiment) else "the site"
        sums = (
            "the count, the sum of each term, the loss and its gradient. Also its Hessian and, for "
            "grouped rows, their number and the products of their gradients, but only if the rows "
            f"of {covered} are three times the parameters or more"
        )
    fields = "chunk reply.exchange reply.size reply.vector"
    items = [SentItem(f"For the fit, {protection}, sums over the site's rows: {sums}.", fields)]
    if experiment.fit.leave_site_out:
        description = (
            "The scores on all the site's rows of a model that never saw them, with the counts, "
            "sums and histograms of its predictions."
        )
        items.append(SentItem(description, "reply.evaluate"))
    return items


def _round_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1000) / 1000:,.3f}"


def _agrees_on_schema(privacy: Privacy, experiment: Experiment) -> bool:
    """Return whether the server may ask the sites about the columns of their own tables."""
    return privacy.sends_sums and experiment.data.dataset == PRIVATE and experiment.is_table


def _describe_description(privacy: Privacy, experiment: Experiment) -> str:
    """Return the privacy statement's line on the column statistics that `--describe` sends."""
    protection = (
        "masked" if hides_site_summaries(experiment) else "without counts of one to four rows"
    )
    line = f"For the description, each column's counts and sums by outcome, {protection}."
    if privacy.sends_metrics:
        line += (
            " Also, in the clear: which counts are zero or under five, and the counts, means and "
            "standard deviations that do not give those away."
        )
    return line


def _describe_category_names(experiment: Experiment) -> str:
    """Return the privacy statement's line on which category names a site sends."""
    if experiment.data.clients == 1:
        sent = "the names of each column's ten most frequent, since the run has a single site"
    else:
        sent = "a salted hash of each, and the names of those that another site has too"
    if categorical := experiment.table.categorical:
        sent += f"; and all names in the columns {sanitize(categorical)}"
    return (
        f"Unless the server has a schema, of the categories that five rows or more have: {sent}. "
        "No value of an identifier or group column is sent, even hashed."
    )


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
        "A site sends no update, score, class count or column sum that covers fewer than five "
        "rows. That is no guarantee: five rows may be one person's, and a score on all rows, such "
        "as an accuracy or a metric of the site's own code, may depend on a few of them."
    ]
    if experiment.is_table and (experiment.receives_scores or experiment.data.validation):
        lines.append("A histogram needs five rows in all, and one bin of it may hold fewer.")
    if hides_site_sums(experiment) and experiment.receives_scores:
        lines.append(
            "The server sees the total by class of all holdouts, even if that is under five rows. "
            "A site's own accuracy or deciding score can narrow down its part of that total."
        )
    if experiment.model.model == "trees":
        is_masked = masks_fit(experiment) or privacy.masks_uploads
        whose = "all sites together" if is_masked else "each site"
        lines.append(
            f"The server sees the trees' histograms of {whose}. A bin of a node may hold a single "
            "row. Its sums then show that row's target, and the node shows ranges of its other "
            "columns. The search for the bins finds a number exactly if ten rows or more share it."
        )
    if experiment.is_regression:
        lines.append(
            "The sums for a rare category or a rarely missing column depend on only those rows. "
            "Many gradients together can reveal as much as a Hessian."
        )
    if experiment.table.describe or experiment.table.time:
        lines.append(
            "Under masks the server sees the totals behind a description or a survival curve "
            "before it withholds the small ones. It does not store those."
        )
    return lines


def _limitations(privacy: Privacy, experiment: Experiment) -> list[str]:
    lines = []
    if not privacy.adds_noise:
        lines.append("The model may reveal what is in the data, and no epsilon limits that.")
    for mechanism in privacy.mechanisms:
        lines += mechanism.limitations
    if _agrees_on_schema(privacy, experiment) and experiment.data.clients > 1:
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
            lines.append("The schema, and the rows that it was made from, are not protected.")
        lines += [
            "The server's test set, and the scores and models that a site keeps, are not "
            "protected.",
            "Other runs on the same data are not counted. Each one adds to epsilon.",
            "The time that a site takes, and whether it fails, are not hidden.",
            "Attacks that use the rounding of floating-point noise are not prevented.",
        ]
    return [*lines, "A dishonest site can damage the model."]
