"""A range of a package's versions, as an advisory gives it, for Python and Debian packages."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln.errors import BadInput
from torchkiln.formats.results import Packages

_QUERY = re.compile(r"([A-Za-z0-9][A-Za-z0-9.+_-]*)(.*)")
_CLAUSE = re.compile(r"(<[<=]?|>[>=]?|==?|!=|~=)v?([0-9][A-Za-z0-9.+:~!-]{0,200}(?:(?<=\.)\*)?)")
_DPKG_SPELLINGS = {"<<": "<", ">>": ">", "=": "=="}
_ORDERS: dict[str, Callable[[int, int], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


@dataclass(frozen=True)
class PackageQuery:
    name: str
    clauses: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        query = _QUERY.fullmatch(re.sub(r"\s*([<>=!~,]+)\s*", r"\1", text.strip()))
        parts = query[2].split(",") if query and query[2] else []
        clauses = [found for part in parts if (found := _CLAUSE.fullmatch(part))]
        if not query or len(clauses) < len(parts):
            raise BadInput(
                f"{text[:200]!r} is not a package with a range of versions.",
                "Write urllib3, 'urllib3>=2,<2.5' or 'git<1:2.39.5-0+deb12u2', in quotes.",
            )
        return cls(query[1], tuple((_DPKG_SPELLINGS.get(c[1], c[1]), c[2]) for c in clauses))

    def found_in(self, packages: Packages) -> dict[str, str]:
        """The packages in the range, with their versions."""
        python = {
            name: version
            for name, version in packages.python.items()
            if canonicalize_name(name) == canonicalize_name(self.name)
            and all(_python_holds(version, *clause) for clause in self.clauses)
        }
        return python | {
            f"{name} (apt)": version
            for name, version in (packages.apt_added | packages.apt).items()
            if name == self.name.lower()
            and all(_debian_holds(version, *clause) for clause in self.clauses)
        }


def _python_holds(version: str, sign: str, bound: str) -> bool:
    try:
        if sign == "<":  # to pip, 2.6.0a0 is not <2.6; but it predates what 2.6 fixed
            return Version(version) < Version(bound)
        return Specifier(sign + bound).contains(Version(version), prereleases=True)
    except (InvalidVersion, InvalidSpecifier):
        return _debian_holds(version, sign, bound)


def _debian_holds(version: str, sign: str, bound: str) -> bool:
    """An epoch or a revision that the bound leaves out is left out of the comparison."""
    if sign == "~=":
        family = f"{bound.rpartition('.')[0]}.*"
        return _debian_holds(version, ">=", bound) and _debian_holds(version, "==", family)
    if bound.endswith(".*"):
        bound = bound.removesuffix(".*")
        release = re.split(r"[.+~-]", version if ":" in bound else version.split(":", 1)[-1])
        version = ".".join(release[: bound.count(".") + 1])
    pairs = zip(_debian_parts(version), _debian_parts(bound), strict=True)
    orders = (_dpkg_order(have, wanted) for have, wanted in pairs if wanted)
    return _ORDERS[sign](next(filter(None, orders), 0), 0)


def _debian_parts(version: str) -> tuple[str, str, str]:
    epoch, _, rest = version.rpartition(":")
    upstream, dash, revision = rest.rpartition("-")
    return (epoch, upstream, revision) if dash else (epoch, rest, "")


def _dpkg_order(one: str, other: str) -> int:
    """By deb-version(7): runs of digits as numbers; else ~, then the end, letters, the rest."""

    def runs(text: str) -> list[tuple[list[int], int]]:
        return [
            (
                [-1 if c == "~" else ord(c) + 256 * (not c.isalpha()) for c in letters] + [0],
                int(n or 0),
            )
            for letters, n in re.findall(r"([^0-9]*)([0-9]{0,100})", text)
        ]

    for ours, theirs in zip_longest(runs(one), runs(other), fillvalue=([0], 0)):
        if ours != theirs:
            return -1 if ours < theirs else 1
    return 0
