"""What a user's labels are: class numbers, other kinds of class, or neither."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from .catalog import Labels
from .survey import Label

MOST_CLASSES = 10_000
MOST_KINDS = 100  # of labels that are not class numbers, to still count as classes
IGNORED = -100  # PyTorch's losses pass over this label
RENUMBER = "Give every site the same class_to_idx, or a target_transform that renumbers its labels."

Strata = tuple[Sequence[str], Labels]  # the groups' names, and each sample's group


def class_names(labels: Sequence[Label]) -> list[str]:
    """Empty unless the labels are class numbers."""
    numbers = [label for label in set(labels) - {IGNORED} if isinstance(label, int)]
    if not (numbers and all(isinstance(label, int) for label in labels) and min(numbers) >= 0):
        return []
    return [str(label) for label in range(max(numbers) + 1)] if max(numbers) < MOST_CLASSES else []


def strata(labels: Sequence[Label], *, of_any_kind: bool) -> Strata | None:
    """The groups that a partition spreads unevenly, if there are any.

    With `of_any_kind`, those may also be names, one-hot rows, or a few whole numbers of any type.
    """
    if names := class_names(labels):
        numbers = np.array(labels, np.int64)
        names += ["ignored"] * (IGNORED in numbers)
        return names, np.where(numbers == IGNORED, len(names) - 1, numbers)
    kinds = sorted(set(labels), key=str)
    whole = all(isinstance(kind, str) or (kind is not None and kind % 1 == 0) for kind in kinds)
    if not (of_any_kind and whole and 1 < len(kinds) <= MOST_KINDS):
        return None
    places = {kind: place for place, kind in enumerate(kinds)}
    return list(map(str, kinds)), np.array([places[label] for label in labels])


def numbering_of(data: Any) -> dict[str, int]:
    """Each class's label, if the data set tells it as torchvision's ImageFolder does. That one
    numbers the folders that it finds, so a site that lacks a class shifts all the later ones."""
    while isinstance(data, Subset | DataLoader):
        data = data.dataset
    named = getattr(data, "class_to_idx", None)
    if not isinstance(named, Mapping) or getattr(data, "target_transform", None):
        return {}
    numbered = {str(name)[:60]: n for name, n in named.items() if isinstance(n, int) and n >= 0}
    return numbered if len(numbered) <= MOST_CLASSES else {}


def clash(ours: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    """How `theirs` numbers its classes otherwise, if it does."""
    numbers = {name.casefold(): number for name, number in ours.items()}
    names = {number: name.casefold() for name, number in ours.items()}
    for name, number in theirs.items():
        if (known := numbers.get(word := name.casefold())) not in (None, number):
            return f"its class {name} has the label {number}, and elsewhere {known}"
        other = names.get(number, word)
        # MNIST says "0 - zero" where EMNIST says "0".
        if known is None and word.split(" - ")[0] != other.split(" - ")[0]:
            return f"its label {number} is the class {name}, and elsewhere {other}"
    return None
