"""Room for decoded images: in memory or, if they are many, in a nameless file that is mapped."""

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from .catalog import Labels, Pixels

MOST_IN_MEMORY = 256 << 20  # bytes


def room_for(shape: tuple[int, ...], folder: Path | None) -> Pixels:
    """Without a `folder`, always in memory. The file goes with the array, even in a crash."""
    if folder is None or (size := math.prod(shape)) <= MOST_IN_MEMORY:
        return np.empty(shape, np.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < 2 * size:  # A mapped file cannot report a full disk.
        raise InputError(
            f"The images take {size / 1e9:.1f} GB, and {folder} needs room for twice that. Choose "
            "another --cache-dir, or lower --image-size."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=shape))


def taken(pixels: Pixels, rows: Labels, folder: Path | None) -> Pixels:
    """pixels[rows]"""
    result = room_for((len(rows), *pixels.shape[1:]), folder)
    for start in range(0, len(rows), 256):
        result[start : start + 256] = pixels[rows[start : start + 256]]
    return result
