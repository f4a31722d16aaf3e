"""Is this site better off together? It trains a model of its own, and scores both on its holdout.

The intervals are the grouped jackknife's: the holdout is scored again without each tenth in turn.
That takes any metric, even a user's own, and pairs the two models on the same rows.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..common.comparison import PERCENT_METRICS
from ..common.data.shard import OnStep, Shard
from ..common.messages import CompareRequest, Comparison, ScoreInterval
from ..common.settings import RoundSettings
from ..common.strategies.fedavg import FedAvg, LocalRound
from ..common.updates.weights import Weights
from .trainer import Trainer

GROUPS, Z = 10, 1.959964
JUDGES = {"accuracy": 1, "mae": -1, "loss": -1}  # the first that it has, and whether more is better

Scores = dict[str, list[float]]  # on the whole holdout, and then without each group


def train_alone(
    trainer: Trainer,
    start: Weights,
    request: CompareRequest,
    data: Shard,
    key: int,
    on_step: OnStep,
) -> None:
    """As in a federation of one: from the same weights, for as many rounds, at the same rates."""
    trainer, model, usual = copy.copy(trainer), trainer.model, trainer.experiment.training
    trainer.strategy = FedAvg(trainer.experiment.strategy)
    model.attributes.restore(b"")
    model.put(start)
    steps = usual.local_epochs * data.steps(usual.batch_size)
    local = LocalRound(model.layout.flatten(start), {}, {}, usual, steps, device=trainer.device)
    schedule = RoundSettings.model_construct(
        lr_decay=request.lr_decay,
        lr_decay_every=max(request.lr_decay_every, 1),
        lr_horizon=request.lr_horizon,
    )
    for done in range(request.round):
        lr = usual.lr * schedule.decay_in(done + 1)
        local = replace(
            local,
            start=model.layout.flatten(model.weights()),
            settings=usual.model_copy(update={"lr": lr}),
            round=done + 1,
            progress=partial(_report, on_step, done, request.round),
        )
        trainer.train_locally(local, data, key, trainer.strategy.correction)
    model.attributes.restore(b"")  # as the global model is scored


def _report(on_step: OnStep, done: int, rounds: int, share: float) -> None:
    on_step((done + share) / rounds)


def resampled(score: Callable[[Shard], dict[str, float]], holdout: Shard) -> Scores:
    """A holdout's rows are in random order already."""
    places, groups = np.arange(len(holdout)), min(GROUPS, len(holdout))
    parts = (holdout.part(places[places % groups != n]) for n in range(groups * (groups > 1)))
    whole, *rest = map(score, (holdout, *parts))
    return {name: [each.get(name, math.nan) for each in (whole, *rest)] for name in whole}


def compared(together: Scores, alone: Scores, samples: int, held: int) -> Comparison:
    result = Comparison(
        samples=samples,
        holdout_samples=held,
        together={name: _interval(name, values, held) for name, values in together.items()},
        alone={name: _interval(name, values, held) for name, values in alone.items()},
    )
    if name := next((name for name in JUDGES if name in together and name in alone), ""):
        gains = JUDGES[name] * np.subtract(together[name], alone[name])
        result = replace(result, judged_by=name, gain=_interval("", gains.tolist(), held))
    return result


def _interval(name: str, values: list[float], held: int) -> ScoreInterval:
    from scipy.special import stdtrit

    value, *rest = values
    spread = math.nan
    if len(rest) > 1 and all(map(math.isfinite, rest)):
        spread = stdtrit(len(rest) - 1, 0.975) * math.sqrt((len(rest) - 1) * np.var(rest))
    low, high = value - spread, value + spread
    if name in (*PERCENT_METRICS, "auc") and 0 <= value <= 1:
        # Wilson's is the right one for accuracy. For the others it is a floor: the jackknife sees
        # no doubt in a perfect score on ten rows.
        centre = (value + Z**2 / (2 * held)) / (1 + Z**2 / held)
        half = Z * math.sqrt(value * (1 - value) / held + (Z / (2 * held)) ** 2) / (1 + Z**2 / held)
        if name == "accuracy":
            low = high = value
        elif math.isnan(spread):
            low, high = 0, 1
        low, high = max(min(low, centre - half), 0), min(max(high, centre + half), 1)
    elif name in ("mae", "rmse", "loss") and value >= 0:
        low = max(low, 0)
    elif name == "r2":
        high = min(high, 1)
    return ScoreInterval(float(value), float(low), float(high))
