"""Why a package is older than its newest release, and whether it has to be."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Distribution
from torchkiln.formats.lock import HeldBack
from torchkiln.lock.conflicts import Unresolvable
from torchkiln.lock.environment import Environment, name_of
from torchkiln.lock.guards import is_cpu_build
from torchkiln.lock.resolver import Resolver, Solution
from torchkiln.lock.uv import Problem
from torchkiln.spec.wanted import Wanted

_MAX_QUOTE = 500


@dataclass(frozen=True)
class Newest:
    resolver: Resolver
    problem: Problem
    wanted: Sequence[Wanted]
    """What the step asks for."""
    bounds: Sequence[Wanted]
    """Every version bound in the spec: the step's requirements, its constraints, earlier steps."""

    def solve(self) -> Solution:
        """uv stops at its first solution, in which a package may be older than it has to be."""
        solution, pins = self.resolver.solve(self.problem, self._with_hashes), self.resolver.pins
        for name in self._asked:
            if name in solution.new and (best := self._newer(name, solution)) and name not in pins:
                with suppress(BadInput):
                    better = self._with_newer(name, best, solution)
                    solution = solution if self._moved_pins(solution, better) else better
        return solution

    def held_back(self, solution: Solution, later: Environment) -> list[HeldBack]:
        """Which requested packages, and which changed installed ones, are not the newest."""
        moved = [name for name in solution.new if name in self.problem.environment.installed]
        found = (self._explain(n, solution, later) for n in dict.fromkeys([*self._asked, *moved]))
        return list(filter(None, found))

    @property
    def _with_hashes(self) -> list[Wanted]:
        """A constraint's hashes say which file to take, as a requirement's do."""
        return [*self.wanted, *(b for b in self.bounds if b.hashes and b not in self.wanted)]

    @property
    def _asked(self) -> dict[str, Wanted]:
        return {each.name: each for each in self.wanted if each.name and not each.address}

    def _explain(self, name: str, solution: Solution, later: Environment) -> HeldBack | None:
        target, version = later.target, later.version(name)
        listing = self.resolver.listing(name, target)
        if not version or not (newer := self._above(version, listing.versions)):
            return None
        newest, fix = max(newer), None
        allowed = self._allowed(name, newer)
        if not allowed:
            bounds = (each for each in self.bounds if each.name == name)
            bound = next((b for b in bounds if newest not in SpecifierSet(b.specifier)), None)
            reason = f"The spec asks for {bound.text if bound else 'an older one'}."
        elif later.provider(name) in solution.relies_on:
            reason = "It is installed already."
        elif name in self.problem.given:
            reason = "It is built from source: this is the lock's, or the newest source release."
        elif best := self._newer(name, solution):
            reason, fix = self._conflict(name, best, solution, later)
        elif (first := min(allowed)) in listing.for_another_python:
            reason = f"{first} needs Python {listing.requires_python(first)}."
        else:
            reason = f"No newer one is built for this image (Python {target.python})."
        is_requested = name in self._asked
        return HeldBack(
            name=name, newest=newest.public, reason=reason, fix=fix if is_requested else None
        )

    def _conflict(
        self, name: str, best: Version, solution: Solution, later: Environment
    ) -> tuple[str, str | None]:
        """The reason and the fix. There is no fix if only the lock's pin keeps the old version."""
        accept = f"To accept {later.version(name)}, ask for `{name}<={_public(later, name)}`."
        wanted = self._asked.get(name) or Wanted(
            name, self.resolver.fetcher.pip_request.where, name
        )
        exact = replace(wanted, text=f"{wanted.named(name)}=={best.public}")
        alone = replace(self.problem, requirements=[exact.text], preferences=solution.versions)
        try:
            needs = self.resolver.solve(alone, [exact])
        except Unresolvable as error:
            return _quote(error.detail), f"Lift that conflict, or take another base. {accept}"
        except BadInput as error:
            return error.cause, f"{error.fix} {accept}"
        try:
            better = self._with_newer(name, best, solution)
        except BadInput as error:
            clashes = "; ".join(self._clashes(name, best, needs, solution, later))
            insist = f"Ask for `{name}>={best.public}`, so that the other packages give way."
            reason = f"{clashes}." if clashes else _quote(error.detail) or error.cause
            return reason, f"{insist} {accept}"
        kept = ", ".join(self._moved_pins(solution, better)) or name
        return f"The lock keeps {kept}; `lock --upgrade-package` moves a package.", None

    def _clashes(
        self, name: str, best: Version, needs: Solution, solution: Solution, later: Environment
    ) -> list[str]:
        """What the versions that `best` needs would do to the others."""
        changes = {n: v for n, v in needs.versions.items() if solution.versions.get(n) != v}
        other = later.changed({n: Distribution(version=v) for n, v in changes.items()})
        extras = {n: each.extras for n, each in self._asked.items()}
        clashes = [
            f"{holder} {later.version(holder)} needs {name_of(need)}{need.specifier}"
            + (
                f", and {name} {best.public} takes {name_of(need)} {changes[name_of(need)]}"
                if name_of(need) != name
                else ""
            )
            for holder, need in later.broken_in(other, extras).items()
        ]
        return clashes + [
            f"{name} {best.public} needs an older {each} than {now}"
            for each in self._asked
            if each in changes and (now := later.version(each)) and Version(changes[each]) < now
        ]

    def _with_newer(self, name: str, best: Version, solution: Solution) -> Solution:
        """A solution with that version, in which nothing else that was asked for is older."""
        floors = {n: Version(v) for n, v in solution.versions.items() if n in self._asked}
        limits = [f"{n}>={version.public}" for n, version in (floors | {name: best}).items()]
        problem = replace(
            self.problem,
            constraints=[*self.problem.constraints, *limits],
            preferences=solution.versions,
        )
        return self.resolver.solve(problem, self._with_hashes)

    def _moved_pins(self, before: Solution, after: Solution) -> list[str]:
        moved = (name for name, new in after.versions.items() if before.versions.get(name) != new)
        return [name for name in moved if name in self.resolver.pins]

    def _newer(self, name: str, solution: Solution) -> Version | None:
        """The newest that the spec allows and that runs here, unless the solution has it."""
        usable = self.resolver.listing(name, self.problem.environment.target).usable
        if self.problem.keeps_cuda:
            usable = {version for version in usable if not is_cpu_build(version)}
        above = self._above(Version(solution.versions[name]), usable)
        return max(self._allowed(name, above), default=None)

    def _above(self, version: Version, versions: Iterable[Version]) -> list[Version]:
        """Another build of one release, such as +cpu, is not newer."""
        any_kind = "--prerelease=allow" in self.problem.options
        return [
            each
            for each in versions
            if Version(each.public) > Version(version.public)
            and (any_kind or not each.is_prerelease)
        ]

    def _allowed(self, name: str, versions: Iterable[Version]) -> list[Version]:
        bounds = ",".join(each.specifier for each in self.bounds if each.name == name)
        return list(SpecifierSet(bounds).filter(versions, prereleases=True))


def _public(environment: Environment, name: str) -> str:
    return environment.installed[name].version.partition("+")[0]


def _quote(explanation: str) -> str:
    """Locks are committed, so strip URLs and box-drawing characters from uv's output."""
    text = " ".join(re.sub(r"\S+://\S+|[^\s -~]", "", explanation).split())
    reasons = text[max(text.find("Because"), 0) :]
    reasons = re.split(" hint:| And because you require", reasons)[0]
    return textwrap.shorten(reasons, _MAX_QUOTE, placeholder=" ...")
