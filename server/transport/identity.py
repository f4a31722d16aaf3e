"""This machine's certificate and token, and the addresses at which others can reach it."""

import ipaddress
import json
import re
import secrets
import socket
import ssl
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import filelock
import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ...common.errors import InputError
from ...common.files import read_small, replace
from ...common.invite import CERTIFICATE_NAME, TOKEN_BYTES, Code, fingerprint

# Adapters to containers, virtual machines or a VPN, as Linux, macOS and Windows name them.
VIRTUAL_NAMES = re.compile(
    r"^(br-|bridge|veth(?!ernet)|virbr|vmnet|vbox|vnic|lx[cd]br|podman|cni|flannel|u?tun|tap|wg|zt)"
    r"|docker|tailscale|vmware|virtualbox|zerotier|wireguard|hamachi|vpn|wsl|default switch",
    re.IGNORECASE,
)
# Windows may call one just "Ethernet 2". These are the host's side of VirtualBox and VMware, and
# not a guest's, whose adapter is its only way to the LAN.
VIRTUAL_MACS = ("0a:00:27", "00:50:56:c0")
SHARED_RANGE = ipaddress.ip_network("100.64.0.0/10")  # RFC 6598, where Tailscale's addresses lie


@dataclass(frozen=True)
class Identity:
    certificate: str
    key: str = field(repr=False)
    token: str = field(repr=False)

    @property
    def code(self) -> Code:
        der = ssl.PEM_cert_to_DER_cert(self.certificate)
        return Code(fingerprint(der), bytes.fromhex(self.token))


def load_identity(state_dir: Path, renew: bool) -> Identity:
    path = state_dir / "identity.json"
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(state_dir / "identity.lock"):
            if renew or not path.exists():
                replace(path, json.dumps(asdict(_create())).encode(), 0o600)
            identity = Identity(**json.loads(read_small(path)))
        public = serialization.load_pem_private_key(identity.key.encode(), None).public_key()
        certificate = x509.load_pem_x509_certificate(identity.certificate.encode())
        if certificate.public_key() != public or len(identity.code.token) != TOKEN_BYTES:
            raise ValueError("the parts do not belong together")
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror}. Set --state-dir.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Replace it with --new-invite.") from error
    return identity


def _create() -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())  # gRPC's TLS does not take Ed25519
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
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Identity(
        certificate=certificate.public_bytes(pem).decode(),
        key=key.private_bytes(pem, pkcs8, serialization.NoEncryption()).decode(),
        token=secrets.token_hex(TOKEN_BYTES),
    )


def lan_hosts() -> list[str]:
    """This machine's IPv4 addresses, the likeliest first: virtual and self-assigned ones last."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = []
    for interface, addresses in psutil.net_if_addrs().items():
        macs = [each.address for each in addresses if each.family == psutil.AF_LINK]
        for address in addresses:
            if interface not in up or address.family != socket.AF_INET:
                continue
            if not (ip := ipaddress.ip_address(address.address)).is_loopback:
                # Some LANs use that range too, and Hyper-V's external switch carries the real one.
                doubtful = ip in SHARED_RANGE or interface.startswith("vEthernet")
                found.append((_is_virtual(interface, macs), ip.is_link_local, doubtful, str(ip)))
    return [host for *_, host in sorted(found)]


def _is_virtual(interface: str, macs: list[str]) -> bool:
    by_mac = any(mac.lower().replace("-", ":").startswith(VIRTUAL_MACS) for mac in macs)
    return by_mac or bool(VIRTUAL_NAMES.search(interface))
