"""Imports the Python file or module that holds a user's custom model, task or strategy.

Only code that was named on this machine is imported, never code that came over the network.
"""

import importlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from .errors import InputError
from .files import user_path

# A user's file `net.py` is imported under the module name `fedloom_own_net`.
USER_MODULE_PREFIX = "fedloom_own_"


def import_user_module(location: str, setting: str) -> ModuleType:
    """Import a user's code, given the path of a .py file or a dotted module name.

    `setting` is the name of the setting that gave the location, for the error message.
    """
    # Folders go last on sys.path, so that the user's code can import the files beside it, and
    # those files cannot shadow an installed library.
    if not location.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    path = user_path(location).resolve()
    if not path.is_file():
        raise InputError(
            f"The {setting}'s file {path} does not exist. Correct the path in --{setting}."
        )
    return _import_file(path, path.stat().st_mtime_ns)


@cache
def _import_file(path: Path, mtime_ns: int) -> ModuleType:
    """Import a file once. `mtime_ns` is part of the cache key, so an edited file is reloaded."""
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{USER_MODULE_PREFIX}{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def describe_user_error(location: str, error: BaseException) -> str:
    """Describe an exception in one line, with the line of the user's file where it arose.

    The line number is that of the innermost traceback frame in the file `location`.
    """
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename.endswith(Path(location).name)]
    where = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"
