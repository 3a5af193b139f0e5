"""Runs the recipes inside an image, and takes their results out of its output."""

import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.certify.records import Stopwatch, SuiteRun
from torchkiln.errors import BadInput, tail
from torchkiln.formats.checks import REQUIRED_RECIPES
from torchkiln.formats.results import Check, Results
from torchkiln.launch.job import Job
from torchkiln.launch.launcher import Launcher
from torchkiln.processes import Outcome

_PROGRESS = re.compile(r"(passed|failed)\s")
_PLANNED = re.compile(r"Recipes to run: (\d{1,6})")
_BAD_INPUT = 2


def run_recipes(
    launcher: Launcher, job: Job, only: Sequence[str], log: Path, report: Callable[[str], None]
) -> SuiteRun:
    """`job` starts `recipes certify`; the flags for getting results back are added here."""
    stopwatch, nonce = Stopwatch(), secrets.token_hex(16)
    command = [*job.command, "--out=/tmp/results", f"--nonce={nonce}"]
    command += [f"--only={name}" for name in only]

    done, total = 0, ""

    def follow(line: str) -> None:
        nonlocal done, total
        if planned := _PLANNED.fullmatch(line.strip()):
            total = f" of {planned[1]}"
        elif _PROGRESS.match(line):
            done += 1
            report(f"{done}{total}: {line}")

    outcome = launcher.run(replace(job, command=command), log=log, on_line=follow)
    if only and outcome.status == _BAD_INPUT:
        raise BadInput(
            "The recipes refuse to run what `--only` names.", detail=tail(outcome.output, 5)
        )
    results = extract_results(outcome.output, nonce)
    if results and (outcome.succeeded or (results.failures and not outcome.timed_out)):
        run = SuiteRun.of(results)
        if run.hardware and not run.hardware.hosts:  # the recipes of older images do not count them
            hardware = run.hardware.model_copy(update={"hosts": outcome.hosts})
            run = run.model_copy(update={"hardware": hardware})
        if job.has_gpus and not (run.failures or (run.hardware and run.hardware.gpus)):
            return run.model_copy(update={"checks": [*run.checks, _ask_the_driver(launcher, job)]})
        return run
    failure = Check(name="recipes-finish", status="failed", message=_ending(outcome, job))
    return stopwatch.stop("recipes", [*(results.checks if results else []), failure])


def extract_results(output: str, nonce: str) -> Results | None:
    """The nonce and the checksum pick the results out from among banners and warnings."""
    block = re.search(
        rf"TORCHKILN-RESULTS-BEGIN {nonce}\n(.*?)TORCHKILN-RESULTS-END {nonce} (\w+)", output, re.S
    )
    if not block:
        return None
    for line in block[1].splitlines():
        if hashlib.sha256(line.encode()).hexdigest() == block[2]:
            results = Results.parse(line, "the recipes' output")
            return results if results.suite == "recipes" else None
    return None


def optional_failures(results: SuiteRun) -> list[str]:
    """The failed recipes that may be inherited from the base. Required recipes never are."""
    never = {*REQUIRED_RECIPES, "transport", "recipes-finish", "gpus-start"}
    return sorted({check.name for check in results.failures} - never)


def mark_inherited(results: SuiteRun, on_base: SuiteRun) -> SuiteRun:
    also_failed = {(check.name, check.device) for check in on_base.failures}
    excusable = optional_failures(results)
    checks = [
        check.model_copy(update={"status": "inherited"})
        if check.status == "failed"
        and check.name in excusable
        and (check.name, check.device) in also_failed
        else check
        for check in results.checks
    ]
    return results.model_copy(update={"checks": checks})


def _ask_the_driver(launcher: Launcher, job: Job) -> Check:
    """The recipes of older images go on without their GPUs, and do not say why."""
    start = ["python3", "-c", "import torch; torch.cuda.init()"]
    outcome = launcher.run(replace(job, command=start, nodes=1))
    said = "" if outcome.succeeded else f"\n{tail(outcome.output, 3)}"
    message = f"GPUs were given, and the recipes could not start CUDA.{said}"
    return Check(name="gpus-start", status="failed", message=message)


def _ending(outcome: Outcome, job: Job) -> str:
    if outcome.timed_out:
        cause = f"The recipes ran past the limit of {job.seconds} s (the setting test_seconds)."
    else:
        cause = f"The recipes exited with status {outcome.status} and no complete results."
    lines = (
        line for line in outcome.output.splitlines() if not line.startswith(("{", "TORCHKILN-"))
    )
    return f"{cause}\n{tail(chr(10).join(lines), 12)}"
