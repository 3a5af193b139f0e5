"""A quick way to read hundreds of releases: each tag once, and with their blobs kept on disk."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torchkiln.files import staged
from torchkiln.hashing import digest_of, hex_of
from torchkiln.registry.connection import MAX_BYTES
from torchkiln.registry.repository import Repository


class Snapshot(Repository):
    """A repository that is asked about each tag once, for a task that only reads.

    What a tag names, or that it is absent, is never kept between runs, since that is how a
    withdrawal shows. Only blobs are, under their digests, and each use checks the digest again.
    """

    def __init__(self, folder: Path, *arguments: Any):
        """Keep blobs in `folder`. The other arguments are a `Repository`'s."""
        super().__init__(*arguments)
        self._folder = folder
        self._answers = {}

    @classmethod
    def of(cls, other: Repository, folder: Path) -> "Snapshot":
        return cls(folder, other.reference, other._insecure, other._ca_bundle, other._mirrors)

    def related(self, name: str) -> "Snapshot":
        return Snapshot.of(super().related(name), self._folder)

    def blob(self, digest: str, max_bytes: int = MAX_BYTES) -> bytes:
        file = self._folder / hex_of(self.sha256(digest))
        with suppress(OSError):
            if file.stat().st_size <= max_bytes and digest_of(kept := file.read_bytes()) == digest:
                return kept
        content = super().blob(digest, max_bytes)
        with suppress(OSError), staged(file) as temporary:  # `home` may be read-only.
            temporary.write_bytes(content)
        return content
