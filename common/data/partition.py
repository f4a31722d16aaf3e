"""Splitting a training set into disjoint shards that together hold all of it.

A scheme only decides how many samples of each class a shard gets. The minimums are then met by
moving counts, and at last the samples are dealt out to match.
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
from .catalog import Labels

Counts = NDArray[np.int64]  # classes x shards
WITHHELD = -1  # the owner of the samples that the server keeps, to recalibrate BatchNorm


@dataclass(frozen=True)
class Partition:
    owner: NDArray[np.int64]  # each sample's shard, or WITHHELD
    counts: Counts

    def rows(self, shard: int) -> NDArray[np.intp]:
        order, owners = self._by_shard
        return order[owners.searchsorted(shard) : owners.searchsorted(shard, "right")].copy()

    @cached_property
    def _by_shard(self) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """All the rows, shard by shard, and their owners."""
        order = np.argsort(self.owner, kind="stable")
        return order, self.owner[order]

    def fingerprint(self, data_fingerprint: str) -> str:
        split = self.owner.astype("<i8").tobytes()
        return hashlib.sha256(data_fingerprint.encode() + split).hexdigest()[:16]


def partition(labels: Labels, classes: int, settings: DataSettings, seed: int) -> Partition:
    dealt = seeds.generator(seed, "withheld").permutation(len(labels))
    dealt = np.sort(dealt[settings.recalibration_samples :])
    totals = np.bincount(labels[dealt], minlength=classes)
    _refuse_impossible(totals, settings)
    rng = seeds.generator(seed, "partition")

    # The first shards are skewed, and share their part of each class. The others are IID.
    skewed = int(settings.noniid_ratio * settings.clients + 0.5)
    theirs = totals * skewed // settings.clients
    parts = (
        (settings.partition, theirs, skewed),
        ("iid", totals - theirs, settings.clients - skewed),
    )
    counts = np.hstack([SCHEMES[name](pool, n, settings, rng) for name, pool, n in parts if n])
    _meet_minimums(counts, settings, rng)

    owner = np.full(len(labels), WITHHELD, np.int64)
    for label, row in enumerate(counts):
        shards = np.repeat(np.arange(settings.clients), row)
        owner[dealt[labels[dealt] == label]] = rng.permutation(shards)
    return Partition(owner, counts)


def held_out(samples: int, share: float) -> int:
    return min(round(samples * share), max(samples - 1, 0))


def hold_apart(rows: Labels, share: float, seed: int) -> tuple[Labels, Labels]:
    """A shard's rows to train on, and those to hold out."""
    if not (held := held_out(len(rows), share)):
        return rows, rows[:0]
    rows = seeds.generator(seed, "holdout").permutation(rows)
    return np.sort(rows[held:]), rows[:held]


