"""Find the addresses at which other machines can reach this one."""

import ipaddress
import re
import socket

import psutil

# The names that Linux, macOS and Windows give to adapters for containers, virtual machines or VPNs.
VIRTUAL_ADAPTER_NAMES = re.compile(
    r"^(br-|bridge|veth(?!ernet)|virbr|vmnet|vbox|vnic|lx[cd]br|podman|cni|flannel|u?tun|tap|wg|zt)"
    r"|docker|tailscale|vmware|virtualbox|zerotier|wireguard|hamachi|vpn|wsl|default switch",
    re.IGNORECASE,
)
# Windows may call a virtual adapter just "Ethernet 2". These prefixes mark the host's adapters of
# VirtualBox and VMware. A guest's adapter is not listed, because it is the guest's way to the LAN.
VIRTUAL_MAC_PREFIXES = ("0a:00:27", "00:50:56:c0")
CGNAT_RANGE = ipaddress.ip_network("100.64.0.0/10")  # RFC 6598; Tailscale uses these addresses


def lan_hosts() -> list[str]:
    """Return this machine's IPv4 addresses, starting with the one that a LAN most likely reaches.

    Addresses of virtual adapters come last, and self-assigned (link-local) ones just before them.
    """
    active = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    ranked = []
    for interface, addresses in psutil.net_if_addrs().items():
        macs = [each.address for each in addresses if each.family == psutil.AF_LINK]
        for address in addresses:
            if interface not in active or address.family != socket.AF_INET:
                continue
            if not (ip := ipaddress.ip_address(address.address)).is_loopback:
                # Neither sign is certain: some LANs use the CGNAT range too, and Hyper-V's external
                # switch, a vEthernet adapter, carries the real LAN.
                may_be_virtual = ip in CGNAT_RANGE or interface.startswith("vEthernet")
                rank = _is_virtual(interface, macs), ip.is_link_local, may_be_virtual
                ranked.append((rank, str(ip)))
    return [host for _, host in sorted(ranked)]


def _is_virtual(interface: str, macs: list[str]) -> bool:
    """Return whether a network adapter's name or MAC address shows that it is virtual."""
    by_mac = any(mac.lower().replace("-", ":").startswith(VIRTUAL_MAC_PREFIXES) for mac in macs)
    return by_mac or bool(VIRTUAL_ADAPTER_NAMES.search(interface))
