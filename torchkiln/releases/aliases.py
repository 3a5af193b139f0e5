"""Points each alias at its highest good release, which `order.current` chooses."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torchkiln.errors import Failed
from torchkiln.formats.withdrawal import MEDIA_TYPE
from torchkiln.registry import Manifest
from torchkiln.releases import order
from torchkiln.releases.found import Release
from torchkiln.releases.indexes import digests_in, index_of, releases_in, revocation_notice
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.tags import Listing, index_tag


@dataclass(frozen=True)
class Settled:
    alias: str
    before: str | None
    now: str | None
    releases: list[Release]
    """The releases that it names, one for each platform. It is empty if none is good."""

    @property
    def has_moved(self) -> bool:
        return self.now != self.before

    def names(self, digest: str) -> bool:
        return any(each.digest == digest for each in self.releases)


def settle(state: RepositoryState, alias: str, barred: Collection[str] = ()) -> Settled:
    """Point an alias at the highest good release of each of its variants, `barred` digests aside.

    If none is good, the alias stays, unless its image is revoked or is built on one that is. Then
    it gets a notice of the revocation in its place, which cannot be pulled.
    """
    store = state.store
    present = store.manifest(alias)
    before = present.digest if present else None
    # Registries have no compare-and-swap, so the state is read again after each write. Of two
    # commands at once, the one that writes last then sees the other's records.
    while True:
        state.refresh()
        named = digests_in(store, present)
        # An index that was made a moment ago may have releases that are not listed yet.
        entries = releases_in(store, present) if present else []
        unlisted = Listing(t for t in entries if t not in state.listing.tags and store.manifest(t))
        members = {*state.shared_aliases().get(alias, ()), *unlisted.variants}
        chosen = _choose(state, sorted({alias, *members}), named, barred)
        images = {each.reference.version: each.image for each in chosen if each.image}
        wanted = present
        if images:
            wanted = index_of(images) if members else next(iter(images.values())).manifest
        elif notice := _notice(state, named):
            wanted = notice
        if not wanted or (present and wanted.digest == present.digest):
            return Settled(alias, before, present.digest if present else None, chosen)
        if members and images:  # under a tag of its own, it outlasts the alias's next move
            state.put(index_tag(wanted.digest), wanted)
        _point(state, alias, wanted)
        present = wanted


def leave_revoked(state: RepositoryState) -> dict[str, str | None]:
    """Move each alias that names a revoked image. Return the releases that each names now."""
    state.refresh()
    moved, aliases = {}, state.aliases()
    for alias in aliases:
        if revoked := _revoked(state, state.named_by(alias)):
            now = settle(state, alias, revoked).releases
            moved[alias] = " and ".join(each.reference.version for each in now) or None
    for tag in sorted(state.listing.others - aliases.keys()):
        moved |= _leave_former_alias(state, tag)
    return moved


def _leave_former_alias(state: RepositoryState, tag: str) -> dict[str, str | None]:
    """Take the revoked images out of an index that variants no longer share."""
    store = state.store
    index = store.manifest(tag)
    entries = releases_in(store, index) if index else []
    if not entries or not (revoked := _revoked(state, state.named_by(tag))):
        return {}
    if all(state.shared_alias_of(each.tag) != tag for each in state.listing.releases):
        images = filter(None, map(store.image, entries))
        evidence = (each for image in images for each in state.evidence(image, None)[0])
        if all(each.certificate.shared_alias != tag for each in evidence):
            return {}  # it is someone's own tag
    kept = {
        each.reference.version: each.image
        for each in state.releases(among=entries)
        if each.image and each.digest not in revoked
    }
    if wanted := index_of(kept) if kept else _notice(state, revoked):
        _point(state, tag, wanted)
    return {tag: " and ".join(kept) or None}


def _choose(
    state: RepositoryState, variants: Sequence[str], named: Collection[str], barred: Collection[str]
) -> list[Release]:
    """Each variant's current release. Of two for one platform, as after a renaming, the newer."""
    # A listed release with no certificate at all has no right to stay.
    listing = state.listing
    releases = [each for each in listing.releases if each.tag not in state.noted]
    listed = {digest for digest in named if any(each.is_of(digest) for each in releases)}
    named = [digest for digest in named if digest not in listed or listing.certificates(digest)]
    found = []
    for variant in variants:
        for digest in named:
            state.find_unlisted(variant, digest)
        allowed = (each for each in state.releases(variant) if each.digest not in barred)
        if release := order.current(allowed, named):
            found.append(release)
    found.sort(key=lambda release: release.position)
    by_platform = {each.image.config.platform: each for each in found if each.image}
    return [by_platform[platform] for platform in sorted(by_platform)]


def _revoked(state: RepositoryState, digests: Iterable[str]) -> list[str]:
    images = filter(None, map(state.store.image, digests))
    return [image.manifest.digest for image in images if state.is_revoked(image)]


def _notice(state: RepositoryState, digests: Iterable[str]) -> Manifest | None:
    """The notice to put in place of these images, if one of them is revoked."""
    for image in filter(None, map(state.store.image, digests)):
        content = state.content_of(image)
        if stored := state.revocation_of(image.manifest.digest, content):
            return revocation_notice(stored.manifest, str(stored.record))
        if record := state.inherited_revocation(image.config, content):
            # An index may name only what is in its own repository.
            copy = state.store.put_artifact(None, MEDIA_TYPE, {MEDIA_TYPE: record.dump().encode()})
            return revocation_notice(copy, str(record))
    return None


def _point(state: RepositoryState, alias: str, manifest: Manifest) -> None:
    try:
        state.put(alias, manifest)
    except Failed as refusal:
        fix = f"If its tags are immutable, set `aliases: false`. {refusal.fix}".strip()
        raise Failed(refusal.cause, fix, detail=refusal.detail) from None
