"""Lays out each step's files in the build context."""

from collections.abc import Callable
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.archives import unpack
from torchkiln.build.plan import Plan, PlannedStep
from torchkiln.build.tools import write_install_plan, write_tools
from torchkiln.credentials import expand_variables
from torchkiln.files import link_or_copy, remove
from torchkiln.formats.lock import LockedPackage, Section
from torchkiln.lock.downloads import file_name
from torchkiln.lock.fetcher import Fetcher
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.settings import Settings
from torchkiln.spec.steps import DownloadStep, PipStep, UninstallStep
from torchkiln.spec.trees import Tree

BuiltWheel = Callable[[PipStep, LockedPackage], Path]


def write_context(
    plan: Plan, context: Path, kits: list[str], settings: Settings, built_wheel: BuiltWheel
) -> None:
    assert plan.base, "only a locked plan is built"
    remove(context)
    plain = Fetcher(settings, PipRequest(plan.variant.where))
    for kit in [*kits, *(["pip"] if plan.sections else [])]:
        write_tools(kit, context, plan.base.platform, plain)
    for planned in plan.steps:
        folder, step = context / planned.folder, planned.step
        if planned.tree:
            planned.tree.copy_to(folder / (planned.file_name or ""))
        elif isinstance(step, DownloadStep):
            _write_download(planned, step, folder, plain)
        elif isinstance(step, UninstallStep) and planned.section:
            named = {canonicalize_name(name) for name in step.uninstall if "*" not in name}
            write_install_plan(folder, {}, remove={*named, *planned.section.removed})
        elif isinstance(step, PipStep) and planned.section:
            _write_wheels(step, planned.section, folder, settings, built_wheel)
        if planned.mode:
            _set_mode(folder, int(planned.mode, 8))


def _set_mode(folder: Path, mode: int) -> None:
    """Of files alone: `COPY --chmod=644` would make the folders impassable."""
    for path in folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else mode)


def _write_wheels(
    step: PipStep, section: Section, folder: Path, settings: Settings, built_wheel: BuiltWheel
) -> None:
    wheels = Fetcher(settings, step.request).fetch_all([p for p in section.added if not p.build])
    wheels += [built_wheel(step, package) for package in section.added if package.build]
    for wheel in wheels:
        link_or_copy(wheel, folder / wheel.name)
    versions = {package.name: package.version for package in section.added}
    write_install_plan(folder, versions, section.relies_on, section.removed)


def _write_download(
    planned: PlannedStep, step: DownloadStep, folder: Path, fetcher: Fetcher
) -> None:
    download, where = step.download, step.where.at("download", "sha256")
    file = fetcher.store.find(download.sha256, file_name(download.url))
    file = file or fetcher.downloader.download(
        expand_variables(download.url, where), download.sha256, where
    )
    if planned.file_name:
        Tree(file, where.root).copy_to(folder / planned.file_name)
    else:
        unpack(file, folder, step.where)
