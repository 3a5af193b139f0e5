"""What a new lock takes over from the old one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchkiln.formats.lock import Lock, LockedBase, LockedPackage, Section
from torchkiln.lock.environment import Environment


class Pin(NamedTuple):
    package: LockedPackage
    built_on: Mapping[str, str] | None = None
    """For a package that is built with options, the versions that its backend saw."""


@dataclass(frozen=True)
class Renewal:
    pins: Sequence[Pin]
    upgrades: frozenset[str] = frozenset()
    layers: Sequence[list[str]] = ()

    @classmethod
    def of(cls, old: Lock | None, base: LockedBase, upgrades: Collection[str]) -> "Renewal":
        """A source package's build metadata is valid only for the base that it came from."""
        if not old:
            return cls([], frozenset(upgrades))
        same_base = (old.base.digest, old.base.platform) == (base.digest, base.platform)
        pins = [
            Pin(
                package if same_base else _without_build(package),
                old.packages_before(position) if package.build and package.build.options else None,
            )
            for position, section in enumerate(old.sections)
            for package in section.added
            if package.name not in upgrades
        ]
        layers = [group for each in old.sections for group in each.layers or ()]
        return cls(pins, frozenset(upgrades), layers)

    def pins_at(
        self, environment: Environment, done: Sequence[Section]
    ) -> dict[str, LockedPackage]:
        """The pins for the step after `done`. Of a package that several steps add, the next one."""
        versions = {name: found.version for name, found in environment.installed.items()}
        used = Counter(package.name for section in done for package in section.added)
        pins = {}
        for package, built_on in self.pins:
            if used[package.name] >= 0:
                # Such a build may take its requirements from the packages that it finds.
                is_current = built_on in (None, versions)
                pins[package.name] = package if is_current else _without_build(package)
            used[package.name] -= 1
        return pins


def _without_build(package: LockedPackage) -> LockedPackage:
    return package.model_copy(update={"build": None})
