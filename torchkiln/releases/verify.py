"""Checks a published image against its certificates, without pulling a layer."""

from contextlib import suppress
from dataclasses import replace

from torchkiln.errors import BadInput, Failed, Refused
from torchkiln.formats.levels import Level, reaches
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Store
from torchkiln.releases.found import Verified
from torchkiln.releases.indexes import entries_of, reason_in_notice
from torchkiln.releases.state import DISTRUST, RepositoryState
from torchkiln.signing.cosign import PublicKey


def verify(
    store: Store,
    reference: Reference,
    min_level: Level = "cpu",
    key: PublicKey | None = None,
    platform: str | None = None,
    preferred: str | None = None,
) -> Verified:
    """Verify an image; or of an index every image, or only that of `platform` if it is given.

    The result is for that platform, or else for the `preferred` one if the index has it.
    """
    images = require_images(store, reference)
    if platform and platform not in images:
        raise Failed(f"{reference} has no image for {platform}, only for {', '.join(images)}.")
    state, passed = RepositoryState(store, key), {}
    for name in [platform] if platform else images:
        image = images[name]
        label = f"{reference} for {name}" if image.index_digest else reference
        digest = image.manifest.digest
        if revoked := state.withdrawals.of_digest("revoked", digest):  # it may have no signature
            raise Refused("revoked", f"{label} was {revoked[0].record}", "Use another release.")
        state.find_unlisted_certificates(digest)
        passed[name] = verified = state.examine(reference, image)
        state.require_not_revoked(label, digest, image.config, verified.content)
        if not reaches(verified.certificate.level, min_level):
            raise Refused(
                "level-too-low",
                f"{label} is certified at `{verified.certificate.level}`, below `{min_level}`.",
                detail="\n".join(verified.ignored),
            )
    chosen = passed.get(preferred or "") or next(iter(passed.values()))
    if not chosen.image.index_digest:
        return chosen
    platforms = {name: images[name].manifest.digest for name in passed}
    unread = {name: error for each in passed.values() for name, error in each.unread.items()}
    return replace(chosen, platforms=platforms, unread=unread)


def require_images(store: Store, reference: Reference) -> dict[str, RemoteImage]:
    """The one image that a reference names, or all of its index, by platform."""
    with suppress(BadInput):  # an index of several
        if not (image := require_image(store, reference)).index_digest:
            return {image.config.platform: image}
    index, images = store.manifest(reference.version), {}
    if index and (reason := reason_in_notice(store, index)):
        cause = f"{reference} has no good release left. The last one was {reason}"
        raise Refused("revoked", cause, "Push a fixed image.")
    for platform, digest in (index and entries_of(store, index)) or []:
        image = require_image(store, reference.with_digest(digest))
        if image.index_digest or platform in images or image.config.platform != platform:
            cause = f"{reference} is an index that does not have one image for each platform."
            raise Refused("tag-moved", cause, DISTRUST)
        images[platform] = replace(image, index_digest=index.digest if index else None)
    if not images:
        raise Failed(f"{reference} is an index with no image in it.")
    return images


def require_image(store: Store, reference: Reference) -> RemoteImage:
    if not (image := store.image(reference.version)):
        raise Failed(f"There is no image {reference}.", "Check the name and the tag.")
    return image
