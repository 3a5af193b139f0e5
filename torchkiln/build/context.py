"""Lays out each step's files in the build context."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchkiln.build.plan import Plan
from torchkiln.build.tools import copy_files, write_install_plan, write_tools
from torchkiln.credentials import expand_variables
from torchkiln.files import file_name, link_or_copy, remove
from torchkiln.formats.lock import LockedPackage
from torchkiln.lock.fetcher import Fetcher
from torchkiln.parsing.location import Location
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.settings import Settings
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.steps.step import LockedStep

BuiltWheel = Callable[[PipStep, LockedPackage], Path]


def write_context(
    plan: Plan, context: Path, kits: list[str], settings: Settings, built_wheel: BuiltWheel
) -> None:
    assert plan.base, "only a locked plan is built"
    remove(context)
    plain = Fetcher(settings, PipRequest(plan.variant.where))
    for kit in [*kits, "shell", "files", *(["pip"] if plan.sections else [])]:
        write_tools(kit, context, plan.base.platform, plain)
    for planned in plan.steps:
        folder, step = context / planned.folder, planned.step
        step.write_files(folder, partial(_fetch, plain))
        if isinstance(step, LockedStep) and (section := planned.section):
            removed = {*step.removals(), *section.removed}
            replaced = [package.name for package in section.added if package.replaces]
            for name, packages in planned.groups.items():
                for wheel in _wheels(plan, step, packages, settings, built_wheel):
                    if wheel.is_relative_to(plain.store.root):
                        link_or_copy(wheel, context / name / wheel.name)
                    else:  # a link would follow later edits of the user's own file
                        copy_files({wheel.name: wheel}, context / name)
                versions = {package.name: package.version for package in packages}
                if name == planned.folder:
                    write_install_plan(folder, versions, section.relies_on, removed, replaced)
                else:
                    write_install_plan(context / name, versions)


def _wheels(
    plan: Plan,
    step: LockedStep,
    packages: list[LockedPackage],
    settings: Settings,
    built_wheel: BuiltWheel,
) -> list[Path]:
    if not isinstance(step, PipStep):  # only it has indexes to fetch from
        return []
    wheels = Fetcher.of(settings, plan.variant, step).fetch_all(
        [p for p in packages if not p.build]
    )
    return wheels + [built_wheel(step, package) for package in packages if package.build]


def _fetch(fetcher: Fetcher, url: str, sha256: str, where: Location) -> Path:
    """A file that is in the store needs no credentials."""
    stored = fetcher.store.find(sha256, file_name(url))
    return stored or fetcher.downloader.download(expand_variables(url, where), sha256, where)
