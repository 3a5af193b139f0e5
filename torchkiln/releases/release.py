"""Writes a release: its order tag, its certificate, its tag, and then the alias.

In that order, a crash at any point is harmless.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice, pairwise

from torchkiln.errors import BadInput, Refused
from torchkiln.formats.certificate import Certificate
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.levels import Level
from torchkiln.formats.order import Revision
from torchkiln.formats.withdrawal import Content
from torchkiln.reference import Reference
from torchkiln.registry import Manifest, RemoteImage, Store
from torchkiln.releases import order, tags
from torchkiln.releases.aliases import settle
from torchkiln.releases.candidates import detach_candidate
from torchkiln.releases.content import content_of
from torchkiln.releases.dependants import note_dependant
from torchkiln.releases.evidence import attach
from torchkiln.releases.found import Verified
from torchkiln.releases.state import RepositoryState, revision_in
from torchkiln.releases.withdrawals import StoredWithdrawal, new_withdrawal
from torchkiln.signing.attestations import (
    Evidence,
    attach_attestations,
    remove_signatures,
    sign_attestations,
)
from torchkiln.signing.cosign import PublicKey, SigningKey
from torchkiln.signing.sbom import sbom_of

_ANYWAY = "push --release-anyway REASON"
_MAX_CORRECTIONS = 4


@dataclass(frozen=True)
class PushOutcome:
    reference: Reference
    digest: str
    alias: str | None
    """The variant's alias, if it names this release."""
    level: Level
    written: list[str]
    """The tags that this push wrote; none if all was there."""
    signed: bool = False
    note: str | None = None
    """Why the alias names another image."""
    shared_alias: str | None = None
    """The shared alias, if its index has this release."""


def write_release(
    store: Store,
    image: RemoteImage,
    certificate: Certificate,
    *,
    alias: bool,
    key: SigningKey | None = None,
    trusted: PublicKey | None = None,
    sbom: bool = False,
    report: Callable[[str], None] = lambda step: None,
    revision: Revision | None = None,
    anyway: str | None = None,
) -> PushOutcome:
    """Certify and tag an uploaded image.

    The alias moves only to what `key` signed, or without one to what `trusted` accepts. `revision`
    is what is known of this run. `anyway` is a reason to release withdrawn content.
    """
    digest, variant = image.manifest.digest, certificate.variant
    public = key.public if key else None
    state = _state_for(store, variant, public or trusted)
    release = tags.release_tag(variant, image.config, digest)
    reference = store.reference.with_tag(release)
    content = content_of(image.config, certificate.packages)
    was_released = state.has_release(release, digest)
    is_aside = bool(revision and revision.side_branch)
    require_releasable(state, reference, image.config, certificate, digest, anyway, revision)
    if anyway:
        state.lift(_withdrawals_of(state, digest, content), anyway, _push_request(state))
    note_dependant(store, image.config)

    written, shared_before = [], state.shared_aliases()
    state.find_unlisted_certificates(digest)
    # Reuse only what our own key signed, or someone else's SBOM would get our signature.
    ours, _ = state.evidence(image, public)
    had_claim = was_released and not state.is_from_side_branch(release)
    revision = _completed(revision, image, certificate, ours if had_claim else None)
    is_covered = any(_covers(each, certificate, sbom) for each in ours)
    with ExitStack() as stack:
        document = next((each.sbom for each in ours if each.sbom), None)
        if sbom and not (document or is_covered):  # it takes minutes, so nothing is written yet
            document = stack.enter_context(sbom_of(store, image, report))
        position = _place(state, variant, image, revision, certificate.shared_alias)
        if not (had_claim or anyway or is_aside):
            _hold_if_rolled_past(state, variant, position, digest, content)
        if not is_covered:
            written.append(attach(store, digest, certificate, key, document))
            state.note(*written)
    attestations = []
    if key:  # all is signed first, so that a failure leaves no release
        attestations = sign_attestations(store, image, state.evidence(image, public)[0], key)
    if not was_released:
        state.put(release, image.manifest)
        written.append(release)
    _attach_unless_revoked(state, image, attestations)
    detach_candidate(store, image, variant)

    if not (had_claim or is_aside):
        _correct_order(state, variant)
    done = PushOutcome(reference, digest, None, certificate.level, written, bool(key))
    if alias:
        done = _with_aliases(state, shared_before, done, variant, revision)
    state.refresh()
    state.require_not_revoked(reference, digest, image.config, content)
    return done


