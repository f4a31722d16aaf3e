"""The server's earlier view of a task and its data."""  # shim

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from ..data.catalog import OnProgress
from ..data.partition import Partition
from ..data.shard import Shard
from ..data.source import Source
from ..settings import Experiment, MachineSettings
from ..tables.schema import Schema
from .data import LoadOptions, ServerData
from .registry import create_task, rebuild_task
from .spec import TaskSpec
from .task import Task
from .user_code import OnRound, UserCode


class OldTask(Task):
    accepts_user_code = False

    def __init__(self, build: Any, loss: Any = None, classes: Any = (), **code: Any) -> None:
        spec = TaskSpec(classes=tuple(classes))
        super().__init__(Experiment.pick({}), spec, UserCode(build, loss, **code))

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        return False

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        return TaskSpec()

    def read(self, path: Any, options: LoadOptions) -> Source:
        raise NotImplementedError

    def build_model(self) -> nn.Module:
        assert self.code.build_model
        return self.code.build_model()


def old_task(code: UserCode, experiment: Experiment, dataset: Any) -> Task:
    if isinstance(dataset, Schema):
        return rebuild_task(experiment, TaskSpec(schema=dataset), code)
    return rebuild_task(experiment, TaskSpec(classes=dataset.classes if dataset else ()), code)


@dataclass(frozen=True)
class Problem:
    task: Task
    test: Shard | None
    counts: Mapping[str, Sequence[int]]
    partition_hash: str
    classes: Sequence[str] = ()
    of_images: bool = False
    told: bool = False
    split: Partition | None = None
    export: Callable[[int], bytes] | None = None
    withheld: Shard | None = None
    findings: Sequence[str] = ()
    sites: Sequence[str] = ()
    numbering: Mapping[str, int] = field(default_factory=dict)
    largest_target: float = 0.0
    on_round: OnRound | None = None
    on_progress: OnProgress = lambda *_: None
    undefined: dict[str, str] = field(default_factory=dict)
    schema: Schema | None = None
    warnings: Sequence[str] = ()
    with_schema: Callable[[Schema], "Problem"] | None = None
    train: Source | None = None

    @property
    def data(self) -> ServerData:
        return ServerData(
            *(self.test, self.counts, self.partition_hash, self.classes, self.told),
            *(self.train, self.split, self.sites, self.findings, self.warnings),
        )

    @classmethod
    def of(
        cls,
        task: Task,
        data: ServerData,
        machine: MachineSettings | None = None,
        on_progress: OnProgress = lambda *_: None,
    ) -> "Problem":
        def with_schema(schema: Schema) -> Problem:
            complete = task.with_schema(schema)
            data = complete.load_server_data(LoadOptions(machine or MachineSettings()))
            return cls.of(complete, data, machine, on_progress)

        shown = task
        if task.needs_schema:
            shown = OldTask(partial(nn.Linear, 1, 1))
            shown.spec, shown.experiment = task.spec, task.experiment
        return cls(
            task=shown,
            test=data.test,
            counts=data.counts,
            partition_hash=data.partition_hash,
            classes=data.classes,
            of_images=bool(task.spec.classes),
            told=data.clients_report_counts,
            split=data.partition,
            export=partial(task.encode_shard, data) if data.train else None,
            withheld=data.withheld(task.experiment),
            findings=data.notes,
            sites=data.site_names,
            numbering=task.numbering,
            largest_target=task.largest_target,
            on_round=task.code.on_round,
            on_progress=on_progress,
            schema=task.spec.schema,
            warnings=data.warnings,
            with_schema=with_schema if task.needs_schema else None,
            train=data.train,
        )


def load_problem(
    experiment: Experiment, machine: MachineSettings, on_progress: OnProgress = lambda *_: None
) -> Problem:
    task = create_task(experiment)
    data = task.load_server_data(LoadOptions(machine, on_progress))
    return Problem.of(task, data, machine, on_progress)


def load_test(
    experiment: Experiment, dataset: Any, machine: MachineSettings, on_progress: Any
) -> Any:
    task = old_task(UserCode(), experiment, dataset)
    options = LoadOptions(machine, on_progress)
    return task.load_test(experiment.files.test_data, options) if dataset else None
