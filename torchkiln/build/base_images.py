"""Which image a base is, and getting it into the engine."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import terminal
from torchkiln.build.adopted import build_adopted
from torchkiln.build.base_pins import defined_pin
from torchkiln.build.builtin_base import build_builtin_base
from torchkiln.build.ledger import Ledger
from torchkiln.build.site import Site
from torchkiln.errors import Unavailable
from torchkiln.files import exclusive
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.lock import BasePin
from torchkiln.hashing import hash_data
from torchkiln.paths import Home
from torchkiln.reference import Reference
from torchkiln.spec.settings import Settings
from torchkiln.spec.variant import Variant


@dataclass(frozen=True)
class Base:
    image: str
    config: ImageConfig


def base_image(variant: Variant, pin: BasePin | None, settings: Settings) -> str:
    """The image reference that goes after FROM."""
    return pinned_image(variant.base, pin or defined_pin(variant, variant.platform or ""), settings)


def pinned_image(name: str, pin: BasePin | None, settings: Settings) -> str:
    if pin is None:
        return str(Reference.parse(name).through(settings.mirrors))
    if pin.kind == "registry":
        reference = replace(Reference.parse(pin.reference), digest=pin.digest)
        return str(reference.through(settings.mirrors))
    return f"torchkiln/base:{pin.kind}-{hash_data([pin.digest, pin.platform])[:12]}"


def provide_base(site: Site, variant: Variant, pin: BasePin) -> Base:
    image = base_image(variant, pin, site.settings)
    if not (config := site.engine.config(image)):
        with exclusive(_file_lock(site, pin), pin.reference):
            config = site.engine.config(image) or _obtain(site, variant, pin, image)
    return Base(image, config)


def rebuild_adopted(site: Site, variant: Variant, pin: BasePin, done: set[str]) -> None:
    """Run all the steps of a Dockerfile again, unless it is in `done`. Other bases are left."""
    image = base_image(variant, pin, site.settings)
    if pin.kind == "dockerfile":
        with exclusive(_file_lock(site, pin), pin.reference):
            if image not in done:
                _obtain(site, variant, pin, image, use_cache=False)
                done.add(image)


def _file_lock(site: Site, pin: BasePin) -> Path:
    return Home(site.settings.home).file_locks / hash_data(pin.reference)


def _obtain(
    site: Site, variant: Variant, pin: BasePin, image: str, use_cache: bool = True
) -> ImageConfig:
    root = variant.lineage[0]
    with terminal.progress(f"Getting {pin.reference}") as report:
        if pin.kind == "registry":
            site.engine.pull(Reference.parse(image), pin.platform, report)
        elif pin.kind == "local":
            if (local := site.engine.config(pin.reference)) and local.content_id == pin.digest:
                site.engine.tag(pin.reference, image)
        elif base := root.builtin_base:
            build_builtin_base(site, base, image, pin.platform, root.base_where, report)
        elif adoption := root.spec.dockerfile:
            build_adopted(site, root, adoption, image, pin, report, use_cache)
    if config := site.engine.config(image):
        if pin.kind != "registry":
            Ledger(site.settings.home).note_image(site.engine, image)
        return config
    raise Unavailable(
        f"This engine does not have the {pin.reference} that {variant} was locked on.",
        "Load it, or run `invoke lock --upgrade` to lock the base that it has now.",
        where=variant.base_where,
    )
