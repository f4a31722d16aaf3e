"""Where --out may write: never over what was read, nor over a run's own files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from ...common.errors import InputError
from ...common.files import replacing
from ...common.tables.reading import SUFFIXES
from ..reports.stored import Stored

RUNS_FILES = (
    *("model.safetensors", "checkpoint.*", "frozen-*", "metrics.csv", "partition.csv", "sites.csv"),
    *("schema.toml", "config.toml", "*.jsonl", "report.html", "*.png", ".lock", ".owner", ".run"),
    "pretrained.json",
)
MARKS = ("checkpoint.safetensors", "checkpoint.spare.safetensors", ".run")


def check_destination(out: Path, stored: Stored, inputs: Iterable[Path] = ()) -> None:
    try:
        problem = _problem(out.resolve(), stored, inputs)
    except (OSError, RuntimeError) as error:  # The second is a loop of links.
        problem = f"cannot be reached ({getattr(error, 'strerror', error)})"
    if problem:
        raise InputError(f"--out is {out}, which {problem}. Name another file.")


@contextmanager
def writing(out: Path) -> Iterator[BinaryIO]:
    try:
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(out.resolve(), patience=1) as file:
            yield file
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot write {out}: {out.parent} is no folder. Choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Close it if another program has it "
            "open, or choose another --out."
        ) from error


def _problem(out: Path, stored: Stored, inputs: Iterable[Path]) -> str:
    def is_run(folder: Path) -> bool:
        return _same(folder, stored.folder) or any((folder / name).exists() for name in MARKS)

    name, folder = out.name.lower(), out.parent
    if out.exists() and not out.is_file():
        return "is a folder" if out.is_dir() else "is not an ordinary file"
    if any(_same(out, path) for path in inputs):
        return "is the file that is read"
    if is_run(folder) and any(fnmatch(name, pattern) for pattern in RUNS_FILES):
        return "is one of a run's own files"
    is_weights = fnmatch(name, "best.safetensors") or fnmatch(name, "round-*")
    if is_weights and folder.name.lower() == "models" and is_run(folder.parent):
        return "is one of a run's own files"
    if experiment := stored.experiment:
        dataset, test = Path(experiment.data.dataset), experiment.files.test_data
        if _same(out, dataset) or (test and _same(out, test)):
            return "is the run's own data"
        if experiment.is_table and _same(folder, dataset) and out.suffix.lower() in SUFFIXES:
            return "is in the run's data folder, where each table is a site"
    return ""


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
