"""The server's half of secure aggregation: four queries, from which it learns only a sum.

    1. keys      each client makes two fresh key pairs, and the server passes on the public keys
    2. shares    each splits its two secrets among all, encrypted for their recipients
    3. uploads   each answers the actual query, and uploads its answer under masks
    4. unmask    for every peer, each reveals one share: of the peer's self mask if its upload is
                 in the sum, and otherwise of its pairwise key

Clients may die at any point. If too few are left before stage 4, nothing has been revealed, and the
query can be repeated. `common/privacy/masks.py` has the mathematics.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...common.federation import (
    Federation,
    PartialSum,
    Query,
    QueryReplies,
    R,
    UnrecoverableSum,
)
from ...common.job import GlobalState, Row
from ...common.messages import (
    KeyRequest,
    Masking,
    PublicKeys,
    Request,
    RevealedShares,
    SealedShares,
    ShareRequest,
    TrainRequest,
    UnmaskRequest,
    Work,
)
from ...common.privacy import masks
from ...common.updates.checks import SCALE, VECTOR, magnitude
from ...common.updates.codecs.secure_aggregation import TRAILER_LENGTH, MaskingCodec
from ..aggregation.aggregator import DecodedUpdate, RoundInfo
from ..aggregation.mean import ExactMean
from ..coordination.client_manager import ClientManager
from ..jobs.round import RoundComponents, UpdateAccumulator
from .unmasked_sums import Contributor, SameOrDisjointSchedule, UnmaskedSums, as_contributors


class TooFewClientsToUnmask(Exception):
    """Too few clients are left to finish secure aggregation, and nothing has been revealed."""


@dataclass(frozen=True)
class SecureAggregationServer:
    """The server's side of secure aggregation, with which it sees only sums of clients' uploads."""

    client_manager: ClientManager
    unmasked_sums: UnmaskedSums

    def configure(
        self, components: RoundComponents, client_manager: ClientManager
    ) -> RoundComponents:
        """Replace a round's client sampling, codec and aggregator for secure aggregation."""
        experiment = components.experiment
        return replace(
            components,
            schedule=SameOrDisjointSchedule(experiment, client_manager, self.unmasked_sums),
            codec=MaskingCodec(components.layout, experiment.compression, components.strategy),
            aggregator=MaskedMean,
        )

    def wrap(self, federation: Federation) -> Federation:
        """Wrap the clients so that their uploads are summed by secure aggregation."""
        return MaskedFederation(federation, self.client_manager, self.unmasked_sums)


class MaskedMean(ExactMean):
    """The exact mean of updates that arrive in fixed point, masked by secure aggregation."""

    def __init__(self, plan: RoundInfo) -> None:
        super().__init__(plan)
        self.total.totals[VECTOR] = torch.zeros(
            plan.layout.size + TRAILER_LENGTH, dtype=torch.int64
        )

    def add(self, update: DecodedUpdate) -> None:
        """Add an update that its client has already weighted, and masked for secure aggregation."""
        self.total.totals[VECTOR].add_(update.delta)
        self.total.weight += update.samples

    def result(self) -> Tensor:
        """Return the mean update. Secure aggregation must have removed the masks from the sum."""
        return super().result()[:-TRAILER_LENGTH]

    def metrics(self) -> Row:
        """Return the round's sample count and mean training loss, after secure aggregation."""
        samples = self.total.weight
        loss = self.total.totals[VECTOR][-TRAILER_LENGTH].item() / SCALE
        # A user's fit() may report no loss.
        return ({"train_loss": loss / samples} if loss else {}) | {"samples": samples}


@dataclass(frozen=True)
class MaskedFederation:
    """A wrapper around the clients that sums by secure aggregation, hiding each single upload."""

    inner: Federation
    client_manager: ClientManager
    unmasked_sums: UnmaskedSums | None  # None while the run has no model.

    async def wait_for_clients(self) -> list[int]:
        """Wait until enough clients are ready, and return their shards."""
        return await self.inner.wait_for_clients()

    async def each(self, query: Query, shards: Sequence[int]) -> QueryReplies:
        """Send a request to clients, and return their separate replies, without secure aggregation.

        Model updates are never requested this way. They go through `sum`, which hides each one.
        """
        return await self.inner.each(query, shards)

    async def sum(self, query: Query, shards: Sequence[int]) -> PartialSum:
        """Sum the clients' uploads by secure aggregation. The sum is empty if too few are left."""
        protocol = _MaskingProtocol(self.inner, self.client_manager, query, shards)
        updates = query.accumulator if isinstance(query.accumulator, UpdateAccumulator) else None
        try:
            maskings = await protocol.agree_on_masks()

            def add_masking(shard: int, request: Request) -> Request:
                work = request.work
                if updates and isinstance(work, TrainRequest):
                    bounds = updates.bounds
                    work = replace(work, max_weight=bounds.weight, max_change=bounds.change)
                return replace(request, work=work, masking=maskings[shard])

            total = await self.inner.sum(query.with_requests(add_masking), list(maskings))
            survivors = protocol.survivors(total.replies)
            if updates:
                assert self.unmasked_sums
                state = GlobalState(query.round - 1, updates.old)
                if not await self.unmasked_sums.record_if_allowed(state, survivors):
                    raise TooFewClientsToUnmask(
                        "has only some of the clients of an earlier sum from this model"
                    )
        except TooFewClientsToUnmask as shortfall:
            text = f"Round {query.round}: secure aggregation {shortfall}. Nothing is unmasked."
            self.client_manager.events.emit(
                "abort", text, round=query.round, cause=str(shortfall), forfeited=False
            )
            return PartialSum(replies=protocol.failures)

        def is_plausible() -> bool:
            return not updates or magnitude(updates.aggregator.result()) <= updates.bounds.change

        await protocol.unmask(list(survivors), total.totals[VECTOR], is_plausible)
        return total


