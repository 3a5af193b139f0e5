"""Locks a variant's steps in order, each against the base and all that came before it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Inventory
from torchkiln.formats.lock import Lock, LockedBase, LockedPackage, Section
from torchkiln.lock.environment import Environment, name_of
from torchkiln.lock.fetcher import Fetcher
from torchkiln.lock.layers import LARGE_BYTES, group_wheels
from torchkiln.lock.pip_section import PipSection, distribution_of
from torchkiln.lock.protection import linked_against
from torchkiln.lock.side_effects import warn_of_side_effects
from torchkiln.lock.sources import SourceJob
from torchkiln.lock.target import Target
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.settings import Settings
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.steps.step import LockedStep
from torchkiln.spec.steps.uninstall import UninstallStep
from torchkiln.spec.variant import Variant, names_package
from torchkiln.spec.wanted import Wanted


@dataclass(frozen=True)
class Renewal:
    """What a new lock takes over from the old one."""

    pins: dict[str, LockedPackage]
    upgrades: frozenset[str] = frozenset()
    layers: Sequence[list[str]] = ()

    @classmethod
    def of(cls, old: Lock | None, base: LockedBase, upgrades: Collection[str]) -> "Renewal":
        """A source package's build metadata is valid only for the base that it came from."""
        same_base = old and (old.base.digest, old.base.platform) == (base.digest, base.platform)
        pins = {
            package.name: package if same_base else package.model_copy(update={"build": None})
            for section in (old.sections if old else [])
            for package in section.added
            if package.name not in upgrades
        }
        layers = [group for each in (old.sections if old else []) for group in each.layers or ()]
        return cls(pins, frozenset(upgrades), layers)


def lock_sections(
    variant: Variant,
    base: LockedBase,
    inventory: Inventory,
    inherited: Sequence[Section],
    renewal: Renewal,
    settings: Settings,
    run_job: Callable[[list[Section], SourceJob, Path], None],
    report: Callable[[str], None],
    room: int,
) -> list[Section]:
    """`inherited` are the ancestors' sections. `run_job` is also given all sections so far.

    `room` is how many layers the image could add if each step made one.
    """
    environment = Environment(
        Target(inventory.python, inventory.glibc, base.platform),
        inventory.distributions,
        protected=[name for name in base.protected if not variant.may_replace(name)],
        replaceable=[name for name in base.protected if variant.may_replace(name)],
    )
    steps = [step for each in variant.lineage for step in each.locked_steps]
    sections: list[Section] = []
    earlier: list[Wanted] = []
    for step in steps if variant.locked_steps else []:
        is_own = len(sections) >= len(inherited)
        if not is_own:
            section = inherited[len(sections)]
        elif isinstance(step, UninstallStep):
            section = _uninstall_section(step, environment)
        else:
            assert isinstance(step, PipStep), "the other locked kind"
            report(f"{step.where}: resolving")
            section = PipSection(
                step,
                Fetcher(settings, step.request),
                environment,
                earlier,
                renewal.pins,
                renewal.upgrades,
                partial(run_job, list(sections)),
            ).lock()
            sizes = _wheel_sizes(section, Fetcher(settings, step.request))
            layers = group_wheels(sizes, section.named, renewal.layers, room)
            section = section.model_copy(update={"layers": layers})
        room -= len(section.groups[1:])
        later = _after(step, section, environment, settings)
        if is_own:
            section = section.model_copy(update={"orphans": _orphans(section, environment, later)})
            warn_of_side_effects(variant, step, section, environment, later)
        wanted = _standing(step.request) if isinstance(step, PipStep) else []
        overruled = {*section.removed, *(each.name for each in wanted)}
        earlier = [*(each for each in earlier if each.name not in overruled), *wanted]
        sections.append(section)
        environment = later
    return sections[len(inherited) :]


def _standing(request: PipRequest) -> list[Wanted]:
    """What later steps must keep to."""
    overridden = {each.name for each in request.overrides}
    return [*(each for each in request.wanted if each.name not in overridden), *request.overrides]


def _wheel_sizes(section: Section, fetcher: Fetcher) -> dict[str, int]:
    """A wheel that is yet to be built counts as large: its bytes may differ in each build."""
    return {
        each.name: LARGE_BYTES
        if each.build
        else fetcher.fetch(each.name, each.origin).stat().st_size
        for each in section.added
    }


def _after(step: LockedStep, section: Section, now: Environment, settings: Settings) -> Environment:
    if not isinstance(step, PipStep):
        return now.changed({}, section.removed)
    fetcher = Fetcher(settings, step.request)
    added = {each.name: distribution_of(each, fetcher) for each in section.added}
    return now.changed(added, section.removed)


def _uninstall_section(step: UninstallStep, environment: Environment) -> Section:
    removed = sorted(name for name in environment.installed if names_package(step.uninstall, name))
    if protected := [name for name in removed if name in environment.protected]:
        raise BadInput(
            f"This would remove the base's own {', '.join(protected)}.",
            f"If you mean it, allow it with `replace: [{', '.join(protected)}]`.",
            where=step.where,
        )
    return Section(requested=step.uninstall, removed=removed)


def _orphans(section: Section, now: Environment, later: Environment) -> list[str]:
    changed = {*section.removed, *(package.name for package in section.added)}
    gone = changed.intersection(now.replaceable)
    pinned = [
        name for name, needs in now.broken_in(later).items() if now.provider(name_of(needs)) in gone
    ]
    return sorted({*linked_against(now.installed, gone), *pinned} - changed)
