"""A client's half of secure aggregation. `server/privacy/unmasking.py` tells the four stages."""

import os
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from torch import Tensor

from ...common.errors import Refused
from ...common.messages import (
    KeyRequest,
    Masking,
    PublicKeys,
    Result,
    RevealedShares,
    SealedShares,
    ShareRequest,
    UnmaskRequest,
    Work,
)
from ...common.privacy import masks


def _secret() -> bytes:
    return os.urandom(masks.SEED_BYTES)


@dataclass
class Attempt:
    """The secrets of one try at a round. Each stage happens once, so no mask is used twice."""

    round: int
    shard: int
    stage: int = 1
    model: str = ""  # the checksum of the parameters that its update was trained from
    mask_seed: bytes = field(default_factory=_secret, repr=False)  # of the pairwise masks' key
    seal_seed: bytes = field(default_factory=_secret, repr=False)  # of the key that seals shares
    self_seed: bytes = field(default_factory=_secret, repr=False)
    keys: dict[int, tuple[bytes, bytes]] = field(default_factory=dict)  # mask, seal
    held: dict[int, bytes] = field(default_factory=dict, repr=False)  # each peer's two shares

    @property
    def public_keys(self) -> tuple[bytes, bytes]:
        return masks.public_key(self.mask_seed), masks.public_key(self.seal_seed)


class Masker:
    """Its methods are the four stages, in their order."""

    def __init__(self) -> None:
        self._attempt: Attempt | None = None
        self._unmasked = "", frozenset[int]()  # the last sum that it helped with: model, survivors

    def answer(self, work: Work | None, shard: int) -> Result:
        """To any stage but the third, which is part of other work."""
        match work:
            case KeyRequest():
                return self.advertise(work, shard)
            case ShareRequest():
                return self.share(work)
            case UnmaskRequest():
                return self.reveal(work)
        raise Refused("it cannot answer this kind of request")

    def advertise(self, request: KeyRequest, shard: int) -> PublicKeys:
        self._attempt = Attempt(request.round, shard)
        mask, seal = self._attempt.public_keys
        return PublicKeys(mask=mask, seal=seal)

    def share(self, request: ShareRequest) -> SealedShares:
        own = self._advance(request.round, 2)
        own.keys = {shard: (keys.mask, keys.seal) for shard, keys in request.keys.items()}
        if own.keys.get(own.shard) != own.public_keys:
            raise Refused("the list of keys lacks its own")
        _need_enough(own, len(own.keys))
        of_self, of_key = (masks.split(seed, own.keys) for seed in (own.self_seed, own.mask_seed))
        return SealedShares(
            sealed={
                peer: masks.seal(own.seal_seed, seal, own.shard, of_self[peer] + of_key[peer])
                for peer, (_, seal) in own.keys.items()
            }
        )

    def mask(self, masking: Masking | None, vector: Tensor, model: str) -> None:
        if not masking:
            raise Refused("the request has no masks, and this run needs them")
        own = self._advance(masking.round, 3)
        own.model = model
        try:
            own.held = {
                peer: masks.unseal(own.seal_seed, own.keys[peer][1], peer, sealed)
                for peer, sealed in masking.sealed.items()
            }
        except (KeyError, InvalidTag) as error:
            raise Refused("a peer's shares do not open") from error
        _need_enough(own, len(own.held))
        masks.add_mask(vector, own.self_seed, 1)
        peers = {peer: own.keys[peer][0] for peer in own.held}
        masks.add_pairwise_masks(vector, own.shard, own.mask_seed, peers)

    def reveal(self, request: UnmaskRequest) -> RevealedShares:
        own, survivors = self._advance(request.round, 4), frozenset(request.survivors)
        self._attempt = None
        if own.shard not in survivors or not survivors <= own.held.keys():
            raise Refused("the survivors are not clients that it has masked with")
        _need_enough(own, len(survivors))
        # Training can repeat exactly, and then two sums would differ by single clients' updates.
        if self._unmasked[0] == own.model and self._unmasked[1] != survivors:
            raise Refused("it has helped to unmask a sum from this model for other survivors")
        self._unmasked = own.model, survivors
        cut = masks.SEED_BYTES
        shares = {p: both[:cut] if p in survivors else both[cut:] for p, both in own.held.items()}
        return RevealedShares(shares=shares)

    def _advance(self, number: int, stage: int) -> Attempt:
        own = self._attempt
        if not own or (own.round, own.stage + 1) != (number, stage):
            raise Refused("it has missed a stage of secure aggregation, or done this one")
        own.stage = stage
        return own


def _need_enough(own: Attempt, clients: int) -> None:
    if clients < masks.fewest_survivors(len(own.keys)):
        raise Refused(f"{clients} clients are too few to hide among")
