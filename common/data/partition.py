"""Split a training set into disjoint shards that together hold all of it.

A *shard* is one client's share of the training set.

There are three steps. A scheme, such as Dirichlet, decides how many samples of each class each
shard gets. Counts are then moved between shards until the minimums are met. Finally, samples are
assigned at random to match the counts.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from .. import seeds
from ..errors import InputError
from ..settings import DataSettings
from .catalog import Indices, Labels

Counts = NDArray[np.int64]  # Numbers of samples: for each class, or classes x shards.
WITHHELD = -1  # In place of a shard, for the samples that the server keeps to recalibrate BatchNorm


@dataclass(frozen=True)
class Partition:
    """An assignment of every training sample to a shard."""

    owner: NDArray[np.int64]  # The shard of each sample, or WITHHELD.
    counts: Counts  # classes x shards

    def rows(self, shard: int) -> NDArray[np.intp]:
        """Return the row numbers of one shard's samples, in ascending order."""
        rows, owners = self._sorted_by_shard
        return rows[owners.searchsorted(shard) : owners.searchsorted(shard, "right")].copy()

    @cached_property
    def _sorted_by_shard(self) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Two arrays: the samples' row numbers sorted by shard, and the shard of each row."""
        rows = np.argsort(self.owner, kind="stable")
        return rows, self.owner[rows]

    def fingerprint(self, data_fingerprint: str) -> str:
        """Return a short hash of the data and of its assignment to shards."""
        assignment = self.owner.astype("<i8").tobytes()
        return hashlib.sha256(data_fingerprint.encode() + assignment).hexdigest()[:16]


def given_partition(owner: Indices, labels: Labels, classes: int, shards: int) -> Partition:
    """Return the partition of a data set whose samples are already assigned to clients."""
    counts = np.zeros((classes, shards), np.int64)
    np.add.at(counts, (labels, owner), 1)
    return Partition(owner, counts)


def partition(labels: Labels, classes: int, settings: DataSettings, seed: int) -> Partition:
    """Assign each sample to one of `settings.clients` shards, given the number of classes."""
    shuffled = seeds.generator(seed, "withheld").permutation(len(labels))
    rows = np.sort(shuffled[settings.recalibration_samples :])
    totals = np.bincount(labels[rows], minlength=classes)
    _refuse_impossible(totals, settings)
    rng = seeds.generator(seed, "partition")

    # The first shards follow the scheme, and share their part of each class. The others are IID.
    num_skewed = int(settings.noniid_ratio * settings.clients + 0.5)
    skewed_totals = totals * num_skewed // settings.clients
    groups = (
        (SCHEMES[settings.partition], skewed_totals, num_skewed),
        (_iid, totals - skewed_totals, settings.clients - num_skewed),
    )
    counts = np.hstack(
        [scheme(pool, shards, settings, rng) for scheme, pool, shards in groups if shards]
    )
    _meet_minimums(counts, settings, rng)

    owner = np.full(len(labels), WITHHELD, np.int64)
    for label, class_counts in enumerate(counts):
        owners = np.repeat(np.arange(settings.clients), class_counts)
        owner[rows[labels[rows] == label]] = rng.permutation(owners)
    return Partition(owner, counts)


