"""Downloading a split's files, which appear under their names only whole and verified.

What has arrived stays in a hidden file, and the next attempt asks only for the rest. urllib3's
`Retry` counts the attempts and times the pauses. It is called from here and not mounted on the
session, where it would neither see a transfer break halfway nor let us say why nothing moves.
"""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..errors import FedloomError, InputError
from ..files import replacing
from ..text import duration
from .catalog import Dataset, OnProgress, Remote, Split

if TYPE_CHECKING:
    from requests import PreparedRequest, RequestException, Response

HUB = "https://huggingface.co"
TIMEOUT = (4, 20)  # seconds to connect, and seconds of silence afterwards
RETRIES = 5  # in a row that bring nothing new
BACKOFF = 1.0  # Without a Retry-After, the pauses are 0, 2, 4, 8 and 16 times this, in seconds.
LONGEST_PAUSE = 300
BUSY = (408, 429, 500, 502, 503, 504)


class Unreachable(FedloomError):
    """The data set is not on disk, and its source is out of this machine's reach."""


def has_downloads(dataset: Dataset, data_dir: Path) -> bool:
    return any((data_dir / dataset.name / "download").glob("[!.]*"))


def download(dataset: Dataset, split: Split, data_dir: Path, on_progress: OnProgress) -> None:
    """The caller holds the lock on this split."""
    folder = data_dir / dataset.name / "download"
    folder.mkdir(parents=True, exist_ok=True)
    for remote in dataset.files[split]:
        if not (folder / remote.name).exists():
            _Download(dataset, remote, folder, on_progress).run()


