"""Where --out may write a folder: a new one, an empty one, or one with only an earlier export."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...common.errors import InputError
from ...common.files import read_small
from ...common.text import plain
from ..reports.stored import Stored
from .destination import MARKS

LIST = ".exported"  # It names what an export wrote, which tells that from a user's own model.
DRAFT = ".exported.tmp"


def check_folder(out: Path, stored: Stored) -> None:
    try:
        problem = _problem(out.resolve(), stored)
    except (OSError, RuntimeError) as error:  # The second is a loop of links.
        problem = f"cannot be reached ({getattr(error, 'strerror', error)})"
    if problem:
        raise InputError(f"--out is {out}, which {problem}. Name a new folder.")


@contextmanager
def writing_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder. Once all is written, its files take the place of those in `out`."""
    draft, is_new = out / DRAFT, not out.exists()
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        old, new = _names_in(out), _names_in(draft)
        (out / LIST).write_text("\n".join([*old, *new]), "utf-8")  # in case this is cut short
        for name in reversed(old):
            (Path.rmdir if (out / name).is_dir() else Path.unlink)(out / name)
        for path in list(draft.iterdir()):
            if path.is_file():  # safetensors would let only its owner read a file.
                shutil.copymode(out / LIST, path)
            path.rename(out / path.name)
        (out / LIST).write_text("\n".join(new), "utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Choose another --out."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # It goes only if nothing came of it.
                out.rmdir()


def _problem(out: Path, stored: Stored) -> str:
    if out == stored.folder.resolve() or any((out / name).exists() for name in MARKS):
        return "is a run's folder"
    if stored.tuning and out.exists() and out == Path(stored.tuning.name).expanduser().resolve():
        return "is the model that the run started from"
    if experiment := stored.experiment:
        for data in filter(None, (Path(experiment.data.dataset), experiment.files.test_data)):
            if data.is_dir() and out.is_relative_to(data.resolve()):
                return "is in the run's own data"
    if not out.is_dir():
        return "is a file" if out.exists() else ""
    has_list = (out / LIST).is_file()
    ours = read_small(out / LIST).decode(errors="replace").splitlines() if has_list else []
    others = [path.name for path in out.iterdir() if path.name not in (*ours, LIST, DRAFT)]
    others = others or [name for name in _names_in(out) if name not in ours]
    return f"has other things in it, such as {plain(min(others))}" if others else ""


def _names_in(folder: Path) -> list[str]:
    """A folder comes before what is in it."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")))
    return [name.as_posix() for name in names if name.parts[0] not in (LIST, DRAFT)]
