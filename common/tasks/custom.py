"""Training on data that the user's code supplies, from a Python program or a --task file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from ..data.shard import Batch
from ..data.source import NO_CLASSES, Source
from ..device import CPU, seeded
from ..errors import InputError
from ..settings import PRIVATE, ClientFiles, Experiment
from ..traits import PartTraits, Trait
from .data import ClientData, ClientDataRequest, LoadOptions, ServerData
from .images import NOT_IMAGES, not_images_error
from .spec import TaskSpec
from .task import CLIENT_HAS_OWN_DATA, Task
from .user_code import IMAGE_BATCH_SETTINGS, UserCode


class CustomTask(Task):
    """Trains the user's own model on the user's own PyTorch Dataset or DataLoader."""

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the user's code supplies the data, here or on the clients.

        A server that has a custom model, and no folder or class names for images, expects clients
        that supply their data in code.
        """
        names_images = experiment.files.test_data or experiment.files.classes
        has_only_a_model = code.build_model and experiment.data.dataset == PRIVATE
        return code.supplies_data or bool(has_only_a_model and not names_images)

    @classmethod
    def parts(cls, code: UserCode) -> list[PartTraits]:
        """Declare that the settings for images do not apply to data from the user's own code."""
        ignores = dict(IMAGE_BATCH_SETTINGS)
        if code.read_data:
            ignores["classes"] = "It is for folders of images, and the task reads its own data."
        for name in "site_column", "label_column":
            ignores[name] = "It is for files that fedloom itself reads. Leave it out."
        reason = "Give one data set for each client instead, in a list or a dict."
        forbids = {Trait.NEEDS_WRITERS: f"fedloom does not read its files. {reason}"}
        return [PartTraits("your own data", ignores=ignores, forbids=forbids), *super().parts(code)]

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Return an empty `TaskSpec`, since the user's code builds the model on each machine."""
        return TaskSpec()

    @property
    def classes(self) -> Sequence[str]:
        """Return the class names that the labels in this machine's data sets imply."""
        for source in self.code.sources:
            if source.classes:
                return source.classes
        return ()

    def read(self, path: Path, options: LoadOptions) -> Source:
        """Refuse to read a path, since only the user's code knows the format of the data."""
        raise InputError(f"Cannot read {path}. Name a --task that defines data(path).")

    def load_train(self, dataset: str, options: LoadOptions) -> Source | None:
        """Return the training data that the user's code has supplied."""
        return self.code.train

    def load_test(self, path: Path | None, options: LoadOptions) -> Source | None:
        """Return the test data that the user's code has supplied."""
        return self.code.test

    def load_server_data(self, options: LoadOptions, known_hash: str = "") -> ServerData:
        """Partition the user's data set among clients, or give each client its site's data set."""
        data = super().load_server_data(options, known_hash)
        train = self.code.train
        if not train:
            return data
        if train.has_sites:
            return replace(data, site_names=[site.name for site in train.sites])
        if list(data.counts) == NO_CLASSES and self.experiment.data.partition != "iid":
            note = "The targets are not classes, so the shards are IID, and alpha has no effect."
            return replace(data, notes=[*data.notes, note])
        return data

    def check_client_files(self, files: ClientFiles) -> None:
        """Raise InputError unless the client's code supplies the data that this run needs."""
        brings_data = files.local_data or (self.code.train and not self.code.read_data)
        if brings_data and not self.has_private_data:
            raise InputError(CLIENT_HAS_OWN_DATA)
        if not self.code.train:
            raise InputError(NOT_IMAGES)

    def load_private_data(self, request: ClientDataRequest) -> ClientData:
        """Split the data set that the client's code supplies into training and held-out samples."""
        assert self.code.train
        return self._client_data(request, self.code.train, request.partition_hash)

    def build_model(self) -> nn.Module:
        """Build the user's own model."""
        if not self.code.build_model:
            raise InputError("With your own Dataset, give your own model too.")
        return self.code.build_model()

    @property
    def has_example(self) -> bool:
        """Return whether this machine has any of the user's data to take an example batch from."""
        return bool(self.code.sources)

    def example_batch(self) -> Batch:
        """Return the first batch of the first data set that this machine has."""
        source = self.code.sources[0]
        first_site = np.arange(source.site_starts[1])
        # A random transform must not advance the generator that initializes the weights, which
        # have to be the same at every site.
        with seeded(0):
            return source.shard(first_site, self.experiment).batch_containing(0, CPU)

    def check_restored(self, folder: Path) -> None:
        """Raise InputError unless there is a --task file that can read data for the saved model."""
        if not self.code.read_data:
            raise not_images_error(folder)
