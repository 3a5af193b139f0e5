"""An image that this workspace has built."""

from dataclasses import dataclass

from torchkiln.build.plan import Plan
from torchkiln.formats.image import ImageConfig


@dataclass(frozen=True)
class BuiltImage:
    plan: Plan
    image: str
    config: ImageConfig
