"""Copies manifests and their blobs from one store to another, byte for byte."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torchkiln.jobs import map_in_parallel
from torchkiln.registry import Blob, Manifest, Store
from torchkiln.registry.connection import PARALLEL_REQUESTS

_REPORT_SECONDS = 5
_SMALL_BYTES = 1_000_000


@dataclass
class Copier:
    """Copies images, and remembers where each blob went so that a shared base is moved once."""

    report: Callable[[str], None] = lambda step: None
    moved_bytes: int = 0
    _holders: dict[str, Store] = field(default_factory=dict)
    _reported: float = field(default_factory=time.monotonic)
    _counting: threading.Lock = field(default_factory=threading.Lock)

    def copy(self, source: Store, target: Store, tag: str, manifest: Manifest) -> None:
        self.copy_blobs(source, target, manifest)
        target.put_manifest(tag, manifest)

    def copy_blobs(self, source: Store, target: Store, manifest: Manifest) -> None:
        for blob in source.blobs_of(manifest):
            self._copy_blob(target, blob)

    def copy_small_blobs(self, source: Store, target: Store, manifests: Iterable[Manifest]) -> None:
        """Copy in parallel the blobs whose time is all round trips.

        Large ones would only share the link, and each would come nearer to a proxy's time limit.
        """
        blobs = {blob.digest: blob for each in manifests for blob in source.blobs_of(each)}
        small = [blob for blob in blobs.values() if blob.size <= _SMALL_BYTES]
        map_in_parallel(partial(self._copy_blob, target), small, PARALLEL_REQUESTS)

    def _copy_blob(self, target: Store, blob: Blob) -> None:
        if (holder := self._holders.get(blob.digest)) is not target:
            target.upload(replace(blob, chunks=partial(self._counted, blob)), holder)
            self._holders[blob.digest] = target

    def _counted(self, blob: Blob) -> Iterator[bytes]:
        for chunk in blob.chunks():
            with self._counting:
                self.moved_bytes += len(chunk)
                if time.monotonic() - self._reported > _REPORT_SECONDS:
                    self._reported = time.monotonic()
                    self.report(f"{self.moved_bytes / 1e6:,.0f} MB copied")
            yield chunk
