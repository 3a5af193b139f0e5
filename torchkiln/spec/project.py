"""Reads a Python project's dependencies, and the versions that its own lock gives them."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from torchkiln.errors import BadInput
from torchkiln.formats.lock import LockedPackage
from torchkiln.parsing.location import Location
from torchkiln.parsing.text_file import read_text
from torchkiln.parsing.validation import Strict, suggest
from torchkiln.parsing.values import Text, Words
from torchkiln.spec.project_locks import Pins, read_pins
from torchkiln.spec.project_sources import add_indexes, read_pyproject, sources_of
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.wanted import PROJECT_FILES, Wanted, parse_wanted

NOWHERE = "sys_platform == 'never'"
"""A marker that holds on no platform. In an override, it takes a package out."""


class Project(Strict):
    project: Text
    """A Python project's folder. Its dependencies are installed, and it is not."""
    extras: Words = []
    groups: Words = []
    """Dependency groups. None is taken unless it is named."""


def add_project(request: PipRequest, project: Project, where: Location) -> None:
    folder = where.at("project").find(project.project)
    if not any((folder / name).is_file() for name in PROJECT_FILES):
        cause = f"{project.project!r} is not a folder with a pyproject.toml, setup.py or setup.cfg."
        fix = "Name the project's own folder. For a file of requirements, write `pip: -r FILE`."
        raise BadInput(cause, fix, where=where.at("project"))
    file = _PyProject(Location(where.root, folder / "pyproject.toml"))
    with file.explaining_layout():
        roots = list(file.of_groups(project.groups, where))
        if file.needs_backend(project.extras):
            extras = frozenset(project.extras)
            request.project = Wanted(project.project, where, None, extras, path=folder)
        else:
            roots[:0] = file.dependencies(project.extras, where)
        pins = read_pins(file.where, file.name, project.extras, project.groups)
        overrides, limits = file.listed("override"), file.listed("constraint")
        overrides += file.listed("exclude", f"; {NOWHERE}")
        names = [str(each.name) for each in (*roots, *(pins.packages if pins else []))]
        sources = file.sources(request, None if request.project else names, bool(pins))
        if needs := file.at("project").get("requires-python"):
            request.needs_python = (str(needs), file.place_of(needs))
    if not (roots or request.project):
        raise nothing_to_install(project.project, where)
    if pins:
        _require_pins(roots, overrides, pins, file.where)
        limits += [pin for pin in pins.packages if not pin.address]
        direct = [pin for pin in pins.packages if pin.address]
    else:
        always = {each.name: each for each in sources if each.address and not each.marker}
        direct = [replace(always[r.name], marker=r.marker) for r in roots if r.name in always]
        # An override's address comes before any other.
        sources[:0] = [each for each in (*overrides, *limits) if each.address]
    # A package from a path or a URL is asked for by that, with the extras that the project wants.
    extras_of = {d.name: {e for r in roots if r.name == d.name for e in r.extras} for d in direct}
    wanted = [each for each in roots if each.name not in extras_of]
    wanted += [replace(each, extras=frozenset(extras_of[each.name])) for each in direct]
    overrides = [_without_address(each) for each in overrides]
    stated = {each.name for each in request.overrides}
    request.wanted += _yielding(wanted)
    request.sources += _yielding(sources)
    request.constraints += _yielding(each for each in limits if each.name not in stated)
    request.overrides += _yielding(each for each in overrides if each.name not in stated)


def nothing_to_install(folder: str, where: Location) -> BadInput:
    return BadInput(
        f"{folder!r} declares no dependencies, so this step would install nothing.",
        "Name its `extras` or `groups`. If a file lists them, write `pip: -r FILE`.",
        where=where.at("project"),
    )


