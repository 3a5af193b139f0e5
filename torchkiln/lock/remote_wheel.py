"""Reads the metadata of a wheel on a server, without downloading the gigabytes beside it."""

import io
from typing import Any

import httpx2

from torchkiln.formats.inventory import Distribution
from torchkiln.lock.fetcher import Fetcher
from torchkiln.lock.wheels import read_wheel

_CHUNK = 1 << 18
_AS_STORED = {"Accept-Encoding": "identity"}


def read_remote_wheel(fetcher: Fetcher, url: str, sha256: str | None) -> Distribution:
    """A small wheel is downloaded, and so is one whose server cannot send a part of it."""
    try:
        head = fetcher.client.http.head(url, headers=_AS_STORED) if url[:4] == "http" else None
        size = int(head.headers.get("Content-Length", 0)) if head and head.is_success else 0
        if size > 4 * _CHUNK:
            return read_wheel(io.BufferedReader(_RemoteFile(fetcher, url, size), _CHUNK))[1]
    except httpx2.HTTPError:
        pass  # The download tries again, and explains a failure.
    return read_wheel(fetcher.downloader.download(url, sha256, fetcher.pip_request.where))[1]


class _RemoteFile(io.RawIOBase):
    def __init__(self, fetcher: Fetcher, url: str, size: int):
        self._http, self._url, self._size = fetcher.client.http, url, size
        self._position, self.name = 0, url.rpartition("/")[2]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        headers = _AS_STORED | {"Range": f"bytes={self._position}-{end - 1}"}
        with self._http.stream("GET", self._url, headers=headers) as response:
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:
                raise httpx2.HTTPError("the server sends whole files only")
            content = response.read()
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
