"""Moves an alias back, by holding the releases above the target and lifting the target's holds."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from torchkiln.errors import BadInput, Failed, KilnError, Refused
from torchkiln.formats.withdrawal import Content, Withdrawal
from torchkiln.reference import Reference
from torchkiln.registry import Store
from torchkiln.releases.aliases import Settled, settle
from torchkiln.releases.content import is_same
from torchkiln.releases.found import Release, Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.withdrawals import StoredWithdrawal, new_withdrawal
from torchkiln.signing.cosign import PublicKey

_DEFAULT_REASON = "rolled back to "
_DEFAULT_LIFT_REASON = "named by a rollback"


@dataclass(frozen=True)
class Rollback:
    alias: Reference
    release: Reference
    digest: str
    held: list[Reference]
    platforms: dict[str, Reference] = field(default_factory=dict)
    """For a shared alias: the release of each platform."""
    is_repeat: bool = False
    """Whether the same command had already put the alias here."""
    unread: dict[str, KilnError] = field(default_factory=dict)
    """Why an ancestor's revocations could not be read, by its repository."""


@dataclass(frozen=True)
class _Step:
    """The release that a variant rolls back to, and those that it will hold."""

    target: Release
    verified: Verified
    above: list[Release]
    left: list[Release]
    """Those of `above` from the alias's present release downwards."""

    @property
    def digest(self) -> str:
        return self.verified.image.manifest.digest


def roll_back(
    store: Store, variant: str, to: str | None, reason: str, key: PublicKey | None
) -> Rollback:
    """Move an alias to the release tag or digest `to`, or else each platform back by one release.

    The same request with the same reason does so only once.
    """
    state, alias = RepositoryState(store, key), store.reference.with_tag(variant)
    named = state.named_by(variant)
    for digest in named:
        state.find_unlisted(variant, digest)
    aliases = state.aliases()
    if variant not in aliases or not store.manifest(variant):
        known = ", ".join(sorted(aliases.keys() & state.listing.tags))
        fix = f"Choose from: {known}." if known else "Check the name and the registry."
        raise Failed(f"There is no alias {alias}.", fix)
    members = _members(state, aliases[variant], [to] if to else named)
    if to and not members:
        raise _no_such_release(alias, to)
    request = f"{alias} to {to}" if to else str(alias)
    earlier = [each.record for each in _written_by(state.in_force("held"), request, reason)]
    repeated = {} if to else _earlier_targets(state, earlier, members, named)
    steps = [
        _step(state, alias, each, named, repeated.get(each, to)) for each in members or [variant]
    ]
    _refuse_late_retry(state, alias, to, request, reason, steps, named)

    held = [release for step in steps for release in _hold(state, step, reason, request, named)]
    for step in steps:
        holds = state.holds_on(step.digest, step.verified.content)
        state.lift(holds, reason or _DEFAULT_LIFT_REASON, request)
    # The alias that was asked for moves last, so that a second attempt starts from the same place.
    others = [name for name in aliases if name != variant and {*aliases[name]} & {*members}]
    *_, settled = [settle(state, name) for name in [*others, variant]]
    now = {each.variant: each for each in settled.releases}
    for step in steps:
        if step.target.variant not in now and _is_revoked(state, step.target):
            for release in held:  # a held image is better than none
                state.lift(
                    state.own_holds(str(release.digest)), "the rollback's target was revoked"
                )
            for name in [*others, variant]:
                settle(state, name)
            cause = f"{step.target.reference} was revoked meanwhile, so {alias} stays as it was."
            raise Refused("revoked", cause, "Push a fixed image.")
    unread: dict[str, KilnError] = {}
    for verified in (each.verified for each in settled.releases if each.verified):
        image = verified.image
        state.require_not_revoked(alias, image.manifest.digest, image.config, verified.content)
        unread |= verified.unread
    first = now.get(steps[0].target.variant, steps[0].target)
    references = [each.reference for each in held]
    platforms = _platforms(settled, first)
    return Rollback(
        alias, first.reference, str(first.digest), references, platforms, bool(repeated), unread
    )


def _platforms(settled: Settled, first: Release) -> dict[str, Reference]:
    if settled.now == first.digest:
        return {}
    return {each.image.config.platform: each.reference for each in settled.releases if each.image}


def _members(state: RepositoryState, variants: list[str], versions: list[str]) -> list[str]:
    """The variants, among these, that have one of the release tags or digests."""
    releases = state.listing.releases
    having = {r.variant for r in releases for v in versions if r.tag == v or r.is_of(v)}
    return [each for each in variants if each in having]


def _written_by(holds: list[StoredWithdrawal], request: str, reason: str) -> list[StoredWithdrawal]:
    """Those of the holds that this very command has written."""
    return [
        each
        for each in holds
        if each.record.request == request
        if (
            each.record.reason == reason
            if reason
            else each.record.reason.startswith(_DEFAULT_REASON)
        )
    ]


