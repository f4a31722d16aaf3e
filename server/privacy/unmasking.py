"""The server's half of secure aggregation: four exchanges, from which it learns only a sum.

    1. keys      each client makes two fresh key pairs, and the server passes the public halves on
    2. shares    each splits its two secrets among all, sealed so that the server cannot read them
    3. updates   each trains, and uploads its weighted update under masks
    4. unmask    for every peer, each reveals one share: of its self mask if its update is in the
                 sum, and otherwise of its pairwise key

Clients may die anywhere. If too few are left before stage 4, nothing has been revealed, and the
round is tried again. `common/privacy/masks.py` has the mathematics.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from ...common.errors import Refused
from ...common.privacy import masks
from ...common.updates.checks import SCALE, magnitude
from ...proto import federation_pb2 as pb
from ..aggregation.mean import WeightedSum
from ..coordination.coordinator import Exchange, Miss
from ..coordination.driver import Driver, Question
from ..evaluation.scores import Row
from ..round import GlobalState, Rules, Updates, decoded, run_round

TAIL = 2  # after the update come the weighted loss, and a 1 that counts the client


class Forfeit(Exception):
    """The round cannot be tried again: two sums that differ by one client would reveal it."""


async def secure_round(driver: Driver, rules: Rules, state: GlobalState) -> tuple[GlobalState, Row]:
    try:
        return await run_round(driver, rules, state, MaskedUpdates)
    except Forfeit as forfeit:
        (reason, sampled), number = forfeit.args, state.round + 1
        text = f"Round {number} is aborted, and leaves the model as it was: {reason}."
        driver.events.say("abort", text, round=number)
        return replace(state, round=number), {"participants": 0, "dropped": sampled, "samples": 0}


class MaskedUpdates(Updates):
    def __init__(self, rules: Rules, state: GlobalState, shards: list[int]) -> None:
        super().__init__(rules, state, shards)
        self.sum = WeightedSum(rules.layout.size + TAIL, sum(map(rules.weight, shards)))
        self.most_bytes = 8 * len(self.sum.total) + 256
        self._keys: dict[int, pb.PublicKeys] = {}
        self._sealed: dict[int, pb.SealedShares] = {}  # by sender
        self._missing: dict[int, Miss] = {}

    async def collect(self, driver: Driver) -> Exchange:
        number = self.state.round + 1
        aborted = Exchange("", number, 0, missing=self._missing)
        ask = pb.Request(keys=pb.KeyRequest(round=number))
        replies = await self._ask(driver, "key", self.shards, ask, _bad_keys)
        self._keys = {shard: reply.keys for shard, reply in replies.items()}
        if self._too_few(driver, len(self._keys)):
            return aborted

        ask = pb.Request(shares=pb.ShareRequest(round=number, keys=self._keys))
        replies = await self._ask(driver, "share", self._keys, ask, self._bad_shares)
        self._sealed = {shard: reply.shares for shard, reply in replies.items()}
        if self._too_few(driver, len(self._sealed)):
            return aborted

        sampled, self.shards = len(self.shards), sorted(self._sealed)
        exchange = await super().collect(driver)
        self._missing |= exchange.missing
        survivors = sorted(exchange.answered)
        if self._too_few(driver, len(survivors)):
            return aborted

        earlier = self.rules.journal.notes.get("unmasked", [0])
        if earlier[0] == number and earlier[1:] != survivors:
            raise Forfeit("it was unmasked for other clients before the restart", sampled)
        await self.rules.journal.write(unmasked=[number, *survivors])
        ask = pb.Request(unmask=pb.UnmaskRequest(round=number, survivors=survivors))
        replies = await self._ask(driver, "share", survivors, ask, self._bad_reveal)
        if len(replies) < (needed := masks.threshold(len(self._keys))):
            raise Forfeit(
                f"{len(replies)} clients helped to unmask, and it takes {needed}", sampled
            )
        if not await driver.compute(lambda: self._unmask(survivors, replies)):
            raise Forfeit("the masks did not cancel, so some client broke the protocol", sampled)
        return exchange

    def request(self, shard: int, train: pb.TrainRequest) -> pb.Request:
        request = super().request(shard, train)
        masking = request.train.masking
        masking.max_weight, masking.max_change = self.bounds.weight, self.bounds.change
        for sender, shares in self._sealed.items():
            masking.sealed[sender] = shares.sealed[shard]
        return request

    def accept(self, shard: int, reply: pb.Reply, payload: bytes) -> None:
        masked, total = decoded(payload).get("masked"), self.sum.total
        if masked is None or (masked.dtype, masked.shape) != (torch.int64, total.shape):
            raise Refused("it is not a masked vector of the model's size")
        total.add_(masked)
        self.sum.samples += reply.train.samples

    def _unmask(self, survivors: list[int], replies: dict[int, pb.Reply]) -> bool:
        total = self.sum.total
        peers = {shard: self._keys[shard].mask for shard in survivors}
        for shard in self._sealed:
            shares = {holder: reply.revealed.shares[shard] for holder, reply in replies.items()}
            secret = masks.combine(shares, self._keys)
            if shard in peers:
                masks.add_mask(total, secret, -1)
            else:  # Add the masks that it would have added, which cancel its peers'.
                masks.add_pairwise_masks(total, shard, secret, peers)
        loss, clients = total[-TAIL:].tolist()
        self.sum.total = total[:-TAIL]
        self.losses.append(loss / SCALE)
        return clients == len(survivors) and magnitude(self.sum.mean()) <= self.bounds.change

    async def _ask(
        self,
        driver: Driver,
        noun: str,
        shards: Iterable[int],
        request: pb.Request,
        is_bad: Callable[[pb.Reply], bool],
    ) -> dict[int, pb.Reply]:
        replies: dict[int, pb.Reply] = {}
        question = Question(
            request=lambda shard: pb.Request.FromString(request.SerializeToString()),
            objection=lambda _, reply: "it is misshapen" if reply.size or is_bad(reply) else None,
            accept=lambda shard, reply, _: replies.update({shard: reply}),
            noun=noun,
        )
        self._missing |= (await driver.exchange(self.state.round + 1, shards, question)).missing
        return replies

    def _too_few(self, driver: Driver, left: int) -> bool:
        number = self.state.round + 1
        needed = max(masks.fewest_survivors(len(self._keys)), self.rules.experiment.min_clients)
        if left < needed:
            text = f"Round {number}: secure aggregation has {left} of the {needed} clients it needs"
            driver.events.say("abort", f"{text}. Nothing is unmasked.", round=number)
        return left < needed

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
