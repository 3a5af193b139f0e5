"""Bad resolutions that uv cannot detect. Each guard maps a constraint for uv to its reason."""

from collections.abc import Collection, Iterable

from packaging.version import Version

from torchkiln.lock import torch_floor
from torchkiln.lock.conflicts import Guard
from torchkiln.lock.environment import Environment, name_of
from torchkiln.lock.project_files import ProjectFiles

Guards = dict[str, Guard]


def keep_dependents_working(
    now: Environment, later: Environment, overridden: Collection[str] = ()
) -> Guards:
    """Pin each package that the change would break, so that uv has to keep it working."""
    guards = {}
    for name, requirement in now.broken_in(later, ignoring=overridden).items():
        needed = name_of(requirement)
        if now.provider(needed) not in now.replaceable and now.version(name):
            guards[f"{name}=={now.version(name)}"] = Guard(
                f"would change {needed} to {later.version(needed)}, but {name} "
                f"{now.version(name)}, which is installed, needs {needed}{requirement.specifier}.",
                f"Choose a version that fits, name a newer {name} in this step, "
                f"`uninstall` {name} before it, or insist with `overrides`.",
            )
    return guards


def keep_torch_on(now: Environment, later: Environment) -> Guards:
    name, torch = torch_floor.PACKAGE, later.version("torch")
    unchanged = all(now.installed.get(n) is later.installed.get(n) for n in (name, "torch"))
    if unchanged or not (torch and later.version(name)):
        return {}
    if not (limit := torch_floor.first_too_new(later.installed[name], torch)):
        return {}
    release, floor = limit
    guard = Guard(
        f"would turn PyTorch off: from {release} on, {name} needs torch {floor} or later, "
        f"and this image has torch {torch}.",
        f"Use `{name}<{release}` for this variant, or a newer base.",
    )
    return {f"{name}<{release}": guard}


def keep_cuda(name: str, version: Version, listing: ProjectFiles) -> Guards:
    """2.13.0+cpu sorts above 2.13.0, so an index of CPU builds wins over PyPI."""
    if not is_cpu_build(version):
        return {}
    builds = filter(is_cpu_build, {version, *listing.versions})
    return {_excluding(name, builds): loses_cuda(name, str(version))}


def loses_cuda(name: str, version: str) -> Guard:
    return Guard(
        f"would install {name} {version}, which is built without CUDA, in an image that has CUDA.",
        "Choose a version or an index that has a CUDA build. If you want the CPU build, ask for "
        "it in this step: by a version that ends in `+cpu`, by PyTorch's `cpu` index, or by URL.",
        name,
    )


def fit_python(name: str, version: Version, needs: str | None, listing: ProjectFiles) -> Guards:
    """uv ignores the upper bound of Requires-Python, and pip does not."""
    if listing.target.has_python(needs):
        return {}
    guard = Guard(
        f"needs {name} {version}, which is for Python {needs}, and the base has "
        f"{listing.target.python}.",
        "Choose a version that supports this Python, or another base.",
        name,
    )
    return {_excluding(name, {version, *listing.for_another_python}): guard}


def is_cpu_build(version: Version) -> bool:
    return "cpu" in (version.local or "").split(".")


def _excluding(name: str, versions: Iterable[Version]) -> str:
    return name + ",".join(f"!={version}" for version in sorted(versions))
