"""Lists a repository's releases as small entries, so that hundreds fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from torchkiln.errors import KilnError
from torchkiln.formats.levels import Level
from torchkiln.gpu.extensions import recorded_in
from torchkiln.gpu.stack import stack_of_release, versions_of
from torchkiln.releases.found import Release, Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.tags import ReleaseTag, created

if TYPE_CHECKING:
    from torchkiln.releases.package_query import PackageQuery


@dataclass(frozen=True)
class Entry:
    repository: str
    variant: str
    tag: str
    state: Literal["certified", "held", "revoked", "invalid", "branch"]
    reason: str | None
    """Why it is not simply certified."""
    digest: str | None = None
    aliases: list[str] = field(default_factory=list)
    created: str | None = None
    platform: str | None = None
    level: Level | None = None
    authenticated: bool = False
    hardware: list[str] = field(default_factory=list)
    """The hardware of each of its certificates, the highest level first."""
    versions: dict[str, str] = field(default_factory=dict)
    extensions: dict[str, str] = field(default_factory=dict)
    """The GPU architectures of each added library."""
    waived: list[str] = field(default_factory=list)
    packages: dict[str, str] | None = None
    """The packages that match the query. None if it has no trusted package list."""
    unread: dict[str, KilnError] = field(default_factory=dict)
    """Why an ancestor's revocations could not be read, by its repository."""


def entries(
    state: RepositoryState, variant: str | None = None, queries: Sequence["PackageQuery"] = ()
) -> Iterator[Entry]:
    return (entry for entry, _ in verified_entries(state, variant, queries))


def verified_entries(
    state: RepositoryState, variant: str | None = None, queries: Sequence["PackageQuery"] = ()
) -> Iterator[tuple[Entry, Verified | None]]:
    """The entries, newest first. Each is read shortly before it is reached."""
    aliases = {
        name: state.named_by(name)
        for name, variants in state.aliases().items()
        if variant in (None, *variants) and name in state.listing.tags
    }
    for release in state.releases(variant):
        yield _entry(release, aliases, queries), release.verified


def read_newest_ahead(state: RepositoryState) -> None:
    """Fetch every variant's alias and newest release at once, since any listing begins there."""

    def fetch(release: ReleaseTag) -> None:
        state.named_by(release.variant)
        state.shared_alias_of(release.tag)
        state.fetch(state.rank(release))

    newest = {each.variant: each for day in reversed(state.by_day()) for each in day}
    with state.store.fetched(fetch, list(newest.values())):
        pass  # a `Snapshot` keeps the answers


def _entry(
    release: Release, aliases: dict[str, list[str]], queries: Sequence["PackageQuery"]
) -> Entry:
    reference, withdrawal = release.reference, release.revoked or release.held
    entry = Entry(reference.name, release.variant, reference.version, "certified", None)
    if withdrawal:
        entry = replace(entry, state=withdrawal.kind, reason=withdrawal.reason)
    elif release.problem:
        entry = replace(entry, state="invalid", reason=release.problem.cause)
    elif release.is_from_side_branch:
        entry = replace(entry, state="branch", reason="it was not pushed from the release branch")
    if not (image := release.image):
        return entry
    entry = replace(
        entry,
        digest=image.manifest.digest,
        aliases=[name for name, named in aliases.items() if image.manifest.digest in named],
        created=created(image.config)[0].isoformat(),
        platform=image.config.platform,
    )
    if not (verified := release.verified):
        return entry
    certificate, packages = verified.certificate, verified.packages
    found = [query.found_in(packages) for query in queries] if packages else []
    return replace(
        entry,
        level=certificate.level,
        unread=verified.unread,
        authenticated=verified.authenticated,
        hardware=list(dict.fromkeys(str(each.hardware) for each in verified.certificates)),
        versions=stack_of_release(certificate, image.config) | versions_of(certificate),
        extensions=recorded_in(certificate),
        waived=list(dict.fromkeys(waiver.check for waiver in certificate.waivers)),
        packages={n: v for each in found for n, v in each.items()} if packages else None,
    )
