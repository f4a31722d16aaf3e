"""All that trainer and evaluator know about what is learnt: a model, a loss and scores."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .. import seeds
from ..data.shard import Shard
from ..device import GENERATORS, check_type
from ..settings import TrainingSettings
from .sgd import SGD, Optimizer

EVALUATION_BATCH = 128

Metrics = Callable[[Tensor, Tensor], dict[str, float]]  # from a whole set's outputs and targets


def no_metrics(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    return {}


def _answers(
    model: nn.Module, batches: Iterator[tuple[Any, Tensor]], lanes: int
) -> Iterator[tuple[Tensor, Tensor]]:
    @torch.no_grad()
    def answer(batch: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        return model(batch[0]), batch[1]

    with ThreadPoolExecutor(lanes) as threads:
        while some := list(islice(batches, 4 * lanes)):
            yield from (threads.map if lanes > 1 else map)(answer, some)


def _tensors_in(loss: object) -> list[Tensor]:
    held: list[object] = []
    if isinstance(loss, nn.Module):
        attributes = (value for module in loss.modules() for value in vars(module).values())
        held = [*loss.parameters(), *loss.buffers(), *attributes]
    elif isinstance(loss, partial):
        held = [*loss.args, *loss.keywords.values()]
    return [value for value in held if isinstance(value, Tensor)]


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]  # the mean over a batch
    metrics: Metrics = no_metrics
    build_optimizer: Callable[[Sequence[nn.Parameter], TrainingSettings], Optimizer] = SGD
    details: Metrics = no_metrics  # more of them, which a client would not share

    def initial_model(self, seed: int) -> nn.Module:
        """A new model, whose weights follow from the run's seed."""
        with GENERATORS, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.derive(seed, "initial model"))
            return self.build_model()

    def loss_on(self, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss itself or, if it holds tensors elsewhere, a copy that has them on `device`.

        `Module.to` would change the user's own object, and miss a tensor that is a plain attribute.
        """
        moved: dict[int, Tensor] = {}
        for tensor in _tensors_in(self.loss):
            if tensor.device != device:
                check_type("A tensor of the loss", tensor, device)
                moved[id(tensor)] = tensor.detach().to(device)
        # What deepcopy finds under an object's id in its second argument is that object's copy.
        return copy.deepcopy(self.loss, moved) if moved else self.loss

    @torch.no_grad()
    def score(
        self,
        model: nn.Module,
        data: Shard,
        device: torch.device,
        on_step: Callable[[float], None] = lambda done: None,
        *,
        detailed: bool = False,
        lanes: int = 1,
    ) -> dict[str, float]:
        """`lanes` batches are scored at once. Each is on its own, so the scores do not change."""
        model.eval()
        batches = []
        for answered in _answers(model, data.batches(EVALUATION_BATCH, device), lanes):
            batches.append(answered)
            on_step(min(len(batches) * EVALUATION_BATCH / len(data), 1))
        outputs, targets = (torch.cat(column) for column in zip(*batches, strict=True))
        scores = {"loss": self.loss_on(device)(outputs, targets).item()}
        outputs, targets = outputs.cpu(), targets.cpu()
        scores |= self.metrics(outputs, targets)
        return scores | (self.details(outputs, targets) if detailed else {})
