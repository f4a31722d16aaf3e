"""Read a user's folder of images, which has a subfolder for each class.

    FOLDER/cat/anything.jpg              FOLDER/train/cat/anything.jpg
    FOLDER/dog/2024/anything.PNG   or    FOLDER/test/cat/anything.jpg

The first half of this file turns such a folder into a data set. The second half works out, from
names alone, which subfolders are splits and which are classes. `image_files.py` opens the files.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..settings import DataSettings
from ..text import did_you_mean, format_list, pluralize, sanitize
from .catalog import ImageDatasetSpec, Labels, OnProgress, Pixels, Split
from .dataset_formats import LabeledPixels, SplitFiles
from .holdout import draws, hash_contents
from .image_files import BitDepthConverter, read_images, select_images

MAX_DECODED_BYTES = 16 << 30
MAX_CLASSES_SHOWN = 30
TEST_EVERY = 5  # Without a test folder, every fifth image of a class is a test image.
READER_VERSION = 2  # Raise it if the same files start to give other pixels, to expire the caches.

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".heic", ".heif", ".avif", ".ppm", ".pgm"),
)
# Operating systems keep thumbnails, resource forks and deleted files under these names.
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")

# If several folders match, the one with the earliest word is used.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "val", "valid", "validation", "testing", "eval", "evaluation", "holdout")
# Endings that mean nothing in a folder's name, as in trainset or test_data.
FILLER_WORDS = re.compile(r"(data|set|images?|imgs?|dir|folder|split)*$")

ImagesByFolder = dict[Path, list[Path]]


@dataclass(frozen=True)
class FolderLayout:
    """The image files of each class in a user's folder, for training and for testing."""

    train: ImagesByFolder
    test: ImagesByFolder  # Empty if the folder has no labeled test images.

    @property
    def files(self) -> list[Path]:
        """All the image files, with those for training first."""
        classes = [*self.train.values(), *self.test.values()]
        return [file for files in classes for file in files]


def folder_dataset_spec(
    name: str, classes: Sequence[str], data: DataSettings, root: Path | None
) -> ImageDatasetSpec:
    """Describe a user's image folder. `root` is None if the images are on other machines."""
    # The statistics of private images cannot be measured. Use ImageNet's, as pretrained models do.
    mean = (0.449,) if data.grey else (0.485, 0.456, 0.406)
    std = (0.226,) if data.grey else (0.229, 0.224, 0.225)
    shape = data.image_size, data.image_size, len(mean)
    return ImageDatasetSpec(
        name,
        shape,
        tuple(classes),
        mean,
        std,
        root=root,
        bit_depth=data.bit_depth,
        has_writers=data.partition == "natural",
        label_column=data.label_column,
    )


def find_classes(folder: Path) -> list[str]:
    """Return the class names of an image folder, in the order that gives them their labels."""
    layout = _find_layout(folder)
    folders = {_folder_key(path): path for path in (*layout.train, *layout.test)}
    if len(folders) < 2:
        [only] = folders.values()
        raise InputError(
            f"{folder} has images of one class, {class_name(only.name)}. Give it a folder for each "
            f"class, or list them with --classes. If the classes are inside {only}, name that."
        )
    return [
        class_name(name) for name in sorted((f.name for f in folders.values()), key=class_order)
    ]


def count_images(folder: Path) -> int:
    """Return the number of image files in a folder's classes, apart from any test folder."""
    return sum(len(files) for files in _find_layout(folder).train.values())


def folder_split_files(
    dataset: ImageDatasetSpec, folder: Path, split: Split, spill_dir: Path | None = None
) -> SplitFiles:
    """Return the files of an image folder's training or test set, and a function to read them.

    If the folder has a test subfolder, that is the test set. Otherwise, a fixed share of the images
    is set aside for testing.
    """
    layout = _find_layout(folder)
    classes = layout.test if split == "test" and layout.test else layout.train
    files, labels = _label_files(dataset, classes)
    converter = bit_depth_converter(layout.files, None, dataset)

    def read(on_progress: OnProgress) -> LabeledPixels:
        pixels = read_images(
            files, dataset.shape, converter, on_progress, spill_dir, dataset.resize
        )
        if layout.test:
            return pixels, labels
        return _select_split(dataset, (pixels, labels), split, spill_dir)

    notes = [] if layout.test else [describe_test_share(dataset)]
    notes += notes_on_skipped(folder, [*layout.train, *layout.test])
    return SplitFiles(
        files=tuple(layout.files),  # Both splits' files, because they share one bit depth.
        read=read,
        cache_key=f"{READER_VERSION} {len(files)} {crc32(labels.data)} {notes}",
        notes=lambda: [*notes, *converter.notes],
    )


