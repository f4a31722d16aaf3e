"""The task of classifying images: a built-in data set, folders of files, or Parquet files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from ..data.catalog import DATASETS, ImageDatasetSpec, Indices
from ..data.holdout import isolates_records
from ..data.image_batches import ImageSource
from ..data.image_cache import DecodedImages, load_images
from ..data.image_folders import count_images, describe_classes, find_classes, folder_dataset_spec
from ..data.image_listing import DatasetListing
from ..data.listed_images import list_dataset, list_test_set
from ..data.parquet_images import find_image_column
from ..data.partition import Partition, given_partition, partition
from ..data.shard import Batch
from ..data.source import Source, read_image_folder, read_test_images
from ..data.writer_folders import refuse_writer_layout
from ..errors import InputError
from ..files import user_path
from ..inference.predictions import InferenceRequest, OnnxExport, Predictions
from ..models import build_model
from ..settings import DATASET_NAMES, PRIVATE, ClientFiles, Experiment
from ..settings.data import MAX_CLIENTS
from ..settings.defaults import PRIVATE_IMAGES_BATCH_SIZE, adapts_batch_size, batch_size_for
from ..tables.reading import TABLE_SUFFIXES, find_tables
from ..text import did_you_mean, format_list, pluralize, sanitize
from .data import ClientData, ClientDataRequest, LoadOptions, ServerData
from .spec import TaskSpec
from .task import CLIENT_HAS_OWN_DATA, Task
from .user_code import UserCode

NOT_IMAGES = "This run's data is no folder of images. Join it with --task, or with fedloom.join."


class ImageTask(Task):
    """Classifies images that fedloom reads, with a built-in model or the user's own."""

    sample_noun = "image"

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        super().__init__(experiment, spec, code)
        self.dataset = self._dataset_spec(experiment.data.dataset)

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Accept any run's settings, since images are the default kind of data."""
        return True

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the default batch size, and the number of clients if each person is one."""
        experiment = Experiment.from_values(values)
        dataset = experiment.data.dataset
        settings = dict(values)
        listing = _list_training_data(experiment)
        if listing and (writers := len(listing.train.writers)):
            found = f"{dataset} has {pluralize(writers, 'writer')}"
            if writers > MAX_CLIENTS:
                raise InputError(f"{found}, and a run takes at most {MAX_CLIENTS:,} clients.")
            if settings.setdefault("clients", writers) != writers:
                raise InputError(f"clients is {settings['clients']}, but {found}. Leave it out.")
        if "batch_size" in settings or dataset in DATASETS or not adapts_batch_size(settings):
            return settings
        # Under DP, no setting may reveal the number of images.
        if dataset == PRIVATE or experiment.privacy.dp != "none":
            settings["batch_size"] = PRIVATE_IMAGES_BATCH_SIZE
        elif listing:
            settings["batch_size"] = batch_size_for(len(listing.train.labels))
        elif user_path(dataset).is_dir():
            with suppress(InputError):  # `read_spec` says what is wrong with the folder.
                settings["batch_size"] = batch_size_for(count_images(user_path(dataset)))
        return settings

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Find the class names in the built-in data set, `--classes`, or the subfolders' names."""
        name = experiment.data.dataset
        files = experiment.files
        if name in DATASETS:
            return TaskSpec(classes=DATASETS[name].classes)
        listing = _list_training_data(experiment)
        if files.classes:
            return TaskSpec(classes=tuple(files.classes.split(",")))
        if listing:
            if len(listing.classes) < 2:
                raise InputError(f"{name} has images of one class, {listing.classes[0]}.")
            return TaskSpec(classes=tuple(listing.classes))
        root = None if name == PRIVATE else user_path(name)
        if root and experiment.data.defaults_version > 1:  # A stored run keeps its reading.
            refuse_writer_layout(root)
        if folder := root or files.test_data:
            if test := list_test_set(_user_dataset(experiment, name, ()), folder):
                return TaskSpec(classes=tuple(test.classes))
            return TaskSpec(classes=tuple(find_classes(folder)))
        raise InputError("With private data, the server needs --test-data FOLDER or --classes.")

    def read(self, path: Path, options: LoadOptions) -> ImageSource:
        """Read a test set of images, without leaving a copy in the cache."""
        source = read_test_images(self.dataset, path, options.on_progress, options.storage)
        return replace(source, dataset=replace(self.dataset, root=path))

    def load_train(self, dataset: str, options: LoadOptions) -> ImageSource | None:
        """Memory-map the training images from the cache, which all processes of a machine share."""
        if self.has_private_data:
            return None
        is_built_in = self.experiment.data.dataset in DATASETS
        spec = self.dataset if is_built_in else self._dataset_spec(dataset)
        return ImageSource(spec, load_images(spec, "train", options.storage, options.on_progress))

    def load_test(self, path: Path | None, options: LoadOptions) -> Source | None:
        """Load the user's test set, or else the test images that come with the data set."""
        if path or self.code.test or self.has_private_data:
            return super().load_test(path, options)
        images = load_images(self.dataset, "test", options.storage, options.on_progress)
        return ImageSource(self.dataset, images)

    def partition(self, train: Source, known_hash: str) -> tuple[Sequence[str], Partition]:
        """Divide the images among clients by who made them, or by label as the settings say."""
        assert isinstance(train, ImageSource)
        if (owners := train.images.owners) is not None:
            shape = len(train.classes), len(train.images.writers)
            return train.classes, given_partition(owners, train.labels, *shape)
        settings = self.experiment.data
        seed = self.experiment.schedule.seed
        return train.classes, partition(train.labels, len(train.classes), settings, seed)

    def describe_sources(self, sources: Mapping[str, Source | None]) -> list[str]:
        """Return the class sizes of the user's folders, and then notes on any skipped files."""
        sizes = []
        notes: list[str] = []
        for role, source in sources.items():
            if isinstance(source, ImageSource) and source.dataset.root:
                sizes.append(
                    describe_classes(f"{role} image".strip(), source.classes, source.labels)
                )
                if source.images.owners is not None:
                    sizes.append(_describe_writers(source.images.writers, source.images.owners))
                notes += source.images.notes
        return [*sizes, *dict.fromkeys(notes)]

    def load_server_data(self, options: LoadOptions, known_hash: str = "") -> ServerData:
        """Load the test images, and partition the training images unless they are private."""
        self._refuse_unused_collate()
        data = super().load_server_data(options, known_hash)
        if not (isinstance(data.train, ImageSource) and data.train.images.writers):
            return data
        return replace(data, site_names=data.train.images.writers, has_writers=True)

    def encode_shard(self, data: ServerData, index: int) -> bytes:
        """Serialize the pixels and labels of one shard as safetensors, for `--share-data`."""
        assert isinstance(data.train, ImageSource) and data.partition
        rows = data.partition.rows(index)
        return safetensors.numpy.save(
            {"images": data.train.images.pixels[rows], "labels": data.train.labels[rows]}
        )

    def check_client_files(self, files: ClientFiles) -> None:
        """Raise InputError unless the client names the folder of images that this run needs."""
        if files.local_data and not self.has_private_data:
            raise InputError(CLIENT_HAS_OWN_DATA)
        if not self.classes:
            raise InputError(NOT_IMAGES)
        if self.has_private_data:
            if not files.local_data:
                raise InputError(
                    "In this run each client brings its own images. Name them with --local-data "
                    f"FOLDER, with a folder in it for any of: {sanitize(', '.join(self.classes))}."
                )
        elif self.dataset.root and (not files.dataset or files.dataset in DATASETS):
            raise InputError(
                "The server splits a folder. Name this machine's copy: --dataset FOLDER."
            )
        self._refuse_unused_collate()

    def load_private_data(self, request: ClientDataRequest) -> ClientData:
        """Read a client's own folder of images, and count the images of each class."""
        assert request.files.local_data
        dataset = replace(self.dataset, isolates_records=isolates_records(self.experiment))
        path, options = request.files.local_data, request.options
        source = read_image_folder(dataset, path, options.on_progress, options.storage)
        source = replace(source, dataset=replace(dataset, root=path))
        data = self._client_data(request, source, request.partition_hash)
        return replace(
            data,
            class_counts=np.bincount(source.labels, minlength=len(self.classes)).tolist(),
            notes=[*self.describe_sources({"": source}), *data.notes],
            digest=source.fingerprint,
        )

    def load_assigned_shard(self, request: ClientDataRequest) -> ClientData:
        """Load a client's share of the images, as sent by the server or else from a local copy."""
        if not request.sent_shard:
            return super().load_assigned_shard(request)
        arrays = safetensors.numpy.load(request.sent_shard)
        source = ImageSource(self.dataset, DecodedImages(arrays["images"], arrays["labels"], ""))
        return self._client_data(request, source, request.partition_hash)

    def build_model(self) -> nn.Module:
        """Build the user's own model, or else the one that `--model` names."""
        if self.code.build_model:
            return self.code.build_model()
        return build_model(self.experiment.model, self.dataset.shape, len(self.classes))

    @property
    def has_example(self) -> bool:
        """Return True: any machine can make an example batch, since the images' shape is known."""
        return True

    def example_batch(self) -> Batch:
        """Return a batch of two black images."""
        height, width, channels = self.dataset.shape
        return Batch((torch.zeros(2, channels, height, width), torch.arange(2)), 2)

    def check_restored(self, folder: Path) -> None:
        """Raise InputError if the saved model was trained on data that a program supplied."""
        if not self.classes:
            raise not_images_error(folder)

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Classify the image files, or the images in the folders, given to `fedloom predict`."""
        from ..inference.images import predict_images

        return predict_images(model, self.dataset, self.experiment, request)

    def export_onnx(self, model: nn.Module, out: Path) -> OnnxExport:
        """Convert the model, with the normalization of its images, to ONNX."""
        if self.training_step:  # The user's step may prepare the images in any way.
            return super().export_onnx(model, out)
        from ..inference.images import image_onnx

        return image_onnx(model, self.dataset, self.experiment, out, tuning=self.tuning)

    @property
    def classes(self) -> Sequence[str]:
        """Return the class names of the built-in data set or of the user's folders."""
        return self.dataset.classes

    def _counted_classes(self, train: Source | None) -> Sequence[str]:
        """Return all class names, for each of which clients with private images report a count."""
        return self.classes

    def _dataset_spec(self, name: str) -> ImageDatasetSpec:
        """Describe the images that `name` stands for: a built-in set, a folder or private data."""
        return DATASETS.get(name) or _user_dataset(self.experiment, name, self.spec.classes)

    def _refuse_unused_collate(self) -> None:
        """Raise InputError if the user gave `collate` but no data set that it would apply to."""
        if self.code.collate and not self.code.test:
            raise InputError("collate is for your own data, and these are fedloom's images.")


