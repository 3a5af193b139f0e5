"""The second half of certifying: runs the recipes, retries failures on the base, checks speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchkiln import terminal
from torchkiln.certify import speed
from torchkiln.certify.causes import explained
from torchkiln.certify.gpu_start import check_any_user
from torchkiln.certify.recipes import mark_inherited, optional_failures, run_recipes
from torchkiln.certify.records import SuiteRun
from torchkiln.certify.verdict import require_real_hardware
from torchkiln.certify.waivers import apply_waivers, today
from torchkiln.formats.checks import ANY_USER_CHECK, BESIDE_THE_RECIPES, SPEED_GATE
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.results import Check, SpecFacts, SpeedRules, Waiver
from torchkiln.launch.job import Job
from torchkiln.launch.launcher import Launcher

_REPEATS = 2


@dataclass(frozen=True)
class RecipeSuite:
    image_name: str
    launcher: Launcher
    job: Job
    """Its command starts `recipes certify`."""
    logs: Path
    spec: SpecFacts | None = None
    waivers: Sequence[Waiver] = ()
    bare_base: Callable[[], str | None] | None = None
    """Gives the image that has the recipes and none of the steps."""
    find_baseline: speed.FindBaseline = lambda hardware: None

    def run(self, only: Sequence[str]) -> SuiteRun:
        rules = self.spec.speed if self.spec else SpeedRules()
        names = [name for name in only if name not in BESIDE_THE_RECIPES]
        names += ["nccl"] if ANY_USER_CHECK in only else []
        names += speed.recipes_behind(rules) if SPEED_GATE in only else []
        results = self._launch(f"Training in {self.image_name}", self.job, names, "recipes.log")
        require_real_hardware(self.image_name, results.hardware)  # before they can be stored
        results = self._mark_inherited(results)
        if not results.failures and (not only or ANY_USER_CHECK in only):
            results = self._try_another_user(results)
        if not results.failures and (not only or {SPEED_GATE, speed.RECIPE} & {*only}):
            wanted = (
                rules if not only or SPEED_GATE in only else SpeedRules(tolerance=rules.tolerance)
            )
            results = self._gate_speed(results, wanted)
        return results.model_copy(
            update={
                "checks": self._waived(results.checks),
                "partial": bool(only) or results.partial,
            }
        )

    def _waived(self, checks: Sequence[Check]) -> list[Check]:
        return apply_waivers(map(explained, checks), self.waivers, today())

    def _try_another_user(self, results: SuiteRun) -> SuiteRun:
        if not (self.job.user == "0" and self.launcher.chooses_user):
            return results
        with terminal.progress(f"Starting CUDA in {self.image_name} as another user"):
            check = check_any_user(self.launcher, self.job)
        return results.model_copy(update={"checks": [*results.checks, *self._waived([check])]})

    def _mark_inherited(self, results: SuiteRun) -> SuiteRun:
        # A workspace's own recipe may fail on the base because it tests what the steps add.
        own = self.spec.own_recipes if self.spec else []
        suspects = [
            n for n in optional_failures(results) if n.removesuffix("-duplicate") not in own
        ]
        if not (suspects and self.bare_base and (base := self.bare_base())):
            return results
        title, job = f"Trying {', '.join(suspects)} on the base alone", self.job
        on_base = self._launch(title, replace(job, image=base), suspects, "base.log")
        return mark_inherited(results, on_base)

    def _gate_speed(self, results: SuiteRun, rules: SpeedRules) -> SuiteRun:
        baseline = self.find_baseline(results.hardware) if results.hardware else None
        gate = speed.judge_speed(results, rules, baseline)
        for _ in range(_REPEATS):
            if gate.status != "failed":
                break
            timed = [c.name for c in results.checks if c.name in speed.recipes_behind(rules)]
            again = self._launch(f"Timing {self.image_name} again", self.job, timed, "speed.log")
            results = speed.with_repeat(results, again)
            gate = speed.judge_speed(results, rules, baseline)
        return results.model_copy(update={"checks": [*results.checks, gate]})

    def _launch(self, title: str, job: Job, names: Sequence[str], log: str) -> SuiteRun:
        self.logs.mkdir(parents=True, exist_ok=True)
        with terminal.progress(title) as report:
            return run_recipes(self.launcher, job, sorted(set(names)), self.logs / log, report)


def recipes_job(image: str, config: ImageConfig, seconds: int, **shape: Any) -> Job:
    job = Job(image, ["recipes", "certify"], seconds, config.vendor_entrypoint, **shape)
    # Under an older driver, NGC's entrypoint has to write a link below /usr/local/cuda.
    if job.has_gpus and job.entrypoint:
        return replace(job, user="0", read_only=False)
    return job
