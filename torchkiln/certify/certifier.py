"""Certifies an image on this machine's engine: the team's own jobs, image checks, then recipes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from torchkiln import terminal
from torchkiln.build.base_images import Adopted, provide_adopted, provide_base
from torchkiln.build.builder import Builder
from torchkiln.build.inputs import inputs_hash, recipe_files, workspace_recipes
from torchkiln.build.lent_python import has_python
from torchkiln.build.plan import Plan, Stage
from torchkiln.build.site import Site
from torchkiln.build.tools import copy_files
from torchkiln.certify.gpu_start import can_use_gpus, gpus_of, misfit
from torchkiln.certify.image.conditions import conditions_hash
from torchkiln.certify.image.runner import launch_env
from torchkiln.certify.image.secrets import needs_new_search
from torchkiln.certify.image.suite import ImageSuite
from torchkiln.certify.job_sources import local_sources, recipe_archive
from torchkiln.certify.metrics import History, last_release_in
from torchkiln.certify.recipe_suite import RecipeSuite, recipes_job
from torchkiln.certify.records import BuiltImage, SuiteRun, TestedImage
from torchkiln.certify.results_files import add_to, drop_unreadable, read_results, store_in
from torchkiln.certify.vulnerability_check import needs_new_scan
from torchkiln.errors import BadInput
from torchkiln.formats.checks import BESIDE_THE_RECIPES, is_image_check
from torchkiln.formats.lock import LockedBase
from torchkiln.formats.results import Check, Packages, Results, SpecFacts, Suite
from torchkiln.gpu.nvidia_smi import usable_gpus
from torchkiln.hashing import hash_data
from torchkiln.inside.probing import read_inventory
from torchkiln.jobs import Background
from torchkiln.launch.job import Job, Mount
from torchkiln.launch.launcher import Launcher

_PLACE = "/opt/torchkiln"


@dataclass(frozen=True)
class Certifier:
    site: Site
    built: BuiltImage
    gpu_count: int | None = None
    """How many GPUs to test on. None means all that this machine may use."""
    upload: Callable[[], None] | None = None
    """An upload to begin in `background`, once the speeds that are judged have been measured."""
    background: Background = field(default_factory=Background)

    def certify(
        self, only: Sequence[str], launcher: Launcher, history: History, *, force: bool
    ) -> list[Results]:
        """Run what has not passed yet for this content, these checks and these GPUs."""
        trains = not (only and all(map(is_image_check, only)))
        if self._gpus and trains and not self._can_use_gpus(launcher):  # before any long work
            return replace(self, gpu_count=0).certify(only, launcher, history, force=force)
        variant = self.built.plan.variant
        done, elsewhere = self._stored(["image", "recipes"], only, force)
        checks = [name for name in only if is_image_check(name)]
        names = [name for name in only if name not in checks]

        def keep(results: Results) -> None:
            done[results.suite] = results
            add_to(variant.output.results, str(variant), [results])

        rules = self.spec, variant.waivers, self.bare_base, history, local_sources(variant)
        suite = RecipeSuite(str(variant), launcher, self._job, variant.output.folder, *rules)
        suite = replace(suite, wait_until_idle=self.background.wait)
        # The team's own jobs come first: they are what it most wants to hear of.
        own = suite.run_own(names) if trains and "recipes" not in done else None
        speed = None
        # Without the hardware for the spec's level, no push will follow.
        if self.upload and own and not own.failures and (variant.certify == "cpu" or self._gpus):
            speed = suite.run_speed()
            self.background.start(self.upload)
        if "image" not in done and (checks or not only) and not (own and own.failures):
            keep(self._image_checks(checks, history))
        # GPU minutes are not spent on an image that has already failed.
        if own and not ("image" in done and done["image"].failures):
            run = suite.run(names, own, speed)
            keep(self._of_recipes(run, has_image_results="image" in done))
        return sorted([*done.values(), *elsewhere], key=lambda each: each.suite)

    def check_image(self, *, force: bool) -> Results:
        variant, (done, _) = self.built.plan.variant, self._stored(["image"], (), force)
        if "image" not in done:
            if self.upload:
                self.background.start(self.upload)
            done["image"] = self._image_checks((), tuple)
            add_to(variant.output.results, str(variant), [done["image"]])
        return done["image"]

    @property
    def packages(self) -> Packages:
        return self._image_suite.packages

    @property
    def detailed_packages(self) -> Packages:
        return self._image_suite.detailed_packages

    def bare_base(self) -> str | None:
        """The tag of the base with the recipes and no steps. None if no recipe could run in it."""
        plan = self.built.plan
        if not (base := self._pin_of_from(self._adopted) if self._adopted else plan.base):
            return None
        provide_base(self.site, plan.variant, base)
        bare = Plan(plan.variant, base, [Stage(plan.variant, [])])
        inputs = inputs_hash(bare)
        if not self.site.engine.config(tag := f"torchkiln/base:bare-{inputs[:12]}"):
            with terminal.progress(f"Adding the recipes to the base of {plan.variant}") as report:
                Builder(self.site, report).build_image(bare, tag, inputs, "base")
        return tag

    def _pin_of_from(self, adopted: Adopted) -> LockedBase | None:
        """A pin of a Dockerfile's FROM, as if it were the spec's `base`. None without torch."""
        site, start, locked = self.site, adopted.start, self.built.plan.base
        if not (locked and start and has_python(site, start)):
            return None
        found = read_inventory(site.engine, start.image, start.config, site.settings.home)
        if "torch" not in found.distributions:
            return None
        pin = {"kind": "local", "reference": start.image, "digest": start.config.content_id}
        return locked.model_copy(update={**pin, "user": start.config.user})

    def _stored(
        self, suites: Sequence[Suite], only: Sequence[str], force: bool
    ) -> tuple[dict[Suite, Results], list[Results]]:
        """The results that still hold: this machine's by suite, and those of other runners."""
        variant, content_id = self.built.plan.variant, self.built.config.content_id
        if force:
            drop_unreadable(variant.output.results)
        stored = [each for each in read_results(variant) if each.content_id == content_id]
        elsewhere = [] if only else [each for each in stored if each.launcher]
        done = {
            each.suite: each
            for each in stored
            if each.conditions == self._conditions(each.suite)
            and not (force or only or each.partial or each.failures or each.launcher)
            and not (needs_new_scan(self.site.settings, each) or needs_new_search(each))
            and not any(map(self._might_run_now, each.checks))
        }
        if all(suite in done for suite in suites):
            terminal.say(f"{variant} has been tested")
        elif not only:  # drop the old results now, so that they do not survive an interruption
            store_in(variant.output.results, str(variant), [*done.values(), *elsewhere])
        return done, elsewhere

    def _might_run_now(self, check: Check) -> bool:
        """Whether this is a workload that did not run, for want of something such as a mount."""
        has_device = check.device == "cpu" or bool(self._gpus)
        return bool(check.workload) and check.status == "not-run" and has_device

    def _conditions(self, suite: str) -> str:
        variant = self.built.plan.variant
        if suite == "image":
            return conditions_hash(variant, self.site.settings.fleet)
        waivers = [
            each.model_dump_json(exclude_none=True)
            for each in variant.waivers
            if each.check in BESIDE_THE_RECIPES
        ]
        judged_against = [self._adopted.from_name] if self._adopted else []
        workloads = {name: workload.identity for name, workload in variant.workloads.items()}
        speed = variant.speed.model_dump_json()
        return hash_data([self._gpus, speed, waivers, workloads, *judged_against])

    def _image_checks(self, only: Sequence[str], history: History) -> Results:
        variant = self.built.plan.variant
        run = self._image_suite.run(only, variant.output.folder)
        if run.failures:
            run = run.model_copy(update={"last_release": last_release_in(history())})
        return self._tested.results(
            run,
            conditions=self._conditions("image"),
            spec=self.spec,
            packages=self._image_suite.detailed_packages,
            waivers=variant.waivers,
        )

    def _of_recipes(self, run: SuiteRun, *, has_image_results: bool) -> Results:
        # A report of a failure says which packages changed, though no image check has run.
        packages = self.detailed_packages if run.failures and not has_image_results else None
        return self._tested.results(run, conditions=self._conditions("recipes"), packages=packages)

    def _can_use_gpus(self, launcher: Launcher) -> bool:
        variant = self.built.plan.variant
        finding = misfit(self._image_suite.stack, gpus_of(self.site.engine, self._gpus))
        needs_them = variant.certify != "cpu" or bool(self.gpu_count)
        return can_use_gpus(str(variant), finding, launcher, self._job, needs_them=needs_them)

    @property
    def _job(self) -> Job:
        built, seconds = self.built, self.site.settings.test_seconds
        return recipes_job(built.image, built.config, seconds, gpus=self._gpus)

    @property
    def _tested(self) -> TestedImage:
        variant = self.built.plan.variant
        return TestedImage(self.built.config.content_id, variant.image, variant.name)

    @cached_property
    def spec(self) -> SpecFacts:
        variant, base = self.built.plan.variant, self.built.plan.base
        assert base, "only a locked plan is built"
        fabrics = {pool.fabric for pool in self.site.settings.fleet.values()}
        recipes = recipe_archive(variant.where.root)
        if shared := set(own_recipes(variant.where.root)) & set(variant.workloads):
            cause = f"{min(shared)} names both a workload and a recipe of this workspace."
            raise BadInput(cause, "Rename one of them.", where=variant.where.at("workloads"))
        return SpecFacts(
            base=f"{base.reference.partition('@')[0]}@{base.digest}",
            certify=variant.certify,
            speed=variant.speed,
            fabric=fabrics.pop() if len(fabrics) == 1 else None,
            own_recipes=own_recipes(variant.where.root),
            shared_alias=variant.shared_alias,
            workloads=variant.workloads or None,
            recipe_files=recipes.digest if recipes else None,
        )

    @cached_property
    def _gpus(self) -> list[str]:
        gpus = usable_gpus(self.site.settings.gpus)
        if self.gpu_count and self.gpu_count > len(gpus):
            cause = f"The test needs {self.gpu_count} GPUs, and {len(gpus)} can be used here."
            raise BadInput(cause, "Ask for fewer, or name the engine's GPUs in the setting `gpus`.")
        gpus = gpus[: self.gpu_count]
        return gpus if gpus and self._image_suite.inventory.torch_has_gpu_support else []

    @cached_property
    def _image_suite(self) -> ImageSuite:
        built, plan = self.built, self.built.plan
        assert plan.base, "only a locked plan is built"
        adopted = self._adopted
        base = adopted.start if adopted else provide_base(self.site, plan.variant, plan.base)
        return ImageSuite(self.site, built.image, built.config, base, plan, adopted)

    @cached_property
    def _adopted(self) -> Adopted | None:
        variant, pin = self.built.plan.variant, self.built.plan.base
        return (
            provide_adopted(self.site, variant, pin) if pin and pin.kind == "dockerfile" else None
        )


