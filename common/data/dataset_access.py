"""Count, index and subset a user's data in the same way, whatever its Python type.

Those objects are a Dataset, a list, an array, a DataFrame, a DataLoader, and a tuple or dict of
arrays whose rows are the items, as in a TensorDataset. The file ends with functions for nested
values, such as a batch that is a dict of tensors.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from ..device import seeded
from ..errors import InputError

MAX_STREAMED_ITEMS = 5_000_000
MAX_STREAMED_BYTES = 8 << 30

Loader = DataLoader[Any]


# Data sets


def array_columns(data: object) -> list[Any]:
    """Return the arrays of a tuple or dict that holds only arrays, and [] for anything else."""
    if not isinstance(data, Mapping | tuple):
        return []
    columns = list(data.values() if isinstance(data, Mapping) else data)
    return columns if all(map(_is_array, columns)) else []


def count_items(data: Any, name: str) -> int:
    """Return the number of items in a data set, or 0 if the object cannot be indexed."""
    if columns := array_columns(data):
        lengths = {column.shape[0] for column in columns}
        if len(lengths) > 1:
            raise InputError(f"The arrays of {name} differ in length: {sorted(lengths)}.")
        return int(lengths.pop())
    if _is_array(data):
        return int(data.shape[0])
    is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return len(data) if is_indexable and not isinstance(data, str | bytes) else 0


def get_item(data: Any, row: int) -> Any:
    """Return one item of a data set. A row of a DataFrame becomes a dict."""
    if isinstance(data, Dataset | list):
        return data[row]
    if array_columns(data):
        return _map_columns(lambda column: get_item(column, row), data)
    item = data.iloc[row] if hasattr(data, "iloc") else data[row]
    return item.to_dict() if hasattr(item, "iloc") else item


def select_rows(data: Any, rows: list[int]) -> Any:
    """Return some rows of a data set as an object of the same type, or else as a torch Subset."""
    if array_columns(data):
        return _map_columns(lambda column: select_rows(column, rows), data)
    if _is_array(data):
        return data.iloc[rows] if hasattr(data, "iloc") else data[rows]
    if type(data) is TensorDataset:
        return TensorDataset(*(tensor[rows] for tensor in data.tensors))
    if type(data) in (list, tuple):
        return type(data)(data[row] for row in rows)
    is_hugging_face_dataset = hasattr(data, "column_names")
    return data.select(rows) if is_hugging_face_dataset else Subset(data, rows)


def datasets_by_site(data: Any, name: str) -> dict[str, Any] | None:
    """Return each site's data set by name, or None if `data` is a single data set."""
    if isinstance(data, Mapping) and data:
        first_key, first_value = next(iter(data.items()))
        if isinstance(first_key, str) or _is_dataset(first_value):
            return {str(site): dataset for site, dataset in data.items()}
    if isinstance(data, list | tuple) and data and _is_dataset(data[0]) and not array_columns(data):
        return {f"{name}[{index}]": dataset for index, dataset in enumerate(data)}
    return None


def _is_dataset(value: object) -> bool:
    """Return whether an element of a list or dict is a whole data set, and not one item."""
    if isinstance(value, list):  # [input, target] is an item, and a list of items is a data set.
        return all(isinstance(each, tuple | list | Mapping) for each in value)
    if isinstance(value, tuple | Mapping | Tensor | np.ndarray | str | bytes):
        return False
    return isinstance(value, Dataset | DataLoader) or hasattr(value, "__getitem__")


def _is_array(value: object) -> bool:
    """Return whether the value is a tensor, or an array of NumPy, SciPy or pandas."""
    shape = None if isinstance(value, Dataset) else getattr(value, "shape", None)
    return bool(shape) and hasattr(value, "ndim")


def _map_columns(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: function(column) for name, column in data.items()}
    return tuple(map(function, data))


# Streams


