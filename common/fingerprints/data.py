"""Hashing a data set's records, regardless of their order and of the file that holds them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..data.catalog import Indices
from ..data.shard import Shard
from ..data.source import Source
from .parts import TRAINING_DATA, FingerprintPart, digest_of


def digest_of_records(source: Source, groups: Iterable[Indices] | None = None) -> str:
    """Return a hash of which records each group of rows holds. The default group is all rows."""
    hashes = source.content_hashes
    subsets = [hashes] if groups is None else [hashes[rows] for rows in groups]
    return digest_of(*(np.sort(subset).astype("<u8").tobytes() for subset in subsets))


def private_data_part(
    source: Source, shards: Iterable[Shard | None], path: Path | None
) -> FingerprintPart:
    """Return the part for a site's own data, which covers the side that each record is on."""
    digest = digest_of_records(source, [shard.rows for shard in shards if shard is not None])
    label = f"the data in {path}" if path else "the data"
    return FingerprintPart(TRAINING_DATA, "data", label, digest)
