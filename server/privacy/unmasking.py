"""The server's half of secure aggregation: four exchanges, from which it learns only a sum.

    1. keys      each client makes two fresh key pairs, and the server passes the public halves on
    2. shares    each splits its two secrets among all, sealed so that the server cannot read them
    3. updates   each trains, and uploads its weighted update under masks
    4. unmask    for every peer, each reveals one share: of its self mask if its update is in the
                 sum, and otherwise of its pairwise key

Clients may die anywhere. If too few are left before stage 4, nothing has been revealed, and the
round is tried again. `common/privacy/masks.py` has the mathematics.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...common.privacy import masks
from ...common.updates.checks import SCALE, magnitude
from ...common.updates.codecs.masks import TAIL
from ...proto import federation_pb2 as pb
from ..aggregation.aggregator import Plan, Update
from ..aggregation.mean import ExactMean
from ..coordination.coordinator import Exchange, Miss
from ..coordination.driver import Driver
from ..round import Attempt, Collect, Parts, run_round
from ..state import GlobalState, Row
from .unmasked_sums import Member, UnmaskedSums


class Forfeit(Exception):
    """Shares have been revealed, and no sum has come of them."""

    def __init__(self, cause: str, sampled: int) -> None:
        self.cause, self.sampled = cause, sampled


class TooFew(Exception):
    """Nothing has been revealed, and the round is tried again. The message says what it lacks."""


async def secure_round(driver: Driver, parts: Parts, state: GlobalState) -> tuple[GlobalState, Row]:
    """The usual round. If it is forfeited, it leaves the model as it was."""
    try:
        return await run_round(driver, parts, state)
    except Forfeit as forfeit:
        number = state.round + 1
        text = f"Round {number} is aborted, and leaves the model as it was: {forfeit.cause}."
        driver.events.say("abort", text, round=number, cause=forfeit.cause, forfeited=True)
        figures = {"participants": 0, "dropped": forfeit.sampled, "samples": 0}
        return replace(state, round=number), figures


class MaskedMean(ExactMean):
    """The exact mean, of updates that arrive in fixed point already, and under masks."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.total = torch.zeros(plan.layout.size + TAIL, dtype=torch.int64)

    def add(self, update: Update) -> None:
        self.total.add_(update.delta)
        self.samples += update.samples

    def result(self) -> Tensor:
        return super().result()[:-TAIL]

    def figures(self) -> Row:
        loss = self.total[-TAIL].item() / SCALE
        told = {"train_loss": loss / self.samples} if loss else {}  # A user's fit may tell none.
        return told | {"samples": self.samples}


@dataclass(frozen=True)
class Masked:
    """Wraps a round's `collect`, which is stage 3, in the other stages."""

    collect: Collect
    sums: UnmaskedSums

    async def __call__(self, driver: Driver, attempt: Attempt) -> Exchange:
        quorum, bounds = attempt.parts.experiment.min_clients, attempt.bounds
        stages = Stages(driver, attempt.round, attempt.shards, quorum)
        try:
            maskings = await stages.agree_on_masks()
            attempt.shards = list(maskings)
            for shard, masking in maskings.items():
                masking.max_weight, masking.max_change = bounds.weight, bounds.change
                attempt.additions[shard] = pb.TrainRequest(masking=masking)
            exchange = await self.collect(driver, attempt)
            survivors = stages.survivors(exchange)
            if not await self.sums.admit(attempt.state, survivors):
                raise TooFew("has only some of the clients of an earlier sum from this model")
        except TooFew as lack:
            text = f"Round {attempt.round}: secure aggregation {lack}. Nothing is unmasked."
            driver.events.say("abort", text, round=attempt.round, cause=str(lack), forfeited=False)
            return Exchange("", attempt.round, 0, missing=stages.missing)
        mean = attempt.aggregator
        assert isinstance(mean, MaskedMean)
        await stages.unmask(
            list(survivors), mean.total, lambda: magnitude(mean.result()) <= bounds.change
        )
        return exchange


