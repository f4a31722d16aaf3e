"""All that trainer and evaluator know about what is learnt: a model, a loss and scores."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import seeds
from ..data.catalog import OnProgress
from ..data.shard import Batch, Shard
from ..device import GENERATORS
from ..errors import InputError, Refused
from ..models.outputs import named
from ..models.shapes import give_shapes
from ..pretrained.base import Tuning
from ..pretrained.classifier import Classifier
from ..pretrained.features import FeatureShard
from ..settings import TrainingSettings
from ..strategies.fedavg import LocalRound
from .figures import Means, numbers_in, returned
from .forward import Answer, forward
from .objective import Loss, Objective
from .scoring import Hits, Losses, Metric, Whole, in_lanes
from .sgd import Optimizer, optimizer_for
from .table_scores import TableScores
from .watching import watching

EVALUATION_BATCH = 128

Figures = dict[str, Any]  # "loss", and whatever else a batch tells
TrainingStep = Callable[[nn.Module, Any], Tensor | Mapping[str, Any] | None]
Fit = Callable[[nn.Module, Any, LocalRound], Mapping[str, Any] | None]
Evaluate = Callable[[nn.Module, Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    loss: Loss | None = None  # the mean over a batch; by default, see `Objective`
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    build_optimizer: Callable[[Sequence[nn.Parameter], TrainingSettings], Optimizer] = optimizer_for
    classes: Sequence[str] = ()
    # A user's functions, in place of the forward pass and loss, all training, and all scoring
    training_step: TrainingStep | None = None
    fit: Fit | None = None
    evaluate: Evaluate | None = None
    example: Callable[[], Batch] | None = None  # for layers that take their shapes from a batch
    pooling: TableScores | None = None  # for scores that are no mean over the clients
    tuning: Tuning | None = None  # of a pretrained model
    is_own: bool = False  # whether a Python program or a task's file has given any of this

    def initial_model(self, seed: int) -> nn.Module:
        """A new model, whose weights follow from the run's seed."""
        with GENERATORS, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.derive(seed, "initial model"))
            if not isinstance(model := self.build_model(), nn.Module):
                raise InputError(f"model returns a {type(model).__name__}, and not an nn.Module.")
            give_shapes(model, self._pass_example if self.example else None)
        return model

    def quickest(
        self,
        data: Shard,
        model: nn.Module,
        settings: TrainingSettings,
        on_progress: OnProgress = lambda *_: None,
        file: Path | None = None,
    ) -> Shard:
        """`data` or, if this model's body would answer alike in every pass, its answers."""
        if not (data and self.tuning and self.tuning.tune == "head") or settings.augments:
            return data
        assert isinstance(model, Classifier)
        device = model.head.weight.device
        return FeatureShard(data, model, device, settings.shuffle, on_progress, file)

    def alone(self) -> AbstractContextManager[object]:
        """A user's code draws from the process's generators, so clients that are threads of one
        process take turns."""
        return GENERATORS if self.is_own else nullcontext()

    def _pass_example(self, model: nn.Module) -> None:
        assert self.example
        (self.training_step or forward)(model, self.example().content)

    def step(self, model: nn.Module, batch: Batch, objective: Objective) -> Figures | None:
        """A batch's loss, ready for the backward pass. None if the batch is to be passed over."""
        before = [(b, b.clone()) for b in model.buffers()] if batch.size == 1 else []
        try:
            if not self.training_step:
                return {"loss": objective(forward(model, batch.content))}
            return self._own_step(model, batch)
        except ValueError as error:
            if batch.size > 1 or "more than 1 value per channel" not in str(error):
                raise
        # One sample has no variance for BatchNorm. This is what drop_last would have done.
        for buffer, values in before:
            buffer.copy_(values)
        return None

    def _own_step(self, model: nn.Module, batch: Batch) -> Figures | None:
        assert self.training_step
        if (result := self.training_step(model, batch.content)) is None:
            return None
        loss = result if isinstance(result, Tensor) else named(result, "loss")
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise Refused(
                "training_step should return the batch's loss as a tensor of one number, or a dict "
                'that has it as "loss"'
            )
        return (numbers_in(result) if isinstance(result, Mapping) else {}) | {"loss": loss}

    def score(
        self,
        model: nn.Module,
        data: Shard,
        device: torch.device,
        on_step: Callable[[float], None] = lambda done: None,
        *,
        detailed: bool = False,
        lanes: int = 1,
        undefined: dict[str, str] | None = None,
        tally: list[float] | None = None,
    ) -> dict[str, float]:
        """`detailed` adds those that a client would not share. `undefined` gains the reason for
        each metric that has no value, and `tally` that of `pooling`."""
        model.eval()
        data.prepare(on_step)
        if self.evaluate:
            return returned(self.evaluate(model, data.as_given()), "evaluate")
        objective, means, done = Objective(self.loss).on(device), Means(), 0
        losses, hits, whole = Losses(objective, means), Hits(objective.ignored), Whole(self.metrics)

        @torch.no_grad()
        def work(batch: Batch) -> tuple[int, Answer | None]:
            if not self.training_step:
                return batch.size, forward(model, batch.content)
            with torch.enable_grad(), watching(model) as watch:  # A loss may hold a gradient.
                figures = self._own_step(model, batch)
            if figures:
                means.add(figures, batch.size)
                if "accuracy" not in figures and (classified := watch.classified()):
                    hits.add(classified)
                if self.metrics:
                    whole.add(watch.answer(model, batch.content))
            return batch.size, None

        with torch.no_grad():
            for size, answer in in_lanes(work, data.batches(EVALUATION_BATCH, device), lanes):
                if answer:
                    losses.add(answer, size)
                    hits.add(answer)
                    whole.add(answer)
                on_step(min((done := done + size) / len(data), 1))
            losses.flush()
            own = whole.result({} if undefined is None else undefined)
        if self.pooling and tally is not None:
            tally += self.pooling.tally(*whole.joined())
        scores = means.result()
        scores |= hits.overall() | scores | own
        return scores | (hits.by_class(self.classes) if detailed else {})