class _MaskingProtocol:
    """Runs secure aggregation's key exchange before the uploads, and its unmasking after them."""

    def __init__(
        self,
        federation: Federation,
        client_manager: ClientManager,
        query: Query,
        shards: Sequence[int],
    ) -> None:
        self.failures = QueryReplies()  # The missing and the refused replies of all stages.
        self._federation = federation
        self._client_manager = client_manager
        self._round = query.round
        self._min_replies = query.min_replies
        self._shards = shards
        self._contributors = as_contributors(client_manager.coordinator.ready)
        self._keys: dict[int, PublicKeys] = {}
        self._sealed: dict[int, SealedShares] = {}  # By sender.

    async def agree_on_masks(self) -> dict[int, Masking]:
        """Exchange keys and secret shares, and return what each client needs to mask its upload."""
        request = KeyRequest(self._round)
        self._keys = await self._ask("key", self._shards, request, PublicKeys, _are_usable)
        self._require_enough(len(self._keys))

        def are_complete(shares: SealedShares) -> bool:
            return _sizes(shares.sealed) == dict.fromkeys(self._keys, masks.SEALED_BYTES)

        share_request = ShareRequest(self._round, self._keys)
        self._sealed = await self._ask(
            "share", self._keys, share_request, SealedShares, are_complete
        )
        self._require_enough(len(self._sealed))
        return {
            shard: Masking(
                self._round, {sender: own.sealed[shard] for sender, own in self._sealed.items()}
            )
            for shard in self._sealed
        }

    def survivors(self, replies: QueryReplies) -> dict[int, Contributor]:
        """Return the clients that have not dropped out of secure aggregation before uploading.

        Raises TooFewClientsToUnmask if there are too few for their sum to be revealed.
        """
        self.failures.add_failures(replies)
        self._require_enough(len(replies.accepted))
        return {shard: self._contributors[shard] for shard in sorted(replies.accepted)}

    async def unmask(
        self, survivors: list[int], total: Tensor, is_plausible: Callable[[], bool]
    ) -> None:
        """Collect the clients' secret shares, and remove the masks from the sum `total` in place.

        Raises UnrecoverableSum if the masks cannot be removed.
        """

        def are_complete(revealed: RevealedShares) -> bool:
            return _sizes(revealed.shares) == dict.fromkeys(self._sealed, masks.SEED_BYTES)

        request = UnmaskRequest(self._round, survivors)
        revealed = await self._ask("share", survivors, request, RevealedShares, are_complete)
        if len(revealed) < (needed := masks.threshold(len(self._keys))):
            cause = f"{len(revealed)} clients helped to unmask, and it takes {needed}"
            raise UnrecoverableSum(cause, len(self._shards))
        await self._client_manager.compute(lambda: self._remove_masks(survivors, revealed, total))
        # Each client ends its vector with a 1, so the last value must count the survivors.
        if total[-1].item() != len(survivors) or not await self._client_manager.compute(
            is_plausible
        ):
            cause = "the masks did not cancel, so some client broke the protocol"
            raise UnrecoverableSum(cause, len(self._shards))

    def _remove_masks(
        self, survivors: list[int], revealed: dict[int, RevealedShares], total: Tensor
    ) -> None:
        peers = {shard: self._keys[shard].mask for shard in survivors}
        for shard in self._sealed:
            shares = {holder: held.shares[shard] for holder, held in revealed.items()}
            secret = masks.combine_shares(shares, self._keys)
            if shard in peers:
                masks.add_mask(total, secret, -1)
            else:  # Add the masks that the dropout would have added, which cancel its peers'.
                masks.add_pairwise_masks(total, shard, secret, peers)

    async def _ask(
        self,
        noun: str,
        shards: Iterable[int],
        work: Work,
        result_type: type[R],
        is_valid: Callable[[R], bool],
    ) -> dict[int, R]:
        """Send the clients one request of secure aggregation, and return valid replies by shard."""
        query = Query(
            noun=noun,
            round=self._round,
            request=lambda shard: Request(work),
            result_type=result_type,
            check=lambda shard, reply: (
                None
                if isinstance(reply.result, result_type) and is_valid(reply.result)
                else "it is malformed"
            ),
        )
        replies = await self._federation.each(query, list(shards))
        self.failures.add_failures(replies)
        return replies.results(result_type)

    def _require_enough(self, remaining: int) -> None:
        needed = max(masks.min_survivors(len(self._keys)), self._min_replies)
        if remaining < needed:
            raise TooFewClientsToUnmask(f"has {remaining} of the {needed} clients it needs")


def _sizes(shares: dict[int, bytes]) -> dict[int, int]:
    return {shard: len(share) for shard, share in shares.items()}


def _are_usable(keys: PublicKeys) -> bool:
    """Check a client's public keys, since one bad key would make every other client fail."""
    try:
        for key in keys.mask, keys.seal:
            masks.shared_key(bytes(masks.SEED_BYTES), key)
    except ValueError:
        return False
    return True
