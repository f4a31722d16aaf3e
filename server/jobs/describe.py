"""The stage of a run that computes summary statistics of each column of the sites' tables.

A count from one to four could identify a person. The server must not learn such a count for any
site, not even by subtracting other numbers. So it makes three requests:

    1. The counts and sums of all sites added together, for all rows and for each value of the
       target column. Secure aggregation is used if possible.
    2. From each site, only whether each count is zero, from one to four, or larger.
    3. From each site, its statistics without the small counts, and without the numbers from
       which those could be worked out.

With the setting `secure_aggregation`, only the first request is made.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...common.description.summary import (
    CELLS,
    Summary,
    entries_to_withhold,
    entries_to_withhold_by_outcome,
    with_mean_and_sd,
)
from ...common.description.table import (
    ALL_SITES,
    FILE,
    described_columns,
    description_rows,
    outcomes,
)
from ...common.description.unusual_sites import unusual_sites
from ...common.events import EventBus
from ...common.federation import Federation
from ...common.job import Job, Row, RunState
from ...common.privacy.mechanisms import hides_site_summaries, privacy_of
from ...common.statistics.description import (
    CountClasses,
    PooledSummaries,
    SiteSummaries,
    decode_summaries,
    summaries_size,
)
from ...common.text import sanitize
from ..evaluation.result_tables import announce_table, result_tables
from .sums import AllSites

MAX_SITES = 100  # With more, only the pooled rows are described.


class DescribeJob(Job):
    """Computes summary statistics, such as counts and means, of each column of the sites' tables.

    They are computed for each site, for all sites together, and for each value of the target
    column. The result is saved as description.csv.
    """

    def __init__(self, sites: AllSites) -> None:
        """Set up the stage that collects summary statistics of the columns from `sites`.

        These sums may use secure aggregation even if the sums for fitting the model do not.
        """
        self._sites = sites
        context = sites.context
        assert context.task.spec.schema
        self._schema = context.task.spec.schema
        self._columns = described_columns(self._schema)

    def is_done(self, state: RunState) -> bool:
        """Return whether summary statistics of the run's current data have been computed."""
        described = state.results.get("description", {}).get("data")
        return bool(described == self._sites.context.data.partition_hash)

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Collect summary statistics of each table column from the sites, and store them."""
        sites = self._sites
        names = _distinct_names(await sites.names())
        experiment = self._sites.context.task.experiment
        groups = 1 + len(outcomes(self._schema))
        statistic = PooledSummaries(
            summaries_size(self._schema, groups), is_hidden=hides_site_summaries(experiment)
        )
        size, pooled = decode_summaries(await sites.sum(statistic, [*names]), self._schema, groups)
        shown = [
            with_mean_and_sd(column, summary, entries_to_withhold_by_outcome(summary))
            for column, summary in zip(self._columns, pooled, strict=True)
        ]
        outcome_sizes = self._outcome_sizes(shown[0])

        site_sizes: dict[str, int] = {}
        by_site = [summary[:0] for summary in shown]
        if privacy_of(experiment).sends_metrics and len(names) <= MAX_SITES:
            site_sizes, by_site = await self._ask_each_site(names, pooled)

        rows: list[Row] = []
        by_outcome: list[Row] = []
        warnings = []
        for column, total, each in zip(self._columns, shown, by_site, strict=True):
            sizes = {ALL_SITES: size} | site_sizes
            rows += description_rows(column, np.vstack([total[:1], each]), sizes)
            if outcome_sizes and column is not self._schema.target:
                by_outcome += description_rows(column, total[1:], outcome_sizes)
            for site, how in unusual_sites(column, each, np.array([*site_sizes.values()], float)):
                warnings.append(sanitize(f"At {list(site_sizes)[site]}, {column.name} {how}"))
        description = {
            "data": self._sites.context.data.partition_hash,
            "sites": {ALL_SITES: size} | site_sizes,
            "target": self._schema.target.name,
            "outcomes": outcome_sizes,
            "by_outcome": by_outcome,
            "warnings": warnings,
        }
        return replace(state, results=state.results | {FILE: rows, "description": description})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Print the columns' summary statistics, and warn of sites whose data differs sharply."""
        table = result_tables(state.results)["description"]
        announce_table(table, events, table.notes)

    def _outcome_sizes(self, target: Summary) -> dict[str, int]:
        """Return the number of rows for each value of the target column, such as each class.

        The result is empty if any of these counts is too small to be revealed.
        """
        names = outcomes(self._schema)
        counts = target[0, CELLS][: len(names)]
        if np.isnan(counts).any():
            return {}
        return {name: round(count) for name, count in zip(names, counts, strict=True)}

    async def _ask_each_site(
        self, names: Mapping[int, str], pooled: list[Summary]
    ) -> tuple[dict[str, int], list[Summary]]:
        """Ask each site for its number of rows and for the summary statistics of its columns.

        Each column's statistics are returned together, with one row for each site.
        """
        schema, sites = self._schema, self._sites
        size = summaries_size(schema)
        answers = await sites.each(CountClasses(size), [*names])
        classes = {shard: decode_summaries(answer, schema) for shard, answer in answers.items()}
        # Small sites come first, so that theirs are the counts that are withheld as complements.
        order = sorted(names, key=lambda shard: (classes[shard][0], names[shard]))
        masks = [
            entries_to_withhold(np.vstack([classes[shard][1][index] for shard in order]), total[0])
            for index, total in enumerate(pooled)
        ]
        shown = []
        for shard in names:
            withheld = np.concatenate([mask[order.index(shard)] for mask in masks])
            answer = await sites.each(SiteSummaries(size, withheld), [shard])
            shown.append(decode_summaries(answer[shard], schema)[1])
        sizes = {name: classes[shard][0] for shard, name in names.items()}
        return sizes, [np.vstack(summaries) for summaries in zip(*shown, strict=True)]


def _distinct_names(names: Mapping[int, str]) -> dict[int, str]:
    """Return a unique display name for each site, by shard number and in sorted order.

    If several sites have the same name, the shard number is added to it.
    """
    uses = Counter([ALL_SITES, *names.values()])
    distinct = {s: name if uses[name] == 1 else f"{name} (shard {s})" for s, name in names.items()}
    return dict(sorted(distinct.items(), key=lambda pair: pair[1]))
