"""Works out what `prune` may delete. It only reads. Whatever it does not recognise is kept."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import Literal

from torchkiln.build.labels import BASE_CONTENT, VARIANT
from torchkiln.certify.records import ImageResults
from torchkiln.errors import BadInput, Failed
from torchkiln.formats.built_wheels import wheels_of
from torchkiln.hashing import hex_of
from torchkiln.registry import Denied, Manifest, RemoteImage, Store
from torchkiln.releases import order, tags
from torchkiln.releases.candidates import staged_checks
from torchkiln.releases.indexes import digests_in
from torchkiln.releases.state import RepositoryState
from torchkiln.signing.cosign import PublicKey

CANDIDATE_DAYS = 14

Kind = Literal["index", "release", "candidate", "base", "wheel", "record", "evidence"]


@dataclass(frozen=True)
class Policy:
    keep: int
    """How many good releases of each variant. The current one always stays."""
    older_than: timedelta | None = None
    variants: frozenset[str] = frozenset()
    """The variants to prune. If it is empty, all are."""
    pinned: frozenset[str] = frozenset()
    """The digests and content ids that stay because a lock names them."""


@dataclass(frozen=True)
class Removal:
    kind: Kind
    digest: str
    """For `evidence`, that of the image, which is gone already."""
    tags: list[str]
    """All that name the digest, the release first."""
    evidence: dict[str, str] = field(default_factory=dict)
    """The digest under each tag that is about it."""

    @property
    def name(self) -> str:
        return next(iter([*self.tags, *self.evidence]), self.digest)


@dataclass
class Retention:
    store: Store
    policy: Policy
    key: PublicKey | None = None
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    _images: dict[str, RemoteImage | None] = field(default_factory=dict)

    def removals(self) -> list[Removal]:
        """What may go, in the order of deleting: an index goes before its images."""
        with self.store.fetched(self._fetch, self._names):
            return self._removals()

    def _fetch(self, tag: str) -> None:
        if tags.is_release(tag):
            self.store.image(tag)
        else:
            self.store.manifest(tag)

    def _removals(self) -> list[Removal]:
        old = self._old_releases()
        spared = self._named_by(tag for tag in self._manifests if self._is_kept(tag, old))
        released = self._named_by(old) - spared
        candidates = self._stale_candidates(spared | released)
        kept = self._named_by(filter(self._may_name_an_image, self._manifests))
        kept -= released | candidates
        bases = self._unused_bases(kept | spared) - spared - released
        gone = released | candidates | bases
        indexes = {
            manifest.digest
            for tag, manifest in self._manifests.items()
            if self._may_name_an_image(tag) and manifest.digest not in gone | spared
            if gone.intersection(digests_in(self.store, manifest))
        }
        evidence = self._evidence(gone, spared)
        groups: dict[Kind, set[str]] = {
            "index": indexes,
            "release": released,
            "candidate": candidates,
            "base": bases,
            "wheel": self._unused_wheels(kept | spared) - spared,
            "record": self._spent_records(gone) - spared,
        }
        found = [
            Removal(kind, digest, self._tags_of(digest), evidence.pop(digest, {}))
            for kind, digests in groups.items()
            for digest in sorted(digests, key=self._tags_of)
        ]
        return found + [Removal("evidence", digest, [], left) for digest, left in evidence.items()]

    @cached_property
    def _state(self) -> RepositoryState:
        return RepositoryState(self.store, self.key)

    @cached_property
    def _listing(self) -> tags.Listing:
        return self._state.listing

    @cached_property
    def _variants(self) -> list[str]:
        return self._listing.variants

    @cached_property
    def _names(self) -> list[str]:
        # Each deleted release leaves a record, which names no image and so need not be read.
        return sorted(tag for tag in self._listing.tags if not tags.is_derived(tag, "pruned"))

    @cached_property
    def _manifests(self) -> dict[str, Manifest]:
        return {t: m for t in self._names if (m := self.store.manifest(t))}

    def _old_releases(self) -> set[str]:
        """The expired release tags below each variant's last kept good release."""
        old = set()
        for variant in filter(self._is_selected, self._variants):
            good = (r for r in self._state.releases(variant) if r.is_good)
            if not (last := next(islice(good, max(self.policy.keep - 1, 0), None), None)):
                continue
            is_below, is_long_superseded = False, not self.policy.older_than
            for claim in self._state.claims(variant):
                if is_below and is_long_superseded and self._has_expired(claim, variant):
                    old.add(claim.release)
                is_below = is_below or claim.release == last.reference.tag
                is_long_superseded = is_long_superseded or self._has_long_been_good(claim)
        return old

    def _has_long_been_good(self, claim: order.Claim) -> bool:
        """Whether this release has kept the alias from all below it for over `older_than`."""
        if not self._is_old(self._latest(claim.recorded, claim.revision.began)):
            return False
        release = next(self._state.releases(among=[claim.release]), None)
        if not (release and release.is_good and release.verified and release.digest):
            return False
        withdrawals = self._state.withdrawals
        lifts = [withdrawals.lifted_at(e) for e in withdrawals.of_digest("held", release.digest)]
        # An earlier torchkiln recorded no time, but a release is no older than its first test.
        tested = min(max(r.started for r in c.results) for c in release.verified.certificates)
        since = self._latest(*lifts, tags.moment(tested))
        return since is None or self._is_old(since)

    def _is_old(self, time: datetime | None) -> bool:
        age = self.policy.older_than
        return not age or bool(time and self.now - time > age)

    def _has_expired(self, claim: order.Claim, variant: str) -> bool:
        manifest = self._manifests.get(claim.release)
        if not (manifest and (image := self._image(manifest.digest))):
            return False
        if not self._listing.certificates(manifest.digest):  # someone's own tag, by its looks ours
            return False
        if self._state.is_from_side_branch(claim.release):  # it ranks last, however new it is
            age = self.policy.older_than or timedelta(days=CANDIDATE_DAYS)
            if claim.recorded and self.now - claim.recorded <= age:
                return False
        staged = self._staged_at(image)
        if staged and not self._is_stale(staged, variant):  # a revert is on its way
            return False
        created = tags.created(image.config)[0]
        return self._is_old(self._latest(claim.recorded, claim.revision.began, created))

    def _is_kept(self, tag: str, old: set[str]) -> bool:
        """Whether a tag keeps what it names, as all do but our records and old releases."""
        if self._is_pinned(tag):
            return True
        if tag in self._variants or tags.is_release(tag):
            return tag not in old
        is_evidence = tags.subject_of(tag) or tags.ordered_release(tag)
        return not (is_evidence or tags.is_derived(tag, "wheel") or self._may_name_an_image(tag))

    def _is_pinned(self, tag: str) -> bool:
        """Whether a lock names it: by digest, or by content if the base was in the engine."""
        digest, pinned = self._manifests[tag].digest, self.policy.pinned
        image = self._image(digest) if pinned and tags.is_release(tag) else None
        return digest in pinned or bool(image and image.config.content_id in pinned)

    def _may_name_an_image(self, tag: str) -> bool:
        """Whether it is one of our tags that does not keep its image by itself."""
        is_derived = any(tags.is_derived(tag, prefix) for prefix in ("inputs", "index", "base"))
        return is_derived or bool(tags.candidate_variant(tag))

    def _stale_candidates(self, decided: set[str]) -> set[str]:
        stale = set()
        for tag in self._manifests:
            variant = tags.candidate_variant(tag)
            if variant and not self._is_base(tag) and self._is_selected(variant):
                images = map(self._image, self._named_by([tag]) - decided)
                stale |= {i.manifest.digest for i in images if i and self._is_abandoned(i, variant)}
        # Where a registry deletes tag by tag, a crash may have left only this one.
        inputs = self._named_by(tag for tag in self._manifests if tags.is_derived(tag, "inputs"))
        return stale | {
            digest
            for digest in inputs - decided
            if all(tags.is_derived(tag, "inputs") for tag in self._tags_of(digest))
        }

    def _is_abandoned(self, image: RemoteImage, variant: str) -> bool:
        release = tags.release_tag(variant, image.config, image.manifest.digest)
        if self.store.manifest(release):  # it is not listed yet
            return False
        touched = self._latest(tags.created(image.config)[0], self._staged_at(image))
        return self._is_stale(touched or datetime.min.replace(tzinfo=UTC), variant)

    def _is_stale(self, touched: datetime, variant: str | None) -> bool:
        """Whether no runner is still testing a candidate, as once a later build is released."""
        if self.policy.older_than:
            return self.now - touched > self.policy.older_than
        overtaken = (t > touched for name, t in self._released if variant in (None, name))
        return self.now - touched > timedelta(days=CANDIDATE_DAYS) or any(overtaken)

    @cached_property
    def _released(self) -> list[tuple[str, datetime]]:
        return [
            (each.variant, created)
            for each in self._listing.releases
            if not self._state.is_from_side_branch(each.tag)
            for image in map(self._image, self._named_by([each.tag]))
            if image and (created := self._latest(tags.created(image.config)[0]))
        ]

    def _unused_bases(self, kept: set[str]) -> set[str]:
        """The bases that `stage` and `build_cache` uploaded, and that no kept image needs."""
        bases = list(filter(self._is_base, self._manifests))
        needed = set()
        for image in filter(None, map(self._image, kept - self._named_by(bases) if bases else ())):
            needed |= self._named_by([tags.base_tag(image.config.labels.get(BASE_CONTENT, ""))])
            if image_results := self._checks(image):
                needed.add(image_results.spec.bare_base or "")
        unused = filter(None, map(self._image, self._named_by(bases) - needed))
        return {
            image.manifest.digest
            for image in unused
            if self._is_stale(tags.created(image.config)[0], None)
        }

    def _unused_wheels(self, kept: set[str]) -> set[str]:
        """The compiled wheels that no kept image lists."""
        wheels = {tag for tag in self._manifests if tags.is_derived(tag, "wheel")}
        images = filter(None, map(self._image, kept if wheels else ()))
        needed = (tags.wheel_tag(wheel) for each in images for wheel in wheels_of(each.config))
        return self._named_by(wheels) - self._named_by(needed)

    def _is_base(self, tag: str) -> bool:
        """Whether a tag names an uploaded base. A variant named `base` has tags that look alike."""
        if tags.candidate_variant(tag) != "base":
            return tags.is_derived(tag, "base")
        digests = self._named_by([tag])
        labels = [image.config.labels for image in map(self._image, digests) if image]
        is_labelled = any(each.get(VARIANT) == "base" for each in labels)
        return not is_labelled and digests.isdisjoint(self._subjects)

    def _evidence(self, gone: set[str], spared: set[str]) -> dict[str, dict[str, str]]:
        """The evidence of each image that goes, or that an earlier attempt removed, by digest."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        # Our own tags come last, since they are what tells a second attempt to finish.
        for tag, manifest in reversed(self._manifests.items()):
            subject = tags.subject_of(tag) or ""
            if manifest.digest not in spared and (subject in gone or subject in self._lost):
                found[subject][tag] = manifest.digest
        for digest in gone:
            for tag in (t for r in self._tags_of(digest) for t in self._listing.order_tags(r)):
                if tag in self._manifests and self._manifests[tag].digest not in spared:
                    found[digest][tag] = self._manifests[tag].digest
        return found

    @cached_property
    def _subjects(self) -> set[str]:
        """The digests that certificates and staged checks are about."""
        # cosign may keep signatures of other repositories' images here.
        own = (tag for tag in self._manifests if not tag.startswith("sha256-"))
        return {subject for tag in own if (subject := tags.subject_of(tag))}

    @cached_property
    def _lost(self) -> set[str]:
        untagged = self._subjects - self._tags_by_digest.keys()
        return {digest for digest in untagged if not self.store.digest(digest)}

    def _spent_records(self, gone: set[str]) -> set[str]:
        """The order records that were replaced or have no image. A candidate's may yet count."""
        images = (self._tags_by_digest.keys() | self._subjects) - self._lost
        present = {hex_of(digest)[:8] for digest in images}
        going = {hex_of(digest)[:8] for digest in gone}
        spent = set()
        for tag, manifest in self._manifests.items():
            if not (release := tags.ordered_release(tag)):
                continue
            if release in self._manifests:
                is_spent = (
                    release[-8:] not in going and tag != self._listing.order_tags(release)[-1]
                )
            else:
                is_spent = release[-8:] in going or release[-8:] not in present
            spent |= {manifest.digest} if is_spent else set()
        return spent

    def _is_selected(self, variant: str) -> bool:
        return not self.policy.variants or variant in self.policy.variants

    def _named_by(self, names: Iterable[str]) -> set[str]:
        """The digests of these tags' manifests, and of all that those reach as indexes."""
        found, pending = set(), [self._manifests.get(name) for name in names]
        while pending:
            if (manifest := pending.pop()) and manifest.digest not in found:
                found.add(manifest.digest)
                inside = {*digests_in(self.store, manifest)} - found
                pending += map(self.store.manifest, inside)
                found |= inside - {each.digest for each in pending if each}
        return found

    @cached_property
    def _tags_by_digest(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for tag in sorted(self._manifests, key=lambda tag: not tags.is_release(tag)):
            found.setdefault(self._manifests[tag].digest, []).append(tag)
        return found

    def _tags_of(self, digest: str) -> list[str]:
        return self._tags_by_digest.get(digest, [])

    def _image(self, digest: str) -> RemoteImage | None:
        """The image with this digest, or None for an index and for what cannot be read."""
        if digest not in self._images:
            self._images[digest] = None
            try:
                image = self.store.image(next(iter(self._tags_of(digest)), digest))
            except Denied:
                raise
            except (Failed, BadInput):
                return None
            self._images[digest] = image if image and not image.index_digest else None
        return self._images[digest]

    def _checks(self, image: RemoteImage) -> ImageResults | None:
        return staged_checks(self.store, image, self._tags_about.get(image.manifest.digest, []))

    @cached_property
    def _tags_about(self) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for tag in self._manifests:
            found[tags.subject_of(tag)].append(tag)
        return found

    def _staged_at(self, image: RemoteImage) -> datetime | None:
        image_results = self._checks(image)
        return self._latest(tags.moment(image_results.results.started)) if image_results else None

    def _latest(self, *times: datetime | None) -> datetime | None:
        """The latest of these times. One that has not come yet is from a wrong clock."""
        return max((time for time in times if time and time <= self.now), default=None)
