"""The complete list of what a site sends to the server, for the privacy statement.

The list is made from the same attributes by which a client decides what to send. It has only the
items that apply to the run, and is written for a reader who is not a statistician.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..privacy.mechanisms import (
    has_diagnostics,
    hides_site_classes,
    hides_site_summaries,
    hides_site_sums,
    masks_fit,
    masks_summaries,
    privacy_of,
)
from ..settings import PRIVATE, Experiment
from ..text import sanitize

if TYPE_CHECKING:
    from ..tables.schema import Schema


@dataclass(frozen=True)
class RunFacts:
    """What decides which items a site sends, apart from the settings that every site receives.

    With the defaults, no item is left out of the list.

    Attributes:
        schema: The table's columns, once they are known.
        has_sites: Whether the server has each site's data, but the sites withhold what real ones
            would.
        has_given_schema: Whether the server was given the schema, and so does not ask for columns.
        has_test_set: Whether the server has test data of its own.
        skips_comparison: Whether the run is without `compare_alone`.
    """

    schema: "Schema | None" = None
    has_sites: bool = False
    has_given_schema: bool = False
    has_test_set: bool = False
    skips_comparison: bool = False


class SentItem(NamedTuple):
    """One kind of information that a site sends to the server."""

    description: str
    # The fields of a ClientMessage that carry it, with spaces between them. A test checks that a
    # site's traffic has no other fields.
    fields: str


def sent_items(experiment: Experiment, facts: RunFacts) -> list[SentItem]:
    """Return everything that a site sends to the server in a run."""
    return [
        *(_exact_fit(experiment) if experiment.fit.is_exact else _updates(experiment)),
        *_sizes(experiment),
        *_scores(experiment, facts),
        *_summaries(experiment),
        *_columns(experiment, facts),
        *_housekeeping(experiment),
    ]


def agrees_on_schema(experiment: Experiment, facts: RunFacts) -> bool:
    """Return whether the server asks the sites about the columns of their own tables."""
    has_own_tables = experiment.data.dataset == PRIVATE and experiment.is_table
    return has_own_tables and privacy_of(experiment).sends_sums and not facts.has_given_schema


def sends_categories(experiment: Experiment, facts: RunFacts) -> bool:
    """Return whether the server may ask the sites for the categories of their input columns."""
    schema = facts.schema
    # A column may have been left out because of what the sites said about its categories.
    may_have_categories = (
        not schema
        or bool(schema.left_out)
        or any(column.kind == "category" and not column.date for column in schema.columns)
    )
    return may_have_categories and agrees_on_schema(experiment, facts)


def _masked_suffix(experiment: Experiment) -> str:
    """Return ", masked" if the sums that a site sends in this run are masked, or else ""."""
    return ", masked" if privacy_of(experiment).masks_uploads or masks_fit(experiment) else ""


def _masked_at_real_sites(experiment: Experiment) -> str:
    """Return the phrase that says whether secure aggregation masks the sites' statistics.

    Sites mask their counts and sums if they have private data or the run uses secure aggregation.
    They do not if the server has the same data, as in a simulation.
    """
    if experiment.data.dataset == PRIVATE or privacy_of(experiment).masks_uploads:
        return "masked"
    return "masked only if the server lacks the data"


def _updates(experiment: Experiment) -> list[SentItem]:
    """List what a site sends in a round of training by gradient descent."""
    privacy = privacy_of(experiment)
    protections = [each.update_protection for each in privacy.mechanisms if each.update_protection]
    protection = ", and then ".join(protections) or "without noise or masks"
    items = [
        SentItem(
            f"The site's update to the model in each of its rounds, {protection}.",
            "chunk reply.exchange reply.size reply.train.is_stateless reply.train.lost_state",
        )
    ]
    if privacy.sends_metrics:
        text = "The site's training loss, and any other training metrics."
        items.append(SentItem(text, "reply.train.loss reply.train.metrics"))
    elif privacy.sends_sums:
        items.append(SentItem("The site's training loss, masked.", "chunk"))
    return items


def _exact_fit(experiment: Experiment) -> list[SentItem]:
    """List what a site sends for a regression or boosted trees."""
    sums = (
        "the number of rows in each range of each column, the loss, and histograms for each "
        "branch of each tree. These give the number of rows and the sums of the model's errors "
        "and weights in each range"
    )
    if experiment.is_regression:
        covered = "all sites together have" if hides_site_sums(experiment) else "the site has"
        sums = (
            "the number of rows and of the subjects that they are about, each numeric column's "
            "sum, the number of rows in each category and with each missing value, and the loss. "
            "In each step, also each column's sum weighted by the model's errors (the gradient). "
            f"If {covered} three rows or more for each estimate, also weighted sums of the "
            "products of each pair of columns (such as the Hessian), for the confidence intervals"
        )
    protection = _masked_suffix(experiment) or ", without noise or masks"
    fields = "chunk reply.exchange reply.size reply.vector"
    text = f"For the fit{protection}, sums over the site's rows: {sums}."
    if experiment.fit.site_effect and _masked_suffix(experiment):
        text = (
            f"For the fit, masked only in part, sums over the site's rows: {sums}. Because of "
            "--site-effect, the server can work out this site's own column sums and counts."
        )
    items = [SentItem(text, fields)]
    if experiment.fit.leave_site_out:
        text = (
            "The scores on all the site's rows of a model that never saw them, with the counts, "
            "sums and histograms of its predictions."
        )
        items.append(SentItem(text, "reply.evaluate"))
    return items


def _sizes(experiment: Experiment) -> list[SentItem]:
    """List what a site says about the amount of its data."""
    privacy = privacy_of(experiment)
    has_private_data = experiment.data.dataset == PRIVATE
    items = []
    if privacy.sends_size or not has_private_data:
        text = f"The site's number of {privacy.unit}s, and the progress of its work."
        items.append(SentItem(text, "ready.samples reply.train.samples progress.done"))
    if privacy.sends_sums and experiment.model.chat:
        text = (
            "The number of tokens in the answers that the site trains on, and in any that it sends "
            "a score of."
        )
        items.append(SentItem(text, "ready.tokens"))
    if privacy.sends_metrics and has_private_data:
        text = "A salted hash of all the site's data, to notice if the same data joins twice."
        items.append(SentItem(text, "ready.data_hash"))
        text = "How the site numbers the classes, if the outcome has any."
        if not hides_site_classes(experiment):
            text += " Also its number of records in each class, unless a class has one to four."
        items.append(SentItem(text, "ready.class_counts ready.numbering"))
    return items


def _scores(experiment: Experiment, facts: RunFacts) -> list[SentItem]:
    """List what a site sends about the quality of the model's predictions."""
    masked = _masked_suffix(experiment)
    items = []
    if experiment.receives_scores:
        items.append(_holdout_scores(experiment, facts))
        if not facts.skips_comparison:
            text = (
                "For the comparison with training alone: the size of the holdout, and the scores "
                "on it of the shared model and of a model that the site trains alone."
            )
            items.append(SentItem(text, "reply.comparison"))
    if experiment.data.validation:
        tally = ", with counts and histograms of predictions" if experiment.is_table else ""
        text = (
            f"The size of the site's validation set and the scores on it{tally}{masked}. This set "
            f"is about {experiment.data.validation:.0%} of the training records. fedloom uses it "
            "to tune the model, for example to choose the threshold for a rare outcome."
        )
        items.append(SentItem(text, "reply.vector"))
    if has_diagnostics(experiment) and not facts.has_test_set:
        text = (
            f"At the end{masked}: the sums of predictions and of outcomes in groups of five rows "
            "or more, to check how well they agree, and the rise in the loss when each column is "
            "shuffled, to rank the columns."
        )
        items.append(SentItem(text, "reply.vector"))
    return items


