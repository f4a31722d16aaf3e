"""A user's folder of images by class: FOLDER/cat/anything.jpg, FOLDER/dog/2024/anything.PNG."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import numpy as np

from ..errors import InputError
from ..settings import DataSettings
from ..text import count, listed, nearest, plain
from .catalog import Dataset, Labels, OnProgress, Split
from .folder_layout import ByClass, by_class, class_key, class_name, layout_of, passed_over
from .formats import Copy, Rows
from .image_files import Scale, read_images
from .room import taken

MOST_BYTES = 16 << 30  # of a folder's images once decoded
MOST_CLASSES_SHOWN = 30
TEST_EVERY = 5
READER = 2  # Raise it when the same files come to give other pixels: that empties the cache.


def own_dataset(
    name: str, classes: Sequence[str], data: DataSettings, root: Path | None
) -> Dataset:
    # Private images cannot be measured, so they get ImageNet's figures, as pretrained models do.
    mean, std = (
        ((0.449,), (0.226,)) if data.grey else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )
    shape = data.image_size, data.image_size, len(mean)
    return Dataset(name, shape, tuple(classes), mean, std, root=root)


def classes_in(folder: Path) -> list[str]:
    layout = layout_of(folder)
    found = {class_key(class_name(path)): path for path in (*layout.train, *layout.test)}
    if len(found) < 2:
        [only] = found.values()
        raise InputError(
            f"{folder} has images of one class, {class_name(only)}. Give it a folder for each "
            f"class, or list them with --classes. If the classes are inside {only}, name that."
        )
    # This order numbers the labels, so it must not depend on how odd bytes are spelt out.
    order = sorted(found, key=lambda key: (class_key(found[key].name), key))
    return [class_name(found[key]) for key in order]


def folder_copy(dataset: Dataset, folder: Path, split: Split, spill: Path | None = None) -> Copy:
    """One split of a folder: its train/ or test/, or else every fifth image is a test image."""
    layout = layout_of(folder)
    files, labels = _labelled(dataset, (split == "test" and layout.test) or layout.train)
    scale = Scale(layout.files)

    def read(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
        rows = read_images(files, dataset.shape, scale, on_progress, spill), labels
        return rows if layout.test else _share(dataset, rows, split, spill)

    notes = [] if layout.test else ["Every fifth image of each class is a test image."]
    notes += _strays(folder, {**layout.train, **layout.test})
    recipe = f"{READER} {len(files)} {crc32(labels.data)} {notes}"
    # The files of both parts, since they share one scale.
    return Copy(tuple(layout.files), read, recipe, lambda: [*notes, *scale.notes])


def whole_copy(dataset: Dataset, folder: Path, spill: Path | None = None) -> Copy:
    found = by_class(folder)
    files, labels = _labelled(dataset, found)
    scale, notes = scale_for(files, dataset.root), _strays(folder, found)

    def read(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
        return read_images(files, dataset.shape, scale, on_progress, spill), labels

    return Copy(tuple(files), read, notes=lambda: [*notes, *scale.notes])


def scale_for(files: Sequence[Path], trained_on: Path | None) -> Scale:
    """Further images are read on the scale of the run's own folder, while that is at hand."""
    with suppress(InputError):
        if trained_on:
            return Scale([*files, *layout_of(trained_on).files])
    return Scale(files)


def describe_classes(what: str, classes: Sequence[str], labels: Labels) -> str:
    counts = np.bincount(labels, minlength=len(classes))
    each = (f"{name} {number:,}" for name, number in zip(classes, counts, strict=True))
    return (
        f"Found {count(len(labels), what)} in {np.count_nonzero(counts)} of {len(classes)} "
        f"classes: {listed(each, MOST_CLASSES_SHOWN)}"
    )


def _strays(folder: Path, used: ByClass) -> list[str]:
    names = passed_over(folder, used)
    return [f"Passed over: {listed(map(plain, names), 5)}"] if names else []


def _labelled(dataset: Dataset, found: ByClass) -> tuple[list[Path], Labels]:
    """Classes are matched by name, so a folder that lacks one does not shift the others."""
    known = {class_key(name): label for label, name in enumerate(dataset.classes)}
    folders: dict[int, Path] = {}
    for folder in found:
        key = class_key(class_name(folder))
        # A run of release 0.1 has a ? for each byte of a name that is not UTF-8.
        label = known.get(key, known.get(class_key(folder.name)))
        if label is None or label in folders:
            raise InputError(
                f"{folder} is not a class of this run, which has "
                f"{plain(', '.join(dataset.classes))}. Rename it, or move it away; if the classes "
                f"are inside it, name it instead.{nearest(key, known)}"
            )
        folders[label] = folder
    files = [file for folder in folders.values() for file in found[folder]]
    if (size := len(files) * int(np.prod(dataset.shape))) > MOST_BYTES and not dataset.may_be_huge:
        raise InputError(
            f"The {len(files):,} images in {next(iter(found)).parent} would take "
            f"{size / 2**30:.0f} GB at {dataset.shape[0]} pixels a side, and the limit is "
            f"{MOST_BYTES >> 30}. Lower --image-size."
        )
    labels = [label for label, folder in folders.items() for _ in found[folder]]
    return files, np.array(labels, np.int64)


def _share(dataset: Dataset, rows: Rows, split: Split, spill: Path | None) -> Rows:
    """By content, and not by file name: two copies of a folder must come apart in the same way."""
    pixels, labels = rows
    digests = np.array([crc32(image.data) for image in pixels])
    is_test = np.zeros(len(labels), bool)
    for label in np.unique(labels):  # Copies of one image share a digest, and so stay together.
        mine = labels == label
        is_test |= mine & np.isin(digests, np.unique(digests[mine])[TEST_EVERY - 1 :: TEST_EVERY])
    if not is_test.any():
        raise InputError(
            f"{dataset.root} has too few images: no class has {TEST_EVERY} different ones."
        )
    chosen = np.flatnonzero(is_test == (split == "test"))
    return taken(pixels, chosen, spill), labels[chosen]