def whole_folder_files(
    dataset: ImageDatasetSpec, folder: Path, spill_dir: Path | None = None
) -> SplitFiles:
    """Return all the images of a folder whose subfolders are classes, as a single split."""
    classes = _class_folders(folder)
    files, labels = _label_files(dataset, classes)
    converter = bit_depth_converter(files, dataset.root, dataset)
    notes = notes_on_skipped(folder, classes)

    def read(on_progress: OnProgress) -> LabeledPixels:
        pixels = read_images(
            files, dataset.shape, converter, on_progress, spill_dir, dataset.resize
        )
        return pixels, labels

    return SplitFiles(tuple(files), read, notes=lambda: [*notes, *converter.notes])


def bit_depth_converter(
    files: Sequence[Path], training_folder: Path | None, dataset: ImageDatasetSpec | None = None
) -> BitDepthConverter:
    """Return a converter to 8 bits that scales new images as the training images were scaled.

    `dataset` may fix the scale, or forbid inferring it.
    """
    with suppress(InputError):
        if training_folder:
            files = [*files, *_find_layout(training_folder).files]
    if not dataset:
        return BitDepthConverter(files)
    return BitDepthConverter(files, dataset.bit_depth, may_infer=not dataset.isolates_records)


def describe_classes(noun: str, classes: Sequence[str], labels: Labels) -> str:
    """Return a sentence that counts the images of each class. `noun` says what one image is."""
    counts = np.bincount(labels, minlength=len(classes))
    entries = (f"{name} {count:,}" for name, count in zip(classes, counts, strict=True))
    return (
        f"Found {pluralize(len(labels), noun)} in {np.count_nonzero(counts)} of {len(classes)} "
        f"classes: {format_list(entries, MAX_CLASSES_SHOWN)}"
    )


def find_images(folder: Path, ancestors: frozenset[str] = frozenset()) -> list[Path]:
    """Return the image files in a folder, at any depth. Links to `ancestors` are not followed."""
    return list(_walk_images(folder, ancestors))


