"""Which of the workspace's files a `copy` step takes, and which it leaves out."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.parsing.location import Location
from torchkiln.spec.ignoring import Ignores
from torchkiln.spec.trees import Tree, is_folder

_MAX_NAMED = 5


@dataclass(frozen=True)
class Selection:
    trees: dict[str, Tree] = field(default_factory=dict)
    """By their paths below the step's `to`."""
    left_out: str = ""
    """The first few of the ignored files and folders, for a message."""
    links_into_image: list[str] = field(default_factory=list)
    """The links that hold an absolute path, by their paths below `to`. The build checks them."""


def select(where: Location, start: str, pattern: str) -> Selection:
    """The file or the folder `start`, or what `pattern` matches there, without what is ignored.

    If that leaves no file, the step has named what is ignored. Then the rules that ignore all of
    it, such as `models/` or `*.bin`, are lifted. Other rules, such as `.env`, still hold.
    """
    top = where.find(start)
    if not pattern and (not top.is_dir() or ".git" in top.relative_to(where.root).parts):
        return Selection({"": Tree(top, where.root)})
    named = [top / (pattern or "*"), top / (pattern.replace("**/", "") or "*")]
    for lifted_for in ([], named):
        walk = _Walk(where, top, Ignores(where.root, lifted_for))
        if pattern:
            walk.take_matches(pattern)
        else:
            walk.take("", top)
        if walk.file_count or not walk.ignored:
            return Selection(walk.trees, _listed(walk.ignored, top), walk.links_into_image)
    example = os.path.relpath(min(walk.ignored), where.file.parent)
    raise BadInput(
        f"All that this would copy is ignored: {_listed(walk.ignored, top)}.",
        f"To copy what is ignored, name it, as in `from: {example}`.",
        where=where,
    )


@dataclass
class _Walk:
    where: Location
    top: Path
    ignores: Ignores
    trees: dict[str, Tree] = field(default_factory=dict)
    ignored: list[Path] = field(default_factory=list)
    links_into_image: list[str] = field(default_factory=list)
    file_count: int = 0
    _matches: set[Path] = field(default_factory=set)
    _open: list[Path] = field(default_factory=list)
    """The tops of the trees that are being walked, which a followed link must not lead back to."""

    def take_matches(self, pattern: str) -> None:
        """What lies within another match is part of that."""
        entries = Tree(self.top, self.where.root).entries()
        self._matches = set(self.top.glob(pattern)).intersection(entries)
        for path in sorted(self._matches):
            if not self._matches.isdisjoint(path.parents):
                continue
            if ignored := self._ignored_part(path, self.top):
                self.ignored.append(ignored)
            else:
                self.take(str(path.relative_to(self.top)), path, self.top)

    def take(self, name: str, path: Path, start: Path | None = None) -> None:
        """Add the tree at `path`. Its links may stay links if they do not leave `start`."""
        tree, left_out = Tree(path, self.where.root), set[Path]()

        def keeps(entry: Path) -> bool:
            if entry.is_symlink():
                return self._keeps_link(entry, Path(name, entry.relative_to(path)), start or path)
            if not entry.is_dir():
                self.file_count += 1
                return True
            ignored_before, files_before = len(self.ignored), self.file_count
            children = tree.children(entry)
            for child in children:
                if self.ignores(child, is_folder(child)):
                    self.ignored.append(child)
                    left_out.add(child)
                elif not keeps(child):
                    left_out.add(child)
            if entry == self.top or self.file_count > files_before:
                return True
            # A clean clone does not have a folder of which every file is left out.
            has_only_caches = not children and any(entry.iterdir())
            return len(self.ignored) == ignored_before and not has_only_caches

        self._open.append(path)
        if keeps(path):
            self.trees[name] = Tree(path, self.where.root, frozenset(left_out))
        self._open.pop()

    def _keeps_link(self, link: Path, name: Path, start: Path) -> bool:
        """Whether it is copied as a link. Otherwise it is left out, or its target is taken."""
        root, target = self.where.root, Path(os.path.realpath(link))
        is_inside = target.is_relative_to(root)
        if is_inside and self._ignored_part(target, root):
            self.ignored.append(link)
            return False
        if self._stays_within(link, start):
            self.file_count += 1
            return True
        if not is_inside and link.readlink().is_absolute():
            self.file_count += 1
            self.links_into_image.append(str(name))
            return True
        if not is_inside:
            raise self._bad_link(link, "is outside the workspace", "Move that into the workspace")
        if not target.exists():
            raise self._bad_link(link, "does not exist", "Correct the link")
        if any(each.is_relative_to(target) for each in (link, *self._open)):
            raise self._bad_link(link, "leads back to the link", "Link to less")
        self.take(str(name), target)
        return False

    def _stays_within(self, link: Path, start: Path) -> bool:
        """Whether the link's own text leads to the same file in the copy."""
        relative = Path(os.path.normpath(link.parent.relative_to(start) / link.readlink()))
        if relative.is_absolute() or ".." in relative.parts:
            return False
        target = start / relative
        is_of_pattern = self._matches and start == self.top
        return not is_of_pattern or not self._matches.isdisjoint([target, *target.parents])

    def _ignored_part(self, path: Path, top: Path) -> Path | None:
        """The outermost of the path and the folders above it, below `top`, that is ignored."""
        parts = [each for each in (*reversed(path.parents), path) if top in each.parents]
        for part in parts:
            # What a clean clone does not have may be a file or a folder.
            kinds = [is_folder(part)] if os.path.lexists(part) else [False, True]
            if any(self.ignores(part, kind) for kind in kinds):
                return part
        return None

    def _bad_link(self, link: Path, fault: str, fix: str) -> BadInput:
        return BadInput(
            f"{link.relative_to(self.where.root)} links to {link.readlink()}, which {fault}.",
            f"{fix}, or list the link in a .dockerignore beside it.",
            where=self.where,
        )


def _listed(paths: list[Path], top: Path) -> str:
    nearest_first = sorted(set(paths), key=lambda path: (len(path.parts), path))
    names = [os.path.relpath(p, top) + ("/" if is_folder(p) else "") for p in nearest_first]
    more = f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else ""
    return ", ".join(names[:_MAX_NAMED]) + more
