"""Runs the workloads and the recipes: retries failures on the base, and has the metrics judged."""

import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchkiln import terminal
from torchkiln.certify.beside import with_gate
from torchkiln.certify.faults import explained
from torchkiln.certify.floors import check_of_floor
from torchkiln.certify.gpu_start import check_any_user
from torchkiln.certify.metric_gates import MetricGate
from torchkiln.certify.metrics import Baseline, History, last_release_in, with_metrics
from torchkiln.certify.records import Stopwatch, SuiteRun
from torchkiln.certify.verdict import require_real_hardware
from torchkiln.certify.waivers import apply_waivers, today
from torchkiln.certify.workloads import CannotRun, Sources, run_workload, with_files
from torchkiln.errors import BadInput, tail
from torchkiln.formats.checks import (
    ANY_USER_CHECK,
    METRICS_GATE,
    REQUIRED_RECIPES,
    SPEED_GATE,
    SPEED_RECIPE,
)
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.results import Check, Results, SpecFacts, SpeedRules, Waiver, Workload
from torchkiln.launch.job import Job
from torchkiln.launch.launcher import Launcher
from torchkiln.processes import Outcome
from torchkiln.reference import Reference

_PROGRESS = re.compile(r"(passed|failed)\s")
_PLANNED = re.compile(r"Recipes to run: (\d{1,6})")
_BAD_INPUT = 2
# This runs an image's own recipes package with the workspace's recipes of the current folder.
OVERLAY = """
package=$(python3 -c 'import kiln_recipes; print(kiln_recipes.__path__[0])')
copy=$(mktemp -d)
cp -r --no-preserve=mode "$package" "$copy"
mkdir -p "$copy/kiln_recipes/workspace"
rm -rf "$copy"/kiln_recipes/workspace/{*.py,__pycache__}
mv ./*.py "$copy/kiln_recipes/workspace"
PYTHONPATH=$copy${PYTHONPATH:+:$PYTHONPATH} exec python3 -m kiln_recipes "$@"
"""


