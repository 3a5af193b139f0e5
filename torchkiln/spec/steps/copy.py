"""The `copy` step."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import ClassVar

from pydantic import Field

from torchkiln.errors import BadInput
from torchkiln.parsing.location import Location
from torchkiln.parsing.validation import Strict
from torchkiln.parsing.values import ImageReference, Mode, PathInImage, Text, User
from torchkiln.spec.selection import Selection, select
from torchkiln.spec.steps.step import Fetch, Step, write_placement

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
        where, pattern = self._from, self._split[1]
        if ".." in PurePosixPath(pattern).parts or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
            fix = "Put no .. after a wildcard, and write ** between slashes."
            raise BadInput(f"{self.copy_.from_!r} is not a pattern.", fix, where=where)
        if not self.copy_.image and not self._selection().trees:
            fix = "Patterns start at the image's folder."
            raise BadInput(f"Nothing matches {self.copy_.from_!r}.", fix, where=where)
        if self.copy_.image and not _MOUNTABLE.fullmatch(self.start):
            fix = "Start it with /, and write * for anything but letters, digits and . _ - @ +."
            raise BadInput(f"{self.copy_.from_!r} is not a path in an image.", fix, where=where)

    def write_files(self, folder: Path, fetch: Fetch) -> None:
        copy, (start, pattern), selection = self.copy_, self._split, self._selection()
        name = PurePosixPath(start).name if copy.image else self._file_name
        more = {"owner": copy.owner, "in_image": bool(copy.image), "pattern": pattern}
        links = selection.links_into_image
        destination = write_placement(folder, name, copy.to, copy.mode, links=links, **more)
        for relative, tree in selection.trees.items():
            tree.copy_to(destination / relative)

    def inputs(self) -> object:
        trees = self._selection().trees
        digests = {name: tree.digest(folders=True) for name, tree in trees.items()}
        return [self.copy_.model_dump(exclude={"image"}), digests]

    def sources(self) -> list[Path]:
        return [part for tree in self._selection().trees.values() for part in tree.whole_parts()]

    def omissions(self) -> str | None:
        """A message that names what is left out, if anything is."""
        if not (left_out := self._selection().left_out):
            return None
        return (
            f"{self.where}: `copy` leaves out what is ignored: {left_out}. "
            "To copy one, name it in a step of its own."
        )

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

    def _selection(self) -> Selection:
        """What is copied from the workspace, as it is now."""
        return Selection() if self.copy_.image else select(self._from, *self._split)

    @property
    def _from(self) -> Location:
        return self.where.at("copy", "from")

    @property
    def _file_name(self) -> str | None:
        start, pattern = self._split
        return Path(start).name if not pattern and self._from.find(start).is_file() else None