def add_sources_of_folders(request: PipRequest) -> None:
    """A project that is installed by its path also says where its dependencies come from."""
    for wanted in request.wanted:
        if wanted.path and wanted.is_local_project and not wanted.yields_to_base:
            file = _PyProject(Location(wanted.where.root, wanted.path / "pyproject.toml"))
            with file.explaining_layout():
                request.sources += _yielding(file.sources(request, file.names(wanted.extras)))


def with_metadata(request: PipRequest, locked: LockedPackage | None) -> PipRequest:
    """The request with the requirements that its project's backend gave, for the step's extras."""
    if not ((project := request.project) and locked and locked.build):
        return request
    name, declared = (
        locked.name,
        [parse_wanted(text, project.where) for text in locked.build.requires],
    )
    extras = set(map(canonicalize_name, project.extras))
    own = [each for each in declared if each.name == name]
    for _ in own:  # An extra may name the project with other extras, and those still others.
        included = [each for each in own if _for_extras(each, extras)]
        extras |= {canonicalize_name(extra) for each in included for extra in each.extras}
    chosen = (_for_extras(each, extras) for each in declared if each.name != name)
    return replace(request, wanted=[*_yielding(each for each in chosen if each), *request.wanted])


def _for_extras(wanted: Wanted, extras: Collection[str]) -> Wanted | None:
    """The requirement with its marker's `extra` decided, or None if it is for other extras."""
    pattern = re.compile(r'extra == "([^"]*)"')
    named = pattern.findall(marker := str(wanted.marker or ""))
    if not named:
        return wanted
    if not any(canonicalize_name(each) in extras for each in named):
        return None
    decided = pattern.sub(
        lambda found: 'os_name != ""' if canonicalize_name(found[1]) in extras else NOWHERE, marker
    )
    return replace(wanted, text=wanted.text.partition(";")[0].strip(), marker=Marker(decided))


def _yielding(requirements: Iterable[Wanted]) -> list[Wanted]:
    return [replace(each, yields_to_base=True) for each in requirements]


def _without_address(wanted: Wanted) -> Wanted:
    marker = f" ; {wanted.marker}" if wanted.marker else ""
    return parse_wanted(wanted.with_extras + marker, wanted.where) if wanted.address else wanted


def _require_pins(
    roots: list[Wanted], overrides: list[Wanted], pins: Pins, where: Location
) -> None:
    known = {each.name for each in (*pins.packages, *overrides)}
    for root in roots:
        if root.name not in known and not root.marker:
            cause = f"{pins.file.name} has no {root.name}, which the project needs."
            raise BadInput(cause, "Lock the project again, as with `uv lock`.", where=where)


def _also_only_if(wanted: Wanted, marker: Marker | None) -> Wanted:
    both = " and ".join(f"({each})" for each in (wanted.marker, marker) if each)
    return replace(wanted, marker=Marker(both)) if marker else wanted