def confirm_release(
    store: Store,
    outcome: PushOutcome,
    verified: Verified,
    revision: Revision,
    shared_alias: str | None,
    key: PublicKey | None,
) -> PushOutcome:
    """Record that this run's revision stands at a release that is already published."""
    if revision.side_branch:
        return outcome
    variant, image = verified.certificate.variant, verified.image
    state = _state_for(store, variant, key)
    state.note(outcome.reference.version)
    shared_before = state.shared_aliases()
    _place(state, variant, image, revision, shared_alias)
    if outcome.alias:
        outcome = _with_aliases(state, shared_before, outcome, variant, revision)
    state.require_not_revoked(outcome.reference, outcome.digest, image.config, verified.content)
    return outcome


def complete_attestations(store: Store, verified: Verified, key: SigningKey) -> None:
    """Attach what a published release lacks, as after a killed push or an earlier torchkiln."""
    attestations = sign_attestations(store, verified.image, verified.evidence, key)
    _attach_unless_revoked(RepositoryState(store), verified.image, attestations)


def require_releasable(
    state: RepositoryState,
    name: object,
    config: ImageConfig,
    certificate: Certificate,
    digest: str | None,
    anyway: str | None,
    revision: Revision | None,
) -> None:
    """Refuse an image whose content was withdrawn, or that is built on a revoked one.

    It writes nothing. `digest` is None if the image has not been uploaded.
    """
    content, variant = content_of(config, certificate.packages), certificate.variant
    selector = f"--image {certificate.image}:{variant}"
    if anyway and revision and revision.side_branch:
        cause = f"--release-anyway would lift a withdrawal from {revision.side_branch}."
        raise BadInput(cause, "Run it on the release branch.")
    if digest and (own := state.withdrawals.of_digest("revoked", digest)):
        command = f"torchkiln build --force test {_ANYWAY} {selector}"
        fix = f"Fix the image. To release the same content under a new digest, run `{command}`."
        raise Refused("revoked", f"{name} cannot be released again. It was {own[0].record}", fix)
    is_new = not (digest and state.has_release(tags.release_tag(variant, config, digest), digest))
    state.require_no_revoked_ancestor(name, config, content, is_new=is_new)
    if anyway:
        records = _withdrawals_of(state, digest, content)
        if state.is_withdrawn_again(records, content, anyway, _push_request(state)):
            raise Refused(
                records[-1].record.kind,
                f"{name} was released anyway for this reason before, and has since been "
                f"{records[-1].record}",
                "If this is a retried job, nothing is left to do. Otherwise give a new reason.",
            )
        return
    stored = state.revocation_of(digest, content)
    # A push that was held as it arrived may have to be run again.
    if is_new and not stored and not (digest and state.own_holds(digest)):
        stored = next(iter(state.holds_on(digest, content)), None)
    command = f"`torchkiln {_ANYWAY} {selector}`"
    if stored:
        raise Refused(
            stored.record.kind,
            f"{name} is a rebuild of {state.name_of(stored.record.digest)}, with the same content. "
            f"That was {stored.record}",
            f"Fix the image. To release it as it is, run {command}.",
        )
    if is_new and (stored := state.withdrawn_lookalike(variant, content)):
        raise Refused(
            stored.record.kind,
            f"{name} may be a rebuild of {state.name_of(stored.record.digest)}: it has the same "
            f"base, packages and variables. That was {stored.record}",
            "An earlier torchkiln built that one, so their files cannot be compared. "
            f"If you have fixed a file or a command, run {command} once.",
        )
    if is_new and (parent := state.unfixed_parent(variant, config, content)):
        raise Refused(
            "revoked",
            f"{name} may be built on a rebuild of {parent.reference}, which was {parent.revoked}",
            "An earlier torchkiln built that one, so their files cannot be compared. "
            f"Publish a fix of it first, or run {command}.",
        )


def _withdrawals_of(
    state: RepositoryState, digest: str | None, content: Content
) -> list[StoredWithdrawal]:
    revocations = [each for each in state.in_force("revoked") if each.is_of(content)]
    return [*revocations, *state.holds_on(digest, content)]


def _push_request(state: RepositoryState) -> str:
    return f"push {state.store.reference}"


def _attach_unless_revoked(
    state: RepositoryState, image: RemoteImage, attestations: list[Manifest]
) -> None:
    """Attach a release's attestations, and take them back if a `revoke` got in between."""
    if not attestations or state.is_revoked(image):
        return
    attach_attestations(state.store, image.manifest.digest, attestations)
    state.refresh()
    if state.is_revoked(image):
        remove_signatures(state.store, image.manifest.digest)


def _state_for(store: Store, variant: str, key: PublicKey | None) -> RepositoryState:
    state = RepositoryState(store, key)
    for digest in state.named_by(variant):
        state.find_unlisted(variant, digest)
    return state


