"""Reads a `pip` step. Its items, and the files that they name, are in pip's requirements format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchkiln.credentials import check_url
from torchkiln.errors import BadInput, Problems
from torchkiln.parsing.location import Location
from torchkiln.parsing.text_file import read_text
from torchkiln.spec.wanted import Wanted, parse_wanted

_MAX_FILES = 100
_COMMENT = re.compile(r"(?:^|\s)#.*")
_HASH = re.compile(r"\s+--hash[=\s]+sha256:([0-9a-f]{64})")
_OPTION = re.compile(r"(--[a-z-]+|-[A-Za-z])[=\s]*(.*)")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
    "-e": "--editable",
    "-U": "--upgrade",
}
_INSTEAD = {
    "--editable": "Name the path or address without -e; it is built into a wheel.",
    "--no-build-isolation": "Give the step `build: {isolation: false}`.",
    "--config-settings": "Give the step `build: {config_settings: {NAME: VALUE}}`.",
    "--no-binary": "Give the step `build: {packages: [NAME]}`.",
    "--no-deps": "Give the step `dependencies: false`.",
    "--upgrade": "Name the minimum version that you need, as in `pillow>=11`.",
}
_SUPPORTED = (
    "A step takes -r, -c, -i, -f, --extra-index-url, --trusted-host, --only-binary, --pre "
    "and --hash."
)


@dataclass
class PipRequest:
    where: Location
    wanted: list[Wanted] = field(default_factory=list)
    constraints: list[Wanted] = field(default_factory=list)
    overrides: list[Wanted] = field(default_factory=list)
    only_binary: list[str] = field(default_factory=list)
    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    prereleases: bool = False
    files: list[Path] = field(default_factory=list)

    def add(self, line: str, where: Location, into: list[Wanted]) -> None:
        if re.fullmatch(r"[^\s:]+\.(txt|in)", line) and not line.startswith("-"):
            raise BadInput(f"{line} is a file of requirements.", f"Write `-r {line}`.", where=where)
        if not (option := _OPTION.fullmatch(line)):
            wanted = parse_wanted(_HASH.sub("", line), where)
            into.append(replace(wanted, hashes=wanted.hashes | set(_HASH.findall(line))))
            return
        name, value = _LONG_NAMES.get(option[1], option[1]), option[2].strip("\"'")
        match name:
            case "--requirement" if value:
                self._add_file(value, where, into)
            case "--constraint" if value:
                self._add_file(value, where, self.constraints)
            case "--index-url":
                self.index = _address(value, where)
            case "--extra-index-url":
                self.extra_indexes.append(_address(value, where))
            case "--find-links":
                self.find_links.append(_address(value, where))
            case "--trusted-host" if value:
                self.trusted_hosts.append(value)
            case "--only-binary" if re.fullmatch(r":all:|\w[\w.-]*(,\w[\w.-]*)*", value):
                self.only_binary += value.split(",")
            case "--pre" if not value:
                self.prereleases = True
            case _:
                cause = f"The option {option[1]} cannot be used like this in a step."
                raise BadInput(cause, _INSTEAD.get(name, _SUPPORTED), where=where)

    def _add_file(self, relative: str, where: Location, into: list[Wanted]) -> None:
        path = where.find(relative)
        self.files.append(path)
        if len(self.files) > _MAX_FILES + 1:  # it has been said
            return
        if len(self.files) > _MAX_FILES:
            raise BadInput(
                f"This step reads more than {_MAX_FILES} requirements files.",
                f"See whether {relative} includes itself.",
                where=where,
            )
        file = Location(where.root, path)
        with Problems() as problems:
            for number, line in logical_lines(read_text(file)):
                with problems.noting():
                    self.add(line, file.on_line(number), into)


def read_request(
    items: list[str], indexes: list[str], where: Location, overrides: Sequence[str] = ()
) -> PipRequest:
    pip_request = PipRequest(where)
    pip_request.extra_indexes += [_address(index, where.at("indexes")) for index in indexes]
    lists = {"pip": (items, pip_request.wanted), "overrides": (overrides, pip_request.overrides)}
    with Problems() as problems:
        for key, (texts, into) in lists.items():
            for position, item in enumerate(texts):
                place = where.at(key, position)
                with problems.noting():
                    for _, line in logical_lines(item):
                        for part in _split(line, place):
                            pip_request.add(part, place, into)
    return pip_request


def _address(value: str, where: Location) -> str:
    if not value:
        raise BadInput("This option needs an address.", "Put one after it.", where=where)
    if "://" not in value and not value.startswith("${"):
        return where.find(value).as_uri()
    return check_url(value, where)


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending, first = "", 0
    for number, physical in enumerate([*text.splitlines(), ""], start=1):
        first = first if pending else number
        pending += _COMMENT.sub("", physical).rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
        else:
            if pending.strip():
                yield first, pending.strip()
            pending = ""


def _split(line: str, where: Location) -> list[str]:
    """`pip: transformers accelerate` means two requirements; `numpy >= 2` means one."""
    if re.match(r"(python3? -m |uv )?pip3? install ", line):
        raise BadInput("This is a command.", "Name the requirements alone.", where=where)
    words = [word.strip("\"'") for word in re.split(r",?\s+|,(?=[A-Za-z][^\]]*$)", line)]
    if line.startswith("-") or "--hash" in line:
        return [line]
    try:
        parse_wanted(line, where)
    except BadInput:
        if not any(re.match(r"[<>=!~;@]|\d+(\.|$)", word) for word in words):
            return words
    return [line]
