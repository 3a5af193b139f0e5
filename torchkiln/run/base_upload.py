"""Uploads a large base while its image is tested, since the first push is mostly the base."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torchkiln import terminal
from torchkiln.build.base_images import Base, base_image
from torchkiln.certify.image.secrets import has_secret_in_metadata
from torchkiln.certify.records import BuiltImage
from torchkiln.engine import Engine
from torchkiln.errors import KilnError
from torchkiln.formats.image import OWN_VARIABLES
from torchkiln.registry import Denied, Repository
from torchkiln.releases.tags import base_tag
from torchkiln.run.references import repository_for
from torchkiln.run.services import Services

# A smaller base is not worth a tag, and a second container for the `speed` recipe.
LARGE_BYTES = 2 * 10**9
# A Dockerfile's layers wait for `no-secrets`, and an image of this engine alone may be anything.
_KINDS = ("registry", "cpu", "cuda")


def base_upload(services: Services, built: BuiltImage) -> Callable[[], None] | None:
    """A function that uploads the image's base. None if that is needless, or has to wait."""
    pin, variant, engine = built.plan.base, built.plan.variant, services.site.engine
    if not (pin and pin.kind in _KINDS):
        return None
    image = base_image(variant, pin, services.settings)
    if not (config := engine.config(image)) or engine.size(image) < LARGE_BYTES:
        return None
    if any(name in config.env for name in OWN_VARIABLES):
        return None  # an image of ours may have been revoked, which the gate finds out
    if has_secret_in_metadata(engine, base := Base(image, config)):
        return None
    repository = repository_for(services, variant.image)
    with suppress(Denied):  # Quay and others deny access to a repository that does not exist
        if repository.manifest(base_tag(base.config.content_id)):
            return None
    return partial(_upload, engine, base, repository, str(variant))


def _upload(engine: Engine, base: Base, repository: Repository, name: str) -> None:
    target = repository.reference.with_tag(base_tag(base.config.content_id))
    # The image's own upload sends what is missing, and reports a fault that lasts.
    with suppress(KilnError), terminal.progress(f"Uploading the base of {name}") as report:
        engine.push(base.image, target, report)
