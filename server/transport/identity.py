"""What a server puts in its invites: this machine's TLS certificate and token.

The certificate and the token are kept in the state directory, so an invite outlives a restart.
"""

import json
import secrets
import ssl
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import filelock
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ...common.errors import InputError
from ...common.files import read_small_file, write_atomically
from ...common.invite import CERTIFICATE_NAME, TOKEN_BYTES, InviteCode, fingerprint


@dataclass(frozen=True)
class ServerIdentity:
    """A server's TLS certificate and private key, in PEM, and its shared invite's token, in hex."""

    certificate: str
    key: str = field(repr=False)
    token: str = field(repr=False)

    @property
    def code(self) -> InviteCode:
        """Return the secret code with which any client can verify this server and join it."""
        der = ssl.PEM_cert_to_DER_cert(self.certificate)
        return InviteCode(fingerprint(der), bytes.fromhex(self.token))


def load_identity(state_dir: Path, renew: bool) -> ServerIdentity:
    """Read this machine's server identity, after creating it if there is none or `renew` is set."""
    path = state_dir / "identity.json"
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(state_dir / "identity.lock"):
            if renew or not path.exists():
                write_atomically(path, json.dumps(asdict(_create_identity())).encode(), 0o600)
            identity = ServerIdentity(**json.loads(read_small_file(path)))
        key = serialization.load_pem_private_key(identity.key.encode(), None)
        certificate = x509.load_pem_x509_certificate(identity.certificate.encode())
        if certificate.public_key() != key.public_key() or len(identity.code.token) != TOKEN_BYTES:
            raise ValueError("the parts do not belong together")
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror}. Set --state-dir.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Replace it with --new-invite.") from error
    return identity


def _create_identity() -> ServerIdentity:
    """Generate a private key, a self-signed certificate and a random token."""
    key = ec.generate_private_key(ec.SECP256R1())  # gRPC's TLS does not support Ed25519.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Trust comes from the fingerprint, so the dates only need to fit any laptop's clock.
        .not_valid_before(datetime(1970, 1, 2, tzinfo=UTC))
        .not_valid_after(datetime(2200, 1, 1, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    pkcs8 = serialization.PrivateFormat.PKCS8
    return ServerIdentity(
        certificate=certificate.public_bytes(pem).decode(),
        key=key.private_bytes(pem, pkcs8, serialization.NoEncryption()).decode(),
        token=secrets.token_hex(TOKEN_BYTES),
    )
