"""A place in a user's file, for errors to point at."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchkiln.errors import BadInput

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class Location:
    root: Path
    """The workspace."""
    file: Path
    lines: Mapping[Keys, int] = field(default_factory=dict, compare=False, repr=False)
    keys: Keys = ()

    def at(self, *keys: str | int) -> "Location":
        return replace(self, keys=self.keys + keys)

    def on_line(self, line: int) -> "Location":
        return Location(self.root, self.file, {(): line})

    @property
    def line(self) -> int:
        """The line of the nearest enclosing key that the file really has."""
        prefixes = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        return next((self.lines[keys] for keys in prefixes if keys in self.lines), 1)

    @property
    def file_name(self) -> str:
        inside = self.file.is_relative_to(self.root)
        return str(self.file.relative_to(self.root) if inside else self.file)

    def find(self, relative: str) -> Path:
        """The file or folder that this place names. It must be there, within the workspace."""
        try:
            path = (self.file.parent / relative).resolve()
            exists = path.exists()
        except (OSError, RuntimeError) as error:
            raise BadInput(f"{relative[:200]!r} cannot be read: {error}", where=self) from None
        if not path.is_relative_to(self.root):
            raise BadInput(
                f"{relative!r} is outside the workspace, so another machine would not have it.",
                "Move it into the image's folder.",
                where=self,
            )
        if not exists:
            folder = self.file.parent.relative_to(self.root)
            raise BadInput(
                f"{relative!r} does not exist.", f"Paths start at {folder}/.", where=self
            )
        return path

    def find_file(self, relative: str) -> Path:
        if not (path := self.find(relative)).is_file():
            raise BadInput(f"{relative!r} is not a file.", "Name the file itself.", where=self)
        return path

    def __str__(self) -> str:
        return f"{self.file_name}:{self.line}"
