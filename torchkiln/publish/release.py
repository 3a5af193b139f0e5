"""Writes certificate, release and alias. In that order, a crash is harmless."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from torchkiln.errors import Refused
from torchkiln.formats.certificate import Certificate
from torchkiln.formats.levels import Level
from torchkiln.publish import tags
from torchkiln.publish.aliases import advance
from torchkiln.publish.attestations import attest
from torchkiln.publish.evidence import Evidence, attach, gather
from torchkiln.publish.sbom import sbom_of
from torchkiln.publish.signing import SigningKey
from torchkiln.publish.withdrawals import withdrawal_of
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Store


@dataclass(frozen=True)
class Release:
    reference: Reference
    digest: str
    alias: str | None
    """Only if it names this release."""
    level: Level
    written: list[str]
    """The tags that this push wrote; none if all was there."""
    signed: bool = False
    note: str | None = None
    """Why the alias names another image."""


def write_release(
    store: Store,
    image: RemoteImage,
    certificate: Certificate,
    *,
    alias: bool,
    key: SigningKey | None = None,
    sbom: bool = False,
    report: Callable[[str], None] = lambda step: None,
) -> Release:
    digest, variant = image.manifest.digest, certificate.variant
    public = key.public if key else None
    release = tags.release_tag(variant, image.config, digest)
    reference, listing = store.reference.with_tag(release), tags.Listing(store.tags())
    if revoked := withdrawal_of(store, listing, "revoked", digest):
        fix = f"Fix the image, or run `invoke build --force --image {certificate.image}:{variant}`."
        raise Refused("revoked", f"{reference} cannot be released again. It was {revoked}", fix)
    was_released = is_released(store, release, digest)

    written = []
    # Reuse only what our own key signed, or someone else's SBOM would get our signature.
    trusted, _ = gather(store, image, listing.certificates(digest), public)
    if not any(_covers(each, certificate, sbom) for each in trusted):
        with ExitStack() as stack:
            document = next((each.sbom for each in trusted if each.sbom), None)
            if sbom and not document:
                document = stack.enter_context(sbom_of(store, image, report))
            written.append(attach(store, digest, certificate, key, document))
    if not was_released:
        store.put_manifest(release, image.manifest)
        written.append(release)
    if key:
        signed, _ = gather(
            store, image, tags.Listing([*listing.tags, *written]).certificates(digest), public
        )
        attest(store, image, signed, key)

    named, note = None, None
    if alias:
        before, named = advance(store, variant, public, fresh=[*written, release])
        written += [variant] if named != before else []
        if named != digest:
            held = withdrawal_of(store, listing, "held", digest)
            reason = f"was {held}" if held else "is not the newest release"
            note = f"The alias `{variant}` does not name {release}, which {reason}."
    own_alias = variant if named == digest else None
    return Release(reference, digest, own_alias, certificate.level, written, bool(key), note)


def is_released(store: Store, tag: str, digest: str) -> bool:
    present = store.manifest(tag)
    if present and present.digest != digest:
        raise Refused(
            "tag-moved",
            f"{store.reference.with_tag(tag)} already names {present.digest}, "
            "and a release never changes its meaning.",
            "Find out who wrote that tag.",
        )
    return present is not None


def _covers(evidence: Evidence, certificate: Certificate, needs_sbom: bool) -> bool:
    """Signatures and SBOMs differ each time they are made, so it is the claims that count."""
    known = evidence.certificate
    return known.claims == certificate.claims and bool(known.sbom or not needs_sbom)
