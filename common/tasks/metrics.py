"""Accumulating the loss, the accuracy and the user's own metrics over batches."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from ..data.dataset_access import sequence_like, to_device
from ..data.shard import Batch
from ..device import CPU
from ..errors import InputError
from ..models.user_models import find_logits, output_field
from ..threshold import predicted_labels
from .forward import ForwardResult, ModelOutputRecorder, restore_batch_dimension
from .loss import Objective

MAX_METRICS = 32
METRIC_NAME = re.compile(r"\w{1,40}")  # A metric's name becomes the name of a CSV column.

# Some losses, such as Dice or a root mean square, are not a mean over samples. So the loss gets as
# much of the data set at a time as fits in this many bytes. For a classifier that is usually all.
MAX_BUFFERED_BYTES = 8 << 20

Metric = Callable[[Any, Any], SupportsFloat]  # It takes a whole data set's outputs and targets.


def is_metric_name(name: object) -> bool:
    """Return whether `name` is allowed as the name of a metric."""
    return isinstance(name, str) and bool(METRIC_NAME.fullmatch(name)) and name != "clients"


def scalars_in(result: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the single numbers in a dict from the user's code, under valid metric names.

    Other values, such as text, lists and images, are left out.
    """
    scalars = {
        re.sub(r"\W", "_", str(name))[:40]: value
        for name, value in result.items()
        if _is_scalar(value)
    }
    if len(scalars) > MAX_METRICS or not all(map(is_metric_name, scalars)):
        raise InputError(f"A function may return {MAX_METRICS} metrics, and none named clients.")
    return scalars


def returned_metrics(result: object, function: str) -> dict[str, float]:
    """Convert the dict that a user's function has returned to floats by metric name.

    `function` is that function's name, such as "fit". It appears in the InputError that is raised
    if `result` is not a dict.
    """
    if not isinstance(result, Mapping):
        reminder = " It trains the model in place." if function == "fit" else ""
        raise InputError(
            f"{function} returns a {type(result).__name__}, and should return a dict of numbers, "
            f'as in {{"loss": 0.3}}.{reminder}'
        )
    return {name: _as_float(value) for name, value in scalars_in(result).items()}


def map_in_threads(
    function: Callable[[Batch], Any], batches: Iterator[Batch], threads: int
) -> Iterator[Any]:
    """Apply `function` to each batch on several threads, and yield the results in order."""
    if threads == 1:
        yield from map(function, batches)
        return
    with ThreadPoolExecutor(threads) as executor:
        while chunk := list(islice(batches, 4 * threads)):
            yield from executor.map(function, chunk)


class WeightedMeans:
    """Averages named metrics over batches, with a weight for each batch.

    The values stay on their device until the end, since reading each one would make a GPU wait.
    """

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[Any, float]]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any], weight: float) -> None:
        """Record the metrics of one batch."""
        for name, value in metrics.items():
            detached = value.detach() if isinstance(value, Tensor) else value
            self._values[name].append((detached, weight))

    def result(self) -> dict[str, float]:
        """Return the weighted mean of each metric, or NaN if all of its weights are zero."""
        means = {}
        for name, values in self._values.items():
            counted = [(_as_float(value), weight) for value, weight in values if weight]
            total = sum(weight for _, weight in counted)
            mean = sum(value * (weight / total) for value, weight in counted)
            means[name] = mean if counted else math.nan
        return means

    def training_result(self) -> dict[str, float]:
        """Return the weighted mean of each training metric, leaving out batches where it is NaN.

        A NaN can be harmless: it is the loss of a batch whose labels are all ignored. The values
        are added one by one in float32, as in a plain training loop. Any other rounding would keep
        stored runs from being reproduced exactly.
        """
        means = {}
        for name, values in self._values.items():
            total = torch.zeros(())
            samples = 0.0
            for value, weight in values:
                number = _as_float(value)
                if not math.isnan(number):
                    total.add_(torch.tensor(number), alpha=weight)
                    samples += weight
            means[name] = total.item() / samples if samples else math.nan
        return means


