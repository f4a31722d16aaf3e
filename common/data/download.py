"""Download the files of a built-in data set, and verify their checksums.

huggingface_hub does the transfer, with its retries, resuming and proxies. A file grows under a
hidden name, which lets a later process resume it, and gets its real name only once it is verified.

Two more obvious functions do not fit. `hf_hub_download` retries for over 20 seconds on a machine
that is offline, and starts again after a kill. torchvision's `download_url` has no timeout, does
not resume, and reports no progress to its caller.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from ..errors import FedloomError, InputError
from ..files import atomic_writer
from .catalog import ImageDatasetSpec, OnProgress, RemoteFile, Split

HUB_URL = "https://huggingface.co"
TIMEOUT = (4, 20)  # Seconds to connect, and then seconds to wait for the first answer.
MAX_RETRY_AFTER = 300  # A server that asks for a longer pause, in seconds, is not waited for.
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)


class DatasetUnreachableError(FedloomError):
    """The data set is not on the disk, and this machine cannot reach its download server."""


def has_downloads(dataset: ImageDatasetSpec, data_dir: Path) -> bool:
    """Return whether at least one file of the data set has been downloaded completely."""
    return any((data_dir / dataset.name / "download").glob("[!.]*"))


def download(
    dataset: ImageDatasetSpec, split: Split, data_dir: Path, on_progress: OnProgress
) -> None:
    """Download the missing files of a data set's training or test split.

    The caller must hold the file lock that keeps other processes from downloading the same split.
    """
    folder = data_dir / dataset.name / "download"
    folder.mkdir(parents=True, exist_ok=True)
    for file in dataset.files[split]:
        if not (folder / file.name).exists():
            _FileDownload(dataset, file, folder, on_progress).run()


class _FileDownload:
    """The download of one file, and the error messages that explain its failure."""

    def __init__(
        self, dataset: ImageDatasetSpec, file: RemoteFile, folder: Path, on_progress: OnProgress
    ) -> None:
        self.dataset = dataset
        self.file = file
        self.on_progress = on_progress
        self.path = folder / file.name
        self.partial_path = folder / f".{file.name}.part"
        self.is_on_hub = "{hub}" in dataset.url
        self.mirror = _hub_mirror() if self.is_on_hub else ""
        self.token = _hub_token() if self.is_on_hub else ""
        self.url = f"{dataset.url.format(hub=self.mirror or HUB_URL)}/{file.name}"
        self.is_online = False  # Whether the server has answered at least once.

    def run(self) -> None:
        """Download and verify the file, and move it into place."""
        is_resumed = self.partial_path.exists()
        try:
            with _hub_warnings_silenced():
                self._wait_for_server()
                is_intact = self._transfer()
                if is_resumed and not is_intact:  # An earlier process may have left bad bytes.
                    is_intact = self._transfer()
        except Exception as error:  # The HTTP library, and so its errors, depend on the version.
            if isinstance(error, OSError) and error.errno:  # The caller explains a full disk.
                raise
            raise self._explain(error) from error
        if not is_intact:
            raise FedloomError(self._message(f"its {self.file.algorithm} checksum is wrong"))
        with self.partial_path.open("rb") as source, atomic_writer(self.path) as destination:
            shutil.copyfileobj(source, destination)
        self.partial_path.unlink()

    @property
    def _headers(self) -> dict[str, str]:
        # A range counts the bytes as they are sent, so they must not be compressed on the way.
        headers = {"Accept-Encoding": "identity"}
        if self.token:  # The HTTP client drops this header on a redirect to another host or port.
            headers["Authorization"] = f"Bearer {self.token}"
        return headers

    def _wait_for_server(self) -> None:
        """Send a request for the file's headers, to fail at once if this machine is offline.

        The download itself would retry for a long time first.
        """
        from huggingface_hub.utils import hf_raise_for_status, http_backoff

        def ask(max_retries: int) -> Any:
            return http_backoff(
                "HEAD",
                self.url,
                headers=self._headers,
                timeout=TIMEOUT,
                follow_redirects=False,
                max_retries=max_retries,
                retry_on_exceptions=(),
                retry_on_status_codes=BUSY_STATUSES if max_retries else (),
            )

        try:
            response = ask(max_retries=0)
        except Exception as error:  # One more try is worthwhile only if the first cost no time.
            if "Timeout" in type(error).__name__:
                raise
            response = ask(max_retries=0)
        self.is_online = True
        if response.status_code == 401 and self.token:
            self.token = ""  # The data is public, so an expired token need not stop the download.
            self.on_progress("HF_TOKEN was refused; trying without it", 0, 0)
            response = ask(max_retries=0)
        retry_after = response.headers.get("Retry-After", "")
        pause = int(retry_after) if retry_after.isdecimal() else 0
        if response.status_code in BUSY_STATUSES and pause <= MAX_RETRY_AFTER:
            self.on_progress(f"Waiting, as the server answered {_status_line(response)}", 0, 0)
            time.sleep(pause)
            response = ask(max_retries=4)
        if response.is_error:
            hf_raise_for_status(response)

    def _transfer(self) -> bool:
        """Download the rest of a partial file. Return True if it is intact, or else delete it."""
        from huggingface_hub.file_download import http_get

        progress: Any = _ProgressAdapter(f"Downloading {self.file.name}", self.on_progress)
        with self.partial_path.open("ab") as file:
            try:
                http_get(
                    self.url,
                    file,
                    resume_size=file.tell(),
                    headers=self._headers,
                    tqdm_class=progress,
                )
            except Exception as error:
                if _status_code(error) != 416:  # 416 means that there are no further bytes.
                    raise
        digest = hashlib.new(self.file.algorithm, usedforsecurity=False)
        with self.partial_path.open("rb") as file:
            is_intact = hashlib.file_digest(file, lambda: digest).hexdigest() == self.file.digest
        if not is_intact:
            self.partial_path.unlink()
        return is_intact

    def _explain(self, error: Exception) -> FedloomError:
        """Turn the exception of a failed download into an error that tells the user the cause.

        The error's type matters. After a `DatasetUnreachableError`, and after no other, a caller
        may train on scikit-learn's small digits data set instead.
        """
        if status := _status_code(error):
            cause = f"the server answered {_status_line(vars(error)['response'])}"
            if status == 429 and self.is_on_hub and not self.token:
                advice = "Try again later, or set HF_TOKEN for a higher limit."
                return FedloomError(self._message(cause, advice))
            if status in BUSY_STATUSES:
                return FedloomError(self._message(cause, "Try again later."))
            if self.mirror:  # A mirror that lacks the file is a wrong setting, and not an outage.
                return FedloomError(self._message(cause))
            return DatasetUnreachableError(self._message(cause))

        error_name = type(error).__name__  # The error's text may quote a proxy's password.
        if self.is_online:
            cause = f"the connection broke ({error_name})"
            return FedloomError(self._message(cause, "Try again: what has arrived is kept."))
        proxy = _describe_proxy(self.url)
        if proxy and isinstance(error, ImportError):
            advice = "Run `pip install socksio`, or unset it."
            return InputError(self._message(f"{proxy} needs a further package", advice))
        if proxy and (isinstance(error, ValueError) or error_name == "InvalidURL"):
            return InputError(self._message(f"{proxy} has no valid address", "Correct it."))
        cause = f"the server cannot be reached ({error_name})"
        if "SSL" in str(error):
            cause = "the TLS connection failed (SSL_CERT_FILE names the certificates to trust)"
        if proxy:
            cause += f", through {proxy}"
        return DatasetUnreachableError(self._message(cause))

    def _message(self, cause: str, advice: str = "") -> str:
        host = urlsplit(self.url).netloc.rpartition("@")[2]
        if self.mirror and not advice:
            advice = f"Check HF_ENDPOINT, which names {host}."
        advice = f"{advice} Or name" if advice else "Name"
        advice += " a copy with --data-dir"
        if self.is_on_hub:
            advice += f", or {'another' if self.mirror else 'a'} mirror of the Hub in HF_ENDPOINT"
        return (
            f"{self.dataset.name} is not in {self.path.parents[2]}, and downloading "
            f"{self.file.name} from {host} failed: {cause}. {advice}."
        )


class _ProgressAdapter:
    """Acts as huggingface_hub's tqdm progress bar, and passes the progress to a callback."""

    def __init__(self, description: str, on_progress: OnProgress) -> None:
        self._description = description
        self._on_progress = on_progress
        self._done = 0
        self._total = 0

    def __call__(self, *, initial: int, total: int | None, **_: object) -> Self:
        self._total = total or 0
        self.update(initial)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, num_bytes: int) -> None:
        """Report that this many more bytes have arrived."""
        self._done += num_bytes
        self._on_progress(self._description, self._done, self._total)


