"""List a set of images in Parquet files, as the Hugging Face Hub stores them.

    FOLDER/data/train-00000-of-00002.parquet
    FOLDER/data/train-00001-of-00002.parquet
    FOLDER/data/test-00000-of-00001.parquet

Each row has an encoded image, a label, and perhaps a writer. The files' metadata says which column
holds the labels, and what the classes are called.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..text import did_you_mean, format_list, sanitize
from .catalog import Indices
from .dataset_formats import naming_file_on_error
from .image_files import EncodedImage
from .image_folders import HIDDEN_PREFIXES, TEST_WORDS, TRAIN_WORDS, has_class_folders, skipped_note
from .image_listing import DatasetListing, ImageListing, number_order

SUFFIX = ".parquet"
IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "class", "character")  # The last is FEMNIST's.
NO_LABEL = -1  # The Hub's label for a test image whose class is secret.
BATCH_ROWS = 256


@dataclass(frozen=True)
class _ImageColumn:
    """The encoded images in some Parquet files, which are read a few rows at a time."""

    files: Sequence[Path]
    name: str
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[EncodedImage]:
        import pyarrow.parquet

        for path in self.files:
            with naming_file_on_error(path), pyarrow.parquet.ParquetFile(path) as file:
                batches = file.iter_batches(BATCH_ROWS, columns=[self.name], use_threads=False)
                cells = (cell for batch in batches for cell in batch[0].to_pylist())
                for row, cell in enumerate(cells, 1):
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    yield EncodedImage(content or b"", path, row)


def find_image_column(path: Path) -> str | None:
    """Return the column of images in a Parquet file or a folder of them, if `path` is one."""
    files = _find_files(path)
    columns = _image_columns(_read_schema(files[0])) if files else []
    return columns[0] if columns else None


def list_parquet(
    path: Path, *, label_column: str | None, site_column: str | None, for_test: bool = False
) -> DatasetListing:
    """List the images in a Parquet file, or in the training and test files of a folder.

    With `for_test`, `path` is a test set. It needs no writers, and no training files.
    """
    files = _find_files(path)

    def named(word: str) -> list[Path]:
        names = {file: str(file.relative_to(path)).lower() for file in files if file != path}
        return [file for file, name in names.items() if word in re.findall("[a-z]+", name)]

    def listed(split: list[Path], *, with_writers: bool) -> ImageListing | None:
        if path.is_dir():
            _check_complete(split)
        return _list_files(split, label_column, site_column, with_writers=with_writers)

    tests = [split for word in TEST_WORDS if (split := named(word))]
    others = [file for file in files if not any(file in split for split in tests)]
    train_files = next(filter(None, map(named, TRAIN_WORDS)), others)
    test = next(filter(None, (listed(split, with_writers=False) for split in tests)), None)
    if for_test and test:
        return DatasetListing(test, test, test.classes)
    train = listed(train_files, with_writers=not for_test) if train_files else None
    if not train:
        raise InputError(f"{path} has no labeled images to {'score' if for_test else 'train'} on.")
    used = {*train.files, *(test.files if test else ())}
    notes = skipped_note(
        (file.relative_to(path).as_posix() for file in files if str(file) not in used),
        "no labels, or not the training or test split",
    )
    classes = dict.fromkeys([*train.classes, *(test.classes if test else ())])
    return DatasetListing(train, test, list(classes), notes)


def _find_files(path: Path) -> list[Path]:
    """Return the Parquet files at or below `path`, unless it is a folder of image files."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == SUFFIX and path.is_file() else []
    if has_class_folders(path):
        return []
    return [
        file
        for file in sorted(path.rglob(f"*{SUFFIX}"))
        if file.is_file()
        if not any(part.startswith(HIDDEN_PREFIXES) for part in file.relative_to(path).parts)
    ]


def _check_complete(files: Sequence[Path]) -> None:
    """Refuse a split that lacks one of its numbered files, or that exists in several variants."""
    folders = list(dict.fromkeys(str(file.parent) for file in files))
    if len(folders) > 1:
        raise InputError(f"There are several data sets, in {format_list(folders)}. Name one.")
    numbered = re.search(r"-\d{5}-of-(\d{5})", files[0].name)
    if numbered and int(numbered[1]) != len(files):
        raise InputError(
            f"{files[0]} is one of {int(numbered[1]):,} files, and its folder has {len(files):,} "
            "for that split. Download it again."
        )


