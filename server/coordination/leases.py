"""Which client may hold which shard. A lease is known here only by the hash of its secret."""

import heapq
from collections.abc import Mapping, Sequence


class Leases:
    def __init__(self, shards: int, reserved: Mapping[str, int] | None) -> None:
        self.held: dict[str, int] = {}
        self.reserved = dict(reserved or {})  # for the clients of before a restart
        self._free = sorted(set(range(shards)) - set(self.reserved.values()))  # a heap
        self._outlast = reserved is not None

    def acquire(self, lease: str, wanted: int | None, claims: Sequence[int] = ()) -> int | None:
        """The shard reserved for this lease, else one that it wants or claims, else the first free.

        A restarted client has a new lease. So its claim also takes a shard that is reserved.
        """
        holders = {shard: old for old, shard in self.reserved.items()} if claims else {}
        asked = [wanted] if wanted is not None and wanted in self._free else []
        asked += [shard for shard in claims if shard in holders or shard in self._free]
        if lease in self.reserved:
            shard = self.reserved.pop(lease)
        elif asked and asked[0] in holders:
            shard = self.reserved.pop(holders[asked[0]])
        elif asked:
            shard = asked[0]
            self._free = sorted(free for free in self._free if free != shard)
        elif self._free:
            shard = heapq.heappop(self._free)
        else:
            return None
        self.held[lease] = shard
        return shard

    def lasting(self) -> dict[str, int]:
        """Those that a restarted server is to reserve."""
        return self.reserved | self.held if self._outlast else {}

    def release(self, lease: str) -> None:
        if lease in self.held:
            heapq.heappush(self._free, self.held.pop(lease))

    def end_reservations(self) -> None:
        while self.reserved:
            heapq.heappush(self._free, self.reserved.popitem()[1])