def not_images_error(folder: Path) -> InputError:
    """Return the error for a saved model whose data only the user's own code can read."""
    return InputError(
        f"{folder} was not trained on a folder of images. Name a --task that reads its data, "
        "or use its model in Python."
    )


def _user_dataset(experiment: Experiment, name: str, classes: Sequence[str]) -> ImageDatasetSpec:
    """Describe the user's own images, which are at the path `name` unless they are private."""
    root = None if name == PRIVATE else user_path(name)
    return replace(
        folder_dataset_spec(name, classes, experiment.data, root),
        # With private data, this describes the test images, which record DP does not cover.
        isolates_records=bool(root) and isolates_records(experiment),
        site_column=experiment.table.site_column,
    )


def _list_training_data(experiment: Experiment) -> DatasetListing | None:
    """Check that the run's paths lead to images, and not to a table.

    Returns a list of the images if they are in Parquet files or in a folder for each writer.
    """
    name = experiment.data.dataset
    if name in DATASETS:
        return None
    dataset = _user_dataset(experiment, name, ())
    root = dataset.root
    for path in root, experiment.files.test_data:
        if path and _holds_tables(path) and not find_image_column(path):
            advice = f"For the table in {path}, name the column to predict with --target."
            if experiment.model.pretrained:
                advice += " For chats, add --chat."
            raise InputError(advice)
    if root and not (root.is_dir() or find_image_column(root)):
        raise InputError(
            f"dataset is {name!r}, which is no folder and none of {', '.join(DATASET_NAMES)}."
            f"{did_you_mean(name.lower(), DATASET_NAMES)}"
        )
    return list_dataset(dataset)


def _describe_writers(writers: Sequence[str], owners: Indices) -> str:
    """Return a sentence that counts the training images of each person or device."""
    sizes = np.bincount(owners)
    entries = (f"{name} {size:,}" for name, size in zip(writers, sizes, strict=True))
    return (
        f"Found {pluralize(len(writers), 'writer')} with {sizes.min():,} to {sizes.max():,} "
        f"training images each: {format_list(entries)}"
    )


def _holds_tables(path: Path) -> bool:
    """Return whether `path` is a table, or a folder with tables and no subfolders."""
    if not path.is_dir():
        return path.suffix.lower() in TABLE_SUFFIXES
    return bool(find_tables(path)) and not any(each.is_dir() for each in path.iterdir())
