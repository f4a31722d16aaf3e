"""Fine-tuning a pretrained model: a base class for any kind of data, and a subclass for images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from ..data.catalog import DATASETS, ImageDatasetSpec, OnProgress
from ..data.shard import Shard
from ..errors import InputError
from ..pretrained.classifier import PretrainedClassifier
from ..pretrained.feature_cache import feature_shard
from ..pretrained.image_inputs import ProcessorResize
from ..pretrained.lookup import find_pretrained
from ..pretrained.specs import FineTuningSpec, PretrainedSpec
from ..settings import Experiment, TrainingSettings
from ..settings.defaults import has_first_defaults
from .images import ImageTask
from .optimizers import Optimizer, build_optimizer
from .spec import TaskSpec
from .task import Task
from .user_code import UserCode

# For each value of `--tune`, the head's learning rate as a multiple of the backbone's. A new head
# has further to go than pretrained weights that are nearly right.
HEAD_LR_FACTORS = {"head": 1, "lora": 10, "all": 100}


class PretrainedTask(Task):
    """Replaces the default model by a pretrained backbone with a new classification head.

    A subclass lists this class first among its bases, and the task that reads its data second.
    """

    accepts_user_code = False
    min_samples_for_workers = 0
    reads_text: ClassVar[bool]

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        super().__init__(experiment, spec, code)
        if not self.needs_schema:
            self.tuning = spec.tuning or self._tuning_from_settings()

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the settings name a pretrained model, and this task's kind of data."""
        return bool(experiment.model.pretrained) and super().matches(experiment, code)

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Fetch the pretrained model now, and check that it suits the data: text or images."""
        settings = super().complete_settings(values)
        cls._check_input_kind(values["pretrained"], _find_base(values))
        return {"start_method": "spawn"} | settings

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Describe the data, such as its classes, and add the pretrained model's configuration."""
        spec = super().read_spec(experiment)
        return replace(spec, pretrained=_find_base(experiment.to_dict()))

    def build_model(self) -> nn.Module:
        """Build the pretrained backbone with a new head."""
        assert self.tuning
        return PretrainedClassifier(self.tuning)

    @property
    def has_example(self) -> bool:
        """Return False: a pretrained model has no lazy layers, and so needs no example batch."""
        return False

    def build_optimizer(
        self, parameters: Sequence[nn.Parameter], settings: TrainingSettings
    ) -> Optimizer:
        """Build the user's own optimizer, or else one with a higher learning rate for the head."""
        assert self.tuning
        if self.code.optimizer:
            return super().build_optimizer(parameters, settings)
        return build_optimizer(parameters, settings, HEAD_LR_FACTORS[self.tuning.tune])

    def cache_features(
        self,
        data: Shard,
        model: nn.Module,
        settings: TrainingSettings,
        on_progress: OnProgress = lambda *_: None,
        file: Path | None = None,
    ) -> Shard:
        """Return cached backbone features if only the head is trained, without augmentation."""
        assert self.tuning and isinstance(model, PretrainedClassifier)
        if not data or self.tuning.tune != "head" or settings.augments:
            return data
        device = model.head.weight.device
        return feature_shard(data, model, device, settings.shuffle, on_progress, file)

    def _tuning_from_settings(self) -> FineTuningSpec:
        """Describe the classifier that the settings ask for, on top of the pretrained model."""
        settings = self.experiment.model
        pretrained = self.spec.pretrained
        if not pretrained:
            raise InputError(
                "The server has not sent its pretrained model's configuration. Join again."
            )
        self._check_input_kind(str(settings.pretrained), pretrained)
        return FineTuningSpec(
            base=pretrained,
            name=str(settings.pretrained),
            classes=tuple(self.classes),
            tune=settings.tune or "head",
            lora_rank=settings.lora_rank,
            lora_freeze_a=settings.lora_freeze_a,
            side=pretrained.side,
        )

    @classmethod
    def _check_input_kind(cls, name: str, pretrained: PretrainedSpec) -> None:
        """Raise InputError if the model takes text and the data is images, or the reverse."""
        if pretrained.tokenizer and not cls.reads_text:
            raise InputError(
                f"{name} reads texts. Give it a table, with --text COLUMN --target COLUMN, or "
                "chats, with --chat."
            )
        if cls.reads_text and not pretrained.tokenizer:
            raise InputError(
                f"{name} takes images, and the data is a table. Choose a text encoder."
            )


class PretrainedImageTask(PretrainedTask, ImageTask):
    """Classifies images by fine-tuning a pretrained model from timm, torchvision or the Hub."""

    reads_text = False

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Read the user's own images at the size that the pretrained model expects, by default."""
        settings = super().complete_settings(values)
        if Experiment.from_values(settings).data.dataset not in DATASETS:
            settings.setdefault("image_size", _find_base(settings).side)
        return settings

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Describe the images and the pretrained model, and decide how the images are resized.

        The model's own image processor resizes the user's files if `image_size` is the size that it
        produces. Other sizes, built-in data sets and runs with `defaults_version` 1 use fedloom's
        square resizing instead.
        """
        spec = super().read_spec(experiment)
        base, data = spec.pretrained, experiment.data
        assert base
        if data.dataset in DATASETS or data.image_size != base.side or data.defaults_version == 1:
            return replace(spec, pretrained=base.model_copy(update={"resizing": "square"}))
        return spec

    def check_restored(self, folder: Path) -> None:
        """Raise InputError if the saved model does not record the shape of its images."""
        if not (self.tuning and self.tuning.read_as):
            raise InputError(
                f"{folder} was trained on a program's own data, and fedloom does not know how "
                "that is read. Export it with --format safetensors, and use it in Python."
            )

    def _dataset_spec(self, name: str) -> ImageDatasetSpec:
        """Describe how to read the image data set `name` for a pretrained model.

        The user's own images may stay on disk, since they may not fit in memory at the size that
        the model needs.
        """
        dataset = super()._dataset_spec(name)
        if name not in DATASETS:
            base = self.spec.pretrained
            resize = ProcessorResize.of(base) if base and base.resizing == "processor" else None
            dataset = replace(dataset, may_stay_on_disk=True, resize=resize)
        # A site's result folder has no settings, so the saved shape takes precedence over them.
        saved = self.spec.tuning
        return replace(dataset, shape=saved.read_as) if saved and saved.read_as else dataset

    def _tuning_from_settings(self) -> FineTuningSpec:
        """Describe the image classifier to fine-tune.

        This includes the shape in which images are read, and the size at which the model gets them.
        """
        tuning = super()._tuning_from_settings()
        settings = self.experiment.data
        keeps_size = tuning.base.takes_any_side and settings.dataset not in DATASETS
        side = settings.image_size if keeps_size else tuning.side
        return tuning.model_copy(update={"side": side, "read_as": self.dataset.shape})


def _find_base(values: Mapping[str, Any]) -> PretrainedSpec:
    """Describe the pretrained model that a run's settings name."""
    return find_pretrained(values["pretrained"], checks_inputs=not has_first_defaults(values))
