"""Reads a Python project's dependencies, and the versions that its own lock gives them."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from torchkiln.errors import BadInput
from torchkiln.parsing.location import Location
from torchkiln.parsing.text_file import read_text
from torchkiln.parsing.validation import Strict, suggest
from torchkiln.parsing.values import Text, Words
from torchkiln.spec.project_locks import Pins, read_pins
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.wanted import Wanted, parse_wanted

_TORCHS_OWN_INDEX = re.compile(r"https://download\.pytorch\.org/")


class Project(Strict):
    project: Text
    """A folder with a pyproject.toml. Its dependencies are installed, and it is not."""
    extras: Words = []
    groups: Words = []
    """Dependency groups. None is taken unless it is named."""


def add_project(request: PipRequest, project: Project, where: Location) -> None:
    folder = where.at("project").find(project.project)
    if not (folder / "pyproject.toml").is_file():
        cause = f"{project.project!r} is not a folder with a pyproject.toml."
        raise BadInput(cause, "Name the project's own folder.", where=where.at("project"))
    file = _PyProject(Location(where.root, folder / "pyproject.toml"))
    try:
        roots = list(file.requirements(project, where))
        overrides, limits = (
            file.listed(f"{key}-dependencies") for key in ("override", "constraint")
        )
        pins = read_pins(file.where, file.name, project.extras, project.groups)
        sources = [file.source_of(each, request) for each in roots] if pins is None else []
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"This project's files are not laid out as the standards say: {error!r}."
        raise BadInput(cause, "See whether `uv lock` accepts them.", where=file.where) from None
    if pins is not None:
        _require_pins(roots, overrides, pins, file.where)
        limits += [pin for pin in pins.packages if not pin.address]
        sources = [pin for pin in pins.packages if pin.address]
    direct = [each for each in sources if each]
    # A package from a path or a URL is asked for by that, with the extras that the project wants.
    extras = {
        pin.name: {e for r in roots if r.name == pin.name for e in r.extras} for pin in direct
    }
    wanted = [each for each in roots if each.name not in extras]
    wanted += [replace(each, extras=frozenset(extras[each.name])) for each in direct]
    request.wanted += [replace(each, yields_to_base=True) for each in wanted]
    stated = {each.name for each in request.overrides}
    for into, found in ((request.constraints, limits), (request.overrides, overrides)):
        into += [replace(one, yields_to_base=True) for one in found if one.name not in stated]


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
    where: Location

    @cached_property
    def text(self) -> str:
        return read_text(self.where)

    @cached_property
    def tables(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            raise BadInput(f"This is not TOML: {error}.", "Correct it.", where=self.where) from None

    @property
    def name(self) -> str:
        return canonicalize_name(self._at("project").get("name", ""))

    def requirements(self, project: Project, step: Location) -> Iterator[Wanted]:
        """A project may name itself with extras, and a group may include another."""
        tables = {
            "extras": self._declared("optional-dependencies"),
            "groups": self._at("dependency-groups"),
        }
        taken: set[tuple[str, str]] = set()

        def named(kind: str, name: str) -> Iterator[Wanted]:
            table: dict[str, Any] = {canonicalize_name(n): v for n, v in tables[kind].items()}
            if (key := canonicalize_name(name)) not in table:
                cause = f"The project has no {kind[:-1]} `{name}`."
                raise BadInput(cause, suggest(name, table), where=step.at(kind))
            if (kind, key) not in taken:
                taken.add((kind, key))
                yield from expanded(table[key])

        def expanded(declared: Any) -> Iterator[Wanted]:
            for item in self._items(declared):
                if isinstance(item, dict):
                    yield from named("groups", item["include-group"])
                elif item.name != self.name:
                    yield item
                else:
                    for one in (w for extra in sorted(item.extras) for w in named("extras", extra)):
                        yield _also_only_if(one, item.marker)

        yield from expanded(self._declared("dependencies"))
        for kind in tables:
            for name in getattr(project, kind):
                yield from named(kind, name)

    def listed(self, key: str) -> list[Wanted]:
        return list(map(self._parse, self._at("tool", "uv").get(key, [])))

    def source_of(self, wanted: Wanted, request: PipRequest) -> Wanted | None:
        """Where `tool.uv.sources` says that it comes from, unless that is an index."""
        sources = self._at("tool", "uv", "sources").items()
        found: Any = next(
            (each for name, each in sources if canonicalize_name(name) == wanted.name), []
        )
        for source in found if isinstance(found, list) else [found]:
            if "index" in source:
                indexes = self._at("tool", "uv")["index"]
                [url] = (each["url"] for each in indexes if each.get("name") == source["index"])
                # torch is the base's, and that index's other packages would mix with PyPI's.
                if not _TORCHS_OWN_INDEX.match(url):
                    request.add(f"--extra-index-url {url}", self.where, request.wanted)
            elif "workspace" in source or isinstance(found, list):
                cause = f"Only uv can say where {wanted.name} comes from."
                raise BadInput(cause, "Run `uv lock`, and commit uv.lock.", where=self.where)
            else:
                commit = next((source[k] for k in ("rev", "tag", "branch") if k in source), None)
                address = source.get("url") or f"./{source.get('path')}"
                address = f"git+{source['git']}" if "git" in source else address
                address += f"@{commit}" if commit else ""
                address += f"#subdirectory={sub}" if (sub := source.get("subdirectory")) else ""
                direct = parse_wanted(f"{wanted.name} @ {address}", wanted.where)
                return replace(direct, marker=wanted.marker)
        return None

    def _declared(self, key: str) -> Any:
        """setuptools can take a field from files. Any other backend would have to be run."""
        if key not in self._at("project").get("dynamic", []):
            return self._at("project").get(key, {})
        if not (from_files := self._at("tool", "setuptools", "dynamic", key)):
            if key != "dependencies":
                return {}
            cause = "This project's dependencies are `dynamic`, so only its build can tell them."
            fix = "Write `pip: -r FILE` for its requirements, or `pip: ./FOLDER` to install it."
            raise BadInput(cause, fix, where=self.where)
        return from_files

    def _items(self, declared: Any) -> Iterator[Wanted | dict[str, str]]:
        if isinstance(declared, dict):
            files, listed = declared.get("file", []), PipRequest(self.where)
            for name in [files] if isinstance(files, str) else files:
                listed.add(f"-r {name}", self.where, listed.wanted)
            yield from listed.wanted
        else:
            yield from (line if isinstance(line, dict) else self._parse(line) for line in declared)

    def _parse(self, text: str) -> Wanted:
        line = self.text.count("\n", 0, max(0, self.text.find(f'"{text}"'))) + 1
        return parse_wanted(text, self.where.on_line(line))

    def _at(self, *keys: str) -> dict[str, Any]:
        table = self.tables
        for key in keys:
            table = table.get(key, {})
        return table
