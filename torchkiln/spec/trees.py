"""A user's files and folders, as inputs of a lock or a build."""

import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.hashing import hash_data, hash_file
from torchkiln.paths import LOCK_SUFFIX

_GENERATED_AT_ROOT = ("build", ".venv", ".git")


@dataclass(frozen=True)
class Tree:
    """A file or a folder. Links within it stay links, and torchkiln's own output is left out."""

    top: Path
    workspace: Path

    def entries(self) -> Iterator[Path]:
        pending = [self.top]
        while pending:
            path = pending.pop()
            yield path
            if path.is_dir() and not path.is_symlink():
                pending += sorted(filter(self._is_input, path.iterdir()), reverse=True)

    def digest(self, *, modes: bool) -> str:
        """Without `modes` it is the same in every checkout, whatever the umask."""
        entries = [path for path in self.entries() if modes or not path.is_dir()]
        return hash_data([self.describe(path, modes=modes) for path in entries])

    def describe(self, path: Path, *, modes: bool) -> list[object]:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            content = f"link to {path.readlink()}"
        elif stat.S_ISDIR(mode):
            content = "folder"
        elif stat.S_ISREG(mode):
            content = hash_file(path)
        else:
            raise BadInput(f"{path} is neither a file, a folder nor a link.", "Remove it.")
        permissions = stat.S_IMODE(mode) if modes else mode & stat.S_IXUSR
        return [os.path.relpath(path, self.top), permissions, content]

    def copy_to(self, destination: Path) -> None:
        # Copies get a new mtime, since BuildKit does not reread a file of equal size and mtime.
        destination.parent.mkdir(parents=True, exist_ok=True)
        copies = [(path, destination / path.relative_to(self.top)) for path in self.entries()]
        for path, copy in copies:
            if path.is_dir() and not path.is_symlink():
                copy.mkdir(exist_ok=True)
            else:
                shutil.copyfile(path, copy, follow_symlinks=False)
        for path, copy in reversed(copies):
            if not path.is_symlink():
                shutil.copymode(path, copy)

    def _is_input(self, path: Path) -> bool:
        if path.parent == self.workspace:
            return path.name not in _GENERATED_AT_ROOT
        if path.parent.parent == self.workspace / "images" and path.name.endswith(LOCK_SUFFIX):
            return False
        return path.name != "__pycache__"
