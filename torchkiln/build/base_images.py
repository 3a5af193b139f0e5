"""Which image a base is, and getting it into the engine."""

from dataclasses import dataclass, replace

from torchkiln import terminal
from torchkiln.build.adopted import adopted_digest, build_adopted
from torchkiln.build.builtin_base import build_builtin_base
from torchkiln.build.ledger import Ledger
from torchkiln.build.site import Site
from torchkiln.errors import BadInput, KilnError, Unavailable
from torchkiln.files import exclusive
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.lock import BasePin
from torchkiln.hashing import hash_data
from torchkiln.paths import Home
from torchkiln.reference import Reference
from torchkiln.registry import Repository
from torchkiln.spec.settings import Settings
from torchkiln.spec.variant import Variant


@dataclass(frozen=True)
class Base:
    image: str
    config: ImageConfig


def base_image(variant: Variant, pin: BasePin | None, settings: Settings) -> str:
    """The image reference that goes after FROM."""
    pin = pin or defined_pin(variant, variant.platform or "")
    if pin is None:
        return str(Reference.parse(variant.base).through(settings.mirrors))
    if pin.kind == "registry":
        reference = replace(Reference.parse(pin.reference), digest=pin.digest)
        return str(reference.through(settings.mirrors))
    return f"torchkiln/base:{pin.kind}-{hash_data([pin.digest, pin.platform])[:12]}"


def defined_pin(variant: Variant, platform: str) -> BasePin | None:
    """The pin of a base that we build ourselves: a hash of its definition. Needs no engine."""
    root = variant.lineage[0]
    if adoption := root.spec.dockerfile:
        digest = adopted_digest(root, adoption)
        return BasePin(kind="dockerfile", reference=root.base, digest=digest, platform=platform)
    if base := root.builtin_base:
        return BasePin(kind=base.name, reference=base.name, digest=base.digest, platform=platform)
    return None


def pin_base(site: Site, variant: Variant, platform: str) -> BasePin:
    """Resolve the spec's base to its current digest."""
    if pin := defined_pin(variant, platform):
        return pin
    reference = Reference.parse(variant.base)
    local = None if reference.digest else site.engine.config(variant.base)
    if not local or site.engine.was_pulled(reference):
        try:
            return _registry_pin(site.settings, variant, reference, platform, local)
        except KilnError as error:
            error.where = error.where or variant.base_where
            if not local:
                raise
            terminal.warn(f"{error}\nUsing the engine's own {variant.base} instead.")
    if local.platform != platform:
        cause = f"{variant.base} is for {local.platform}, and {variant} is for {platform}."
        raise BadInput(cause, f"Set `platform: {local.platform}`.", where=variant.base_where)
    return BasePin(kind="local", reference=variant.base, digest=local.content_id, platform=platform)


def provide_base(site: Site, variant: Variant, pin: BasePin) -> Base:
    image = base_image(variant, pin, site.settings)
    if not (config := site.engine.config(image)):
        with exclusive(
            Home(site.settings.home).file_locks / hash_data(pin.reference), pin.reference
        ):
            config = site.engine.config(image) or _obtain(site, variant, pin, image)
    return Base(image, config)


def _registry_pin(
    settings: Settings,
    variant: Variant,
    reference: Reference,
    platform: str,
    local: ImageConfig | None,
) -> BasePin:
    source = reference.through(settings.mirrors)
    repository = Repository(source, settings.insecure_registries, settings.ca_bundle)
    if not (found := repository.image(source.version, platform)):
        raise BadInput(f"There is no image {source}.", "Correct the name or the tag.")
    if local and local.content_id != found.config.content_id:
        terminal.warn(f"Taking the registry's {source}, which differs from the engine's own.")
    if found.config.platform != platform:
        cause = f"{source} is for {found.config.platform}, and {variant} is for {platform}."
        raise BadInput(cause, f"Set `platform: {found.config.platform}`.")
    # The platform's own manifest: an engine can hold only one image under an index's digest.
    return BasePin(
        kind="registry",
        reference=variant.base,
        digest=found.manifest.digest,
        index_digest=found.index_digest,
        platform=platform,
        download_bytes=found.download_bytes,
    )


def _obtain(site: Site, variant: Variant, pin: BasePin, image: str) -> ImageConfig:
    root = variant.lineage[0]
    with terminal.progress(f"Getting the base {pin.reference}") as report:
        if pin.kind == "registry":
            site.engine.pull(Reference.parse(image), pin.platform, report)
        elif base := root.builtin_base:
            build_builtin_base(site, base, image, pin.platform, root.base_where, report)
        elif adoption := root.spec.dockerfile:
            build_adopted(site, root, adoption, image, pin.platform, report, pin.digest)
        elif (local := site.engine.config(pin.reference)) and local.content_id == pin.digest:
            site.engine.tag(pin.reference, image)
    if config := site.engine.config(image):
        if pin.kind != "registry":
            Ledger(site.settings.home).note_image(site.engine, image)
        return config
    raise Unavailable(
        f"This engine does not have the {pin.reference} that {variant} was locked on.",
        "Load it, or run `invoke lock --upgrade` to lock the base that it has now.",
        where=variant.base_where,
    )
