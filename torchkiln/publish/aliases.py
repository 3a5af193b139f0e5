"""Moves a variant's alias. It names the newest good release, unless a person chose another."""

from collections.abc import Collection

from torchkiln.errors import Failed
from torchkiln.publish.history import releases
from torchkiln.publish.signing import PublicKey
from torchkiln.publish.tags import Listing, created
from torchkiln.registry import Manifest, RemoteImage, Store


def named_by(store: Store, alias: str) -> str | None:
    manifest = store.manifest(alias)
    return manifest.digest if manifest else None


def point(store: Store, alias: str, manifest: Manifest) -> None:
    try:
        store.put_manifest(alias, manifest)
    except Failed as refusal:
        fix = f"If its tags are immutable, set `aliases: false`. {refusal.fix}".strip()
        raise Failed(refusal.cause, fix, detail=refusal.detail) from None


def advance(
    store: Store, variant: str, key: PublicKey | None, fresh: Collection[str] = ()
) -> tuple[str | None, str | None]:
    """Point it at the newest good release, but never backwards, except off a revoked digest.

    Returns the digests that it named before and names now. `fresh` are tags that were just
    written, which some registries are slow to list.
    """
    before = current = named_by(store, variant)
    has_written = False
    # Registries have no compare-and-swap, so the tags are read again after each write. Of two
    # concurrent pushes, the one that writes last then sees the other's release.
    while True:
        listing = Listing([*store.tags(), *fresh])
        good = (each.image for each in releases(store, variant, key, listing) if each.is_good)
        best = next(good, None)
        if not best or best.manifest.digest == current:
            return before, current
        if current and not has_written and _outranks(store, listing, current, best):
            return before, current
        point(store, variant, best.manifest)
        current, has_written = best.manifest.digest, True


def _outranks(store: Store, listing: Listing, digest: str, rival: RemoteImage) -> bool:
    if listing.has("revoked", digest) or not listing.certificates(digest):
        return False
    image = store.image(digest)
    return image is not None and created(image.config) > created(rival.config)
