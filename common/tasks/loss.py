"""Computing a batch's loss, and checking that the outputs and targets suit the loss function."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.item_stats import IGNORE_INDEX
from ..device import check_dtype
from ..errors import BAD_ROW, BadReplyError
from ..models.user_models import find_logits, find_loss
from .forward import TRAINING_STEP_ADVICE, ForwardResult, restore_batch_dimension

Loss = Callable[[Any, Any], Tensor]
OTHER_LOSS_ADVICE = "give another loss, such as nn.MSELoss()"
CROSS_ENTROPIES = (functional.cross_entropy, functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)


@dataclass(frozen=True)
class Objective:
    """Computes a batch's mean loss from the model's outputs and the targets.

    Attributes:
        loss: The loss function. If it is None, the loss that the model itself returns is used, as
            with Hugging Face models, and otherwise cross-entropy.
        logit_offsets: A value for each class, which is added to the logits before cross-entropy.
    """

    loss: Loss | None = None
    logit_offsets: Tensor | None = None

    def on(self, device: torch.device) -> "Objective":
        """Return an objective whose loss has its tensors, such as class weights, on `device`.

        The loss is copied if any tensor has to move. `Module.to` would change the user's own
        object, and would miss a tensor that is a plain attribute.
        """
        moved: dict[int, Tensor] = {}
        for tensor in _tensors_in(self.loss):
            if tensor.device != device:
                check_dtype("A tensor of the loss", tensor, device)
                moved[id(tensor)] = tensor.detach().to(device)
        # deepcopy's second argument maps an object's id to the copy that it should use for it.
        return Objective(copy.deepcopy(self.loss, moved)) if moved else self

    def __call__(self, result: ForwardResult) -> Tensor:
        """Return the mean loss of one batch."""
        if not self.loss and (model_loss := find_loss(result.outputs)) is not None:
            return model_loss
        loss = self.loss or functional.cross_entropy
        outputs, targets = self.arguments(result)
        restored = restore_batch_dimension(outputs, targets)
        if restored is not outputs:
            # A user's loss may squeeze or flatten the targets too, so it gets the model's own
            # shape first. If it fails for another reason, the second call raises that again.
            with suppress(Exception):
                return loss(outputs, targets)
        return loss(restored, targets)

    def uses_model_loss(self, result: ForwardResult) -> bool:
        """Return whether the loss is the one that the model has returned among its outputs."""
        return not self.loss and find_loss(result.outputs) is not None

    def arguments(self, result: ForwardResult) -> tuple[Any, Any]:
        """Return the outputs and targets in the form that the loss function takes.

        A PyTorch loss gets the logits, and class indices if it needs them. A loss that the user
        has written gets both arguments unchanged.
        """
        outputs, targets, has_targets = result
        if not self._is_pytorch_loss:
            return outputs, targets
        logits = find_logits(outputs)
        if logits is None:
            raise BadReplyError(
                f"the model answers with a {type(outputs).__name__} that has no logits and no "
                f"loss: give a loss that takes it, or {TRAINING_STEP_ADVICE}"
            )
        logits = restore_batch_dimension(logits, targets)
        if not self.is_cross_entropy:
            return logits, targets
        if not has_targets:
            raise BadReplyError(
                f"its batches have no targets, and the model no loss: {TRAINING_STEP_ADVICE}"
            )
        if not isinstance(targets, Tensor):
            raise BadReplyError("its targets are text or lists, and the loss needs class numbers")
        if self.logit_offsets is not None:
            logits = logits + self.logit_offsets.to(logits.device)
        return logits, _as_class_indices(logits, targets)

    def check(self, result: ForwardResult) -> None:
        """Refuse outputs and targets that would silently give a wrong loss, or crash a GPU.

        The check waits for the device, so it is too slow to run in every training step.
        """
        if not self._is_pytorch_loss or self.uses_model_loss(result):
            return
        outputs, targets = self.arguments(result)
        if self.is_cross_entropy:
            self._check_labels(outputs, targets)
            return
        if not outputs.ndim:
            raise BadReplyError(
                "the model answers a whole batch with one number: return one for each sample"
            )
        shapes = {outputs.shape, getattr(targets, "shape", None)}
        if len(outputs) > 1 and shapes == {(len(outputs),), (len(outputs), 1)}:
            raise BadReplyError(
                "one of its outputs and its targets is a column and the other is not, so the "
                "loss would compare every output with every target: give both one shape"
            )

    def batch_weight(self, targets: Any, size: int) -> float:
        """Return the weight of a batch's mean loss in the mean over a whole data set.

        It is the batch's size, except for cross-entropy, which averages over the labels that it
        does not ignore, with any class weights.
        """
        has_labels = isinstance(targets, Tensor) and not targets.is_floating_point()
        if not (self.is_cross_entropy and has_labels):
            return size
        labels = targets[targets != self.ignore_index].long()
        class_weights = self._option("weight")
        return labels.numel() if class_weights is None else float(class_weights[labels].sum())

    @cached_property
    def is_cross_entropy(self) -> bool:
        """Return whether the loss is PyTorch's cross-entropy or negative log-likelihood."""
        return self._function in CROSS_ENTROPIES or type(self._function) in CROSS_ENTROPIES

    @cached_property
    def ignore_index(self) -> int:
        """Return the label that the loss skips."""
        index = self._option("ignore_index")
        return int(IGNORE_INDEX if index is None else index)

    def _check_labels(self, logits: Tensor, targets: Tensor) -> None:
        """Refuse targets that are neither valid class indices nor class probabilities."""
        classes = logits.shape[1] if logits.ndim > 1 else 1
        are_probabilities = targets.is_floating_point()
        if classes == 1 or (are_probabilities and ((targets < 0) | (targets > 1)).any()):
            raise BadReplyError(
                "the loss is cross-entropy, which needs a score for each of two or more classes, "
                f"and class numbers: {OTHER_LOSS_ADVICE}"
            )
        if are_probabilities:
            if not self.loss and ((targets.sum(1) - 1).abs() > 0.01).any():
                raise BadReplyError(
                    "the loss is cross-entropy, and its samples do not have one class each: give "
                    "another loss, such as nn.BCEWithLogitsLoss()"
                )
            return
        is_out_of_range = (targets < 0) | (targets >= classes)
        if (is_out_of_range & (targets != self.ignore_index)).any():
            raise BadReplyError(
                f"a label is out of range: the model has {classes} outputs, so the classes are "
                f"numbered from 0 to {classes - 1}",
                BAD_ROW,
            )

    @cached_property
    def _is_pytorch_loss(self) -> bool:
        """Return whether the loss function comes from `torch.nn`."""
        return str(getattr(self._function, "__module__", "")).startswith("torch.nn.")

    @property
    def _function(self) -> object:
        """Return the loss function or module, unwrapped from any `functools.partial`."""
        loss = self.loss or functional.cross_entropy
        return loss.func if isinstance(loss, partial) else loss

    def _option(self, name: str) -> Any:
        """Return an option of the loss, such as "weight", or None if it is not set."""
        loss = self.loss
        return loss.keywords.get(name) if isinstance(loss, partial) else getattr(loss, name, None)


def _as_class_indices(logits: Tensor, targets: Tensor) -> Tensor:
    """Convert labels of any numeric type, possibly in a column, to int64 class indices.

    Class probabilities, which have the shape of the logits, are returned unchanged.
    """
    if targets.shape == logits.shape:
        return targets
    if targets.ndim == logits.ndim > 1 and targets.shape[1] == 1:
        targets = targets.squeeze(1)
    if targets.is_floating_point() and not torch.equal(targets, targets.round()):
        raise BadReplyError(
            f"its targets are not class numbers, as cross-entropy needs: {OTHER_LOSS_ADVICE}"
        )
    return targets.long()


def _tensors_in(loss: object) -> list[Tensor]:
    """Return the tensors that a loss module or a `functools.partial` holds."""
    values: list[object] = []
    if isinstance(loss, nn.Module):
        attributes = (value for module in loss.modules() for value in vars(module).values())
        values = [*loss.parameters(), *loss.buffers(), *attributes]
    elif isinstance(loss, partial):
        values = [*loss.args, *loss.keywords.values()]
    return [value for value in values if isinstance(value, Tensor)]
