"""List a folder that has a subfolder for each writer, and below that one for each class.

A *writer* is the person or device that an image came from. Each becomes one client.

    FOLDER/ann/cat/anything.png        FOLDER/train/ann/cat/anything.png
    FOLDER/bob/dog/anything.png   or   FOLDER/test/cy/cat/anything.png, or FOLDER/test/cat/...

Such a data set may have a million files. So paths are strings here, and a listing is reused until
one of its folders changes.
"""

# ruff: noqa: PTH116, PTH118

import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..text import format_list
from .image_folders import (
    IMAGE_SUFFIXES,
    class_name,
    class_order,
    find_images,
    find_parts,
    name_key,
    names_only_splits,
    notes_on_skipped,
    refuse_ambiguous_names,
    skipped_note,
    visible_names,
)
from .image_listing import DatasetListing, ImageListing, number_order

LOOSE = ""  # In place of a subfolder's name, for the images that lie in a top folder itself.
# A folder that changed this recently may change again without getting a new time, as on FAT.
SETTLING_NANOSECONDS = 2_000_000_000

ImageTree = dict[Path, dict[str, list[str]]]  # Image files by top folder, and then by subfolder.


@dataclass(frozen=True)
class _Scan:
    """The images below a folder, and the modification time of each folder that was read."""

    tree: ImageTree
    times: dict[str, int]
    began: int

    def is_current(self) -> bool:
        """Return whether no file has been added, removed or renamed since the scan."""
        settled = self.began - SETTLING_NANOSECONDS
        return all(settled > then == _modified(folder) for folder, then in self.times.items())


_scans: dict[tuple[Path, Path], _Scan] = {}
MAX_KEPT_SCANS = 4


def list_writer_folder(folder: Path) -> DatasetListing:
    """List the images of FOLDER/WRITER/CLASS, or of FOLDER/train/WRITER/CLASS and its test part."""
    train_folder, test_folders = find_parts(folder)
    tree = _image_tree(train_folder)
    if 2 * _count(tree, [LOOSE]) >= _count(tree):
        raise InputError(
            f"partition natural needs a folder for each writer, with a folder for each class in "
            f"it, as in {train_folder / 'ann' / 'cat' / '1.png'}. Most images in {train_folder} "
            "do not lie that deep. Rearrange them, or choose another partition."
        )
    train = _list_by_writer(tree)
    if names_only_splits(train.classes):
        raise InputError(
            f"The writers in {train_folder} have the folders {format_list(train.classes)}, which "
            f"would be the classes. Put the split first, as in {folder / 'train' / 'ann' / 'cat'}."
        )
    used = [top for top, subfolders in tree.items() if subfolders.keys() != {LOOSE}]
    loose = [file for top in used for file in tree[top].get(LOOSE, ())]
    test = None
    for test_folder in test_folders:
        if test := list_test_folder(test_folder, train.classes):
            used.append(test_folder)
            break
    notes = notes_on_skipped(folder, used)
    notes += skipped_note((os.path.relpath(f, folder) for f in loose), "not in a class folder")
    classes = _distinct([*train.classes, *(test.classes if test else ())])
    return DatasetListing(train, test, classes, notes)


def list_test_folder(folder: Path, classes: Sequence[str]) -> ImageListing | None:
    """List the test images in FOLDER/PERSON/CLASS or FOLDER/CLASS, whichever has these classes.

    Return None if the images have no labels.
    """
    tree = _image_tree(folder)
    known = set(map(name_key, classes))
    by_class = {top: each for top, each in tree.items() if _key(top.name) in known}
    subfolders = {name for each in tree.values() for name in each if _key(name) in known}
    if subfolders and _count(tree, subfolders) >= _count(by_class):
        return replace(_list_by_writer(tree), writers=(), owners=None)
    if by_class:
        files = {
            top.name: [f for part in each.values() for f in part] for top, each in tree.items()
        }
        return replace(_list_by_writer({folder: files}), writers=(), owners=None)
    if len(tree) > 1:
        raise InputError(
            f"No folder in {folder} is named after one of the classes {format_list(classes)}. "
            "Name each class's folder as in the training data."
        )
    return None


