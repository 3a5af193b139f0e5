"""Exposes torchkiln's tasks to `invoke`, along with this repository's own `check` and `bench`."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln import bundled, processes, terminal
from torchkiln.errors import BadInput, Failed
from torchkiln.jobs import map_in_parallel
from torchkiln.tasks import namespace
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON

if TYPE_CHECKING:
    from torchkiln.run.run import Run

_NO_BYTECODE = "PYTHONDONTWRITEBYTECODE"


@kiln_task(
    quick="Run only what needs no engine and few processes, in at most three minutes.",
    full="Run everything: the slow tests, those on the CUDA stack, and the exhaustive ones.",
    cuda="Run the tests on the CUDA stack instead. They need 25 GB of disk, and no GPU.",
    slow="Run the slow tests instead, such as certifying every shipped image.",
)
def check(
    run: Run, quick: bool = False, full: bool = False, cuda: bool = False, slow: bool = False
) -> None:
    """Run the linter, the type checker, the import rules and the tests."""
    if quick and (full or cuda or slow):
        raise BadInput("--quick leaves out the tests that the other flags ask for.", "Give one.")
    linters = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
    parts = " or ".join(name for name, wanted in {"slow": slow, "cuda": cuda}.items() if wanted)
    marks = f"({parts}) and not full" if parts else "not (slow or cuda or full)"
    if quick:
        pytest = ["pytest", "-q", "-m", f"{marks} and (quick or not ranks)"]
        # The two folders are kept apart, so that only one process has to import torch.
        unit = [*pytest, "-n2", "--dist=loadfile", "tests/unit"]
        _run_at_once([*linters, unit, [*pytest, "tests/recipes"]], run.services.root)
    else:
        pytest = [
            "pytest",
            "--durations=10",
            "-n2",
            "--dist=loadgroup",
            "-m",
            parts if full else marks,
        ]
        _run_in_turn([pytest] if parts else [*linters, pytest], run.services.root)


def _run_in_turn(commands: list[list[str]], folder: Path) -> None:
    # The tests start Python hundreds of times, so it has to keep what it compiles.
    env = {name: value for name, value in os.environ.items() if name != _NO_BYTECODE}
    for command in commands:
        terminal.say(f"\n$ {shlex.join(command)}", "bold")
        if subprocess.call(_beside_python(command), cwd=folder, env=env):
            raise Failed(f"`{command[0]}` failed.")


def _run_at_once(commands: list[list[str]], folder: Path) -> None:
    """Run the commands in parallel, and show the output of each when it ends."""
    # The cores are busy already, so torch's threads would only wait.
    env = {_NO_BYTECODE: None, "OMP_NUM_THREADS": "1"}

    def succeeds(command: list[str]) -> bool:
        outcome = processes.run(_beside_python(command), seconds=3600, env=env, cwd=folder)
        terminal.show(f"\n$ {shlex.join(command)}\n{outcome.output.strip()}")
        return outcome.succeeded

    passed = map_in_parallel(succeeds, commands, jobs=len(commands))
    if failed := [shlex.join(each) for each, ok in zip(commands, passed, strict=True) if not ok]:
        raise Failed("These commands failed:", detail="\n".join(failed))


def _beside_python(command: list[str]) -> list[str]:
    return [str(Path(sys.executable).with_name(command[0])), *command[1:]]


@kiln_task(
    only="Measure this row alone: unchanged, package, apt, wheel, cuda, edit, checks, upload, "
    "recipe, bisect, suite, train, chat, loading, prepare, start, images, files, packages, "
    "history, catalog, mirror, prune or data. Repeatable.",
    repeats="How often each side of a row is measured. By default one to three times.",
    json=JSON,
)
def bench(
    run: Run, only: Sequence[str] = (), repeats: str | None = None, json: bool = False
) -> None:
    """Measure torchkiln beside what one would do by hand. It never fails for being slow."""
    # fairscale installs a package of the same name.
    sys.path.insert(0, str(bundled.PACKAGE.parent))
    from benchmarks.running import run_benchmarks

    report = run_benchmarks(run, only, repeats)
    if json:
        terminal.show_json(report.as_data())
    else:
        terminal.show(report.as_markdown())


namespace.add_task(check)
namespace.add_task(bench)