class _Download:
    def __init__(
        self, dataset: Dataset, remote: Remote, folder: Path, on_progress: OnProgress
    ) -> None:
        self.dataset, self.remote, self.on_progress = dataset, remote, on_progress
        self.target, self.part = folder / remote.name, folder / f".{remote.name}.part"
        on_hub = "{hub}" in dataset.source
        self.mirror = _mirror() if on_hub else ""
        self.token = _token() if on_hub else ""
        self.url = f"{dataset.source.format(hub=self.mirror or HUB)}/{remote.name}"
        self.answered = False  # whether the server has, so that we know this machine is online
        self.total = 0

    @property
    def done(self) -> int:
        return self.part.stat().st_size if self.part.exists() else 0

    def run(self) -> None:
        resumed = self.done > 0
        self._complete()
        if resumed and not self._is_intact():  # The fault may lie in what an earlier process left.
            self.part.unlink()
            self._complete()
        if not self._is_intact():
            self.part.unlink()
            raise FedloomError(self._message(f"its {self.remote.algorithm} checksum is wrong"))
        with self.part.open("rb") as whole, replacing(self.target) as file:
            shutil.copyfileobj(whole, file)
        self.part.unlink()

    def _is_intact(self) -> bool:
        digest = hashlib.new(self.remote.algorithm, usedforsecurity=False)
        with self.part.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.remote.digest

    def _complete(self) -> None:
        import requests
        from urllib3.exceptions import InvalidHeader, MaxRetryError
        from urllib3.util import Retry

        retry = fresh = Retry(RETRIES, backoff_factor=BACKOFF)
        furthest = self.done
        while True:
            try:
                return self._attempt()
            except requests.RequestException as error:
                if self.done > furthest:
                    retry, furthest = fresh, self.done
                if not self._may_pass(error, first=not retry.history):
                    raise self._failure(error) from error
                try:
                    retry = retry.increment("GET", self.url)
                except MaxRetryError:
                    raise self._failure(error) from error
                answer = None if error.response is None else error.response.raw
                try:
                    asked = retry.get_retry_after(answer) if answer else None
                except InvalidHeader:
                    answer = asked = None
                if asked and asked > LONGEST_PAUSE:
                    pause = f", and asks for a pause of {duration(asked)} or more"
                    raise self._failure(error, pause) from error
                if seconds := asked or retry.get_backoff_time():
                    step = f"Waiting {duration(seconds)}, as {self._cause(error)}"
                    self.on_progress(step, self.done, self.total)
                retry.sleep(answer)

    def _attempt(self) -> None:
        import requests

        done = self.done
        # A range counts the bytes as they are sent, so those must not be compressed on the way.
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
        auth = self._authorise if self.token else None
        with requests.get(
            self.url, headers=headers, auth=auth, stream=True, timeout=TIMEOUT
        ) as response:
            self.answered = True
            if response.status_code == 401 and self.token:
                self.token = ""  # The data is public, so an expired token need not stop it.
                self.on_progress("HF_TOKEN was refused; trying without it", done, self.total)
                return self._attempt()
            if response.status_code == 416 and done:  # There is nothing beyond what we have.
                return None
            response.raise_for_status()
            return self._receive(response, done if response.status_code == 206 else 0)

    def _authorise(self, request: "PreparedRequest") -> "PreparedRequest":
        """requests takes this header off again when it is redirected to another host or port."""
        request.headers["Authorization"] = f"Bearer {self.token}"
        return request

    def _receive(self, response: "Response", done: int) -> None:
        length = response.headers.get("content-length", "")
        self.total = done + int(length) if length.isdecimal() else 0
        with self.part.open("ab" if done else "wb") as file:
            for block in response.iter_content(1 << 16):
                done += file.write(block)
                self.on_progress(f"Downloading {self.remote.name}", done, self.total)

    def _may_pass(self, error: "RequestException", first: bool) -> bool:
        from requests import exceptions

        if isinstance(error, exceptions.HTTPError):
            return _status(error) in BUSY
        if isinstance(error, ValueError | exceptions.TooManyRedirects):  # a malformed address
            return False
        # A machine that is offline gets one more try, and only if the first cost no time.
        return self.answered or (first and not isinstance(error, exceptions.Timeout))

    def _cause(self, error: "RequestException") -> str:
        from requests import exceptions

        if status := _status(error):
            return f"the server answered {status} {getattr(error.response, 'reason', '')}".strip()
        if isinstance(error, exceptions.SSLError):
            return "the TLS connection failed (REQUESTS_CA_BUNDLE names certificates to trust)"
        if isinstance(error, exceptions.TooManyRedirects):
            return "the server redirects without end"
        cause = "the connection broke" if self.answered else "the server cannot be reached"
        return f"{cause} ({type(error).__name__})"  # Its text may quote a proxy's password.

    def _failure(self, error: "RequestException", more: str = "") -> FedloomError:
        from requests import exceptions, utils

        cause, status = self._cause(error) + more, _status(error)
        proxy = utils.select_proxy(self.url, utils.get_environ_proxies(self.url)) or ""
        kind = "SOCKS proxy" if proxy.lower().startswith("socks") else "proxy"
        names = sorted(n for n, v in os.environ.items() if v == proxy and "_PROXY" in n.upper())
        route = f"the {kind} in {' and '.join(names) or 'the settings of the system'}"
        if proxy and isinstance(error, exceptions.InvalidSchema) and kind == "SOCKS proxy":
            cure = 'Run `pip install "requests[socks]"`, or unset it.'
            return InputError(self._message(f"{route} needs a further package", cure))
        if proxy and isinstance(error, ValueError):
            return InputError(self._message(f"{route} has no valid address", "Correct it."))
        if status == 429:
            can_sign_in = "{hub}" in self.dataset.source and not self.token
            cure = "Try again later" + ", or set HF_TOKEN for a higher limit" * can_sign_in
            return FedloomError(self._message(cause, f"{cure}."))
        if status in BUSY or (self.answered and not status):
            return FedloomError(self._message(cause, "Try again: what has arrived is kept."))
        if proxy and not self.answered:
            cause += f", through {route}"
        # A mirror that answers and lacks the file is a mistake to mend, and no network's fault.
        return (FedloomError if self.mirror and status else Unreachable)(self._message(cause))

    def _message(self, cause: str, cure: str = "") -> str:
        host = urlsplit(self.url).netloc.rpartition("@")[2]
        if self.mirror and not cure:
            cure = f"Check HF_ENDPOINT, which names {host}."
        other_way = "Name a copy with --data-dir" if not cure else "Or name a copy with --data-dir"
        if "{hub}" in self.dataset.source:
            other_way += (
                f", or {'another' if self.mirror else 'a'} mirror of the Hub in HF_ENDPOINT"
            )
        return (
            f"{self.dataset.name} is not in {self.target.parents[2]}, and downloading "
            f"{self.remote.name} from {host} failed: {cause}. {f'{cure} {other_way}'.strip()}."
        )


def _status(error: "RequestException") -> int:
    """The status of an HTTP error, and 0 for any other failure."""
    response = error.response
    return 0 if response is None or response.ok else response.status_code


def _mirror() -> str:
    from urllib3.util import parse_url

    if not (mirror := os.environ.get("HF_ENDPOINT", "").strip().rstrip("/")):
        return ""
    try:
        address = parse_url(mirror)
        if address.scheme in ("http", "https") and address.host and " " not in address.host:
            return mirror
    except ValueError:
        pass
    raise InputError(
        f"HF_ENDPOINT is {mirror.rpartition('@')[2]!r}, and should be an address such as {HUB}. "
        "Correct it, or unset it."
    )


def _token() -> str:
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("HF_TOKEN has a character that no token has. Correct it, or unset it.")
    return token
