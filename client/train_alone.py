"""Comparing the global model with a model that one site trains alone, for `--compare-alone`.

The site scores both models on its held-out rows. Confidence intervals come from the jackknife,
which scores a model again with each group of rows left out in turn. The same groups are left out
for both models, so the difference between their scores gets an interval too (a paired interval).
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..common.data.shard import OnStep, Shard
from ..common.deciding_metric import DecidingMetric
from ..common.fits.method import Total, fit_alone
from ..common.intervals import JackknifeScores, jackknife_interval, metric_interval
from ..common.messages import CompareRequest, Comparison, ScoreInterval
from ..common.settings import RoundSettings
from ..common.statistics import Statistic
from ..common.strategies.fedavg import FedAvg, LocalRound
from ..common.tasks.data import ClientData
from ..common.updates.weights import Weights
from .trainer import Trainer

# In a run without a deciding metric, the first of these that the task has gives the verdict.
DEFAULT_METRICS = [DecidingMetric.parse(name) for name in ("accuracy", "mae", "loss")]


def train_alone(
    trainer: Trainer,
    initial_weights: Weights,
    request: CompareRequest,
    data: Shard,
    key: int,
    on_step: OnStep,
) -> None:
    """Train the trainer's model as FedAvg would if this client were the only one.

    The training starts from the run's initial weights, and has the run's number of rounds and its
    learning rates. `key` identifies the client when its random seeds are derived.
    """
    trainer = copy.copy(trainer)  # The copy shares the model, but gets its own strategy.
    trainer.strategy = FedAvg(trainer.experiment.strategy)
    model = trainer.model
    settings = trainer.experiment.training
    model.attributes.restore(b"")
    model.load_tensors(initial_weights)

    steps = settings.steps_in_round(data.num_batches(settings.batch_size))
    start = model.layout.flatten(initial_weights)
    local = LocalRound(start, {}, {}, settings, steps, device=trainer.device)
    schedule = RoundSettings.model_construct(
        lr_decay=request.lr_decay,
        lr_decay_every=max(request.lr_decay_every, 1),
        lr_horizon=request.lr_horizon,
    )

    def report_progress(rounds_done: int, share_of_round: float) -> None:
        on_step((rounds_done + share_of_round) / request.round)

    for round_number in range(1, request.round + 1):
        lr = settings.lr * schedule.lr_factor_in_round(round_number)
        local = replace(
            local,
            start=model.layout.flatten(model.weights()),
            settings=settings.model_copy(update={"lr": lr}),
            round=round_number,
            progress=partial(report_progress, round_number - 1),
        )
        trainer.train_locally(local, data, key, trainer.strategy.correction)
    model.attributes.restore(b"")  # The global model is scored with its initial attributes too.


def fit_on_own_rows(
    trainer: Trainer, initial_weights: Weights, data: ClientData, on_step: OnStep
) -> None:
    """Fit a regression or boosted trees on this site's rows only, and load the resulting model.

    The holdout is not used. No sum leaves the site, so no minimum number of rows applies.
    """
    own = ClientData(data.index, data.shard, validation=data.validation)

    def compute(statistic: Statistic) -> Total:
        on_step(0)
        return statistic.compute_at(own).numpy()

    method = trainer.task.build_method({data.index: "this site"})
    trainer.model.load_tensors(fit_alone(method, initial_weights, compute).weights)


def compare_scores(
    together: JackknifeScores,
    alone: JackknifeScores,
    samples: int,
    holdout_samples: int,
    deciding: DecidingMetric | None = None,
    holdout_groups: int | None = None,
    rows_by_class: Sequence[float] = (),
) -> Comparison:
    """Compare the global model's scores with those of a model trained only on one site's data.

    Returns both models' scores with confidence intervals, and the global model's gain.

    Args:
        together: The scores of the global model.
        alone: The scores of the model that the site has trained alone.
        samples: The size of the site's training set.
        holdout_samples: The size of the holdout on which both models were scored.
        deciding: The metric of the gain. If it has no value on the holdout, neither has the gain.
        holdout_groups: How many independent groups the holdout's samples form, if fewer.
        rows_by_class: For a table, each class's number of rows in the holdout.
    """

    def intervals(scores: JackknifeScores) -> dict[str, ScoreInterval]:
        return {
            metric: metric_interval(
                metric, values, holdout_groups or holdout_samples, rows_by_class
            )
            for metric, values in scores.items()
        }

    comparison = Comparison(
        samples=samples,
        holdout_samples=holdout_samples,
        together=intervals(together),
        alone=intervals(alone),
    )
    for metric in [deciding] if deciding else DEFAULT_METRICS:
        name = metric.name
        if name in together and name in alone:
            gains = metric.sign * np.subtract(together[name], alone[name])
            return replace(comparison, judged_by=name, gain=jackknife_interval(gains.tolist()))
    return comparison
