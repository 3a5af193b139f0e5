"""transformers turns PyTorch off below some version, with only a warning. No installer notices."""

from packaging.version import Version

from torchkiln.formats.inventory import Distribution
from torchkiln.lock.environment import name_of, requirements_of

PACKAGE = "transformers"
# From each release on, the oldest torch that `is_torch_available` accepts.
_FLOORS = {"4.52": "2.1", "5.0": "2.2", "5.1": "2.4", "5.15": "2.5", "5.20": "2.6"}
_FIRST_UNLISTED = Version("5.28.dev0")


def first_too_new(transformers: Distribution, torch: Version) -> tuple[str, str] | None:
    """If this release turns `torch` off: the release to stay below, and the torch that it needs."""
    version = Version(transformers.version)
    for release, floor in _FLOORS.items():
        if torch < Version(floor) and version >= Version(f"{release}.dev0"):  # 2.6.0a0 is below 2.6
            return release, floor
    if version >= _FIRST_UNLISTED:  # its `torch` extra states the floor
        for requirement in requirements_of(transformers):
            for clause in requirement.specifier if name_of(requirement) == "torch" else ():
                if clause.operator == ">=" and torch < Version(clause.version):
                    return f"{version.major}.{version.minor}", clause.version
    return None