@dataclass(frozen=True)
class RecipeSuite:
    image_name: str
    launcher: Launcher
    job: Job
    """A job whose command starts `recipes certify`."""
    logs: Path
    spec: SpecFacts | None = None
    waivers: Sequence[Waiver] = ()
    bare_base: Callable[[], str | None] | None = None
    """A function that returns the image that has the recipes and none of the steps."""
    history: History = tuple
    sources: Sources = field(default_factory=Sources)
    wait_until_idle: Callable[[], None] = lambda: None
    """Waits for the run's other work, under which no speed that a gate judges may be measured."""

    def run_own(self, only: Sequence[str]) -> SuiteRun:
        """Run the workloads and the workspace's recipes, and judge their metrics."""
        names = [name for name in self._chosen(only) if name in self._own] if only else self._own
        if METRICS_GATE in only and not names:
            raise BadInput(f"{self.image_name} has no workload, and no recipe of its workspace.")
        run = self._measure(None, names)
        gate = MetricGate(METRICS_GATE, self._rules, self.waivers)
        if not run.failures and (checks := gate.checks_in(run)):
            judged = with_gate(run, gate, self.history(), self._checks_of)
            if judged.checks[-1].status != "not-run" or any(check.figures for check in checks):
                run = judged
        last_release = last_release_in(self.history()) if run.failures else None
        return run.model_copy(update={"partial": bool(only), "last_release": last_release})

    def run_speed(self) -> SuiteRun:
        """Run the `speed` recipe alone, before other work begins on this machine."""
        self.wait_until_idle()
        title = f"Measuring the speed of {self.image_name}"
        return self._launch(title, self.job, [SPEED_RECIPE], "speed.log")

    def run(
        self, only: Sequence[str], own: SuiteRun | None = None, speed: SuiteRun | None = None
    ) -> SuiteRun:
        """Run all, or what `only` names. `own` and `speed` are the parts that have run already."""
        own = own or self.run_own(only)
        names = [name for name in self._chosen(only) if name not in self._own]
        if own.failures or (only and not names):
            return own
        if not speed:
            self.wait_until_idle()
        already_run = " ".join([*self._own_recipes, *([SPEED_RECIPE] if speed else [])])
        env = {"KILN_RECIPES_ALREADY_RUN": already_run} if already_run else {}
        job = replace(self.job, env={**self.job.env, **env})
        results = self._launch(f"Training in {self.image_name}", job, names, "recipes.log")
        # The recipes of an older image run the workspace's a second time.
        first = {check.name for check in own.checks if not check.workload}
        results = _with_checks(results, [c for c in results.checks if c.name not in first])
        results = self._mark_inherited(_joined(results, speed) if speed else results)
        results = _with_checks(results, [*own.checks, *results.checks])
        if not results.failures and (not only or ANY_USER_CHECK in only):
            results = self._try_another_user(results)
        if not results.failures and (not only or {SPEED_GATE, SPEED_RECIPE} & {*only}):
            floors = self._rules.floors if not only or SPEED_GATE in only else []
            rules = SpeedRules(tolerance=self._rules.tolerance, floors=floors)
            gate = MetricGate(SPEED_GATE, rules, self.waivers)
            results = with_gate(results, gate, self.history(), self._checks_of)
        return results.model_copy(
            update={
                "seconds": round(own.seconds + results.seconds, 2),
                "partial": bool(only) or results.partial,
                "last_release": last_release_in(self.history()),
            }
        )

    @property
    def _rules(self) -> SpeedRules:
        return self.spec.speed if self.spec else SpeedRules()

    @property
    def _workloads(self) -> dict[str, Workload]:
        return (self.spec and self.spec.workloads) or {}

    @property
    def _own_recipes(self) -> list[str]:
        # A file whose name begins with _ is a helper, and results of the first releases list it.
        return [name for name in self.spec.own_recipes if name[0] != "-"] if self.spec else []

    @property
    def _own(self) -> list[str]:
        return [*self._workloads, *self._own_recipes]

    def _chosen(self, only: Sequence[str]) -> list[str]:
        """The workloads and recipes that the names stand for, since a gate needs some to run."""
        behind = {
            ANY_USER_CHECK: ["nccl"],
            SPEED_GATE: [SPEED_RECIPE, *map(check_of_floor, self._rules.floors)],
            METRICS_GATE: self._own,
        }
        return list(dict.fromkeys(each for name in only for each in behind.get(name, [name])))

    def _checks_of(
        self, release: Baseline | None, names: Sequence[str], machines: Sequence[str]
    ) -> list[Check]:
        pinned = replace(self, job=replace(self.job, machines=machines))
        return pinned._measure(release, names).checks

    def _measure(self, release: Baseline | None, names: Sequence[str]) -> SuiteRun:
        """Run these workloads and recipes in an earlier release, or in the image itself."""
        if names:
            self.wait_until_idle()
        stopwatch, job, place, suffix = Stopwatch(), self.job, self.image_name, ""
        if release:
            self.launcher.provide(Reference.parse(release.image), release.platform)
            job = replace(job, image=release.image, entrypoint=release.entrypoint)
            place, suffix = f"{release.release}, to compare with", "-beside"
        checks = []
        for name in (name for name in names if name in self._workloads):
            self.logs.mkdir(parents=True, exist_ok=True)
            workload, log = self._workloads[name], self.logs / f"workload-{name}{suffix}.log"
            with terminal.progress(f"Running {name} in {place}") as report:
                check = run_workload(self.launcher, job, name, workload, self.sources, log, report)
            checks.append(check)
            if check.status == "failed" and not release:
                return stopwatch.stop("recipes", checks)
        if not (recipes := [name for name in names if name not in self._workloads]):
            return stopwatch.stop("recipes", checks)
        title, log_name = f"Running {', '.join(recipes)} in {place}", f"metrics{suffix}.log"
        if release:
            return stopwatch.stop("recipes", checks + self._beside(title, job, recipes, log_name))
        run = self._launch(title, job, recipes, log_name)
        whole = stopwatch.stop("recipes", [*checks, *run.checks], versions=run.versions)
        return whole.model_copy(update={"hardware": run.hardware})

    def _beside(self, title: str, job: Job, names: Sequence[str], log: str) -> list[Check]:
        """Run recipes in an earlier release. It gets today's form of the workspace's own."""
        try:
            with ExitStack() as stack:
                if set(names) & set(self._own_recipes):
                    digest = self.spec and self.spec.recipe_files
                    if not (files := digest and self.sources.find(digest)):
                        raise CannotRun("the recipes are neither staged nor in this workspace")
                    job = replace(job, command=job.command[1:])
                    job = stack.enter_context(with_files(self.launcher, job, files, OVERLAY))
                run = self._launch(title, job, names, log)
            checks, why = run.checks, "".join(check.message for check in run.failures[:1])
        except (CannotRun, BadInput) as error:
            checks, why = [], str(error)
        missing = set(names) - {check.name for check in checks}
        return [*checks, *(Check(name=name, status="not-run", message=why) for name in missing)]

    def _try_another_user(self, results: SuiteRun) -> SuiteRun:
        if not (self.job.user == "0" and self.launcher.chooses_user):
            return results
        with terminal.progress(f"Starting CUDA in {self.image_name} as another user"):
            check = check_any_user(self.launcher, self.job)
        return _with_checks(
            results, [*results.checks, *apply_waivers([check], self.waivers, today())]
        )

    def _mark_inherited(self, results: SuiteRun) -> SuiteRun:
        suspects = [name for name in optional_failures(results) if not name.endswith("-duplicate")]
        if not (suspects and self.bare_base and (base := self.bare_base())):
            return results
        title, job = f"Trying {', '.join(suspects)} on the base alone", self.job
        on_base = self._launch(title, replace(job, image=base), suspects, "base.log")
        return mark_inherited(results, on_base)

    def _launch(self, title: str, job: Job, names: Sequence[str], log: str) -> SuiteRun:
        self.logs.mkdir(parents=True, exist_ok=True)
        with terminal.progress(title) as report:
            run = run_recipes(self.launcher, job, sorted(set(names)), self.logs / log, report)
        require_real_hardware(self.image_name, run.hardware)  # before they can be stored
        return _with_checks(run, list(map(explained, with_metrics(run, self.spec))))


