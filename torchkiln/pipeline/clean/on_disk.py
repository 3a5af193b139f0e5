"""Finds the files that `clean` can remove from the workspace and from `home`."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from torchkiln import terminal
from torchkiln.certify.results_files import stored_in
from torchkiln.errors import BadInput
from torchkiln.files import exclusive, remove
from torchkiln.formats.receipt import Receipt
from torchkiln.paths import Home, Output
from torchkiln.pipeline.clean.waste import Kind, Waste
from torchkiln.spec.builtin_bases import BUILTIN_BASES

_RENDERED = b"# Rendered by torchkiln"
_TEMPORARY = re.compile(r"\.\w+\.partial")
_STORE_KEY = re.compile(r"[0-9a-f]{40,64}")
_STORE_KINDS = ("files", "git", "built", "tools")


def outputs(root: Path, *, keep_unpublished: bool) -> Iterator[Waste]:
    """build/ may have other tools' files too. Ours are the folders with a Dockerfile of ours."""
    for dockerfile in sorted(root.glob("build/*/*/Dockerfile")):
        folder = dockerfile.parent
        if not dockerfile.read_bytes().startswith(_RENDERED) or _is_linked(folder):
            continue
        if keep_unpublished and _awaits_push(folder):
            terminal.say(f"Keeping {os.path.relpath(folder)}: it is tested, and not yet pushed.")
        else:
            remove_it = partial(_remove_output, folder)
            yield Waste("output", os.path.relpath(folder), _size(folder), remove_it)


def temporary_files(root: Path, home: Path) -> Iterator[Waste]:
    """What a killed run was in the middle of writing."""
    places = [(root, "images/*/"), (home, "store/"), (home, "store/*/"), (home, "ledger/*/")]
    for top, folder in places:
        for path in sorted(top.glob(f"{folder}.*.partial")):
            if _TEMPORARY.fullmatch(path.name):
                yield _waste("draft", path)


def unused_entries(home: Path, in_use: Collection[str]) -> Iterator[Waste]:
    for kind in _STORE_KINDS:
        for path in sorted((Home(home).store / kind).glob("*")):
            if _STORE_KEY.fullmatch(path.name) and f"{kind}/{path.name}" not in in_use:
                yield _waste("store entry", path)


def caches(home: Path) -> Iterator[Waste]:
    names = Home(home)
    bases = map(names.base_context, BUILTIN_BASES)
    for folder in (names.uv_cache, names.probe_cache, *bases, names.store / "locks"):
        if folder.is_dir():
            yield _waste("cache", folder)


def _remove_output(folder: Path) -> bool:
    # A run with another `home` does not know of us, but it holds this lock while it works.
    with exclusive(Output(folder).file_lock, os.path.relpath(folder)):
        remove(folder)
    with suppress(OSError):  # not empty
        folder.parent.rmdir()
        folder.parent.parent.rmdir()
    return True


def _is_linked(folder: Path) -> bool:
    return folder.is_symlink() or folder.parent.is_symlink()


def _awaits_push(folder: Path) -> bool:
    """Results that passed may have cost hours of GPUs."""
    with suppress(BadInput):
        results = stored_in(Output(folder).results)
        receipt = Output(folder).receipt
        published = receipt.exists() and Receipt.parse(receipt.read_bytes(), receipt).content_id
        passed = not any(each.failures or each.partial for each in results)
        return passed and any(each.content_id != published for each in results)
    return False


def _waste(kind: Kind, path: Path) -> Waste:
    def remove_it() -> bool:
        remove(path)
        return True

    return Waste(kind, str(path), _size(path), remove_it)


def _size(top: Path) -> int:
    """A file with another hard link frees nothing: a build context links to the store's wheels."""
    walk = () if top.is_symlink() else os.walk(top)
    total = 0
    for path in [top, *(Path(folder, name) for folder, _, names in walk for name in names)]:
        with suppress(FileNotFoundError):
            status = path.lstat()
            total += status.st_size if status.st_nlink == 1 and not path.is_dir() else 0
    return total
