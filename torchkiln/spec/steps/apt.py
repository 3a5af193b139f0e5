"""The `apt` step."""

from typing import Annotated, ClassVar

from pydantic import Field

from torchkiln.errors import BadInput
from torchkiln.parsing.values import (
    SCALAR_OR_LIST,
    WORDS,
    AptMirror,
    Text,
    matching,
)
from torchkiln.spec.steps.step import Step

AptPackage = Annotated[
    Text,
    matching(
        r"[a-z0-9][a-z0-9+.-]+(?::[a-z0-9]+)?(?:=[A-Za-z0-9+.:~*-]+|/[a-z-]+)?",
        "an apt package",
        "Write NAME or NAME=VERSION. Options and commands belong in a `run` step.",
    ),
]


class AptStep(Step):
    kind: ClassVar[str] = "apt"
    apt: Annotated[list[AptPackage], WORDS, Field(min_length=1), SCALAR_OR_LIST]
    """Debian or Ubuntu packages, as NAME or NAME=VERSION."""
    mirror: AptMirror | None = None
    """Stands in for the distribution's archive during this step."""

    def check(self) -> None:
        if "install" in self.apt:
            raise BadInput("This is a command.", "Name the packages alone.", where=self.where)