def _holdout_scores(experiment: Experiment, facts: RunFacts) -> SentItem:
    """Return the item for the scores that a site sends on its holdout."""
    withholds = experiment.data.dataset == PRIVATE or facts.has_sites
    text = "The size of the site's holdout and the scores on it."
    if withholds:
        text = (
            "The size of the site's holdout and, only if it has five rows or more, the scores on "
            "it."
        )
    if experiment.is_table:
        text += " Also the counts, sums and histograms of predictions behind those scores."
        has_classes = not facts.schema or facts.schema.classes
        if has_classes and hides_site_sums(experiment):
            text += (
                f" Those by class are {_masked_at_real_sites(experiment)}, and a score that needs "
                "them is sent only if it decides a comparison."
            )
        elif has_classes and withholds:
            text += (
                " If a class has one to four of those rows, the site withholds them, and every "
                "score except the accuracy and the loss."
            )
    return SentItem(text, "reply.evaluate")


def _summaries(experiment: Experiment) -> list[SentItem]:
    """List what a site sends for the survival curve and for the description of the cohort."""
    masked = _masked_at_real_sites(experiment) if hides_site_summaries(experiment) else ""
    items = []
    if experiment.table.time:
        protection = masked or "each of five rows or more"
        text = (
            "For the survival curve, the counts of rows that end with and without an event in "
            f"each period, and the summed follow-up time of the latter, {protection}. Also the "
            "number of pairs of rows that the model ranks correctly, and of negative times. No "
            "row's time is sent, not even the first or the last."
        )
        items.append(SentItem(text, "chunk reply.vector"))
    if experiment.table.describe:
        protection = masked or "without counts of one to four rows"
        text = f"For the description, each column's counts and sums by outcome, {protection}."
        if privacy_of(experiment).sends_metrics:
            text += (
                " Also, without masks: the site's own counts of each outcome, category and missing "
                "value, and its means and standard deviations. For a count of one to four, the "
                "description says only that it is small, and omits the figures that would give it "
                "away."
            )
        items.append(SentItem(text, "chunk reply.vector"))
    return items


