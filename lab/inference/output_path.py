"""Decide whether --out may be written, and write it so that a failure leaves the old content.

One rule serves files and folders: an output never replaces the command's inputs, nor a run's own
files, data or pretrained model. Any other file may be replaced. A folder must also be new, be
empty, or hold nothing but an earlier export.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from ...common.errors import InputError
from ...common.files import atomic_writer, read_small_file
from ...common.tables.reading import TABLE_SUFFIXES
from ...common.text import sanitize
from ...server.storage.checkpoint import CHECKPOINT, SPARE_CHECKPOINT
from .load import SavedModel

# A folder that has one of these files belongs to a run.
RUN_MARKERS = (CHECKPOINT, SPARE_CHECKPOINT, ".run")
RUN_FILE_PATTERNS = (
    *("model.safetensors", "checkpoint.*", "frozen-*", "pretrained.json", "schema.toml"),
    *("config.toml", "metrics.csv", "partition.csv", "sites.csv", "*.jsonl", "report.html"),
    *("*.png", ".lock", ".owner", ".run"),
)
ROUND_FILE_PATTERNS = ("best.safetensors", "round-*")  # in a run's models/ folder
# This file lists what an export wrote, which distinguishes an export from a user's own model.
MANIFEST = ".exported"
DRAFT_FOLDER = ".exported.tmp"


def check_output(
    out: Path, saved: SavedModel, *, inputs: Sequence[str] = (), is_folder: bool = False
) -> None:
    """Raise InputError if writing `out` would destroy something that has to be kept.

    `inputs` are the command's other arguments, which may name files that it reads.
    """
    try:
        path = out.resolve()
        conflict = (
            _wrong_file_type(path, is_folder)
            or _conflict_with_inputs(path, inputs)
            or _conflict_with_run(path, saved)
            or _conflict_with_data(path, saved, is_folder)
            or _conflict_with_contents(path)
        )
    except (OSError, RuntimeError) as error:  # A loop of symbolic links raises RuntimeError.
        conflict = f"cannot be reached ({getattr(error, 'strerror', error)})"
    if conflict:
        advice = "Name a new folder." if is_folder else "Name another file."
        raise InputError(f"--out is {out}, which {conflict}. {advice}")


@contextmanager
def open_output_file(out: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `out` once it has been written completely."""
    try:
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with atomic_writer(out.resolve(), timeout=1) as file:
            yield file
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot write {out}: {out.parent} is not a folder. Choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Close it if another program has it "
            "open, or choose another --out."
        ) from error


@contextmanager
def open_output_folder(out: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, whose files replace those in `out` once all are written."""
    draft = out / DRAFT_FOLDER
    is_new = not out.exists()
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        _replace_contents(out, draft)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Choose another --out."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # This succeeds only if a failure has left the folder empty.
                out.rmdir()


def _replace_contents(folder: Path, draft: Path) -> None:
    """Delete the earlier export in `folder`, and move the files of `draft` into it."""
    manifest = folder / MANIFEST
    old_names = _list_contents(folder)
    new_names = _list_contents(draft)
    # If this is interrupted, the next export must recognize both the old and the new files.
    manifest.write_text("\n".join([*old_names, *new_names]), "utf-8")
    for name in reversed(old_names):
        if (folder / name).is_dir():
            (folder / name).rmdir()
        else:
            (folder / name).unlink()
    for path in list(draft.iterdir()):
        if path.is_file():  # safetensors creates files that only their owner can read.
            shutil.copymode(manifest, path)
        path.rename(folder / path.name)
    manifest.write_text("\n".join(new_names), "utf-8")


# Each of the next five functions returns what is wrong with the path, or "" if nothing is.


def _wrong_file_type(path: Path, is_folder: bool) -> str:
    if not path.exists():
        return ""
    if is_folder:
        return "" if path.is_dir() else "is a file"
    if path.is_dir():
        return "is a folder"
    return "" if path.is_file() else "is not an ordinary file"


def _conflict_with_inputs(path: Path, inputs: Sequence[str]) -> str:
    is_input = any(_is_same_file(path, argument) for argument in inputs)
    return "is the file that is read" if is_input else ""


def _conflict_with_run(path: Path, saved: SavedModel) -> str:
    def is_run(folder: Path) -> bool:
        has_marker = any((folder / name).exists() for name in RUN_MARKERS)
        return has_marker or _is_same_file(folder, saved.folder)

    def matches(patterns: Sequence[str]) -> bool:
        return any(fnmatch(path.name.lower(), pattern) for pattern in patterns)

    if path.is_dir() and is_run(path):
        return "is a run's folder"
    parent = path.parent
    is_in_models = parent.name.lower() == "models" and is_run(parent.parent)
    if (is_run(parent) and matches(RUN_FILE_PATTERNS)) or (
        is_in_models and matches(ROUND_FILE_PATTERNS)
    ):
        return "is one of a run's own files"
    if saved.tuning and _is_same_file(path, saved.tuning.name):
        return "is the model that the run started from"
    return ""


def _conflict_with_data(path: Path, saved: SavedModel, is_folder: bool) -> str:
    if not saved.checkpoint:  # A site's folder does not record where the data is.
        return ""
    experiment = saved.experiment
    dataset = Path(experiment.data.dataset)
    for data in filter(None, (dataset, experiment.files.test_data)):
        if _is_same_file(path, data):
            return "is the run's own data"
        if is_folder and data.is_dir() and path.is_relative_to(data.resolve()):
            return "is in the run's own data"
    is_table = experiment.is_table and path.suffix.lower() in TABLE_SUFFIXES
    if is_table and _is_same_file(path.parent, dataset):
        return "is in the run's data folder, where each table is a site"
    return ""


def _conflict_with_contents(path: Path) -> str:
    if not path.is_dir():
        return ""
    exported = []
    if (path / MANIFEST).is_file():
        exported = read_small_file(path / MANIFEST).decode(errors="replace").splitlines()
    # The top level is checked first, because the folder could be as large as a home directory.
    known = {*exported, MANIFEST, DRAFT_FOLDER}
    foreign = [child.name for child in path.iterdir() if child.name not in known]
    foreign = foreign or [name for name in _list_contents(path) if name not in known]
    return f"has other things in it, such as {sanitize(min(foreign))}" if foreign else ""


def _list_contents(folder: Path) -> list[str]:
    """Return the relative path of everything in a folder, with each subfolder before its files."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")))
    return [path.as_posix() for path in paths if path.parts[0] not in (MANIFEST, DRAFT_FOLDER)]


def _is_same_file(path: Path, other: Path | str) -> bool:
    """Return whether two paths lead to the same existing file. `other` need not be a valid path."""
    try:
        return path.samefile(Path(other).expanduser())
    except (OSError, RuntimeError, ValueError):
        return False
