"""Uses published images as the layer cache of an engine that has not built them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchkiln import terminal
from torchkiln.build.base_images import base_image
from torchkiln.build.labels import BASE_CONTENT, BASE_DIGEST
from torchkiln.build.ledger import Ledger
from torchkiln.certify.records import BuiltImage
from torchkiln.errors import Failed, KilnError
from torchkiln.formats.lock import BasePin
from torchkiln.reference import Reference
from torchkiln.registry import Repository
from torchkiln.releases.found import Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.tags import base_tag
from torchkiln.releases.verify import verify
from torchkiln.run.keys import public_key
from torchkiln.run.services import Services
from torchkiln.signing.cosign import PublicKey
from torchkiln.spec.variant import Variant

_BUILT_HERE = ("cpu", "cuda", "dockerfile")
CachedRelease = tuple[Repository, Verified]


def current_release(
    services: Services, repository: Repository, variant: Variant, key: PublicKey | None
) -> Verified | None:
    """The release that users of this variant get today, if it verifies and is not withdrawn."""
    if not services.settings.aliases:
        past = RepositoryState(repository, key).releases(variant.name)
        return next((each.verified for each in past if each.is_good), None)
    try:
        alias = repository.reference.with_tag(variant.name)  # an index, if others share it
        verified = verify(repository, alias, key=key, platform=variant.platform)
    except Failed:
        return None
    return None if verified.held else verified


def fetch_base(services: Services, variant: Variant, pin: BasePin) -> None:
    """Pull the base of a cached release, instead of building that base here.

    A base that is built here differs on every machine, and layers fit only their own base.
    """
    engine, tag = services.site.engine, base_image(variant, pin, services.settings)
    if pin.kind not in _BUILT_HERE or engine.config(tag):
        return
    for repository, verified in cached_releases(services, variant):
        labels, platform = verified.image.config.labels, verified.image.config.platform
        if (labels.get(BASE_DIGEST), platform) != (pin.digest, pin.platform):
            continue
        with optional(f"take the base from {repository.reference}"):
            content_id = labels.get(BASE_CONTENT, "")
            base = repository.image(base_tag(content_id), platform)
            if base and base.config.content_id == content_id:
                pinned = repository.reference.with_digest(base.manifest.digest)
                with terminal.progress(f"Getting the base from {repository.reference}") as report:
                    engine.pull(pinned, platform, report)
                engine.tag(str(pinned), tag)
                engine.untag(str(pinned))
                Ledger(services.settings.home).note_image(engine, tag)
                return


def share_base(
    services: Services, built: BuiltImage, repository: Repository, report: Callable[[str], None]
) -> None:
    """Tag the built base in the repository, for `fetch_base` on other machines.

    Call it once the candidate is in `repository`. It then uploads no layer, only a name.
    """
    pin, config = built.plan.base, built.config
    if not (services.settings.build_cache and pin and pin.kind in _BUILT_HERE):
        return
    engine, image = services.site.engine, base_image(built.plan.variant, pin, services.settings)
    base = engine.config(image)
    if base and base.content_id == config.labels.get(BASE_CONTENT):
        with optional(f"name the base in {repository.reference}"):
            if not repository.manifest(tag := base_tag(base.content_id)):
                engine.push(image, repository.reference.with_tag(tag), report)


def cached_releases(services: Services, variant: Variant) -> Iterator[CachedRelease]:
    """The current releases in the build cache: the variant's own, and then its ancestors'.

    Candidates do not count, since anyone who may stage could plant a layer or a wheel.
    """
    if not services.settings.build_cache:
        return
    for each in reversed(variant.lineage):
        repository = services.repository(
            Reference.parse(f"{services.settings.build_cache}/{each.image}")
        )
        verified = None
        with optional(f"use {repository.reference} as a cache"):
            verified = current_release(services, repository, each, public_key(services))
        if verified:
            yield repository, verified


@contextmanager
def optional(action: str) -> Iterator[None]:
    """Turn an error into a warning, since a cache only saves time."""
    try:
        yield
    except KilnError as error:
        terminal.warn(f"Could not {action}: {error.cause}")