def _refuse_late_retry(
    state: RepositoryState,
    alias: Reference,
    to: str | None,
    request: str,
    reason: str,
    steps: list[_Step],
    named: list[str],
) -> None:
    """Refuse to reverse what others did after this very command was run: a fix, or an undoing.

    Nothing tells a retried job, which must leave that alone, from a second rollback.
    """
    earlier = [each.record for each in _written_by(state.in_force("held"), request, reason)]
    lifts = map(state.withdrawals.lift_of, _written_by(state.lifted("held"), request, reason))
    was_undone = any(lift and lift.request for lift in lifts)
    known = {digest for hold in earlier for digest in (hold.target, *(hold.named or ()))}
    new = {*named} if was_undone else {*named} - known if earlier else set()
    events = [
        (f"{alias} has moved to {each.reference.version}", f"{each.reference.version} is at fault")
        for step in steps
        for each in step.above
        if each.digest in new
    ]
    for step in steps:
        content, tag = step.verified.content, step.target.reference.version
        holds = state.holds_on(step.digest, content)
        if state.is_withdrawn_again(holds, content, reason or _DEFAULT_LIFT_REASON, request):
            events.append((f"{tag} has been held again", f"{tag} is sound"))
    if events:
        (event, example), target = events[0], f" --to {to}" if to else ""
        if example == reason:
            example += f", on {datetime.now(UTC):%Y-%m-%d at %H:%M:%S}"
        raise Failed(
            f"This rollback has been run before, and {event} since.",
            "If this is a retried job, nothing is left to do. Otherwise give a new reason: "
            f'`torchkiln rollback --image {alias}{target} --reason "{example}"`.',
        )


def _earlier_targets(
    state: RepositoryState, earlier: list[Withdrawal], members: list[str], named: list[str]
) -> dict[str, str]:
    """Each variant's present digest, if this very command has already moved them all there."""
    targets = [hold.target for hold in earlier if hold.target and hold.target in named]
    found = {each: target for target in targets for each in _members(state, members, [target])}
    return found if len(found) == len(members) else {}


def _step(
    state: RepositoryState, alias: Reference, variant: str, named: list[str], to: str | None
) -> _Step:
    above: list[Release] = []
    left: list[Release] = []
    passed: list[Content] = []
    # If someone pointed the alias at no release, any good one is a step back.
    is_below = not _members(state, [variant], named)
    for release in state.releases(variant):
        content = release.verified.content if release.verified else None
        if to in (release.reference.tag, release.digest) and to:
            break
        is_other = content and not any(is_same(content, each) for each in passed)
        if not to and is_below and release.is_good and is_other:
            break
        is_below = is_below or release.digest in named
        above.append(release)
        if is_below:
            left.append(release)
            if content and not release.revoked:
                passed.append(content)
    else:
        if to:
            raise _no_such_release(alias, to)
        raise Failed(
            f"{alias.with_tag(variant)} has no earlier good release of other content.",
            "Push a fixed image, name a release in --to, or `torchkiln revoke` this one.",
            detail="\n".join(each.problem.cause for each in above if each.problem),
        )
    if release.revoked:
        cause = f"{release.reference} was {release.revoked}"
        raise Refused("revoked", cause, "Choose another release.")
    if not release.verified:
        raise release.problem or Failed(f"{release.reference} is not valid.")
    if release.is_from_side_branch:
        cause = f"{release.reference} was not pushed from the release branch."
        raise Failed(cause, "Merge that branch, and push from the release branch.")
    return _Step(release, release.verified, above, left)


def _hold(
    state: RepositoryState, step: _Step, reason: str, request: str, named: list[str]
) -> list[Release]:
    """Hold the releases above the target, and return those that were not held before.

    One that the alias passes is held even if it already is. That hold may be another site's, which
    that site can lift. The lowest comes first, so a crash leaves `pick` where the alias is.
    """
    reason, done = reason or _DEFAULT_REASON + step.target.reference.version, {step.digest}
    to_be_lifted = {each.id for each in state.holds_on(step.digest, step.verified.content)}
    new = []
    for release in reversed(step.above):
        if not release.image or release.digest in done or release.revoked:
            continue
        digest = release.image.manifest.digest
        done.add(digest)
        lasting = [each.record for each in state.own_holds(digest) if each.id not in to_be_lifted]
        is_done = any((e.request, e.target) == (request, step.digest) for e in lasting)
        if not lasting or (release in step.left and not is_done):
            content = state.content_of(release.image)
            state.withdraw(
                new_withdrawal(
                    "held",
                    digest,
                    reason,
                    content,
                    request=request,
                    target=step.digest,
                    named=named,
                )
            )
        if not release.held:
            new.append(release)
    return new[::-1]


def _is_revoked(state: RepositoryState, release: Release) -> bool:
    return any(each.revoked for each in state.releases(among=[release.reference.version]))


def _no_such_release(alias: Reference, to: str) -> BadInput:
    fix = "Give a release tag or a digest; `torchkiln catalog` lists them."
    return BadInput(f"{alias} has no release {to}.", fix)
