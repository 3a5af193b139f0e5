"""All that a repository says: its tags, the order of its releases, and what was withdrawn.

`order.current` chooses among `RepositoryState.releases`, and `aliases.py` points the alias there.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, groupby, islice, takewhile, tee

from torchkiln import terminal
from torchkiln.errors import BadInput, Failed, KilnError, Refused, Unavailable
from torchkiln.formats.image import STEPS, ImageConfig
from torchkiln.formats.order import COMMIT_DIGITS, MEDIA_TYPE, OrderRecord, Revision
from torchkiln.formats.withdrawal import KINDS, Content, Kind, Withdrawal
from torchkiln.reference import Reference
from torchkiln.registry import Denied, Manifest, RemoteImage, Store
from torchkiln.releases import order, tags
from torchkiln.releases.content import (
    ancestors_of,
    content_of,
    is_built_on,
    may_be_rebuild,
    sources_of,
)
from torchkiln.releases.evidence import fetch_certificates, gather
from torchkiln.releases.found import RankedTag, Release, Verified
from torchkiln.releases.indexes import digests_in
from torchkiln.releases.tags import Listing, ReleaseTag
from torchkiln.releases.withdrawals import StoredWithdrawal, Withdrawals
from torchkiln.signing.attestations import Evidence
from torchkiln.signing.cosign import PublicKey

DISTRUST = "Do not use it. Find out who wrote it."


@dataclass(frozen=True)
class _Source:
    """An image that files were copied from, as far as its repository still knows it."""

    digest: str
    config: ImageConfig
    content: Content


class RepositoryState:
    """Reads a repository as far as it is asked. With `key`, only what that key signed is valid.

    Some registries list a tag minutes late, so it also remembers the tags that it has been told of.
    """

    def __init__(self, store: Store, key: PublicKey | None = None):
        self.store, self.key = store, key
        self.withdrawals = Withdrawals(store, self.content_of)
        self.noted: set[str] = set()
        """The tags that count as present, though the registry may not list them yet."""
        self._listing: Listing | None = None
        self._records: list[StoredWithdrawal] = []
        self._in_force: list[StoredWithdrawal] | None = None
        self._sound: dict[Kind, Iterator[Content]] = {}
        self._related: dict[str, RepositoryState | None] = {}
        self._unread: dict[str, KilnError] = {}
        self._sources: dict[str, _Source | None] = {}

    # Tags

    @property
    def listing(self) -> Listing:
        if self._listing is None:
            self._listing = Listing([*self.store.tags(), *self.noted]).without_lookalikes(
                self.noted
            )
        return self._listing

    def note(self, *names: str) -> None:
        """Count these tags as present, whether or not the registry lists them yet."""
        self.noted.update(names)
        if self._listing and not self._listing.tags.issuperset(names):
            self._listing = Listing([*self._listing.tags, *names]).without_lookalikes(self.noted)

    def put(self, tag: str, manifest: Manifest) -> None:
        self.store.put_manifest(tag, manifest)
        self.note(tag)

    def refresh(self) -> None:
        """Forget what another command may have changed since it was read."""
        self._listing = self._in_force = None
        self._sound = {}
        for related in filter(None, self._related.values()):
            related.refresh()

    def find_unlisted(self, variant: str, digest: str) -> None:
        """Ask by name for the release tag, or the latest order tag, of what an alias names."""
        own = [r.tag for r in self.listing.releases if r.variant == variant and r.is_of(digest)]
        if own:
            top = next(self.ranked(variant))
            if top.release.tag in own:
                return
            wanted = tags.order_tag(own[0], top.position + order.STEP)
        elif image := self.store.image(digest):
            wanted = tags.release_tag(variant, image.config, digest)
        else:
            return
        if self.store.manifest(wanted):
            self.note(wanted)

    def find_unlisted_certificates(self, digest: str) -> None:
        self.note(*self.store.unlisted_tags(tags.certificate_prefix(digest)))

    def has_release(self, tag: str, digest: str) -> bool:
        """Whether the release tag exists. It is refused if it names another digest."""
        if not (present := self.store.manifest(tag)):
            return False
        if present.digest != digest:
            raise Refused(
                "tag-moved",
                f"{self.store.reference.with_tag(tag)} already names {present.digest}, "
                "and a release never changes its meaning.",
                "Find out who wrote that tag.",
            )
        self.note(tag)
        return True

    def is_release(self, tag: str) -> bool:
        """Whether a tag has a release's form, and is not known to be someone's own."""
        return tags.is_release(tag) and tag not in self.listing.others

    def name_of(self, digest: str) -> str:
        """The release tag of a digest, or else the digest."""
        return next((each.tag for each in self.listing.releases if each.is_of(digest)), digest)

    # Aliases

    def aliases(self) -> dict[str, list[str]]:
        """The variants behind each alias, whether or not its tag exists. Shared ones come last."""
        shared = self.shared_aliases()
        return {each: [each] for each in self.listing.variants if each not in shared} | shared

    def shared_aliases(self) -> dict[str, list[str]]:
        """The variants that share each alias. A variant's highest record says which it is in."""
        highest: dict[str, tuple[int, str]] = {}
        for release in self.listing.releases:
            for position in set(self.listing.positions(release.tag)) - {order.SIDE_BRANCH}:
                known = highest.get(release.variant, (0, ""))
                highest[release.variant] = max(known, (position, release.tag))
        members: dict[str, set[str]] = defaultdict(set)
        for variant, (_, tag) in highest.items():
            if alias := self.shared_alias_of(tag):
                members[alias] |= {variant, *({alias} & {*self.listing.variants})}
        return {alias: sorted(members[alias]) for alias in sorted(members)}

    def shared_alias_of(self, release: str) -> str | None:
        record = self._order_record(release)
        return record.shared_alias if record else None

    def named_by(self, tag: str) -> list[str]:
        """The digests of the images that a pull of this tag may get now."""
        return digests_in(self.store, self.store.manifest(tag))

    # Order

    def releases(
        self, variant: str | None = None, among: Collection[str] | None = None
    ) -> Iterator[Release]:
        """The releases, the highest first. Each is judged shortly before it is reached."""
        return self.store.read_each(self.ranked(variant, among), self.fetch, self.judge)

    def contents(self, among: Iterable[RankedTag]) -> Iterator[tuple[str, RemoteImage, Content]]:
        """The tag, the image and the content of each of these releases that has an image."""
        images = ((each.release.tag, each.image) for each in among if each.image)
        return self.store.read_each(
            images,
            lambda each: self._fetch_certificates(each[1]),
            lambda each: (*each, self.content_of(each[1])),
        )

    def judge(self, found: RankedTag) -> Release:
        tag, variant = found.release.tag, found.release.variant
        reference = self.store.reference.with_tag(tag)
        if not (image := found.image):
            return Release(reference, variant, problem=Failed(found.problem))
        digest, verified, problem = image.manifest.digest, None, None
        try:
            verified = self.examine(reference, image)
        except Denied:
            raise
        except Failed as error:
            problem = error.with_traceback(None)
        if verified:
            content, held = verified.content, verified.held
        else:
            content = self.content_of(image)
            held = next((each.record for each in self.holds_on(digest, content)[::-1]), None)
        stored = self.revocation_of(digest, content)
        revoked = stored.record if stored else None
        if verified and not revoked:
            revoked = self.inherited_revocation(image.config, content)
        is_aside = self.is_from_side_branch(tag)
        return Release(
            reference, variant, image, verified, problem, revoked, held, found.position, is_aside
        )

    def fetch(self, found: RankedTag) -> None:
        """Ask the registry what `judge` will ask. It is safe in threads."""
        if found.image:
            self._fetch_certificates(found.image)
            for kind in KINDS:
                self.store.manifest(tags.withdrawal_tag(kind, found.image.manifest.digest))

    def _fetch_certificates(self, image: RemoteImage) -> None:
        fetch_certificates(self.store, self.listing.certificates(image.manifest.digest))

    def ranked(
        self, variant: str | None = None, among: Collection[str] | None = None
    ) -> Iterator[RankedTag]:
        """The release tags, the highest first. A day's images are read before any is yielded.

        A release that has no order tag, as from the first torchkiln, ranks by its image's date.
        """
        days = self.by_day(variant, among)
        read = self.store.read_each(chain.from_iterable(days), self.rank, self.rank)
        for of_one_day in days:
            found = list(islice(read, len(of_one_day)))
            yield from (each for each in found if not each.image)
            dated = [(each, tags.created(each.image.config)) for each in found if each.image]
            dated.sort(key=lambda pair: (pair[0].position, pair[1]), reverse=True)
            yield from (each for each, _ in dated)

    def rank(self, release: ReleaseTag) -> RankedTag:
        """Read a release's image. It is safe in threads."""
        try:
            if image := self.store.image(release.tag):
                return RankedTag(release, self._position(release.tag, image), image)
            problem = f"There is no image {self.store.reference.with_tag(release.tag)}."
        except Denied:
            raise
        except (Failed, BadInput) as error:
            problem = error.cause
        return RankedTag(release, 0, None, problem)

    def by_day(
        self, variant: str | None = None, among: Collection[str] | None = None
    ) -> list[list[ReleaseTag]]:
        """The release tags of each day, the latest day first. Only the list of tags is read."""

        def day(release: ReleaseTag) -> str:
            positions = self.listing.positions(release.tag)
            return order.day_of(positions[-1]) if positions else release.day

        wanted = [
            each
            for each in self.listing.releases
            if variant in (None, each.variant) and (among is None or each.tag in among)
        ]
        return [list(found) for _, found in groupby(sorted(wanted, key=day, reverse=True), day)]

    def claims(self, variant: str) -> Iterator[order.Claim]:
        """Each release's claim, the highest first. A tag that only looks like one has none."""
        images = ((each.release.tag, each.image) for each in self.ranked(variant) if each.image)
        own = (
            (tag, image)
            for tag, image in images
            if tag == tags.release_tag(variant, image.config, image.manifest.digest)
        )
        return self.store.read_each(
            own, lambda each: self._order_record(each[0]), lambda each: self.claim_of(*each)
        )

    def claim_of(self, release: str, image: RemoteImage) -> order.Claim:
        position, inputs = self._position(release, image), image.config.inputs
        if record := self._order_record(release):
            facts = record.revision, inputs, record.shared_alias, record.recorded
            return order.Claim(release, position, *facts)
        return order.Claim(release, position, revision_in(image.config), inputs)

    def record_claim(self, claim: order.Claim) -> None:
        tag = tags.order_tag(claim.release, claim.position)
        record = OrderRecord(
            release=claim.release,
            position=claim.position,
            revision=claim.revision,
            shared_alias=claim.shared_alias,
            recorded=datetime.now(UTC),
        )
        try:
            if not self.store.manifest(tag):
                self.store.put_artifact(tag, MEDIA_TYPE, {MEDIA_TYPE: record.dump().encode()})
        except Failed:  # where tags are immutable, a push of the same image may have come first
            if not self.store.manifest(tag):
                raise
        self.note(tag)

    def is_from_side_branch(self, release: str) -> bool:
        """Whether only branches other than the release branch have pushed this release."""
        return self.listing.positions(release) == [order.SIDE_BRANCH]

    # Certificates

    def evidence(
        self, image: RemoteImage, key: PublicKey | None
    ) -> tuple[list[Evidence], list[str]]:
        """The image's valid certificates, the best first; and what is wrong with the others."""
        return gather(self.store, image, self.listing.certificates(image.manifest.digest), key)

    def content_of(self, image: RemoteImage) -> Content:
        valid, _ = self.evidence(image, None)
        return content_of(image.config, valid[0].certificate.packages if valid else None)

    def examine(self, reference: Reference, image: RemoteImage) -> Verified:
        """Judge an image's tag and certificates. Whether it is revoked is for the caller to ask."""
        digest, tag = image.manifest.digest, reference.version
        if self.is_release(tag) and tags.names_another_digest(tag, digest):
            cause = f"The release tag {reference} has been moved to another image, {digest}."
            raise Refused("tag-moved", cause, DISTRUST)
        valid, problems = self.evidence(image, self.key)
        if not valid:
            wanted = f"{'valid ' if problems else ''}certificate"
            if self.key and problems:
                wanted += f" that is signed by {self.key.source}"
            raise Refused(
                "no-certificate",
                f"{reference} ({digest[:19]}) has no {wanted}.",
                "Use a tag that `torchkiln push` published.",
                detail="\n".join(problems),
            )
        variants = {each.certificate.variant for each in valid}
        own_tags = {tags.release_tag(variant, image.config, digest) for variant in variants}
        is_own = reference.digest or tag in own_tags | variants
        if not is_own and self._is_anothers(tag, valid):
            cause = f"{reference} names an image that was released as {min(own_tags)}."
            raise Refused("tag-moved", cause, DISTRUST)
        holds = self.holds_on(digest, content_of(image.config, valid[0].certificate.packages))
        held = holds[-1].record if holds else None
        is_copy = all(each.is_copy for each in valid)
        unread = {} if is_copy else self.unread_ancestors(image.config)
        by_digest = reference.with_digest(digest)
        return Verified(by_digest, image, valid, bool(self.key), problems, held, unread)

    # Withdrawals

    def require_not_revoked(
        self, name: object, digest: str | None, config: ImageConfig, content: Content
    ) -> None:
        """Refuse an image if it, its content, or any image that it is built on was revoked.

        An image that is built on a held one only gets a warning.
        """
        if stored := self.revocation_of(digest, content):
            record, fix = stored.record, "Use another release."
            if record.digest == digest:
                raise Refused("revoked", f"{name} was {record}", fix)
            other = self.name_of(record.digest)
            raise Refused("revoked", f"{name} has the content of {other}, which was {record}", fix)
        self.require_no_revoked_ancestor(name, config, content)
        if found := self.withdrawn_ancestor("held", config, content):
            ancestor, hold = found
            terminal.warn(f"{name} is built on {ancestor}, which was {hold}")

    def require_no_revoked_ancestor(
        self, name: object, config: ImageConfig, content: Content, *, is_new: bool = False
    ) -> None:
        if found := self.withdrawn_ancestor("revoked", config, content, is_new=is_new):
            ancestor, record = found
            fix = "Publish a fix of that image, and build this one on it."
            raise Refused("revoked", f"{name} is built on {ancestor}, which was {record}", fix)

    def is_revoked(self, image: RemoteImage) -> bool:
        """Whether an image, its content, or any image that it is built on was revoked."""
        content = self.content_of(image)
        return bool(
            self.revocation_of(image.manifest.digest, content)
            or self.withdrawn_ancestor("revoked", image.config, content)
        )

    def revocation_of(self, digest: str | None, content: Content) -> StoredWithdrawal | None:
        """The revocation of this digest, which nothing lifts, or else one of this content."""
        if digest and (own := self.withdrawals.of_digest("revoked", digest)):
            return own[0]
        return next((each for each in self.in_force("revoked") if each.is_of(content)), None)

    def holds_on(self, digest: str | None, content: Content) -> list[StoredWithdrawal]:
        """The holds in force on this content in this variant, and then those on this digest."""
        of_content = [
            each
            for each in self.in_force("held")
            if each.record.digest != digest and each.is_of(content)
            if not each.content or each.content.name == content.name
            if not (digest and self._spares(each, digest))
        ]
        return [*of_content, *self.own_holds(digest)] if digest else of_content

    def own_holds(self, digest: str) -> list[StoredWithdrawal]:
        """The holds in force that name this very digest."""
        return list(filter(self._is_in_force, self.withdrawals.of_digest("held", digest)))

    def in_force(self, kind: Kind) -> list[StoredWithdrawal]:
        """The records of this kind that are not lifted."""
        if self._in_force is None:
            found: dict[str, StoredWithdrawal] = {}
            for tag in sorted(self.withdrawal_tags(), key=tags.is_of_content):
                # A content tag adds something only if a record's image has been pruned.
                if tags.is_of_content(tag) and all(each.content for each in found.values()):
                    break
                for stored in self.withdrawals.under(tag):
                    if stored.id not in found or not found[stored.id].content:
                        found[stored.id] = stored
            self._records = list(found.values())
            self._in_force = list(filter(self._is_in_force, self._records))
        return [each for each in self._in_force if each.record.kind == kind]

    def lifted(self, kind: Kind) -> list[StoredWithdrawal]:
        """The records of this kind that are no longer in force."""
        in_force = {each.id for each in self.in_force(kind)}
        return [e for e in self._records if e.record.kind == kind and e.id not in in_force]

    def is_withdrawn_again(
        self, records: Sequence[StoredWithdrawal], content: Content, reason: str, request: str
    ) -> bool:
        """Whether this very command freed this content before one of these records was written."""
        if not records:
            return False
        earlier = (each for kind in KINDS for each in self.lifted(kind) if each.is_of(content))
        lifts = filter(None, map(self.withdrawals.lift_of, earlier))
        seen = {id for e in lifts if (e.request, e.reason) == (request, reason) for id in e.ends}
        return bool(seen) and any(each.id not in seen for each in records)

    def withdrawal_tags(self) -> list[str]:
        """The first tag of each digest's or content's records, also if it is not listed yet."""
        for kind in KINDS:
            self.note(*self.store.unlisted_tags(f"{kind}-"))
        return self.listing.withdrawals

    def withdrawn_lookalike(self, variant: str, content: Content) -> StoredWithdrawal | None:
        """The withdrawal of an older torchkiln's image from which this one cannot be told apart.

        It no longer counts once a good release above it looks the same: that was its fix.
        """
        for stored in (each for kind in KINDS for each in self.in_force(kind)):
            if stored.content and may_be_rebuild(content, stored.content):
                for release in self.releases(variant):
                    if release.digest == stored.record.digest:
                        return stored
                    if release.is_good and release.verified:
                        as_if_older = release.verified.content.model_copy(update={"steps": None})
                        if may_be_rebuild(content, as_if_older):
                            break
                else:
                    return stored
        return None

    def unfixed_parent(self, variant: str, config: ImageConfig, content: Content) -> Release | None:
        """A parent's revoked release on this base that an older torchkiln built, with no fix since.

        A child that is built now has other layers, but may have that release's content.
        """
        parents = (name for name, steps in ancestors_of(config) if steps)
        for related in (each for name in parents for each in self._repositories_of(name)):
            if not related.in_force("revoked"):
                continue
            for release in takewhile(lambda each: not each.is_good, related.releases(variant)):
                old = release.verified.content if release.verified and release.revoked else None
                if old and not old.steps and old.base == content.base:
                    return release
        return None

    def inherited_revocation(self, config: ImageConfig, content: Content) -> Withdrawal | None:
        """The revocation of an image that this one is built on. Its reason names that image."""
        if not (found := self.withdrawn_ancestor("revoked", config, content)):
            return None
        name, record = found
        return record.model_copy(update={"reason": f"it is built on {name}: {record.reason}"})

    def withdrawn_ancestor(
        self, kind: Kind, config: ImageConfig, content: Content, *, is_new: bool = False
    ) -> tuple[str, Withdrawal] | None:
        """The name and the record of a withdrawn image that this one is built on.

        `is_new` says that this one has yet to be released.
        """
        return next(self.withdrawn_ancestors(kind, config, content, is_new=is_new), None)

    def withdrawn_ancestors(
        self, kind: Kind, config: ImageConfig, content: Content, *, is_new: bool = False
    ) -> Iterator[tuple[str, Withdrawal]]:
        for name, steps in ancestors_of(config):
            for related in self._repositories_of(name):
                for stored in related.in_force(kind):
                    good = related._contents_not_withdrawn(kind)
                    if stored.content:
                        is_ancestor = is_built_on(content, stored.content, steps, good)
                    else:  # it was pruned first, so only its digest is known
                        is_ancestor = stored.record.digest == content.base
                    if is_ancestor and (is_new or not related._had_a_fix(stored, config, steps)):
                        yield related._full_name_of(stored.record.digest), stored.record
        for name, digest in sources_of(config):
            for related in self._repositories_of(name):
                yield from related._withdrawals_of_source(kind, name, digest, config.platform)

    def unread_ancestors(self, config: ImageConfig) -> dict[str, KilnError]:
        """Why an ancestor's revocations could not be read, by its repository."""
        found, entries = {}, [*ancestors_of(config), *sources_of(config)]
        readable = [(each, mark) for name, mark in entries for each in self._repositories_of(name)]
        for name, mark in entries:
            error, redirected = self._unread.get(name), self._related[self.store.redirected(name)]
            copies = (each for each, its_mark in readable if its_mark == mark and each._has(mark))
            if error and not redirected and not any(copies):
                found[self._full_name(name)] = error
        for name, digest in sources_of(config):
            for related in self._repositories_of(name):
                if source := related._source(name, digest, config.platform):
                    found |= related.unread_ancestors(source.config)
        return found

    def _has(self, mark: str | None) -> bool:
        """Whether a release has this digest or hash of its steps, as an ancestor's mirror does."""
        images = (each.image for each in self.ranked() if each.image)
        return any(mark in (e.manifest.digest, e.config.labels.get(STEPS)) for e in images)

    def _withdrawals_of_source(
        self, kind: Kind, name: str, digest: str, platform: str
    ) -> Iterator[tuple[str, Withdrawal]]:
        """The withdrawals of an image that files were copied from, and of its own ancestors."""
        if not (source := self._source(name, digest, platform)):
            records = [each for each in self.in_force(kind) if each.record.digest == digest]
        elif kind == "held":
            records = self.holds_on(source.digest, source.content)
        else:
            records = list(filter(None, [self.revocation_of(source.digest, source.content)]))
        for stored in records:
            yield self._full_name_of(stored.record.digest), stored.record
        if source:
            yield from self.withdrawn_ancestors(kind, source.config, source.content)

    def _source(self, name: str, digest: str, platform: str) -> _Source | None:
        if digest not in self._sources:
            image, source = self.store.image(digest, platform), None
            if not image and "/" not in name:  # the builder's engine had it, by its content id
                images = (each.image for each in self.ranked() if each.image)
                image = next((each for each in images if each.config.content_id == digest), None)
            if image:
                source = _Source(image.manifest.digest, image.config, self.content_of(image))
            elif pruned := self.withdrawals.pruned(digest):
                runtime = {"Labels": pruned.labels}
                config = ImageConfig(platform=platform, created="", layers=[], runtime=runtime)
                source = _Source(digest, config, pruned.made_of)
            self._sources[digest] = source
        return self._sources[digest]

    def _had_a_fix(self, stored: StoredWithdrawal, child: ImageConfig, steps: str | None) -> bool:
        """Whether a released child is built on a fix that was pruned since, or is not mirrored.

        A fix that adds a step begins with the revoked layers. `push` saw that fix, or it would
        have refused a child that was built after the revocation.
        """
        old, time = stored.content, tags.moment(stored.record.time or "")
        if stored.record.kind != "revoked" or not (old and old.steps and steps and time):
            return False
        present = (each.image.config.labels.get(STEPS) for each in self.ranked() if each.image)
        return steps != old.steps and tags.created(child)[0] > time and steps not in present

    def _full_name_of(self, digest: str) -> str:
        reference, name = self.store.reference, self.name_of(digest)
        return str(reference.with_digest(digest) if name == digest else reference.with_tag(name))

    def rollback_past(
        self, variant: str, position: int, ignored: Collection[str] = ()
    ) -> Withdrawal | None:
        """The hold of a rollback that would have passed a release at this position.

        `ignored` are the ids of holds that do not count.
        """
        found = None
        for release in self.releases(variant):
            if release.position <= position:
                break
            if release.is_good:
                return None
            if release.held and release.digest:
                own = (e.record for e in self.own_holds(release.digest) if e.id not in ignored)
                found = next(own, found)
        return found

    def withdraw(self, record: Withdrawal) -> None:
        self.note(self.withdrawals.write(record))
        self._in_force = None

    def lift(
        self, records: Sequence[StoredWithdrawal], reason: str, request: str | None = None
    ) -> None:
        if records:
            self.withdrawals.lift(records, reason, request)
            self._in_force = None

    def _is_in_force(self, stored: StoredWithdrawal) -> bool:
        if self.withdrawals.is_lifted(stored):
            return False
        # The first torchkiln wrote no nonce, and undid a rollback by moving the alias alone.
        record = stored.record
        return bool(record.nonce) or record.kind == "revoked" or not self._is_named(record.digest)

    def _spares(self, hold: StoredWithdrawal, digest: str) -> bool:
        """Whether the hold's rollback went back to this digest. Older records do not say."""
        return self._is_named(digest) if hold.is_converted else hold.record.target == digest

    def _is_named(self, digest: str) -> bool:
        own = (each for each in self.listing.releases if each.is_of(digest))
        return any(digest in self.named_by(each.variant) for each in own)

    def _contents_not_withdrawn(self, kind: Kind) -> Iterator[Content]:
        """The good releases' contents. Every child asks for them, and each is read only once."""
        self._sound[kind], copy = tee(self._sound.get(kind) or self._read_contents(kind))
        return copy

    def _read_contents(self, kind: Kind) -> Iterator[Content]:
        for _, image, content in self.contents(self.ranked()):
            digest = image.manifest.digest
            if kind == "held" and self.holds_on(digest, content):
                continue
            if not self.revocation_of(digest, content):
                yield content

    def _repositories_of(self, ancestor: str) -> Iterator["RepositoryState"]:
        """The repository beside this one, as at a mirror, and the one that the image names."""
        beside = ancestor.rpartition("/")[2]
        for name in dict.fromkeys([beside, self.store.redirected(ancestor), ancestor]):
            if name not in self._related:
                self._related[name] = self._open(name)
                if name == ancestor and (error := self._unread.get(name)):
                    terminal.warn(
                        f"{self.store.reference} is built on {self._full_name(name)}, whose "
                        f"revocations could not be read. {error.cause}"
                    )
            if related := self._related[name]:
                yield related

    def _full_name(self, name: str) -> str:
        return name if "/" in name else f"{self.store.reference.name.rpartition('/')[0]}/{name}"

    def _open(self, name: str) -> "RepositoryState | None":
        store = None
        with suppress(ValueError):  # any image may have this label, with any text in it
            store = self.store.related(name)
        if not store:
            return None
        related = RepositoryState(store)
        try:
            related.in_force("revoked")
        except (Denied, Unavailable) as error:
            if not isinstance(error, Denied) and store.reference.host == self.store.reference.host:
                raise
            self._unread[name] = error.with_traceback(None)
            return None
        return related

    def _position(self, release: str, image: RemoteImage) -> int:
        positions = self.listing.positions(release)
        return positions[-1] if positions else order.position_at(tags.created(image.config)[0])

    def _order_record(self, release: str) -> OrderRecord | None:
        """The release's last record. Its tag gives the position, so a corrupt one stops nothing."""
        if not (positions := self.listing.positions(release)):
            return None
        tag = tags.order_tag(release, positions[-1])
        try:
            return OrderRecord.parse(self.store.artifact_file(tag, MEDIA_TYPE), tag)
        except Denied:
            raise
        except (Failed, BadInput):
            return None

    def _is_anothers(self, tag: str, valid: list[Evidence]) -> bool:
        """Whether the tag is a release or an alias that this image has no right to.

        A certificate of the variant gives the right to a shared alias. It may be a later release's.
        """

        def shares(evidence: Evidence) -> bool:
            certificate = evidence.certificate
            return (certificate.variant, certificate.shared_alias) == (variant, tag)

        variant = valid[0].certificate.variant
        if self.is_release(tag):
            return True
        if any(map(shares, valid)):
            return False
        if tag not in self.shared_aliases():
            return tag in self.listing.aliases
        images = (each.image for each in self.ranked(variant) if each.image)
        return not any(any(map(shares, self.evidence(image, self.key)[0])) for image in images)


def revision_in(config: ImageConfig) -> Revision:
    """The revision that an image's own labels name."""
    commit = config.labels.get("org.opencontainers.image.revision", "")[:COMMIT_DIGITS]
    return Revision(began=tags.created(config)[0], commit=commit or None)
