"""From the settings to a workload: the one place on a client that asks which mode is on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from ..common.data.catalog import Dataset, OnProgress
from ..common.data.images import ImageSource
from ..common.data.items import ItemSource
from ..common.data.labels import RENUMBER, clash
from ..common.data.shard import Shard
from ..common.data.source import Source, cut, deal, findings, read_folder, whole
from ..common.data.store import Images, load_images
from ..common.device import choose_device, seeded
from ..common.errors import InputError, Refused, Unfit
from ..common.messages import Welcome, run_tag
from ..common.models.outputs import scores_in
from ..common.privacy.disclosure import Disclosure
from ..common.privacy.records import refuse_coupling
from ..common.settings import (
    CUSTOM,
    MODEL_NAMES,
    PRIVATE,
    ClientFiles,
    Experiment,
    MachineSettings,
    PrivacyTerms,
)
from ..common.settings.methods import is_strategy_path
from ..common.strategies import build_strategy
from ..common.tables.schema import Schema
from ..common.tasks.forward import forward
from ..common.tasks.origin import content_key, origin_of
from ..common.tasks.own_code import OwnCode
from ..common.tasks.own_settings import refuse_beside_built_in
from ..common.tasks.task import Task
from ..common.tasks.task_file import clients_code
from ..common.text import sanitize
from ..common.updates import attacks
from ..common.updates.checks import refuse_uncovered
from ..common.updates.codecs import build_codec
from ..common.updates.codecs.masks import Masks
from ..common.updates.transforms import Clip, LocalNoise, Transform
from .bases import base_for
from .fitting import Fitter
from .privacy.ledger import Ledger, NoiseOnOwnTerms
from .privacy.masking import Masker
from .privacy.records import RecordTrainer
from .privacy.terms import check_run
from .table import Informant, informant, table_holding, with_own_columns
from .trainer import Trainer
from .trial import try_out
from .workload import Holding, Workload


def make_workload(
    trainer: Trainer,
    data: Holding,
    masker: Masker,
    ledger: Ledger | None = None,
    on_progress: OnProgress = lambda *_: None,
    scratch: Path | None = None,
) -> Workload:
    """The parts that the trainer's experiment calls for, on a real client or a virtual one.

    `scratch` is a folder for what a virtual client would otherwise compute again in each turn.
    """
    experiment, strategy, layout = trainer.experiment, trainer.strategy, trainer.model.layout
    privacy, seed = experiment.privacy, experiment.schedule.seed
    layout = layout.with_extras(strategy.extras(layout.parameter_count))

    transforms: list[Transform] = []
    codec = build_codec(layout, experiment.compression, strategy)
    if privacy.dp != "none":
        refuse_uncovered(layout)
    if privacy.dp == "record":
        assert isinstance(trainer, RecordTrainer)
        # This also imports Opacus, which in round 1 would look like a stall.
        refuse_coupling(trainer.model.module, bool(trainer.task.fit))
        trainer.ledger = ledger
    if privacy.dp == "local":
        noise = NoiseOnOwnTerms(privacy, seed, ledger) if ledger else LocalNoise(privacy, seed)
        transforms += [Clip(privacy.dp_clip), noise]
    if privacy.secure_aggregation:
        codec = Masks(layout, experiment.compression, strategy, masker.mask)
    for name in "shard", "holdout", "test":
        file = scratch and scratch / f"{name}-{data.index}.npz"
        if part := getattr(data, name):
            quick = trainer.task.quickest(
                part, trainer.model.module, experiment.training, on_progress, file
            )
            data = replace(data, **{name: quick})  # type: ignore[arg-type]
    workload = Workload(data, trainer, transforms, codec, Disclosure.under(privacy), masker, ledger)
    return _hostile(workload) if experiment.attack.is_attacker(data.index) else workload


def _hostile(honest: Workload) -> Workload:
    """Its attack comes last: nobody can make a hostile client clip its update."""
    data, trainer = honest.data, honest.trainer
    attack, size = trainer.experiment.attack, trainer.model.layout.parameter_count
    line = f"This client is one of the run's attackers ({attack.attack})."
    data, transforms = replace(data, findings=[*data.findings, line]), [*honest.transforms]
    if attack.attack == "label-flip":
        data = replace(data, shard=attacks.FlippedLabels(data.shard, _classes(trainer, data.shard)))
    elif attack.attack == "sign-flip":
        transforms.append(attacks.SignFlip(attack.scale, size))
    elif attack.attack == "noise":
        transforms.append(attacks.Noise(attack.scale, size, trainer.experiment.schedule.seed))
    return replace(honest, data=data, transforms=transforms)


@torch.no_grad()
def _classes(trainer: Trainer, shard: Shard) -> int:
    """A site's own data may lack some, so there the model's outputs tell how many there are."""
    if trainer.task.classes or not shard:
        return len(trainer.task.classes)
    with suppress(Refused), seeded(0, trainer.device):
        batch = next(shard.batches(2, trainer.device))
        scores = scores_in(forward(trainer.model.module.eval(), batch.content).outputs)
        return scores.shape[1] if scores is not None and scores.ndim > 1 else 0
    return 0


def make_trainer(
    experiment: Experiment,
    machine: MachineSettings,
    dataset: Dataset | Schema | None,
    code: OwnCode,
) -> Trainer:
    task = code.task(experiment, dataset, dataset.classes if dataset else ())
    strategy = code.strategy(experiment)
    return trainer_kind(task, experiment)(task, experiment, strategy, choose_device(machine))


def trainer_kind(task: Task, experiment: Experiment) -> type[Trainer]:
    if experiment.privacy.dp == "record":
        return RecordTrainer
    return Fitter if task.fit else Trainer


def load_workload(
    welcome: Welcome,
    machine: MachineSettings,
    shared: bytes | None,
    on_progress: OnProgress,
    own: ClientFiles,
    terms: PrivacyTerms,
    code: OwnCode | None = None,
    test_data: Path | None = None,
) -> Workload | Informant:
    """A real client's, from this machine's data and model. `shared` is its shard, if the server
    has sent that. Raises Unfit if its trial fails."""
    experiment = welcome.experiment
    code = clients_code(own, experiment, test_data) if own.task else code or OwnCode()
    if welcome.has_task and not code.is_given:
        raise InputError("This run has a task. Name this machine's copy, as in --task task.py.")
    if code.build_model or own.model not in (None, *MODEL_NAMES):
        model = experiment.model.model_copy(update={"model": own.model or CUSTOM})
        experiment = replace(experiment, model=model)
    if experiment.strategy.strategy == CUSTOM and is_strategy_path(own.strategy or ""):
        named = experiment.strategy.model_copy(update={"strategy": own.strategy})
        code = replace(code, own_strategy=build_strategy(named))
    check_run(terms, experiment.privacy)
    ledger = _ledger(welcome, experiment, own, terms)
    if experiment.is_table or experiment.model.pretrained:
        refuse_beside_built_in(code)
    if welcome.base_sha256:
        code, shared = replace(code, base=base_for(welcome, shared, own, machine.cache_dir)), None
    if experiment.is_table:
        experiment = with_own_columns(welcome.experiment, own)
        if not welcome.schema:
            return informant(welcome, experiment, own)
        data = table_holding(welcome, experiment, own, test_data)
        trainer = make_trainer(experiment, machine, data.schema, code)
        return make_workload(trainer, data, Masker(), ledger, on_progress)
    classes = [sanitize(name) for name in welcome.classes]
    dataset = origin_of(experiment).client_dataset(classes, own, code)
    trainer = make_trainer(experiment, machine, dataset, code)

    data, sources = Holding(welcome.shard, Shard()), dict[str, Source | None]()
    if code.train:
        data = _own_items(welcome, experiment, code.train)
    elif dataset and own.local_data:
        sources["image"] = source = read_folder(dataset, own.local_data, on_progress, machine)
        counts = np.bincount(source.labels, minlength=len(dataset.classes)).tolist()
        parts = cut(source, np.arange(len(source)), experiment)
        data = Holding(
            welcome.shard, *parts, welcome.partition_hash, counts, digest=source.fingerprint
        )
    elif dataset and not welcome.is_over:
        data = _dealt_images(welcome, experiment, dataset, machine, shared, on_progress)
    if dataset and test_data:
        sources["test image"] = read_folder(dataset, test_data, on_progress, machine)
    test = code.test or sources.get("test image")
    scored = whole(test, experiment) if test else None
    data = replace(data, test=scored, findings=findings(sources))

    if difference := clash(welcome.numbering, data.numbering):
        cause = "it numbers its classes otherwise"
        raise Unfit(f"{cause}: {sanitize(difference)}. {RENUMBER}", cause)
    if needs_trial(trainer.task) and not welcome.is_over:
        try_out(
            make_trainer(experiment, machine, dataset, code), data.shard, data.holdout, data.test
        )
    return make_workload(trainer, data, Masker(), ledger, on_progress)


def _ledger(
    welcome: Welcome, experiment: Experiment, own: ClientFiles, terms: PrivacyTerms
) -> Ledger | None:
    """Real records are always accounted for. Seeded noise has no epsilon to write down."""
    privacy, is_private = experiment.privacy, experiment.data.dataset == PRIVATE
    if terms.in_force or (privacy.dp == "record" and is_private and not privacy.dp_seeded):
        place = own.local_data.resolve() if own.local_data else ""
        return Ledger(terms, f"{sanitize(welcome.run, 64)} {run_tag(ascii(place))[:8]}")
    return None


def needs_trial(task: Task) -> bool:
    """Of `fit`, there is no telling what one batch is."""
    return task.is_own and not task.fit


def _own_items(welcome: Welcome, experiment: Experiment, source: ItemSource) -> Holding:
    rows, partition_hash = np.arange(len(source)), welcome.partition_hash
    if experiment.data.dataset != PRIVATE:
        if welcome.is_over:
            return Holding(welcome.shard, Shard())
        split = deal(source, experiment, partition_hash)[1]
        rows, partition_hash = split.rows(welcome.shard), split.fingerprint(source.fingerprint)
        if not len(rows):
            raise InputError(f"This machine's copy of the data has no shard {welcome.shard}.")
    parts, numbering = cut(source, rows, experiment), source.locate(rows[0])[0].numbering
    digest = source.fingerprint + str(content_key(parts[0]))  # The first is only of the targets.
    return Holding(welcome.shard, *parts, partition_hash, numbering=numbering, digest=digest)


def _dealt_images(
    welcome: Welcome,
    experiment: Experiment,
    dataset: Dataset,
    machine: MachineSettings,
    shared: bytes | None,
    on_progress: OnProgress,
) -> Holding:
    if shared:
        arrays = safetensors.numpy.load(shared)
        source = ImageSource(dataset, Images(arrays["images"], arrays["labels"], ""))
        rows, partition_hash = np.arange(len(source)), welcome.partition_hash
    else:
        source = ImageSource(dataset, load_images(dataset, "train", machine, on_progress))
        split = deal(source, experiment, welcome.partition_hash)[1]
        rows, partition_hash = split.rows(welcome.shard), split.fingerprint(source.fingerprint)
    return Holding(welcome.shard, *cut(source, rows, experiment), partition_hash)