@contextmanager
def _hub_warnings_silenced() -> Iterator[None]:
    """Hide huggingface_hub's warnings about retries, which quote the URL with any password."""
    from huggingface_hub.utils import logging as hub_logging

    level = hub_logging.get_verbosity()
    hub_logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        hub_logging.set_verbosity(level)


def _status_code(error: Exception) -> int:
    """Return the status of an HTTP error, or 0 for any other failure."""
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _status_line(response: Any) -> str:
    return f"{response.status_code} {response.reason_phrase}".strip()


def _describe_proxy(url: str) -> str:
    """Return a phrase such as "the proxy in HTTPS_PROXY", or "" if the URL needs no proxy.

    The proxy's address is left out, because it may hold a password.
    """
    from urllib.request import getproxies

    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    if not proxy:
        return ""
    kind = "SOCKS proxy" if proxy.lower().startswith("socks") else "proxy"
    variables = sorted(
        name for name, value in os.environ.items() if value == proxy and "_PROXY" in name.upper()
    )
    return f"the {kind} in {' and '.join(variables) or 'the settings of the system'}"


def _hub_mirror() -> str:
    """Return the address of the Hugging Face mirror in HF_ENDPOINT, or "" if it is not set."""
    mirror = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/")
    if not mirror:
        return ""
    with suppress(ValueError):  # urlsplit raises it for a port that is not a number.
        address = urlsplit(mirror)
        has_host = address.hostname and " " not in address.hostname
        if address.scheme in ("http", "https") and has_host and address.port != 0:
            return mirror
    raise InputError(
        f"HF_ENDPOINT is {mirror.rpartition('@')[2]!r}, and should be an address such as "
        f"{HUB_URL}. Correct it, or unset it."
    )


def _hub_token() -> str:
    """Return the Hugging Face access token in HF_TOKEN, or "" if it is not set."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("HF_TOKEN has a character that no token has. Correct it, or unset it.")
    return token
