"""What a user's folders mean: which are the training and the test part, and which are classes.

Only names are read here. `image_files.py` opens the files.
"""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..text import plain

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".heic", ".heif", ".avif", ".ppm", ".pgm"}
SYSTEM_NAMES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # thumbnails, forks and deleted files

# Where a folder has several, the earliest is taken.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "val", "valid", "validation", "testing", "eval", "evaluation", "holdout")
FILLER = re.compile(r"(data|set|images?|imgs?|dir|folder|split)*$")  # as in trainset or test_data

ByClass = dict[Path, list[Path]]  # the images in each class's folder


@dataclass(frozen=True)
class Layout:
    train: ByClass
    test: ByClass  # empty if the folder brings no labelled test part

    @property
    def files(self) -> list[Path]:
        return [file for part in (self.train, self.test) for fs in part.values() for file in fs]


def layout_of(folder: Path) -> Layout:
    """FOLDER/CLASS, or FOLDER/train/CLASS with or without FOLDER/test/CLASS."""
    found = _filled(folder)
    for train, rest in _named(found, TRAIN_WORDS):
        # The rest of the name has to agree: train_station and test_tube are classes.
        tests = [path for path, other in _named(found, TEST_WORDS) if other == rest]
        alone = len(found) == 1 + len(tests)
        # Among other folders, train/ may hold pictures of trains.
        if alone or (tests and _filled(train)):
            _refuse_twins([train, *tests], found)
            classes = by_class(_unwrapped(train))
            return Layout(classes, _labelled_test(tests, classes))
    return Layout(_checked(folder, found), {})


def by_class(folder: Path) -> ByClass:
    return _checked(folder, _filled(folder))


def class_name(folder: Path) -> str:
    """Bytes that are not UTF-8 are spelt out, so that such names stay different."""
    name = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", folder.name)
    return plain(unicodedata.normalize("NFC", name.strip()))


def class_key(name: str) -> str:
    """Cat is cat, and macOS spells an accent as two characters."""
    return unicodedata.normalize("NFC", plain(name.strip())).casefold()


def images_in(folder: Path, above: frozenset[str] = frozenset()) -> list[Path]:
    if (real := os.path.realpath(folder)) in above:  # a link back to where we came from
        return []
    found = []
    for path, is_folder in _visible(folder):
        if is_folder:
            found += images_in(path, above | {real})
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
    return found


def passed_over(folder: Path, classes: Iterable[Path]) -> list[str]:
    """The folders and images that lie beside the classes' folders, or beside those above them."""
    used = {path for start in classes for path in (start, *start.parents)}
    parents = {path.parent for path in used if folder in path.parents}
    return sorted(
        path.relative_to(folder).as_posix() + "/" * is_folder
        for parent in parents
        for path, is_folder in _visible(parent)
        if path not in used and (is_folder or path.suffix.lower() in SUFFIXES)
    )


def _visible(folder: Path) -> list[tuple[Path, bool]]:
    """Each entry, and whether it is a folder."""
    try:
        paths = sorted(p for p in folder.iterdir() if not p.name.startswith(SYSTEM_NAMES))
        return [(path, path.is_dir()) for path in paths]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _filled(folder: Path) -> ByClass:
    """The subfolders that hold images, at any depth."""
    above = frozenset([os.path.realpath(folder)])
    found = {path: images_in(path, above) for path, is_folder in _visible(folder) if is_folder}
    return {path: files for path, files in found.items() if files}


def _checked(folder: Path, found: ByClass) -> ByClass:
    if not found:
        raise InputError(
            f"{folder} has no images by class. Put them in a folder for each class, as in "
            f"{folder / 'cat' / '1.jpg'}."
        )
    _refuse_twins(found, found)
    return found


def _refuse_twins(chosen: Iterable[Path], among: Iterable[Path]) -> None:
    """Names are matched across machines, some of which cannot tell A from a."""
    alike: dict[str, list[Path]] = {}
    for path in among:
        alike.setdefault(_key(path), []).append(path)
    for path in chosen:
        if len(twins := alike[_key(path)]) > 1:
            raise InputError(
                f"{twins[0].parent} has the folders {twins[0].name!r} and {twins[1].name!r}, whose "
                "names differ only in case or in invisible characters. Rename one, or merge them."
            )


def _key(folder: Path) -> str:
    return class_key(class_name(folder))


def _named(folders: Iterable[Path], words: tuple[str, ...]) -> list[tuple[Path, list[str]]]:
    """Those with one of `words` in their name, the best first, each with its other words."""
    ranked = []
    for path in folders:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", path.name).lower()
        own = [bare for word in re.findall(r"[^\W\d_]+|\d+", spaced) if (bare := _bare(word))]
        if word := next((word for word in words if word in own), None):
            rank = path.name.lower() != word, words.index(word)
            ranked.append((rank, path, [other for other in own if other != word]))
    return [(path, rest) for _, path, rest in sorted(ranked)]


def _bare(word: str) -> str:
    return FILLER.sub("", word)


def _unwrapped(part: Path) -> Path:
    """Unpacking train.zip often leaves train/train."""
    inside = list(_filled(part))
    is_wrapper = len(inside) == 1 and _key(inside[0]) == _key(part) and _filled(inside[0])
    return inside[0] if is_wrapper else part


def _labelled_test(candidates: list[Path], train: ByClass) -> ByClass:
    """A contest's test images lie loose, or in one folder such as unknown/, and have no labels."""
    for part in map(_unwrapped, candidates):
        found = _filled(part)
        if set(map(_key, found)) & set(map(_key, train)):
            return _checked(part, found)
        if len(found) > 1:
            ours, theirs = next(iter(train)), next(iter(found))
            raise InputError(
                f"{part} and {ours.parent} have no class in common: one has {class_name(theirs)}, "
                f"and the other {class_name(ours)}. Name each class's folder alike in both."
            )
    return {}
