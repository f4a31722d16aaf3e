"""Load a split of an image data set. It is decoded once on each machine, and then cached.

The cache holds plain arrays, which every process maps into memory. One process at a time downloads
and decodes, under a lock that the operating system releases if that process is killed.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import filelock
import numpy as np

from ..errors import FedloomError, InputError
from ..files import atomic_writer, write_atomically
from ..settings import CacheSettings
from .catalog import ImageDatasetSpec, Indices, Labels, OnProgress, Pixels, Split
from .dataset_formats import SplitFiles, find_split_files
from .download import download, has_downloads
from .image_files import select_images
from .image_folders import folder_split_files
from .listed_images import UnsortedImages, is_listed, list_dataset, listing_stamp, read_splits


@dataclass(frozen=True)
class DecodedImages:
    """The images and labels of one split, in an order that is the same for every copy of it."""

    pixels: Pixels
    labels: Labels
    fingerprint: str  # A hash of the pixels and labels, independent of file format and order.
    notes: tuple[str, ...] = ()  # Remarks for the user on how a folder was interpreted.
    writers: tuple[str, ...] = ()  # The name of each shard of a natural partition.
    owners: Indices | None = None  # For each image, the index of its writer.


def has_local_copy(dataset: ImageDatasetSpec, split: Split, machine: CacheSettings) -> bool:
    """Return whether this machine has the files of a built-in data set's split."""
    return find_split_files(dataset, split, machine.data_dir or machine.cache_dir) is not None


def load_images(
    dataset: ImageDatasetSpec,
    split: Split,
    machine: CacheSettings,
    on_progress: OnProgress = lambda *_: None,
) -> DecodedImages:
    """Return one split of an image data set, after downloading and decoding it if necessary."""
    data_dir = machine.data_dir or machine.cache_dir
    if machine.data_dir and dataset.files and not data_dir.exists():
        raise InputError(f"data_dir {data_dir} does not exist. Correct it, or create the folder.")
    location = (dataset.root or data_dir).resolve()
    identity: tuple[object, ...] = dataset.name, location, dataset.shape, dataset.classes
    if dataset.bit_depth or dataset.isolates_records:
        identity += dataset.bit_depth, dataset.isolates_records
    if dataset.resize:
        identity += (dataset.resize,)
    if dataset.has_writers or dataset.label_column:
        identity += dataset.has_writers, dataset.site_column, dataset.label_column
    identity_hash = hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]
    entry = machine.cache_dir / "decoded" / f"{split}-{identity_hash}"
    spill_dir = machine.cache_dir if dataset.may_stay_on_disk else None
    try:
        if is_listed(dataset):
            entries = {each: entry.with_name(f"{each}-{identity_hash}") for each in get_args(Split)}
            return _load_listed(dataset, split, entries, on_progress, spill_dir)
        with _lock_entry(entry, on_progress) as report:
            files = _find_or_download(dataset, split, data_dir, report, spill_dir)
            stamp = _file_stamp(files)
            with suppress(OSError, EOFError, ValueError, KeyError):  # Not cached, or damaged.
                return _read_entry(entry, stamp)
            _write_entry(entry, stamp, decode_images(dataset, files, report, spill_dir))
            return _read_entry(entry, stamp)
    except OSError as error:
        raise FedloomError(
            f"Cannot prepare {dataset.name} in {error.filename or entry}: {error.strerror}. "
            "Choose another --data-dir or --cache-dir."
        ) from error


def _load_listed(
    dataset: ImageDatasetSpec,
    split: Split,
    entries: dict[Split, Path],
    on_progress: OnProgress,
    spill_dir: Path | None,
) -> DecodedImages:
    """Load the training or test images from Parquet files, or from a folder for each person.

    Both splits are cached at once.
    """
    with _lock_entry(entries["train"], on_progress) as report:
        listing = list_dataset(dataset)
        assert listing
        stamp = listing_stamp(listing)
        with suppress(OSError, EOFError, ValueError, KeyError):  # Not cached, or damaged.
            return _read_entry(entries[split], stamp)
        for each, images in read_splits(dataset, listing, report, spill_dir).items():
            entries[each].mkdir(exist_ok=True)
            _write_entry(entries[each], stamp, sort_images(images, spill_dir))
        return _read_entry(entries[split], stamp)


def decode_images(
    dataset: ImageDatasetSpec,
    files: SplitFiles,
    on_progress: OnProgress,
    spill_dir: Path | None = None,
) -> DecodedImages:
    """Read and check the images, and sort them by their hashes. The cache is not used."""
    pixels, labels = files.read(on_progress)
    matches_dataset = (
        pixels.dtype == np.uint8
        and pixels.shape == (len(labels), *dataset.shape)
        and len(labels) > 0
        and 0 <= labels.min() <= labels.max() < len(dataset.classes)
    )
    if not matches_dataset:
        raise InputError(
            f"The files in {files.files[0].parent} are not {dataset.name}: it has images of "
            f"{dataset.shape} with labels below {len(dataset.classes)}, and they have images of "
            f"{pixels.shape} with {len(labels)} labels up to {labels.max(initial=0)}."
        )
    return sort_images(
        UnsortedImages(pixels, labels, np.arange(len(labels)), files.notes()), spill_dir
    )


