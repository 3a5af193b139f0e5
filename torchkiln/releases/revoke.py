"""Withdraws an image's content for good. The records are written before an alias moves."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torchkiln.errors import Failed
from torchkiln.formats.image import STEPS
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Store
from torchkiln.releases.aliases import leave_revoked
from torchkiln.releases.content import ancestors_of, may_be_rebuild, sources_of
from torchkiln.releases.indexes import reason_in_notice
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.tags import names_another_digest
from torchkiln.releases.verify import require_images
from torchkiln.releases.withdrawals import StoredWithdrawal, new_withdrawal
from torchkiln.signing.cosign import PublicKey


@dataclass(frozen=True)
class Revocation:
    reference: Reference
    record: Withdrawal
    is_new: bool
    aliases: dict[str, str | None]
    """Each alias that named it, with its new release; None where no good release is left."""
    digests: list[str]
    """Every digest that is revoked by it: those that were named, and then `same_content`."""
    platforms: dict[str, str] = field(default_factory=dict)
    """If it was an index: the digest of each of its images, all of which are now revoked."""
    same_content: list[str] = field(default_factory=list)
    """The tags of the other releases of this content, which are revoked with it."""
    is_absent: bool = False
    """Whether the repository no longer has the image."""
    is_repeat: bool = False
    """Whether the same command had already moved the alias off it."""
    held: list[str] = field(default_factory=list)
    """The tags of an earlier torchkiln's releases that may have this content, and are now held."""
    causes: list[StoredWithdrawal] = field(default_factory=list)
    """The records of the named digests whose content has not been released anyway since."""


def revoke(store: Store, reference: Reference, reason: str, key: PublicKey | None) -> Revocation:
    """Revoke what the reference names. The same request with the same reason does so only once."""
    state, request = RepositoryState(store, key), str(reference)
    earlier = _revoked_by(state, request, reason) if _is_alias(state, reference) else []
    # An alias has moved on by the time that a job is retried.
    is_repeat = bool(earlier) and {*earlier}.isdisjoint(state.named_by(reference.version))
    named = {d: store.image(d) for d in earlier} if is_repeat else _what_is_named(state, reference)
    records, is_new = [], False
    for digest, image in named.items():
        was_revoked = bool(state.withdrawals.of_digest("revoked", digest))
        # Only a record of this request tells its retry what the alias named.
        if not was_revoked or (_is_alias(state, reference) and digest not in earlier):
            pruned = None if image else state.withdrawals.pruned(digest)
            content = state.content_of(image) if image else pruned.made_of if pruned else None
            state.withdraw(new_withdrawal("revoked", digest, reason, content, request=request))
        is_new = is_new or not was_revoked
        records.append(state.withdrawals.of_digest("revoked", digest)[0].record)
    causes = [each for each in state.in_force("revoked") if each.record.digest in named]
    held = _hold_lookalikes(state, causes)
    aliases = leave_revoked(state)
    others = _revoke_same_content(state, causes, named)
    images = [image for image in named.values() if image]
    index = next((image.index_digest for image in images), None)
    return Revocation(
        reference.with_digest(index or digest),
        records[-1],
        is_new,
        aliases,
        [*named, *others.values()],
        {each.config.platform: each.manifest.digest for each in images if each.index_digest},
        list(others),
        is_absent=not images,
        is_repeat=is_repeat,
        held=held,
        causes=causes,
    )


def revoke_copies(done: Revocation, store: Store) -> dict[Reference, str]:
    """Revoke another repository's releases of the same content. Return each one's digest."""
    state = RepositoryState(store)
    if not state.listing.releases:
        return {}
    causes = [each for each in done.causes if not state.withdrawals.is_lifted(each)]
    found = _revoke_same_content(state, causes, (), skips_children=True) if causes else {}
    return {store.reference.with_tag(tag): digest for tag, digest in found.items()}


