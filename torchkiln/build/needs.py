"""What a plan takes from the wheel store."""

from collections.abc import Iterator

from torchkiln.build.inputs import wheel_key
from torchkiln.build.plan import Plan
from torchkiln.build.tools import uv_key
from torchkiln.formats.lock import LockedPackage


def store_entries(plan: Plan) -> list[str]:
    assert plan.base, "only a locked plan needs anything"
    entries = {f"tools/{uv_key(plan.base.platform)}"}
    for planned in plan.steps:
        entries.update(f"files/{sha256}" for sha256 in planned.step.downloads())
    for step, section in plan.locked_steps:
        for package in section.added:
            entries.update(_origins(package))
            if package.build:
                entries.add(f"built/{wheel_key(plan, step, package)}")
    return sorted(entries)


def _origins(package: LockedPackage) -> Iterator[str]:
    for each in [package, *(package.build.tools if package.build else [])]:
        origin = each.origin
        yield f"git/{origin.commit}" if origin.commit else f"files/{origin.sha256}"
