"""Copies a repository's releases with their evidence.

The order is withdrawals, layers, certificates and order tags, release, alias. So wherever a copy is
cut short, no release is there without its certificate, or without its revocation. The target's own
withdrawals stay in force, and its aliases follow from both sites' records.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from torchkiln.errors import Failed, KilnError, Unavailable
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.registry import Denied, Manifest, Store
from torchkiln.registry.copying import Copier
from torchkiln.releases import tags
from torchkiln.releases.aliases import leave_revoked, settle
from torchkiln.releases.found import RankedTag, Release, Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.withdrawals import StoredWithdrawal, new_withdrawal
from torchkiln.signing.attestations import copy_attestations, fetch_attestations, remove_signatures
from torchkiln.signing.cosign import PublicKey

_READ_AHEAD = 32
_FRESH_SECONDS = 30


@dataclass
class Mirrored:
    source: str
    target: str
    releases: dict[str, str] = field(default_factory=dict)
    """The digest of each chosen release, all of which the target now has."""
    written: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Releases that are not valid, with the reason."""


class Mirror:
    def __init__(self, source: Store, target: Store, copier: Copier, key: PublicKey | None = None):
        self._source, self._target = RepositoryState(source, key), RepositoryState(target, key)
        self._copier = copier
        self._result = Mirrored(str(source.reference), str(target.reference))
        self._aliases = {
            alias: variants
            for alias, variants in self._source.aliases().items()
            if alias in self._source.listing.tags
        }
        try:
            self._was_there = self._target.listing.tags
        except Denied:  # Quay and others deny access to a repository that does not exist
            self._was_there = set()
        self._copied: set[str] = set()
        """The ids of the source's withdrawals."""
        self._held_by_old_records: set[str] = set()
        self._revoked: set[str] = set()
        """The digests of the copied releases that are revoked at the target."""
        self.unread: dict[str, KilnError] = {}
        """Why the revocations of a copied release's ancestor could not be read, by repository."""

    def copy(self, wanted: str | None, *, current: bool, aliases: bool) -> Mirrored:
        """Copy the releases of a variant, an alias, a release tag or a digest; or with None all."""
        chosen = self._choose(wanted)
        variants = {each.variant for each in chosen}
        if current:
            needed = {tag for alias in self._aliases for tag in self._behind(alias)}
            chosen = [each for each in chosen if each.tag in needed]
        self._copy_withdrawals()
        self._copy_releases(self._source.ranked(among={each.tag for each in chosen}))
        if aliases and (chosen or self._was_there):
            self._settle_aliases(variants)
        self._remove_revoked_signatures()
        if not chosen:  # only now, since the alias may name nothing because of a revocation
            raise self._no_release(wanted, " that an alias names")
        return self._result

    def _choose(self, wanted: str | None) -> list[tags.ReleaseTag]:
        chosen = [
            each
            for each in self._source.listing.releases
            if wanted in (None, each.variant, each.tag)
            or each.is_of(wanted)
            or each.variant in self._aliases.get(str(wanted), ())
        ]
        if not chosen:
            raise self._no_release(wanted)
        return chosen

    def _no_release(self, wanted: str | None, which: str = "") -> Failed:
        what = f" of {wanted}{which}" if wanted else which
        return Failed(f"{self._result.source} has no release{what}.", "Check the name.")

    def _behind(self, alias: str) -> list[str]:
        """The releases that an alias names; and for one older than the sharing, what began it."""
        source, found = self._source, []
        for digest in source.named_by(alias):
            for each in (release for release in source.listing.releases if release.is_of(digest)):
                found.append(each.tag)
                if alias not in (each.variant, source.shared_alias_of(each.tag)):
                    found.append(next(source.ranked(each.variant)).release.tag)
        return found

    def _copy_withdrawals(self) -> None:
        """Copy the records, and then the lifts, so that what was held twice is never free."""
        source, target = self._source, self._target
        found = [
            (tag, e) for tag in source.withdrawal_tags() for e in source.withdrawals.under(tag)
        ]
        for tag, stored in found:
            self._copied.add(stored.id)
            self._copier.copy_blobs(source.store, target.store, stored.manifest)
            if tag == tags.withdrawal_tag("held", stored.record.digest) and not stored.record.nonce:
                self._translate_old_hold(tag, stored)
            if new := target.withdrawals.copy_from(
                source.store, tag, stored.manifest, self._copier
            ):
                self._note(new)
        for _, stored in found:
            lifted = source.store.manifest(stored.lift_tag)
            if lifted and not target.withdrawals.is_lifted(stored):
                self._copier.copy(source.store, target.store, stored.lift_tag, lifted)
                self._note(stored.lift_tag)
        target.refresh()

    def _translate_old_hold(self, tag: str, stored: StoredWithdrawal) -> None:
        """Lift a hold that the first torchkiln undid, which it showed only by moving the alias."""
        source, target, digest = self._source, self._target, stored.record.digest
        if source.withdrawals.is_lifted(stored) or target.withdrawals.is_lifted(stored):
            return
        if source.own_holds(digest):
            self._held_by_old_records.add(digest)
        # A target that already has this hold may have rolled back itself, which left no record.
        elif all(each.manifest != stored.manifest for each in target.withdrawals.under(tag)):
            target.lift([stored], f"{source.store.reference} had moved its alias back to it")

    def _copy_releases(self, ranked: Iterator[RankedTag]) -> None:
        """Copy in batches, which are judged again if their layers take long.

        A copy may take hours, in which a release may be revoked.
        """
        waiting, done = list(islice(ranked, _READ_AHEAD)), 1
        while waiting:
            batch = waiting[: max(1, 2 * done)]
            # A release that used up the last batch's time has its layers there now.
            expires = time.monotonic() + _FRESH_SECONDS if done else math.inf
            with self._source.store.fetched(self._fetch, batch):
                done = self._copy_until(expires, [self._source.judge(each) for each in batch])
            waiting = [*waiting[done:], *islice(ranked, done)]

    def _fetch(self, found: RankedTag) -> None:
        """Ask the source what copying a release will ask. It is safe in threads."""
        self._source.fetch(found)
        if found.image:
            self._missing_artifacts(found.release.tag, found.image.manifest.digest)
            fetch_attestations(self._source.store, found.image.manifest.digest)

    def _copy_until(self, expires: float, releases: list[Release]) -> int:
        """Copy releases in turn, and return how many. Only blobs, which name nothing, go ahead."""
        source, target = self._source.store, self._target.store
        with suppress(Failed, Unavailable):  # A lasting fault is met again in its release's turn.
            manifests = [each for release in releases for each in self._new_manifests(release)]
            self._copier.copy_small_blobs(source, target, manifests)
        for done, release in enumerate(releases):
            tag, verified = release.reference.version, release.verified
            if verified and tag not in self._was_there:
                self._copier.report(tag)
                self._copier.copy_blobs(source, target, verified.image.manifest)
            if time.monotonic() > expires:
                return done
            if verified:
                self._copy_release(release, verified)
                self.unread |= verified.unread
            elif not release.revoked:
                self._result.left_out[tag] = str(release.problem and release.problem.cause)
        return len(releases)

    def _new_manifests(self, release: Release) -> list[Manifest]:
        """The image and the evidence of a valid release that the target lacks."""
        tag = release.reference.version
        if tag in self._was_there or not release.verified:
            return []
        image = release.verified.image.manifest
        attached = [] if release.revoked else fetch_attestations(self._source.store, image.digest)
        return [image, *self._missing_artifacts(tag, image.digest).values(), *attached]

    def _copy_release(self, release: Release, verified: Verified) -> None:
        source, target = self._source, self._target
        tag, manifest = release.reference.version, verified.image.manifest
        is_there = tag in self._was_there and target.has_release(tag, manifest.digest)
        if not is_there:
            # With no tag at first, or a `prune` would take its certificates for a crash's remains.
            self._copier.copy(source.store, target.store, manifest.digest, manifest)
        if release.revoked:
            self._keep_revoked(verified, release.revoked)
        elif not release.is_from_side_branch and (not is_there or target.is_from_side_branch(tag)):
            self._keep_held(release, verified)
        for name, artifact in self._missing_artifacts(tag, manifest.digest).items():
            self._copier.copy(source.store, target.store, name, artifact)
            self._note(name)
        if not (is_there or target.has_release(tag, manifest.digest)):
            target.store.put_manifest(tag, manifest)
            self._note(tag)
        if release.revoked or target.is_revoked(verified.image):
            self._revoked.add(manifest.digest)
        else:
            copy_attestations(source.store, target.store, manifest.digest, self._copier)
        self._result.releases[tag] = manifest.digest

    def _keep_revoked(self, verified: Verified, cause: Withdrawal) -> None:
        """Revoke a release by a record of its own, if the target cannot see why it is revoked."""
        target, image, content = self._target, verified.image, verified.content
        digest = image.manifest.digest
        is_known = target.revocation_of(digest, content)
        if not (is_known or target.withdrawn_ancestor("revoked", image.config, content)):
            target.withdraw(new_withdrawal("revoked", digest, cause.reason, content))

    def _keep_held(self, release: Release, verified: Verified) -> None:
        """Hold a new release if a withdrawal of the target's own would have applied to it."""
        target, digest, content = self._target, verified.image.manifest.digest, verified.content
        records = [*target.in_force("revoked"), *target.in_force("held")]
        if all(each.id in self._copied for each in records):
            return
        if any(each.id not in self._copied for each in target.own_holds(digest)):
            return
        cause = target.rollback_past(release.variant, release.position, self._copied)
        lookalike = target.withdrawn_lookalike(release.variant, content)
        if lookalike and lookalike.id not in self._copied:
            cause = lookalike.record
        if cause:
            hold = new_withdrawal("held", digest, cause.reason, content, target=cause.target)
            target.withdraw(hold)

    def _missing_artifacts(self, release: str, digest: str) -> dict[str, Manifest]:
        """The certificates and order tags that the target lacks, in the order of writing."""
        store, listing, found = self._source.store, self._source.listing, {}
        for tag in (*listing.certificates(digest), *listing.order_tags(release)[::-1]):
            if tag not in self._was_there:
                if not (manifest := store.manifest(tag)):
                    raise Failed(f"{store.reference} lists {tag}, but does not serve it.")
                found[tag] = manifest
        return found

    def _note(self, tag: str) -> None:
        self._target.note(tag)
        self._result.written.append(tag)

    def _settle_aliases(self, variants: set[str]) -> None:
        for alias, members in self._aliases.items():
            if variants.intersection(members):
                ahead = {digest for each in members for digest in self._ahead_of(alias, each)}
                barred = (ahead - {*self._target.named_by(alias)}) | self._held_by_old_records
                if settle(self._target, alias, barred).has_moved:
                    self._note(alias)
        self._result.written += leave_revoked(self._target)

    def _remove_revoked_signatures(self) -> None:
        """Make standard tools refuse all that is revoked at the target, chosen or not."""
        target = self._target
        if any(tag.startswith("revoked-") for tag in {*self._was_there, *self._result.written}):
            images = (each.image for each in target.ranked() if each.image)
            self._revoked.update(e.manifest.digest for e in images if target.is_revoked(e))
        for digest in sorted(self._revoked):
            remove_signatures(target.store, digest)

    def _ahead_of(self, alias: str, variant: str) -> list[str]:
        """The digests that the source ranks above its alias, such as unsigned ones."""
        source = self._source
        named = source.named_by(alias)
        ahead: list[str] = []
        for each in source.ranked(variant):
            digest = each.image.manifest.digest if each.image else ""
            if digest in named:
                release = source.judge(each)
                return [] if release.revoked or release.held else ahead
            ahead.append(digest)
        return []
