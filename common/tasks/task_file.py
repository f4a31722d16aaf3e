"""Loading the user's code from a task file, which `--task FILE.py` names.

The file defines the functions that a Python program would pass to `fedloom.simulate`, along with
`model()` and `data(path)`. Each process imports the file and calls `data` for itself. Both happen
under one fixed seed, so that even a random split is the same in every process.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..data.dataset_access import array_columns, datasets_by_site
from ..device import CPU, preserve_rng_state, seed_everything, seeded
from ..errors import FedloomError, InputError
from ..files import user_path
from ..leave_reasons import LeaveReason
from ..settings import CUSTOM, DATASET_NAMES, PRIVATE, ClientFiles, Experiment
from ..user_modules import describe_user_error, import_user_module
from .user_code import UserCode

# The names that fedloom looks for in a task file.
NAMES = (
    *("model", "data", "collate", "training_step", "fit", "evaluate", "on_round"),
    *("loss", "optimizer", "metrics"),
)


def read_task_file(file: Path) -> UserCode:
    """Import the user's --task file and return its code, without reading any data."""
    with _report_errors(file, "Cannot import"), seeded(0):
        module = import_user_module(str(file), "task")
    defined = {}
    for name in NAMES:
        value = getattr(module, name, None)
        # A line such as `from torch.utils import data` does not define the function `data`.
        if not (value is None or isinstance(value, ModuleType)):
            defined[name] = value
    if not defined:
        raise InputError(f"{file} defines none of {', '.join(NAMES)}.")
    model = defined.get("model")
    if callable(model) and not isinstance(model, nn.Module):
        defined["model"] = partial(_build_model, file, model)
    try:
        code = UserCode.from_arguments(**defined)
    except InputError as error:
        raise InputError(f"In {file}, {error}") from error
    return replace(code, summary=f"{file} defines {', '.join(defined)}.")


def load_server_code(experiment: Experiment) -> UserCode:
    """Return the code in the user's --task file, with the data that the server reads through it.

    The server reads the test set, and also the training set unless that is private. Without a task
    file, the result is empty.
    """
    file = experiment.files.task
    if not file:
        return UserCode()
    # A program may edit the file, or change its working directory, between two runs.
    version = Path.cwd(), file.is_file() and file.stat().st_mtime_ns
    return _load_server_code(file, version, experiment.data.dataset, experiment.files.test_data)


@lru_cache(maxsize=4)
def _load_server_code(
    file: Path, version: object, dataset: str, test_data: Path | None
) -> UserCode:
    """Load the user's --task file and the server's data. `version` only invalidates the cache."""
    code = read_task_file(file)
    if not code.read_data or dataset in DATASET_NAMES:
        return replace(code, read_data=None)
    train = test = None
    if dataset != PRIVATE:
        train, test = _read_data(code, file, _data_path(dataset))
    if test_data:
        test = _read_test_data(code, file, test_data)
    return _attach_data(code, train, test, "train")


def load_client_code(
    files: ClientFiles, experiment: Experiment, test_data: Path | None
) -> UserCode:
    """Return the code in a client's --task file, with the client's private or copied data."""
    assert files.task
    code = read_task_file(files.task)
    dataset = experiment.data.dataset
    if not code.read_data or dataset in DATASET_NAMES:
        return replace(code, read_data=None)
    if dataset == PRIVATE:
        train, test = _read_data(code, files.task, files.local_data)
        if datasets_by_site(train, "data") and not array_columns(train):
            raise InputError("data gives several data sets, and a client is one site. Give one.")
    else:
        train, _ = _read_data(code, files.task, _data_path(files.dataset or CUSTOM))
        test = None  # The test set that comes with the shared data is the server's.
    if test_data:
        test = _read_test_data(code, files.task, test_data)
    return _attach_data(code, train, test, "data" if dataset == PRIVATE else "train")


def _attach_data(code: UserCode, train: Any, test: Any, train_name: str) -> UserCode:
    """Return a copy of `code` that also holds the training and test data of the --task file.

    Each training item is read once under a fixed seed.
    """
    with seeded(0):
        code = code.with_data(train, test, train_name)
        if code.train:
            _ = code.train.stats
    return code


def _data_path(dataset: str) -> Path | None:
    """Return the path to pass to the user's `data` function, or None if the user named none."""
    return None if dataset == CUSTOM else user_path(dataset)


def _read_data(code: UserCode, file: Path, path: Path | None) -> tuple[Any, Any]:
    """Call `data` in the user's --task file, and return the training data and any test data."""
    assert code.read_data
    advice = "" if path else " Name the data with --dataset, or on a client with --local-data."
    with _report_errors(file, f"data({path}) fails in", advice), seeded(0):
        data = code.read_data(path)
    if isinstance(data, Mapping) and "train" in data:
        if unknown := data.keys() - {"train", "test"}:
            raise InputError(f"data returns train and {min(map(str, unknown))}. Call it test.")
        return data["train"], data.get("test")
    if data is None or (isinstance(data, tuple) and datasets_by_site(data, "data")):
        raise InputError(
            f"In {file}, data should return a data set, a list or dict with one for each site, "
            'or {"train": ..., "test": ...}.'
        )
    return data, None


def _read_test_data(code: UserCode, file: Path, path: Path) -> Any:
    """Return the test part of the data at `path`, or all of that data if it has no test part."""
    train, test = _read_data(code, file, path)
    return train if test is None else test


def _build_model(file: Path, model: Callable[[], nn.Module]) -> nn.Module:
    """Call `model` in the user's --task file, with NumPy's and Python's generators seeded too."""
    seed = torch.initial_seed()
    with _report_errors(file, "model() fails in"):
        with preserve_rng_state():
            seed_everything(CPU, seed)
            module = model()
            torch_state = torch.get_rng_state()
        torch.set_rng_state(torch_state)
    return module


@contextmanager
def _report_errors(file: Path, prefix: str, advice: str = "") -> Iterator[None]:
    """Turn an exception in the user's file into a one-line InputError that names the file."""
    try:
        yield
    except FedloomError:
        raise
    except (Exception, SystemExit) as error:
        cause = describe_user_error(str(file), error).rstrip(".")
        raise InputError(
            f"{prefix} {file}: {cause}.{advice}", leave_reason=LeaveReason.CODE_FAILED
        ) from error
