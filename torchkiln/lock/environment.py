"""The Python packages of an image at some step, and their requirements on each other."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln.formats.inventory import Distribution
from torchkiln.lock.target import Target
from torchkiln.spec.variant import VENDOR_NAMES


@dataclass(frozen=True)
class Environment:
    target: Target
    installed: Mapping[str, Distribution] = field(default_factory=dict)
    protected: Collection[str] = ()
    replaceable: Collection[str] = ()
    """Packages that would be protected, but for the spec's `replace`."""
    had_cuda: bool = False
    """Whether the last torch to be removed was a CUDA build."""

    @property
    def has_cuda(self) -> bool:
        torch = self.installed.get("torch")
        return torch.is_cuda_torch if torch else self.had_cuda

    @property
    def names(self) -> list[str]:
        """The installed packages' names, plus the usual names of those that a vendor renamed."""
        return [*self.installed, *(name for name in VENDOR_NAMES if self.provider(name) != name)]

    def provider(self, name: str) -> str:
        """The name under which a package is installed."""
        vendors = VENDOR_NAMES.get(name, name)
        return vendors if name not in self.installed and vendors in self.installed else name

    def is_protected(self, name: str) -> bool:
        return self.provider(name) in self.protected and self.provider(name) in self.installed

    def version(self, name: str) -> Version | None:
        with suppress(KeyError, InvalidVersion):  # Debian has versions such as 1.1build1
            return Version(self.installed[self.provider(name)].version)
        return None

    def satisfies(self, requirement: Requirement) -> bool:
        version = self.version(name_of(requirement))
        return version is not None and requirement.specifier.contains(version, prereleases=True)

    def changed(
        self, added: Mapping[str, Distribution], removed: Collection[str] = ()
    ) -> "Environment":
        kept = {name: found for name, found in self.installed.items() if name not in removed}
        return replace(self, installed={**kept, **added}, had_cuda=self.has_cuda)

    def broken_in(
        self,
        later: "Environment",
        extras: Mapping[str, Collection[str]] | None = None,
        ignoring: Collection[str] = (),
    ) -> dict[str, Requirement]:
        """The packages that stay, each with a requirement that holds now and not `later`."""
        return {
            name: requirement
            for name, found in self.installed.items()
            if later.installed.get(name) is found
            for requirement in requirements_of(found)
            if self.target.applies(requirement.marker, (extras or {}).get(name, ()))
            and name_of(requirement) not in ignoring
            and self.satisfies(requirement)
            and not later.satisfies(requirement)
        }

    def as_offered(self, name: str) -> Distribution:
        """Without the requirements that are unmet already: fixing the base is not our job."""
        found = self.installed[self.provider(name)]
        kept = [
            requirement
            for requirement in requirements_of(found)
            if self.satisfies(requirement) or not self.target.applies(requirement.marker)
        ]
        return found.model_copy(update={"requires": list(map(without_url, kept))})


def requirements_of(distribution: Distribution) -> Iterator[Requirement]:
    for text in distribution.requires:
        with suppress(InvalidRequirement):  # old packages wrote things like >=1.0.*
            yield Requirement(text)


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def without_url(requirement: Requirement) -> str:
    requirement.url = None
    return str(requirement)
