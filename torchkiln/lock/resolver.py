"""Resolves requirements against an environment, adding constraints until no guard rejects it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Distribution
from torchkiln.formats.lock import LockedPackage, Origin
from torchkiln.jobs import map_in_parallel
from torchkiln.lock import guards, torch_floor
from torchkiln.lock.conflicts import explain
from torchkiln.lock.fetcher import PARALLEL_DOWNLOADS, Fetcher
from torchkiln.lock.guards import Guards
from torchkiln.lock.project_files import ProjectFiles
from torchkiln.lock.target import Target
from torchkiln.lock.uv import ChosenFile, NoSolution, Problem, solve
from torchkiln.lock.wheels import read_wheel, requires_python
from torchkiln.paths import Home
from torchkiln.spec.wanted import Wanted


@dataclass(frozen=True)
class Solution:
    new: dict[str, ChosenFile]
    relies_on: dict[str, str]

    @property
    def versions(self) -> dict[str, str]:
        return self.relies_on | {name: choice.version for name, choice in self.new.items()}


@dataclass(frozen=True)
class Resolver:
    fetcher: Fetcher
    pins: Mapping[str, LockedPackage]
    """From the lock that is being renewed. They are kept where they still fit."""
    upgrades: frozenset[str] = frozenset()
    _listings: dict[tuple[str, Target], ProjectFiles] = field(default_factory=dict)

    def resolve(self, problem: Problem, wanted: Sequence[Wanted] = ()) -> list[LockedPackage]:
        return self.download(self.solve(problem, wanted), problem.environment.target)

    def solve(self, problem: Problem, wanted: Sequence[Wanted] = ()) -> Solution:
        environment, where = problem.environment, self.fetcher.pip_request.where
        pins = {name: package.version for name, package in self.pins.items()}
        preferences = {**pins, **dict.fromkeys(self.upgrades, ""), **problem.preferences}
        problem = replace(problem, preferences=preferences)
        applied: Guards = {}
        while True:
            try:
                solution = self._ask_uv(problem, wanted)
            except NoSolution as error:
                raise explain(str(error), wanted, environment, applied, where) from None
            outline = self._outline(solution, environment.target)
            later = environment.changed({**outline, **problem.given})
            holds = guards.keep_dependents_working(environment, later, problem.overrides)
            limits = guards.keep_torch_on(environment, later) | self._unfit(solution, problem)
            if not (holds or limits):
                return solution
            for restriction, guard in (holds | limits).items():
                if restriction in applied:  # uv could not satisfy this constraint
                    raise BadInput(f"This step {guard.cause}", guard.fix, where=where)
            applied |= holds | limits
            problem = replace(
                problem,
                requirements=[*problem.requirements, *holds],
                constraints=[*problem.constraints, *limits],
            )

    def download(self, solution: Solution, target: Target) -> list[LockedPackage]:
        return map_in_parallel(
            lambda pair: self._lock(target, *pair), list(solution.new.items()), PARALLEL_DOWNLOADS
        )

    def listing(self, name: str, target: Target) -> ProjectFiles:
        listing = ProjectFiles(name, self.fetcher.client.links, target)
        return self._listings.setdefault((name, target), listing)

    def _ask_uv(self, problem: Problem, wanted: Sequence[Wanted]) -> Solution:
        client, environment = self.fetcher.client, problem.environment
        asked = [each.name for each in wanted if each.name and not each.address]
        map_in_parallel(client.links, asked, PARALLEL_DOWNLOADS)
        indexes = client.indexes
        choices = solve(problem, indexes, Home(self.fetcher.settings.home).uv_cache)
        chosen = {name: choice for name, choice in choices.items() if name not in problem.given}
        kept = {n for n, each in chosen.items() if Version(each.version) == environment.version(n)}
        new = {name: choice for name, choice in chosen.items() if name not in kept}
        unlocked = [n for n in new if not self._keeps_wheel(n, new[n], environment.target)]
        map_in_parallel(client.links, unlocked, PARALLEL_DOWNLOADS)
        if client.indexes != indexes:  # an index asked for a login that uv did not have
            return self._ask_uv(problem, wanted)
        return Solution(
            new | {n: self._as_pip_would(n, new[n], problem, wanted) for n in unlocked},
            {n: environment.installed[n].version for n in sorted(map(environment.provider, kept))},
        )

    def _keeps_wheel(self, name: str, choice: ChosenFile, target: Target) -> bool:
        """Whether the lock names the file already, so that no index has a say in it."""
        pin = self.pins.get(name)
        return bool(pin and pin.origin.is_wheel and _still_fits(pin, choice, target))

    def _as_pip_would(
        self, name: str, choice: ChosenFile, problem: Problem, wanted: Sequence[Wanted]
    ) -> ChosenFile:
        """uv takes a version's files from one index, and pip the best of them all."""
        hashes = {digest for each in wanted if each.name == name for digest in each.hashes}
        listing = self.listing(name, problem.environment.target)
        best = listing.best_wheel(Version(choice.version), hashes, choice.url)
        if not best or "--no-binary=:all:" in problem.options:
            return choice
        return ChosenFile(choice.version, best.link.url_without_fragment, best.sha256)

    def _unfit(self, solution: Solution, problem: Problem) -> Guards:
        def of(name: str, choice: ChosenFile) -> Guards:
            target, version = problem.environment.target, Version(choice.version)
            listing = self.listing(name, target)
            if problem.keeps_cuda and (found := guards.keep_cuda(name, version, listing)):
                return found
            is_kept = self._keeps_wheel(name, choice, target)
            needs = None if is_kept else listing.requires_python(version)
            if needs is None and choice.url.endswith(".whl"):  # a folder of wheels does not say
                needs = requires_python(self._file(target, name, choice))
            return guards.fit_python(name, version, needs, listing)

        pairs = list(solution.new.items())
        found = map_in_parallel(lambda pair: of(*pair), pairs, PARALLEL_DOWNLOADS)
        return {restriction: guard for each in found for restriction, guard in each.items()}

    def _outline(self, solution: Solution, target: Target) -> dict[str, Distribution]:
        """Enough of the new packages' metadata for the guards. Downloads at most one wheel."""
        outline = {name: Distribution(version=each.version) for name, each in solution.new.items()}
        if (choice := solution.new.get(name := torch_floor.PACKAGE)) and choice.url.endswith(
            ".whl"
        ):
            _, outline[name] = read_wheel(self._file(target, name, choice))
        return outline

    def _file(self, target: Target, name: str, choice: ChosenFile) -> Path:
        return self.fetcher.fetch(name, self._lock(target, name, choice).origin)

    def _lock(self, target: Target, name: str, choice: ChosenFile) -> LockedPackage:
        pin = self.pins.get(name)
        if pin and _still_fits(pin, choice, target):
            return LockedPackage(name=name, version=pin.version, origin=pin.origin)
        path = self.fetcher.downloader.download(
            choice.url, choice.sha256, self.fetcher.pip_request.where
        )
        origin = Origin(file=path.name, sha256=path.parent.name)
        return LockedPackage(name=name, version=choice.version, origin=origin)


def _still_fits(pin: LockedPackage, choice: ChosenFile, target: Target) -> bool:
    """Whether the locked file is still usable, even if the base has changed."""
    origin, wants_wheel = pin.origin, choice.url.endswith(".whl")
    same = (pin.version, origin.kind, origin.is_wheel) == (choice.version, "index", wants_wheel)
    return same and (not wants_wheel or target.rank(origin.file or "") is not None)
