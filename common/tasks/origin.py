"""What follows from whether the clients bring their own data."""  # shim

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.catalog import ImageDatasetSpec
from ..data.shard import Shard
from ..data.source import content_key
from ..data.user_data import UserDataShard
from ..settings import CUSTOM, PRIVATE, Experiment
from ..text import pluralize
from .images import ImageTask
from .spec import TaskSpec
from .user_code import UserCode


@dataclass(frozen=True)
class origin_of:  # noqa
    experiment: Experiment

    @property
    def private(self) -> bool:
        return self.experiment.data.dataset == PRIVATE

    def dataset(self, classes: Sequence[str] = ()) -> ImageDatasetSpec:
        spec = TaskSpec(classes=tuple(classes)) if classes else ImageTask.read_spec(self.experiment)
        return ImageTask(self.experiment, spec, UserCode()).dataset

    def key(self, index: int, shard: Shard) -> int:
        by_content = self.private or isinstance(shard, UserDataShard) or self.experiment.is_table
        return content_key(shard) if by_content else index

    def owner(self, index: int, key: int) -> int:
        return key if self.private else index

    def declared_size(self, size: int, weight: int) -> int:
        return weight if self.private else size

    def account(self, index: int) -> str:
        return "any" if self.private else str(index)  # A client may come back as another shard.

    def describe(self, samples: int, classes: int, by_site: bool) -> str:
        data = self.experiment.data
        if self.private:
            clients = pluralize(data.clients, "client")
            return f"Own data on {clients}" + (f", {classes} classes" if classes else "")
        split = "iid" if self.experiment.is_table and not classes else data.split_name
        shards = f"{pluralize(data.clients, 'shard')} ({'as given' if by_site else split})"
        where = "one place" if self.experiment.mode.centralised else shards
        name = "The task's data" if data.dataset == CUSTOM else data.dataset
        return f"{name}: {pluralize(samples, 'sample')} in {where}"
