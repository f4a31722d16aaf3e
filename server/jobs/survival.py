"""The job after a Cox regression, which computes its concordance index and the survival curve."""

from dataclasses import replace

from ...common.events import EventBus
from ...common.federation import Federation
from ...common.job import Job, Row, RunState
from ...common.privacy.mechanisms import hides_site_summaries
from ...common.statistics import fixed_point
from ...common.statistics.survival import (
    CensoredExposure,
    ConcordantPairs,
    EventCounts,
    NegativeTimes,
    SurvivalStatistic,
)
from ...common.survival.kaplan_meier import (
    FILE,
    Floats,
    candidate_times,
    choose_grid,
    survival_rows,
)
from ...common.tables.feature_encoding import describe_negative_times
from ...common.tables.schema import MIN_ROWS_TO_SHARE
from ...common.text import pluralize
from ..evaluation.result_tables import announce_table, result_tables
from .sums import AllSites


class SurvivalJob(Job):
    """Computes a Cox model's concordance index and the survival curve, from sums over the sites.

    The sites count their concordant pairs, and their events on a grid of times. The curve is saved
    as survival.csv.
    """

    def __init__(self, sites: AllSites) -> None:
        """Set up the stage that collects the counts for a survival curve from `sites`.

        These sums may use secure aggregation even if the sums for fitting the model do not.
        """
        self._sites = sites
        context = sites.context
        schema = context.task.spec.schema
        assert schema and schema.time
        self._time = schema.time
        self._is_hidden = hides_site_summaries(context.task.experiment)

    def is_done(self, state: RunState) -> bool:
        """Return whether the run has its survival curve."""
        return "survival" in state.results

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Compute the survival curve from the sites' summed counts of events over time.

        The counts are asked for at many candidate times, from which the curve's times are chosen.
        """
        sites = self._sites

        async def total(statistic: SurvivalStatistic) -> Floats:
            return fixed_point.decode_with_nan(await sites.sum(statistic, sites.shards))

        weights = state.model.weights["output.weight"][0].double().numpy()
        concordant, comparable = await total(ConcordantPairs(2, self._is_hidden, weights))
        times = candidate_times(self._time)
        counts = (await total(EventCounts(2 * len(times) + 2, self._is_hidden))).reshape(-1, 2)
        *grid, end = choose_grid(counts)
        rows: list[Row] = []
        if len(grid) > 1:
            exposure = await total(CensoredExposure(len(grid) - 1, self._is_hidden, grid))
            rows = survival_rows(times[grid], counts[[*grid, end]], exposure)

        patients = int(counts[end].sum())
        notes = []
        if rows:
            events = pluralize(int(counts[end, 0]), "event")
            notes.append(
                f"The curve is of {pluralize(patients, 'row')} with {events}. Each line counts "
                "those at risk after the time above it, and their events up to its own time."
            )
        else:
            notes.append("There is no curve, since no grid of times would hide single patients.")
        if patients < state.results["fit"]["rows"]:
            notes.append(
                "The curve and the concordance index leave out the sites that have fewer than five "
                "events or censored rows, since no masks hide their counts in this run."
            )
        concordance = float(concordant / comparable) if comparable and rows else None
        if concordance is not None:
            notes.append(
                f"The concordance index on these rows, within sites, is {concordance:.4f}."
            )
        warnings = []
        negative = int((await total(NegativeTimes(1, self._is_hidden)))[0])
        if negative >= MIN_ROWS_TO_SHARE:
            warnings.append(describe_negative_times(self._time.name, negative))
        survival = {
            "warnings": warnings,
            "time": self._time.name,
            "concordance": concordance,
            "remaining": patients - int(counts[grid[-1]].sum()) if rows else None,
            "notes": notes,
        }
        return replace(state, results=state.results | {FILE: rows, "survival": survival})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Print the survival curve as a table, and the concordance index."""
        table = result_tables(state.results)["survival"]
        announce_table(table, events, table.notes)
