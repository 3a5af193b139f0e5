"""The `copy` step."""

from pathlib import Path
from typing import ClassVar

from pydantic import Field

from torchkiln.parsing.validation import Strict
from torchkiln.parsing.values import (
    Mode,
    PathInImage,
    Text,
)
from torchkiln.spec.steps.step import Fetch, Step, write_placement
from torchkiln.spec.trees import Tree


class Copy(Strict):
    from_: Text = Field(alias="from")
    """A file or folder, relative to the image's folder."""
    to: PathInImage
    mode: Mode | None = None


class CopyStep(Step):
    kind: ClassVar[str] = "copy"
    copy_: Copy = Field(alias="copy")

    def check(self) -> None:
        self.where.at("copy", "from").find(self.copy_.from_)

    def write_files(self, folder: Path, fetch: Fetch) -> None:
        self._tree.copy_to(write_placement(folder, self._file_name, self.copy_.to, self.copy_.mode))

    def inputs(self) -> object:
        return [self._file_name, self.copy_.to, self.copy_.mode, self._tree.digest(folders=True)]

    def sources(self) -> list[Path]:
        return [self._tree.top]

    @property
    def _tree(self) -> Tree:
        return Tree(self.where.find(self.copy_.from_), self.where.root)

    @property
    def _file_name(self) -> str | None:
        return Path(self.copy_.from_).name if self._tree.top.is_file() else None
