"""Hash the items of a user's own data set, to choose the held-out ones and to detect changes.

A data set may augment its items at random. Every item is therefore read with the same seed, which
makes what is read depend on the item alone, and not on its position or on earlier reads.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device import CPU, seed_everything, seeded
from .dataset_access import leaves
from .holdout import Keys, hash_contents, scramble
from .item_stats import target_key, target_of, to_flat_tensor

# This many reads are repeated, to notice a random generator that the data set keeps for itself.
REPEATED_READS = 200
ROW_NUMBER_KEYS = ("id", "idx", "index")  # A dict may hold an item's position under these keys.
MAX_OBJECT_DEPTH = 3  # How far the attributes of an unknown object, such as a graph, are followed.


class ItemHashes(NamedTuple):
    """The hashes of a data set's items. Each array has an entry for each item."""

    keys: Keys | None  # Of the inputs. None if they are not repeatable, or are all the same.
    contents: Keys  # Of the inputs and the target, as far as each of those is repeatable.


def hash_items(read_item: Callable[[int], Any], num_items: int) -> ItemHashes:
    """Hash the inputs and the target of each item in a data set.

    The random generators get the same seed before each item is read, so that random augmentation
    does not change the hashes.
    """

    def inputs_and_target(row: int) -> list[bytes]:
        seed_everything(CPU, 0)
        try:
            item = read_item(row)
            parts = _without_target(item), target_of(item)
            return [b"".join(_encode(part, MAX_OBJECT_DEPTH)) for part in parts]
        except Exception:  # The preflight check reads the item again, and reports the error.
            return [b"", b""]

    def hash_rows(rows: Iterable[int]) -> Keys:
        contents = chain.from_iterable(map(inputs_and_target, rows))
        return hash_contents(contents).reshape(-1, 2)

    with seeded(0):
        hashes = hash_rows(range(num_items))
        repeated = np.linspace(0, num_items - 1, REPEATED_READS).astype(np.int64)
        is_repeatable = (hash_rows(repeated.tolist()) == hashes[repeated]).all(0)
    keys, targets = (hashes * is_repeatable).T
    are_all_alike = num_items > 1 and (keys == keys[0]).all()
    if is_repeatable[0] and not are_all_alike:
        return ItemHashes(keys, scramble(keys) ^ targets)
    # Such items are split by position, so their order is part of their content.
    return ItemHashes(None, scramble(keys + np.arange(num_items, dtype=np.uint64)) ^ targets)


def _without_target(item: Any) -> Any:
    """Return the parts of an item that are its inputs. A dict's are sorted by their keys."""
    if isinstance(item, Mapping):
        skipped = target_key(item), *ROW_NUMBER_KEYS
        names = [name for name in item if name not in skipped] or list(item)
        return [item[name] for name in sorted(names, key=str)]
    return item[:-1] if isinstance(item, tuple | list) and len(item) > 1 else item


def _encode(value: object, depth: int) -> Iterator[bytes]:
    """Yield the bytes to hash for each value nested in `value`, each preceded by its length."""
    for leaf in leaves(value):
        content = _plain_bytes(leaf)
        if content is not None:
            yield len(content).to_bytes(8) + content
        elif depth:
            yield from _encode(getattr(leaf, "__dict__", ()), depth - 1)


def _plain_bytes(value: object) -> bytes | None:
    """Return the bytes of a text, a number, an array or an image, or None for any other object."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | PurePath):
        return str(value).encode(errors="replace")
    if isinstance(value, Tensor):
        flat = to_flat_tensor(value)
        return None if flat is None else flat.view(torch.uint8).numpy().tobytes()
    with suppress(Exception):
        array = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
        if array.dtype != object:
            return bytes(array.tobytes())
        if array.ndim:  # The array's own bytes would be addresses.
            return b"".join(_encode(array.tolist(), 0))
    return None
