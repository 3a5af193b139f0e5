"""Attaches a release's evidence in the form that cosign, oras and admission controllers read.

`cosign verify` passes a digest that has any one of these bundles. So none is attached before the
release tag is written, none says more than the signer's own certificates do, and all are removed
when the digest is revoked.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torchkiln import terminal
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats import provenance
from torchkiln.formats.certificate import (
    MEDIA_TYPE,
    PREDICATE_TYPE,
    SBOM_TYPE,
    SIGNATURE_TYPE,
    STATEMENT_TYPE,
    Certificate,
)
from torchkiln.formats.levels import LEVELS, reaches
from torchkiln.hashing import canonical_json, digest_of, hex_of
from torchkiln.registry import Blob, Manifest, RemoteImage, Store
from torchkiln.registry.copying import Copier
from torchkiln.registry.store import OCI_MANIFEST
from torchkiln.signing import referrers
from torchkiln.signing.cosign import SigningKey, keyed_envelope_in
from torchkiln.signing.referrers import attestation_tag, write_list

IMAGE_SIGNATURE = "https://sigstore.dev/cosign/sign/v1"
LEVEL = "urn:torchkiln:level:{}"
_ENVELOPE_TYPE = "application/vnd.dsse.envelope.v1+json"
_SIGNATURE_KINDS = ("application/vnd.dev.sigstore.", "application/vnd.dev.cosign.", _ENVELOPE_TYPE)
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
# Readers demand the annotation, though an envelope has its signature inside.
_ANNOTATIONS = {"annotations": {"dev.cosignproject.cosign/signature": ""}}


@dataclass(frozen=True)
class Evidence:
    """A valid certificate, with the files that are stored beside it."""

    tag: str
    certificate: Certificate
    files: dict[str, Blob]
    """By media type."""
    is_copy: bool
    """Whether it was written for another repository, as at a mirror."""

    @property
    def is_signed(self) -> bool:
        return SIGNATURE_TYPE in self.files

    @property
    def sbom(self) -> Blob | None:
        return self.files.get(SBOM_TYPE)


def sign_attestations(
    store: Store, image: RemoteImage, signed: Sequence[Evidence], key: SigningKey
) -> list[Manifest]:
    """Sign what an image lacks, and return the manifests that would attach it.

    `signed` are its valid certificates from this key, the best first. No tool can find the
    signatures yet, so a push can make them before it writes the release tag.
    """
    if not signed:
        return []
    subject = image.manifest
    predicates = _claims(signed[0].certificate) | {
        provenance.PREDICATE_TYPE: provenance.provenance_of(image.config)
    }
    statements = {_statement(store, subject, *pair): pair[0] for pair in predicates.items()}
    statements |= {store.blob(each.files[MEDIA_TYPE].digest): PREDICATE_TYPE for each in signed}
    manifests = referrers.attached(store, subject.digest)
    present = _bundles(store, manifests)
    for statement, kind in statements.items():
        if all(key.public.rejection(statement, each, "dsseEnvelope") for each in present):
            bundle = key.sign(statement, "dsseEnvelope")
            annotations = {
                "dev.sigstore.bundle.content": "dsse-envelope",
                "dev.sigstore.bundle.predicateType": kind,
            }
            manifests.append(referrers.prepare(store, subject, SIGNATURE_TYPE, bundle, annotations))
    if sbom := next((each.sbom for each in signed if each.sbom), None):
        manifests.append(referrers.prepare(store, subject, SBOM_TYPE, sbom))
    return manifests


def attach_attestations(store: Store, digest: str, manifests: list[Manifest]) -> None:
    """Attach what `sign_attestations` returned. The release tag must be written by now."""
    if not manifests:
        return
    with _warning_if_refused():
        referrers.attach(store, digest, manifests)
        _list_envelopes(store, digest, _bundles(store, manifests))


def fetch_attestations(store: Store, digest: str) -> list[Manifest]:
    """Read what `copy_attestations` will read, and return its manifests. It is safe in threads."""
    manifests = referrers.copyable(store, digest)
    _bundles(store, manifests)
    return manifests


def copy_attestations(source: Store, target: Store, digest: str, copier: Copier) -> None:
    """Copy all that is attached to a release, also by other tools. The target must have it."""
    with _warning_if_refused():
        manifests = referrers.copy(source, target, digest, copier)
        _list_envelopes(target, digest, _bundles(source, manifests))


def remove_signatures(store: Store, digest: str) -> None:
    """Remove every signature that standard tools would find for a revoked digest.

    Some registries delete nothing and others rewrite no tag, so both ways are tried, and only
    the result counts. Certificates and SBOMs stay.
    """
    bundles = _signatures_attached(store, digest)
    # A registry may refuse to delete what an index names, so the index is rewritten first.
    steps = [partial(referrers.unlist, store, digest, bundles)]
    steps += [partial(store.delete, each.digest) for each in bundles]
    steps += [partial(_clear, store, tag) for tag in _signature_tags(store, digest)]
    refusals = []
    for step in steps:
        try:
            step()
        except (Failed, Unavailable) as refusal:
            refusals.append(refusal.cause)
    if _signatures_attached(store, digest) or _signature_tags(store, digest):
        raise Failed(
            f"{store.reference.with_digest(digest)} is revoked, but the registry kept its "
            "signatures, so cosign and admission controllers still accept it.",
            "Let this login delete manifests, and run the command again. Or delete what is "
            f"attached to that digest, and the tags {referrers.fallback_tag(digest)}*, with the "
            "registry's own tools.",
            detail="\n".join(refusals[:1]),
        )


def _claims(certificate: Certificate) -> dict[str, object]:
    """The predicates by type. Each level has its own, so a policy need only ask if it is there.

    Kyverno holds every attestation of a type to its conditions, and so would refuse a release
    that has a certificate at `cpu` beside its certificate at `gpu`.
    """
    name = {"image": certificate.image}
    levels = {LEVEL.format(each): name for each in LEVELS if reaches(certificate.level, each)}
    return {IMAGE_SIGNATURE: {}, **levels}


def _statement(store: Store, subject: Manifest, kind: str, predicate: object) -> bytes:
    about = {"name": store.reference.name, "digest": {"sha256": hex_of(subject.digest)}}
    return canonical_json(
        {"_type": STATEMENT_TYPE, "subject": [about], "predicateType": kind, "predicate": predicate}
    )


def _bundles(store: Store, manifests: list[Manifest]) -> list[bytes]:
    blobs = (store.files_of(each).get(SIGNATURE_TYPE) for each in manifests)
    return [store.blob(blob.digest) for blob in blobs if blob]


@contextmanager
def _warning_if_refused() -> Iterator[None]:
    """Warn if attachments are refused: the release is whole, and only other tools miss them."""
    try:
        yield
    except referrers.NotListed as refusal:
        terminal.warn(refusal)


def _list_envelopes(store: Store, digest: str, bundles: Iterable[bytes]) -> None:
    """Repeat the bundles' envelopes under the tag sha256-HEX.att, where cosign 2 kept them.

    Kyverno's ClusterPolicy checks a key's signatures only there. What is under the tag stays,
    whoever wrote it.
    """
    if not (envelopes := [each for each in map(keyed_envelope_in, bundles) if each]):
        return
    tag = attestation_tag(digest)
    present = store.manifest(tag)
    with store.well_formed(f"list of attestations under {tag}"):
        layers = {each["digest"]: each for each in present.data["layers"]} if present else {}
    if not (new := {digest_of(each): each for each in envelopes if digest_of(each) not in layers}):
        return
    layers |= {
        name: store.put_blob(_ENVELOPE_TYPE, each) | _ANNOTATIONS for name, each in new.items()
    }
    _write_layers(store, tag, layers)


def _write_layers(store: Store, tag: str, layers: dict[str, dict[str, object]]) -> None:
    """Write a list of signatures, keyed by digest, as cosign 2 did: an image with a layer each."""
    names = sorted(layers)
    config = {
        "architecture": "",
        "os": "",
        "config": {},
        "history": [{} for _ in names],
        "rootfs": {"type": "layers", "diff_ids": names},
    }
    data = {
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "config": store.put_blob(_CONFIG_TYPE, canonical_json(config)),
        "layers": [layers[name] for name in names],
    }
    if not layers:  # or two empty lists would be one manifest, and be deleted together
        data["annotations"] = {referrers.EMPTIED: tag}
    write_list(store, tag, Manifest(canonical_json(data), OCI_MANIFEST))


def _signatures_attached(store: Store, digest: str) -> list[Manifest]:
    return [
        each
        for each in referrers.attached(store, digest)
        if any(kind.startswith(_SIGNATURE_KINDS) for kind in store.files_of(each))
    ]


def _signature_tags(store: Store, digest: str) -> list[str]:
    """The tags of cosign 2's kind that hold a signature of this digest."""
    return [tag for tag in referrers.cosign_tags(digest) if store.artifact(tag)]


def _clear(store: Store, tag: str) -> None:
    """Delete a tag's list of signatures, or empty it where the registry deletes nothing."""
    try:
        store.delete_tagged(tag)
    except Failed:
        _write_layers(store, tag, {})
