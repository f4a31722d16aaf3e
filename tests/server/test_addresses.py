"""Which address an invite names first, and the advice for a port, as on other systems."""

import errno
import socket
from types import SimpleNamespace

import psutil
import pytest

from fedloom.common.errors import InputError
from fedloom.common.settings import ListenSettings
from fedloom.server.lan_addresses import lan_hosts
from fedloom.server.transport.listener import check_address

REAL = "3c:22:fb:00:00:01"


@pytest.mark.parametrize(
    ("lan", "other"),
    [
        (("wlp2s0", "192.168.1.20", REAL), ("tailscale0", "100.101.1.2", REAL)),
        (("Wi-Fi", "192.168.1.20", REAL), ("Tailscale", "100.101.1.2", REAL)),
        (("Wi-Fi", "192.168.1.20", REAL), ("Renamed", "100.101.1.2", REAL)),
        (("en0", "100.90.1.20", REAL), ("utun4", "100.101.1.2", REAL)),
        (("Wi-Fi", "192.168.88.20", REAL), ("VMware Network Adapter VMnet8", "192.168.2.1", REAL)),
        (("Ethernet", "192.168.88.20", REAL), ("Ethernet 2", "192.168.56.1", "0A-00-27-00-00-0B")),
        (("ens160", "192.168.1.20", "00:50:56:9a:00:01"), ("docker0", "172.17.0.1", REAL)),
        (("br0", "192.168.1.20", REAL), ("wg0", "10.0.0.2", REAL)),
        (("vEthernet (LAN)", "192.168.1.20", REAL), ("vEthernet (WSL)", "172.20.0.1", REAL)),
        (("Wi-Fi", "192.168.1.20", REAL), ("vEthernet (Lab)", "172.20.0.1", REAL)),
        (("Wi-Fi", "192.168.1.20", REAL), ("Ethernet", "169.254.3.4", REAL)),
    ],
)
def test_the_lans_address_comes_first(monkeypatch, lan, other):
    adapters = {
        name: [
            SimpleNamespace(family=socket.AF_INET, address=ip),
            SimpleNamespace(family=psutil.AF_LINK, address=mac),
        ]
        for name, ip, mac in (("lo", "127.0.0.1", ""), ("down", "10.0.0.1", REAL), other, lan)
    }
    stats = {name: SimpleNamespace(isup=name != "down") for name in adapters}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: adapters)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
    assert lan_hosts() == [lan[1], other[1]]


@pytest.mark.parametrize(
    ("port", "winerror", "advice"),
    [(50051, 10013, "reserved port 50051.*Hyper-V.*--port"), (80, None, "--port from 1024")],
)
def test_a_forbidden_port_is_not_blamed_on_the_host(monkeypatch, port, winerror, advice):
    def bind(self, where):
        error = PermissionError(errno.EACCES, "Permission denied")
        error.winerror = winerror
        raise error

    monkeypatch.setattr(socket.socket, "bind", bind)
    with pytest.raises(InputError, match=advice):
        check_address(ListenSettings(port=port))
