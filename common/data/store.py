"""A split of a data set, decoded once per machine, in an order that all copies share.

Decoded images lie in the cache as plain arrays that every process maps into memory. One process
at a time downloads and decodes, under a lock that the system releases if that process is killed.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from ..errors import FedloomError, InputError
from ..files import replace, replacing
from ..settings import Storage
from .catalog import Dataset, Labels, OnProgress, Pixels, Split
from .download import download, has_downloads
from .folders import folder_copy
from .formats import Copy, find_copy
from .room import taken


@dataclass(frozen=True)
class Images:
    pixels: Pixels
    labels: Labels
    fingerprint: str  # of pixels and labels, whatever the files' format and order
    notes: tuple[str, ...] = ()  # for the user, on how a folder was understood


def has_copy(dataset: Dataset, split: Split, machine: Storage) -> bool:
    return find_copy(dataset, split, machine.data_dir or machine.cache_dir) is not None


def load_images(
    dataset: Dataset, split: Split, machine: Storage, on_progress: OnProgress = lambda *_: None
) -> Images:
    data_dir = machine.data_dir or machine.cache_dir
    if machine.data_dir and dataset.files and not data_dir.exists():
        raise InputError(f"data_dir {data_dir} does not exist. Correct it, or create the folder.")
    origin = dataset.name, (dataset.root or data_dir).resolve(), dataset.shape, dataset.classes
    place = hashlib.sha256(ascii(origin).encode()).hexdigest()[:12]
    entry = machine.cache_dir / "decoded" / f"{split}-{place}"
    try:
        with _turn(entry, on_progress) as report:
            spill = machine.cache_dir if dataset.may_be_huge else None
            copy = _obtain(dataset, split, data_dir, report, spill)
            stamp = _stamp(copy)
            with suppress(OSError, EOFError, ValueError, KeyError):  # not cached, or damaged
                return _open(entry, stamp)
            _save(entry, stamp, decode(dataset, split, copy, report, spill))
            return _open(entry, stamp)
    except OSError as error:
        raise FedloomError(
            f"Cannot prepare {dataset.name} in {error.filename or entry}: {error.strerror}. "
            "Choose another --data-dir or --cache-dir."
        ) from error


def _stamp(copy: Copy) -> list[object]:
    """While this stays the same, so do the decoded images."""
    stamp: list[object] = [copy.recipe] if copy.recipe else []
    for path in copy.files:
        try:
            status = path.stat()
            stamp.append([os.path.realpath(path), status.st_size, status.st_mtime_ns])
        except OSError:  # such as a broken link, which the reader then names
            stamp.append(None)
    return stamp


def _obtain(
    dataset: Dataset, split: Split, data_dir: Path, on_progress: OnProgress, spill: Path | None
) -> Copy:
    if dataset.root:
        return folder_copy(dataset, dataset.root, split, spill)
    # An earlier download that was cut short goes on. A user's own copy that lacks a file is an
    # error, since a download would not be what they named.
    if not has_downloads(dataset, data_dir):
        if copy := find_copy(dataset, split, data_dir):
            return copy
        other: Split = "test" if split == "train" else "train"
        if rest := find_copy(dataset, other, data_dir):
            folder = rest.files[0].parent
            raise InputError(f"The {split} files of {dataset.name} are missing from {folder}.")
    download(dataset, split, data_dir, on_progress)
    copy = find_copy(dataset, split, data_dir)
    assert copy, "a download lands where find_copy looks first"
    return copy


@contextmanager
def _turn(entry: Path, on_progress: OnProgress) -> Iterator[OnProgress]:
    """Hold the entry's lock. Those who wait for it show the holder's progress as their own."""
    entry.mkdir(parents=True, exist_ok=True)
    lock, board = filelock.FileLock(entry / "lock"), entry / "progress"
    seen, posted = None, 0.0
    while True:
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0.3)
            break
        with suppress(OSError, ValueError):
            if (latest := json.loads(board.read_bytes())) != seen:
                on_progress(*(seen := latest))

    def report(step: str, done: int, total: int) -> None:
        nonlocal posted
        on_progress(step, done, total)
        if time.monotonic() - posted > 0.2:
            posted = time.monotonic()
            board.write_text(json.dumps([step, done, total]), encoding="ascii")

    try:
        yield report
    finally:
        lock.release()


def decode(
    dataset: Dataset, split: Split, copy: Copy, on_progress: OnProgress, spill: Path | None = None
) -> Images:
    pixels, labels = copy.read(copy, split, on_progress)
    fits = (
        pixels.dtype == np.uint8
        and pixels.shape == (len(labels), *dataset.shape)
        and len(labels) > 0
        and 0 <= labels.min() <= labels.max() < len(dataset.classes)
    )
    if not fits:
        raise InputError(
            f"The files in {copy.files[0].parent} are not {dataset.name}: it has images of "
            f"{dataset.shape} with labels below {len(dataset.classes)}, and they have images of "
            f"{pixels.shape} with {len(labels)} labels up to {labels.max(initial=0)}."
        )
    # The canonical order is that of the rows' own hashes.
    digests = [
        hashlib.sha256(image.tobytes() + b"%d" % label).digest()
        for image, label in zip(pixels, labels, strict=True)
    ]
    order = np.array(sorted(range(len(digests)), key=digests.__getitem__))
    fingerprint = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
    return Images(taken(pixels, order, spill), labels[order], fingerprint, (*copy.notes(),))


def _save(entry: Path, stamp: object, images: Images) -> None:
    (entry / "about.json").unlink(missing_ok=True)  # It is written last, and vouches for the rest.
    for name, array in ("pixels", images.pixels), ("labels", images.labels):
        with replacing(entry / f"{name}.npy") as file:
            np.save(file, array)
    about = {"stamp": stamp, "fingerprint": images.fingerprint, "notes": images.notes}
    replace(entry / "about.json", json.dumps(about).encode())


def _open(entry: Path, stamp: object) -> Images:
    about = json.loads((entry / "about.json").read_bytes())
    if about["stamp"] != stamp:
        raise ValueError("the files have changed since they were decoded")
    pixels = np.asarray(np.load(entry / "pixels.npy", mmap_mode="r"))  # still mapped
    notes = tuple(about.get("notes", ()))
    return Images(pixels, np.load(entry / "labels.npy"), about["fingerprint"], notes)