def _iid(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Shuffle the samples, and assign them to the shards in turn."""
    return _count_by_class(totals, shards, np.argsort(rng.permutation(totals.sum())) % shards)


def _sorted(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Sort by label, cut into equal slices, and assign those at random (McMahan et al., 2017)."""
    num_slices = shards * settings.slices_per_client
    num_samples = totals.sum()
    slice_of_sample = np.arange(num_samples) * num_slices // max(num_samples, 1)
    return _count_by_class(totals, shards, rng.permutation(num_slices)[slice_of_sample] % shards)


def _dirichlet(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Spread each class over the shards in proportions that are drawn from Dir(alpha)."""
    return np.stack(
        [_apportion(total, _log_gammas(settings.alpha, shards, rng)) for total in totals]
    )


def _balanced_dirichlet(
    totals: Counts, shards: int, settings: DataSettings, rng: RandomState
) -> Counts:
    """Split each class among the shards in random proportions, keeping shard sizes similar.

    The proportions are drawn from a Dirichlet distribution, one class at a time. A shard that has
    already reached the average size gets nothing of the remaining classes. This is how the
    NIID-Bench benchmark partitions its data.
    """
    counts = np.zeros((len(totals), shards), np.int64)
    for label in np.flatnonzero(totals):
        has_room = counts.sum(0) * shards < totals.sum()
        log_weights = _log_gammas(settings.alpha, shards, rng)
        counts[label, has_room] = _apportion(totals[label], log_weights[has_room])
    return counts


SCHEMES = {
    "iid": _iid,
    "sorted": _sorted,
    "dirichlet": _dirichlet,
    "balanced-dirichlet": _balanced_dirichlet,
}


def _count_by_class(totals: Counts, shards: int, owners: NDArray[np.int64]) -> Counts:
    """Count each shard's samples of each class. `owners` lists the samples sorted by label."""
    counts = np.zeros((len(totals), shards), np.int64)
    np.add.at(counts, (np.repeat(np.arange(len(totals)), totals), owners), 1)
    return counts


def _log_gammas(alpha: float, size: int, rng: RandomState) -> NDArray[np.float64]:
    """Draw random weights for splitting a class among clients, and return their logarithms.

    The weights follow the Gamma(alpha) distribution. Divided by their sum, they are proportions
    that follow a Dirichlet distribution.

    Logarithms are used because, for a small alpha, the weights themselves all underflow to zero. A
    Gamma(alpha) draw equals a Gamma(alpha + 1) draw times U^(1 / alpha), where U is uniform between
    0 and 1. The logarithm of that product does not underflow.
    """
    alpha = max(alpha, 1e-300)
    return np.log(rng.standard_gamma(alpha + 1, size)) - rng.standard_exponential(size) / alpha


def _apportion(total: int, log_weights: NDArray[np.float64]) -> Counts:
    """Split a count into whole numbers that are proportional to exp(log_weights)."""
    edges = np.exp(log_weights - log_weights.max()).cumsum()
    counts: Counts = np.diff(np.rint(edges / edges[-1] * total).astype(np.int64), prepend=0)
    return counts


def _refuse_impossible(totals: Counts, settings: DataSettings) -> None:
    """Raise InputError if there are too few samples to partition as the settings ask.

    For example, there may not be `min_samples` for every client.
    """
    clients = settings.clients
    needed = clients * settings.min_samples
    if needed > totals.sum():
        raise InputError(
            f"{clients:,} clients with min_samples {settings.min_samples:,} need {needed:,} "
            f"samples, but the data has {totals.sum():,} to partition. Lower one of the two."
        )
    if settings.partition == "sorted" and clients * settings.slices_per_client > totals.sum():
        raise InputError(
            f"{totals.sum():,} samples cannot be cut into {settings.slices_per_client:,} slices "
            f"for each of {clients:,} clients. Lower slices_per_client."
        )
    # A class cannot appear in more shards than it has samples.
    max_classes = np.minimum(totals, clients).sum() // clients
    if max_classes < settings.min_classes:
        raise InputError(
            f"min_classes is {settings.min_classes}, but {totals.sum():,} samples of "
            f"{np.count_nonzero(totals)} classes give {clients:,} clients at most {max_classes} "
            f"each, as the rarest has {totals[totals > 0].min():,} samples. Lower min_classes or "
            "clients."
        )


def _meet_minimums(counts: Counts, settings: DataSettings, rng: RandomState) -> None:
    """Move samples between clients, in place, until each has enough classes and samples."""
    sizes = counts.sum(0)
    num_classes = np.count_nonzero(counts, 0)
    min_classes, min_samples = settings.min_classes, settings.min_samples

    def add(label: int, shard: int, change: int) -> None:
        had_class = counts[label, shard] > 0
        counts[label, shard] += change
        sizes[shard] += change
        num_classes[shard] += int(counts[label, shard] > 0) - int(had_class)

    def give(label: int, receiver: int, wanted: int, min_donor_size: int) -> bool:
        """Move up to `wanted` samples of one class to the shard `receiver`.

        They come from the shard that can spare the most. Returns False if no shard can spare any.
        """
        must_keep_one = num_classes <= min_classes
        spare = np.minimum(counts[label] - must_keep_one, sizes - min_donor_size)
        donor = int(spare.argmax())
        if spare[donor] <= 0:
            return False
        moved = min(wanted, spare[donor])
        add(label, donor, -moved)
        add(label, receiver, moved)
        return True

    for shard in np.flatnonzero(num_classes < min_classes).tolist():
        for label in rng.permutation(len(counts)):
            if num_classes[shard] < min_classes and not counts[label, shard]:
                give(label, shard, 1, min_donor_size=0)

    # A shard that is still short lacks only classes that no other shard can spare. So a third
    # shard first takes a class that can be spared, and can then pass on one of its own.
    for shard in np.flatnonzero(num_classes < min_classes).tolist():
        while num_classes[shard] < min_classes:
            missing = np.flatnonzero(counts[:, shard] == 0).tolist()
            if not any(give(label, shard, 1, min_donor_size=0) for label in missing):
                label = int(np.flatnonzero((counts.max(1) > 1) & (counts.min(1) == 0))[0])
                give(label, int(counts[label].argmin()), 1, min_donor_size=0)

    for shard in np.flatnonzero(sizes < min_samples).tolist():
        # A small shard gets more of its largest classes first, which preserves the skew.
        for label in np.argsort(-counts[:, shard], kind="stable"):
            while (shortfall := min_samples - sizes[shard]) > 0:
                if not give(label, shard, shortfall, min_donor_size=min_samples):
                    break
