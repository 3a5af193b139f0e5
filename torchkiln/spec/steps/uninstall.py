"""The `uninstall` step."""

from typing import Annotated, ClassVar

from packaging.utils import canonicalize_name
from pydantic import Field

from torchkiln.parsing.values import (
    SCALAR_OR_LIST,
    WORDS,
    Text,
    matching,
)
from torchkiln.spec.steps.step import LockedStep

NamePattern = Annotated[
    Text, matching(r"[A-Za-z0-9*][A-Za-z0-9._*-]*", "a package's name", "Leave out the version.")
]
NamePatterns = Annotated[list[NamePattern], WORDS, SCALAR_OR_LIST]


class UninstallStep(LockedStep):
    kind: ClassVar[str] = "uninstall"
    uninstall: Annotated[NamePatterns, Field(min_length=1), SCALAR_OR_LIST]
    """Python packages to remove. * matches any text."""

    def inputs(self) -> object:
        return self.uninstall

    def removals(self) -> set[str]:
        return {canonicalize_name(name) for name in self.uninstall if "*" not in name}