def _with_checks(run: SuiteRun, checks: list[Check]) -> SuiteRun:
    return run.model_copy(update={"checks": checks})


def _joined(run: SuiteRun, part: SuiteRun) -> SuiteRun:
    """A run with the checks of another job. A fault that stopped both jobs is listed once."""
    listed = {check.name for check in run.failures}
    checks = [*run.checks, *(check for check in part.checks if check.name not in listed)]
    return run.model_copy(update={"checks": checks, "seconds": run.seconds + part.seconds})


def recipes_job(image: str, config: ImageConfig, seconds: int, **shape: Any) -> Job:
    job = Job(image, ["recipes", "certify"], seconds, config.vendor_entrypoint, **shape)
    # Under an older driver, NGC's entrypoint has to write a link below /usr/local/cuda.
    if job.has_gpus and job.entrypoint:
        return replace(job, user="0", read_only=False)
    return job


def run_recipes(
    launcher: Launcher, job: Job, only: Sequence[str], log: Path, report: Callable[[str], None]
) -> SuiteRun:
    """Run the recipes in an image, and take their results out of its output.

    `job` starts `recipes certify`. The flags for getting results back are added here.
    """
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
        place = {"machines": tuple(outcome.machines)}
        run = _with_checks(
            SuiteRun.of(results), [check.model_copy(update=place) for check in results.checks]
        )
        if run.hardware and not run.hardware.hosts:  # the recipes of older images do not count them
            hardware = run.hardware.model_copy(update={"hosts": outcome.hosts})
            run = run.model_copy(update={"hardware": hardware})
        if job.has_gpus and not (run.failures or (run.hardware and run.hardware.gpus)):
            return run.model_copy(update={"checks": [*run.checks, _ask_the_driver(launcher, job)]})
        return run
    failure = Check(name="recipes-finish", status="failed", message=_ending(outcome, job))
    return stopwatch.stop("recipes", [*(results.checks if results else []), failure])


def extract_results(output: str, nonce: str) -> Results | None:
    """The results in a job's output. A nonce and a checksum tell them from other text."""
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
    """A failed check that says why CUDA does not start.

    The recipes of older images go on without their GPUs, and do not say why.
    """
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
