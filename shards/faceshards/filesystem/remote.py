"""Files on an HTTP server or in object storage, read through fsspec."""

import os
import threading
import time
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import urlsplit

from faceshards.errors import UserError, describe_error
from faceshards.filesystem import retry

URL_PREFIXES = ("http://", "https://", "s3://", "gs://")
SOCKET_TIMEOUT_SECONDS = 30.0
"""The longest wait for a connection or for the next bytes of a response."""
MAX_CONNECTIONS = 16
FAIL_FAST_SECONDS = 5.0
"""Reads that start this soon after a final failure repeat it, so that queued ones do not each wait out the retries."""


def is_url(location: object) -> bool:
    return str(location).lower().startswith(URL_PREFIXES)


def create_filesystem(scheme: str) -> Any:
    """Return fsspec's filesystem for `scheme`, with its own retries off where it allows that."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=SOCKET_TIMEOUT_SECONDS, sock_read=SOCKET_TIMEOUT_SECONDS)
    if scheme in ("http", "https"):
        return fsspec.filesystem(scheme, retries=0, client_kwargs={"timeout": timeout, "trust_env": True})
    try:
        if scheme == "gs":
            return fsspec.filesystem(scheme, requests_timeout=timeout)
        config = {
            "connect_timeout": SOCKET_TIMEOUT_SECONDS,
            "read_timeout": SOCKET_TIMEOUT_SECONDS,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": MAX_CONNECTIONS,
        }
        filesystem = fsspec.filesystem(scheme, config_kwargs=config)
    except ImportError as error:
        raise UserError(
            f"{scheme}:// is unavailable ({describe_error(error)}); install supcon-mpl's {scheme} extra"
        ) from error
    filesystem.retries = 1  # s3fs counts attempts
    return filesystem


class RemoteDirectory:
    """Thread-safe. If the server ignores `Range`, each file is downloaded once to a temporary file."""

    def __init__(self, url: str, probe_name: str) -> None:
        """`probe_name` is a small file in the directory, used to test whether the server honors `Range`."""
        parts = urlsplit(url)
        if parts.password or parts.query:
            raise UserError(
                f"the URL of the shards on {parts.hostname} has a password or a query, which would be saved with "
                "the run; remove it, and put HTTP credentials in ~/.netrc"
            )
        self._url, self._filesystem = parts.geturl(), create_filesystem(parts.scheme)
        self._probe_name = probe_name
        self._local_copies: dict[str, IO[bytes]] = {}
        self._download_lock = threading.Lock()
        self._last_failure: tuple[float, UserError] | None = None
        # Without `start` and `end`, fsspec does not trim a full response to the range. Object stores always honor it.
        options = {"headers": {"Range": "bytes=0-0"}} if parts.scheme.startswith("http") else {"start": 0, "end": 1}
        first_bytes = self._send_request(
            probe_name, lambda path: self._filesystem.cat_file(path, **options), retry.FIRST_CONTACT_TIMEOUT_SECONDS
        )
        self._supports_ranges = len(first_bytes) == 1

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return RemoteDirectory, (self._url, self._probe_name)

    def read_file(self, name: str) -> bytes:
        return self._send_request(name, self._filesystem.cat_file)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        if not self._supports_ranges:
            return os.pread(self._get_local_copy(name).fileno(), size, offset)

        def request_range(path: str) -> bytes:
            content = self._filesystem.cat_file(path, start=offset, end=offset + size)
            if len(content) != size:
                raise ConnectionError(f"received {len(content)} of {size} bytes at offset {offset}")
            return content

        return self._send_request(name, request_range)

    def _get_local_copy(self, name: str) -> IO[bytes]:
        def download(path: str) -> IO[bytes]:
            local_copy = TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
            self._filesystem.get_file(path, local_copy)
            local_copy.flush()
            return local_copy

        if name not in self._local_copies:
            with self._download_lock:
                if name not in self._local_copies:
                    self._local_copies[name] = self._send_request(name, download)
        return self._local_copies[name]

    def _send_request[T](self, name: str, request: Callable[[str], T], timeout_seconds: float | None = None) -> T:
        path = f"{self._url}/{name}"
        if self._last_failure and time.monotonic() < self._last_failure[0]:
            raise self._last_failure[1]
        try:
            return retry.call_with_retries(lambda: request(path), timeout_seconds)
        except Exception as error:  # the clients behind fsspec have no common base class
            cause = "404, not found" if isinstance(error, FileNotFoundError) else describe_error(error)
            failure = UserError(
                f"{path} cannot be read ({cause}); check the URL, the credentials and the server, then run this again"
            )
            self._last_failure = time.monotonic() + FAIL_FAST_SECONDS, failure
            raise failure from error
