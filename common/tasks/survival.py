"""The task of predicting the time to an event from a table's columns, by Cox regression."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ..inference.predictions import InferenceRequest, Predictions
from ..regression.cox import partial_likelihood_loss
from ..settings import Experiment
from ..survival.concordance import count_pairs
from ..tables.schema import MIN_ROWS_TO_SHARE
from .metrics import Metric
from .spec import TaskSpec
from .table import TableTask
from .table_metrics import TableMetrics
from .user_code import UserCode

PREDICTION_NOTE = (
    "A prediction is a log hazard: higher means an earlier event, and the exponential of the "
    "difference between two rows is their hazard ratio."
)


class SurvivalTask(TableTask):
    """Predicts each row's log hazard. A batch's targets are pairs of a time and an event."""

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        super().__init__(experiment, spec, code)
        if spec.schema:
            self.loss = partial_likelihood_loss
            self.pooled_metrics = SurvivalMetrics(spec.schema)
            self.metrics = self.pooled_metrics.metrics

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the settings name a column of times."""
        return experiment.table.time is not None

    @property
    def metric_names(self) -> list[str]:
        """Return the metrics of a survival model."""
        return ["loss", "concordance"]

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Predict the log hazard of each row of the table given to `fedloom predict`."""
        predictions = super().predict(model, request)
        return replace(predictions, notes=[*predictions.notes, PREDICTION_NOTE])


@dataclass(frozen=True)
class SurvivalMetrics(TableMetrics):
    """Computes the concordance index, at one site or over the pairs within each site."""

    @property
    def metrics(self) -> dict[str, Metric]:
        """Return the concordance index's function, by its name."""
        return {"concordance": _concordance}

    @property
    def size(self) -> int:
        """Return how many counts a site sends for the concordance index over all sites."""
        return 4

    def tally(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """Return four counts from which the server scores a survival model over all sites.

        They are a site's rows without an event, its rows with an event, its pairs of rows whose
        events the model puts in the right order, and its pairs whose order is known. A site with
        fewer than five rows returns [].
        """
        if len(targets) < MIN_ROWS_TO_SHARE:
            return []
        events = float(targets[:, 1].sum())
        return [len(targets) - events, events, *count_pairs(outputs[:, 0].numpy(), targets.numpy())]

    def rows_by_class(self, tally: Sequence[float]) -> Sequence[float]:
        """Return the numbers of censored rows and of events, from the result of `tally`."""
        return tally[:2]

    def pooled(self, total: Sequence[float]) -> dict[str, float]:
        """Return the concordance index of the sites' summed pairs, if there are any."""
        _, _, concordant, comparable = total
        return {"concordance": concordant / comparable} if comparable > 0 else {}


def _concordance(outputs: Tensor, targets: Tensor) -> float:
    """Return the concordance index. Raise ValueError if no pair of rows is comparable."""
    concordant, comparable = count_pairs(outputs[:, 0].numpy(), targets.numpy())
    if not comparable:
        raise ValueError("no row has an event while another is at risk")
    return concordant / comparable
