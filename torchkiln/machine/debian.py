"""Installs Debian's packages without letting them start system services."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchkiln import processes, terminal
from torchkiln.errors import Unavailable, tail

_POLICY = Path("/usr/sbin/policy-rc.d")
_SERVICES = {
    "docker.io": ["docker.service", "docker.socket"],
    "containerd": ["containerd.service"],
    "docker-registry": ["docker-registry.service"],
    "munge": ["munge.service"],
    "slurmctld": ["slurmctld.service"],
    "slurmd": ["slurmd.service"],
}


def release() -> dict[str, str]:
    with suppress(OSError):
        return platform.freedesktop_os_release()
    return {}


def can_install() -> bool:
    return os.geteuid() == 0 and release().get("ID") == "debian"


def engine_packages() -> list[str]:
    split_up = release().get("VERSION_ID") not in ("11", "12")
    return ["docker.io", "docker-cli", "docker-buildx"] if split_up else ["docker.io"]


def install(packages: list[str]) -> None:
    absent = [package for package in _SERVICES if not _is_installed(package)]
    with terminal.progress(f"Installing Debian's {', '.join(packages)}"), _services_held():
        _apt("update", required=False)  # one dead source must not stop the others
        _apt("install", "--yes", "--no-install-recommends", *packages)
    # At the next boot the system's engine would rewrite the firewall, and its registry
    # would listen on every interface.
    units = [unit for package in absent if _is_installed(package) for unit in _SERVICES[package]]
    if units and shutil.which("systemctl"):
        processes.run(["systemctl", "disable", *units], seconds=60)


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return processes.run(query, seconds=60).output == "installed"


def _apt(*arguments: str, required: bool = True) -> None:
    command = ["apt-get", "-o", "DPkg::Lock::Timeout=300", *arguments]
    outcome = processes.run(command, seconds=1800, env={"DEBIAN_FRONTEND": "noninteractive"})
    if required and not outcome.succeeded:
        cause = f"`apt-get {' '.join(arguments)}` failed."
        raise Unavailable(cause, "Fix apt, then run this again.", detail=tail(outcome.output, 10))


@contextmanager
def _services_held() -> Iterator[None]:
    if _POLICY.exists():  # the administrator has decided
        yield
        return
    _POLICY.write_text(
        "#!/bin/sh\n# torchkiln removes this when its installation ends.\nexit 101\n"
    )
    try:
        _POLICY.chmod(0o755)
        yield
    finally:
        _POLICY.unlink()
