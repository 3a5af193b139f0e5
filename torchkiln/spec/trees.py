"""A user's files and folders, as inputs of a lock or a build."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.git import ask_git
from torchkiln.hashing import hash_data, hash_file
from torchkiln.login_files import is_login_file
from torchkiln.paths import LOCK_SUFFIX
from torchkiln.spec.ignoring import Ignores

_GENERATED_AT_ROOT = ("build", ".venv", ".git")
_LEFTOVERS = re.compile(
    r".*\.egg-info|\..*_cache|\.?venv|build|dist|\.(eggs|tox|nox|coverage|DS_Store)"
)


@dataclass(frozen=True)
class Tree:
    """A file or a folder. Links within it stay links, and torchkiln's own output is left out."""

    top: Path
    workspace: Path
    left_out: frozenset[Path] = frozenset()

    def entries(self) -> Iterator[Path]:
        pending = [self.top]
        while pending:
            path = pending.pop()
            yield path
            pending += reversed(self.children(path))

    def children(self, path: Path) -> list[Path]:
        if not is_folder(path):
            return []
        names = sorted(os.listdir(path))  # noqa: PTH208 (paths sort many times more slowly)
        if path == self.workspace:
            names = [name for name in names if name not in _GENERATED_AT_ROOT]
        elif path.parent == self.workspace / "images":
            names = [name for name in names if not name.endswith(LOCK_SUFFIX)]
        paths = [path / name for name in names if name != "__pycache__"]
        return [each for each in paths if each not in self.left_out] if self.left_out else paths

    def whole_parts(self) -> list[Path]:
        """The tree's largest files and folders from which nothing is left out."""
        partial = {folder for path in self.left_out for folder in path.parents}
        if self.top not in partial:
            return [self.top]
        return [path for path in self.entries() if path.parent in partial and path not in partial]

    def digest(self, *, folders: bool) -> str:
        """A hash of the tree that does not depend on the umask.

        With `folders`, empty ones count.
        """
        entries = [path for path in self.entries() if folders or not path.is_dir()]
        return hash_data(list(map(self.describe, entries)))

    def describe(self, path: Path) -> list[object]:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            content = f"link to {path.readlink()}"
        elif stat.S_ISDIR(mode):
            content = "folder"
        elif stat.S_ISREG(mode):
            content = hash_file(path)
        else:
            raise BadInput(f"{path} is neither a file, a folder nor a link.", "Remove it.")
        return [os.path.relpath(path, self.top), mode & stat.S_IXUSR, content]

    def copy_to(self, destination: Path) -> None:
        # Copies get a new mtime, since BuildKit does not reread a file of equal size and mtime.
        destination.parent.mkdir(parents=True, exist_ok=True)
        copies = [(path, destination / path.relative_to(self.top)) for path in self.entries()]
        for path, copy in copies:
            if is_folder(path):
                copy.mkdir(exist_ok=True)
            else:
                shutil.copyfile(path, copy, follow_symlinks=False)
        for path, copy in reversed(copies):
            if not path.is_symlink():
                shutil.copymode(path, copy)


def is_folder(path: Path) -> bool:
    """Whether this is a folder, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def project_tree(top: Path, workspace: Path) -> Tree:
    """A project's folder without its ignored login files and leftovers of development tools.

    Other ignored files stay, since a build may need one, such as a generated version file.
    """
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = (top / name for name in ask_git(top, "ls-files", *options).split("\0") if name)
    leftovers = frozenset(path for path in ignored if _LEFTOVERS.fullmatch(path.name))
    ignores = Ignores(workspace if top.is_relative_to(workspace) else top)
    entries = Tree(top, workspace, leftovers).entries()
    logins = (path for path in entries if is_login_file(str(path)) and path.is_file())
    return Tree(top, workspace, leftovers.union(filter(ignores, logins)))
