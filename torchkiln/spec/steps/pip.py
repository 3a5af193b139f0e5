"""The `pip` step."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from torchkiln.parsing.validation import Strict
from torchkiln.parsing.values import (
    SCALAR_OR_LIST,
    WORDS,
    Text,
    Texts,
    Variables,
    Words,
)
from torchkiln.spec.requirements import PipRequest, read_request
from torchkiln.spec.steps.step import LockedStep


class BuildOptions(Strict):
    isolation: bool = True
    """false builds against what the image has, above all its own torch."""
    requires: Texts = []
    """Further packages that the build needs. They do not reach the image."""
    env: Variables = {}
    """Variables for this build alone."""
    config_settings: dict[Text, Texts] = {}
    """Passed to the build backend, like pip's --config-settings."""
    patches: Texts = []
    """Files applied in order, like `patch -p1`."""
    allow: Annotated[list[Literal["no-gpu-code", "native-cpu"]], WORDS, SCALAR_OR_LIST] = []
    """Accepts a wheel without its CUDA code, or one that is compiled for the builder's CPU."""


class PipStep(LockedStep):
    kind: ClassVar[str] = "pip"
    pip: Annotated[Texts, Field(min_length=1), SCALAR_OR_LIST]
    """Lines as in a requirements file: names, URLs, paths, git addresses, `-r FILE`."""
    indexes: Words = []
    """Further package indexes. Write credentials as ${VARIABLE}."""
    dependencies: bool = True
    """false installs only what is named, like pip's --no-deps."""
    build: BuildOptions | None = None
    """Builds what this step names from source."""

    @cached_property
    def request(self) -> PipRequest:
        return read_request(self.pip, self.indexes, self.where)

    def check(self) -> None:
        for index, patch in enumerate(self.build.patches if self.build else []):
            self.where.at("build", "patches", index).find_file(patch)
        self.request.check_buildable(bool(self.build), bool(self.build and self.build.patches))

    def sources(self) -> list[Path]:
        patches = map(self.where.find, self.build.patches if self.build else [])
        return [*(each.path for each in self.request.wanted if each.path), *patches]

    def build_requirements(self) -> list[str]:
        return self.build.requires if self.build else []