def refuse_writer_layout(folder: Path) -> None:
    """Raise InputError if it is unclear whether an image folder's subfolders are classes.

    They could also be people, as in ann/cat, ann/dog, bob/cat and bob/dog. The folder is refused if
    the same inner names recur under most of its subfolders.
    """
    train_folder, _ = find_parts(folder)
    tree = _image_tree(train_folder)
    uses = Counter(_key(name) for each in tree.values() for name in each if name != LOOSE)
    recurring = {name for each in tree.values() for name in each if uses[_key(name)] > 1}
    like_writers = [
        top
        for top, each in tree.items()
        if 2 * _count({top: each}, recurring) >= _count({top: each})
    ]
    if len(uses) < 2 or 2 * len(like_writers) <= len(tree):
        return
    tops = _distinct(top.name for top in tree)
    inner = _distinct(name for each in tree.values() for name in each if name != LOOSE)
    raise InputError(
        f"{train_folder} can be read in two ways, since the same subfolders recur under most of "
        f"its folders. For a client of each top folder, with the classes {format_list(inner)}, add "
        "--partition natural. If the top folders are the classes, list them all: --classes "
        f"{format_list(tops, 20).replace(', ', ',')}"
    )


def _list_by_writer(tree: ImageTree) -> ImageListing:
    """List the images in each person's class folders. The case of class names is ignored."""
    tops = [top for top, subfolders in tree.items() if subfolders.keys() != {LOOSE}]
    tops.sort(key=lambda top: number_order(class_name(top.name)))
    classes = _distinct(name for top in tops for name in tree[top] if name != LOOSE)
    label_of_key = {name_key(name): label for label, name in enumerate(classes)}
    files: list[str] = []
    groups = []
    for owner, top in enumerate(tops):
        subfolders = [name for name in tree[top] if name != LOOSE]
        if len(set(map(_key, subfolders))) < len(subfolders):
            paths = [top / name for name in subfolders]
            refuse_ambiguous_names(paths, paths)
        for name in subfolders:
            files += tree[top][name]
            groups.append((label_of_key[_key(name)], owner, len(tree[top][name])))
    labels, owners, sizes = np.array(groups, np.int64).T
    writers = [class_name(top.name) for top in tops]
    return ImageListing(files, files, classes, labels.repeat(sizes), writers, owners.repeat(sizes))


def _distinct(folder_names: Iterable[str]) -> list[str]:
    """Turn folder names into a list of distinct class names, in the order of their labels.

    Names that differ only in case count as one class.
    """
    first_spellings: dict[str, str] = {}
    for name in folder_names:
        first_spellings.setdefault(_key(name), name)
    return [class_name(name) for name in sorted(first_spellings.values(), key=class_order)]


def _count(tree: ImageTree, subfolders: Collection[str] | None = None) -> int:
    """Count the images in a scanned folder tree.

    If `subfolders` is given, only the images in subfolders with those names are counted.
    """
    return sum(
        len(files)
        for each in tree.values()
        for name, files in each.items()
        if subfolders is None or name in subfolders
    )


@cache
def _key(folder_name: str) -> str:
    return name_key(class_name(folder_name))


def _image_tree(folder: Path) -> ImageTree:
    """Return the images below a folder's subfolders, reusing an earlier scan if nothing changed."""
    place = folder, folder.resolve()
    scan = _scans.get(place)
    if not (scan and scan.is_current()):
        if len(_scans) >= MAX_KEPT_SCANS:
            _scans.clear()
        scan = _scans[place] = _scan(folder)
    return scan.tree


def _scan(root: Path) -> _Scan:
    """Read the names of all images that are at least one folder below `root`."""
    scan = _Scan({}, {}, time.time_ns())

    def read(folder: str) -> tuple[list[str], list[str]]:
        """Return the paths of a folder's images, and the names of its subfolders."""
        scan.times[folder] = _modified(folder)
        entries = visible_names(folder)
        prefix = os.path.join(folder, "")
        names = (name for name, is_folder in entries if not is_folder)
        images = [prefix + name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
        return images, [name for name, is_folder in entries if is_folder]

    for top_name in read(str(root))[1]:
        top = os.path.join(root, top_name)
        loose, subfolders = read(top)
        images = {LOOSE: loose}
        for name in subfolders:
            folder = os.path.join(top, name)
            images[name], deeper = read(folder)
            if deeper:
                ancestors = frozenset([os.path.realpath(root), os.path.realpath(top)])
                images[name] = list(map(str, find_images(Path(folder), ancestors)))
                scan.times[folder] = scan.began  # The deeper folders are not watched.
        if any(images.values()):
            scan.tree[Path(top)] = {name: files for name, files in images.items() if files}
    return scan


def _modified(folder: str) -> int:
    """Return when a folder's entries last changed, or 0 if it is gone."""
    try:
        status = os.stat(folder)
    except OSError:
        return 0
    return max(status.st_mtime_ns, status.st_ctime_ns)  # Copying tools restore the first.
