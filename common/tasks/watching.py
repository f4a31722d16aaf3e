"""What a user's `training_step` really gives the model and the loss.

A step may normalise its inputs or shift its labels, so `model(batch[0])` would score another thing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..models.copies import detached
from ..models.outputs import scores_in
from .forward import Answer, forward, targets_in


class Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Any] = []  # of each call of the model
        self._losses: list[Answer] = []  # the arguments of each loss over class numbers

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (functional.cross_entropy, functional.nll_loss):
            scores, labels = args[:2]
            if not labels.is_floating_point():
                ignored = labels == kwargs.get("ignore_index", -100)
                self._losses.append(Answer(scores.detach(), labels.masked_fill(ignored, -100)))
        return function(*args, **(kwargs or {}))

    def classified(self) -> Answer | None:
        """The scores and the labels, if the step is clearly a classifier's."""
        if len(self._losses) == 1:
            return self._losses[0]
        main = scores_in(self.outputs[0]) if len(self.outputs) == 1 else None
        found = [each for each in self._losses if _are_same(each.outputs, main)]
        return found[0] if len(found) == 1 else None

    def answer(self, model: nn.Module, batch: Any) -> Answer:
        """For a user's metrics."""
        if len(self.outputs) != 1:
            return self.classified() or forward(model, batch)
        targets, classified = targets_in(batch), self.classified()
        if classified and classified.targets.numel() == getattr(targets, "numel", int)():
            targets = classified.targets.view_as(targets)
        return Answer(detached(self.outputs[0]), targets)


@contextmanager
def watching(model: nn.Module) -> Iterator[Watch]:
    with ExitStack() as stack:
        watch = Watch()
        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            hook = model.register_forward_hook(lambda _, __, output: watch.outputs.append(output))
            stack.callback(hook.remove)
        stack.enter_context(watch)
        yield watch


def _are_same(scores: Tensor, other: Tensor | None) -> bool:
    return other is not None and scores.shape == other.shape and torch.equal(scores, other)
