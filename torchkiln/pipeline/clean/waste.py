"""One thing that `clean` can remove."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["output", "draft", "store entry", "cache", "container", "image"]


@dataclass(frozen=True)
class Waste:
    kind: Kind
    name: str
    bytes: int
    remove: Callable[[], bool]
    """Returns whether it was removed: the engine keeps an image that a container uses."""