def _iid(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Shuffle, then deal like cards."""
    return _tally(totals, shards, np.argsort(rng.permutation(totals.sum())) % shards)


def _sorted(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Sort by label, cut into equal slices, and deal the slices (McMahan et al., 2017)."""
    slices, samples = shards * settings.slices_per_client, totals.sum()
    slice_of_sample = np.arange(samples) * slices // max(samples, 1)
    return _tally(totals, shards, rng.permutation(slices)[slice_of_sample] % shards)


def _tally(totals: Counts, shards: int, owner_in_label_order: NDArray[np.int64]) -> Counts:
    counts = np.zeros((len(totals), shards), np.int64)
    np.add.at(counts, (np.repeat(np.arange(len(totals)), totals), owner_in_label_order), 1)
    return counts


def _dirichlet(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """Each class is spread over the shards in proportions drawn from Dir(alpha)."""
    return np.stack([_apportion(n, _log_gammas(settings.alpha, shards, rng)) for n in totals])


def _balanced(totals: Counts, shards: int, settings: DataSettings, rng: RandomState) -> Counts:
    """NIID-Bench's Dirichlet: a shard that has reached the mean size gets no further class."""
    counts = np.zeros((len(totals), shards), np.int64)
    for label in np.flatnonzero(totals):
        has_room = counts.sum(0) * shards < totals.sum()
        weights = _log_gammas(settings.alpha, shards, rng)
        counts[label, has_room] = _apportion(totals[label], weights[has_room])
    return counts


def _log_gammas(alpha: float, size: int, rng: RandomState) -> NDArray[np.float64]:
    """Logarithms of Gamma(alpha) draws, which normalise to a Dirichlet draw.

    For a small alpha the draws themselves all underflow to zero. Gamma(alpha) is
    Gamma(alpha + 1) * U^(1 / alpha), whose logarithm does not.
    """
    alpha = max(alpha, 1e-300)
    return np.log(rng.standard_gamma(alpha + 1, size)) - rng.standard_exponential(size) / alpha


def _apportion(total: int, log_weights: NDArray[np.float64]) -> Counts:
    edges = np.exp(log_weights - log_weights.max()).cumsum()
    counts: Counts = np.diff(np.rint(edges / edges[-1] * total).astype(np.int64), prepend=0)
    return counts


SCHEMES = {"iid": _iid, "sorted": _sorted, "dirichlet": _dirichlet, "balanced-dirichlet": _balanced}


def _refuse_impossible(totals: Counts, settings: DataSettings) -> None:
    clients = settings.clients
    if (needed := clients * settings.min_samples) > totals.sum():
        raise InputError(
            f"{clients:,} clients with min_samples {settings.min_samples:,} need {needed:,} "
            f"samples, but the data has {totals.sum():,} to deal out. Lower one of the two."
        )
    if settings.partition == "sorted" and clients * settings.slices_per_client > totals.sum():
        raise InputError(
            f"{totals.sum():,} samples cannot be cut into {settings.slices_per_client:,} slices "
            f"for each of {clients:,} clients. Lower slices_per_client."
        )
    # A class can appear in no more shards than it has samples.
    if (most := np.minimum(totals, clients).sum() // clients) < settings.min_classes:
        raise InputError(
            f"min_classes is {settings.min_classes}, but {totals.sum():,} samples of "
            f"{np.count_nonzero(totals)} classes give {clients:,} clients at most {most} each, "
            f"as the rarest has {totals[totals > 0].min():,} samples. Lower min_classes or clients."
        )


def _meet_minimums(counts: Counts, settings: DataSettings, rng: RandomState) -> None:
    """Move few samples, in place, until every shard has its classes and its samples."""
    sizes, held = counts.sum(0), np.count_nonzero(counts, 0)
    least = settings.min_classes

    def move(label: int, donor: int, taker: int, number: int) -> None:
        for shard, change in (donor, -number), (taker, number):
            had = counts[label, shard] > 0
            counts[label, shard] += change
            sizes[shard] += change
            held[shard] += int(counts[label, shard] > 0) - int(had)

    def take(label: int, taker: int, wanted: int, floor: int) -> bool:
        """Take from the shard that can best spare it: it keeps its classes and `floor` samples."""
        spare = np.minimum(counts[label] - (held <= least), sizes - floor)
        donor = int(spare.argmax())
        if spare[donor] > 0:
            move(label, donor, taker, min(wanted, spare[donor]))
        return bool(spare[donor] > 0)

    for shard in np.flatnonzero(held < least).tolist():
        for label in rng.permutation(len(counts)):
            if held[shard] < least and not counts[label, shard]:
                take(label, shard, 1, floor=0)

    # A shard that is still short lacks only classes that nobody can spare. Then a third shard
    # takes a class that can be spared, and passes on one of its own.
    for shard in np.flatnonzero(held < least).tolist():
        while held[shard] < least:
            lacking = np.flatnonzero(counts[:, shard] == 0).tolist()
            if not any(take(label, shard, 1, floor=0) for label in lacking):
                label = int(np.flatnonzero((counts.max(1) > 1) & (counts.min(1) == 0))[0])
                take(label, int(counts[label].argmin()), 1, floor=0)

    for shard in np.flatnonzero(sizes < settings.min_samples).tolist():
        for label in np.argsort(-counts[:, shard], kind="stable"):  # its own classes keep the skew
            while (short := settings.min_samples - sizes[shard]) > 0:
                if not take(label, shard, short, floor=settings.min_samples):
                    break
