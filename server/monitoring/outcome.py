"""Determine from a run's metrics and events how it has ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from ...common.deciding_metric import deciding_metric
from ...common.job import Row
from ...common.settings import Experiment
from ...common.tables.schema import Schema
from ..coordination.participation_record import STOP_REASONS, ParticipationRecord
from ..evaluation.scores import (
    early_stop_reason,
)


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended, and after which round. A run that is still going counts as interrupted."""

    kind: Literal["finished", "stopped early", "interrupted", "failed"]
    round: int  # The last complete round.
    # Why it stopped early, as in "at the target accuracy", its error, or what interrupted it.
    cause: str = ""
    is_running: bool = False

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        rows: Sequence[Row],
        events: ParticipationRecord,
        schema: Schema | None = None,
        *,
        has_stages_left: bool = False,
    ) -> Self:
        """Determine whether a run finished, stopped early, failed or was interrupted.

        The metrics take precedence over the event log, which may be missing or lag behind. A run
        `has_stages_left` until those after its last round, such as --compare-alone, are done.
        """
        # A run on a table is first stored when its sites agree on the schema, before round 0.
        done = rows[-1]["round"] if rows else 0
        if not has_stages_left:
            is_last = done >= experiment.schedule.rounds and not experiment.is_regression
            if is_last or (rows and rows[-1].get("fit_done")):
                return cls("finished", done)
            metric = deciding_metric(experiment, schema)
            if reason := early_stop_reason(experiment.schedule, rows, metric):
                return cls("stopped early", done, reason)
            if events.budget_spent:
                return cls("stopped early", done, STOP_REASONS["budget"])
            if events.stop_reason and events.error is None:
                return cls("stopped early", done, events.stop_reason)
        if events.error is not None:
            return cls("failed", done, events.error)
        return cls("interrupted", done, events.interrupted_by)

    @property
    def is_complete(self) -> bool:
        """Return whether the run ended as planned, so that its final scores are a result."""
        return self.kind in ("finished", "stopped early")
