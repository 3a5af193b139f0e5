"""A registry's repositories, by the OCI distribution API."""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import requests

from torchkiln.errors import Failed, KilnError, Unavailable, explaining_slow_uploads
from torchkiln.jobs import map_in_parallel
from torchkiln.reference import DIGEST, Reference
from torchkiln.registry import ghcr
from torchkiln.registry.connection import (
    MAX_BYTES,
    PARALLEL_REQUESTS,
    Connection,
    Denied,
    Rejected,
    Upload,
)
from torchkiln.registry.store import OCI_INDEX, OCI_MANIFEST, Blob, Item, Manifest, Store

_ACCEPTED = (
    OCI_MANIFEST,
    OCI_INDEX,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_LINK_THE_PACKAGE = (
    "\nA workflow needs `packages: write`. If the package was first pushed by hand, add the "
    "workflow's repository under Manage Actions access in the package's settings."
)
_UPLOAD_SESSIONS = 3
_NEIGHBOUR_PAGES = 20  # a public registry may list everyone's repositories
_NO_SUCH_PAGE = (400, 404, 405)  # a registry may take only its own tokens as `last`
_NO_REFERRERS_API = (400, 404, 406)  # the statuses that cosign takes to mean this


class Repository(Store):
    def __init__(
        self,
        reference: Reference,
        insecure: Collection[str] = (),
        ca_bundle: Path | None = None,
        mirrors: Mapping[str, str] | None = None,
    ):
        self.reference = Reference(reference.host, reference.repository)
        self._connection = Connection(reference.host, insecure, ca_bundle)
        self._path = f"/v2/{reference.repository}"
        self._seen: dict[str, Manifest] = {}
        # These are None unless the repository may be asked each thing only once.
        self._answers: dict[str, Manifest | None] | None = None
        self._blobs: dict[str, bytes] | None = None
        self._referrers: dict[str, list[dict[str, Any]] | None] | None = None
        self._insecure, self._ca_bundle, self._mirrors = insecure, ca_bundle, mirrors or {}

    def related(self, name: str) -> "Repository":
        full = name if "/" in name else f"{self.reference.name.rpartition('/')[0]}/{name}"
        return Repository(Reference.parse(full), self._insecure, self._ca_bundle, self._mirrors)

    def redirected(self, name: str) -> str:
        with suppress(ValueError):
            if "/" in name:
                return Reference.parse(name).through(self._mirrors).name
        return name

    def neighbours(self, known: Collection[str]) -> list["Repository"]:
        """The other repositories under this one's prefix: the `known` ones, and any it lists."""
        prefix = self.reference.name.rpartition("/")[0]
        names = {f"{prefix}/{name}" for name in known}
        with suppress(Failed, Unavailable):  # many registries refuse to list them
            names |= {
                *repositories_under(prefix, self._insecure, self._ca_bundle, _NEIGHBOUR_PAGES)
            }
        found = []
        for name in sorted(names - {self.reference.name}):
            with suppress(ValueError):
                found.append(self.related(name))
        return found

    def tags(self) -> list[str]:
        # An empty repository is a 404.
        pages = self._connection.pages(f"{self._path}/tags/list", tolerated=[404])
        return [tag for response in pages for tag in self._tags_in(response)]

    def unlisted_tags(self, prefix: str) -> list[str]:
        """The tags with this prefix, read past the registry's cache of tag lists.

        Quay caches each page by where it begins. The zeros put this one's beginning before the
        hashes, in any database's order.
        """
        path, page = f"{self._path}/tags/list", {"last": f"{prefix}00000000{secrets.token_hex(4)}"}
        response = self._connection.request("GET", path, params=page, tolerated=_NO_SUCH_PAGE)
        return [tag for tag in self._tags_in(response) if tag.startswith(prefix)]

    def digest(self, version: str) -> str | None:
        if not (response := self._ask_for("HEAD", version)).ok:
            return None
        named = response.headers.get("Docker-Content-Digest", "")
        if re.fullmatch(DIGEST, named):
            return named
        manifest = self._download(version)  # the header is optional
        return manifest.digest if manifest else None

    def manifest(self, version: str) -> Manifest | None:
        if (answers := self._answers) is None:
            return self._manifest_now(version)
        if version not in answers:
            answers[version] = self._manifest_now(version)
        return answers[version]

    def blob(self, digest: str, max_bytes: int = MAX_BYTES) -> bytes:
        if (blobs := self._blobs) is None or max_bytes != MAX_BYTES:
            return super().blob(digest, max_bytes)
        if digest not in blobs:
            blobs[digest] = super().blob(digest)
        return blobs[digest]

    @contextmanager
    def fetched(self, fetch: Callable[[Item], object], items: Sequence[Item]) -> Iterator[None]:
        """Fetch the items in parallel, and keep the answers until the block ends.

        So no later read misses a write.
        """

        def attempt(item: Item) -> None:
            with suppress(KilnError):  # no fault is kept, so the real reader meets it too
                fetch(item)

        before = self._answers, self._blobs, self._referrers
        self._answers = {} if self._answers is None else self._answers
        self._blobs = {} if self._blobs is None else self._blobs
        self._referrers = {} if self._referrers is None else self._referrers
        try:
            if len(items) > 1:
                map_in_parallel(attempt, items, PARALLEL_REQUESTS)
            yield
        finally:
            self._answers, self._blobs, self._referrers = before

    def referrers(self, digest: str) -> list[dict[str, Any]] | None:
        if (referrers := self._referrers) is None:
            return self._referrers_now(digest)
        if digest not in referrers:
            referrers[digest] = self._referrers_now(digest)
        return referrers[digest]

    def delete(self, digest: str, tags: Collection[str] = ()) -> None:
        """Delete a digest and its tags.

        Most registries delete no tag by itself, and remove the tags with the digest. crane's
        keeps them, and Artifact Registry refuses a digest that still has one.
        """
        if self.reference.host == ghcr.HOST:
            if self.digest(self.sha256(digest)):
                self._package.delete(digest, lambda: bool(self.digest(digest)))
            return
        try:
            self._delete(self.sha256(digest))
        except Rejected:
            self._untag(digest, tags)
            self._delete(digest)
        self._untag(digest, tags)

    def put_manifest(self, tag: str, manifest: Manifest) -> None:
        try:
            self._connection.request(
                "PUT",
                f"{self._path}/manifests/{tag}",
                headers={"Content-Type": manifest.media_type},
                data=manifest.content,
            )
        except Failed:
            # Where tags are immutable, the second of two equal writes is refused: a retry after
            # a lost response, or another push of the same image.
            if self.digest(tag) != manifest.digest:
                raise
        self._seen |= {tag: manifest, manifest.digest: manifest}

    def upload(self, blob: Blob, sibling: Self | None = None) -> None:
        request = self._connection.request
        donor = sibling or blob.source
        mount = {}
        if isinstance(donor, Repository) and donor.reference.host == self.reference.host:
            mount = {"mount": blob.digest, "from": donor.reference.repository}
        for remaining in reversed(range(_UPLOAD_SESSIONS)):
            if self._has_blob(blob.digest):
                return
            try:
                session = request("POST", f"{self._path}/blobs/uploads/", params=mount)
                if mount and session.status_code == 201:
                    return
                with self.well_formed("upload address"):
                    location = session.headers["Location"]
                with explaining_slow_uploads():
                    request(
                        "PUT",
                        location,
                        params={"digest": blob.digest},
                        headers={"Content-Type": "application/octet-stream"},
                        data=Upload(blob.size, blob.chunks),
                    )
                return
            except Failed:  # an interrupted PUT or a lost response invalidates the upload session
                mount = {}
                if not remaining:
                    raise

    def require_writable(self) -> None:
        """Begin an upload and cancel it, which finds a missing repository or a refused login."""
        request = self._connection.request
        try:
            session = request("POST", f"{self._path}/blobs/uploads/", tolerated=[404])
        except Denied as refusal:
            cause = f"This login may not push to {self.reference}."
            fix = _LINK_THE_PACKAGE if self.reference.host == ghcr.HOST else ""
            raise Denied(cause, f"{refusal.fix}{fix}", detail=refusal.detail) from None
        except Unavailable:  # ECR may hang up instead of answering 404
            session = request("GET", f"{self._path}/tags/list", tolerated=[404])
            if session.ok or "does not exist" not in session.text:
                raise
        if not session.ok:
            raise Failed(
                f"There is no repository {self.reference}, and the registry did not make one.",
                "Check the setting `registry`, or create it: on ECR with `aws ecr "
                f"create-repository --repository-name {self.reference.repository}`, and on "
                "Artifact Registry with `gcloud artifacts repositories create`.",
                detail=session.text[:500],
            )
        if location := session.headers.get("Location"):
            with suppress(Failed, Unavailable):  # one that is left expires by itself
                request("DELETE", location)

    @cached_property
    def _package(self) -> ghcr.Package:
        return ghcr.Package(self.reference, self._ca_bundle)

    def _manifest_now(self, version: str) -> Manifest | None:
        """The manifest. A second look is only a HEAD, which Docker Hub counts as no pull."""
        if version not in self._seen:
            return self._download(version)
        digest = self.digest(version)
        return (self._seen.get(digest) or self._download(version)) if digest else None

    def _referrers_now(self, digest: str) -> list[dict[str, Any]] | None:
        found: list[dict[str, Any]] = []
        path = f"{self._path}/referrers/{digest}"
        for response in self._connection.pages(path, tolerated=_NO_REFERRERS_API):
            if not (response.ok and response.headers.get("Content-Type", "").startswith(OCI_INDEX)):
                return None
            with self.well_formed("list of referrers"):
                found += response.json().get("manifests") or []
        return found

    def _ask_for(self, method: str, version: str) -> requests.Response:
        path, accept = f"{self._path}/manifests/{version}", {"Accept": ", ".join(_ACCEPTED)}
        return self._connection.request(method, path, headers=accept, tolerated=[404])

    def _download(self, version: str) -> Manifest | None:
        if not (response := self._ask_for("GET", version)).ok:
            return None
        manifest = Manifest(response.content, response.headers.get("Content-Type", OCI_MANIFEST))
        if re.fullmatch(DIGEST, version):
            self._check(manifest.digest, version)
        self._seen |= {version: manifest, manifest.digest: manifest}
        return manifest

    def _tags_in(self, response: requests.Response) -> list[str]:
        with self.well_formed("list of tags"):
            return list(map(str, response.json().get("tags") or [])) if response.ok else []

    def _has_blob(self, digest: str) -> bool:
        """Whether the blob is here. Quay denies this until an upload has made the repository."""
        path = f"{self._path}/blobs/{digest}"
        return self._connection.request("HEAD", path, tolerated=[401, 403, 404]).ok

    def _untag(self, digest: str, tags: Collection[str]) -> None:
        for tag in tags:
            if self.digest(tag) == digest:
                self._delete(tag)

    def _delete(self, version: str) -> None:
        path = f"{self._path}/manifests/{version}"
        if self._connection.request("DELETE", path, tolerated=[404, 405]).status_code == 405:
            raise Failed(
                f"{self.reference.host} does not allow deleting by the registry API.",
                "Switch that on (`storage.delete.enabled` in distribution), or use the registry's "
                "own tools. For the local registry, run `torchkiln down` and try again.",
            )

    def _read(self, digest: str) -> Iterator[bytes]:
        return self._connection.download(f"{self._path}/blobs/{digest}")


def repositories_under(
    prefix: str,
    insecure: Collection[str] = (),
    ca_bundle: Path | None = None,
    max_pages: int | None = None,
) -> list[str]:
    """The whole names of the repositories under a host and an optional path.

    That list is no part of the OCI API, so many registries refuse it.
    """
    host = prefix.partition("/")[0]
    names = []
    for response in islice(Connection(host, insecure, ca_bundle).pages("/v2/_catalog"), max_pages):
        try:
            names += [f"{host}/{name}" for name in response.json()["repositories"] or []]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Failed(f"{host} served no valid list of repositories.") from None
    return sorted(name for name in set(names) if name.startswith(f"{prefix}/"))