class ScoreAccumulator:
    """Collects a model's outputs batch by batch, and computes the loss and all other metrics."""

    def __init__(
        self, objective: Objective, metrics: Mapping[str, Metric], threshold: float | None = None
    ) -> None:
        self._means = WeightedMeans()
        self._loss = _LossAccumulator(objective, self._means)
        self._accuracy = _AccuracyAccumulator(objective.ignore_index, threshold)
        self._metrics = metrics
        # The functions in `metrics` take a whole data set at once, so every batch is kept for them.
        self._batches: list[tuple[Any, Any]] = []

    def add(self, result: ForwardResult, size: int) -> None:
        """Add the outputs and targets of a batch of `size` samples."""
        self._loss.add(result, size)
        self._accuracy.add(result)
        if self._metrics:
            self._keep(result)

    def add_custom_step(
        self,
        metrics: Mapping[str, Any],
        recorder: ModelOutputRecorder,
        model: nn.Module,
        batch: Batch,
    ) -> None:
        """Add a batch that the user's `training_step` has run, with the metrics it returned."""
        self._means.add(metrics, batch.size)
        if "accuracy" not in metrics and (classification := recorder.classification()):
            self._accuracy.add(classification)
        if self._metrics:
            self._keep(recorder.forward_result(model, batch.content))

    def result(self, undefined: dict[str, str]) -> dict[str, float]:
        """Return all metrics by name. One that cannot be computed is NaN.

        The reason for each such metric is added to `undefined`.
        """
        self._loss.flush()
        scores = self._means.result()
        if (accuracy := self._accuracy.overall()) is not None:
            scores.setdefault("accuracy", accuracy)
        arguments = self.outputs_and_targets()
        for name, metric in self._metrics.items():
            try:
                scores[name] = float(metric(*arguments))
            except (ValueError, ArithmeticError) as error:  # For example, an AUC with one class.
                scores[name] = math.nan
                undefined[name] = " ".join(str(error).split())[:200]
        return scores

    def class_accuracies(self, classes: Sequence[str]) -> dict[str, float]:
        """Return the accuracy of each class, and how many classes were never predicted."""
        return self._accuracy.by_class(classes)

    def outputs_and_targets(self) -> Any:
        """Return the outputs and the targets of all batches, each concatenated."""
        if not self._batches:
            return ()
        outputs, targets = _concatenate(self._batches)
        return restore_batch_dimension(outputs, targets), targets

    def _keep(self, result: ForwardResult) -> None:
        """Keep a batch's outputs and targets on the CPU."""
        logits = output_field(result.outputs, "logits")
        outputs = logits if isinstance(logits, Tensor) else result.outputs
        self._batches.append((to_device(outputs, CPU), to_device(result.targets, CPU)))


