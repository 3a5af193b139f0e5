"""A folder in the OCI image layout, which holds what one repository would."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

from torchkiln.errors import Failed
from torchkiln.files import exclusive, link_or_copy, staged, write_atomically
from torchkiln.hashing import hash_file, hex_of
from torchkiln.reference import DIGEST, PATH_COMPONENT, TAG, Reference
from torchkiln.registry.store import OCI_INDEX, Blob, Manifest, Store, read_chunks

_NAME = "org.opencontainers.image.ref.name"


class Layout(Store):
    def __init__(self, folder: Path):
        self.folder = folder
        self.reference = Reference(str(folder.parent), folder.name)
        self._index = folder / "index.json"
        self._known_parts: dict[str, set[str]] = {}
        self._parsed: tuple[bytes, dict[str, dict[str, Any]]] = b"", {}

    @property
    def exists(self) -> bool:
        return self._index.is_file()

    def related(self, name: str) -> "Layout | None":
        return Layout(self.folder.parent / name) if re.fullmatch(PATH_COMPONENT, name) else None

    def tags(self) -> list[str]:
        with self.well_formed("index.json"):
            return [tag for tag in map(_tag_of, self._entries()) if re.fullmatch(TAG, tag)]

    def manifest(self, version: str) -> Manifest | None:
        with self.well_formed("index.json"):
            entry = self._entries_by_version().get(version)
            return Manifest(self.blob(entry["digest"]), entry["mediaType"]) if entry else None

    def put_manifest(self, tag: str, manifest: Manifest) -> None:
        untagged = self.put_blob(manifest.media_type, manifest.content)
        entry = untagged if tag == manifest.digest else untagged | {"annotations": {_NAME: tag}}
        with exclusive(self.folder / ".lock", str(self.folder)), self.well_formed("index.json"):
            others = (each for each in self._entries() if each != untagged and _tag_of(each) != tag)
            self._write_index([*others, entry])

    def delete(self, digest: str, tags: Collection[str] = ()) -> None:
        """Remove a manifest and the blobs that only it needs, since no collector will."""
        if not self.manifest(digest):
            return
        with exclusive(self.folder / ".lock", str(self.folder)), self.well_formed("index.json"):
            kept = [each for each in self._entries() if each["digest"] != digest]
            unused = self._parts(digest).difference(*(self._parts(e["digest"]) for e in kept))
            self._write_index(kept)
            for each in unused:
                self._path(each).unlink(missing_ok=True)

    def upload(self, blob: Blob, sibling: Self | None = None) -> None:
        path = self._path(blob.digest)
        if path.is_file() and hash_file(path) == path.name:
            return
        with staged(path) as temporary:
            if sibling:
                link_or_copy(sibling._path(blob.digest), temporary)
                return
            with temporary.open("wb") as file:
                file.writelines(blob.chunks())
                file.flush()
                os.fsync(file.fileno())

    def _read(self, digest: str) -> Iterator[bytes]:
        if not (path := self._path(digest)).is_file():
            raise Failed(f"{self.folder} lacks the blob {digest}.", "Mirror to a new folder.")
        return read_chunks(path)

    def _parts(self, digest: str) -> set[str]:
        """The manifest's own blob and those that it names. An index's images are entries."""
        if digest not in self._known_parts:  # each deletion asks about every manifest
            data = json.loads(self.blob(digest))
            named = [data["config"], *data["layers"]] if "config" in data else []
            self._known_parts[digest] = {digest, *(self.sha256(each["digest"]) for each in named)}
        return self._known_parts[digest]

    def _write_index(self, entries: list[dict[str, Any]]) -> None:
        index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}
        write_atomically(self.folder / "oci-layout", '{"imageLayoutVersion": "1.0.0"}\n')
        # Each tag rewrites this file, and with an indent Python encodes it several times slower.
        write_atomically(self._index, json.dumps(index) + "\n")

    def _path(self, digest: str) -> Path:
        return self.folder / "blobs/sha256" / hex_of(digest)

    def _entries_by_version(self) -> dict[str, dict[str, Any]]:
        """The first entry of each tag and digest. The index is parsed again only if it changed."""
        if not self.exists:
            return {}
        known, found = self._parsed
        if (content := self._index.read_bytes()) != known or not content:
            entries = list(json.loads(content)["manifests"])[::-1]
            found = {tag: e for e in entries if not re.fullmatch(DIGEST, tag := _tag_of(e))}
            found |= {each["digest"]: each for each in entries}
            self._parsed = content, found
        return found

    def _entries(self) -> list[dict[str, Any]]:
        return list(json.loads(self._index.read_bytes())["manifests"]) if self.exists else []


def _tag_of(entry: dict[str, Any]) -> str:
    return str(entry.get("annotations", {}).get(_NAME, ""))