def certify_foreign(
    suite: ImageSuite,
    reference: str,
    launcher: Launcher,
    job: Job,
    only: Sequence[str],
    root: Path,
    logs: Path,
) -> list[Results]:
    """Certify an image that torchkiln did not build, by mounting the recipes into it.

    `job` would run the recipes if the image had them. The workspace `root` may add its own.
    """
    checks = [name for name in only if is_image_check(name)]
    recipes = [name for name in only if name not in checks]
    tested, results = TestedImage(suite.config.content_id, reference=reference), []
    if checks or not only:
        results.append(tested.results(suite.run(checks, logs), packages=suite.detailed_packages))
    if any(each.failures for each in results) or (only and not recipes):
        return results
    with TemporaryDirectory(prefix="torchkiln-") as scratch:
        package = Path(scratch, "kiln_recipes")
        copy_files(recipe_files(root), package)
        path = ":".join(filter(None, [_PLACE, suite.config.env.get("PYTHONPATH")]))
        mounted = replace(
            job,
            command=["python3", "-m", "kiln_recipes", *job.command[1:]],
            env={**job.env, **launch_env(suite.config), "PYTHONPATH": path},
            mounts=[Mount(str(package), f"{_PLACE}/kiln_recipes")],
        )
        base = suite.base.image if suite.base else None
        spec = SpecFacts(base=base or "", certify="cpu", own_recipes=own_recipes(root))
        bare_base = (lambda: base) if base else None
        trained = RecipeSuite(suite.image, launcher, mounted, logs, spec, (), bare_base).run(
            recipes
        )
    return [*results, tested.results(trained)]


def own_recipes(workspace: Path) -> list[str]:
    """The names of the recipes that a workspace adds."""
    return [file.stem.replace("_", "-") for file in workspace_recipes(workspace)]
