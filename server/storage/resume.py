"""The checks that a saved run is the same run as the one that is about to continue it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ...common.errors import InputError
from ...common.fingerprints.parts import (
    TRAINING_DATA,
    FingerprintPart,
    digests_by_key,
    first_change,
)
from ...common.settings import Experiment
from ...common.settings.defaults import has_first_defaults
from ...common.tables.schema import Schema
from ...common.tables.sites import has_new_columns
from ...common.updates.layout import UpdateLayout, first_difference
from ...common.updates.weights import FrozenTensors, Weights
from . import migration
from .checkpoint import Checkpoint, load_checkpoint, peek_settings

FINGERPRINT = "fingerprint"  # The key of the run's fingerprint in a checkpoint's notes.
TEST_SET = "test set"  # The key of the fingerprint's part for the server's test set.
# For each setting that may name a file, the key of the fingerprint's part for that file's content.
FILE_SETTINGS = {
    "dataset": TRAINING_DATA,
    "schema": TRAINING_DATA,
    "test_data": TEST_SET,
    "task": "task file",
    "model": "model file",
    "strategy": "strategy file",
    "init": "init",
    "pretrained": "pretrained",
}
CHANGE_PHRASES = {
    "code": "was trained with other code",
    "data": "was trained on other data",
    "test data": "was scored on other data",
    "weights": "began from other weights",
}


def keeps_first_defaults(folder: Path) -> bool:
    """Return whether a folder holds an older run, which must resume with the old default settings.

    Those defaults are selected by `defaults_version` 1.
    """
    return has_first_defaults(peek_settings(folder))


def stored_schema(folder: Path, experiment: Experiment) -> Schema | None:
    """Return the saved table schema of a run that an older release began, or else None.

    The schema lists a table's columns and how each is encoded. Older releases had other rules for
    identifiers and categories, so their runs must keep the saved schema. Newer runs derive it from
    the data again when they resume. That way they notice a change even in a column that the saved
    schema leaves out.
    """
    if not experiment.is_table or experiment.table.text or experiment.files.schema:
        return None
    saved = load_checkpoint(folder) if keeps_first_defaults(folder) else None
    if not saved or "schema" not in saved.notes or changed_settings(saved, experiment):
        return None
    schema = Schema.parse(saved.notes["schema"])
    return None if has_new_columns(experiment, schema) else schema


def changed_settings(saved: Checkpoint, experiment: Experiment) -> list[str]:
    """Describe each setting, apart from `rounds`, in which a saved run and an experiment differ."""
    old = Experiment.from_values(saved.settings).to_dict()
    new = experiment.to_dict()
    return [
        f"{name} was {old.get(name, 'unset')} and is now {new.get(name, 'unset')}"
        for name in old | new
        if name != "rounds" and old.get(name) != new.get(name)
    ]


def resume_settings(folder: Path, saved: Checkpoint, experiment: Experiment) -> Checkpoint:
    """Return a saved checkpoint with the experiment's settings, which may raise its `rounds`.

    Raises InputError if any other setting differs, or if the run cannot be extended that far.
    """
    horizon = Experiment.from_values(saved.settings).to_dict().get("lr_horizon", 0)
    if 0 < horizon < experiment.schedule.rounds:
        raise InputError(
            f"{folder} has a cosine schedule that ends with round {horizon}, so "
            "it cannot be extended past that. Choose another --out for a longer run."
        )
    if changes := changed_settings(saved, experiment):
        raise InputError(
            f"{folder} holds another experiment: {'; '.join(changes)}. Choose another "
            f"--out, or resume it with --config {folder / 'config.toml'}."
        )
    rounds = max(experiment.schedule.rounds, saved.state.round)
    if "releases" in saved.notes and experiment.privacy.dp_epsilon:
        rounds = saved.settings["rounds"]  # The noise was calibrated for this many rounds.
    return replace(saved, settings=experiment.to_dict() | {"rounds": rounds})


def changed_part(saved: Checkpoint, parts: Sequence[FingerprintPart]) -> FingerprintPart | None:
    """Return which of the code, data and initial weights differs from a saved run's, if any.

    Only the first difference is returned.
    """
    return first_change(saved.notes.get(FINGERPRINT, {}), parts)


def with_fingerprint(checkpoint: Checkpoint, parts: Sequence[FingerprintPart]) -> Checkpoint:
    """Return a checkpoint that also stores `parts`, the hashes of the run's code and data.

    A stored hash that `parts` lacks, as for a file that no longer exists, is kept.
    """
    if not parts:
        return checkpoint
    earlier = checkpoint.notes.get(FINGERPRINT, {}) if checkpoint.metrics else {}
    fingerprint = earlier | digests_by_key(parts)
    return replace(checkpoint, notes=checkpoint.notes | {FINGERPRINT: fingerprint})


def follow_moved_files(
    saved: Checkpoint, experiment: Experiment, parts: Sequence[FingerprintPart]
) -> Checkpoint:
    """Update the paths in a saved checkpoint for input files that have moved but not changed."""
    stored, current = saved.notes.get(FINGERPRINT, {}), digests_by_key(parts)
    settings = experiment.to_dict()
    moved = {
        name: settings[name]
        for name, key in FILE_SETTINGS.items()
        if saved.settings.get(name) and name in settings
        if key in stored and stored[key] == current.get(key)
    }
    return replace(saved, settings=saved.settings | moved)


def refuse_change(folder: Path, change: FingerprintPart) -> NoReturn:
    """Raise the InputError for a saved run whose code, data or initial weights have changed."""
    raise InputError(
        f"{folder} {CHANGE_PHRASES[change.kind]}: {change.label} has changed since. Choose another "
        "--out for a new run, or put it back as it was to resume this one."
    )


def check_same_data(
    folder: Path, saved: Checkpoint, experiment: Experiment, partition_hash: str
) -> None:
    """Raise InputError if the data, or its split among clients, differs from a saved run's.

    This check is for older runs, which stored no hashes of their code and data.
    """
    if FINGERPRINT not in saved.notes and saved.partition_hash != partition_hash:
        advice = "Choose another --out" if experiment.is_table else "Check --data-dir"
        raise InputError(
            f"{folder} was trained on other data: partition_hash was "
            f"{saved.partition_hash} and is now {partition_hash}. {advice}."
        )


def resume_model(
    folder: Path, saved: Checkpoint, experiment: Experiment, layout: UpdateLayout, initial: Weights
) -> Checkpoint:
    """Return a saved checkpoint, ready for the model that has this layout and initial weights.

    Raises InputError if the saved weights have other names or shapes, or if the run began from
    other weights than the file in the setting `init` holds.
    """
    weights = saved.state.weights
    difference = first_difference(layout.signature(initial), layout.signature(weights), "this one")
    init_file = experiment.files.init
    if not difference and saved.metrics and init_file and init_file.exists():
        initial_hash = FrozenTensors.of(initial, saved.hashed_apart).checksum(initial)
        if initial_hash != saved.metrics[0]["model_sha256"]:
            difference = f"it began from other weights than {init_file} has now"
    if difference:
        raise InputError(f"{folder} holds another model: {difference}. Choose another --out.")

    if saved.frozen.names != layout.frozen:
        saved = replace(saved, frozen=FrozenTensors.of(weights, layout.frozen))
    return replace(saved, notes=migration.upgrade_notes(saved.notes, layout, weights))
