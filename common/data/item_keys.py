"""Hash the items of a user's own data set, to give each the key that decides its side.

A data set may augment its items at random. Every item is therefore read with the same seed, which
makes what is read depend on the item alone, and not on its position or on earlier reads.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..device import CPU, seed_everything, seeded
from .dataset_access import leaves
from .holdout import Keys, hash_contents
from .item_stats import target_key, to_flat_tensor

# This many reads are repeated, to notice a random generator that the data set keeps for itself.
REPEATED_READS = 200
ROW_NUMBER_KEYS = ("id", "idx", "index")  # A dict may hold an item's position under these keys.
MAX_OBJECT_DEPTH = 3  # How far the attributes of an unknown object, such as a graph, are followed.


def hash_items(read_item: Callable[[int], Any], num_items: int) -> Keys | None:
    """Return each item's key, or None if the keys are not repeatable or are all the same."""

    def content(row: int) -> bytes:
        seed_everything(CPU, 0)
        try:
            return b"".join(_encode(_without_target(read_item(row)), MAX_OBJECT_DEPTH))
        except Exception:  # The preflight check reads the item again, and reports the error.
            return b""

    with seeded(0):
        keys = hash_contents(map(content, range(num_items)))
        repeated = np.linspace(0, num_items - 1, REPEATED_READS).astype(np.int64)
        is_repeatable = np.array_equal(
            hash_contents(map(content, repeated.tolist())), keys[repeated]
        )
    are_all_alike = num_items > 1 and (keys == keys[0]).all()
    return keys if is_repeatable and not are_all_alike else None


def _without_target(item: Any) -> Any:
    """Return the parts of an item that are its inputs. A dict's are sorted by their keys."""
    if isinstance(item, Mapping):
        skipped = target_key(item), *ROW_NUMBER_KEYS
        names = [name for name in item if name not in skipped] or list(item)
        return [item[name] for name in sorted(names, key=str)]
    return item[:-1] if isinstance(item, tuple | list) and len(item) > 1 else item


def _encode(value: object, depth: int) -> Iterator[bytes]:
    """Yield the bytes of each value inside `value`, each after its length."""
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
