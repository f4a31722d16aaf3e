"""Read every item of a user's data once, to learn its labels and find rows that may break training.

The second half of the file decides whether the labels are classes, and whether two sites number
their classes alike.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from .catalog import Indices, Labels
from .dataset_access import leaves

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
UNREADABLE = -1  # The shape hash of an item that cannot be read. Python's hash() never gives -1.
IGNORE_INDEX = -100  # The label that PyTorch's losses skip.
MAX_CLASSES = 10_000
MAX_NAMED_CLASSES = 100  # More distinct names or floats than this are not treated as classes.
RENUMBER_ADVICE = (
    "Give every site the same class_to_idx, or a target_transform that renumbers its labels."
)

Label = int | float | str | None


def target_key(item: Mapping[Any, Any]) -> str | None:
    """Return the key under which a dict holds its target, or None if it has no usual one."""
    return next((key for key in TARGET_KEYS if key in item), None)


def target_of(item: Any) -> Any:
    """Return the target of an item or a batch: a tuple's last element, or a dict's label entry."""
    if isinstance(item, Mapping):
        return item.get(target_key(item))
    return item[-1] if isinstance(item, tuple | list) and len(item) > 1 else None


class SuspectRow(NamedTuple):
    """A row of the user's data that may break training, such as one with a NaN.

    The preflight check tries such rows before the run starts.
    """

    row: int
    reason: str  # "nan", "label" or "shape"


@dataclass(frozen=True)
class ItemStats:
    """What one pass over a user's data has found. Each list or array has an entry for each item.

    Attributes:
        labels: A class number as an int, any other single value as it is, or None.
        low: The smallest value in the target, or NaN.
        high: The largest value in the target, or NaN.
        non_finite: A bit mask of the item's parts that hold a NaN or an infinity.
        shape_hashes: A hash of the shapes of the item's parts, or UNREADABLE.
        sizes: The number of values in the item.
        fingerprint: A hash of all the targets. It omits the inputs, as a transform may be random.
    """

    labels: list[Label]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    non_finite: NDArray[np.int64]
    shape_hashes: NDArray[np.int64]
    sizes: NDArray[np.int64]
    fingerprint: str

    def suspects(self, rows: Indices) -> Iterator[SuspectRow]:
        """Yield the few of `rows` that are most likely to break training, to try them first.

        They are rows with NaNs, the highest and the lowest label, and rows of an unusual shape.
        """
        non_finite = self.non_finite[rows]
        for mask in np.unique(non_finite)[-8:]:
            if mask:
                yield SuspectRow(int(rows[np.argmax(non_finite == mask)]), "nan")
        for values, find_extreme in (self.high[rows], np.nanargmax), (self.low[rows], np.nanargmin):
            if not np.isnan(values).all():
                yield SuspectRow(int(rows[find_extreme(values)]), "label")
        shapes = self.shape_hashes[rows]
        for is_unusual in shapes == UNREADABLE, shapes != shapes[0]:
            if is_unusual.any():
                yield SuspectRow(int(rows[np.argmax(is_unusual)]), "shape")


def scan_items(read_item: Callable[[int], Any], num_items: int) -> ItemStats:
    """Read each item once, and return its label, the range of its target, and its shape."""
    labels: list[Label] = [None] * num_items
    low, high = np.full((2, num_items), np.nan)
    non_finite, shape_hashes, sizes = np.zeros((3, num_items), np.int64)
    digest = hashlib.sha256()
    for row in range(num_items):
        try:
            item = read_item(row)
        except Exception:  # The preflight check reads the item again, and reports the error.
            shape_hashes[row] = UNREADABLE
            continue
        parts = list(leaves(item))
        shapes = tuple(tuple(getattr(part, "shape", ())) for part in parts)
        shape_hashes[row] = hash(shapes)
        sizes[row] = sum(map(math.prod, shapes))
        bits = {min(index, 62) for index, part in enumerate(parts) if not _is_finite(part)}
        non_finite[row] = sum(1 << bit for bit in bits)
        target = target_of(item)
        if isinstance(target, str):
            labels[row] = target
            digest.update(target.encode(errors="replace"))
        elif (values := to_flat_tensor(target)) is not None and values.numel():
            digest.update(values.view(torch.uint8).numpy().data)
            labels[row], low[row], high[row] = _label_and_range(values)
    return ItemStats(
        labels=labels,
        low=low,
        high=high,
        non_finite=non_finite,
        shape_hashes=shape_hashes,
        sizes=sizes,
        fingerprint=digest.hexdigest(),
    )


def to_flat_tensor(value: object) -> Tensor | None:
    """Convert a numeric value to a flat CPU tensor, or return None if it is not numeric.

    The tensor has the dtype that a DataLoader would give the value in a batch.
    """
    if value is None or isinstance(value, str | bytes):
        return None
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(value, float | np.ndarray):
            value = np.array(value)
        dense = torch.as_tensor(value).detach().to_dense()
        flat: Tensor = dense.cpu().flatten().clone(memory_format=torch.contiguous_format)
        return flat
    return None


def _label_and_range(target: Tensor) -> tuple[Label, float, float]:
    """Return a target's label, minimum and maximum. A one-hot row's label is its index."""
    if target.is_complex():
        return None, math.nan, math.nan
    if target.numel() == 1:
        value = target.item()
        if not math.isfinite(value):
            return None, math.nan, math.nan
        return value + 0, value, value  # Adding 0 turns True into 1, and -0.0 into 0.0.
    values = target.double().nan_to_num(0, 0, 0)
    low, high = (bound.item() for bound in values.aminmax())
    is_one_hot = (low, high) == (0, 1) and values.sum() == 1
    return float(values.argmax()) if is_one_hot else None, low, high


def _is_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        if not value.is_floating_point() or value.layout != torch.strided:
            return True
        # The sum is a quick test, but it can overflow.
        return math.isfinite(value.detach().sum()) or bool(value.isfinite().all())
    if isinstance(value, np.ndarray | np.floating | float):
        return np.asarray(value).dtype.kind != "f" or bool(np.isfinite(value).all())
    return True


def class_names(labels: Sequence[Label]) -> list[str]:
    """Return ["0", "1", ...] if all the labels are class numbers, and [] otherwise."""
    if not all(isinstance(label, int) for label in labels):
        return []
    numbers = [label for label in set(labels) - {IGNORE_INDEX} if isinstance(label, int)]
    if not numbers or min(numbers) < 0 or max(numbers) >= MAX_CLASSES:
        return []
    return [str(label) for label in range(max(numbers) + 1)]


def label_groups(
    labels: Sequence[Label], *, of_any_kind: bool
) -> tuple[Sequence[str], Labels] | None:
    """Group the samples by label, so that clients can be given different mixes of labels.

    Labels that are class numbers always form groups. With `of_any_kind`, other labels do too if
    they have only a few distinct values: strings, one-hot rows, or whole numbers of any type.

    Returns:
        The names of the groups and the group of each sample, or None if there are no groups.
    """
    if names := class_names(labels):
        numbers = np.array(labels, np.int64)
        if IGNORE_INDEX in numbers:
            names.append("ignored")
        return names, np.where(numbers == IGNORE_INDEX, len(names) - 1, numbers)
    distinct = sorted(set(labels), key=str)
    are_discrete = all(
        isinstance(label, str) or (label is not None and label % 1 == 0) for label in distinct
    )
    if not (of_any_kind and are_discrete and 1 < len(distinct) <= MAX_NAMED_CLASSES):
        return None
    groups = {label: group for group, label in enumerate(distinct)}
    return list(map(str, distinct)), np.array([groups[label] for label in labels])


def class_numbering(data: Any) -> dict[str, int]:
    """Return a data set's `class_to_idx`, or {} if it has none or a transform changes its labels.

    torchvision's ImageFolder numbers the folders that it finds, so at a site that lacks one class
    all the later labels shift. Comparing the sites' numberings detects that.
    """
    while isinstance(data, Subset | DataLoader):
        data = data.dataset
    class_to_idx = getattr(data, "class_to_idx", None)
    if not isinstance(class_to_idx, Mapping) or getattr(data, "target_transform", None):
        return {}
    numbering = {
        str(name)[:60]: label
        for name, label in class_to_idx.items()
        if isinstance(label, int) and label >= 0
    }
    return numbering if len(numbering) <= MAX_CLASSES else {}


def numbering_conflict(expected: Mapping[str, int], actual: Mapping[str, int]) -> str | None:
    """Describe the first class that two `class_to_idx` mappings number differently, if any."""
    expected_labels = {name.casefold(): label for name, label in expected.items()}
    expected_names = {label: name.casefold() for name, label in expected.items()}
    for name, label in actual.items():
        key = name.casefold()
        expected_label = expected_labels.get(key)
        if expected_label not in (None, label):
            return f"its class {name} has the label {label}, and elsewhere {expected_label}"
        expected_name = expected_names.get(label, key)
        # MNIST says "0 - zero" where EMNIST says "0".
        if expected_label is None and key.split(" - ")[0] != expected_name.split(" - ")[0]:
            return f"its label {label} is the class {name}, and elsewhere {expected_name}"
    return None
