"""Building a client's trainer and request handler from the run's settings.

This is where a client chooses its trainer, its codec and any attack.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..common.data.catalog import OnProgress
from ..common.data.item_stats import RENUMBER_ADVICE, numbering_conflict
from ..common.data.shard import Shard
from ..common.device import choose_device, seeded
from ..common.errors import BadReplyError, PreflightError
from ..common.fingerprints.parts import FingerprintPart
from ..common.leave_reasons import LeaveReason
from ..common.messages import Welcome
from ..common.models.user_models import find_logits
from ..common.privacy.small_counts import too_small_error
from ..common.settings import (
    CUSTOM,
    ClientFiles,
    Experiment,
    MachineSettings,
    PrivacyTerms,
)
from ..common.tasks.code_fingerprint import code_parts
from ..common.tasks.data import ClientData, ClientDataRequest, LoadOptions
from ..common.tasks.forward import forward
from ..common.tasks.task import Task
from ..common.tasks.user_code import UserCode
from ..common.text import sanitize
from ..common.updates import attacks
from ..common.updates.codecs import build_codec
from .handler import RequestHandler
from .leaving import default_leave_reason
from .preflight import needs_preflight, run_preflight
from .privacy.ledger import Ledger
from .privacy.secure_aggregation import SecureAggregationClient
from .privacy.setup import apply_privacy, open_ledger, private_trainer_class
from .privacy.terms import check_run
from .schema_handler import SchemaHandler, build_schema_handler
from .task_setup import build_client_task
from .trainer import CustomFitTrainer, Trainer


def load_request_handler(
    welcome: Welcome,
    machine: MachineSettings,
    shared: bytes | None,
    on_progress: OnProgress,
    files: ClientFiles,
    terms: PrivacyTerms,
    code: UserCode | None = None,
    test_data: Path | None = None,
) -> RequestHandler | SchemaHandler:
    """Build a real client's request handler from the server's Welcome and this machine's files.

    Args:
        welcome: The server's description of the run.
        machine: This machine's device, threads and cache folder.
        shared: What the server has sent on request: the client's shard of a public data set, or a
            pretrained model's configuration.
        on_progress: Shows the progress of loading the data.
        files: The client's settings that name its own data and code.
        terms: The privacy that this client insists on.
        code: The code that a Python program has passed.
        test_data: The path of the client's own test set.

    Raises:
        PreflightError: If the user's model or data fails the preflight check.
    """
    check_run(terms, welcome.experiment.privacy)
    # A run with a pretrained model shares its configuration, and never any data.
    sent_configuration, sent_shard = (shared, None) if welcome.base_sha256 else (None, shared)
    task = build_client_task(
        welcome,
        files,
        code,
        test_data=test_data,
        sent_configuration=sent_configuration,
        cache_dir=machine.cache_dir,
    )
    ledger = open_ledger(welcome, files.local_data, terms)
    is_missing = files.local_data and not files.local_data.exists()
    data_fault = LeaveReason.MISSING_FILE if is_missing else LeaveReason.UNUSABLE_DATA
    if task.needs_schema:
        with default_leave_reason(data_fault):
            return build_schema_handler(welcome, task.experiment, files)

    with default_leave_reason(LeaveReason.WRONG_FILES):
        task.check_client_files(files)
    trainer = build_trainer(task, machine)  # A wrong model should not wait for the data to load.
    request = ClientDataRequest(
        index=welcome.shard,
        files=files,
        options=LoadOptions(machine, on_progress),
        partition_hash=welcome.partition_hash,
        test_data=test_data,
        sent_shard=sent_shard,
        is_over=welcome.is_over,
    )
    with default_leave_reason(data_fault):
        data = task.load_client_data(request)
    data = replace(data, fingerprint=[*_code_fingerprint(task, files), *data.fingerprint])
    data = replace(data, is_site=task.has_private_data or welcome.is_site)
    if data.is_site and not welcome.is_over and (error := too_small_error(len(data.shard))):
        raise error
    if difference := numbering_conflict(welcome.numbering, data.numbering):
        raise PreflightError(
            f"it numbers its classes otherwise: {sanitize(difference)}. {RENUMBER_ADVICE}",
            leave_reason=LeaveReason.OTHER_CLASSES,
        )
    if needs_preflight(task) and not welcome.is_over:
        run_preflight(
            build_trainer(task, machine), data.shard, data.holdout, data.validation, data.test
        )
    return build_request_handler(trainer, data, SecureAggregationClient(), ledger, on_progress)


def _code_fingerprint(task: Task, files: ClientFiles) -> list[FingerprintPart]:
    """Return the hashes of the client's own code, as far as this run uses it."""
    has_own_strategy = task.experiment.strategy.strategy == CUSTOM
    return code_parts(
        task.code,
        task_file=files.task,
        model=task.experiment.model.model,
        strategy=files.strategy if has_own_strategy else None,
    )


