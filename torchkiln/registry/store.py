"""What a repository and a folder share. All that is read from either is checked by its digest."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

from torchkiln import interruption
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.formats.image import ImageConfig
from torchkiln.hashing import canonical_json, digest_of, hash_file
from torchkiln.reference import DIGEST, Reference
from torchkiln.registry.connection import CHUNK_BYTES, MAX_BYTES, Rejected

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
DESCRIPTION = "org.opencontainers.image.description"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
_GROWTH, _MAX_BATCH = 4, 32
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Manifest:
    content: bytes
    """The bytes exactly as served: serialising it again would change the digest."""
    media_type: str

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    @property
    def data(self) -> dict[str, Any]:
        return dict(json.loads(self.content))

    @property
    def descriptor(self) -> dict[str, Any]:
        """The descriptor by which another manifest names this one."""
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.content)}


@dataclass(frozen=True)
class RemoteImage:
    manifest: Manifest
    config: ImageConfig
    download_bytes: int
    index_digest: str | None


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int
    chunks: Callable[[], Iterable[bytes]]
    """The content. It begins anew at each call, so that an upload can be tried again."""
    source: "Store | None" = None

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(digest_of(content), len(content), lambda: [content])

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(f"sha256:{hash_file(path)}", path.stat().st_size, partial(read_chunks, path))


class Store(ABC):
    reference: Reference

    @abstractmethod
    def tags(self) -> list[str]: ...

    @abstractmethod
    def manifest(self, version: str) -> Manifest | None: ...

    @abstractmethod
    def put_manifest(self, tag: str, manifest: Manifest) -> None:
        """Store a manifest under a tag, or untagged if `tag` is its own digest."""

    @abstractmethod
    def delete(self, digest: str, tags: Collection[str] = ()) -> None:
        """Remove a manifest, if it is there, and with it every tag that names it.

        Some registries keep a tag unless it is among `tags`. One that names another digest stays.
        """

    def delete_tagged(self, tag: str) -> None:
        """Remove a tag, if it is there, and the manifest that it names."""
        if digest := self.digest(tag):
            self.delete(digest, [tag])

    @abstractmethod
    def related(self, name: str) -> "Store | None":
        """The store of this name beside this one; or for a full name, that repository.

        A folder reaches no registry. A name that is not valid raises ValueError.
        """

    def redirected(self, name: str) -> str:
        """The name under which the setting `mirrors` reaches a repository."""
        return name

    def unlisted_tags(self, prefix: str) -> list[str]:
        """The tags that are `prefix` and then a hash, and that `tags()` may not list yet."""
        return []

    def digest(self, version: str) -> str | None:
        """The digest that a tag names. It costs no pull, but no content is checked."""
        manifest = self.manifest(version)
        return manifest.digest if manifest else None

    @contextmanager
    def fetched(self, fetch: Callable[[Item], object], items: Sequence[Item]) -> Iterator[None]:
        """Announce the reads of a block that writes nothing. A registry is asked in threads."""
        yield

    def read_each(
        self, items: Iterable[Item], fetch: Callable[[Item], object], read: Callable[[Item], Result]
    ) -> Iterator[Result]:
        """Read the items in order. `fetch` asks what `read` will ask, and is safe in threads.

        The batches grow, since most callers stop at the first item. An item's error is raised only
        when that item is reached, so that a damaged old release does not stop a rollback.
        """
        rest, size = iter(items), 1
        while True:
            batch, next_error = _before_an_error(islice(rest, size))
            with self.fetched(fetch, batch):
                found, error = _before_an_error(map(read, batch))
            yield from found
            if error := error or next_error:
                raise error
            if len(batch) < size:
                return
            size = min(size * _GROWTH, _MAX_BATCH)

    def referrers(self, digest: str) -> list[dict[str, Any]] | None:
        """The descriptors that the referrers API lists for a digest, or None without that API."""
        return None

    @abstractmethod
    def upload(self, blob: Blob, sibling: Self | None = None) -> None:
        """Store a blob unless it is here. `sibling` may have it, and then no byte is moved."""

    @abstractmethod
    def _read(self, digest: str) -> Iterator[bytes]: ...

    def image(self, version: str, platform: str | None = None) -> RemoteImage | None:
        """The image under a tag or digest; of an index, the one for `platform`."""
        if not (manifest := self.manifest(version)):
            return None
        index_digest = None
        with self.well_formed(f"image under {version}"):
            if "manifests" in manifest.data:
                index_digest = manifest.digest
                chosen = self.sha256(self._choose(manifest, version, platform))
                if not (manifest := self.manifest(chosen)):
                    return None
            config = ImageConfig.from_blob(json.loads(self.blob(manifest.data["config"]["digest"])))
            size = sum(layer["size"] for layer in manifest.data["layers"])
        return RemoteImage(manifest, config, size, index_digest)

    def blob(self, digest: str, max_bytes: int = MAX_BYTES) -> bytes:
        return b"".join(self._chunks(self.sha256(digest), max_bytes))

    def blob_of(self, digest: str, size: int) -> Blob:
        """A blob that may be large. Nothing is read yet."""
        return Blob(digest, size, partial(self._chunks, self.sha256(digest), size), self)

    def blobs_of(self, manifest: Manifest) -> list[Blob]:
        """A manifest's configuration and layers. Nothing is read yet."""
        with self.well_formed(f"manifest as {manifest.digest}"):
            return list(map(self._described, [manifest.data["config"], *manifest.data["layers"]]))

    def artifact(self, tag: str) -> dict[str, Blob]:
        """An artifact's files by media type. Nothing is read yet."""
        manifest = self.manifest(tag)
        return self.files_of(manifest) if manifest else {}

    def files_of(self, manifest: Manifest) -> dict[str, Blob]:
        with self.well_formed(f"artifact as {manifest.digest}"):
            layers = manifest.data.get("layers", [])
            return {layer["mediaType"]: self._described(layer) for layer in layers}

    def artifact_file(self, tag: str, media_type: str) -> bytes:
        with self.well_formed(f"artifact under {tag}"):
            return self.blob(self.artifact(tag)[media_type].digest)

    def put_blob(self, media_type: str, content: bytes | Blob) -> dict[str, object]:
        blob = content if isinstance(content, Blob) else Blob.of(content)
        self.upload(blob)
        return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}

    def put_artifact(
        self, tag: str | None, artifact_type: str, files: Mapping[str, bytes | Blob]
    ) -> Manifest:
        """Store `files`, keyed by media type, as an OCI artifact. It need not have a tag."""

        def put() -> Manifest:
            written = Manifest(canonical_json(manifest), OCI_MANIFEST)
            self.put_manifest(tag or written.digest, written)
            return written

        manifest = {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "artifactType": artifact_type,
            "config": self.put_blob("application/vnd.oci.empty.v1+json", b"{}"),
            "layers": [self.put_blob(kind, content) for kind, content in files.items()],
        }
        try:
            return put()
        except Rejected:  # some registries, GitLab's among them, allow only types that they know
            del manifest["artifactType"]
            manifest["config"] = self.put_blob("application/vnd.oci.image.config.v1+json", b"{}")
            return put()

    def _described(self, descriptor: dict[str, Any]) -> Blob:
        return self.blob_of(descriptor["digest"], int(descriptor["size"]))

    def _chunks(self, digest: str, max_bytes: int) -> Iterator[bytes]:
        """Stream a blob. The last chunk waits for the check, so no bad blob arrives whole."""
        hasher, size, waiting = hashlib.sha256(), 0, b""
        for chunk in self._read(digest):
            if (size := size + len(chunk)) > max_bytes:
                raise Failed(f"{self.reference} served over {max_bytes:,} bytes for {digest}.")
            interruption.check()
            hasher.update(chunk)
            if waiting:
                yield waiting
            waiting = chunk
        self._check(f"sha256:{hasher.hexdigest()}", digest)
        yield waiting

    def _choose(self, index: Manifest, version: str, platform: str | None) -> str:
        offered = {
            f"{entry['platform']['os']}/{entry['platform']['architecture']}": str(entry["digest"])
            for entry in reversed(index.data["manifests"])
            if entry.get("platform", {}).get("os", "unknown") != "unknown"  # not an attestation
        }
        if platform in offered or (platform is None and len(offered) == 1):
            return offered[platform or next(iter(offered))]
        if not offered:
            description = (index.data.get("annotations") or {}).get(DESCRIPTION, "")
            raise BadInput(f"{self.reference}:{version} names no image. {description}".strip())
        raise BadInput(
            f"{self.reference}:{version} has images for {', '.join(sorted(offered))}.",
            f"It has none for {platform}." if platform else "Name one of them by its digest.",
        )

    def sha256(self, digest: str) -> str:
        """Return a digest after checking its form, since it goes into an address or a path."""
        if not re.fullmatch(DIGEST, digest):
            raise Failed(f"{self.reference} names a blob by {digest[:100]!r}, not by its SHA-256.")
        return digest

    def _check(self, found: str, wanted: str) -> None:
        if found != wanted:
            cause = f"{self.reference} served {found} when asked for {wanted}."
            raise Failed(cause, "Its storage, or a proxy before it, has changed the content.")

    @contextmanager
    def well_formed(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Failed(f"{self.reference} served no valid {what}: {error!r}.") from None


def _before_an_error(items: Iterable[Item]) -> tuple[list[Item], KilnError | None]:
    found = []
    try:
        for each in items:
            found.append(each)
    except KilnError as error:
        return found, error
    return found, None


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
