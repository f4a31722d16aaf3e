"""Decide whether --out may be written, and write it so that a failure leaves the old content.

One rule serves files and folders: an output never replaces the command's inputs, nor a run's own
files, data or pretrained model. Any other file is moved aside, unless the same command wrote it
from the same run. A folder must also be new, be empty, or hold nothing but earlier exports.
"""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from ...common.errors import InputError
from ...common.files import follow_links, read_small_file
from ...common.output_folder import EARLIER_PREFIX, RECORD_FILE, OutputFolder, has_private_results
from ...common.tables.reading import TABLE_SUFFIXES
from ...common.text import replace_controls, sanitize
from ...server.storage.checkpoint import CHECKPOINT, MODEL, SPARE_CHECKPOINT
from .load import SavedModel

# A folder that has one of these files belongs to a run.
RUN_MARKERS = (CHECKPOINT, SPARE_CHECKPOINT, ".run")
RUN_FILE_PATTERNS = (
    *("model.safetensors", "checkpoint.*", "frozen-*", "pretrained.json", "schema.toml"),
    *(
        "config.toml",
        "metrics.csv",
        "partition.csv",
        "writers.csv",
        "sites.csv",
        "*.jsonl",
        "report.html",
    ),
    *("*.png", ".lock", ".owner", ".run", RECORD_FILE, "privacy.txt"),
)
ROUND_FILE_PATTERNS = ("best.safetensors", "round-*")  # in a run's models/ folder
# In this file, older versions of fedloom listed what an export wrote.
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


def is_private_model(saved: SavedModel) -> bool:
    """Return whether a model may have been trained on private data. A site's always may."""
    return not saved.checkpoint or has_private_results(saved.experiment)


@contextmanager
def open_output_file(out: Path, saved: SavedModel, *, is_private: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `out` once it has been written completely."""
    try:
        path = follow_links(out)
        folder = _output_folder(path.parent, f"file {path.name}", saved, is_private)
        with folder, folder.open(path.name, timeout=1) as file:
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
def open_output_folder(out: Path, saved: SavedModel) -> Iterator[Path]:
    """Yield an empty temporary folder, whose files replace those in `out` once all are written."""
    draft = out / DRAFT_FOLDER
    is_new = not out.exists()
    try:
        with _output_folder(out, "export", saved, is_private_model(saved)) as folder:
            folder.create()
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(folder.folder_mode)
            yield draft
            _replace_contents(folder, draft)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Choose another --out."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # This succeeds only if a failure has left the folder empty.
                out.rmdir()


def _output_folder(path: Path, kind: str, saved: SavedModel, is_private: bool) -> OutputFolder:
    """Open the folder that an export or a prediction is written to.

    Its files are recorded as belonging to the run that trained the model, so that output from
    another run is not overwritten.
    """
    if saved.checkpoint:
        run = saved.checkpoint.run
    else:  # A site's folder gets a new model in each run.
        run = f"{saved.folder.resolve()} {(saved.folder / MODEL).stat().st_mtime_ns}"

    def notify(line: str) -> None:
        print(replace_controls(line), file=sys.stderr)  # A program may be reading the results.

    return OutputFolder(path, f"{kind} {run}", is_private=is_private, notify=notify)


def _replace_contents(folder: OutputFolder, draft: Path) -> None:
    """Replace an earlier export in a folder by the files in the temporary folder `draft`."""
    new_names = _list_files(draft)
    old_names = _list_files(folder.path)
    folder.claim([*old_names, *new_names])
    folder.remove(set(old_names) - set(new_names))
    for name in new_names:
        with (draft / name).open("rb") as source, folder.open(name) as file:
            shutil.copyfileobj(source, file)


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
    known = {MANIFEST, *OutputFolder(path, "", is_private=False).recorded_names()}
    if (path / MANIFEST).is_file():
        known.update(read_small_file(path / MANIFEST).decode(errors="replace").splitlines())
    # The top level is checked first, because the folder could be as large as a home directory.
    top_level = {name.partition("/")[0] for name in known}
    foreign = [child.name for child in _export_entries(path) if child.name not in top_level]
    foreign = foreign or [name for name in _list_files(path) if name not in known]
    return f"has other things in it, such as {sanitize(min(foreign))}" if foreign else ""


def _export_entries(folder: Path) -> list[Path]:
    """List the files and subfolders of an output folder that count as its content.

    Left out are fedloom's record of the files it wrote, temporary files, and backups of earlier
    results.
    """
    patterns = RECORD_FILE, DRAFT_FOLDER, f"{EARLIER_PREFIX}[0-9]*", ".*.tmp"
    return [each for each in folder.iterdir() if not any(fnmatch(each.name, p) for p in patterns)]


def _list_files(folder: Path) -> list[str]:
    """Return the relative path of every file of the export in a folder."""
    paths = (path for entry in _export_entries(folder) for path in (entry, *entry.rglob("*")))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _is_same_file(path: Path, other: Path | str) -> bool:
    """Return whether two paths lead to the same existing file. `other` need not be a valid path."""
    try:
        return path.samefile(Path(other).expanduser())
    except (OSError, RuntimeError, ValueError):
        return False
