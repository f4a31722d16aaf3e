"""Building a client's `Task`, which defines the model, the loss and how the data is read.

It must match the server's, and is built from the run's settings and the client's files.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..common.errors import InputError
from ..common.leave_reasons import LeaveReason
from ..common.messages import Welcome
from ..common.pretrained.lookup import find_pretrained, find_published
from ..common.pretrained.specs import PretrainedSpec
from ..common.settings import (
    CUSTOM,
    MODEL_NAMES,
    ClientFiles,
)
from ..common.settings.methods import is_strategy_path
from ..common.strategies import build_strategy
from ..common.tasks.registry import choose_task
from ..common.tasks.spec import TaskSpec
from ..common.tasks.task import Task
from ..common.tasks.task_file import load_client_code
from ..common.tasks.user_code import UserCode
from .base_cache import BaseModelCache


def build_client_task(
    welcome: Welcome,
    files: ClientFiles,
    code: UserCode | None,
    *,
    test_data: Path | None,
    sent_configuration: bytes | None,
    cache_dir: Path,
) -> Task:
    """Build the object that defines a client's model, loss and data reading, to match the server's.

    It uses this client's own code, model and column names.

    Args:
        welcome: The server's description of the run.
        files: The client's settings that name its own data and code.
        code: The code that a Python program has passed.
        test_data: The path of the client's own test set, which a task file reads.
        sent_configuration: A pretrained model's configuration, if the server has just sent it.
        cache_dir: The folder in which the client caches such configurations.
    """
    experiment = welcome.experiment
    code = _client_code(welcome, files, code, test_data)
    pretrained = None
    if welcome.base_sha256:
        pretrained = _pretrained_spec(welcome, sent_configuration, files, cache_dir)
    spec = TaskSpec.decode(welcome.task_spec, pretrained)
    task_class = choose_task(experiment, code, spec.kind)
    if not task_class.accepts_user_code:
        code.refuse_with_built_in_task()
    elif code.build_model or files.model not in (None, *MODEL_NAMES):
        model = experiment.model.model_copy(update={"model": files.model or CUSTOM})
        experiment = replace(experiment, model=model)
    if files.columns:
        table = experiment.table.model_copy(update={"columns": files.columns})
        experiment = replace(experiment, table=table)
    return task_class(experiment, spec, code)


def _client_code(
    welcome: Welcome, files: ClientFiles, code: UserCode | None, test_data: Path | None
) -> UserCode:
    """Return the user's code from the client's --task file or Python program, with any strategy."""
    experiment = welcome.experiment
    code = load_client_code(files, experiment, test_data) if files.task else code or UserCode()
    if welcome.has_task and not code.is_given:
        raise InputError(
            "This run has a task. Name this machine's copy, as in --task task.py.",
            leave_reason=LeaveReason.WRONG_FILES,
        )
    if experiment.strategy.strategy == CUSTOM and is_strategy_path(files.strategy or ""):
        settings = experiment.strategy.model_copy(update={"strategy": files.strategy})
        return replace(code, strategy=build_strategy(settings))
    return code


def _pretrained_spec(
    welcome: Welcome, sent: bytes | None, files: ClientFiles, cache_dir: Path
) -> PretrainedSpec:
    """Return the server's pretrained configuration, pointing at local weights if there are any.

    A client never downloads the weights. If it has none, or others than the server's, the first
    request brings them.
    """
    cache = BaseModelCache(cache_dir)
    if sent:
        cache.save_configuration(sent)
    content = sent or cache.configuration(welcome.base_sha256)
    if not content:
        raise InputError(
            "The server has not sent its pretrained model's configuration. Join again."
        )
    spec = PretrainedSpec.decode(content, "The pretrained model's configuration")

    chat = welcome.experiment.model.chat
    local = None
    if files.pretrained:
        local = find_pretrained(files.pretrained, download=False, chat=chat, checks_inputs=False)
    name = welcome.experiment.model.pretrained
    if not local and name and name != CUSTOM:
        with suppress(InputError):
            local = find_published(name, download=False, chat=chat, checks_inputs=False)
    source = None  # Any path that the server has sent is discarded.
    if local and (local.library, local.config) == (spec.library, spec.config):
        source = local.source
    return spec.model_copy(update={"source": source})
