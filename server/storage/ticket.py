"""A run's ticket: a secret that each site gets on joining, and that later proves that it took part.

All sites get the same ticket, so the server stores nothing about who has joined.
`client/membership.py` describes a site's half.
"""

import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...common.messages import ticket_proof
from .checkpoint import Checkpoint

NOTE = "ticket"


@dataclass(frozen=True)
class RunTicket:
    """A secret (the ticket) that each site gets on joining a run, to prove later that it took part.

    Attributes:
        secret: The random bytes that are sent to a site once it is ready to train.
        trusts_claims: Whether the run began under an older release, which gave out no tickets.
            A site is then believed if it says that it held one of the run's shards.
    """

    secret: bytes
    trusts_claims: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RunTicket":
        """Read from a run's checkpoint the secret with which its sites prove they took part."""
        note = checkpoint.notes[NOTE]
        return cls(bytes.fromhex(note["secret"]), note["trusts_claims"])

    def is_proven(self, proofs: Iterable[bytes], certificate: bytes) -> bool:
        """Return whether a client has proved that it took part in this run.

        Every site gets the run's secret when it joins. To prove that it knows the secret, a client
        sends a hash of the secret and the server's TLS `certificate`. `proofs` holds the hashes
        that the client sent, and one correct hash is enough.
        """
        expected = ticket_proof(self.secret, certificate)
        return any(hmac.compare_digest(proof, expected) for proof in proofs)


def with_ticket(checkpoint: Checkpoint) -> Checkpoint:
    """Add a random secret to a checkpoint that has none, for sites to prove they took part."""
    note = {"secret": secrets.token_hex(32), "trusts_claims": checkpoint.state.round > 0}
    return replace(checkpoint, notes={NOTE: note} | checkpoint.notes)
