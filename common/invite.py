"""A server's address, and the invite: the address and secret code with which a client joins.

    192.168.1.20:50051/7Q2M-9XKD-4TBW-0RHA-6FZE-C3NP-81VS-GJY5

The code is 160 bits in Crockford's base 32, which ignores case and has no look-alike characters.
It holds 80 bits of the SHA-256 of the server's certificate, a 64-bit access token, and a 16-bit
checksum that catches typing mistakes.
"""

import base64
import hashlib
import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from .errors import InputError

DEFAULT_PORT = 50051
FINGERPRINT_BYTES = 10
TOKEN_BYTES = 8
CHECKSUM_BYTES = 2
CODE_LENGTH = 32  # characters, without the hyphens
TOKEN_HEADER = "authorization"  # the key of the token in a gRPC call's metadata
CERTIFICATE_NAME = "fedloom"  # A certificate is trusted for its fingerprint, not for a host name.

_RFC4648 = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_TO_CROCKFORD = str.maketrans(_RFC4648, _CROCKFORD)
# The letter O is read as the digit 0, and the letters I and L as the digit 1.
_FROM_CROCKFORD = str.maketrans(_CROCKFORD + "OIL", _RFC4648 + "ABB")


@dataclass(frozen=True)
class Address:
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        """Parse HOST or HOST:PORT, with an IPv6 address in brackets, or raise InputError."""
        # The error never repeats the text: with a mistyped separator it would show the secret code.
        error = InputError("The address should look like 192.168.1.20:50051 or [::1]:50051.")
        try:
            parts = urlsplit(f"//{text}")
            host = parts.hostname or ""
            port = default_port if parts.port is None else parts.port
            host.encode("idna")
        except ValueError:
            raise error from None
        if not port or parts.netloc != text or not re.fullmatch(r"[\w.:%-]+", host):
            raise error
        return cls(host, port)

    @property
    def is_loopback(self) -> bool:
        """Return whether only this machine can reach the address."""
        return self.host == "localhost" or bool(self._ip and self._ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        """Return whether the host is 0.0.0.0 or ::, which mean all of a machine's addresses."""
        return bool(self._ip and self._ip.is_unspecified)

    @property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None


def fingerprint(certificate_der: bytes) -> bytes:
    """Return the part of a certificate's SHA-256 by which an invite identifies the server."""
    return hashlib.sha256(certificate_der).digest()[:FINGERPRINT_BYTES]


@dataclass(frozen=True)
class InviteCode:
    """The secret part of an invite.

    The client checks the server's certificate against `fingerprint`, and then presents `token`.
    """

    fingerprint: bytes
    token: bytes = field(repr=False)

    def to_text(self) -> str:
        """Return the invite code as a user types it, in eight groups of four characters."""
        body = self.fingerprint + self.token
        text = base64.b32encode(body + _checksum(body)).decode().translate(_TO_CROCKFORD)
        return "-".join(text[start : start + 4] for start in range(0, len(text), 4))

    @classmethod
    def parse(cls, text: str) -> "InviteCode":
        """Parse an invite code in any letter case and with any separators, or raise InputError."""
        text = re.sub(r"[\W_]", "", text).upper()
        if len(text) != CODE_LENGTH:
            raise InputError(
                f"The invite's code has {len(text)} characters, not {CODE_LENGTH}. Check it."
            )
        if set(text) <= set(_CROCKFORD + "OIL"):
            decoded = base64.b32decode(text.translate(_FROM_CROCKFORD))
            body = decoded[:-CHECKSUM_BYTES]
            if decoded[-CHECKSUM_BYTES:] == _checksum(body):
                return cls(fingerprint=body[:FINGERPRINT_BYTES], token=body[FINGERPRINT_BYTES:])
        raise InputError("The invite's code has a typing mistake. Check each character.")

    @property
    def authorization(self) -> str:
        """Return the authorization header's value, with the secret that this invite contains."""
        return f"Bearer {self.token.hex()}"

    @property
    def metadata(self) -> tuple[str, str]:
        """Return the gRPC metadata with which a client proves that it has this invite."""
        return TOKEN_HEADER, self.authorization


@dataclass(frozen=True)
class Invite:
    """A server's address and the code to join it. Without a code, a connection is unencrypted."""

    address: Address
    code: InviteCode | None = None

    def to_text(self) -> str:
        """Return the invite as a user types it: HOST:PORT/CODE, or HOST:PORT if it has no code."""
        return f"{self.address}/{self.code.to_text()}" if self.code else str(self.address)

    @classmethod
    def parse(cls, text: str) -> "Invite":
        """Parse HOST:PORT/CODE or a bare address, or raise InputError.

        The whole command line that the server printed is accepted too, as are spaces for hyphens.
        """
        text = text.strip().removeprefix("fedloom client").strip().strip("\"'")
        if "://" in text:
            raise InputError("The server's address is not a URL. Leave out the part up to '://'.")
        address, *code = re.split(r"[/\s]+", text.rstrip("/"), maxsplit=1)
        if not code and re.fullmatch(r"(\w{4}-){7}\w{4}", address):
            raise InputError("This is only the code. Put the address first: HOST:PORT/CODE.")
        return cls(Address.parse(address), InviteCode.parse(code[0]) if code else None)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:CHECKSUM_BYTES]
