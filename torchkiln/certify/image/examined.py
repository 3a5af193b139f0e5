"""An image, or its base, as the image checks see it. Each fact is gathered when first needed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchkiln.formats.document import Record
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.inventory import Inventory
from torchkiln.launch.job import UNKNOWN_USER
from torchkiln.lock.probes import probe_command, probe_result
from torchkiln.processes import Outcome


class Package(Record):
    stamp: str
    """Differs if any of its files does."""
    modules: list[str]
    damage: dict[str, str]
    plugs_into: list[str] = []
    """The modules that it may be a plug-in for, by its entry points."""


class Survey(Record):
    packages: dict[str, Package]
    """By name; one that no distribution owns, by its path."""
    clashes: dict[str, str]


class Libraries(Record):
    found: dict[str, tuple[str, int]]
    """The file that the loader takes for each name, and its size."""
    lacks: dict[str, list[str]]
    """For every compiled file outside Python's packages, what the loader does not find."""
    elsewhere: list[str]
    """The missing libraries that exist somewhere else in the image."""
    programs: list[str]
    """The files in `lacks` that are on PATH."""
    twins: dict[str, list[str]]


class Attempt(Record):
    error: str | None = None
    package: str = ""
    sees_torch: bool = True
    lacks_program: bool = False
    """It failed after it tried to start a program that the image does not have."""


@dataclass
class Examined:
    name: str
    config: ImageConfig
    run: Callable[[Sequence[str], str], Outcome]
    """Takes a command and a user."""
    fingerprinted: Sequence[str] = ()
    _imports: dict[str, Attempt] = field(default_factory=dict)

    def shell(self, script: str, user: str = UNKNOWN_USER) -> str:
        """The script's stdout and stderr, whatever its exit status."""
        return self.run(["sh", "-c", f"exec 2>&1; ({script}\n); true"], user).output

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(**self._ask("inventory", self.fingerprinted))

    @cached_property
    def survey(self) -> Survey:
        return Survey(**self._ask("survey"))

    @cached_property
    def libraries(self) -> Libraries:
        return Libraries(**self._ask("libraries"))

    @cached_property
    def loads(self) -> dict[str, Attempt]:
        return {file: Attempt(**outcome) for file, outcome in self._ask("loading").items()}

    @cached_property
    def owners(self) -> dict[str, str]:
        """The package of each module."""
        packages = self.survey.packages.items()
        return {module: name for name, package in packages for module in package.modules}

    def imports(self, modules: Iterable[str]) -> dict[str, Attempt]:
        wanted = sorted(modules)
        if untried := [module for module in wanted if module not in self._imports]:
            outcomes = self._ask("importing", untried)
            self._imports |= {module: Attempt(**outcome) for module, outcome in outcomes.items()}
        return {module: self._imports[module] for module in wanted}

    def _ask(self, probe: str, arguments: Sequence[str] = ()) -> Any:
        return probe_result(self.run(probe_command(probe, arguments), UNKNOWN_USER), self.name)