def build_trainer(task: Task, machine: MachineSettings) -> Trainer:
    """Build a client's trainer, with a new model on this machine's device."""
    strategy = task.build_strategy()
    experiment = task.experiment
    return trainer_class(task, experiment)(task, experiment, strategy, choose_device(machine))


def trainer_class(task: Task, experiment: Experiment) -> type[Trainer]:
    """Return the class that trains under record-level DP, with the user's `fit`, or plainly."""
    default = CustomFitTrainer if task.fit else Trainer
    return private_trainer_class(experiment) or default


def build_request_handler(
    trainer: Trainer,
    data: ClientData,
    masker: SecureAggregationClient,
    ledger: Ledger | None = None,
    on_progress: OnProgress = lambda *_: None,
    scratch: Path | None = None,
) -> RequestHandler:
    """Build the object that answers the server's requests for a real or a simulated client.

    It gets the compression, privacy protection and simulated attack that the run's settings ask
    for. `scratch` is a folder for caching the outputs of a model's frozen layers, which a simulated
    client would otherwise compute again in each round.
    """
    experiment = trainer.experiment
    strategy = trainer.strategy
    layout = trainer.model.layout
    layout = layout.with_extras(strategy.extras(layout.parameter_count))

    codec = build_codec(layout, experiment.compression, strategy)
    privacy, transforms, codec = apply_privacy(trainer, codec, masker, ledger)

    def cached(shard: Shard, name: str) -> Shard:
        file = scratch / f"{name}-{data.index}.npz" if scratch else None
        module = trainer.model.module
        return trainer.task.cache_features(shard, module, experiment.training, on_progress, file)

    data = replace(
        data,
        shard=cached(data.shard, "shard"),
        holdout=data.holdout and cached(data.holdout, "holdout"),
        validation=data.validation and cached(data.validation, "validation"),
        test=data.test and cached(data.test, "test"),
    )
    handler = RequestHandler(data, trainer, transforms, codec, privacy, masker, ledger)
    return _as_attacker(handler) if experiment.attack.is_attacker(data.index) else handler


def _as_attacker(honest: RequestHandler) -> RequestHandler:
    """Make a client malicious, for an experiment on robust aggregation.

    An attack on the update comes after clipping and noise, since nobody can make an attacker apply
    those.
    """
    trainer = honest.trainer
    attack = trainer.experiment.attack
    size = trainer.model.layout.parameter_count
    note = f"This client is one of the run's attackers ({attack.attack})."
    data = replace(honest.data, notes=[*honest.data.notes, note])
    transforms = [*honest.transforms]
    if attack.attack == "label-flip":
        classes = _count_classes(trainer, data.shard)
        data = replace(data, shard=attacks.flip_labels(data.shard, classes))
    elif attack.attack == "sign-flip":
        transforms.append(attacks.SignFlipAttack(attack.scale, size))
    elif attack.attack == "noise":
        transforms.append(attacks.NoiseAttack(attack.scale, size, trainer.experiment.schedule.seed))
    return replace(honest, data=data, transforms=transforms)


@torch.no_grad()
def _count_classes(trainer: Trainer, shard: Shard) -> int:
    """Return the number of classes in the run, or 0 if the model is not a classifier.

    A site's own data may lack some classes. So if the server has not listed them, the number of the
    model's outputs is used.
    """
    classes = trainer.task.spec.class_names
    if classes or not shard:
        return len(classes)
    with suppress(BadReplyError), seeded(0, trainer.device):
        batch = next(shard.batches(2, trainer.device))
        logits = find_logits(forward(trainer.model.module.eval(), batch.content).outputs)
        return logits.shape[1] if logits is not None and logits.ndim > 1 else 0
    return 0
