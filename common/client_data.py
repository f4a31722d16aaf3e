"""The samples of one client, as training, scoring and statistics receive them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .data.shard import Shard
from .fingerprints.parts import FingerprintPart
from .privacy.small_counts import MIN_ROWS_TO_SHARE


@dataclass(frozen=True)
class ClientData:
    """The samples that one client trains and scores on.

    Attributes:
        index: The number of the client's shard.
        shard: The samples to train on.
        holdout: The samples that the client only scores the model on.
        validation: The samples on which choices are made, such as that of the best round.
        partition_hash: The client's fingerprint of the data, which must match the server's.
        class_counts: The number of samples in each class. It is set only for private data, which
            the server cannot count.
        training_class_counts: The number of training samples in each class. It is used to decide
            which class counts may be sent.
        test: The client's own test set. Its scores are never sent.
        numbering: The label of each class name, if the user's data set declares them.
        notes: Lines that describe the data. They are printed on the client, and never sent.
        digest: A fingerprint of private data, which reveals that two clients hold the same data.
        fingerprint: The hashes of the client's private data and of its code. They are never sent.
        is_site: Whether the client must keep back any count, sum or score over fewer than 5 rows.
        cache: Values computed from the samples for one request, and kept for later requests.
    """

    index: int
    shard: Shard
    holdout: Shard | None = None
    validation: Shard | None = None
    partition_hash: str = ""
    class_counts: Sequence[int] = ()
    test: Shard | None = None
    numbering: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()
    digest: str = ""
    fingerprint: Sequence[FingerprintPart] = ()
    training_class_counts: Sequence[int] = ()
    is_site: bool = False
    cache: dict[str, Any] = field(default_factory=dict, compare=False)

    def is_too_small(self, part: Shard | None) -> bool:
        """Return whether `part` has too few samples for this client to send a sum over them.

        A sum over fewer than five samples could reveal their values. The limit applies only if
        `is_site` is set.
        """
        return self.is_site and len(part or ()) < MIN_ROWS_TO_SHARE

    def part(self, name: str) -> Shard:
        """Return the client's "training", "validation" or "holdout" samples, or "all" of them.

        "all" can be used only if the data is a table.
        """
        if name == "all":
            whole = copy.copy(self.shard)
            others = (self.part(other).rows for other in ("validation", "holdout"))
            whole.rows = np.concatenate([whole.rows, *others])
            return whole
        parts = {"training": self.shard, "validation": self.validation, "holdout": self.holdout}
        return parts[name] or Shard()
