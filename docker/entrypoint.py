"""Run a command in a Compose container as the user who owns the checkout.

A bind mount keeps numeric owners, and Compose cannot look up the host user's id. So the container
starts as root, reads the id off the mounted checkout, which is its working directory, and gives up
root for good before the command starts. Docker Desktop and rootless Docker show the host's user as
root, so there the id stays 0.
"""

import os
import re
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path

DOCKERS_DNS = "127.0.0.11", 53


def compose_name(address: str, dns: tuple[str, int] = DOCKERS_DNS) -> str:
    """What Compose calls the container at `address`, such as client-2. Empty if that is unknown.

    Only Docker's DNS tells. The system's resolver would answer from /etc/hosts, with the id.
    """
    labels = [*reversed(address.split(".")), "in-addr", "arpa", ""]
    question = b"".join(bytes([len(label)]) + label.encode() for label in labels)
    header, pointer_record = bytes.fromhex("000101000001000000000000"), bytes.fromhex("000c0001")
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.settimeout(2)
        connection.connect(dns)
        connection.send(header + question + pointer_record)
        reply = connection.recv(512)
    # The answer's name, its type, class and lifetime, and its length come before the first label.
    answer = reply[len(header + question + pointer_record) :].partition(pointer_record)[2][6:]
    found = re.search(rb"client-\d+$", answer[1 : 1 + answer[0]] if answer else b"")
    return found[0].decode() if found else ""


def main() -> None:
    if os.getuid() == 0:
        owner, runs = Path.cwd().stat(), Path("runs")
        uid, gid = owner.st_uid, owner.st_gid
        if os.access(runs, os.W_OK):  # Only the server mounts it so.
            os.chown(runs, uid, gid)  # If the folder was missing, Docker has just made it, as root.
            runs.chmod(stat.S_IMODE(runs.stat().st_mode) & ~stat.S_IWOTH)
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
    if sys.argv[1:3] == ["fedloom", "client"] and not os.environ.get("FEDLOOM_NAME"):
        with suppress(OSError):
            os.environ["FEDLOOM_NAME"] = compose_name(socket.gethostbyname(socket.gethostname()))
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
