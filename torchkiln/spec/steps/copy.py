"""The `copy` step."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import ClassVar

from pydantic import Field

from torchkiln.errors import BadInput
from torchkiln.parsing.validation import Strict
from torchkiln.parsing.values import ImageReference, Mode, PathInImage, Text, User
from torchkiln.spec.steps.step import Fetch, Step, write_placement
from torchkiln.spec.trees import Tree

_WILDCARD = re.compile(r"[*?\[]")
# A mount's source is read as CSV, and its variables are expanded.
_MOUNTABLE = re.compile(r"/[\w./@+-]*")


class Copy(Strict):
    from_: Text = Field(alias="from")
    """A file, a folder or a pattern: relative to the image's folder, or absolute in `image`."""
    to: PathInImage
    image: ImageReference | None = None
    """Another image to copy from. The lock pins it."""
    mode: Mode | None = None
    owner: User | None = None
    """NAME, UID or UID:GID, as the image knows them at this step."""


class CopyStep(Step):
    kind: ClassVar[str] = "copy"
    copy_: Copy = Field(alias="copy")

    @property
    def start(self) -> str:
        """`from`, up to the first part that has a wildcard."""
        return self._split[0]

    def check(self) -> None:
        where, pattern = self.where.at("copy", "from"), self._split[1]
        if ".." in PurePosixPath(pattern).parts or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
            fix = "Put no .. after a wildcard, and write ** between slashes."
            raise BadInput(f"{self.copy_.from_!r} is not a pattern.", fix, where=where)
        if not self.copy_.image and not self._trees:
            fix = "Patterns start at the image's folder."
            raise BadInput(f"Nothing matches {self.copy_.from_!r}.", fix, where=where)
        if self.copy_.image and not _MOUNTABLE.fullmatch(self.start):
            fix = "Start it with /, and write * for anything but letters, digits and . _ - @ +."
            raise BadInput(f"{self.copy_.from_!r} is not a path in an image.", fix, where=where)

    def write_files(self, folder: Path, fetch: Fetch) -> None:
        copy, (start, pattern) = self.copy_, self._split
        name = PurePosixPath(start).name if copy.image else self._file_name
        more = {"owner": copy.owner, "in_image": bool(copy.image), "pattern": pattern}
        destination = write_placement(folder, name, copy.to, copy.mode, **more)
        for relative, tree in self._trees.items():
            tree.copy_to(destination / relative)

    def inputs(self) -> object:
        copy = self.copy_
        digests = {name: tree.digest(folders=True) for name, tree in self._trees.items()}
        return [copy.model_dump(exclude={"image"}), digests]

    def sources(self) -> list[Path]:
        return [tree.top for tree in self._trees.values()]

    def images(self) -> list[str]:
        return [self.copy_.image] if self.copy_.image else []

    @property
    def _split(self) -> tuple[str, str]:
        """A file whose own name has a wildcard in it is meant as it is."""
        text, parts = self.copy_.from_, PurePosixPath(self.copy_.from_).parts
        first = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), None)
        if first is None or (
            not self.copy_.image and os.path.lexists(self.where.file.parent / text)
        ):
            return text, ""
        return str(PurePosixPath(*parts[:first])), "/".join(parts[first:])

    @property
    def _trees(self) -> dict[str, Tree]:
        """What is copied from the workspace, by its path below `to`."""
        if self.copy_.image:
            return {}
        start, pattern = self._split
        tree = Tree(self.where.at("copy", "from").find(start), self.where.root)
        return tree.matching(pattern) if pattern else {"": tree}

    @property
    def _file_name(self) -> str | None:
        tree = self._trees.get("")
        return Path(self.copy_.from_).name if tree and tree.top.is_file() else None
