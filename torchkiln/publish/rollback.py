"""Moves an alias back. The holds on the later releases are written before it moves."""

from dataclasses import dataclass

from torchkiln.errors import BadInput, Failed, Refused
from torchkiln.publish.aliases import point
from torchkiln.publish.history import PastRelease, releases
from torchkiln.publish.signing import PublicKey
from torchkiln.publish.tags import Listing, created
from torchkiln.publish.verify import require_image
from torchkiln.publish.withdrawals import withdraw
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Store


@dataclass(frozen=True)
class Rollback:
    alias: Reference
    release: Reference
    digest: str
    held: list[Reference]


def roll_back(
    store: Store, variant: str, to: str | None, reason: str, key: PublicKey | None
) -> Rollback:
    """`to` is a release tag or a digest. Every release after the target is held."""
    listing, alias = Listing(store.tags()), store.reference.with_tag(variant)
    if variant not in listing.aliases:
        known = f"Choose from: {', '.join(listing.aliases)}." if listing.aliases else ""
        raise Failed(f"There is no alias {alias}.", known or "Check the name and the registry.")
    current = require_image(store, alias)
    passed: list[PastRelease] = []
    for release in releases(store, variant, key, listing):
        if _is_named(release, to) if to else _precedes(release, current):
            break
        passed.append(release)
    else:
        if to:
            fix = "Give a release tag or a digest; `invoke catalog` lists them."
            raise BadInput(f"{alias} has no release {to}.", fix)
        raise Failed(
            f"{alias} has no earlier good release.",
            "Push a fixed image, or `invoke revoke` this one.",
            detail="\n".join(each.problem.cause for each in passed if each.problem),
        )
    if release.revoked:
        cause = f"{release.reference} was {release.revoked}"
        raise Refused("revoked", cause, "Choose another release.")
    if not release.verified:
        raise release.problem or Failed(f"{release.reference} is not valid.")

    manifest, held = release.verified.image.manifest, {}
    for each in passed:
        if each.image and not (each.revoked or each.held or each.image.manifest == manifest):
            held[each.image.manifest.digest] = each.reference
    for digest in held:
        withdraw(store, "held", digest, reason or f"rolled back to {release.reference.tag}")
    if current.manifest.digest != manifest.digest:
        point(store, variant, manifest)
    return Rollback(alias, release.reference, manifest.digest, list(held.values()))


def _is_named(release: PastRelease, name: str) -> bool:
    return name in (release.reference.tag, release.verified and release.verified.reference.digest)


def _precedes(release: PastRelease, current: RemoteImage) -> bool:
    return (
        release.is_good
        and release.image is not None
        and release.image.manifest.digest != current.manifest.digest
        and created(release.image.config) <= created(current.config)
    )
