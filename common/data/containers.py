"""The objects that people keep data in: how many items each has, one of them, and a part of it.

Those are a Dataset, a list, an array, a DataFrame, and a tuple or dict of arrays, whose rows are
the items, as in a TensorDataset. `loaders.py` has the DataLoader.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from ..errors import InputError

MOST_STREAMED, MOST_STREAMED_BYTES = 5_000_000, 8 << 30


class Stream(IterableDataset[Any]):
    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def drained(stream: Iterable[Any], name: str) -> list[Any]:
    """A stream is read once. It may come in another order next time, and mix up the holdout."""
    items, size = [], 0
    for item in stream:
        items.append(item)
        size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(item))
        if len(items) > MOST_STREAMED or size > MOST_STREAMED_BYTES:
            raise InputError(
                f"{name} is a stream of more than {MOST_STREAMED:,} items or "
                f"{MOST_STREAMED_BYTES >> 30} GB, and a stream is held in memory. Let it end "
                "sooner, or give a Dataset with __getitem__ and __len__."
            )
    return items


def is_array(thing: object) -> bool:
    """A tensor, or an array of NumPy's, SciPy's or pandas'."""
    shape = None if isinstance(thing, Dataset) else getattr(thing, "shape", None)
    return bool(shape) and hasattr(thing, "ndim")


def columns_of(data: object) -> list[Any]:
    parts = data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple) else ()
    return list(parts) if all(map(is_array, parts)) else []


def length(data: Any, name: str) -> int:
    if columns := columns_of(data):
        if len(sizes := {column.shape[0] for column in columns}) > 1:
            raise InputError(f"The arrays of {name} differ in length: {sorted(sizes)}.")
        return int(sizes.pop())
    if is_array(data):
        return int(data.shape[0])
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return len(data) if indexable and not isinstance(data, str | bytes) else 0


def item(data: Any, row: int) -> Any:
    if isinstance(data, Dataset | list):
        return data[row]
    if columns_of(data):
        return _each_column(data, lambda column: item(column, row))
    found = data.iloc[row] if hasattr(data, "iloc") else data[row]
    return found.to_dict() if hasattr(found, "iloc") else found


def part(data: Any, rows: list[int]) -> Any:
    """These rows, in an object of the same kind. Of any other Dataset, that is a Subset."""
    if columns_of(data):
        return _each_column(data, lambda column: part(column, rows))
    if is_array(data):
        return data.iloc[rows] if hasattr(data, "iloc") else data[rows]
    if type(data) is TensorDataset:
        return TensorDataset(*(tensor[rows] for tensor in data.tensors))
    if type(data) in (list, tuple):
        return type(data)(data[row] for row in rows)
    return data.select(rows) if hasattr(data, "column_names") else Subset(data, rows)


def _each_column(data: Any, take: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: take(column) for name, column in data.items()}
    return tuple(map(take, data))


def sites_in(data: Any, name: str) -> dict[str, Any] | None:
    """By name, if `data` is a data set for each client, and not one data set."""
    if isinstance(data, Mapping) and data:
        first, value = next(iter(data.items()))
        if isinstance(first, str) or _is_site(value):
            return {str(site): each for site, each in data.items()}
    if isinstance(data, list | tuple) and data and _is_site(data[0]) and not columns_of(data):
        return {f"{name}[{index}]": each for index, each in enumerate(data)}
    return None


def _is_site(thing: object) -> bool:
    if isinstance(thing, list):  # [input, target] is an item, and a list of items is a site.
        return all(isinstance(each, tuple | list | Mapping) for each in thing)
    if isinstance(thing, tuple | Mapping | Tensor | np.ndarray | str | bytes):
        return False
    return isinstance(thing, Dataset | DataLoader) or hasattr(thing, "__getitem__")


def leaves(thing: object) -> Iterator[Any]:
    """What is inside any nest of tuples, lists, dicts and dataclasses."""
    if isinstance(thing, Mapping | tuple | list):
        for each in thing.values() if isinstance(thing, Mapping) else thing:
            yield from leaves(each)
    elif is_dataclass(thing):
        yield from leaves([getattr(thing, field.name) for field in fields(thing)])
    else:
        yield thing


def moved(thing: Any, device: torch.device) -> Any:
    """The same nest, with its tensors on `device`."""
    if hasattr(thing, "to"):
        return thing.to(device)
    if all(leaf.device == device for leaf in leaves(thing) if isinstance(leaf, Tensor)):
        return thing
    if isinstance(thing, Mapping):
        return {name: moved(each, device) for name, each in thing.items()}
    if is_dataclass(thing) and not isinstance(thing, type):
        return replace(thing, **{name: moved(each, device) for name, each in vars(thing).items()})
    return like(thing, [moved(each, device) for each in thing])


def like(sequence: Sequence[Any], parts: list[Any]) -> Any:
    """`parts` as a list, a tuple or a named tuple, whichever `sequence` is."""
    kind: Any = type(sequence)
    return kind(*parts) if hasattr(sequence, "_fields") else kind(parts)
