"""A hash of all that decides the image checks' verdict, besides the image and the hardware."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from torchkiln import __version__, bundled
from torchkiln.certify.image.runner import PLUGINS, own_check_files
from torchkiln.certify.waivers import today
from torchkiln.hashing import hash_data, hash_file
from torchkiln.spec.fleet import Fleet
from torchkiln.spec.trees import Tree
from torchkiln.spec.variant import Variant

_ON_THE_HOST = "torchkiln.certify.image.suite"
_IMPORT = re.compile(r"^ *from (torchkiln[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def checks_hash(variant: Variant, fleet: Fleet) -> str:
    return hash_data(
        [
            _bundled_checks(),
            list(_own_files(variant)),
            variant.imports,
            [each.spec.replace for each in variant.lineage],
            variant.max_bytes,
            [[each.model_dump_json(), each.until < today()] for each in variant.waivers],
            variant.speed.model_dump_json(),
            variant.certify,
            {name: pool.model_dump_json() for name, pool in fleet.items()},
            variant.shared_alias,  # the certificate names it
        ]
    )


def _own_files(variant: Variant) -> Iterator[object]:
    """All that an image's own checks could read. They get the spec and the lock as a fixture."""
    if not own_check_files(variant):
        return
    root = variant.where.root
    yield [[file.name, hash_file(file)] for file in sorted(root.glob("images/*.py"))]
    for each in variant.lineage:
        tree = Tree(each.folder, root)
        files = (path for path in tree.entries() if path.is_file() and path != each.where.file)
        yield [[str(file.relative_to(each.folder)), hash_file(file)] for file in files]


@cache
def _bundled_checks() -> str:
    scripts = [*bundled.IMAGE_CHECKS.rglob("*.py"), *bundled.INSIDE_SCRIPTS.rglob("*.py")]
    starts = [file for module in (_ON_THE_HOST, *PLUGINS) for file in _files_of(module)]
    used, pending = set(), [*scripts, *starts]
    while pending:
        if (file := pending.pop()) not in used:
            used.add(file)
            pending += _imported_by(file)
    tables = {table for file in used for table in file.parent.glob("*.toml")}
    return hash_data([__version__, sorted(map(hash_file, {*used, *tables, bundled.SLOW_SETTINGS}))])


def _imported_by(file: Path) -> Iterator[Path]:
    for module, names in _IMPORT.findall(file.read_text()):
        for name in [module, *(f"{module}.{each}" for each in re.findall(r"\w+", names))]:
            yield from _files_of(name)


def _files_of(module: str) -> list[Path]:
    """Empty for a name that is not a torchkiln module."""
    package, *parts = module.split(".")
    path = bundled.PACKAGE.joinpath(*parts)
    files = [path / "__init__.py", *([path.with_suffix(".py")] if parts else [])]
    return [file for file in files if package == "torchkiln" and file.is_file()]
