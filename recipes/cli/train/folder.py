"""Locks a run's folder, and protects a user's files in it."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ...errors import BadInput
from ...ranks.world import World
from . import metrics, record

CHECKPOINTS, EXPORT, TOKENS = "checkpoints", "export", ".tokens"


@contextmanager
def claimed(out: Path, world: World) -> Iterator[None]:
    """Keeps other runs out, and refuses a folder in which a user's files would be overwritten."""
    with ExitStack() as stack:
        world.on_first_rank(lambda: _claim(out, stack.enter_context((out / ".lock").open("a"))))
        yield


def _claim(out: Path, lock: IO[str]) -> None:
    with suppress(OSError):  # Some cluster file systems have no locks.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"another run is using {out}. Stop it, or choose another --out."
            ) from None
    if (out / record.NAME).exists():
        record.read(out / record.NAME)
        return
    for name in (CHECKPOINTS, EXPORT, metrics.NAME):
        if (out / name).exists():
            raise BadInput(
                f"{out / name} is not from a run, and would be lost. Choose another --out."
            )
