"""Decide whether a record is for training, validation or the holdout, from the record alone.

The holdout is the part of a client's data that is kept out of training, to score the model on.

Each record has a *key*: a 64-bit hash of its inputs, or of its group. The key and the run's seed
give the record a *draw* between 0 and 1, and the holdout is the records whose draw is below its
share. The validation set takes the next interval of the draws, so it never changes the holdout.

So sorting a file, or adding and removing other records, moves no record to the other side, and
copies of a record stay together. The key omits the target, so correcting a label moves nothing
either. In return, the size of a holdout is only close to its share.
"""

import hashlib
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .. import seeds
from ..errors import InputError
from ..privacy.mechanisms import privacy_of
from ..settings import PRIVATE, Experiment
from ..text import pluralize
from .catalog import Indices
from .partition import WITHHELD, Partition

Keys = NDArray[np.uint64]

FEW_KEYS = 25  # If many records have fewer different keys than this, the user is warned.


class KeyedRecords(Protocol):
    """A data set that gives each record a hash, which decides whether the record is held out."""

    @property
    def record_keys(self) -> Keys | None:
        """Return a hash of each row's content, or None if the content cannot identify a row."""


def hash_contents(contents: Iterable[bytes]) -> Keys:
    """Return a 64-bit hash of each string of bytes, which is the same on every machine."""
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def scramble(values: Keys) -> Keys:
    """Map 64-bit integers one-to-one to others that look random, as SplitMix64's last step does."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def draws(keys: Keys, seed: int) -> NDArray[np.float64]:
    """Map each record's hash to a pseudo-random number in [0, 1), given the run's seed."""
    bits = scramble(keys ^ np.uint64(seeds.derive(seed, "record")))
    return (bits >> np.uint64(11)).astype(np.float64) / 2**53


def split_holdout(
    records: KeyedRecords, rows: Indices, experiment: Experiment
) -> tuple[Indices, Indices]:
    """Split a client's rows, and return those that are not held out and those that are.

    The first keep their order, and the holdout is in random order. A client that would have nothing
    left to train on gets no holdout. Under record-level differential privacy it is refused instead,
    because one more record could then take all the others out of training.
    """
    seed, share = experiment.schedule.seed, experiment.data.holdout
    keys = _keys_to_split_by(records, experiment)
    if keys is None:
        return split_by_position(rows, share, seed)
    row_draws = draws(keys[rows], seed)
    is_held_out = row_draws < share
    if is_held_out.all():
        if len(rows) and privacy_of(experiment).protects_records:
            raise InputError(
                "All of a site's records fall into its holdout, which leaves none to train on. "
                "Lower the server's --holdout, or give the site more records."
            )
        return rows, rows[:0]
    order = np.argsort(row_draws[is_held_out], kind="stable")
    return rows[~is_held_out], rows[is_held_out][order]


def split_validation(
    records: KeyedRecords, rows: Indices, experiment: Experiment
) -> tuple[Indices, Indices]:
    """Split rows that are not held out into those to train on and those to validate on.

    Both keep their given order. A shard that would have nothing left to train on gets no validation
    set.
    """
    seed, share = experiment.schedule.seed, experiment.data.validation
    if not share:
        return rows, rows[:0]
    keys = _keys_to_split_by(records, experiment)
    if keys is None:
        shuffled = seeds.generator(seed, "validation").permutation(len(rows))
        is_validated = shuffled < holdout_size(len(rows), share)
    else:
        holdout = experiment.data.holdout
        is_validated = draws(keys[rows], seed) < holdout + share * (1 - holdout)
    if is_validated.all():
        return rows, rows[:0]
    return rows[~is_validated], rows[is_validated]


def split_rows(
    records: KeyedRecords, rows: Indices, experiment: Experiment
) -> tuple[Indices, Indices, Indices]:
    """Return a shard's training rows, its validation rows and its holdout rows."""
    others, holdout = split_holdout(records, rows, experiment)
    return *split_validation(records, others, experiment), holdout


def split_by_position(rows: Indices, share: float, seed: int) -> tuple[Indices, Indices]:
    """Split rows at random by their positions, and return the training and the holdout rows."""
    size = holdout_size(len(rows), share)
    if not size:
        return rows, rows[:0]
    shuffled = seeds.generator(seed, "holdout").permutation(rows)
    return np.sort(shuffled[size:]), shuffled[:size]


def holdout_size(samples: int, share: float) -> int:
    """Return how many samples to hold out if they are chosen by row number, and not by content.

    At least one sample is left for training.
    """
    return min(round(samples * share), max(samples - 1, 0))


def training_size(samples: int, experiment: Experiment) -> int:
    """Return how many of a client's samples remain after a holdout is chosen by row number."""
    others = samples - holdout_size(samples, experiment.data.holdout)
    return others - holdout_size(others, experiment.data.validation)


