"""Read images from Parquet files or from a folder for each person, and split off a test set."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..text import did_you_mean, format_list, sanitize
from .catalog import ImageDatasetSpec, Indices, Labels, OnProgress, Pixels, Split
from .holdout import hash_contents
from .image_files import BitDepthConverter, ImageFile, ImageFiles, read_images
from .image_folders import (
    READER_VERSION,
    choose_test_images,
    describe_test_share,
    name_key,
    refuse_too_many,
)
from .image_listing import DatasetListing, ImageListing
from .parquet_images import find_image_column, list_parquet
from .writer_folders import list_test_folder, list_writer_folder


@dataclass(frozen=True)
class UnsortedImages:
    """Decoded images and their labels, before they are sorted by their content.

    The arrays may hold both training and test images. `rows` has the indices of those that belong
    to the set that this object stands for.
    """

    pixels: Pixels
    labels: Labels
    rows: Indices
    notes: Sequence[str] = ()
    writers: Sequence[str] = ()
    owners: Indices | None = None  # For each image, the index of its writer.


def is_listed(dataset: ImageDatasetSpec) -> bool:
    """Return whether an image data set is in Parquet files or has a folder for each person."""
    return bool(dataset.root and (dataset.has_writers or find_image_column(dataset.root)))


def list_dataset(dataset: ImageDatasetSpec) -> DatasetListing | None:
    """List a data set's images and their labels, without decoding the images.

    This handles two layouts: Parquet files, and a folder with a subfolder for each person who made
    images. It returns None for any other kind of data set.
    """
    root, site_column = dataset.root, dataset.site_column
    if not root:
        return None
    if find_image_column(root):
        if dataset.has_writers and not site_column:
            raise InputError(
                f"For a natural partition of {root}, name the column of its writers, as in "
                "--site-column writer_id."
            )
        if site_column and not dataset.has_writers:
            raise InputError("site_column is for --partition natural. Leave out one of the two.")
        return list_parquet(root, label_column=dataset.label_column, site_column=site_column)
    for name, column in ("site_column", site_column), ("label_column", dataset.label_column):
        if column:
            raise InputError(
                f"{name} is for images in Parquet files, and {root} has none. Leave it out. For a "
                "client of each folder in WRITER/CLASS, use --partition natural."
            )
    return list_writer_folder(root) if dataset.has_writers else None


def list_test_set(dataset: ImageDatasetSpec, path: Path) -> ImageListing | None:
    """List the images of a test set that the user has given apart from the training data.

    Returns None for an ordinary folder with a subfolder for each class, which other code reads.
    """
    if find_image_column(path):
        return list_parquet(
            path, label_column=dataset.label_column, site_column=dataset.site_column, for_test=True
        ).train
    return list_test_folder(path, dataset.classes) if dataset.has_writers else None


def listing_stamp(listing: DatasetListing) -> str:
    """Return a hash of the paths, sizes and modification times of a data set's files.

    The cache of its decoded images is valid until this hash changes.
    """
    digest = hashlib.sha256(ascii((READER_VERSION, listing.notes)).encode())
    for split in filter(None, (listing.train, listing.test)):
        for file in split.files:
            with suppress(OSError):  # For example a broken link, which the reader then reports.
                status = os.stat(file)  # noqa: PTH116
                digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
        digest.update(os.fsencode("\0".join(split.files)))
    return digest.hexdigest()


def read_splits(
    dataset: ImageDatasetSpec,
    listing: DatasetListing,
    on_progress: OnProgress,
    spill_dir: Path | None,
) -> dict[Split, UnsortedImages]:
    """Decode each image of a data set once, and return its training and its test images."""
    converter = shared_bit_depth([], dataset)
    train = listing.train
    pixels, labels = read_listing(dataset, train, converter, on_progress, spill_dir)
    if listing.test:
        test_pixels, test_labels = read_listing(
            dataset, listing.test, converter, on_progress, spill_dir
        )
        train_rows, test_rows = np.arange(len(labels)), np.arange(len(test_labels))
        notes = [*listing.notes, *converter.notes]
    else:
        is_test = choose_test_images(dataset, pixels, labels)
        if train.owners is not None:
            is_test &= ~_needed_for_training(dataset, train, pixels, is_test)
        if not is_test.any():
            raise InputError(f"{dataset.root} has too few images to set some aside as a test set.")
        test_pixels, test_labels = pixels, labels
        train_rows, test_rows = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        notes = [describe_test_share(dataset), *listing.notes, *converter.notes]
    return {
        "train": UnsortedImages(pixels, labels, train_rows, notes, train.writers, train.owners),
        "test": UnsortedImages(test_pixels, test_labels, test_rows, notes),
    }


def read_listing(
    dataset: ImageDatasetSpec,
    listing: ImageListing,
    converter: BitDepthConverter,
    on_progress: OnProgress,
    spill_dir: Path | None,
) -> tuple[Pixels, Labels]:
    """Decode the images in `listing`, and return their pixels and their labels.

    The labels are matched by class name to the run's own class numbers. Raises InputError for a
    class that the run does not have.
    """
    # An exact match comes first, because Parquet files may have both the classes A and a.
    known = {name_key(name): label for label, name in enumerate(dataset.classes)}
    exact = {name: label for label, name in enumerate(dataset.classes)}
    numbers = [exact.get(name, known.get(name_key(name), -1)) for name in listing.classes]
    labels = np.array(numbers, np.int64)[listing.labels]
    if (labels < 0).any():
        row = int(labels.argmin())
        name = listing.classes[listing.labels[row]]
        file = listing.files[row if listing.files is listing.images else 0]
        raise InputError(
            f"{file} has the class {name}, which is not one of this run's: "
            f"{sanitize(format_list(dataset.classes, 30))}.{did_you_mean(name, dataset.classes)}"
        )
    refuse_too_many(dataset, len(labels), dataset.root or Path(listing.files[0]).parent)
    shape, resize = dataset.shape, dataset.resize
    return read_images(listing.images, shape, converter, on_progress, spill_dir, resize), labels


def shared_bit_depth(images: ImageFiles, dataset: ImageDatasetSpec) -> BitDepthConverter:
    """Return a converter to 8 bits that scales `images` as the data set's own images are scaled.

    If the data set's files are gone, `images` alone decide the scale.
    """

    def find_others() -> Iterator[ImageFile]:
        with suppress(InputError):
            if found := list_dataset(dataset):
                yield from found.train.images
                yield from found.test.images if found.test else ()

    may_infer = not dataset.isolates_records
    return BitDepthConverter(
        images, dataset.bit_depth, may_infer=may_infer, find_others=find_others
    )


def _needed_for_training(
    dataset: ImageDatasetSpec, listing: ImageListing, pixels: Pixels, is_test: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a mask of the images that must be moved from the test set back to training.

    Each writer (the person or device that made an image) becomes one client. If all of a writer's
    images were chosen for testing, that client would have nothing to train on. So those images are
    moved back, together with any duplicates of them.
    """
    assert listing.owners is not None
    is_needed = ~np.isin(listing.owners, listing.owners[~is_test])
    if not is_needed.any():
        return is_needed
    if dataset.isolates_records:  # One more image would move all the others to the test set.
        writer = listing.writers[listing.owners[is_needed.argmax()]]
        raise InputError(
            f"All images of the writer {writer} fall into the test set, which leaves none to train "
            f"on under record dp. Give {dataset.root} a test part, or remove that writer."
        )
    keys = hash_contents(image.tobytes() for image in pixels)
    return np.isin(keys, keys[is_needed])
