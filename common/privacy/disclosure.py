"""What a client may tell its server besides its update, and what it may remember."""

from dataclasses import dataclass, replace

from ..settings import PrivacySettings
from .mechanisms import CENTRAL, Mechanism


@dataclass(frozen=True)
class Disclosure:
    """By default, everything."""

    # Its size. Otherwise it weighs 1, and does not even tell its progress, which would give away
    # its number of batches.
    size: bool = True
    # Its loss may go into the server's sums.
    in_sums: bool = True
    # Its loss, its scores and its class counts may be told as its own.
    by_name: bool = True
    # It may carry state from turn to turn, which records that it took part.
    remembers: bool = True
    # Its seeds may derive from its data, which keeps them the same in any order of joining.
    seeds_from_data: bool = True
    # The one that it holds back for, if it has no other part in that.
    mechanism: Mechanism | None = None

    @staticmethod
    def under(privacy: PrivacySettings) -> "Disclosure":
        may = BY_DP[privacy.dp]
        return replace(may, by_name=False) if privacy.secure_aggregation else may


BY_DP = {
    "none": Disclosure(),
    "central": Disclosure(False, in_sums=False, by_name=False, remembers=False, mechanism=CENTRAL),
    "local": Disclosure(False, in_sums=False, by_name=False),
    "record": Disclosure(in_sums=False, by_name=False, seeds_from_data=False),
}
