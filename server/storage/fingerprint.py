"""Hashing a run's code, data and initial weights, to find the stored run that it may resume.

Together, these hashes are called the run's fingerprint.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ...common.data.holdout import splits_by_position
from ...common.fingerprints.data import digest_of_records
from ...common.fingerprints.parts import TRAINING_DATA, FingerprintPart, digest_of
from ...common.settings import CUSTOM, PRIVATE, Experiment
from ...common.tasks.code_fingerprint import code_parts
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ...common.updates.weights import checksum
from . import resume
from .checkpoint import load_checkpoint


def run_fingerprint(
    task: Task, data: ServerData, weights: Mapping[str, Tensor]
) -> list[FingerprintPart]:
    """Return hashes of a run's code, training data, test set and initial `weights`.

    They are compared with a saved run's before it is resumed. Only the first change is reported, so
    a hash comes before those that depend on it. For example, other training rows give another
    schema, which changes how the test set is encoded.
    """
    experiment = task.experiment
    code = code_parts(
        task.code,
        task_file=experiment.files.task,
        model=experiment.model.model,
        strategy=experiment.strategy.strategy,
    )
    return [*code, _training_data(task, data), _test_set(task, data), *_weights(task, weights)]


def choose_folder(
    experiment: Experiment, fingerprint_in: Callable[[Path], Sequence[FingerprintPart]]
) -> tuple[Path, str]:
    """Choose the output folder for a run without --out, and explain the choice if it is unusual.

    A run's fingerprint is the hashes of its code, data and initial weights.

    Runs with the same settings and other code or data are in NAME, NAME_v2, NAME_v3 and so on. The
    one with the same fingerprint is resumed. If there is none, a new one is added.

    Args:
        experiment: The run's settings.
        fingerprint_in: Returns the fingerprint that the run would have in a folder. That depends
            on the folder if it holds the schema by which the test set is read.
    """
    first = Path("runs", experiment.folder_name())
    # A stored run's old defaults must not pass to a new run, so a change to it is refused.
    if resume.keeps_first_defaults(first):
        return first, ""
    suffixes = {path.name.removeprefix(f"{first.name}_v") for path in first.parent.glob("*_v*")}
    versions = [1, *sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())]

    def folder(version: int) -> Path:
        return first if version == 1 else first.with_name(f"{first.name}_v{version}")

    note = ""
    untrained = []
    for path in map(folder, versions):
        saved = load_checkpoint(path)
        change = resume.changed_part(saved, fingerprint_in(path)) if saved else None
        if saved and not change:
            return path, ""
        if saved and change and saved.state.round:
            note = f"This is a new run, as {change.label} has changed since the run in {path}."
        else:
            untrained.append(path)
    return untrained[0] if untrained else folder(versions[-1] + 1), note


def _training_data(task: Task, data: ServerData) -> FingerprintPart:
    """Hash the training data, to detect on resuming that it has changed.

    If the data is private, the table's schema or the list of classes is hashed instead.
    """
    if data.train is None or data.partition is None:
        label = "the schema" if task.spec.schema else "the list of classes"
        return FingerprintPart(TRAINING_DATA, "data", label, data.partition_hash)
    by_site = map(data.partition.rows, range(len(data.site_names))) if data.site_names else None
    digest = digest_of_records(data.train, by_site)
    if splits_by_position(task.experiment):  # The order of the rows then decides the holdout.
        digest = digest_of(digest, data.partition_hash)
    dataset = task.experiment.data.dataset
    label = (
        "the training data" if dataset in (CUSTOM, PRIVATE) else f"the training data in {dataset}"
    )
    return FingerprintPart(TRAINING_DATA, "data", label, digest)


def _test_set(task: Task, data: ServerData) -> FingerprintPart:
    path = task.experiment.files.test_data
    label = f"the test set in {path}" if path else "the test set"
    digest = digest_of_records(data.test_source) if data.test_source else ""
    return FingerprintPart(resume.TEST_SET, "test data", label, digest)


def _weights(task: Task, weights: Mapping[str, Tensor]) -> list[FingerprintPart]:
    """Hash the weights that a run starts from, to detect on resuming that they have changed.

    These are a pretrained model's, or those of the file in the setting `init` if it still exists.
    """
    parts = []
    init = task.experiment.files.init
    if init and init.exists():
        digest = checksum(dict(weights))
        parts.append(FingerprintPart("init", "weights", str(init), digest))
    elif task.tuning and not init:
        # The adapters are drawn at random, and another processor may draw other bits.
        loaded = {name: tensor for name, tensor in weights.items() if "lora_" not in name}
        digest = digest_of(task.tuning.base.sha256, checksum(loaded))
        label = f"the pretrained model {task.tuning.name}"
        parts.append(FingerprintPart("pretrained", "weights", label, digest))
    return parts