@dataclass(frozen=True)
class _PyProject:
    """What a pyproject.toml says without any code being run. The file need not exist."""

    where: Location

    @cached_property
    def tables(self) -> dict[str, Any]:
        return read_pyproject(self.where.file.parent, self.where.root)

    @property
    def name(self) -> str:
        return canonicalize_name(self.at("project").get("name", ""))

    @contextmanager
    def explaining_layout(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"This project's files are not laid out as the standards say: {error!r}."
            raise BadInput(cause, "See whether `uv lock` accepts them.", where=self.where) from None

    def needs_backend(self, extras: Collection[str]) -> bool:
        """Whether only the project's build backend can tell its dependencies."""
        project, folder = self.at("project"), self.where.file.parent
        dynamic = set(project.get("dynamic", [])) - set(self.at("tool", "setuptools", "dynamic"))
        if "dependencies" in dynamic or (extras and "optional-dependencies" in dynamic):
            return True
        if "dependencies" in project or "dependencies" in project.get("dynamic", []):
            return False
        has_other_files = any((folder / name).is_file() for name in ("setup.py", "setup.cfg"))
        has_own_backend = not project and "build-system" in self.tables
        return has_other_files or has_own_backend or "poetry" in self.at("tool")

    def dependencies(self, extras: Iterable[str], step: Location) -> Iterator[Wanted]:
        taken: set[tuple[str, str]] = set()
        yield from self._expanded(self._declared("dependencies"), step, taken)
        for extra in extras:
            yield from self._named("extras", extra, step, taken)

    def of_groups(self, groups: Iterable[str], step: Location) -> Iterator[Wanted]:
        taken: set[tuple[str, str]] = set()
        for group in groups:
            yield from self._named("groups", group, step, taken)

    def names(self, extras: Collection[str]) -> list[str] | None:
        """The names of its dependencies, or None if this file does not tell them."""
        if self.needs_backend(extras) or not self.at("tool", "uv", "sources"):
            return None
        return [str(each.name) for each in self.dependencies(extras, self.where)]

    def sources(
        self, request: PipRequest, names: list[str] | None, is_locked: bool = False
    ) -> list[Wanted]:
        """The sources of these packages, or of all. Its other indexes are added to the request."""
        tools = self.at("tool")
        add_indexes(request, tools, self.where)
        if names is None:
            names = list(map(canonicalize_name, self.at("tool", "uv", "sources")))
        return [
            s for name in names for s in sources_of(name, request, tools, self.where, is_locked)
        ]

    def listed(self, kind: str, suffix: str = "") -> list[Wanted]:
        texts = self.at("tool", "uv").get(f"{kind}-dependencies", [])
        return [parse_wanted(text + suffix, self.place_of(text)) for text in _as_list(texts)]

    def place_of(self, text: str) -> Location:
        return self.where.on_line(
            self._text.count("\n", 0, max(0, self._text.find(f'"{text}"'))) + 1
        )

    def at(self, *keys: str) -> dict[str, Any]:
        table = self.tables
        for key in keys:
            table = table.get(key, {})
        return table

    @cached_property
    def _text(self) -> str:
        return read_text(self.where)

    def _named(
        self, kind: str, name: str, step: Location, taken: set[tuple[str, str]]
    ) -> Iterator[Wanted]:
        is_extra = kind == "extras"
        listed = (
            self._declared("optional-dependencies") if is_extra else self.at("dependency-groups")
        )
        table: dict[str, Any] = {canonicalize_name(n): v for n, v in dict(listed).items()}
        if (key := canonicalize_name(name)) not in table:
            cause = f"The project has no {kind[:-1]} `{name}`."
            raise BadInput(cause, suggest(name, table), where=step.at(kind))
        if (kind, key) not in taken:
            taken.add((kind, key))
            yield from self._expanded(table[key], step, taken)

    def _expanded(
        self, declared: Any, step: Location, taken: set[tuple[str, str]]
    ) -> Iterator[Wanted]:
        """A project may name itself with extras, and a group may include another."""
        for item in self._items(declared):
            if isinstance(item, dict):
                yield from self._named("groups", item["include-group"], step, taken)
            elif item.name != self.name:
                yield item
            else:
                for extra in sorted(item.extras):
                    for one in self._named("extras", extra, step, taken):
                        yield _also_only_if(one, item.marker)

    def _declared(self, key: str) -> Any:
        """A field of [project], or the files that setuptools takes it from."""
        if key in self.at("project").get("dynamic", []):
            return self.at("tool", "setuptools", "dynamic", key) or []
        return self.at("project").get(key, [])

    def _items(self, declared: Any) -> Iterator[Wanted | dict[str, str]]:
        if isinstance(declared, dict):
            files, listed = declared["file"], PipRequest(self.where)
            for name in [files] if isinstance(files, str) else files:
                listed.add(f"-r {shlex.quote(name)}", self.where, listed.wanted)
            yield from listed.wanted
        else:
            for line in _as_list(declared):
                yield line if isinstance(line, dict) else parse_wanted(line, self.place_of(line))


def _as_list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"requirements must be a list, as in [{value!r}]")
    return value