def _walk_images(folder: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    for name, is_folder in visible_names(folder):
        if is_folder:
            yield from _walk_images(folder / name, ancestors | {real_path})
        elif _is_image(name):
            yield folder / name


def _label_files(dataset: ImageDatasetSpec, classes: ImagesByFolder) -> tuple[list[Path], Labels]:
    """Return the image files and their labels.

    Folders are matched to classes by name, so a missing class does not shift the other labels.
    """
    known = {name_key(name): label for label, name in enumerate(dataset.classes)}
    folders: dict[int, Path] = {}
    for folder in classes:
        key = _folder_key(folder)
        # A run of release 0.1 stores a ? for each byte of a name that is not UTF-8.
        label = known.get(key, known.get(name_key(folder.name)))
        if label is None or label in folders:
            raise InputError(
                f"{folder} is not a class of this run, which has "
                f"{sanitize(', '.join(dataset.classes))}. Rename it, or move it away; if the "
                f"classes are inside it, name it instead.{did_you_mean(key, known)}"
            )
        folders[label] = folder
    files = [file for folder in folders.values() for file in classes[folder]]
    refuse_too_many(dataset, len(files), next(iter(classes)).parent)
    labels = [label for label, folder in folders.items() for _ in classes[folder]]
    return files, np.array(labels, np.int64)


def refuse_too_many(dataset: ImageDatasetSpec, num_images: int, folder: Path) -> None:
    """Raise InputError if a folder's images would take too much memory once they are decoded."""
    size = num_images * int(np.prod(dataset.shape))
    if size > MAX_DECODED_BYTES and not dataset.may_stay_on_disk:
        raise InputError(
            f"The {num_images:,} images in {folder} would take {size / 2**30:.0f} GB at "
            f"{dataset.shape[0]} pixels a side, and the limit is {MAX_DECODED_BYTES >> 30}. Lower "
            "--image-size."
        )


def _select_split(
    dataset: ImageDatasetSpec, images: LabeledPixels, split: Split, spill_dir: Path | None
) -> LabeledPixels:
    """Return the training or the test images of a folder that has no test subfolder."""
    pixels, labels = images
    is_test = choose_test_images(dataset, pixels, labels)
    rows = np.flatnonzero(is_test if split == "test" else ~is_test)
    return select_images(pixels, rows, spill_dir), labels[rows]


def describe_test_share(dataset: ImageDatasetSpec) -> str:
    """Return a sentence that says which images are used for testing if there is no test folder."""
    share = "About every fifth image" if dataset.isolates_records else "Every fifth image"
    return f"{share} of each class is a test image."


def choose_test_images(
    dataset: ImageDatasetSpec, pixels: Pixels, labels: Labels
) -> NDArray[np.bool_]:
    """Return a mask of the images to test on, for a data set that has no test part.

    The choice follows from the pixels and not from the file names. So two copies of a folder are
    split in the same way, and duplicates of an image end up in the same split.
    """
    if dataset.isolates_records:
        # With a rank, one more image would move others between training and the test set.
        keys = hash_contents(image.tobytes() for image in pixels)
        is_test = draws(keys, seed=0) < 1 / TEST_EVERY
        if is_test.all() or not is_test.any():
            raise InputError(f"{dataset.root} has too few images to set some aside as a test set.")
    else:
        is_test = _every_fifth_of_each_class(pixels, labels)
        if not is_test.any():
            raise InputError(
                f"{dataset.root} has too few images: no class has {TEST_EVERY} different ones."
            )
    return is_test


def _every_fifth_of_each_class(pixels: Pixels, labels: Labels) -> NDArray[np.bool_]:
    """Choose a fifth of each class's images for testing, and return a boolean mask of them.

    Each class's images are sorted by a hash of their pixels, and every fifth one is taken.
    Identical images count as one, and are chosen together.
    """
    digests = np.array([crc32(image.data) for image in pixels])
    is_chosen = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        in_class = labels == label
        chosen_digests = np.unique(digests[in_class])[TEST_EVERY - 1 :: TEST_EVERY]
        is_chosen |= in_class & np.isin(digests, chosen_digests)
    return is_chosen


def notes_on_skipped(folder: Path, class_folders: Iterable[Path]) -> list[str]:
    """Return a note that lists the folders and images below `folder` that belong to no class."""
    used = {path for start in class_folders for path in (start, *start.parents)}
    parents = {path.parent for path in used if folder in path.parents}
    skipped = (
        (parent / name).relative_to(folder).as_posix() + ("/" if is_folder else "")
        for parent in parents
        for name, is_folder in visible_names(parent)
        if parent / name not in used and (is_folder or _is_image(name))
    )
    return skipped_note(skipped, "not a folder of images, or outside the class folders")


def skipped_note(names: Iterable[str], reason: str) -> list[str]:
    """Return a note that names some skipped files and folders with the reason, or [] if none."""
    skipped = sorted(names)
    return [f"Skipped ({reason}): {format_list(map(sanitize, skipped), 5)}"] if skipped else []


def _find_layout(folder: Path) -> FolderLayout:
    """Recognize FOLDER/CLASS, or FOLDER/train/CLASS with or without FOLDER/test/CLASS."""
    train, tests = find_parts(folder)
    classes = _class_folders(train)
    return FolderLayout(train=classes, test=_find_test_classes(tests, classes))


def find_parts(folder: Path) -> tuple[Path, list[Path]]:
    """Find the training folder and the possible test folders inside a user's image folder.

    Returns the training folder, and a list of folders that may hold the test images. If there is no
    subfolder such as train/, the result is `folder` itself and an empty list.
    """
    subfolders = list(_image_subfolders(folder))
    test_candidates = _folders_named(subfolders, TEST_WORDS)
    for train, train_words in _folders_named(subfolders, TRAIN_WORDS):
        # The rest of the two names must agree, because train_station and test_tube are classes.
        tests = [path for path, words in test_candidates if words == train_words]
        has_only_splits = len(subfolders) == 1 + len(tests)
        # Next to other folders, train/ may be a class with pictures of trains.
        if has_only_splits or (tests and any(_image_subfolders(train))):
            refuse_ambiguous_names([train, *tests], subfolders)
            return _skip_wrapper_folder(train), list(map(_skip_wrapper_folder, tests))
    return folder, []


def has_class_folders(folder: Path) -> bool:
    """Return whether a folder has image files in several subfolders, or in one such as train/."""
    subfolders = list(islice(_image_subfolders(folder), 2))
    return len(subfolders) > 1 or bool(_folders_named(subfolders, TRAIN_WORDS))


def names_only_splits(names: Sequence[str]) -> bool:
    """Return whether all these folder names are those of splits, such as train and test."""
    folders = list(map(Path, names))
    splits = {path for path, _ in _folders_named(folders, (*TRAIN_WORDS, *TEST_WORDS))}
    return len(splits) == len(folders) and bool(_folders_named(folders, TRAIN_WORDS))


def _find_test_classes(candidates: list[Path], train: ImagesByFolder) -> ImagesByFolder:
    """Find the test folder among `candidates`, and return its image files for each class.

    It is the first candidate that has a class in common with the training folder. A folder of
    unlabeled images is skipped, such as the test set of a Kaggle competition. Such images lie
    directly in the folder, or in a single subfolder such as unknown/.
    """
    for test in candidates:
        classes = _subfolders_with_images(test)
        if set(map(_folder_key, classes)) & set(map(_folder_key, train)):
            _check_class_folders(test, classes)
            return classes
        if len(classes) > 1:
            train_class, test_class = next(iter(train)), next(iter(classes))
            raise InputError(
                f"{test} and {train_class.parent} have no class in common: one has "
                f"{class_name(test_class.name)}, and the other {class_name(train_class.name)}. "
                "Name each class's folder alike in both."
            )
    return {}


def _folders_named(folders: Iterable[Path], words: tuple[str, ...]) -> list[tuple[Path, list[str]]]:
    """Find the folders whose name contains one of `words`, such as "train".

    Returns pairs of a folder and the remaining words of its name, with the best match first. For
    example, train_2024 comes with ["2024"].
    """
    ranked = []
    for path in folders:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", path.name).lower()
        stems = (FILLER_WORDS.sub("", word) for word in re.findall(r"[^\W\d_]+|\d+", spaced))
        name_words = [stem for stem in stems if stem]
        if match := next((word for word in words if word in name_words), None):
            rank = path.name.lower() != match, words.index(match)
            ranked.append((rank, path, [word for word in name_words if word != match]))
    return [(path, other_words) for _, path, other_words in sorted(ranked)]


def _skip_wrapper_folder(folder: Path) -> Path:
    """Return train/train in place of train, because unpacking train.zip often nests them."""
    inside = list(islice(_image_subfolders(folder), 2))
    has_same_name = len(inside) == 1 and _folder_key(inside[0]) == _folder_key(folder)
    return inside[0] if has_same_name and any(_image_subfolders(inside[0])) else folder


def _class_folders(folder: Path) -> ImagesByFolder:
    classes = _subfolders_with_images(folder)
    _check_class_folders(folder, classes)
    return classes


def _check_class_folders(folder: Path, classes: ImagesByFolder) -> None:
    if not classes:
        raise InputError(
            f"{folder} has no images by class. Put them in a folder for each class, as in "
            f"{folder / 'cat' / '1.jpg'}."
        )
    refuse_ambiguous_names(classes, classes)


def refuse_ambiguous_names(chosen: Iterable[Path], siblings: Iterable[Path]) -> None:
    """Refuse folders whose names differ only in case, which some file systems cannot tell apart."""
    by_key: dict[str, list[Path]] = {}
    for path in siblings:
        by_key.setdefault(_folder_key(path), []).append(path)
    for path in chosen:
        alike = by_key[_folder_key(path)]
        if len(alike) > 1:
            raise InputError(
                f"{alike[0].parent} has the folders {alike[0].name!r} and {alike[1].name!r}, whose "
                "names differ only in case or in invisible characters. Rename one, or merge them."
            )


def _subfolders_with_images(folder: Path) -> ImagesByFolder:
    """Return each subfolder that has images at any depth, together with those images."""
    ancestors = frozenset([os.path.realpath(folder)])
    return {path: find_images(path, ancestors) for path in _image_subfolders(folder)}


def _image_subfolders(folder: Path) -> Iterator[Path]:
    """Yield each subfolder that contains images, at any depth.

    The search of a subfolder stops at the first image that it finds.
    """
    ancestors = frozenset([os.path.realpath(folder)])
    for name, is_folder in visible_names(folder):
        if is_folder and any(_walk_images(folder / name, ancestors)):
            yield folder / name


def visible_names(folder: Path | str) -> list[tuple[str, bool]]:
    """Return the name of each entry of a folder that is not hidden, and whether it is a folder."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                # An entry knows its own type, but raises an error for a link that loops.
                (entry.name, Path(entry).is_dir() if entry.is_symlink() else entry.is_dir())
                for entry in entries
                if not entry.name.startswith(HIDDEN_PREFIXES)
            )
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def class_order(folder_name: str) -> tuple[str, str]:
    """Return the key by which class folders are sorted, which gives them their labels.

    It must not depend on how bytes that are not UTF-8 are escaped, except to break a tie.
    """
    return name_key(folder_name), name_key(class_name(folder_name))


def class_name(folder_name: str) -> str:
    """Return a folder's name as a class name. Non-UTF-8 bytes are escaped, to keep names apart."""
    name = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", folder_name)
    return sanitize(unicodedata.normalize("NFC", name.strip()))


def name_key(name: str) -> str:
    """Return a key to compare class names by. It ignores case, and how macOS encodes accents."""
    return unicodedata.normalize("NFC", sanitize(name.strip())).casefold()


def _folder_key(folder: Path) -> str:
    return name_key(class_name(folder.name))
