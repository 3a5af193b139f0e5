"""Reads where a project says that its dependencies come from, which its metadata leaves out."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os.path import relpath
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from torchkiln.credentials import without_userinfo
from torchkiln.errors import BadInput
from torchkiln.parsing.location import Location
from torchkiln.parsing.text_file import read_text
from torchkiln.parsing.validation import suggest
from torchkiln.spec.requirements import PipRequest, index_address
from torchkiln.spec.wanted import Wanted, parse_wanted

Tools = Mapping[str, Any]
"""The `tool` table of a pyproject.toml."""


def read_pyproject(folder: Path, workspace: Path) -> dict[str, Any]:
    """The tables of a folder's pyproject.toml, or none if it has no such file."""
    where = Location(workspace, folder / "pyproject.toml")
    try:
        return tomllib.loads(read_text(where)) if where.file.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"This is not TOML: {error}.", "Correct it.", where=where) from None


def add_indexes(request: PipRequest, tools: Tools, where: Location) -> None:
    """Add the indexes that uv, Poetry or PDM would search for any package."""
    uv = tools.get("uv", {})
    declared = [
        *(each for each in uv.get("index", []) if not each.get("explicit")),
        *({"url": url} for url in uv.get("extra-index-url", [])),
        *([{"url": uv["index-url"], "default": True}] if "index-url" in uv else []),
        *(each for tool in ("poetry", "pdm") for each in tools.get(tool, {}).get("source", [])),
    ]
    for index in (each for each in declared if "url" in each):
        url = _with_login(index["url"], request, where)
        if index.get("default"):
            request.project_index = request.project_index or url
        else:
            request.project_extra_indexes.append(url)


def sources_of(
    name: str, request: PipRequest, tools: Tools, where: Location, is_locked: bool
) -> Iterator[Wanted]:
    """What `tool.uv.sources` says of a package. A project's lock has the addresses already."""
    uv = tools.get("uv", {})
    table: dict[str, Any] = {canonicalize_name(n): v for n, v in uv.get("sources", {}).items()}
    found = table.get(name, [])
    for source in found if isinstance(found, list) else [found]:
        marker = Marker(source["marker"]) if "marker" in source else None
        if "index" in source:
            urls = {each["name"]: each["url"] for each in uv.get("index", []) if "name" in each}
            if source["index"] not in urls:
                raise BadInput(
                    f"{name} is to come from the index `{source['index']}`, which is not declared.",
                    f"Add it under [[tool.uv.index]]. {suggest(source['index'], urls)}",
                    where=where,
                )
            url = _with_login(urls[source["index"]], request, where)
            yield Wanted(name, where, name, marker=marker, index=url)
        elif is_locked:
            continue
        elif "workspace" in source:
            yield replace(_workspace_member(name, where), marker=marker)
        else:
            yield replace(parse_wanted(f"{name} @ {_address(source)}", where), marker=marker)


def _workspace_member(name: str, where: Location) -> Wanted:
    for top in (each for each in where.file.parents if each.is_relative_to(where.root)):
        uv = read_pyproject(top, where.root).get("tool", {}).get("uv", {})
        patterns = uv.get("workspace", {}).get("members", [])
        members = [folder for pattern in patterns for folder in sorted(top.glob(pattern))]
        for folder in [top, *members] if members else []:
            project = read_pyproject(folder, where.root).get("project", {})
            if canonicalize_name(project.get("name", "")) == name:
                return parse_wanted(f"{name} @ ./{relpath(folder, where.file.parent)}", where)
    cause = f"{name} is to come from the uv workspace, and no member has that name."
    raise BadInput(cause, "If it is a git submodule, check it out.", where=where)


def _address(source: Mapping[str, str]) -> str:
    address = f"git+{source['git']}" if "git" in source else source.get("url")
    address = address or f"./{source['path']}"
    if revision := next((source[key] for key in ("rev", "tag", "branch") if key in source), None):
        address += f"@{revision}"
    if folder := source.get("subdirectory"):
        address += f"#subdirectory={folder}"
    return address


def _with_login(url: str, request: PipRequest, where: Location) -> str:
    """A project's file has no password, so the step may name the same index with one."""
    plain = without_userinfo(url).rstrip("/")
    own = filter(None, [request.index, *request.extra_indexes])
    same = (each for each in own if without_userinfo(each).rstrip("/") == plain)
    return next(same, None) or index_address(url, where)
