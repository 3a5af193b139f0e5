"""Withdraws an image for good. The record is written before the alias moves."""

from dataclasses import dataclass

from torchkiln.errors import Failed
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.publish.aliases import advance, named_by
from torchkiln.publish.signing import PublicKey
from torchkiln.publish.tags import Listing, names_another_digest, withdrawal_tag
from torchkiln.publish.verify import require_image
from torchkiln.publish.withdrawals import withdraw, withdrawal_of
from torchkiln.reference import Reference
from torchkiln.registry import Store


@dataclass(frozen=True)
class Revocation:
    reference: Reference
    record: Withdrawal
    is_new: bool
    aliases: dict[str, str | None]
    """Each alias that named it, with its new release; None where no good release is left."""


def revoke(store: Store, reference: Reference, reason: str, key: PublicKey | None) -> Revocation:
    digest = require_image(store, reference).manifest.digest
    if names_another_digest(reference.version, digest):
        cause = f"The release tag {reference} has been moved to another image, {digest}."
        raise Failed(cause, "Name the image that you mean by its digest.")
    earlier = withdrawal_of(store, Listing(store.tags()), "revoked", digest)
    record = earlier or withdraw(store, "revoked", digest, reason)
    aliases = leave_revoked(store, key, fresh=[withdrawal_tag("revoked", digest)])
    return Revocation(reference.with_digest(digest), record, not earlier, aliases)


def leave_revoked(store: Store, key: PublicKey | None, fresh: list[str]) -> dict[str, str | None]:
    """Move each alias that names a revoked digest. Returns the release that it names now."""
    listing, moved = Listing([*store.tags(), *fresh]), {}
    for alias in listing.aliases:
        if (digest := named_by(store, alias)) and listing.has("revoked", digest):
            _, now = advance(store, alias, key, fresh)
            moved[alias] = _release_of(listing, alias, now) if now and now != digest else None
    return moved


def _release_of(listing: Listing, variant: str, digest: str) -> str:
    named = (each for each in listing.releases if each.variant == variant and each.is_of(digest))
    return next((each.tag for each in named), digest)
