"""The job that measures a trained table model's calibration and the importance of its columns."""

from dataclasses import replace
from functools import partial

from ...common.events import EventBus
from ...common.federation import Federation
from ...common.fits.method import Total
from ...common.job import GlobalState, Job, RunState
from ...common.messages import EvaluateResponse
from ...common.statistics.diagnostics import Diagnostics
from ...common.statistics.model_scores import LoadedModel
from ...common.text import format_list, sanitize
from ...common.updates.weights import load_weights
from .training import TrainingJob
from .validation import WithModel

MAX_COLUMNS_NAMED = 5


class DiagnosticsJob(Job):
    """Writes calibration.csv and importance.csv, from the test set or else from the sites' sums."""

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
        """Return whether the current global model has been measured."""
        return bool(state.results.get("diagnostics", {}).get("round", 0) == state.model.round)

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Measure the global model. If too few sites answer, the results are empty."""
        context = self._context
        model = state.model
        total: Total | None
        if self._statistic.part == "test":
            total = await context.client_manager.compute(partial(self._sum_on_test_set, model))
        else:
            await federation.wait_for_clients()
            statistic = WithModel(self._statistic, context.components, model)
            total = await self._training.sum_over_clients(federation, model.round, statistic)
        calibration, importance = (
            ([], []) if total is None else self._statistic.read(total, self._schema)
        )
        results = {
            "diagnostics": {"round": model.round, "source": self._statistic.part},
            "calibration.csv": calibration,
            "importance.csv": importance,
        }
        return replace(state, results=state.results | results)

    async def report(self, state: RunState, events: EventBus) -> None:
        """Name the columns on which the model relies most."""
        rows = state.results["importance.csv"]
        if names := [row["column"] for row in rows if row["importance"] > 0][:MAX_COLUMNS_NAMED]:
            text = f"The most important columns: {format_list(names)}. See importance.csv."
            events.emit("importance", sanitize(text, 2000))

    def _sum_on_test_set(self, state: GlobalState) -> Total:
        evaluator, test = self._context.evaluator, self._context.data.test
        assert test
        load_weights(evaluator.model, state.weights)
        model = LoadedModel(evaluator.model, evaluator.device, lambda data: EvaluateResponse())
        return self._statistic.compute_on(test, model, is_site=False).numpy()