def _place(
    state: RepositoryState,
    variant: str,
    image: RemoteImage,
    revision: Revision,
    shared_alias: str | None,
) -> int:
    """Record where a push ranks, and return the release's position."""
    tag, now = tags.release_tag(variant, image.config, image.manifest.digest), datetime.now(UTC)
    new, own = order.Claim(tag, 0, revision, image.config.inputs, shared_alias), None
    if tag in state.listing.tags and not state.is_from_side_branch(tag):
        own = state.claim_of(tag, image)
    position = order.position_for(new, own, _claims_to_the_alias(state, variant), now)
    if position is None:
        return state.claim_of(tag, image).position
    if own and order.began(revision, now) <= order.began(own.revision, now):
        # Only git showed this to be a revert. Runs without git need a time to compare with.
        new = replace(new, revision=revision.model_copy(update={"began": now}))
    state.record_claim(replace(new, position=position))
    return position


def _correct_order(state: RepositoryState, variant: str) -> None:
    """Put two pushes that ran at once, and did not see each other, into git's order."""
    for _ in range(_MAX_CORRECTIONS):
        state.refresh()
        pairs = pairwise(islice(_claims_to_the_alias(state, variant), 3))
        if not (wrong := [(a, b) for a, b in pairs if order.is_ancestor(a.revision, b.revision)]):
            return
        upper, lower = wrong[0]
        state.record_claim(replace(lower, position=upper.position + 1))


def _claims_to_the_alias(state: RepositoryState, variant: str) -> Iterator[order.Claim]:
    return (each for each in state.claims(variant) if not state.is_from_side_branch(each.release))


def _hold_if_rolled_past(
    state: RepositoryState, variant: str, position: int, digest: str, content: Content
) -> None:
    """Keep a slow pipeline from taking the alias from a rollback that would have passed it."""
    hold = state.rollback_past(variant, position)
    if hold and not state.own_holds(digest):
        state.withdraw(new_withdrawal("held", digest, hold.reason, content, target=hold.target))


def _completed(
    revision: Revision | None,
    image: RemoteImage,
    certificate: Certificate,
    earlier: list[Evidence] | None,
) -> Revision:
    """Fill in what the run does not know. `earlier` are a released image's certificates."""
    if earlier is None:
        given = revision.model_dump(exclude_none=True) if revision else {}
        return Revision(**revision_in(image.config).model_dump() | given)
    if not revision or revision.began:
        return revision or Revision()
    # A further certificate reuses the image checks. New ones mean that the source was read anew.
    checked = _checked_at(certificate)
    is_new = earlier and all(checked > _checked_at(each.certificate) for each in earlier)
    return revision.model_copy(update={"began": tags.moment(checked) if is_new else None})


def _checked_at(certificate: Certificate) -> str:
    return max((each.started for each in certificate.results if each.suite == "image"), default="")


def _with_aliases(
    state: RepositoryState,
    shared_before: dict[str, list[str]],
    outcome: PushOutcome,
    variant: str,
    revision: Revision,
) -> PushOutcome:
    tag = outcome.reference.version
    if revision.side_branch:
        if outcome.digest in state.named_by(variant):
            return replace(outcome, alias=variant)
        aside = (
            f"{tag} is published, and no alias moves: {revision.side_branch} is not the release "
            "branch. The setting `release_branch` names that branch."
        )
        return replace(outcome, note=aside)
    # A variant that has just left a shared alias must leave its index too.
    groups = [*state.aliases().items(), *shared_before.items()]
    names = dict.fromkeys(name for name, members in groups if variant in members)
    settled = [settle(state, name) for name in names]
    naming = [each for each in settled if each.names(outcome.digest)]
    note = None
    if not naming:
        why = _why_not_named(state, tag, [r.reference.version for r in settled[0].releases])
        note = f"The alias `{settled[0].alias}` does not name {tag}, which {why}"
    return replace(
        outcome,
        alias=next((each.alias for each in naming if each.alias == variant), None),
        shared_alias=next((each.alias for each in naming if each.now != outcome.digest), None),
        written=[*outcome.written, *(each.alias for each in settled if each.has_moved)],
        note=note,
    )


def _why_not_named(state: RepositoryState, tag: str, named: list[str]) -> str:
    release = next(state.releases(among=[tag]))
    if state.key and not release.verified:
        return f"is not signed by {state.key.source}. Push it again with `signing_key` set."
    reason = f"was {release.held}." if release.held else "is not the newest release."
    if named and not release.held:
        reason += f" It names {' and '.join(named)}, from a later commit or a later run."
    return f"{reason} `torchkiln rollback --to` moves it on purpose."


def _covers(evidence: Evidence, certificate: Certificate, needs_sbom: bool) -> bool:
    """Whether a stored certificate says the same. Signatures and SBOMs differ each time."""
    known = evidence.certificate
    return known.claims == certificate.claims and bool(known.sbom or not needs_sbom)
