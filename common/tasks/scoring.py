"""A model's scores on a set of data, from its answers to one batch after another."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ..data.containers import like, moved
from ..data.shard import Batch
from ..device import CPU
from ..models.outputs import loss_in, named, scores_in
from .figures import Means
from .forward import Answer
from .objective import Objective

# Some losses, such as Dice or a root, are no mean over samples. So the loss is given as much of the
# set at a time as fits in this many bytes, which for a classifier is usually all of it.
HELD_BYTES = 8 << 20

Metric = Callable[[Any, Any], SupportsFloat]  # from a whole set's outputs and targets


def in_lanes(work: Callable[[Batch], Any], batches: Iterator[Batch], lanes: int) -> Iterator[Any]:
    """`lanes` batches are worked on at once. Each is on its own, so the results do not change."""
    if lanes == 1:
        yield from map(work, batches)
        return
    with ThreadPoolExecutor(lanes) as threads:
        while some := list(islice(batches, 4 * lanes)):
            yield from threads.map(work, some)


class Losses:
    """The mean loss."""

    def __init__(self, objective: Objective, means: Means) -> None:
        self._objective, self._means = objective, means
        self._held: list[tuple[Tensor, Tensor]] = []
        self._bytes = 0

    def add(self, answer: Answer, size: int) -> None:
        objective = self._objective
        if objective.loss or loss_in(answer.outputs) is None:
            pair = objective.arguments(answer)
            if all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in pair):
                if self._held and _form(self._held[0]) != _form(pair):
                    self.flush()
                self._held.append(pair)
                self._bytes += pair[0].nbytes + pair[1].nbytes
                if self._bytes > HELD_BYTES:
                    self.flush()
                return
        self._take(answer, size)

    def flush(self) -> None:
        if self._held:
            outputs, targets = (torch.cat(column) for column in zip(*self._held, strict=True))
            self._held, self._bytes = [], 0
            self._take(Answer(outputs, targets), len(targets))

    def _take(self, answer: Answer, size: int) -> None:
        objective = self._objective
        objective.check(answer)
        by_model = not objective.loss and loss_in(answer.outputs) is not None
        weight = size if by_model else objective.weight(answer.targets, size)
        self._means.add({"loss": objective(answer)}, weight)


def _form(pair: tuple[Tensor, Tensor]) -> list[object]:
    return [(part.shape[1:], part.dtype) for part in pair]


class Hits:
    """Accuracy, if the answers are a classifier's. A label that no class has does not count."""

    def __init__(self, ignored: int) -> None:
        self._ignored = ignored
        self._seen, self._right, self._answered = Counter[int](), Counter[int](), set[int]()

    def add(self, answer: Answer) -> None:
        scores, targets = scores_in(answer.outputs), answer.targets
        if scores is None or not (answer.labelled and isinstance(targets, Tensor)):
            return
        if scores.ndim != 2 or targets.shape not in ((len(scores),), (len(scores), 1)):
            return
        if scores.shape[1] == 1 or (targets.is_floating_point() and (targets % 1).any()):
            return
        for label, given in zip(targets.flatten().tolist(), scores.argmax(1).tolist(), strict=True):
            if 0 <= label < scores.shape[1] and label != self._ignored:
                self._seen[int(label)] += 1
                self._right[int(label)] += label == given
                self._answered.add(given)

    def overall(self) -> dict[str, float]:
        return {"accuracy": self._right.total() / self._seen.total()} if self._seen else {}

    def by_class(self, classes: Sequence[str]) -> dict[str, float]:
        if not (classes and self._seen):
            return {}
        scores = {
            f"accuracy_{name}": self._right[label] / self._seen[label]
            for label, name in enumerate(classes)
            if label in self._seen
        }
        return scores | {"classes_never_predicted": len(self._seen.keys() - self._answered)}


class Whole:
    """A user's own metrics, for which every answer is kept."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics, self._kept = metrics, list[tuple[Any, Any]]()

    def add(self, answer: Answer) -> None:
        if self._metrics:
            logits = named(answer.outputs, "logits")
            outputs = logits if isinstance(logits, Tensor) else answer.outputs
            self._kept.append((moved(outputs, CPU), moved(answer.targets, CPU)))

    def joined(self) -> Any:
        """The whole set's outputs and targets."""
        return _joined(self._kept) if self._kept else ()

    def result(self, undefined: dict[str, str]) -> dict[str, float]:
        """One that has no value for this data is NaN, with the reason in `undefined`."""
        scores, whole = {}, self.joined()
        for name, metric in self._metrics.items():
            try:
                scores[name] = float(metric(*whole))
            except (ValueError, ArithmeticError) as error:  # as for an AUC with one class
                scores[name], undefined[name] = math.nan, " ".join(str(error).split())[:200]
        return scores


def _joined(parts: list[Any]) -> Any:
    """The batches' nests as one. Where their shapes differ, it has a list of the samples."""
    first = parts[0]
    if isinstance(first, Tensor):
        if len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(parts) if first.ndim else torch.stack(parts)
    elif isinstance(first, Mapping):
        return {name: _joined([part[name] for part in parts]) for name in first}
    elif isinstance(first, tuple) and not isinstance(first[0], str):
        return like(first, [_joined(list(column)) for column in zip(*parts, strict=True)])
    elif not isinstance(first, tuple | list):
        return parts
    return [sample for part in parts for sample in part]
