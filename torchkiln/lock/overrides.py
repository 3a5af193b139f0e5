"""Finds the requirements that a step's `overrides` leave unmet, so that they can be recorded."""

from collections.abc import Collection

from torchkiln.formats.lock import Override
from torchkiln.lock.environment import Environment, name_of


def overridden(
    names: Collection[str | None], now: Environment, later: Environment
) -> list[Override]:
    """What was unmet before the step, and still is in the same way, is not its doing."""
    found = []
    for package, distribution in sorted(later.installed.items()) if names else ():
        is_new = now.installed.get(package) is not distribution
        for need in (each for each in later.unmet(package) if name_of(each) in names):
            has = later.installed.get(later.provider(name_of(need)))
            has_changed = is_new or has is not now.installed.get(now.provider(name_of(need)))
            if has_changed:
                version = has.version if has else None
                found.append(Override(package=package, needs=str(need), has=version))
    return found