def _list_files(
    files: Sequence[Path], label_column: str | None, site_column: str | None, *, with_writers: bool
) -> ImageListing | None:
    """List the images of one split, or return None if none of them has a label."""
    schema = _read_schema(files[0])
    images = _image_columns(schema)
    if not images:
        raise InputError(f"{files[0]} has no column of images. Move it away.")
    site = _require_column(schema, site_column, files[0]) if site_column and with_writers else None
    declared = _declared_classes(schema)
    if label_column:
        label = _require_column(schema, label_column, files[0])
    else:
        skipped = {name.casefold() for name in (*images, site_column or "")}
        others = [name for name in schema.names if name.casefold() not in skipped]
        if not others:
            return None
        label = _choose_label_column(others, declared, files[0])
    if label == site:
        raise InputError(f"Both label_column and site_column name {label}. Change one of them.")

    values = _read_column(files, label)
    names = declared.get(label)
    missing = (None, "", NO_LABEL) if names else (None, "")
    if all(value in (*missing, NO_LABEL) for value in values):
        return None
    classes, labels = _number_values(values, missing, label, files[0])
    if names:
        if not set(values) <= set(range(len(names))):
            raise InputError(f"{label} in {files[0]} has labels beyond its {len(names)} classes.")
        classes, labels = names, np.array(values, np.int64)
    column = _ImageColumn(files, images[0], len(values))
    paths = list(map(str, files))
    if not site:
        return ImageListing(column, paths, classes, labels)
    writers, owners = _number_values(_read_column(files, site), (None, ""), site, files[0])
    return ImageListing(column, paths, classes, labels, writers, owners)


def _choose_label_column(names: list[str], declared: dict[str, list[str]], file: Path) -> str:
    """Return the name of the column that holds the labels in a Parquet file.

    Columns that the file's metadata declares as class labels are preferred, and then those with a
    usual name such as "label". Raises InputError if more than one candidate remains.
    """
    candidates = [name for name in names if name in declared] or names
    if len(candidates) > 1:
        candidates = [name for name in candidates if name.lower() in LABEL_COLUMNS] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"The labels in {file} could be in any of {sanitize(format_list(candidates))}. Name "
            "their column with --label-column."
        )
    return candidates[0]


def _require_column(schema: Any, name: str, file: Path) -> str:
    """Return a column's name as the file spells it, which may differ in case."""
    spellings: dict[str, str] = {each.casefold(): each for each in schema.names}
    if name.casefold() not in spellings:
        raise InputError(
            f"{file} has no column {name}. It has {sanitize(format_list(schema.names, 30))}."
            f"{did_you_mean(name, schema.names)}"
        )
    return name if name in schema.names else spellings[name.casefold()]


def _number_values(
    values: list[Any], missing: tuple[object, ...], column: str, file: Path
) -> tuple[list[str], Indices]:
    """Return a column's distinct values as sorted names, and each row's index into them."""
    if gaps := sum(value in missing for value in values):
        raise InputError(
            f"{column} has no value in {gaps:,} of the {len(values):,} rows of {file} and its "
            "split. Fill in or remove those rows."
        )
    if not isinstance(values[0], int | str):
        raise InputError(f"{column} in {file} should hold names or whole numbers.")
    distinct = sorted(set(values), key=lambda value: number_order(str(value)))
    index = {value: number for number, value in enumerate(distinct)}
    return [sanitize(str(value)) for value in distinct], np.array([index[v] for v in values])


def _read_column(files: Sequence[Path], name: str) -> list[Any]:
    import pyarrow.parquet

    values: list[Any] = []
    for path in files:
        with naming_file_on_error(path), pyarrow.parquet.ParquetFile(path) as file:
            values += file.read([name], use_threads=False)[name].to_pylist()
    return [value.strip() if isinstance(value, str) else value for value in values]


def _read_schema(path: Path) -> Any:
    import pyarrow.parquet

    with naming_file_on_error(path), pyarrow.parquet.ParquetFile(path) as file:
        return file.schema_arrow


def _image_columns(schema: Any) -> list[str]:
    """Return the columns that hold encoded images, starting with any that is named image."""
    from pyarrow import types

    def holds_images(field: Any) -> bool:
        if types.is_struct(field.type):
            return bool(field.type.get_field_index("bytes") >= 0)
        is_binary = types.is_binary(field.type) or types.is_large_binary(field.type)
        return is_binary and field.name.lower() in IMAGE_COLUMNS

    names = [field.name for field in schema if holds_images(field)]
    return sorted(names, key=lambda name: name.lower() not in IMAGE_COLUMNS)


def _declared_classes(schema: Any) -> dict[str, list[str]]:
    """Return the class names of each column that the Hub's metadata calls a ClassLabel."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # Other tools write none.
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [sanitize(str(name)) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
