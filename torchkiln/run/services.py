"""What the stages work with: the settings, the engine, registries and launchers."""

from __future__ import annotations

import fcntl
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

from torchkiln import terminal
from torchkiln.errors import Unavailable
from torchkiln.jobs import Background
from torchkiln.launch.site import Host
from torchkiln.paths import Home
from torchkiln.reference import Reference
from torchkiln.registry import Repository
from torchkiln.spec.settings import Settings, load_settings

if TYPE_CHECKING:
    from torchkiln.build.site import Site
    from torchkiln.engine import Engine
    from torchkiln.launch.launcher import Launcher
    from torchkiln.spec.variant import Variant


class SharedLock:
    """A lock on `home`: shared between runs, and exclusive for `clean`."""

    def __init__(self, home: Path):
        self._path = Home(home).file_locks / "in-use"

    def hold_shared(self) -> None:
        """Hold the lock until this process ends, so `clean` cannot run between two tasks."""
        with suppress(OSError):  # `render` works without a home that it can write to
            self._wait(fcntl.LOCK_SH, "Waiting for `clean` to finish")

    @contextmanager
    def hold_exclusive(self) -> Iterator[None]:
        self._wait(fcntl.LOCK_EX, "Waiting for the other torchkiln runs to finish")
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    @cached_property
    def _file(self) -> IO[bytes]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._path.open("a+b")

    def _wait(self, mode: int, message: str) -> None:
        try:
            fcntl.flock(self._file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            terminal.say(message)
            fcntl.flock(self._file, mode)


@dataclass(eq=False)
class Services:
    """The settings, the engine, registries and launchers.

    Each is imported and made when it is first needed, so a task that needs no engine neither
    looks for one nor waits for Docker's SDK to load.
    """

    root: Path
    """The workspace's folder."""
    overrides: Sequence[str] = ()
    """Settings for this run alone, each as KEY=VALUE."""
    background: Background = field(default_factory=Background)

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.root, self.overrides)

    @cached_property
    def home_lock(self) -> SharedLock:
        return SharedLock(self.settings.home)

    @cached_property
    def engine_if_any(self) -> Engine | Unavailable:
        from torchkiln.engine import Engine
        from torchkiln.machine.private_engine import PrivateEngine

        try:
            return Engine.find(PrivateEngine(self.settings.home).address)
        except Unavailable as error:
            return error

    @property
    def site(self) -> Site:
        from torchkiln.build.site import Site

        if isinstance(self.engine_if_any, Unavailable):
            raise self.engine_if_any
        return Site(self.engine_if_any, self.settings)

    def start_local_registry(self) -> str:
        """Start the local registry unless it runs, and return its host and port."""
        from torchkiln.machine.local_registry import LocalRegistry

        return LocalRegistry(self.settings.home, self.settings.mirrors).start()

    def repository(self, reference: Reference) -> Repository:
        settings = self.settings
        return Repository(
            reference, settings.insecure_registries, settings.ca_bundle, settings.mirrors
        )

    def platform_of(self, variant: Variant) -> str:
        if variant.platform:
            return variant.platform
        if isinstance(self.engine_if_any, Unavailable):
            return host_platform()
        return self.engine_if_any.platform

    def launcher(self, name: str) -> Launcher:
        from torchkiln.launch.kinds import kind_named

        kind, settings = kind_named(name), self.settings
        host = Host(
            root=self.root,
            home=settings.home,
            gpus=settings.gpus,
            insecure_registries=settings.insecure_registries,
            find_engine=lambda: self.engine_if_any,
        )
        return kind.from_settings(getattr(settings, kind.section), host)


def host_platform() -> str:
    return "linux/arm64" if platform.machine().lower() in ("aarch64", "arm64") else "linux/amd64"
