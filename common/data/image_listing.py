"""What is known about a set of images before any is decoded: each one's class and author.

A *writer* is whoever a data set says that an image came from, such as a person or a device.
`writer_folders.py` and `parquet_images.py` make these listings, and `listed_images.py` reads them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .catalog import Indices, Labels
from .image_files import ImageFiles


@dataclass(frozen=True)
class ImageListing:
    """The training or test images, with each one's class and writer (the person or device).

    Attributes:
        images: The encoded images.
        files: The files that hold them.
        classes: The class names. A run may number them otherwise.
        labels: For each image, the index of its class in `classes`.
        writers: The writers' names, in the order of their shards.
        owners: For each image, the index of its writer. It is None if there are no writers.
    """

    images: ImageFiles
    files: Sequence[str]
    classes: Sequence[str]
    labels: Labels
    writers: Sequence[str] = ()
    owners: Indices | None = None


@dataclass(frozen=True)
class DatasetListing:
    """The splits of a data set, and remarks for the user on what was left out."""

    train: ImageListing
    test: ImageListing | None  # It is None if the data set has no labeled test images.
    classes: Sequence[str]  # Those of both splits, in the order that gives them their labels.
    notes: Sequence[str] = ()


def number_order(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts names with their numbers by value, so that w2 comes before w10."""
    parts = re.split("([0-9]{1,100})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