def releases_built_on(digests: Collection[str], store: Store) -> dict[Reference, str]:
    """The releases in a store that are built on these revoked images, each with its digest."""
    state, found = RepositoryState(store), {}
    children = (
        each
        for each in state.ranked()
        if each.image and (ancestors_of(each.image.config) or sources_of(each.image.config))
    )
    for tag, image, content in state.contents(children):
        ancestors = state.withdrawn_ancestors("revoked", image.config, content)
        if any(record.digest in digests for _, record in ancestors):
            found[store.reference.with_tag(tag)] = image.manifest.digest
    return found


def _is_alias(state: RepositoryState, reference: Reference) -> bool:
    return not (reference.digest or state.is_release(reference.version))


def _revoked_by(state: RepositoryState, request: str, reason: str) -> list[str]:
    """The digests that this very command has revoked before."""
    records = (each.record for each in state.in_force("revoked"))
    return [each.digest for each in records if (each.request, each.reason) == (request, reason)]


def _what_is_named(state: RepositoryState, reference: Reference) -> dict[str, RemoteImage | None]:
    """The images to revoke, by digest. A mirror may still have one that was pruned here."""
    store, manifest = state.store, state.store.manifest(reference.version)
    if reference.digest and not manifest and state.listing.releases:
        return {reference.digest: None}
    if manifest and _is_alias(state, reference) and reason_in_notice(store, manifest):
        cause = f"{reference} names no image: all of its releases were withdrawn."
        raise Failed(cause, "Name a release or a digest; `torchkiln catalog` lists them.")
    images = require_images(store, reference).values()
    for image in images:
        digest = image.manifest.digest
        if state.is_release(reference.version) and names_another_digest(reference.version, digest):
            cause = f"The release tag {reference} has been moved to another image, {digest}."
            raise Failed(cause, "Name the image that you mean by its digest.")
    return {image.manifest.digest: image for image in images}


def _revoke_same_content(
    state: RepositoryState,
    causes: list[StoredWithdrawal],
    named: Collection[str],
    *,
    skips_children: bool = False,
) -> dict[str, str]:
    """Give each other release of this content a record of its own. Return their digests by tag.

    They then stay revoked even if the content is released again under a new digest. A child that
    adds no step needs none, as it follows its parent.
    """
    found = {}
    for tag, image, content in state.contents(state.ranked()):
        if (digest := image.manifest.digest) in named:
            continue
        cause = next((each.record for each in causes if each.is_of(content)), None)
        if not cause or (skips_children and state.inherited_revocation(image.config, content)):
            continue
        if not state.withdrawals.of_digest("revoked", digest):
            state.withdraw(new_withdrawal("revoked", digest, cause.reason, content))
        found[tag] = digest
    return found


def _hold_lookalikes(state: RepositoryState, causes: list[StoredWithdrawal]) -> list[str]:
    """Hold an earlier torchkiln's releases that nothing tells apart from the revoked content.

    They record no steps, so one may as well be the sound release before a bad file came in. A hold
    keeps the alias off it, and can be undone. One that an alias names, or that a rollback went
    back to, was preferred to the revoked one on purpose, and stays.
    """
    found, chosen = [], {each.record.target for each in state.in_force("held")}
    chosen |= {digest for alias in state.listing.aliases for digest in state.named_by(alias)}
    older = (e for e in state.ranked() if e.image and STEPS not in e.image.config.labels)
    for tag, image, content in state.contents(older):
        digest = image.manifest.digest
        cause = next((e for e in causes if e.content and may_be_rebuild(e.content, content)), None)
        if (
            not (cause and cause.content)
            or digest in chosen
            or state.revocation_of(digest, content)
        ):
            continue
        earlier = state.withdrawals.of_digest("held", digest)
        if all(each.record.request != cause.id for each in earlier):
            # With these steps on record, a fix that has others is not taken for a rebuild of it.
            suspected = content.model_copy(update={"steps": cause.content.steps})
            revoked = state.name_of(cause.record.digest)
            reason = f"it may have the content of {revoked}: {cause.record.reason}"
            state.withdraw(new_withdrawal("held", digest, reason, suspected, request=cause.id))
        if state.own_holds(digest):
            found.append(tag)
    return found
