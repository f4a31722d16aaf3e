"""Applying a run's privacy mechanisms on a client.

The mechanisms are defined in `common/privacy/mechanisms.py`. Local differential privacy (DP) clips
each update and adds noise to it. Record-level DP replaces the trainer with one that runs DP-SGD.
Secure aggregation replaces the codec, which encodes updates for upload, with one that masks them.

Central DP needs no setup here. It only limits what the client sends, and the request handler reads
those limits from the `Privacy` class.
"""

from pathlib import Path
from typing import NamedTuple

from ...common.combination_checks import check_parts, model_parts
from ...common.messages import Welcome, run_tag
from ...common.privacy.mechanisms import LocalDP, Privacy, RecordDP, SecureAggregation, privacy_of
from ...common.settings import PRIVATE, Experiment, PrivacyTerms
from ...common.text import sanitize
from ...common.updates.codecs.codec import Codec
from ...common.updates.codecs.secure_aggregation import MaskingCodec
from ...common.updates.transforms import ClipUpdate, GaussianNoise, Transform
from ..trainer import Trainer
from .dp_sgd import DPSGDTrainer
from .ledger import BudgetedGaussianNoise, Ledger
from .secure_aggregation import SecureAggregationClient


class UploadProtection(NamedTuple):
    """The steps that protect a client's update, and the limits on what else it may send."""

    privacy: Privacy
    transforms: list[Transform]
    codec: Codec


def private_trainer_class(experiment: Experiment) -> type[Trainer] | None:
    """Return the DP-SGD trainer class if the run has record-level DP, or else None."""
    return DPSGDTrainer if privacy_of(experiment).protects_records else None


def apply_privacy(
    trainer: Trainer, codec: Codec, masker: SecureAggregationClient, ledger: Ledger | None
) -> UploadProtection:
    """Set up the clipping, noise and secure aggregation that protect a client's updates.

    This first checks that the run's privacy mechanisms can protect the model.

    Args:
        trainer: The client's trainer. Under record-level DP, it must be a `DPSGDTrainer`.
        codec: The object that would encode the client's updates for upload without any privacy.
        masker: The client's secrets for secure aggregation.
        ledger: The client's record of its privacy spending, if it keeps one.
    """
    experiment = trainer.experiment
    settings = experiment.privacy
    privacy = privacy_of(experiment)
    # A client does not rely on the server to refuse a run in which something would get no noise.
    if privacy.adds_noise:
        check_parts(experiment, trainer.strategy, model_parts(codec.layout), on_client=True)
    privacy.check_model(trainer.model.module)

    transforms: list[Transform] = []
    for mechanism in privacy.mechanisms:
        match mechanism:
            case LocalDP():
                seed = experiment.schedule.seed
                noise = GaussianNoise(settings, seed)
                if ledger:
                    noise = BudgetedGaussianNoise(settings, seed, ledger)
                transforms += [ClipUpdate(settings.dp_clip), noise]
            case RecordDP():
                assert isinstance(trainer, DPSGDTrainer)
                trainer.ledger = ledger
            case SecureAggregation():
                codec = MaskingCodec(
                    codec.layout, experiment.compression, trainer.strategy, masker.mask
                )
    return UploadProtection(privacy, transforms, codec)


def open_ledger(welcome: Welcome, local_data: Path | None, terms: PrivacyTerms) -> Ledger | None:
    """Open the file that records this client's privacy spending, if it has to keep one.

    A client keeps one if its own privacy settings ask for it, or if it adds noise for its private
    data: under record or local DP. Seeded noise has no epsilon to record.
    """
    experiment = welcome.experiment
    privacy = privacy_of(experiment)
    spends_on_private_data = (
        any(isinstance(each, LocalDP | RecordDP) for each in privacy.mechanisms)
        and experiment.data.dataset == PRIVATE
        and not experiment.privacy.dp_seeded
    )
    if not (terms.needs_ledger or spends_on_private_data):
        return None
    data_path = local_data.resolve() if local_data else ""
    run = f"{sanitize(welcome.run, 64)} {run_tag(ascii(data_path))[:8]}"
    group = experiment.table.group_column or ""
    return Ledger(terms, run, group)
