"""The metric that decides which of two models is better, such as the accuracy or the AUC.

It picks the best round, ends a run under `--patience`, gives a site's verdict on training alone,
and ranks the runs of a sweep. The server, the sites and the reports all get it from
`deciding_metric`.
"""

from collections.abc import Collection
from dataclasses import dataclass

from .errors import InputError
from .metric_info import metric_info
from .settings import Experiment
from .tables.schema import Schema
from .text import format_list


@dataclass(frozen=True)
class DecidingMetric:
    """The name of a metric, such as "auc", and the direction in which it improves."""

    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str) -> "DecidingMetric":
        """Parse a value of the setting `metric`, such as "auc" or "fid:min"."""
        name, _, direction = text.partition(":")
        known = metric_info(name).higher_is_better
        return cls(name, direction == "max" if known is None else known)

    @property
    def sign(self) -> int:
        """Return the factor, 1 or -1, that makes a better value of the metric the larger one."""
        return 1 if self.higher_is_better else -1


def deciding_metric(experiment: Experiment, schema: Schema | None) -> DecidingMetric | None:
    """Return the metric that decides which of two models is better.

    It is the one that `--metric` names, if any. Otherwise, a table with two classes uses the AUC,
    one with more uses the balanced accuracy, and a survival model uses the concordance. Plain
    accuracy is avoided for tables, since a model that never predicts a rare class scores high.

    In all other cases the result is None. Then the accuracy decides, or the prediction error if the
    model has no accuracy.
    """
    if text := experiment.schedule.metric:
        return DecidingMetric.parse(text)
    if schema and schema.time:
        return DecidingMetric.parse("concordance")
    if schema and schema.classes and experiment.data.defaults_version > 1:
        return DecidingMetric.parse("auc" if len(schema.classes) == 2 else "balanced_accuracy")
    return None


def check_metric(experiment: Experiment, computed: Collection[str] | None) -> None:
    """Raise InputError if `--metric` names a metric that the run lacks, or has a wrong direction.

    `computed` holds the names of the run's metrics, or is None while they are not known.
    """
    if not (text := experiment.schedule.metric):
        return
    name, _, direction = text.partition(":")
    if computed is not None and name not in computed:
        raise InputError(
            f"metric is {name}, which this run does not compute. Choose from "
            f"{format_list(list(computed), 40)}."
        )
    known = metric_info(name).higher_is_better
    if known is None:
        if not direction:
            raise InputError(
                f"metric is {name}, whose direction is unknown. Write {name}:max if higher is "
                f"better, or {name}:min if lower is."
            )
    elif direction and known != (direction == "max"):
        better = "higher" if known else "lower"
        raise InputError(f"metric is {text}, but a {better} {name} is better. Write {name}.")
