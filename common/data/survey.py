"""One look at every item of a user's data: its label, and whether it may break the training."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .catalog import Labels
from .containers import leaves

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
UNREADABLE = -1  # in place of the hash of an item's shapes, which is never -1

Label = int | float | str | None


def target_key(row: Mapping[Any, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in row), None)


def target_of(thing: Any) -> Any:
    """Of an item or a batch: a tuple's last part, or what a dict has under a usual name."""
    if isinstance(thing, Mapping):
        return thing.get(target_key(thing))
    return thing[-1] if isinstance(thing, tuple | list) and len(thing) > 1 else None


class Suspect(NamedTuple):
    row: int
    why: str  # "nan", "label" or "shape"


@dataclass(frozen=True)
class Survey:
    """Each field has an entry for each item."""

    labels: list[Label]  # a class number as an int, any other single value, or None
    low: NDArray[np.float64]  # the target's least value, or NaN
    high: NDArray[np.float64]
    not_finite: NDArray[np.int64]  # a bit for each part of the item
    shapes: NDArray[np.int64]  # a hash of them, or UNREADABLE
    values: NDArray[np.int64]  # how many numbers it holds

    def suspects(self, rows: Labels) -> Iterator[Suspect]:
        """The few among `rows` on which training fails, if it fails on any."""
        for bits in np.unique(self.not_finite[rows])[-8:]:
            if bits:
                yield Suspect(int(rows[np.argmax(self.not_finite[rows] == bits)]), "nan")
        for values, extreme in (self.high[rows], np.nanargmax), (self.low[rows], np.nanargmin):
            if not np.isnan(values).all():
                yield Suspect(int(rows[extreme(values)]), "label")
        for odd in self.shapes[rows] == UNREADABLE, self.shapes[rows] != self.shapes[rows[0]]:
            if odd.any():
                yield Suspect(int(rows[np.argmax(odd)]), "shape")


def survey(read: Callable[[int], Any], size: int, digest: Any) -> Survey:
    """The targets also go into the hash `digest`. The inputs do not, as they may be random."""
    found = Survey([None] * size, *np.full((2, size), np.nan), *np.zeros((3, size), np.int64))
    for row in range(size):
        try:
            item = read(row)
        except Exception:  # The trial reads it again, and says what happens.
            found.shapes[row] = UNREADABLE
            continue
        parts = list(leaves(item))
        found.shapes[row] = hash(tuple(tuple(getattr(part, "shape", ())) for part in parts))
        found.values[row] = sum(math.prod(getattr(part, "shape", ())) for part in parts)
        places = {min(place, 62) for place, part in enumerate(parts) if not _is_finite(part)}
        found.not_finite[row] = sum(1 << place for place in places)
        if isinstance(target := target_of(item), str):
            found.labels[row] = target
            digest.update(target.encode(errors="replace"))
        elif (numbers := as_numbers(target)) is not None and numbers.numel():
            digest.update(numbers.view(torch.uint8).numpy().data)
            found.labels[row], found.low[row], found.high[row] = _label_and_range(numbers)
    return found


def as_numbers(thing: object) -> Tensor | None:
    """Flat, and of the type that collating gives it."""
    with suppress(TypeError, ValueError, RuntimeError):
        if thing is not None and not isinstance(thing, str | bytes):
            thing = np.array(thing) if isinstance(thing, float | np.ndarray) else thing
            dense = torch.as_tensor(thing).detach().to_dense()
            flat: Tensor = dense.cpu().flatten().clone(memory_format=torch.contiguous_format)
            return flat
    return None


def _label_and_range(numbers: Tensor) -> tuple[Label, float, float]:
    if numbers.is_complex():
        return None, math.nan, math.nan
    if numbers.numel() == 1:
        value = numbers.item()
        return (value + 0, value, value) if math.isfinite(value) else (None, math.nan, math.nan)
    values = numbers.double().nan_to_num(0, 0, 0)
    low, high = (bound.item() for bound in values.aminmax())
    one_hot = (low, high) == (0, 1) and values.sum() == 1
    return float(values.argmax()) if one_hot else None, low, high


def _is_finite(part: object) -> bool:
    if isinstance(part, Tensor):
        dense = part.is_floating_point() and part.layout == torch.strided
        return not dense or math.isfinite(part.detach().sum()) or bool(part.isfinite().all())
    if isinstance(part, np.ndarray | np.floating | float):
        return np.asarray(part).dtype.kind != "f" or bool(np.isfinite(part).all())
    return True