class IterableList(IterableDataset[Any]):
    """An IterableDataset over a list, for user code that gave one and expects one back."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def read_stream(stream: Iterable[Any], name: str) -> list[Any]:
    """Read all the items of a stream, such as an IterableDataset, into memory.

    A stream is read only once, because a second pass may have another order, which would mix the
    holdout into the training data.
    """
    items = []
    num_bytes = 0
    for item in stream:
        items.append(item)
        num_bytes += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(item))
        if len(items) > MAX_STREAMED_ITEMS or num_bytes > MAX_STREAMED_BYTES:
            raise InputError(
                f"{name} is a stream of more than {MAX_STREAMED_ITEMS:,} items or "
                f"{MAX_STREAMED_BYTES >> 30} GB, and a stream is held in memory. Let it end "
                "sooner, or give a Dataset with __getitem__ and __len__."
            )
    return items


# DataLoaders


def has_custom_batch_sampler(loader: Loader) -> bool:
    """Return whether the loader was given a batch_sampler, for example to group rows by length."""
    return loader.batch_size is None and loader.batch_sampler is not None


def visits_each_row_once(loader: Loader) -> bool:
    """Return whether an epoch of the loader takes each of its rows once, in order or shuffled."""
    sampler: Any = loader.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    is_standard = type(sampler) in (SequentialSampler, SubsetRandomSampler)
    return is_standard and not has_custom_batch_sampler(loader)


def draw_batch_rows(loader: Loader) -> Iterator[list[int]]:
    """Return the row numbers of each batch in one epoch of the loader, without loading any item."""
    reseed_loader(loader)
    batches = loader.batch_sampler or ([row] for row in loader.sampler)
    return ([int(row) for row in batch] for batch in batches)


def sampled_rows(loader: Loader, num_items: int) -> list[int]:
    """Return the rows of its data set that a loader draws from.

    Many users give each site a loader over the same data set, with a sampler for the site's share.
    """
    covers_all = type(loader.sampler) in (SequentialSampler, RandomSampler, WeightedRandomSampler)
    if covers_all and not has_custom_batch_sampler(loader):
        return list(range(num_items))
    with seeded(0):
        reseed_loader(loader)
        batches = draw_batch_rows(loader) if has_custom_batch_sampler(loader) else [loader.sampler]
        rows = [int(row) for batch in batches for row in batch]
    return list(range(num_items)) if len(rows) >= num_items else sorted(set(rows))


def reseed_loader(loader: Loader) -> None:
    """Seed a loader's own generators from PyTorch's global one.

    Otherwise their state would depend on which client or round used the loader last.
    """
    for owner in loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None):
        generator = getattr(owner, "generator", None)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(int(torch.randint(2**62, ())))


def loader_with_data(
    loader: Loader, data: Any, *, shuffle: bool = False, keep_last: bool = False
) -> Loader:
    """Return a DataLoader with the same options over other data.

    `keep_last` turns its drop_last option off.
    """
    drop_last = loader.drop_last and not keep_last
    return DataLoader(data, loader.batch_size, shuffle, drop_last=drop_last, **_options(loader))


def loader_without_rows(loader: Loader, rows: Set[int]) -> Loader:
    """Return a DataLoader with the same options and sampler that skips the given rows."""
    batch_sampler: Any
    if has_custom_batch_sampler(loader):
        batch_sampler = _FilteredSampler(loader.batch_sampler or (), rows)
    else:
        sampler = _FilteredSampler(loader.sampler, rows)
        if loader.batch_size is None:
            return DataLoader(loader.dataset, None, sampler=sampler, **_options(loader))
        batch_sampler = BatchSampler(sampler, loader.batch_size, loader.drop_last)
    return DataLoader(loader.dataset, batch_sampler=batch_sampler, **_options(loader))


def _options(loader: Loader) -> dict[str, Any]:
    names = "collate_fn", "num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context"
    return {name: getattr(loader, name) for name in names}


class _FilteredSampler:
    """Wraps a sampler or a batch sampler, and leaves out some rows."""

    def __init__(self, sampler: Iterable[Any], excluded: Set[int]) -> None:
        self._sampler = sampler
        self._excluded = excluded

    def __iter__(self) -> Iterator[Any]:
        for drawn in self._sampler:
            is_batch = getattr(drawn, "ndim", isinstance(drawn, Iterable))
            if not is_batch:
                if int(drawn) not in self._excluded:
                    yield drawn
            elif remaining := [row for row in drawn if int(row) not in self._excluded]:
                yield remaining

    def __len__(self) -> int:
        return sum(1 for _ in self)


# Nested values


def leaves(nested: object) -> Iterator[Any]:
    """Yield the values inside any nesting of tuples, lists, dicts and dataclasses."""
    if isinstance(nested, Mapping | tuple | list):
        for child in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(child)
    elif is_dataclass(nested):
        yield from leaves([getattr(nested, field.name) for field in fields(nested)])
    else:
        yield nested


def to_device(nested: Any, device: torch.device) -> Any:
    """Return a nested value with the same structure, and all its tensors on `device`."""
    if hasattr(nested, "to"):
        return nested.to(device)
    if all(leaf.device == device for leaf in leaves(nested) if isinstance(leaf, Tensor)):
        return nested
    if isinstance(nested, Mapping):
        return {name: to_device(child, device) for name, child in nested.items()}
    if is_dataclass(nested) and not isinstance(nested, type):
        moved = {name: to_device(child, device) for name, child in vars(nested).items()}
        return replace(nested, **moved)
    return sequence_like(nested, [to_device(child, device) for child in nested])


def sequence_like(example: Sequence[Any], values: list[Any]) -> Any:
    """Return `values` as a list, a tuple or a named tuple, whichever `example` is."""
    sequence_type: Any = type(example)
    return sequence_type(*values) if hasattr(example, "_fields") else sequence_type(values)
