"""From a model's answer to its loss: the user's own, the model's own, or cross-entropy."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.labels import IGNORED
from ..device import check_type
from ..errors import BAD_ROW, Refused
from ..models.outputs import loss_in, scores_in
from .forward import USE_A_STEP, Answer

Loss = Callable[[Any, Any], Tensor]
ANOTHER_LOSS = "give another loss, such as nn.MSELoss()"
OF_CLASSES = (functional.cross_entropy, functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)


@dataclass(frozen=True)
class Objective:
    loss: Loss | None = None  # the mean over a batch
    offsets: Tensor | None = None  # to add to the scores of the classes

    def on(self, device: torch.device) -> "Objective":
        """Itself or, if the loss holds tensors elsewhere, a copy that has them on `device`.

        `Module.to` would change the user's own object, and miss a tensor that is a plain attribute.
        """
        moved: dict[int, Tensor] = {}
        for tensor in _tensors_in(self.loss):
            if tensor.device != device:
                check_type("A tensor of the loss", tensor, device)
                moved[id(tensor)] = tensor.detach().to(device)
        # What deepcopy finds under an object's id in its second argument is that object's copy.
        return Objective(copy.deepcopy(self.loss, moved)) if moved else self

    def __call__(self, answer: Answer) -> Tensor:
        if not self.loss and (own := loss_in(answer.outputs)) is not None:
            return own
        return (self.loss or functional.cross_entropy)(*self.arguments(answer))

    def arguments(self, answer: Answer) -> tuple[Any, Any]:
        """What the loss is given. One of the user's own gets both just as they are."""
        outputs, targets, labelled = answer
        if not self._is_pytorchs:
            return outputs, targets
        if (scores := scores_in(outputs)) is None:
            raise Refused(
                f"the model answers with a {type(outputs).__name__} that has no logits and no "
                f"loss: give a loss that takes it, or {USE_A_STEP}"
            )
        if not self.of_classes:
            return scores, targets
        if not labelled:
            raise Refused(f"its batches have no targets, and the model no loss: {USE_A_STEP}")
        if not isinstance(targets, Tensor):
            raise Refused("its targets are text or lists, and the loss needs class numbers")
        scores = scores if self.offsets is None else scores + self.offsets.to(scores.device)
        return scores, class_numbers(scores, targets)

    def check(self, answer: Answer) -> None:
        """Refuse what would give a wrong loss in silence, or bring a GPU down. It is too slow for
        every step, since it waits for the device."""
        if not self._is_pytorchs or (not self.loss and loss_in(answer.outputs) is not None):
            return
        scores, targets = self.arguments(answer)
        if not self.of_classes:
            shapes = {scores.shape, getattr(targets, "shape", None)}
            if len(scores) > 1 and shapes == {(len(scores),), (len(scores), 1)}:
                raise Refused(
                    "one of its outputs and its targets is a column and the other is not, so the "
                    "loss would compare every output with every target: give both one shape"
                )
            return
        classes = scores.shape[1] if scores.ndim > 1 else 1
        chances = targets.is_floating_point()
        if classes == 1 or (chances and ((targets < 0) | (targets > 1)).any()):
            raise Refused(
                "the loss is cross-entropy, which needs a score for each of two or more classes, "
                f"and class numbers: {ANOTHER_LOSS}"
            )
        if chances and not self.loss and ((targets.sum(1) - 1).abs() > 0.01).any():
            raise Refused(
                "the loss is cross-entropy, and its samples do not have one class each: give "
                "another loss, such as nn.BCEWithLogitsLoss()"
            )
        if (
            not chances
            and ((targets != self.ignored) & ((targets < 0) | (targets >= classes))).any()
        ):
            raise Refused(
                f"a label is out of range: the model has {classes} outputs, so the classes are "
                f"numbered from 0 to {classes - 1}",
                BAD_ROW,
            )

    def weight(self, targets: Any, size: int) -> float:
        """Of this batch's loss in the mean over a set. Cross-entropy is a mean over its labels."""
        if not (self.of_classes and isinstance(targets, Tensor)) or targets.is_floating_point():
            return size
        labels, weights = targets[targets != self.ignored].long(), self._option("weight")
        return labels.numel() if weights is None else float(weights[labels].sum())

    @cached_property
    def of_classes(self) -> bool:
        """Whether it is PyTorch's loss for class numbers."""
        return self._function in OF_CLASSES or type(self._function) in OF_CLASSES

    @cached_property
    def ignored(self) -> int:
        """The label that it passes over."""
        return int(IGNORED if (own := self._option("ignore_index")) is None else own)

    @cached_property
    def _is_pytorchs(self) -> bool:
        return str(getattr(self._function, "__module__", "")).startswith("torch.nn.")

    @property
    def _function(self) -> object:
        loss = self.loss or functional.cross_entropy
        return loss.func if isinstance(loss, partial) else loss

    def _option(self, name: str) -> Any:
        loss = self.loss
        return loss.keywords.get(name) if isinstance(loss, partial) else getattr(loss, name, None)


def class_numbers(scores: Tensor, targets: Tensor) -> Tensor:
    """Labels as people keep them, of any type and perhaps in a column, as PyTorch wants them.
    Probabilities, which have the shape of the scores, stay as they are."""
    if targets.shape == scores.shape:
        return targets
    if targets.ndim == scores.ndim > 1 and targets.shape[1] == 1:
        targets = targets.squeeze(1)
    if targets.is_floating_point() and not torch.equal(targets, targets.round()):
        raise Refused(f"its targets are not class numbers, as cross-entropy needs: {ANOTHER_LOSS}")
    return targets.long()


def _tensors_in(loss: object) -> list[Tensor]:
    held: list[object] = []
    if isinstance(loss, nn.Module):
        attributes = (value for module in loss.modules() for value in vars(module).values())
        held = [*loss.parameters(), *loss.buffers(), *attributes]
    elif isinstance(loss, partial):
        held = [*loss.args, *loss.keywords.values()]
    return [value for value in held if isinstance(value, Tensor)]