class Stages:
    """The messages around one masked sum."""

    def __init__(self, driver: Driver, number: int, shards: Sequence[int], quorum: int) -> None:
        self.missing: dict[int, Miss] = {}
        self._driver, self._round, self._shards, self._quorum = driver, number, shards, quorum
        self._members = Member.among(driver.coordinator.ready)
        self._keys: dict[int, pb.PublicKeys] = {}
        self._sealed: dict[int, pb.SealedShares] = {}  # by sender

    async def agree_on_masks(self) -> dict[int, pb.Masking]:
        """Stages 1 and 2, and what each shard that has come through both needs for stage 3."""
        ask = pb.Request(keys=pb.KeyRequest(round=self._round))
        replies = await self._ask("key", self._shards, ask, _bad_keys)
        self._keys = {shard: reply.keys for shard, reply in replies.items()}
        self._need_enough(len(self._keys))

        ask = pb.Request(shares=pb.ShareRequest(round=self._round, keys=self._keys))
        replies = await self._ask("share", self._keys, ask, self._bad_shares)
        self._sealed = {shard: reply.shares for shard, reply in replies.items()}
        self._need_enough(len(self._sealed))
        return {
            shard: pb.Masking(
                sealed={sender: s.sealed[shard] for sender, s in self._sealed.items()}
            )
            for shard in sorted(self._sealed)
        }

    def survivors(self, exchange: Exchange) -> dict[int, Member]:
        """Those whose updates are in the sum."""
        self.missing |= exchange.missing
        self._need_enough(len(exchange.answered))
        return {shard: self._members[shard] for shard in sorted(exchange.answered)}

    async def unmask(
        self, survivors: list[int], total: Tensor, is_plausible: Callable[[], bool] = lambda: True
    ) -> None:
        """Stage 4, in place. The last of `total` counts the clients. Raises Forfeit if it fails."""
        ask = pb.Request(unmask=pb.UnmaskRequest(round=self._round, survivors=survivors))
        replies = await self._ask("share", survivors, ask, self._bad_reveal)
        if len(replies) < (needed := masks.threshold(len(self._keys))):
            cause = f"{len(replies)} clients helped to unmask, and it takes {needed}"
            raise Forfeit(cause, len(self._shards))
        await self._driver.compute(lambda: self._remove_masks(survivors, replies, total))
        if total[-1].item() != len(survivors) or not await self._driver.compute(is_plausible):
            cause = "the masks did not cancel, so some client broke the protocol"
            raise Forfeit(cause, len(self._shards))

    def _remove_masks(
        self, survivors: list[int], replies: dict[int, pb.Reply], total: Tensor
    ) -> None:
        peers = {shard: self._keys[shard].mask for shard in survivors}
        for shard in self._sealed:
            shares = {holder: reply.revealed.shares[shard] for holder, reply in replies.items()}
            secret = masks.combine(shares, self._keys)
            if shard in peers:
                masks.add_mask(total, secret, -1)
            else:  # Add the masks that it would have added, which cancel its peers'.
                masks.add_pairwise_masks(total, shard, secret, peers)

    async def _ask(
        self,
        noun: str,
        shards: Iterable[int],
        request: pb.Request,
        is_bad: Callable[[pb.Reply], bool],
    ) -> dict[int, pb.Reply]:
        requests = dict.fromkeys(shards, request)
        return await self._driver.gather(self._round, noun, requests, is_bad, self.missing)

    def _need_enough(self, left: int) -> None:
        if left < (needed := max(masks.fewest_survivors(len(self._keys)), self._quorum)):
            raise TooFew(f"has {left} of the {needed} clients it needs")

    def _bad_shares(self, reply: pb.Reply) -> bool:
        sizes = {shard: len(sealed) for shard, sealed in reply.shares.sealed.items()}
        return sizes != dict.fromkeys(self._keys, masks.SEALED_BYTES)

    def _bad_reveal(self, reply: pb.Reply) -> bool:
        sizes = {shard: len(share) for shard, share in reply.revealed.shares.items()}
        return sizes != dict.fromkeys(self._sealed, masks.SEED_BYTES)


def _bad_keys(reply: pb.Reply) -> bool:
    """One unusable key would otherwise make every other client fail."""
    try:
        for key in reply.keys.mask, reply.keys.seal:
            masks.agree(bytes(masks.SEED_BYTES), key)
    except ValueError:
        return True
    return False