def sort_images(images: UnsortedImages, spill_dir: Path | None) -> DecodedImages:
    """Sort images by a hash of their pixels, their label and, if known, who made them.

    The sorting makes every copy of a data set give the same shards. Images that are too large for
    memory go into a temporary file in `spill_dir`, if one is given.
    """
    rows, owners = images.rows, images.owners
    tags = [b"%d" % label for label in images.labels[rows].tolist()]
    if owners is not None:
        tags = [b"%b %d" % pair for pair in zip(tags, owners[rows].tolist(), strict=True)]
    digests = [
        hashlib.sha256(images.pixels[row].tobytes() + tag).digest()
        for row, tag in zip(rows.tolist(), tags, strict=True)
    ]
    positions = sorted(range(len(digests)), key=digests.__getitem__)
    order = rows[positions]
    return DecodedImages(
        pixels=select_images(images.pixels, order, spill_dir),
        labels=images.labels[order],
        fingerprint=hashlib.sha256(b"".join(digests[each] for each in positions)).hexdigest(),
        notes=tuple(images.notes),
        writers=tuple(images.writers),
        owners=None if owners is None else owners[order],
    )


def _find_or_download(
    dataset: ImageDatasetSpec,
    split: Split,
    data_dir: Path,
    on_progress: OnProgress,
    spill_dir: Path | None,
) -> SplitFiles:
    if dataset.root:
        return folder_split_files(dataset, dataset.root, split, spill_dir)
    # An interrupted download is resumed. But if the user's own copy lacks a file, that is an
    # error, because a download would not be the data that they named.
    if not has_downloads(dataset, data_dir):
        if files := find_split_files(dataset, split, data_dir):
            return files
        other_split: Split = "test" if split == "train" else "train"
        if other_files := find_split_files(dataset, other_split, data_dir):
            folder = other_files.files[0].parent
            raise InputError(f"The {split} files of {dataset.name} are missing from {folder}.")
    download(dataset, split, data_dir, on_progress)
    files = find_split_files(dataset, split, data_dir)
    assert files, "a download goes to the folder that is searched first"
    return files


def _file_stamp(files: SplitFiles) -> list[object]:
    """Return the paths, sizes and times of a data set's files.

    The cache of its decoded images is valid until one of these changes.
    """
    stamp: list[object] = [files.cache_key] if files.cache_key else []
    for path in files.files:
        try:
            status = path.stat()
            stamp.append([os.path.realpath(path), status.st_size, status.st_mtime_ns])
        except OSError:  # For example a broken link, which the reader then reports by name.
            stamp.append(None)
    return stamp


@contextmanager
def _lock_entry(entry: Path, on_progress: OnProgress) -> Iterator[OnProgress]:
    """Lock one data set split in the image cache, and yield a function that reports progress.

    The progress also goes into a file, so that processes that wait for the lock can show it.
    """
    entry.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(entry / "lock")
    progress_file = entry / "progress"
    last_shown = None
    while True:
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0.3)
            break
        with suppress(OSError, ValueError):
            latest = json.loads(progress_file.read_bytes())
            if latest != last_shown:
                last_shown = latest
                on_progress(*latest)
    last_written = 0.0

    def report(description: str, done: int, total: int) -> None:
        nonlocal last_written
        on_progress(description, done, total)
        if time.monotonic() - last_written > 0.2:
            last_written = time.monotonic()
            progress_file.write_text(json.dumps([description, done, total]), encoding="ascii")

    try:
        yield report
    finally:
        lock.release()


def _write_entry(entry: Path, stamp: object, images: DecodedImages) -> None:
    # about.json is removed first and written last, so its presence means a complete entry.
    (entry / "about.json").unlink(missing_ok=True)
    for name in "pixels", "labels", "owners":
        if (array := getattr(images, name)) is not None:
            with atomic_writer(entry / f"{name}.npy") as file:
                np.save(file, array)
    about = {
        "stamp": stamp,
        "fingerprint": images.fingerprint,
        "notes": images.notes,
        "writers": images.writers,
    }
    write_atomically(entry / "about.json", json.dumps(about).encode())


def _read_entry(entry: Path, stamp: object) -> DecodedImages:
    about = json.loads((entry / "about.json").read_bytes())
    if about["stamp"] != stamp:
        raise ValueError("the files have changed since they were decoded")
    return DecodedImages(
        pixels=np.asarray(np.load(entry / "pixels.npy", mmap_mode="r")),  # asarray does not copy.
        labels=np.load(entry / "labels.npy"),
        fingerprint=about["fingerprint"],
        notes=tuple(about.get("notes", ())),
        writers=tuple(about.get("writers", ())),
        owners=np.load(entry / "owners.npy") if about.get("writers") else None,
    )
