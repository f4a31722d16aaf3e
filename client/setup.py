"""From the settings to a workload: the one place on a client that asks which mode is on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from ..common import wire
from ..common.data.catalog import Dataset, OnProgress
from ..common.data.images import ImageSource
from ..common.data.partition import partition
from ..common.data.source import Source, cut, findings, read_folder
from ..common.data.store import Images, load_images
from ..common.device import choose_device
from ..common.errors import InputError
from ..common.settings import MODEL_NAMES, OWN, Belongings, Experiment, Machine, Protection
from ..common.tasks.origin import origin_of
from ..common.tasks.own_code import OwnCode
from ..common.text import plain
from ..common.updates.checks import refuse_uncovered
from ..common.updates.codecs import build_codec
from ..common.updates.codecs.masks import Masks
from ..common.updates.transforms import Clip, LocalNoise, Transform
from ..proto import federation_pb2 as pb
from .privacy.disclosure import Disclosure
from .privacy.ledger import Ledger, NoiseOnOwnTerms
from .privacy.masking import Masker
from .trainer import Trainer
from .workload import Holding, Workload


@dataclass(frozen=True)
class OwnImages(Holding):
    """A client's own folder."""

    findings: Sequence[str] = ()  # lines on what it holds, for this client's terminal only


def make_workload(
    trainer: Trainer, data: Holding, masker: Masker, ledger: Ledger | None = None
) -> Workload:
    """The parts that the trainer's experiment calls for, on a real client or a virtual one."""
    experiment, strategy, layout = trainer.experiment, trainer.strategy, trainer.model.layout
    privacy, seed = experiment.privacy, experiment.schedule.seed
    layout = layout.with_extras(strategy.extras(layout.parameter_count))

    transforms: list[Transform] = []
    codec, disclosure = build_codec(layout, experiment.compression, strategy), Disclosure()
    if privacy.dp != "none":
        refuse_uncovered(layout)
        disclosure = Disclosure(in_sums=False, by_name=False, remembers=privacy.dp != "central")
    if privacy.dp == "local":
        noise = NoiseOnOwnTerms(privacy, seed, ledger) if ledger else LocalNoise(privacy, seed)
        transforms += [Clip(privacy.dp_clip), noise]
    if privacy.secure_aggregation:
        codec = Masks(layout, experiment.compression, strategy, masker.mask)
        disclosure = replace(disclosure, by_name=False)
    return Workload(data, trainer, transforms, codec, disclosure, masker)


def make_trainer(
    experiment: Experiment, machine: Machine, dataset: Dataset | None, code: OwnCode
) -> Trainer:
    task = code.task(experiment, dataset, dataset.classes if dataset else ())
    return Trainer(task, experiment, code.strategy(experiment), choose_device(machine))


def load_workload(
    welcome: pb.Welcome,
    machine: Machine,
    shared: bytes | None,
    on_progress: OnProgress,
    own: Belongings,
    terms: Protection,
    code: OwnCode | None = None,
) -> Workload:
    """A real client's, from this machine's data and model. `shared` is its shard, if the server
    has sent that."""
    experiment, code = wire.experiment_of(welcome), code or OwnCode()
    if code.build_model or own.model not in (None, *MODEL_NAMES):
        model = experiment.model.model_copy(update={"model": own.model or OWN})
        experiment = replace(experiment, model=model)
    if terms.in_force and experiment.privacy.dp != "local":
        raise InputError(
            "This client takes part only under local differential privacy, and the server's run "
            "has none. Start the server with --dp local."
        )
    classes = [plain(name) for name in welcome.classes]
    dataset = origin_of(experiment).client_dataset(classes, own, code)
    trainer = make_trainer(experiment, machine, dataset, code)

    source: Source
    partition_hash, counts = welcome.partition_hash, []
    if not dataset:
        assert code.train
        source, rows = code.train, np.arange(len(code.train))
    elif own.local_data:
        source = read_folder(dataset, own.local_data, on_progress)
        rows = np.arange(len(source))
        counts = np.bincount(source.labels, minlength=len(dataset.classes)).tolist()
    elif shared:
        arrays = safetensors.numpy.load(shared)
        source = ImageSource(dataset, Images(arrays["images"], arrays["labels"], ""))
        rows = np.arange(len(source))
    else:
        source = ImageSource(dataset, load_images(dataset, "train", machine, on_progress))
        split = partition(source.labels, len(dataset.classes), experiment.data, welcome.seed)
        rows, partition_hash = split.rows(welcome.shard), split.fingerprint(source.fingerprint)
    held = welcome.shard, *cut(source, rows, experiment), partition_hash, counts
    data = OwnImages(*held, findings({"image": source})) if own.local_data else Holding(*held)
    return make_workload(trainer, data, Masker(), Ledger(terms) if terms.in_force else None)