def _columns(experiment: Experiment, facts: RunFacts) -> list[SentItem]:
    """List what a site sends so that the sites can agree on their tables' columns."""
    if not agrees_on_schema(experiment, facts):
        return []
    text = (
        "The names of the site's columns and of the outcome's classes. For each column: its kind "
        "and format, whether it has categories of fewer than five rows, and whether it alone "
        "predicts the outcome almost perfectly."
    )
    items = [SentItem(text, "reply.outline")]
    schema = facts.schema
    if not schema or any(column.kind == "number" or column.date for column in schema.all_columns):
        masked = _masked_suffix(experiment)
        text = f"For each numeric column: the number of values, their sum and their spread{masked}."
        if not masked:
            text += " This shows how many values are missing, even if only one is."
        if not schema or any(column.date for column in schema.columns):
            text += " The years and hours of dates count as numeric columns."
        items.append(SentItem(text, "reply.vector"))
    if sends_categories(experiment, facts):
        sent = "a salted hash of each, and the names of those that another site has too"
        if experiment.data.clients == 1:
            sent = "the names of each column's ten most frequent, since the run has a single site"
        if categorical := experiment.table.categorical:
            sent += f"; and all names in the columns {sanitize(categorical)}"
        text = (
            f"Of the categories that five rows or more have: {sent}. In a column with over 20 "
            "categories, their order shows roughly how frequent they are."
        )
        items.append(SentItem(text, "reply.outline"))
    return items


def _housekeeping(experiment: Experiment) -> list[SentItem]:
    """List what a site sends to set up masks, to stay connected and to report a failure."""
    privacy = privacy_of(experiment)
    items = []
    if privacy.masks_uploads or masks_fit(experiment) or masks_summaries(experiment):
        text = "Random keys, and parts of the secrets from which the masks are made."
        items.append(SentItem(text, "reply.keys reply.shares reply.revealed"))
    text = (
        "The site's name, process id and fedloom version, random identifiers for reconnecting, and "
        "the sizes and checksums of the model and of anything else that the server has sent."
    )
    fields = "hello shard_request ready.site ready.tensors ready.frozen_sha256 ready.partition_hash"
    items.append(SentItem(text, fields))
    cause = "but not why" if privacy.adds_noise else "and the kind of failure"
    text = f"If the site's training fails: that it has failed, {cause}."
    items.append(SentItem(text, "reply.failure"))
    reason = "such as a missing column, without any name or value"
    if privacy.adds_noise:
        reason = (
            "such as a spent budget. Of an error that may depend on its records, it says only "
            "that there was one"
        )
    text = f"If the site leaves early: one reason from a fixed list, {reason}."
    return [*items, SentItem(text, "leave")]
