"""The stage that follows a Cox regression, which models the time until an event such as death.

It computes the survival curve, which is the share of patients with no event yet at each time. It
also computes the concordance index, which says how well the model ranks patients by risk.
"""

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
    """Computes the survival curve and the concordance index after a Cox regression.

    A Cox regression models the time until an event, such as a patient's death. The survival curve
    is the share of patients with no event yet at each time, and is saved as survival.csv. The
    concordance index is the share of pairs of patients in which the model gives the higher risk to
    the one whose event came first. Both are computed from counts that are summed over the sites.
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
        """Compute the survival curve and the concordance index from counts summed over the sites.

        The curve is the share of patients who have not yet had the event, such as death, at each
        time. Sites count their events at many candidate times. The curve uses only some of those
        times, so that it reveals no single patient. The concordance index says how often the model
        correctly predicts which of two patients has the event first.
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
                f"The curve is of {pluralize(patients, 'row')} with {events}. Each line has the "
                "number at risk at the start of its interval, and the survival at its end."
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