def training_sizes(
    records: KeyedRecords, partition: Partition, experiment: Experiment
) -> list[int]:
    """Return the number of training records that each client will have.

    Held-out and validation records are not counted. If DP-SGD samples whole groups of rows, such as
    one patient's, each group counts as one record.
    """
    sizes = partition.counts.sum(0)
    share = experiment.data.holdout
    keys = _keys_to_split_by(records, experiment)
    if keys is None and not samples_groups(experiment):
        return [training_size(size, experiment) for size in sizes.tolist()]
    if keys is not None and not privacy_of(experiment).protects_records:
        # Splitting each of 100,000 shards would take seconds.
        row_draws = draws(keys, experiment.schedule.seed)
        for bound in share, share + experiment.data.validation * (1 - share):
            is_left = (row_draws >= bound) & (partition.owner != WITHHELD)
            left = np.bincount(partition.owner[is_left], minlength=len(sizes))
            sizes = np.where(left > 0, left, sizes)
        return list(sizes.tolist())
    parts = (split_rows(records, partition.rows(s), experiment)[0] for s in range(len(sizes)))
    if samples_groups(experiment):
        return [len(np.unique(group_numbers(records, rows))) for rows in parts]
    return list(map(len, parts))


def group_numbers(records: KeyedRecords, rows: Indices) -> Indices:
    """Return a group number for each row, counted from 0. Rows with equal hashes share a number."""
    keys = records.record_keys
    assert keys is not None
    return np.unique(keys[rows], return_inverse=True)[1]


def holdout_groups(records: KeyedRecords, rows: Indices, experiment: Experiment) -> Indices | None:
    """Return a group number for each held-out row, or None if the rows were split by position.

    Rows that belong together, such as those of one patient, have the same number.
    """
    if _keys_to_split_by(records, experiment) is None:
        return None
    return group_numbers(records, rows)


def describe_split(records: KeyedRecords, experiment: Experiment) -> list[str]:
    """Return warnings if the data cannot be split well into training and held-out records.

    That happens if there are too few different records, or if the records cannot be hashed and must
    be split by position.
    """
    if not (experiment.data.holdout and splits_by_content(experiment)):
        return []
    keys = _keys_to_split_by(records, experiment)
    if keys is None:
        return [
            "Warning: this data set gives other items each time that it is read with the same "
            "seed, or all its inputs look alike. So its holdout is chosen by position: keep its "
            "order. Draw any augmentation from the global generators of torch, NumPy or random."
        ]
    held_out = np.count_nonzero(draws(keys, experiment.schedule.seed) < experiment.data.holdout)
    if held_out in (0, len(keys)):
        return [
            "Warning: there are too few different records for a holdout, so all are trained on."
        ]
    num_different = len(np.unique(keys))
    if num_different >= min(FEW_KEYS, len(keys) / 2):
        return []
    warning = (
        f"Warning: the {len(keys):,} records have only {num_different} different inputs or groups. "
        f"Each stays on one side, so the holdout has {pluralize(int(held_out), 'record')} and may "
        "not be typical."
    )
    if not np.any(getattr(records, "groups", False)):  # Only a table has groups.
        warning += " To split a table by person, name their column with the server's --group."
    return [warning]


def splits_by_position(experiment: Experiment) -> bool:
    """Return whether the run chooses its holdout by row number, and not by the rows' content.

    That is so for a run that an earlier release began, whose split must stay as it was.
    """
    return experiment.data.defaults_version == 1


def splits_by_content(experiment: Experiment) -> bool:
    """Return whether the run chooses a holdout or validation set by hashing each record."""
    return experiment.data.sets_rows_aside and not splits_by_position(experiment)


def samples_groups(experiment: Experiment) -> bool:
    """Return whether DP-SGD samples and clips whole groups of rows, such as one patient's."""
    return bool(experiment.table.group_column) and privacy_of(experiment).protects_records


def isolates_records(experiment: Experiment) -> bool:
    """Return whether the way that one record is read must not depend on any other record.

    Record-level differential privacy requires this. For example, an image's scale must not be
    inferred from the brightest pixel of the other images.

    The exception is a run begun by an older release, which chose its holdout by row number. Such a
    run keeps reading the server's own data as it did before. A site's private data is never exempt.
    """
    keeps_stored_reading = splits_by_position(experiment) and experiment.data.dataset != PRIVATE
    return privacy_of(experiment).protects_records and not keeps_stored_reading


def refuse_position_under_record_dp(experiment: Experiment) -> None:
    """Raise InputError if a run with record-level DP would choose its holdout by row number."""
    has_holdout_by_position = experiment.data.holdout and splits_by_position(experiment)
    if has_holdout_by_position and privacy_of(experiment).protects_records:
        raise InputError(
            "This run chooses its holdout by position, as runs of earlier releases do. Removing "
            "one record then moves others between the holdout and training, which record dp does "
            "not cover, so it cannot train any further. Its results can still be used. Start a "
            "new run with another --out."
        )


def _keys_to_split_by(records: KeyedRecords, experiment: Experiment) -> Keys | None:
    """Return the hash of each record, which decides whether the record is held out.

    Returns None if the run does not split its data by hashes, or if the data set has none.
    Record-level differential privacy needs them, so there a data set without hashes is an error.
    """
    if not splits_by_content(experiment):
        return None
    keys = records.record_keys
    if keys is None and privacy_of(experiment).protects_records:
        raise InputError(
            "Record dp needs a holdout that follows from each item's content, and this data set "
            "gives other items each time that it is read with the same seed, or all its inputs "
            "look alike. Draw any augmentation from the global generators of torch, NumPy or "
            "random, or set holdout to 0."
        )
    return keys
