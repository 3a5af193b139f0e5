"""Copies a repository's releases with their evidence.

The order is revocations and holds, layers, certificates, release, alias. So wherever a copy is cut
short, no release is there without its certificate, or without its revocation.
"""

from dataclasses import dataclass, field

from torchkiln.errors import Failed
from torchkiln.publish import tags
from torchkiln.publish.aliases import advance, named_by, point
from torchkiln.publish.attestations import copy_attestations
from torchkiln.publish.copying import Copier
from torchkiln.publish.history import releases
from torchkiln.publish.release import is_released
from torchkiln.publish.revoke import leave_revoked
from torchkiln.publish.signing import PublicKey
from torchkiln.registry import Denied, Manifest, Store


@dataclass
class Mirrored:
    source: str
    target: str
    releases: dict[str, str] = field(default_factory=dict)
    """The digest of each chosen release, all of which the target now has."""
    written: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Releases that are not valid, with the reason."""


@dataclass
class Mirror:
    source: Store
    target: Store
    copier: Copier
    key: PublicKey | None = None

    def __post_init__(self) -> None:
        self._theirs = tags.Listing(self.source.tags())
        try:
            self._ours = tags.Listing(self.target.tags())
        except Denied:  # Quay and others deny access to a repository that does not exist
            self._ours = tags.Listing([])
        self._result = Mirrored(str(self.source.reference), str(self.target.reference))

    def copy(self, wanted: str | None, *, current: bool, aliases: bool) -> Mirrored:
        """`wanted` is a variant, a release tag or a digest; None takes all."""
        chosen = self._choose(wanted, current)
        self._copy_artifacts(self._theirs.withdrawals)
        others = {each.tag for each in self._theirs.releases} - {each.tag for each in chosen}
        listing = tags.Listing(self._theirs.tags - others)
        for release in releases(self.source, key=self.key, listing=listing):
            tag = release.reference.version
            if release.verified:
                self._copy_release(tag, release.verified.image.manifest)
            elif not release.revoked:
                self._result.left_out[tag] = str(release.problem and release.problem.cause)
        if aliases:
            for variant in sorted({each.variant for each in chosen} & self._theirs.tags):
                self._follow_alias(variant)
            moved = leave_revoked(self.target, self.key, self._result.written)
            self._result.written += [alias for alias, release in moved.items() if release]
        return self._result

    def _choose(self, wanted: str | None, current: bool) -> list[tags.ReleaseTag]:
        chosen = [
            each
            for each in self._theirs.releases
            if wanted in (None, each.variant, each.tag) or each.is_of(wanted)
        ]
        if current:
            named = {alias: named_by(self.source, alias) for alias in self._theirs.aliases}
            chosen = [each for each in chosen if each.is_of(named.get(each.variant))]
        if not chosen:
            what = f"{' of ' + wanted if wanted else ''}{' that an alias names' if current else ''}"
            raise Failed(f"{self.source.reference} has no release{what}.", "Check the name.")
        return chosen

    def _copy_release(self, tag: str, manifest: Manifest) -> None:
        is_there = tag in self._ours.tags and is_released(self.target, tag, manifest.digest)
        if not is_there:
            self.copier.report(tag)
            self.copier.copy_blobs(self.source, self.target, manifest)
        self._copy_artifacts(self._theirs.certificates(manifest.digest))
        if not (is_there or is_released(self.target, tag, manifest.digest)):
            self.target.put_manifest(tag, manifest)
            self._result.written.append(tag)
        copy_attestations(self.source, self.target, manifest.digest, self.copier)
        self._result.releases[tag] = manifest.digest

    def _copy_artifacts(self, names: list[str]) -> None:
        for tag in names:
            if tag not in self._ours.tags:
                if not (manifest := self.source.manifest(tag)):
                    raise Failed(f"{self.source.reference} lists {tag}, but does not serve it.")
                self.copier.copy(self.source, self.target, tag, manifest)
                self._result.written.append(tag)

    def _follow_alias(self, variant: str) -> None:
        """Copy the source's alias, rollbacks too, unless the target withdrew or superseded it."""
        wanted, before = self.source.manifest(variant), named_by(self.target, variant)
        if not wanted or wanted.digest == before:
            return
        if wanted.digest in self._result.releases.values() and self._may_follow(before, wanted):
            point(self.target, variant, wanted)
        elif advance(self.target, variant, self.key, self._result.written)[1] == before:
            return
        self._result.written.append(variant)

    def _may_follow(self, before: str | None, wanted: Manifest) -> bool:
        theirs, digest = self._theirs, wanted.digest
        if theirs.has("revoked", digest) or self._ours.has("revoked", digest):
            return False
        if self._ours.has("held", digest) and not theirs.has("held", digest):
            return False
        return not before or theirs.has("held", before) or bool(theirs.certificates(before))
