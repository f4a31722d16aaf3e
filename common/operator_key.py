"""How `fedloom status` proves to a server that it is run by that server's operator.

Neither an invite nor an address can show that: sites have the shared invite too, and other users
and tunnels reach a loopback port. The operator is whoever can read a key in the server's state
folder. The key is never sent. A caller sends an HMAC of the server's certificate fingerprint, or
without TLS of its port, which is of no use to any other server that receives it.
"""

import hmac
import secrets
from contextlib import suppress
from pathlib import Path

from .files import read_small_file, write_atomically
from .invite import Invite

KEY_FILE = "operator.key"
KEY_BYTES = 32
PROOF_HEADER = "fedloom-operator"  # The key of the proof in a gRPC call's metadata.


def create_operator_key(state_dir: Path) -> None:
    """Create the secret key by which `fedloom status` proves that the server's operator runs it.

    An existing key is kept. If none can be created, the server treats every caller as a site.
    """
    if not _read_key(state_dir):
        with suppress(OSError):
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(state_dir / KEY_FILE, secrets.token_bytes(KEY_BYTES), is_secret=True)


def operator_proof(state_dir: Path, server: Invite) -> str:
    """Return an HMAC that proves to a server that the caller can read its operator's secret key.

    The HMAC is valid only for the server of this invite. It is "" if `state_dir` has no key.
    """
    if not (key := _read_key(state_dir)):
        return ""
    subject = server.code.fingerprint.hex() if server.code else f"port {server.address.port}"
    return hmac.new(key, subject.encode(), "sha256").hexdigest()


def is_operator_proof(proof: str, state_dir: Path, server: Invite) -> bool:
    """Return whether a caller has proved that it can read this server's operator key.

    The key is a secret file in `state_dir`.
    """
    expected = operator_proof(state_dir, server)
    return bool(expected) and hmac.compare_digest(proof.encode(), expected.encode())


def _read_key(state_dir: Path) -> bytes:
    try:
        key = read_small_file(state_dir / KEY_FILE)
    except OSError:
        return b""
    return key if len(key) == KEY_BYTES else b""
