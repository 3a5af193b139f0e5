"""Finds the repositories, the variants and the releases that a user names in a registry."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel

from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.formats.levels import LEVELS
from torchkiln.parsing.location import Location
from torchkiln.parsing.validation import Model, suggest, validate
from torchkiln.parsing.values import Platform
from torchkiln.paths import Home
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Repository, Snapshot
from torchkiln.registry.repository import repositories_under
from torchkiln.releases.found import Verified
from torchkiln.releases.listing import Entry, read_newest_ahead, verified_entries
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.verify import verify
from torchkiln.run.keys import public_key
from torchkiln.run.references import locate, locate_alias, registry_prefix
from torchkiln.run.run import Run
from torchkiln.run.services import Services, host_platform
from torchkiln.signing.cosign import PublicKey
from torchkiln.spec.folders import image_names_in

if TYPE_CHECKING:
    from torchkiln.releases.package_query import PackageQuery


class _PlatformFlag(BaseModel):
    platform: Platform


def selected_repositories(
    run: Run, key: PublicKey | None, *, cached: bool = False
) -> Iterator[tuple[RepositoryState, str | None]]:
    """Each repository's state, with the variant that was asked for in it.

    With `cached`, a registry is read through a `Snapshot`.
    """
    for name in dict.fromkeys(run.options.image or _all_names(run)):
        store, alias = locate_alias(run.services, name)
        if cached and isinstance(store, Repository):
            store = Snapshot.of(store, Home(run.services.settings.home).blob_cache)
        state = RepositoryState(store, key)
        if run.options.image and not state.listing.releases:
            raise Failed(
                f"{store.reference.name} has no releases.", "Check the name and the registry."
            )
        if not alias:
            read_newest_ahead(state)
            yield state, None
            continue
        for variant in variants_behind(state, alias):
            yield state, variant


def variants_behind(state: RepositoryState, alias: str) -> list[str]:
    if alias not in (aliases := state.aliases()):
        cause = f"{state.store.reference.name} has no variant {alias!r}."
        raise BadInput(cause, suggest(alias, aliases))
    return aliases[alias]


def published_releases(
    run: Run,
    key: str | None,
    queries: Sequence["PackageQuery"] = (),
    *,
    with_lost_aliases: bool = False,
    cached: bool = False,
) -> Iterator[tuple[Entry, Verified | None]]:
    """The selected releases, each once. A lost alias is one that names an image of no release."""
    trusted, seen = public_key(run.services, key), set()
    for state, variant in selected_repositories(run, trusted, cached=cached):
        name, listing = state.store.reference.name, state.listing
        lost = {
            alias
            for alias in listing.aliases
            if with_lost_aliases and variant in (None, alias) and state.named_by(alias)
        }
        for entry, verified in verified_entries(state, variant, queries):
            lost -= {*entry.aliases}
            if (name, entry.tag) not in seen:
                seen.add((name, entry.tag))
                yield entry, verified
        for alias in sorted(alias for alias in lost if (name, alias) not in seen):
            seen.add((name, alias))
            yield Entry(name, alias, alias, "invalid", "it names no release", aliases=[alias]), None


def verify_reference(
    services: Services, text: str, level: str = "cpu", key: str | None = None, platform: str = ""
) -> Verified:
    """Verify the image that a user names. Without `key`, the setting `public_key` applies.

    Of an index, `platform` chooses one image. Otherwise all are verified, and the result is for
    this machine's.
    """
    if level not in LEVELS:
        raise BadInput(f"There is no level {level!r}.", f"Choose from: {', '.join(LEVELS)}.")
    trusted = public_key(services, key)
    wanted = (
        checked_flags(services, _PlatformFlag, platform=platform).platform if platform else None
    )
    verified = verify(*locate(services, text), level, trusted, wanted, host_platform())
    require_ancestors_read(services, text, verified.unread)
    return verified


def require_ancestors_read(
    services: Services, name: object, unread: Mapping[str, KilnError]
) -> None:
    """Fail if an image may be built on a revoked one, unless the settings accept that risk."""
    for ancestor in required_among(services, unread):
        error = unread[ancestor]
        raise type(error)(
            f"{name} is built on {ancestor}, and whether that was revoked cannot be told. "
            f"{error.cause}",
            f"{error.fix} If it was never published, or to do without that check, name it in the "
            "setting `unchecked_ancestors`.",
        )


def required_among(services: Services, ancestors: Iterable[str]) -> list[str]:
    """Those of the repositories that the setting `unchecked_ancestors` does not name."""
    prefixes = tuple(f"{each.rstrip('/')}/" for each in services.settings.unchecked_ancestors)
    return [each for each in ancestors if not f"{each}/".startswith(prefixes)]


def image_for_platform(
    services: Services, reference: Reference, images: dict[str, RemoteImage], platform: str
) -> RemoteImage:
    """The image of the platform that a user names; by default this machine's, or the only one."""
    if not platform:
        return images.get(host_platform()) or next(iter(images.values()))
    wanted = checked_flags(services, _PlatformFlag, platform=platform).platform
    if wanted not in images:
        raise Failed(f"{reference} has no image for {wanted}, only for {', '.join(images)}.")
    return images[wanted]


def checked_flags(services: Services, model: type[Model], **flags: object) -> Model:
    """Validate the values of flags as a spec's would be."""
    try:
        return validate(model, flags, Location(services.root, services.root))
    except BadInput as error:
        raise BadInput(error.cause, error.fix.replace("`capability`", "--capability")) from None


def _all_names(run: Run) -> list[str]:
    if names := image_names_in(run.services.root):
        return names
    prefix, settings = registry_prefix(run.services), run.services.settings
    try:
        return repositories_under(prefix, settings.insecure_registries, settings.ca_bundle)
    except Failed as error:
        cause = f"{prefix} does not list its repositories. {error.cause}"
        raise BadInput(cause, "Name them with --image.") from None
