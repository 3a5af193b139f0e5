"""What differs between two images, whether they are locks, builds or releases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torchkiln.certify.compatibility import native_driver
from torchkiln.certify.gpu_stack import Stack, stack_of_lock, stack_of_release
from torchkiln.formats.lock import Lock
from torchkiln.publish.verify import Verified


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, str | None]
    packages: dict[str, str]

    @classmethod
    def of_lock(cls, lock: Lock, built: Stack | None = None, size: int = 0) -> Self:
        """`built` is the GPU stack of the image that was built from the lock, if there is one."""
        base = lock.base
        sizes = {"size on disk": size, "base's download size": base.download_bytes}
        stack = stack_of_lock(lock) if built is None else built
        base_name = f"{base.reference} ({base.digest[:19]})"
        return cls(_facts(base_name, base.platform, base.python, stack, sizes), lock.packages)

    @classmethod
    def of_release(cls, release: Verified) -> Self:
        certificate, packages = release.certificate, release.certificate.packages
        reference, _, digest = certificate.base.partition("@")
        facts = _facts(
            f"{reference} ({digest[:19]})",
            certificate.platform,
            certificate.versions.get("python"),
            stack_of_release(certificate, release.image.config),
            {"download size": release.image.download_bytes},
        )
        return cls(facts | {"level": certificate.level}, packages.python if packages else {})


def paired(
    before: Mapping[str, str | None], after: Mapping[str, str | None]
) -> dict[str, tuple[str | None, str | None]]:
    pairs = {name: (before.get(name), after.get(name)) for name in {**before, **after}}
    return {name: pair for name, pair in pairs.items() if any(pair)}


def changed_packages(before: Snapshot, after: Snapshot) -> dict[str, tuple[str | None, str | None]]:
    pairs = paired(before.packages, after.packages)
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def _facts(
    base: str,
    platform: str,
    python: str | None,
    stack: dict[str, str],
    sizes: Mapping[str, int | None],
) -> dict[str, str | None]:
    return {
        "base": base,
        "platform": platform,
        "Python": python,
        "CUDA": stack.get("cuda"),
        "cuDNN": stack.get("cudnn"),
        "NCCL": stack.get("nccl"),
        "least driver": stack.get("least_driver"),
        "least driver, natively": str(native_driver(stack) or "") or None,
        "architectures": stack.get("architectures"),
        **{name: f"{size / 1e6:,.0f} MB" for name, size in sizes.items() if size},
    }
