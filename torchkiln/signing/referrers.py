"""What is attached to a digest: manifests that name it as their `subject`.

A registry with the referrers API lists them itself. Elsewhere, and in a folder, the clients keep
the list, as an index under the tag sha256-HEX.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torchkiln.errors import Failed
from torchkiln.hashing import canonical_json
from torchkiln.reference import DIGEST
from torchkiln.registry import Blob, Manifest, Store
from torchkiln.registry.connection import Rejected
from torchkiln.registry.copying import Copier
from torchkiln.registry.store import OCI_INDEX, OCI_MANIFEST

EMPTIED = "torchkiln.emptied"
"""An annotation that makes an empty list unlike any other. Its value is the list's tag."""


class NotListed(Failed):
    """The registry takes no such manifest, or its tags are immutable and the list is one."""


def fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def attestation_tag(digest: str) -> str:
    return f"{fallback_tag(digest)}.att"


def cosign_tags(digest: str) -> tuple[str, str]:
    """The tags under which cosign 2 keeps a digest's attestations and its signatures."""
    return attestation_tag(digest), f"{fallback_tag(digest)}.sig"


def attached(store: Store, digest: str) -> list[Manifest]:
    """The manifests attached to a digest, without entries that are deleted or about another."""
    with store.well_formed(f"list of what is attached to {digest}"):
        found = (store.manifest(store.sha256(each["digest"])) for each in _listed(store, digest))
        return [m for m in found if m and m.data.get("subject", {}).get("digest") == digest]


def prepare(
    store: Store,
    subject: Manifest,
    media_type: str,
    content: bytes | Blob,
    annotations: Mapping[str, str] | None = None,
) -> Manifest:
    """Upload a file, and return the manifest that would attach it to `subject`."""
    data = {
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "artifactType": media_type,
        "config": store.put_blob("application/vnd.oci.empty.v1+json", b"{}"),
        "layers": [store.put_blob(media_type, content)],
        "subject": subject.descriptor,
        **({"annotations": annotations} if annotations else {}),
    }
    return Manifest(canonical_json(data), OCI_MANIFEST)


def attach(store: Store, digest: str, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Attach the manifests and return the new ones. One write lists them, for immutable tags."""
    known = {each.digest for each in attached(store, digest)}
    new = [each for each in dict.fromkeys(manifests) if each.digest not in known]
    for manifest in new:
        with _as_not_listed(store, manifest.digest):
            store.put_manifest(manifest.digest, manifest)
    if new and store.referrers(digest) is None:
        _write_index(store, digest, [*attached(store, digest), *new])
    return new


def unlist(store: Store, digest: str, manifests: Collection[Manifest]) -> None:
    """Take manifests out of the list that clients keep. Only deleting takes them out of the API."""
    if manifests and store.referrers(digest) is None:
        _write_index(store, digest, [m for m in attached(store, digest) if m not in manifests])


def copyable(store: Store, digest: str) -> list[Manifest]:
    """What is attached, but for an index: another tool's, whose parts are not ours to copy."""
    return [each for each in attached(store, digest) if "layers" in each.data]


def copy(source: Store, target: Store, digest: str, copier: Copier) -> list[Manifest]:
    """Copy and return all that is attached to a digest. Either store may have the API."""
    manifests = copyable(source, digest)
    for manifest in manifests:
        copier.copy_blobs(source, target, manifest)
    if manifests:
        attach(target, digest, manifests)
    return manifests


def delete_attached(store: Store, digest: str) -> None:
    """Delete all that is attached to a digest. The lists go last, so a retry finds the rest."""
    for manifest in attached(store, digest):
        delete_attached(store, manifest.digest)  # such as the signature of an SBOM
        store.delete(manifest.digest)
    for tag in (*cosign_tags(digest), fallback_tag(digest)):
        store.delete_tagged(tag)


def write_list(store: Store, tag: str, manifest: Manifest) -> None:
    """Write a list of attachments. Besides an alias, only these tags are written twice."""
    with _as_not_listed(store, tag):
        store.put_manifest(tag, manifest)


@contextmanager
def _as_not_listed(store: Store, version: str) -> Iterator[None]:
    try:
        yield
    except Failed as refusal:
        if not re.fullmatch(DIGEST, version) and store.digest(version):
            cause = f"{store.reference.with_tag(version)} cannot be rewritten"
            fix = "If the registry's tags are immutable, exempt sha256-* from that."
        elif isinstance(refusal, Rejected):
            cause = f"{store.reference} takes no attachments"
            fix = "Have the registry allow OCI 1.1 artifacts and Sigstore's media types."
        else:
            raise
        lost = "so other tools may miss the new signatures. `torchkiln verify` needs none of them."
        raise NotListed(f"{cause}, {lost}", fix, detail=str(refusal)) from None


def _listed(store: Store, digest: str) -> list[dict[str, Any]]:
    if (listed := store.referrers(digest)) is not None:
        return listed
    index = store.manifest(fallback_tag(digest))
    return list(index.data["manifests"] or []) if index else []


def _write_index(store: Store, digest: str, listed: list[Manifest]) -> None:
    manifests = {each.digest: each for each in listed}
    entries = [_entry(manifests[each]) for each in sorted(manifests)]
    index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}
    if not entries:
        index["annotations"] = {EMPTIED: fallback_tag(digest)}
    write_list(store, fallback_tag(digest), Manifest(canonical_json(index), OCI_INDEX))


def _entry(manifest: Manifest) -> dict[str, Any]:
    data = manifest.data
    kind = data.get("artifactType") or data.get("config", {}).get("mediaType")
    facts = {"artifactType": kind, "annotations": data.get("annotations")}
    return manifest.descriptor | {name: value for name, value in facts.items() if value}
