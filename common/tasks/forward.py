"""Passing a batch through a model, and observing what a user's `training_step` does with one."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..data.item_stats import IGNORE_INDEX, target_key
from ..errors import BadReplyError
from ..models.deep_copy import detached_copy
from ..models.user_models import find_logits

TRAINING_STEP_ADVICE = "give training_step, a function from the model and a batch to its loss"


class ForwardResult(NamedTuple):
    """A model's outputs for one batch, with the batch's targets."""

    outputs: Any
    targets: Any  # These are the inputs if the batch has no targets, as for an autoencoder.
    has_targets: bool = True


def forward(model: nn.Module, batch: Any) -> ForwardResult:
    """Call the model on a batch as a plain training loop would.

    The form of the batch decides the call:

        (input, target)         model(input)
        (a, b, ..., target)     model(a, b, ...)
        a dict                  model(**batch), without the target unless the model takes it
        anything else           model(batch)
    """
    if isinstance(batch, Mapping):
        return _forward_dict(model, batch)
    if not _has_parts(batch):
        return ForwardResult(model(batch), batch, has_targets=False)
    if len(batch) == 1:
        return ForwardResult(model(batch[0]), batch[0], has_targets=False)
    *inputs, targets = batch
    if len(inputs) == 1 and not isinstance(first := inputs[0], Tensor):
        if isinstance(first, Mapping) and len(first) > 1 and _has_parameters_named(model, first):
            return ForwardResult(model(**first), targets)
        if type(first) in (tuple, list) and not _accepts(model, first):
            inputs = list(first)
    if len(inputs) > 1 and not _accepts(model, *inputs):
        raise BadReplyError(
            f"its batches have {len(inputs)} inputs before the target, which the model's "
            f"forward does not take: {TRAINING_STEP_ADVICE}"
        )
    return ForwardResult(model(*inputs), targets)


def restore_batch_dimension(outputs: Any, targets: Any) -> Any:
    """Return a single sample's outputs with the batch dimension that `.squeeze()` has removed.

    That is the case if the targets are a batch of one sample, and the outputs have the shape of
    that sample's squeezed target, or of its class scores. Other outputs are returned unchanged.
    """
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return outputs
    if targets.shape[:1] != (1,) or 1 in outputs.shape:
        return outputs
    is_squeezed = targets.squeeze().shape in (outputs.shape, outputs.shape[1:])
    return outputs.unsqueeze(0) if is_squeezed else outputs


def targets_in(batch: Any) -> Any:
    """Return the targets in a batch, such as a tuple's last element, without calling the model."""
    if isinstance(batch, Mapping):
        key = target_key(batch)
        return batch[key] if key else batch
    return batch[-1] if _has_parts(batch) else batch


def _forward_dict(model: nn.Module, batch: Mapping[Any, Any]) -> ForwardResult:
    """Call the model with a dict batch as keyword arguments."""
    key = target_key(batch)
    inputs = dict(batch)
    if key and not _accepts(model, **inputs):
        del inputs[key]
    if not _accepts(model, **inputs):
        raise BadReplyError(
            f"a dict goes in as model(**batch), and the model's forward does not take "
            f"{', '.join(map(str, inputs))}: rename the keys, or {TRAINING_STEP_ADVICE}"
        )
    return ForwardResult(model(**inputs), batch[key] if key else batch, bool(key))


def _has_parts(batch: Any) -> bool:
    """Return whether a batch is a sequence of inputs and targets, and not one input itself."""
    is_sequence = type(batch) in (tuple, list) or hasattr(batch, "_fields")
    # A PackedSequence is a named tuple, but it is a single input.
    return is_sequence and not hasattr(batch, "batch_sizes")


def _accepts(model: nn.Module, /, *arguments: Any, **keywords: Any) -> bool:
    """Return whether the signature of the model's `forward` allows these arguments."""
    try:
        with suppress(ValueError):  # A compiled model may have no signature.
            inspect.signature(model.forward).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _has_parameters_named(model: nn.Module, inputs: Mapping[Any, Any]) -> bool:
    """Return whether every key of `inputs` is a named parameter of the model's `forward`."""
    with suppress(ValueError):
        return inputs.keys() <= inspect.signature(model.forward).parameters.keys()
    return False


class ModelOutputRecorder(TorchFunctionMode):
    """Records the model's outputs and the cross-entropy calls inside a user's `training_step`.

    A training step may normalize its inputs or shift its labels, so metrics that were computed
    from `model(batch[0])` would score something other than what the step trains.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Any] = []  # One entry for each call of the model.
        self._loss_inputs: list[ForwardResult] = []  # The logits and labels of each loss call.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (functional.cross_entropy, functional.nll_loss):
            logits, labels = args[:2]
            if not labels.is_floating_point():
                is_ignored = labels == kwargs.get("ignore_index", IGNORE_INDEX)
                labels = labels.masked_fill(is_ignored, IGNORE_INDEX)
                self._loss_inputs.append(ForwardResult(logits.detach(), labels))
        return function(*args, **(kwargs or {}))

    def classification(self) -> ForwardResult | None:
        """Return the logits and labels seen in a user's `training_step`.

        The result is None unless the step clearly trains a classifier.
        """
        if len(self._loss_inputs) == 1:
            return self._loss_inputs[0]
        # With auxiliary losses, the one that counts is the loss on the model's main output.
        logits = find_logits(self.outputs[0]) if len(self.outputs) == 1 else None
        main = [each for each in self._loss_inputs if _are_equal(each.outputs, logits)]
        return main[0] if len(main) == 1 else None

    def forward_result(self, model: nn.Module, batch: Any) -> ForwardResult:
        """Return the outputs and targets seen in a user's `training_step`, for their metrics."""
        classification = self.classification()
        if len(self.outputs) != 1:
            return classification or forward(model, batch)
        targets = targets_in(batch)
        size = targets.numel() if isinstance(targets, Tensor) else 0
        if classification and classification.targets.numel() == size:
            targets = classification.targets.view_as(targets)
        return ForwardResult(detached_copy(self.outputs[0]), targets)


@contextmanager
def record_step(model: nn.Module) -> Iterator[ModelOutputRecorder]:
    """Record the calls of the model and of cross-entropy that happen inside a `with` block."""
    with ExitStack() as stack:
        recorder = ModelOutputRecorder()
        if not isinstance(model, torch.jit.ScriptModule):  # A scripted model takes no hooks.
            hook = model.register_forward_hook(lambda _, __, out: recorder.outputs.append(out))
            stack.callback(hook.remove)
        stack.enter_context(recorder)
        yield recorder


def _are_equal(logits: Tensor, other: Tensor | None) -> bool:
    """Return whether two tensors have the same shape and values."""
    return other is not None and logits.shape == other.shape and torch.equal(logits, other)
