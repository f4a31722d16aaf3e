"""Downloads from a mock on loopback, which follows a script of faults."""

import dataclasses
import hashlib
import http.server
import importlib.util
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import close_session, constants, file_download
from huggingface_hub.utils import _http

from fedloom.common.data import download as download_module
from fedloom.common.data.catalog import DATASETS, RemoteFile
from fedloom.common.data.download import DatasetUnreachableError, download
from fedloom.common.errors import FedloomError, InputError
from support import free_port

CONTENT, BLOCK = np.random.RandomState(0).bytes(10 << 16), 1 << 16
FILES = {"train": (RemoteFile("file", "sha256", hashlib.sha256(CONTENT).hexdigest()),)}


class Scripted(http.server.BaseHTTPRequestHandler):
    """Answers each HEAD from `server.head_script`, and each GET from `server.script`.

    A step is a status with headers, "cut" after a block, "drop" at once, or "no ranges".
    """

    def do_HEAD(self):
        self.server.heads.append(self.headers)
        step = self.server.head_script.pop(0) if self.server.head_script else (200, {})
        if step != "drop":
            self.respond(*step)

    def respond(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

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
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(CONTENT) - 1}/{len(CONTENT)}"
        self.respond(status, headers | {"Content-Length": len(body)})
        self.wfile.write(body[:BLOCK] if step == "cut" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.seen, server.head_script, server.heads = [], [], [], []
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
    for module in download_module, file_download, _http:
        monkeypatch.setattr(module, "time", clock)
    return slept


@pytest.fixture(autouse=True)
def hub_client(monkeypatch):
    """Write in small blocks, and use a new HTTP client, which reads the proxy variables again."""
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", BLOCK)
    close_session()
    yield
    close_session()


@pytest.fixture
def fetch(tmp_path):
    def fetch(url="{hub}"):
        dataset, steps = dataclasses.replace(DATASETS["cifar10"], url=url, files=FILES), []
        download(dataset, "train", tmp_path, lambda step, *_: steps.append(step))
        [file] = (tmp_path / "cifar10/download").iterdir()
        assert file.read_bytes() == CONTENT
        return steps

    return fetch


def test_a_busy_server_is_given_the_pause_that_it_asks_for(hub, fetch, pauses):
    asked = "7", "60", "soon"
    hub.head_script = [*((429, {"Retry-After": text}) for text in asked), (503, {})]
    assert "Waiting, as the server answered 429 Too Many Requests" in fetch()
    assert pauses == [7, 61, 2, 4]  # huggingface_hub adds a second to what it is asked for.


def test_progress_counts_the_bytes_that_an_earlier_process_left(hub, tmp_path):
    (folder := tmp_path / "cifar10/download").mkdir(parents=True)
    (folder / ".file.part").write_bytes(CONTENT[: 8 * BLOCK])
    dataset = dataclasses.replace(DATASETS["cifar10"], files=FILES)
    reports = []
    download(dataset, "train", tmp_path, lambda *report: reports.append(report))
    assert [report[:2] for report in reports] == [
        ("Downloading file", blocks * BLOCK) for blocks in (8, 9, 10)
    ]
    assert reports[-1][2] == len(CONTENT)


@pytest.mark.parametrize(("headers", "tries"), [({}, 6), ({"Retry-After": 3600}, 1)])
def test_a_lasting_429_says_to_wait_and_is_not_being_offline(hub, fetch, headers, tries):
    hub.head_script = [(429, headers)] * 9
    with pytest.raises(FedloomError, match=r"429 .* Try again later, or set HF_TOKEN") as caught:
        fetch()
    assert not isinstance(caught.value, DatasetUnreachableError) and len(hub.heads) == tries


def test_run_does_not_turn_to_digits_after_a_429(hub, fedloom):
    hub.head_script = [(429, {"Retry-After": 3600})]
    output = fedloom.start("run --clients 1 --cache-dir empty").wait(1)
    assert "429" in output and "digits" not in output


def test_a_transfer_that_keeps_breaking_goes_on_from_where_it_broke(hub, fetch):
    hub.head_script = ["drop"]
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
    hub.head_script = [(401, {})]
    assert "HF_TOKEN was refused" in fetch()[0]
    assert [seen["Authorization"] for seen in hub.heads + hub.seen] == [
        *("Bearer hf_expired", None, None)
    ]


def test_being_offline_fails_with_no_pause(fetch, pauses):
    with pytest.raises(
        DatasetUnreachableError, match=r"cannot be reached.* Check HF_ENDPOINT, which names 127"
    ):
        fetch()
    assert not pauses


def test_a_first_connection_that_times_out_is_not_tried_again(fetch, monkeypatch):
    def time_out(address, *_, **__):
        tried.append(address)
        raise TimeoutError

    tried = []
    monkeypatch.setattr("socket.create_connection", time_out)
    with pytest.raises(DatasetUnreachableError):
        fetch()
    assert len(tried) == 1


@pytest.mark.parametrize("endpoint", ["127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x"])
def test_an_endpoint_that_is_no_address_is_named(fetch, monkeypatch, endpoint):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    with pytest.raises(InputError, match=f"HF_ENDPOINT is '{endpoint}'"):
        fetch()


def test_an_endpoint_that_lacks_the_file_is_named(hub, fetch):
    hub.head_script = [(404, {})]
    with pytest.raises(FedloomError, match=r"404 Not Found\. Check HF_ENDPOINT") as caught:
        fetch()
    assert not isinstance(caught.value, DatasetUnreachableError) and len(hub.heads) == 1


@pytest.mark.parametrize(
    ("scheme", "error", "message"),
    [
        ("socks5h", InputError, r"SOCKS proxy in ALL_PROXY .*pip install socksio"),
        ("http", DatasetUnreachableError, "through the proxy in ALL_PROXY"),
    ],
)
def test_a_proxy_is_named_without_its_password(hub, fetch, monkeypatch, scheme, error, message):
    if scheme != "http" and importlib.util.find_spec("socksio"):
        pytest.skip("socksio is installed")
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:{free_port()}")
    with pytest.raises(error, match=message) as caught:
        fetch()
    assert "secret" not in str(caught.value)
