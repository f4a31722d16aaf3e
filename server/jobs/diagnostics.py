"""The job that measures a trained table model's calibration and the importance of its columns."""

from dataclasses import replace
from functools import partial

from ...common.events import EventBus
from ...common.federation import Federation
from ...common.fits.method import Total
from ...common.job import GlobalState, Job, RunState
from ...common.messages import EvaluateResponse
from ...common.privacy.mechanisms import hides_site_sums
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE
from ...common.statistics.diagnostics import Diagnostics, Rows
from ...common.statistics.model_scores import LoadedModel
from ...common.text import format_list, sanitize
from ...common.updates.weights import load_weights
from ..evaluation.scores import last_scored_row
from .training import TrainingJob
from .validation import StatisticWithGlobalModel

MAX_COLUMNS_NAMED = 5


class DiagnosticsJob(Job):
    """Measures a tabular model's calibration and the importance of each input column.

    It uses the server's test set, or else sums over the sites. The results are saved as
    calibration.csv and importance.csv.
    """

    def __init__(self, training: TrainingJob) -> None:
        self._training = training
        self._context = training.context
        experiment = training.experiment
        schema = self._context.task.spec.schema
        assert schema, "only a table has columns"
        self._schema = schema
        part = "holdout" if experiment.data.holdout else "validation"
        if self._context.evaluator.has_test_set:
            part = "test"
        self._statistic = Diagnostics(part, len(schema.columns), experiment.schedule.seed)

    def is_done(self, state: RunState) -> bool:
        """Return whether calibration and column importance are known for the current model."""
        return bool(state.results.get("diagnostics", {}).get("round", 0) == state.model.round)

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Measure the global model's calibration and the importance of each input column.

        If too few sites answer, the results are empty.
        """
        context = self._context
        model = state.model
        total: Total | None
        if self._statistic.part == "test":
            total = await context.client_manager.compute(partial(self._sum_on_test_set, model))
        else:
            await federation.wait_for_clients()
            # Masks do not hide a sum of one part.
            has_parts = last_scored_row(state.metrics).get("holdout_clients") != 1
            is_hidden = has_parts and hides_site_sums(self._training.experiment)
            sums = replace(self._statistic, is_hidden=is_hidden)
            statistic = StatisticWithGlobalModel(sums, context.components, model)
            total = await self._training.sum_over_clients(federation, model.round, statistic)
        calibration, importance = (
            ([], []) if total is None else self._statistic.read(total, self._schema)
        )
        rows = 0 if total is None else self._statistic.count_rows(total)
        is_useful, note = self._judge_calibration(calibration, rows)
        results = {
            "diagnostics": {
                "round": model.round,
                "source": self._statistic.part,
                "rows": rows,
                "note": note,
            },
            "calibration.csv": calibration if is_useful else [],
            "importance.csv": importance,
        }
        return replace(state, results=state.results | results)

    async def report(self, state: RunState, events: EventBus) -> None:
        """Print the model's most important columns, and any note on an incomplete calibration."""
        if note := state.results["diagnostics"]["note"]:
            events.emit("importance", note)
        rows = state.results["importance.csv"]
        if names := [row["column"] for row in rows if row["importance"] > 0][:MAX_COLUMNS_NAMED]:
            text = f"The most important columns: {format_list(names)}. See importance.csv."
            events.emit("importance", sanitize(text, 2000))

    def _judge_calibration(self, points: Rows, rows: int) -> tuple[bool, str]:
        """Return whether a calibration curve covers enough data to show, and a note for the user.

        The curve's `points` compare predicted probabilities with how often the outcome occurred.
        Sites with very few rows of a class are left out of it, so it may cover fewer than all
        `rows`. The note says what is missing, and is "" if nothing is.
        """
        if self._statistic.part == "test" or self._schema.time:
            return True, ""
        few = f"a class has fewer than {MIN_ROWS_TO_SHARE} rows"
        covered = sum(point["rows"] for point in points)
        coverage = f"{covered:,} of {rows:,} rows, without the sites at which {few}"
        if 2 * covered < rows:
            return False, f"There is no calibration: it would cover only {coverage}."
        events = round(sum(point["rows"] * point["observed"] for point in points))
        is_binary = len(self._schema.classes) == 2
        if points and is_binary and min(events, covered - events) < MIN_ROWS_TO_SHARE:
            return False, f"There is no calibration: {few} among those that it would cover."
        return True, f"The calibration covers {coverage}." if covered < rows else ""

    def _sum_on_test_set(self, state: GlobalState) -> Total:
        evaluator, test = self._context.evaluator, self._context.data.test
        assert test
        load_weights(evaluator.model, state.weights)
        model = LoadedModel(evaluator.model, evaluator.device, lambda data: EvaluateResponse())
        return self._statistic.compute_on(test, model, is_site=False).numpy()
