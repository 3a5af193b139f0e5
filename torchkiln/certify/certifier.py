"""Certifies a built image on this machine's engine: the image checks, then the recipes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from torchkiln import terminal
from torchkiln.build.base_images import provide_base
from torchkiln.build.builder import Builder
from torchkiln.build.inputs import inputs_hash, workspace_recipes
from torchkiln.build.plan import Plan, Stage
from torchkiln.build.site import Site
from torchkiln.certify.candidate import Candidate
from torchkiln.certify.image_checks import checks_hash
from torchkiln.certify.image_suite import ImageSuite
from torchkiln.certify.recipe_suite import FindBaseline, RecipeSuite, recipes_job
from torchkiln.certify.results_files import is_worth_storing, read_results, write_results
from torchkiln.formats.checks import SPEED_GATE, is_image_check
from torchkiln.formats.results import Origin, Packages, Results
from torchkiln.hashing import hash_data
from torchkiln.launch.gpus import usable_gpus
from torchkiln.launch.job import Launcher


@dataclass(frozen=True)
class Certifier:
    site: Site
    candidate: Candidate

    def certify(
        self, only: Sequence[str], launcher: Launcher, find_baseline: FindBaseline, *, force: bool
    ) -> list[Results]:
        """Run what has not passed yet for this content, these checks and these GPUs."""
        recipes = partial(self._recipes, launcher, find_baseline)
        return self._complete({"image": self._image_checks, "recipes": recipes}, only, force)

    def check_image(self, *, force: bool) -> Results:
        return self._complete({"image": self._image_checks}, (), force)[0]

    @property
    def packages(self) -> Packages:
        return self._image_suite.packages

    def bare_base(self) -> str:
        """The base with the recipes and none of the steps."""
        plan = self.candidate.plan
        bare = Plan(plan.variant, plan.base, [Stage(plan.variant, [])])
        inputs = inputs_hash(bare)
        if not self.site.engine.config(tag := f"torchkiln/base:bare-{inputs[:12]}"):
            with terminal.progress(f"Adding the recipes to the base of {plan.variant}") as report:
                Builder(self.site, report).build_image(bare, tag, inputs, "base")
        return tag

    def _complete(
        self,
        suites: dict[str, Callable[[Sequence[str]], Results]],
        only: Sequence[str],
        force: bool,
    ) -> list[Results]:
        variant, content_id = self.candidate.plan.variant, self.candidate.config.content_id
        stored = [each for each in read_results(variant) if each.content_id == content_id]
        elsewhere = [each for each in stored if each.launcher]
        valid = {
            results.suite: results
            for results in stored
            if results.conditions == self._conditions(results.suite)
            and not (results.partial or results.failures or results.launcher)
        }
        done = {} if force or only else dict(valid)
        if all(suite in done for suite in suites):
            terminal.say(f"{variant} has been tested")
        elif not only:
            write_results(variant, [*done.values(), *elsewhere])
        for suite, run in suites.items():
            chosen = [name for name in only if is_image_check(name) == (suite == "image")]
            if suite in done or (only and not chosen):
                continue
            binding = {
                "image": variant.image,
                "variant": variant.name,
                "content_id": content_id,
                "conditions": self._conditions(suite),
            }
            results = run(chosen).model_copy(update=binding)
            done[results.suite] = results
            if is_worth_storing(results, has_earlier=bool(valid)):
                write_results(variant, [*done.values(), *elsewhere])
            if results.failures:
                break  # GPU minutes are not spent on an image that has already failed
        return sorted([*done.values(), *([] if only else elsewhere)], key=lambda each: each.suite)

    def _conditions(self, suite: str) -> str:
        variant = self.candidate.plan.variant
        if suite == "image":
            return checks_hash(variant, self.site.settings.fleet)
        waivers = [
            each.model_dump_json(exclude_none=True)
            for each in variant.waivers
            if each.check == SPEED_GATE
        ]
        return hash_data([self._gpus, variant.speed.model_dump_json(), waivers])

    def _image_checks(self, only: Sequence[str]) -> Results:
        results = self._image_suite.run(only, self.candidate.plan.variant.output)
        return results.model_copy(update={"origin": self._origin})

    def _recipes(self, launcher: Launcher, baseline: FindBaseline, only: Sequence[str]) -> Results:
        candidate, variant = self.candidate, self.candidate.plan.variant
        seconds = self.site.settings.test_seconds
        job = recipes_job(candidate.image, candidate.config, seconds, gpus=self._gpus)
        terms = self._origin, variant.waivers, self.bare_base, baseline
        return RecipeSuite(str(variant), launcher, job, variant.output, *terms).run(only)

    @cached_property
    def _origin(self) -> Origin:
        variant, base = self.candidate.plan.variant, self.candidate.plan.base
        assert base, "only a locked plan is built"
        fabrics = {pool.fabric for pool in self.site.settings.fleet.values()}
        return Origin(
            base=f"{base.reference.partition('@')[0]}@{base.digest}",
            certify=variant.certify,
            speed=variant.speed,
            fabric=fabrics.pop() if len(fabrics) == 1 else None,
            own_recipes=[f.stem.replace("_", "-") for f in workspace_recipes(variant.where.root)],
        )

    @cached_property
    def _gpus(self) -> list[str]:
        gpus = usable_gpus(self.site.settings.gpus)
        return gpus if gpus and self._image_suite.inventory.torch_has_gpu_support else []

    @cached_property
    def _image_suite(self) -> ImageSuite:
        candidate, plan = self.candidate, self.candidate.plan
        assert plan.base, "only a locked plan is built"
        base = provide_base(self.site, plan.variant, plan.base)
        return ImageSuite(self.site, candidate.image, candidate.config, base, plan)
