"""The fingerprint of a run on the server: its code, its first weights, and the server's data."""

from collections.abc import Mapping

from torch import Tensor

from ...common.data.holdout import splits_by_position
from ...common.fingerprints.data import digest_of_records
from ...common.fingerprints.parts import TRAINING_DATA, FingerprintPart, digest_of
from ...common.settings import CUSTOM
from ...common.tasks.code_fingerprint import code_parts
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ...common.updates.weights import checksum


def run_fingerprint(
    task: Task, data: ServerData, weights: Mapping[str, Tensor]
) -> list[FingerprintPart]:
    """Return the parts of a run's fingerprint. `weights` are those that a new run starts from.

    Only the first change is reported, so a part comes before those that depend on it. For example,
    other training rows give another schema, which changes how the test set is encoded.
    """
    experiment = task.experiment
    code = code_parts(
        task.code,
        task_file=experiment.files.task,
        model=experiment.model.model,
        strategy=experiment.strategy.strategy,
    )
    return [*code, _training_data(task, data), _test_set(task, data), *_weights(task, weights)]


def _training_data(task: Task, data: ServerData) -> FingerprintPart:
    """Return the part for the server's training data, or for what it knows about private data."""
    if data.train is None or data.partition is None:
        label = "the schema" if task.spec.schema else "the list of classes"
        return FingerprintPart(TRAINING_DATA, "data", label, data.partition_hash)
    by_site = map(data.partition.rows, range(len(data.site_names))) if data.site_names else None
    digest = digest_of_records(data.train, by_site)
    if splits_by_position(task.experiment):  # The order of the rows then decides the holdout.
        digest = digest_of(digest, data.partition_hash)
    dataset = task.experiment.data.dataset
    label = "the training data" if dataset == CUSTOM else f"the training data in {dataset}"
    return FingerprintPart(TRAINING_DATA, "data", label, digest)


def _test_set(task: Task, data: ServerData) -> FingerprintPart:
    path = task.experiment.files.test_data
    label = f"the test set in {path}" if path else "the test set"
    digest = digest_of_records(data.test_source) if data.test_source else ""
    return FingerprintPart("test set", "data", label, digest)


def _weights(task: Task, weights: Mapping[str, Tensor]) -> list[FingerprintPart]:
    """Return the parts for a pretrained model, and for the file in `init` if it still exists."""
    parts = []
    init = task.experiment.files.init
    if init and init.exists():
        digest = checksum(dict(weights))
        parts.append(FingerprintPart("init", "initial weights", str(init), digest))
    elif task.tuning and not init:
        # The adapters are drawn at random, and another processor may draw other bits.
        loaded = {name: tensor for name, tensor in weights.items() if "lora_" not in name}
        digest = digest_of(task.tuning.base.sha256, checksum(loaded))
        label = f"the pretrained model {task.tuning.name}"
        parts.append(FingerprintPart("pretrained", "initial weights", label, digest))
    return parts
