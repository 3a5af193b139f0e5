"""Tasks for making images, up to their build."""

import os
from collections.abc import Sequence
from dataclasses import asdict

from torchkiln import terminal
from torchkiln.pipeline.building import build_all, render_all
from torchkiln.pipeline.locking import lock_all
from torchkiln.pipeline.run import Run
from torchkiln.pipeline.status import status_all
from torchkiln.tasks import tables
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON


@kiln_task(selects=True, json=JSON)
def status(run: Run, json: bool = False) -> None:
    """Show how far each variant has come. Uses no network."""
    statuses = status_all(run)
    if json:
        terminal.show_json(list(map(asdict, statuses)))
    else:
        tables.show_statuses(statuses)


@kiln_task(
    selects=True,
    upgrade="Take the base's present digest and the newest packages.",
    upgrade_package="Take the newest version of this package alone. Repeatable.",
    strict="Fail if a conflict holds a package that the spec names below its newest version.",
)
def lock(
    run: Run, upgrade: bool = False, upgrade_package: Sequence[str] = (), strict: bool = False
) -> None:
    """Pin the base and resolve the Python packages against it."""
    tables.show_locks(lock_all(run, upgrade, upgrade_package, strict))


@kiln_task(selects=True)
def render(run: Run) -> None:
    """Write each variant's Dockerfile under build/. Uses no network."""
    for file in render_all(run).values():
        terminal.show(os.path.relpath(file))


@kiln_task(selects=True, force="Run every step again, such as to take apt's security updates.")
def build(run: Run, force: bool = False) -> None:
    """Build the images whose inputs have changed, locking them first if need be."""
    build_all(run, force)
