"""Checks a published image against its certificates, without pulling a layer."""

from dataclasses import dataclass

from torchkiln.errors import Failed, Refused
from torchkiln.formats.certificate import Certificate
from torchkiln.formats.levels import Level, reaches
from torchkiln.formats.results import Packages
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.publish import tags
from torchkiln.publish.evidence import Evidence, gather
from torchkiln.publish.signing import PublicKey
from torchkiln.publish.withdrawals import withdrawal_of
from torchkiln.reference import Reference
from torchkiln.registry import Blob, RemoteImage, Store


@dataclass(frozen=True)
class Verified:
    reference: Reference
    """By digest."""
    image: RemoteImage
    evidence: list[Evidence]
    """The highest level first, and then the latest. With a key, only what that key signed."""
    authenticated: bool
    ignored: list[str]
    """Why each of its other certificates does not count."""
    held: Withdrawal | None

    @property
    def certificate(self) -> Certificate:
        return self.evidence[0].certificate

    @property
    def certificates(self) -> list[Certificate]:
        return [each.certificate for each in self.evidence]

    @property
    def packages(self) -> Packages | None:
        listed = [each.packages for each in self.certificates if each.packages]
        return max(listed, key=lambda each: each.details is not None, default=None)

    @property
    def sbom(self) -> Blob | None:
        return next((each.sbom for each in self.evidence if each.sbom), None)


def verify(
    store: Store, reference: Reference, min_level: Level = "cpu", key: PublicKey | None = None
) -> Verified:
    image = require_image(store, reference)
    listing = tags.Listing(store.tags())
    if revoked := withdrawal_of(store, listing, "revoked", image.manifest.digest):
        raise Refused("revoked", f"{reference} was {revoked}", "Use another release.")
    verified = examine(store, listing, reference, image, key)
    if not reaches(verified.certificate.level, min_level):
        raise Refused(
            "level-too-low",
            f"{reference} is certified at `{verified.certificate.level}`, below `{min_level}`.",
            detail="\n".join(verified.ignored),
        )
    return verified


def require_image(store: Store, reference: Reference) -> RemoteImage:
    if not (image := store.image(reference.version)):
        raise Failed(f"There is no image {reference}.", "Check the name and the tag.")
    return image


def examine(
    store: Store,
    listing: tags.Listing,
    reference: Reference,
    image: RemoteImage,
    key: PublicKey | None,
) -> Verified:
    """Judge its tag and its certificates. Whether it is revoked is for the caller to ask."""
    digest, tag = image.manifest.digest, reference.version
    if tags.names_another_digest(tag, digest):
        cause = f"The release tag {reference} has been moved to another image, {digest}."
        raise Refused("tag-moved", cause, "Do not use it. Find out who wrote it.")
    valid, problems = gather(store, image, listing.certificates(digest), key)
    if not valid:
        wanted = f"{'valid ' if problems else ''}certificate"
        if key and problems:
            wanted += f" that is signed by {key.source}"
        cause = f"{reference} ({digest[:19]}) has no {wanted}."
        raise Refused(
            "no-certificate",
            cause,
            "Use a tag that `invoke push` published.",
            detail="\n".join(problems),
        )
    variants = {each.certificate.variant for each in valid}
    own_tags = {tags.release_tag(variant, image.config, digest) for variant in variants}
    if (tags.is_release(tag) or tag in listing.aliases) and tag not in own_tags | variants:
        cause = f"{reference} names an image that was released as {min(own_tags)}."
        raise Refused("tag-moved", cause, "Do not use it. Find out who wrote it.")
    held = withdrawal_of(store, listing, "held", digest)
    return Verified(reference.with_digest(digest), image, valid, key is not None, problems, held)
