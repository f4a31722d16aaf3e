"""A client's half of secure aggregation, which masks its uploads and helps to unmask their sum.

`server/privacy/secure_aggregation.py` describes the protocol's four stages, and
`common/privacy/masks.py` has the mathematics.
"""

import os
from dataclasses import dataclass, field
from enum import IntEnum

from cryptography.exceptions import InvalidTag
from torch import Tensor

from ...common.errors import BadReplyError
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


class MaskingStage(IntEnum):
    """The stages of the secure aggregation protocol, in their order."""

    KEYS = 1
    SHARES = 2
    UPLOAD = 3
    UNMASK = 4


def _new_secret() -> bytes:
    return os.urandom(masks.SEED_BYTES)


@dataclass
class MaskingSecrets:
    """A client's secrets for one sum under secure aggregation.

    Each stage of the protocol happens once, so no mask is used twice.
    """

    round: int
    shard: int
    stage: MaskingStage = MaskingStage.KEYS  # The last stage that was begun.
    model_checksum: str = ""  # Identifies the parameters that the update was trained from.
    # The seeds of the pairwise masks' key, of the key that encrypts shares, and of the self mask.
    mask_seed: bytes = field(default_factory=_new_secret, repr=False)
    seal_seed: bytes = field(default_factory=_new_secret, repr=False)
    self_seed: bytes = field(default_factory=_new_secret, repr=False)
    peer_keys: dict[int, PublicKeys] = field(default_factory=dict)  # With this client's own.
    # By peer: this client's share of the peer's self mask, followed by that of its mask key.
    peer_shares: dict[int, bytes] = field(default_factory=dict, repr=False)

    @property
    def public_keys(self) -> PublicKeys:
        """The two public keys that this client announces for secure aggregation."""
        return PublicKeys(masks.public_key(self.mask_seed), masks.public_key(self.seal_seed))

    def require_enough(self, num_clients: int) -> None:
        """Raise BadReplyError if too few clients remain for secure aggregation.

        A sum over too few clients would reveal too much about this client's own upload.
        """
        if num_clients < masks.min_survivors(len(self.peer_keys)):
            raise BadReplyError(f"{num_clients} clients are too few for secure aggregation")


class SecureAggregationClient:
    """Takes one client through the four stages of secure aggregation, one method for each."""

    def __init__(self) -> None:
        self._secrets: MaskingSecrets | None = None
        # The model and the clients of the last sum that this client has helped to unmask.
        self._unmasked_model = ""
        self._unmasked_survivors = frozenset[int]()

    def answer(self, work: Work | None, shard: int) -> Result:
        """Answer a secure aggregation request for keys, for secret shares or for unmasking.

        These are stages 1, 2 and 4. Stage 3, masking, is part of the request whose upload it hides.
        """
        match work:
            case KeyRequest():
                return self.create_keys(work, shard)
            case ShareRequest():
                return self.share_secrets(work)
            case UnmaskRequest():
                return self.reveal_shares(work)
        raise BadReplyError("it cannot answer this kind of request")

    def create_keys(self, request: KeyRequest, shard: int) -> PublicKeys:
        """Draw fresh secrets for secure aggregation, and return their public keys (stage 1)."""
        self._secrets = MaskingSecrets(request.round, shard)
        return self._secrets.public_keys

    def share_secrets(self, request: ShareRequest) -> SealedShares:
        """Split this client's secrets into an encrypted share for each other client.

        This is stage 2 of secure aggregation. The shares let the server recover the sum if clients
        drop out.
        """
        secrets = self._begin_stage(request.round, MaskingStage.SHARES)
        secrets.peer_keys = dict(request.keys)
        if secrets.peer_keys.get(secrets.shard) != secrets.public_keys:
            raise BadReplyError("the list of public keys does not have its own keys")
        secrets.require_enough(len(secrets.peer_keys))

        self_mask_shares = masks.split_secret(secrets.self_seed, secrets.peer_keys)
        mask_key_shares = masks.split_secret(secrets.mask_seed, secrets.peer_keys)
        sealed = {}
        for peer, keys in secrets.peer_keys.items():
            shares = self_mask_shares[peer] + mask_key_shares[peer]
            sealed[peer] = masks.seal(secrets.seal_seed, keys.seal, secrets.shard, shares)
        return SealedShares(sealed)

    def mask(self, masking: Masking | None, vector: Tensor, model_checksum: str) -> None:
        """Hide an int64 vector for secure aggregation by adding random masks, in place.

        This is stage 3. One mask is the client's own, and the others cancel against those of the
        other clients in the sum. `model_checksum` identifies what the vector was computed from,
        such as the global model.
        """
        if not masking:
            raise BadReplyError("the request has no masks, and this run needs them")
        secrets = self._begin_stage(masking.round, MaskingStage.UPLOAD)
        secrets.model_checksum = model_checksum
        try:
            secrets.peer_shares = {
                peer: masks.unseal(secrets.seal_seed, secrets.peer_keys[peer].seal, peer, sealed)
                for peer, sealed in masking.sealed.items()
            }
        except (KeyError, InvalidTag) as error:
            raise BadReplyError("it cannot decrypt a peer's shares") from error
        secrets.require_enough(len(secrets.peer_shares))

        masks.add_mask(vector, secrets.self_seed, 1)
        mask_keys = {peer: secrets.peer_keys[peer].mask for peer in secrets.peer_shares}
        masks.add_pairwise_masks(vector, secrets.shard, secrets.mask_seed, mask_keys)

    def reveal_shares(self, request: UnmaskRequest) -> RevealedShares:
        """Reveal the secret shares that let the server unmask a securely aggregated sum (stage 4).

        These are a share of each surviving client's self mask, and of each dropout's mask key.
        """
        secrets = self._begin_stage(request.round, MaskingStage.UNMASK)
        self._secrets = None
        survivors = frozenset(request.survivors)
        if secrets.shard not in survivors or not survivors <= secrets.peer_shares.keys():
            raise BadReplyError("the survivors are not clients that it has masked with")
        secrets.require_enough(len(survivors))
        # Training can repeat exactly, and two sums would then differ by single clients' updates.
        if self._unmasked_model == secrets.model_checksum and self._unmasked_survivors != survivors:
            raise BadReplyError("it has helped to unmask a sum from this model for other survivors")
        self._unmasked_model = secrets.model_checksum
        self._unmasked_survivors = survivors

        revealed = {}
        for peer, shares in secrets.peer_shares.items():
            self_mask_share = shares[: masks.SEED_BYTES]
            mask_key_share = shares[masks.SEED_BYTES :]
            revealed[peer] = self_mask_share if peer in survivors else mask_key_share
        return RevealedShares(revealed)

    def _begin_stage(self, number: int, stage: MaskingStage) -> MaskingSecrets:
        """Move secure aggregation on to `stage`, and return the client's secrets for the round.

        Raises BadReplyError unless `stage` is the very next stage of round `number`.
        """
        secrets = self._secrets
        if not secrets or secrets.round != number or secrets.stage + 1 != stage:
            raise BadReplyError("it has missed a stage of secure aggregation, or done this one")
        secrets.stage = stage
        return secrets
