"""The numbers that a user's functions return beside their work, and their means over batches."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

MOST_FIGURES = 32
NAME = re.compile(r"\w{1,40}")  # A figure's name becomes a column's.


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(NAME.fullmatch(name)) and name != "clients"


def numbers_in(result: Mapping[Any, Any]) -> dict[str, Any]:
    """Its single numbers, by names that suit a column. Text, lists and images are passed over."""

    def is_number(value: object) -> bool:
        if isinstance(value, Tensor | np.ndarray):
            return math.prod(value.shape) == 1
        return isinstance(value, Real | np.bool_)

    found = {re.sub(r"\W", "_", str(name))[:40]: v for name, v in result.items() if is_number(v)}
    if len(found) > MOST_FIGURES or not all(map(is_name, found)):
        raise InputError(f"A function may return {MOST_FIGURES} figures, and none named clients.")
    return found


def returned(result: object, function: str) -> dict[str, float]:
    """The figures in what `fit` or `evaluate` has returned."""
    if not isinstance(result, Mapping):
        raise InputError(
            f"{function} returns a {type(result).__name__}, and should return a dict of numbers, "
            'as in {"loss": 0.3}.' + " It trains the model in place." * (function == "fit")
        )
    return {name: _number(value) for name, value in numbers_in(result).items()}


class Means:
    """Values stay on their device until the end, as each look at one would make a GPU wait."""

    def __init__(self) -> None:
        self._pairs: dict[str, list[tuple[Any, float]]] = defaultdict(list)

    def add(self, figures: Mapping[str, Any], weight: float) -> None:
        for name, value in figures.items():
            self._pairs[name].append(
                (value.detach() if isinstance(value, Tensor) else value, weight)
            )

    def result(self) -> dict[str, float]:
        means = {}
        for name, pairs in self._pairs.items():
            kept = [(_number(value), weight) for value, weight in pairs if weight]
            total = sum(weight for _, weight in kept)
            means[name] = sum(v * (weight / total) for v, weight in kept) if kept else math.nan
        return means

    def of_training(self) -> dict[str, float]:
        """A batch whose labels are all ignored has a loss of NaN, does no harm, and is left out.
        The sum is a running one in float32, as in a plain loop: stored runs repeat by that."""
        means = {}
        for name, pairs in self._pairs.items():
            total, samples = torch.zeros(()), 0.0
            for value, weight in pairs:
                if not math.isnan(number := _number(value)):
                    total.add_(torch.tensor(number), alpha=weight)
                    samples += weight
            means[name] = total.item() / samples if samples else math.nan
        return means


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