class _LossAccumulator:
    """Computes the mean loss, giving the loss function as many samples at a time as it can."""

    def __init__(self, objective: Objective, means: WeightedMeans) -> None:
        self._objective = objective
        self._means = means
        self._buffer: list[tuple[Tensor, Tensor]] = []
        self._buffered_bytes = 0

    def add(self, result: ForwardResult, size: int) -> None:
        """Buffer a batch, or compute its loss at once if it cannot be joined with other batches."""
        if self._objective.uses_model_loss(result):
            self._add_loss(result, size)
            return
        pair = self._objective.arguments(result)
        if self._buffer:  # The earlier batches have shown that the outputs have a batch dimension.
            pair = restore_batch_dimension(*pair), pair[1]
        if not all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in pair):
            self._add_loss(result, size)
            return
        if self._buffer and _sample_layout(self._buffer[0]) != _sample_layout(pair):
            self.flush()
        self._buffer.append(pair)
        self._buffered_bytes += pair[0].nbytes + pair[1].nbytes
        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Compute the loss of all buffered batches in one call, and add it to the running mean."""
        if self._buffer:
            outputs, targets = (torch.cat(column) for column in zip(*self._buffer, strict=True))
            self._buffer = []
            self._buffered_bytes = 0
            self._add_loss(ForwardResult(outputs, targets), len(targets))

    def _add_loss(self, result: ForwardResult, size: int) -> None:
        """Compute the loss of `size` samples, and add it to the mean."""
        objective = self._objective
        objective.check(result)
        weight: float = size
        if not objective.uses_model_loss(result):
            weight = objective.batch_weight(result.targets, size)
        self._means.add({"loss": objective(result)}, weight)


class _AccuracyAccumulator:
    """Counts the correct predictions for each class. It skips labels that are out of range."""

    def __init__(self, ignore_index: int, threshold: float | None) -> None:
        self._threshold = threshold
        self._ignore_index = ignore_index
        self._samples = Counter[int]()
        self._correct = Counter[int]()
        self._predicted_classes = set[int]()

    def add(self, result: ForwardResult) -> None:
        """Count a batch's predictions, unless its outputs and targets are not a classifier's."""
        targets = result.targets
        logits = restore_batch_dimension(find_logits(result.outputs), targets)
        if logits is None or not (result.has_targets and isinstance(targets, Tensor)):
            return
        if logits.ndim != 2 or targets.shape not in ((len(logits),), (len(logits), 1)):
            return
        if logits.shape[1] == 1 or (targets.is_floating_point() and (targets % 1).any()):
            return
        labels = targets.flatten().tolist()
        predictions = predicted_labels(logits, self._threshold).tolist()
        for (label, prediction), count in Counter(zip(labels, predictions, strict=True)).items():
            if 0 <= label < logits.shape[1] and label != self._ignore_index:
                self._samples[int(label)] += count
                self._correct[int(label)] += count if label == prediction else 0
                self._predicted_classes.add(prediction)

    def overall(self) -> float | None:
        """Return the share of correct predictions, or None if no sample was counted."""
        return self._correct.total() / self._samples.total() if self._samples else None

    def by_class(self, classes: Sequence[str]) -> dict[str, float]:
        """Return the accuracy of each class that occurred, and how many were never predicted."""
        if not (classes and self._samples):
            return {}
        scores = {
            f"accuracy_{name}": self._correct[label] / self._samples[label]
            for label, name in enumerate(classes)
            if label in self._samples
        }
        never_predicted = self._samples.keys() - self._predicted_classes
        return scores | {"classes_never_predicted": len(never_predicted)}


def _is_scalar(value: object) -> bool:
    """Return whether `value` is a single number, or a tensor or array with one element."""
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape) == 1
    return isinstance(value, Real | np.bool_)


def _as_float(value: Any) -> float:
    """Convert a number, or a tensor or array with one element, to a float."""
    return float(value.item() if hasattr(value, "item") else value)


def _sample_layout(pair: tuple[Tensor, Tensor]) -> list[object]:
    """Return the shape and dtype of one sample's outputs and targets."""
    return [(part.shape[1:], part.dtype) for part in pair]


def _concatenate(batches: list[Any]) -> Any:
    """Concatenate batches of tensors, which may be nested in tuples and dicts.

    Tensors whose shapes differ between batches become a list of the single samples.
    """
    first = batches[0]
    if isinstance(first, Tensor):
        # A model that ends in .squeeze() drops the batch dimension of a single sample.
        dimensions = max(1, *(batch.ndim for batch in batches))
        batches = [batch[None] if batch.ndim < dimensions else batch for batch in batches]
        if len({batch.shape[1:] for batch in batches}) == 1:
            return torch.cat(batches)
    elif isinstance(first, Mapping):
        return {name: _concatenate([batch[name] for batch in batches]) for name in first}
    elif isinstance(first, tuple) and not isinstance(first[0], str):
        return sequence_like(
            first, [_concatenate(list(column)) for column in zip(*batches, strict=True)]
        )
    elif not isinstance(first, tuple | list):
        return batches
    return [sample for batch in batches for sample in batch]
