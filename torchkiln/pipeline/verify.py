"""Verifies an image that a user names."""

from torchkiln.errors import BadInput
from torchkiln.formats.levels import LEVELS
from torchkiln.pipeline.keys import public_key
from torchkiln.pipeline.references import locate
from torchkiln.pipeline.services import Services
from torchkiln.publish.verify import Verified, verify


def verify_reference(
    services: Services, text: str, level: str = "cpu", key: str | None = None
) -> Verified:
    """Without `key`, the setting `public_key` applies."""
    if level not in LEVELS:
        raise BadInput(f"There is no level {level!r}.", f"Choose from: {', '.join(LEVELS)}.")
    trusted = public_key(services, key)
    return verify(*locate(services, text), level, trusted)
