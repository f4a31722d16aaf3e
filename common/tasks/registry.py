"""The list of `Task` classes, one for each kind of data, and the choice of one for a run."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ..errors import InputError
from ..settings import DATASET_NAMES, PRIVATE, Experiment
from ..tables.schema import Schema
from ..text import sanitize
from .spec import TaskSpec
from .task import Task
from .task_file import load_server_code
from .user_code import UserCode

# Each entry is a module of this folder and a class in it. The first that matches a run is its task.
TASKS = [
    "chat.ChatTask",
    "text.TextTask",
    "survival.SurvivalTask",
    "table.TableTask",
    "custom.CustomTask",
    "pretrained.PretrainedImageTask",
    "images.ImageTask",
]


def choose_task(experiment: Experiment, code: UserCode, kind: str = "") -> type[Task]:
    """Return the Task class for a run. This is the only place that decides the kind of data.

    A client cannot see the server's files, so it passes the `kind` that the server has chosen.
    That kind holds unless the client supplies its data in Python, which it may do in a run whose
    other clients read folders of images.
    """
    classes = [_import_task(entry) for entry in TASKS]
    if not kind or code.supplies_data:
        return next(each for each in classes if each.matches(experiment, code))
    for task_class in classes:
        if task_class.__name__ == kind:
            return task_class
    raise InputError(
        f"The server's task is a {sanitize(kind, 64)}, which this fedloom lacks. Install the same "
        "version on both."
    )


def create_task(
    experiment: Experiment, code: UserCode | None = None, schema: Schema | None = None
) -> Task:
    """Build the `Task` that loads a run's data and builds its model, on the server.

    Without `code`, the user's code is read from the task file that the settings name, if any.
    `schema` is that of a stored run on a table, and replaces the one that the files would give.
    """
    code = code or load_server_code(experiment)
    task_class = choose_task(experiment, code)
    spec = TaskSpec(schema=schema) if schema else task_class.read_spec(experiment)
    return task_class(experiment, replace(spec, kind=task_class.__name__), code)


def rebuild_task(experiment: Experiment, spec: TaskSpec, code: UserCode) -> Task:
    """Build the `Task` for a run's kind of data on a client or a simulation worker.

    It is built from the `TaskSpec` that the server has sent, without the server's files.
    """
    return choose_task(experiment, code, spec.kind)(experiment, spec, code)


def restore_task(experiment: Experiment, spec: TaskSpec, folder: Path) -> Task:
    """Build the `Task` that prepares inputs for the model saved in `folder`, while offline."""
    code = UserCode()
    if choose_task(experiment, code).accepts_user_code:
        code = load_server_code(_without_training_data(experiment))
    task = rebuild_task(experiment, spec, code)
    task.check_restored(folder)
    return task


def _without_training_data(experiment: Experiment) -> Experiment:
    """Return settings that mark the training data as private, if there is a separate test set.

    A task file then does not read the training data, which may have been deleted since the run.
    """
    if not experiment.files.test_data or experiment.data.dataset in DATASET_NAMES:
        return experiment
    return replace(experiment, data=experiment.data.model_copy(update={"dataset": PRIVATE}))


def _import_task(entry: str) -> type[Task]:
    """Import the `Task` subclass, for one kind of data, that an entry of `TASKS` names."""
    module, name = entry.split(".")
    task_class: type[Task] = getattr(import_module(f".{module}", __package__), name)
    return task_class
