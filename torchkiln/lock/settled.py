"""Locks the packages that uv does not choose: those from an address, and those with `build`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Distribution
from torchkiln.formats.lock import LockedPackage, Origin
from torchkiln.lock.conflicts import resolve
from torchkiln.lock.demands import Demands
from torchkiln.lock.environment import Environment, name_of, requirements_of
from torchkiln.lock.fetcher import Fetcher
from torchkiln.lock.refusals import would_replace
from torchkiln.lock.resolver import Resolver
from torchkiln.lock.source_packages import lock_source
from torchkiln.lock.sources import RunJob, Source
from torchkiln.lock.wheels import read_wheel
from torchkiln.spec.requirements import ALL
from torchkiln.spec.wanted import Wanted, parse_wanted


def distribution_of(package: LockedPackage, fetcher: Fetcher) -> Distribution:
    if build := package.build:
        return Distribution(version=package.version, requires=build.requires, extras=build.extras)
    return read_wheel(fetcher.fetch(package.name, package.origin))[1]


@dataclass(frozen=True)
class Settled:
    demands: Demands
    resolver: Resolver
    run_job: RunJob
    packages: dict[str, LockedPackage] = field(default_factory=dict)
    dependencies: list[Wanted] = field(default_factory=list)
    """Those of `packages` that only another of them asks for."""

    def add_wanted(self) -> list[Wanted]:
        """Settle those of the step's requirements that need it. Return all, each with a name."""
        demands, named = self.demands, []
        addressed = {each.name for each in demands.wanted if each.address}
        for each in demands.wanted:
            builds = demands.builds(each)
            if each.address:
                each = replace(each, name=self.add(each, builds))
            elif each.name not in (*addressed, *self.packages):
                if source := demands.source_of(str(each.name)):
                    self.add(replace(source, extras=each.extras), builds)
                elif builds:
                    self.add(each, builds)
            named.append(each)
        return named

    def add(self, wanted: Wanted, takes_options: bool = False) -> str:
        """Settle a package and what it needs by address. Return its name."""
        package, environment = self._lock(wanted, takes_options), self.demands.environment
        if wanted.name not in (None, package.name):
            cause = f"{wanted.address} holds {package.name}, not {wanted.name}."
            raise BadInput(cause, "Correct the name.", where=wanted.where)
        if environment.is_protected(package.name):
            raise would_replace(wanted, package.name, environment)
        if (other := self.packages.setdefault(package.name, package).origin) != package.origin:
            cause = f"This step also takes {package.name} from {other.address or 'an index'}."
            raise BadInput(cause, "Name it once.", where=wanted.where)
        for need in self._needs_by_address(package, wanted):
            if need.name not in self.packages:
                self.dependencies.append(need)
                self.add(need)
        return package.name

    def lock_source(self, name: str, origin: Origin, takes_options: bool = False) -> LockedPackage:
        resolver, demands = self.resolver, self.demands
        source = Source(resolver.fetcher, demands.step, name, origin, takes_options)
        return lock_source(source, demands.environment, [*resolver.pins.values()], self.run_job)

    def _lock(self, wanted: Wanted, takes_options: bool) -> LockedPackage:
        origin, label = self._origin(wanted), wanted.name or wanted.text
        if not origin.is_wheel:
            return self.lock_source(label, origin, takes_options)
        name, found = read_wheel(self.resolver.fetcher.fetch(label, origin))
        if (target := self.demands.environment.target).rank(str(origin.file)) is None:
            raise BadInput(
                f"{origin.file} does not run on Python {target.python} on {target.platform}.",
                "Name a wheel that does, or limit the step with `only`.",
                where=wanted.where,
            )
        return LockedPackage(name=name, version=found.version, origin=origin)

    def _origin(self, wanted: Wanted) -> Origin:
        if wanted.address:
            pins = (pin.origin for pin in self.resolver.pins.values())
            pinned = (origin for origin in pins if origin.address == wanted.address)
            return (not wanted.path and next(pinned, None)) or self.resolver.fetcher.locate(wanted)
        lines = [each for each in self.demands.wanted if each.name == wanted.name]
        source_release = replace(
            self.demands.problem(lines, {}),
            environment=Environment(self.demands.environment.target),
            dependencies=False,
            only_binary=(),
            no_binary=[ALL],
        )
        return resolve(self.resolver, source_release)[0].origin

    def _needs_by_address(self, package: LockedPackage, wanted: Wanted) -> Iterator[Wanted]:
        """A package's dependencies that come from an address, unless the step names them itself."""
        if not self.demands.step.dependencies:
            return
        environment, named = self.demands.environment, {each.name for each in self.demands.wanted}
        for need in requirements_of(distribution_of(package, self.resolver.fetcher)):
            name = name_of(need)
            if name in named or not environment.target.applies(need.marker, wanted.extras):
                continue
            if "${" in (need.url or ""):
                raise BadInput(
                    f"{package.name} depends on {need}, and only a spec may read variables.",
                    f"If you trust that address, name it in this step as `{name} @ URL`.",
                    where=wanted.where,
                )
            if need.url:
                yield parse_wanted(str(need).partition(" ;")[0], wanted.for_dependencies)
            elif not environment.satisfies(need) and (source := self.demands.source_of(name)):
                yield replace(source, extras=frozenset(need.extras))
