"""Certifies images: as they are built here, or by their reference with any launcher."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from torchkiln import terminal
from torchkiln.certify.certifier import Certifier, certify_foreign
from torchkiln.certify.gpu_start import can_use_gpus, gpus_of, misfit
from torchkiln.certify.image.suite import ImageSuite
from torchkiln.certify.job_sources import local_sources, staged_sources
from torchkiln.certify.metrics import Baseline
from torchkiln.certify.recipe_suite import RecipeSuite, recipes_job
from torchkiln.certify.records import BuiltImage, ImageResults, TestedImage
from torchkiln.certify.results_files import add_to, drop_unreadable, read_results, stored_in
from torchkiln.certify.verdict import Verdict, judge
from torchkiln.certify.waivers import to_paste, today
from torchkiln.certify.workloads import Sources
from torchkiln.engine import Engine
from torchkiln.errors import BadInput, Failed
from torchkiln.files import exclusive
from torchkiln.formats.checks import NOT_FOR_A_MIX, is_image_check
from torchkiln.formats.results import Check, Results
from torchkiln.gpu.nvidia_smi import usable_gpus
from torchkiln.hashing import hex_of
from torchkiln.inside.probing import read_inventory
from torchkiln.launch.job import UNKNOWN_USER, Job
from torchkiln.launch.kinds import kind_named
from torchkiln.launch.launcher import Launcher
from torchkiln.machine.local_registry import LocalRegistry
from torchkiln.paths import Output, build_folder
from torchkiln.pipeline.published import unpublished
from torchkiln.reference import Reference
from torchkiln.releases.baselines import earlier_releases_if_reachable
from torchkiln.run.base_upload import base_upload
from torchkiln.run.built import require_built, was_built
from torchkiln.run.found_image import FoundImage, find_image, in_engine
from torchkiln.run.keys import public_key
from torchkiln.run.references import repository_for, require_writable
from torchkiln.run.run import Run
from torchkiln.run.services import Services
from torchkiln.spec.variant import Variant
from torchkiln.spec.workspace import Workspace

_NODE_SECONDS = 600
_NOT_OF_A_CHANGE = ("waivers-are-current", "recipes-finish", "gpus-start", *NOT_FOR_A_MIX)
Show = Callable[[str, list[Results], Verdict], None]


@dataclass(frozen=True)
class CertifyOptions:
    on: str
    nodes: int
    gpus_per_node: int | None
    """None takes all of this machine's on Docker, and elsewhere what the spec's level needs."""
    fabric: str | None
    only: Sequence[str]
    force: bool
    base: str | None
    out: Path | None


def certify_all(run: Run, options: CertifyOptions, show: Show) -> None:
    certify: Callable[[Services, CertifyOptions, Show, Variant], None]
    if kind_named(options.on).is_cluster or options.nodes > 1:
        certify, variants = _certify_staged, run.selected_or(was_built)
    else:
        will_upload = run.goal.needs_registry and not options.only
        certify, variants = partial(_certify_built, will_upload=will_upload), run.certifiable()
    variants = unpublished(run, variants)
    if run.goal.needs_registry:
        variants = list(run.each(variants, lambda each: require_writable(run.services, each.image)))
    run.each(variants, partial(certify, run.services, options, show))


def _certify_staged(
    services: Services, options: CertifyOptions, show: Show, variant: Variant
) -> None:
    if options.force:
        drop_unreadable(variant.output.results)
    reference = _staged_reference(services, variant)
    terminal.say(f"Testing what was staged of {variant}: {reference}")
    certify_reference(services, reference, options, show)


def _staged_reference(services: Services, variant: Variant) -> str:
    fix = f"Run `torchkiln build stage --image {variant}`, or name the image with --ref."
    if not (file := variant.output.candidate).exists():
        raise Failed(f"{variant} is not staged, and a cluster pulls what it tests.", fix)
    reference = file.read_text().strip()
    if staged := ImageResults.latest(read_results(variant)):
        rules = staged.spec.workloads or {}, staged.spec.speed, staged.results.waivers
        if rules != (variant.workloads, variant.speed, variant.waivers):
            cause = f"The workloads, floors or waivers of {variant} have changed since staging."
            raise Failed(cause, fix)
    if isinstance(services.engine_if_any, Engine):
        content_id = require_built(services, variant, since="staging").config.content_id
        if (reference, content_id) not in {
            (r.reference, r.content_id) for r in read_results(variant)
        }:
            raise Failed(f"{variant} has changed since it was staged.", fix)
    return reference


def _certify_built(
    services: Services, options: CertifyOptions, show: Show, variant: Variant, *, will_upload: bool
) -> None:
    built, only = require_built(services, variant, since="build"), options.only
    upload = base_upload(services, built) if will_upload else None
    certifier = Certifier(services.site, built, options.gpus_per_node, upload, services.background)
    launcher, history = services.launcher(options.on), cache(partial(_history, services, built))
    results = certifier.certify(only, launcher, history, force=options.force)
    if upload and any(each.failures for each in results):
        services.background.stop()
    if options.out:  # as a copy, since `push` reads those in build/
        folder = Output(options.out / variant.image / variant.name).results
        if options.force:
            drop_unreadable(folder)
        add_to(folder, str(variant), results)
    conclude(str(variant), results, variant.output.results, show, only, needs_level=not only)


def _history(services: Services, built: BuiltImage) -> list[Baseline]:
    settings, variant = services.settings, built.plan.variant
    if not (settings.registry or LocalRegistry(settings.home).address):
        return []
    repository, key = repository_for(services, variant.image), public_key(services)
    return earlier_releases_if_reachable(repository, key, variant.name, built.config)


def certify_reference(services: Services, text: str, options: CertifyOptions, show: Show) -> None:
    launcher = services.launcher(options.on)
    found = find_image(services, text, on_docker=not launcher.is_cluster)
    image_results = None if options.base else found.image_results
    if image_results:
        name, parts = image_results.name, [image_results.image, image_results.variant]
    else:
        name, parts = text, ["_other", f"{text[-60:]}-{hex_of(found.config.content_id)[:12]}"]
    output = Output((options.out or build_folder(services.root)).joinpath(*map(_as_folder, parts)))
    test = _Test(services, launcher, found, options, output.folder)
    with exclusive(output.file_lock, name):
        if options.force:
            drop_unreadable(output.results)
        stored_in(output.results)  # a damaged file is found before the test, and not after it
        fresh = test.of_ours(image_results) if image_results else test.of_any_image()
        merged = add_to(output.results, name, fresh)
    results = fresh if options.only else merged
    conclude(name, results, output.results, show, options.only, needs_level=not options.only)


@dataclass(frozen=True)
class _Test:
    services: Services
    launcher: Launcher
    found: FoundImage
    options: CertifyOptions
    logs: Path

    def of_ours(self, image_results: ImageResults) -> list[Results]:
        """Run the recipes on an image of ours. Its image checks ran before it was pushed."""
        found, spec, only = self.found, image_results.spec, self.options.only
        assert found.reference, "staged or published"
        if image_check := next(filter(is_image_check, only), None):
            fix = f"Run `torchkiln test --only {image_check}` where the image was built."
            raise BadInput(f"{image_check} ran before {found.name} was pushed.", fix)
        job = self._job({"cpu": 0, "multi-gpu": 2}.get(spec.certify, 1))
        base = spec.bare_base and str(found.reference.with_digest(spec.bare_base))
        repository, content_id = self.services.repository(found.reference), found.config.content_id
        key = public_key(self.services)
        history = cache(
            partial(
                earlier_releases_if_reachable, repository, key, image_results.variant, found.config
            )
        )
        sources = staged_sources(repository, spec, self._sources_at_hand(image_results))
        rules = spec, image_results.results.waivers, (lambda: base) if base else None, history
        run = RecipeSuite(found.name, self.launcher, job, self.logs, *rules, sources).run(only)
        tested = TestedImage(content_id, image_results.image, image_results.variant, found.name)
        where = f"{self.launcher.name}-{job.nodes}x{len(job.gpus) or job.gpus_per_node}"
        return [
            image_results.uploaded_as(found.name).results,
            tested.results(run, launcher=where),
        ]

    def _sources_at_hand(self, image_results: ImageResults) -> Sources:
        """The files of this runner's workspace, if it has one with that variant."""
        with suppress(BadInput):
            return local_sources(Workspace(self.services.root).select(image_results.name)[0])
        return Sources(self.services.root)

    def of_any_image(self) -> list[Results]:
        services, found, options = self.services, self.found, self.options
        if self.launcher.is_cluster:
            raise BadInput(
                f"torchkiln neither staged nor published {found.name}, so it lacks our recipes, "
                "and only Docker can mount them.",
                "Use --on docker; or make it the `base` of a spec, and run "
                "`torchkiln build stage`.",
            )
        engine, base = services.site.engine, None
        image = in_engine(engine, found)
        if options.base:
            base = in_engine(engine, find_image(services, options.base, on_docker=True))
        suite = ImageSuite(services.site, image.image, image.config, base)
        job = self._job(0)
        return certify_foreign(
            suite, found.name, self.launcher, job, options.only, services.root, self.logs
        )

    def _job(self, gpus_on_a_cluster: int) -> Job:
        found, nodes, seconds = self.found, self.options.nodes, self.services.settings.test_seconds
        gpus = self._gpus(gpus_on_a_cluster)
        job = recipes_job(found.name, found.config, seconds, nodes=nodes, **gpus)
        if job.has_gpus and not (self.launcher.is_cluster or self._can_use_gpus(job)):
            job = recipes_job(found.name, found.config, seconds, nodes=nodes)
        if not self.launcher.allows_root():  # then the nodes' driver must be new enough by itself
            job = replace(job, user=UNKNOWN_USER, read_only=True)
        if nodes == 1:
            return job
        fabric = self.options.fabric or (found.image_results and found.image_results.spec.fabric)
        # Node 0 must give up on a missing node in time to say so.
        patience = {"KILN_NODE_SECONDS": str(min(_NODE_SECONDS, max(1, seconds // 2)))}
        return replace(
            job,
            command=[*job.command, *([f"--fabric={fabric}"] if fabric else [])],
            env=patience if self.launcher.starts_nodes_together else {},
            spread=job.has_gpus,
        )

    def _can_use_gpus(self, job: Job) -> bool:
        site, found, options = self.services.site, self.found, self.options
        if options.only and all(map(is_image_check, options.only)):
            return True
        ids = job.gpus or usable_gpus(site.settings.gpus)[: job.gpus_per_node * job.nodes]
        stack = ImageSuite(site, found.name, found.config, None).stack
        finding = misfit(stack, gpus_of(site.engine, ids))
        is_for_cpus = found.image_results and found.image_results.spec.certify == "cpu"
        needs_them = bool(options.gpus_per_node) or not is_for_cpus
        return can_use_gpus(found.name, finding, self.launcher, job, needs_them=needs_them)

    def _gpus(self, on_a_cluster: int) -> dict[str, object]:
        asked, nodes = self.options.gpus_per_node, self.options.nodes
        if self.launcher.is_cluster:
            return {"gpus_per_node": on_a_cluster if asked is None else asked}
        engine, settings = self.services.site.engine, self.services.settings
        image = in_engine(engine, self.found)
        if asked is not None or not (ids := usable_gpus(settings.gpus)):
            return {"gpus_per_node": asked or 0}
        inventory = read_inventory(engine, image.image, image.config, settings.home)
        if not inventory.torch_has_gpu_support:
            return {}
        return {"gpus": ids} if nodes == 1 else {"gpus_per_node": len(ids) // nodes}


def _as_folder(name: object) -> str:
    """Make a name that comes from a registry safe to use as a folder's name."""
    return re.sub(r"[^\w.-]|^\.", "_", str(name))


def conclude(
    name: str,
    results: list[Results],
    folder: Path,
    show: Show,
    only: Sequence[str] = (),
    *,
    needs_level: bool,
) -> None:
    """Show the results, and raise if a check failed or a needed level is missing.

    A level below `certify` is no failure here; it is `push` that refuses.
    """
    verdict = judge(results)
    show(name, results, verdict)
    evidence = f"The results are in {os.path.relpath(folder)}."
    if verdict.failures:
        names = ", ".join(check.label for check in verdict.failures)
        has_spec = not any(each.foreign for each in results)
        if command := _bisect_command(name, results):
            evidence += f"\nTo find the change that caused it:\n\n    {command}\n"
        if has_spec and (waivers := to_paste(verdict.failures, today())):
            evidence += f"\nIf a finding is harmless, image.yaml can excuse just that:\n\n{waivers}"
        raise Failed(
            f"{name} failed {names}.", evidence, detail="\n".join(map(_why, verdict.failures))
        )
    workloads = [check for each in results for check in each.checks if check.workload]
    left = [check for check in workloads if check.status == "not-run"]
    if named := [check for check in left if check.name in only]:
        raise Failed(f"{named[0].name} did not run.", evidence, detail="\n".join(map(_why, named)))
    if verdict.level is None and needs_level:
        missing = ", ".join(map(str, verdict.missing))
        needed = {need.name for need in verdict.missing if need.workload}
        cause = f"{name} earned no level, because {missing} did not run."
        raise Failed(
            cause, evidence, detail="\n".join(_why(each) for each in left if each.name in needed)
        )


def _bisect_command(name: str, all_results: Sequence[Results]) -> str | None:
    """The command that explains the first failure, if there is a release to start from."""
    results = next(each for each in all_results if each.failures)
    check, last = results.failures[0], results.last_release
    if not last or check.name in _NOT_OF_A_CHANGE:
        return None
    good, only = last.reference, check.name
    not_waived = {each.partition("@")[0] for each in check.culprits or ()}
    rows = (each for each in check.comparisons or () if each.metric in not_waived)
    if row := next((each for each in rows if not each.holds), None):
        good, only = str(Reference.parse(good).with_tag(row.release)), row.metric.partition(".")[0]
    return shlex.join(["torchkiln", "bisect", good, results.reference or name, "--only", only])


def _why(check: Check) -> str:
    known = f"\n  Likely cause: {check.cause}\n  Fix: {check.fix}" if check.cause else ""
    return f"{check.label}: {check.message}{known}"
