"""Importing a Python file or module that this machine's user has named."""

import importlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from .errors import InputError
from .files import user_path

PREFIX = "fedloom_own_"  # of such a file's name as a module


def import_own(place: str, setting: str) -> ModuleType:
    # Last on the path, so that a user's file finds its neighbours and shadows no library.
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(place)
    if not (path := user_path(place).resolve()).is_file():
        raise InputError(f"The {setting}'s file {place} does not exist. Name it with --{setting}.")
    return _import_file(path, path.stat().st_mtime_ns)


@cache
def _import_file(path: Path, version: int) -> ModuleType:
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{PREFIX}{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def cause_in(place: str, error: BaseException) -> str:
    """An exception in one line, with the last line of the user's file that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename.endswith(Path(place).name)]
    where = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"
