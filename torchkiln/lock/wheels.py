"""Reads a wheel's metadata, and writes wheels that are nothing but metadata."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from email.parser import Parser
from pathlib import Path
from typing import IO

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Distribution
from torchkiln.inside.elf import LIBRARY_NAME


def parse_metadata(text: str) -> tuple[str, Distribution]:
    fields = Parser().parsestr(text, headersonly=True)
    return canonicalize_name(fields.get("Name", ""), validate=True), Distribution(
        version=str(Version(fields.get("Version", ""))),
        requires=fields.get_all("Requires-Dist") or [],
        extras=fields.get_all("Provides-Extra") or [],
    )


def read_wheel(path: Path | IO[bytes]) -> tuple[str, Distribution]:
    with _opened(path) as (metadata, files):
        name, found = parse_metadata(metadata)
    libraries = {file.rpartition("/")[2] for file in files if LIBRARY_NAME.search(file)}
    return name, found.model_copy(update={"libraries": sorted(libraries)})


def requires_python(wheel: Path) -> str | None:
    with _opened(wheel) as (metadata, _):
        return Parser().parsestr(metadata, headersonly=True).get("Requires-Python")


@contextmanager
def _opened(path: Path | IO[bytes]) -> Iterator[tuple[str, list[str]]]:
    """The wheel's METADATA, and the names of its files."""
    try:
        with zipfile.ZipFile(path) as wheel:
            [name] = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
            yield wheel.read(name).decode(errors="replace"), wheel.namelist()
    except (zipfile.BadZipFile, ValueError) as error:
        raise BadInput(f"{path.name} is not a valid wheel: {error}.", "Get it again.") from None


def write_stub(folder: Path, name: str, distribution: Distribution, tag: str) -> Path:
    """With the best tag and a high build number, it wins over an index's file of that version."""
    stem = f"{name.replace('-', '_')}-{Version(distribution.version)}"
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {distribution.version}",
        *(f"Provides-Extra: {extra}" for extra in distribution.extras),
        *(f"Requires-Dist: {requirement}" for requirement in distribution.requires),
    ]
    folder.mkdir(exist_ok=True)
    path = folder / f"{stem}-999999-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path
