"""Locks one `pip` step."""

from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from packaging.requirements import Requirement

from torchkiln.credentials import without_credentials
from torchkiln.errors import BadInput, Failed
from torchkiln.formats.inventory import Distribution
from torchkiln.formats.lock import LockedPackage, Origin, Section
from torchkiln.lock.conflicts import would_replace
from torchkiln.lock.environment import Environment, requirements_of, without_url
from torchkiln.lock.fetcher import Fetcher
from torchkiln.lock.guards import loses_cuda
from torchkiln.lock.newest import Newest
from torchkiln.lock.overrides import overridden
from torchkiln.lock.resolver import Resolver
from torchkiln.lock.source_packages import RunJob, lock_source
from torchkiln.lock.sources import Source
from torchkiln.lock.uv import Problem
from torchkiln.lock.wheels import read_wheel
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.wanted import Wanted, parse_wanted


def distribution_of(package: LockedPackage, fetcher: Fetcher) -> Distribution:
    if build := package.build:
        return Distribution(version=package.version, requires=build.requires, extras=build.extras)
    return read_wheel(fetcher.fetch(package.name, package.origin))[1]


@dataclass(frozen=True)
class PipSection:
    step: PipStep
    fetcher: Fetcher
    environment: Environment
    earlier: list[Wanted]
    """What earlier steps asked for. It still holds, unless this step names the package again."""
    pins: dict[str, LockedPackage]
    upgrades: frozenset[str]
    run_job: RunJob

    def lock(self) -> Section:
        pip_request = self.step.request
        for wanted in [*self._wanted, *filter(self._applies, pip_request.overrides)]:
            self._refuse_replacing(wanted)
        settled, asked = self._settle()
        named = {*settled, *self._overrides, *(wanted.name for wanted in self._wanted)}
        limits = [
            *pip_request.constraints,
            *(each for each in self.earlier if each.name not in named),
        ]
        limits = [each for each in limits if each.specifier and self._applies(each)]
        problem = Problem(
            self.environment,
            [wanted.named(name) + wanted.specifier for name, wanted in asked],
            constraints=[f"{each.name}{each.specifier}" for each in limits],
            given={name: self._offer(package) for name, package in settled.items()},
            options=self._options
            + self._only_binary
            + ([] if self.step.dependencies else ["--no-deps"]),
            keeps_cuda=self.environment.has_cuda and not self._asks_for_cpu,
            overrides=self._overrides,
        )
        bounds = [each for each in (*self._wanted, *limits) if each.name not in self._overrides]
        bounds += filter(self._applies, pip_request.overrides)
        newest = Newest(self._resolver, problem, self._wanted, bounds)
        solution = newest.solve()
        added = [
            package
            if package.origin.is_wheel
            else self._lock_source(package.name, package.origin, False)
            for package in self._resolver.download(solution, self.environment.target)
        ]
        added = sorted([*added, *settled.values()], key=lambda package: package.name)
        for package in added:
            self._check_hashes(package)
        later = self.environment.changed({p.name: distribution_of(p, self.fetcher) for p in added})
        if problem.keeps_cuda and "torch" in solution.new and not later.has_cuda:
            guard = loses_cuda("torch", solution.new["torch"].version)
            raise BadInput(f"This step {guard.cause}", guard.fix, where=self.step.where)
        # Two packages cannot provide one module, so the vendor's is removed.
        displaced = {self.environment.provider(p.name) for p in added} - {p.name for p in added}
        return Section(
            requested=[without_credentials(wanted.text) for wanted in pip_request.wanted],
            added=[self._noting_replacement(package) for package in added],
            removed=sorted(displaced),
            relies_on=solution.relies_on,
            asked=sorted({later.provider(name) for name, each in asked if each in self._wanted}),
            held_back=newest.held_back(solution, later),
            overrides=[line for lines in self._overrides.values() for line in lines] or None,
            overridden=overridden(self._overrides, self.environment, later) or None,
        )

    @property
    def _asks_for_cpu(self) -> bool:
        """Only the step can ask for a CPU build. A parent or this machine's indexes cannot."""
        pip_request = self.step.request
        versions = [each.specifier for each in (*self._wanted, *self._constraints)]
        places = [pip_request.index or "", *pip_request.extra_indexes, *pip_request.find_links]
        return any("+cpu" in text for text in versions) or any(
            "cpu" in urlsplit(url).path.split("/") for url in places
        )

    @cached_property
    def _wanted(self) -> list[Wanted]:
        return list(filter(self._applies, self.step.request.wanted))

    @cached_property
    def _constraints(self) -> list[Wanted]:
        return list(filter(self._applies, self.step.request.constraints))

    @cached_property
    def _overrides(self) -> dict[str, list[str]]:
        """One whose marker does not hold takes its package out of every requirement."""
        found: dict[str, list[str]] = {}
        for each in self.step.request.overrides:
            # A project's word on a protected package is that any version will do.
            line = str(each.name) if self._yields(each) else each.text
            found.setdefault(str(each.name), []).append(line)
        return found

    @property
    def _only_binary(self) -> list[str]:
        return [f"--only-binary={name}" for name in self.step.request.only_binary]

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(self.fetcher, self.pins, self.upgrades)

    @property
    def _options(self) -> list[str]:
        return ["--prerelease=allow"] if self.step.request.prereleases else []

    def _applies(self, wanted: Wanted) -> bool:
        return self.environment.target.applies(wanted.marker) and not self._yields(wanted)

    def _yields(self, wanted: Wanted) -> bool:
        return wanted.yields_to_base and self.environment.is_protected(wanted.name or "")

    def _settle(self) -> tuple[dict[str, LockedPackage], list[tuple[str, Wanted]]]:
        """Lock what uv cannot choose or inspect. Return it, and each requirement with its name."""
        settled: dict[str, LockedPackage] = {}
        requirements = []
        pending = list(self._wanted)
        for wanted in pending:
            named_here = wanted in self._wanted
            if wanted.name in settled and not named_here:
                continue
            name = wanted.name or ""
            builds = named_here and self.step.builds(wanted.name)
            if wanted.address or builds:
                package = self._lock_directly(wanted, builds)
                self._refuse_replacing(wanted, name := package.name)
                settled[name] = package
                pending += self._dependencies_by_url(package, wanted)
            requirements.append((name, wanted))
        return settled, requirements

    def _lock_directly(self, wanted: Wanted, takes_options: bool) -> LockedPackage:
        origin = self._origin(wanted)
        label = wanted.name or wanted.text
        if origin.is_wheel:
            name, found = read_wheel(self.fetcher.fetch(label, origin))
            package = LockedPackage(name=name, version=found.version, origin=origin)
            self._check_platform(origin.file or "", wanted)
        else:
            package = self._lock_source(label, origin, takes_options)
        if wanted.name not in (None, package.name):
            cause = f"{wanted.address} holds {package.name}, not {wanted.name}."
            raise BadInput(cause, "Correct the name.", where=wanted.where)
        return package

    def _origin(self, wanted: Wanted) -> Origin:
        if not wanted.address:
            limits = [c for c in self._constraints if c.name == wanted.name]
            problem = Problem(
                Environment(self.environment.target),
                [f"{each.name}{each.specifier}" for each in (wanted, *limits)],
                options=[*self._options, "--no-deps", "--no-binary=:all:"],
            )
            return self._resolver.resolve(problem, [wanted])[0].origin
        pinned = (pin.origin for pin in self.pins.values() if pin.origin.address == wanted.address)
        return (not wanted.path and next(pinned, None)) or self.fetcher.locate(wanted)

    def _lock_source(self, name: str, origin: Origin, takes_options: bool) -> LockedPackage:
        source = Source(self.fetcher, self.step, name, origin, takes_options)
        return lock_source(source, self.environment, list(self.pins.values()), self.run_job)

    def _dependencies_by_url(self, package: LockedPackage, wanted: Wanted) -> list[Wanted]:
        needed = [
            str(requirement).partition(" ;")[0]
            for requirement in requirements_of(distribution_of(package, self.fetcher))
            if requirement.url
            and self.step.dependencies
            and self.environment.target.applies(requirement.marker, wanted.extras)
        ]
        named = {each.name for each in self._wanted}
        parsed = (parse_wanted(text, wanted.where) for text in needed)
        needs = [each for each in parsed if each.name not in named]
        for need in needs:
            if "${" in (need.url or ""):
                raise BadInput(
                    f"{package.name} depends on {need.text}, and only a spec may read variables.",
                    f"If you trust that address, name it in this step as `{need.name} @ URL`.",
                    where=wanted.where,
                )
        return needs

    def _offer(self, package: LockedPackage) -> Distribution:
        found = distribution_of(package, self.fetcher)
        return found.model_copy(update={"requires": list(map(without_url, requirements_of(found)))})

    def _refuse_replacing(self, wanted: Wanted, name: str | None = None) -> None:
        name = name or wanted.name or ""
        if self.environment.is_protected(name):
            fits = self.environment.satisfies(Requirement(f"{name}{wanted.specifier}"))
            builds = self.step.builds(name) and wanted in self._wanted
            if wanted.address or builds or not fits:
                asker = f"This step asks for {wanted.text}"
                raise would_replace(asker, name, self.environment, wanted.where)

    def _check_platform(self, wheel: str, wanted: Wanted) -> None:
        target = self.environment.target
        if target.rank(wheel) is None:
            raise BadInput(
                f"{wheel} does not run on Python {target.python} on {target.platform}.",
                "Name a wheel that does, or limit the step with `only`.",
                where=wanted.where,
            )

    def _check_hashes(self, package: LockedPackage) -> None:
        origin = package.origin
        for wanted in [*self._wanted, *self._constraints]:
            is_it = wanted.name == package.name or (
                origin.address and wanted.address == origin.address
            )
            if is_it and wanted.hashes and origin.sha256 not in wanted.hashes:
                raise Failed(
                    f"{origin.file} has the SHA-256 {origin.sha256}, which is not listed here.",
                    "If you trust the file, add its hash.",
                    where=wanted.where,
                )

    def _noting_replacement(self, package: LockedPackage) -> LockedPackage:
        before = self.environment.installed.get(self.environment.provider(package.name))
        return package.model_copy(update={"replaces": before.version if before else None})
