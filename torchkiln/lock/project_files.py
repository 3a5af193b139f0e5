"""The files that the indexes offer for one package, and which of them pip would take."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from unearth.link import Link

from torchkiln.lock.target import Target


@dataclass(frozen=True)
class File:
    version: Version
    link: Link
    build: tuple[()] | tuple[int, str] = ()

    @property
    def sha256(self) -> str | None:
        return self.link.hash_option.get("sha256", [None])[0] if self.link.hash_option else None


@dataclass(frozen=True)
class ProjectFiles:
    """The files of all indexes together, except yanked ones."""

    project: str
    links_of: Callable[[str], Iterable[Link]]
    target: Target

    @cached_property
    def files(self) -> list[File]:
        """Read when first needed: a popular project's page lists thousands."""
        files = []
        for link in (each for each in self.links_of(self.project) if not each.is_yanked):
            with suppress(ValueError):  # a folder of wheels may hold anything
                if link.is_wheel:
                    name, version, build, _ = parse_wheel_filename(link.filename)
                else:
                    (name, version), build = parse_sdist_filename(link.filename), ()
                if name == self.project:
                    files.append(File(version, link, build))
        return files

    @property
    def versions(self) -> set[Version]:
        return {file.version for file in self.files}

    @cached_property
    def usable(self) -> set[Version]:
        return {file.version for file in self.files if self._runs_here(file)}

    @property
    def for_another_python(self) -> set[Version]:
        fitting = (f for f in self.files if self.target.has_python(f.link.requires_python))
        return self.versions - {file.version for file in fitting}

    def requires_python(self, version: Version) -> str | None:
        return next((f.link.requires_python for f in self.files if f.version == version), None)

    def best_wheel(self, version: Version, hashes: Collection[str], usual: str) -> File | None:
        """A file with one of `hashes` comes first. Among equals, the `usual` address stays."""

        def sort_key(file: File) -> tuple[object, ...]:
            url, rank = file.link.url_without_fragment, self.target.rank(file.link.filename)
            return file.sha256 in hashes, -(rank or 0), file.build, url == usual

        wheels = (file for file in self.files if file.version == version and file.link.is_wheel)
        return max(filter(self._runs_here, wheels), key=sort_key, default=None)

    def _runs_here(self, file: File) -> bool:
        fits = not file.link.is_wheel or self.target.rank(file.link.filename) is not None
        return fits and self.target.has_python(file.link.requires_python)
