"""What is attached to a digest: manifests that name it as their `subject`.

A registry with the referrers API lists them itself. Elsewhere, and in a folder, the clients keep
the list, as an index under the tag sha256-HEX.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torchkiln.errors import Failed
from torchkiln.hashing import canonical_json
from torchkiln.publish.copying import Copier
from torchkiln.registry import Blob, Manifest, Store
from torchkiln.registry.store import OCI_INDEX, OCI_MANIFEST


class NotListed(Failed):
    """The registry refused to rewrite the fallback tag, as it does where tags are immutable."""


def fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def attached(store: Store, digest: str) -> list[Manifest]:
    """An entry whose manifest was deleted, or is about another digest, is left out."""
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
    """Returns those that were new. They are listed in one write, which immutable tags allow."""
    known = {each.digest for each in attached(store, digest)}
    new = [each for each in manifests if each.digest not in known]
    for manifest in new:
        store.put_manifest(manifest.digest, manifest)
    if new and store.referrers(digest) is None:
        _add_to_index(store, digest, new)
    return new


def copy(source: Store, target: Store, digest: str, copier: Copier) -> list[Manifest]:
    """Either store may have the API. Returns what the target lacked."""
    # An index that another tool attached is no artifact of ours to take apart.
    manifests = [each for each in attached(source, digest) if "layers" in each.data]
    for manifest in manifests:
        copier.copy_blobs(source, target, manifest)
    return attach(target, digest, manifests)


def delete_attached(store: Store, digest: str) -> None:
    """The list goes last, so that a second attempt finds what the first has left."""
    for manifest in attached(store, digest):
        store.delete(manifest.digest)
    if index := store.manifest(tag := fallback_tag(digest)):
        store.delete(index.digest, [tag])


def _listed(store: Store, digest: str) -> list[dict[str, Any]]:
    if (listed := store.referrers(digest)) is not None:
        return listed
    index = store.manifest(fallback_tag(digest))
    return list(index.data["manifests"] or []) if index else []


def _add_to_index(store: Store, digest: str, new: list[Manifest]) -> None:
    """Entries of deleted manifests are dropped, since registries refuse an index that has one."""
    tag = fallback_tag(digest)
    manifests = {each.digest: each for each in [*attached(store, digest), *new]}
    entries = [_entry(manifests[each]) for each in sorted(manifests)]
    index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}
    try:
        store.put_manifest(tag, Manifest(canonical_json(index), OCI_INDEX))
    except Failed as refusal:
        if not store.manifest(tag):
            raise
        raise NotListed(
            f"{store.reference.with_tag(tag)} cannot be rewritten, so cosign and other tools will "
            "not find what was just attached to that digest.",
            "If the registry's tags are immutable, exempt sha256-* from that.",
            detail=refusal.cause,
        ) from None


def _entry(manifest: Manifest) -> dict[str, Any]:
    data = manifest.data
    kind = data.get("artifactType") or data.get("config", {}).get("mediaType")
    facts = {"artifactType": kind, "annotations": data.get("annotations")}
    return manifest.descriptor | {name: value for name, value in facts.items() if value}
