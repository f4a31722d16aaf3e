"""Downloads from a mock on loopback, which follows a script of faults."""

import dataclasses
import hashlib
import http.server
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import urllib3.util.retry

from fedloom.common.data.catalog import DATASETS, Remote
from fedloom.common.data.download import Unreachable, download
from fedloom.common.errors import FedloomError, InputError
from support import free_port

CONTENT, BLOCK = np.random.RandomState(0).bytes(10 << 16), 1 << 16
FILES = {"train": (Remote("file", "sha256", hashlib.sha256(CONTENT).hexdigest()),)}


class Scripted(http.server.BaseHTTPRequestHandler):
    """A step is a status with headers, "cut" after a block, "drop" at once, or "no ranges"."""

    def do_GET(self):
        self.server.seen.append(self.headers)
        step = self.server.script.pop(0) if self.server.script else None
        start = 0 if step == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        if step == "drop":
            return
        if isinstance(step, tuple) or start >= len(CONTENT):
            (status, headers), body = step or (416, {}), b""
        else:
            status, headers, body = 206 if start else 200, {}, CONTENT[start:]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:BLOCK] if step == "cut" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.seen = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=lambda: 0)
    monkeypatch.setattr(urllib3.util.retry, "time", clock)
    return slept


@pytest.fixture
def fetch(tmp_path):
    def fetch(source="{hub}"):
        dataset, steps = dataclasses.replace(DATASETS["cifar10"], source=source, files=FILES), []
        download(dataset, "train", tmp_path, lambda step, *_: steps.append(step))
        [file] = (tmp_path / "cifar10/download").iterdir()
        assert file.read_bytes() == CONTENT
        return steps

    return fetch


def test_a_busy_server_is_given_the_pause_that_it_asks_for(hub, fetch, pauses):
    asked = "7", "Thu, 01 Jan 1970 00:01:00 GMT", "soon"
    hub.script = [*((429, {"Retry-After": text}) for text in asked), (503, {})]
    assert "Waiting 7 s, as the server answered 429 Too Many Requests" in fetch()
    assert pauses == [7, 60, 4, 8]


@pytest.mark.parametrize(("headers", "tries"), [({}, 6), ({"Retry-After": 3600}, 1)])
def test_a_lasting_429_says_to_wait_and_is_not_being_offline(hub, fetch, headers, tries):
    hub.script = [(429, headers)] * 9
    with pytest.raises(FedloomError, match=r"429 .* Try again later, or set HF_TOKEN") as caught:
        fetch()
    assert not isinstance(caught.value, Unreachable) and len(hub.seen) == tries


def test_run_does_not_turn_to_digits_after_a_429(hub, fedloom):
    hub.script = [(429, {"Retry-After": 3600})]
    output = fedloom.start("run --clients 1 --cache-dir empty").wait(1)
    assert "429" in output and "digits" not in output


def test_a_transfer_that_keeps_breaking_goes_on_from_where_it_broke(hub, fetch):
    hub.script = ["drop", *["cut"] * 8]
    fetch()
    assert [seen["Range"] for seen in hub.seen[2:]] == [f"bytes={n * BLOCK}-" for n in range(1, 9)]


def test_the_next_process_asks_only_for_the_rest(hub, fetch):
    hub.script = ["cut", *["drop"] * 5]
    with pytest.raises(FedloomError, match=r"connection broke.* what has arrived is kept"):
        fetch()
    fetch()
    assert len(hub.seen) == 7 and hub.seen[-1]["Range"] == f"bytes={BLOCK}-"


@pytest.mark.parametrize(
    ("left", "script", "tries"),
    [(CONTENT, [], 1), (b"junk", [], 2), (CONTENT + b"!", [], 2), (CONTENT[:9], ["no ranges"], 1)],
    ids=["whole", "junk", "too long", "no ranges"],
)
def test_whatever_was_left_behind_the_file_ends_right(hub, fetch, tmp_path, left, script, tries):
    (folder := tmp_path / "cifar10/download").mkdir(parents=True)
    (folder / ".file.part").write_bytes(left)
    hub.script = list(script)
    fetch()
    assert len(hub.seen) == tries


def test_the_token_goes_to_the_hub_and_nowhere_else(hub, fetch, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_mock\n")
    with serving() as other:
        hub.script = [(302, {"Location": f"{other.url}/file"})]
        fetch()
        (tmp_path / "cifar10/download/file").unlink()
        fetch(other.url)
    assert [seen["Authorization"] for seen in hub.seen + other.seen] == [
        *("Bearer hf_mock", None, None)
    ]


def test_a_refused_token_is_dropped_and_a_malformed_one_is_named(hub, fetch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a\nb")
    with pytest.raises(InputError, match="HF_TOKEN has a character"):
        fetch()
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    hub.script = [(401, {})]
    assert "HF_TOKEN was refused" in fetch()[0]
    assert hub.seen[1]["Authorization"] is None


def test_being_offline_fails_with_no_pause(fetch, pauses):
    with pytest.raises(
        Unreachable, match=r"cannot be reached.* Check HF_ENDPOINT, which names 127"
    ):
        fetch()
    assert not pauses


def test_a_first_connection_that_times_out_is_not_tried_again(fetch, monkeypatch):
    def time_out(url, **_):
        tried.append(url)
        raise requests.ConnectTimeout

    tried = []
    monkeypatch.setattr(requests, "get", time_out)
    with pytest.raises(Unreachable):
        fetch()
    assert len(tried) == 1


@pytest.mark.parametrize("endpoint", ["127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x"])
def test_an_endpoint_that_is_no_address_is_named(fetch, monkeypatch, endpoint):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    with pytest.raises(InputError, match=f"HF_ENDPOINT is '{endpoint}'"):
        fetch()


def test_an_endpoint_that_lacks_the_file_is_named(hub, fetch):
    hub.script = [(404, {})]
    with pytest.raises(FedloomError, match=r"404 Not Found\. Check HF_ENDPOINT") as caught:
        fetch()
    assert not isinstance(caught.value, Unreachable) and len(hub.seen) == 1


@pytest.mark.parametrize(
    ("scheme", "error", "message"),
    [
        ("socks5h", InputError, r"SOCKS proxy in ALL_PROXY .*requests\[socks\]"),
        ("http", Unreachable, "through the proxy in ALL_PROXY"),
    ],
)
def test_a_proxy_is_named_without_its_password(hub, fetch, monkeypatch, scheme, error, message):
    if scheme != "http" and "socks" in sys.modules:
        pytest.skip("PySocks is installed")
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:{free_port()}")
    with pytest.raises(error, match=message) as caught:
        fetch()
    assert "secret" not in str(caught.value)
