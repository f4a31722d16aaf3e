"""The global model as it is sent: to each client, the least that it can make do with."""

from typing import NamedTuple

from ...common.features import FROZEN_HASH, SENT_ONCE
from ...common.strategies.fedavg import Vectors
from ...common.updates.frozen import Frozen
from ...common.updates.in_place import Encoded
from ...common.updates.layout import Layout, attach_extras
from ...common.updates.weights import Weights, checksum
from .coordinator import Client


class Form(NamedTuple):
    """The ways in which one client's copy differs from another's."""

    with_frozen: bool
    tied_once: bool
    frozen_hash: bool


class Broadcast:
    def __init__(
        self, layout: Layout, frozen: Frozen, weights: Weights, extras: Vectors, tail: bytes = b""
    ) -> None:
        """`tail` follows the model in each payload."""
        self._tail = tail
        self.frozen, self._layout, self._weights, self._extras = frozen, layout, weights, extras
        self._made: dict[Form, tuple[Encoded, str]] = {}

    def moving(self) -> Weights:
        """All of it that differs from round to round."""
        return attach_extras(self._layout.moving(self._weights), self._extras)

    def to(self, client: Client) -> tuple[Encoded, str]:
        """The payload, and the checksum that the client's model must then have."""
        layout, frozen, weights = self._layout, self.frozen, self._weights
        form = Form(
            with_frozen=bool(frozen.names) and client.frozen != frozen.sha256,
            tied_once=bool(layout.tied) and SENT_ONCE in client.features,
            frozen_hash=bool(frozen.names) and FROZEN_HASH in client.features,
        )
        if form not in self._made:
            tensors = weights if form.with_frozen else layout.moving(weights)
            tensors = layout.once(tensors) if form.tied_once else tensors
            sha256 = frozen.checksum(weights) if form.frozen_hash else checksum(weights)
            self._made[form] = (
                Encoded(attach_extras(tensors, self._extras), tail=self._tail),
                sha256,
            )
        return self._made[form]
