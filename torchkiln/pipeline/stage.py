"""Checks built images, and uploads them as candidates for runners that have the hardware."""

from collections.abc import Callable

from torchkiln import terminal
from torchkiln.certify.certifier import Certifier
from torchkiln.certify.job_sources import bundle
from torchkiln.certify.records import BuiltImage, ImageResults
from torchkiln.certify.results_files import add_to
from torchkiln.errors import Failed
from torchkiln.files import remove, write_atomically
from torchkiln.hashing import digest_of
from torchkiln.pipeline.published import already_published, confirm_published, unpublished
from torchkiln.pipeline.test import Show, conclude
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Repository
from torchkiln.releases.candidates import keep_checks, push_candidate
from torchkiln.releases.gate import require_image_checks
from torchkiln.run.base_upload import base_upload
from torchkiln.run.built import require_built, was_built
from torchkiln.run.layer_cache import share_base
from torchkiln.run.references import repository_for
from torchkiln.run.run import Run
from torchkiln.run.services import Services
from torchkiln.run.wheel_cache import share_wheels
from torchkiln.spec.variant import Variant


def stage_all(run: Run, force: bool, show: Show) -> dict[Variant, Reference]:
    variants = run.selected_or(was_built)
    if not variants and not run.failures:
        raise Failed(
            "Nothing is built, so there is nothing to stage.", "Run `torchkiln build stage`."
        )

    for variant in variants:  # an earlier run's reference must not be taken for this one's
        remove(variant.output.candidate)
    services, selected, variants = run.services, variants, unpublished(run, variants)

    def confirm(variant: Variant) -> None:
        # No `push` follows, and a revert must outrank the pipeline that it overtakes.
        if verified := already_published(services, run.goal, variant):
            confirm_published(services, run.goal, variant, verified)

    run.each(selected, confirm)

    def check(variant: Variant) -> ImageResults:
        built = require_built(services, variant, since="build")
        upload = base_upload(services, built)
        certifier = Certifier(services.site, built, upload=upload, background=services.background)
        results = certifier.check_image(force=force)
        conclude(str(variant), [results], variant.output.results, show, needs_level=False)
        return require_image_checks(str(variant), ImageResults.latest([results]))

    image_results = run.each(variants, check)
    return run.each(
        variants, lambda each: _stage(services, each, image_results[each]), parallel=True
    )


def upload_built(
    services: Services, built: BuiltImage, repository: Repository, report: Callable[[str], None]
) -> RemoteImage:
    engine, variant = services.site.engine, built.plan.variant.name
    if not engine.records_pulls:  # only Docker's classic store joins two uploads of one layer
        services.background.wait()
    image = push_candidate(engine, repository, built.image, built.config, variant, report)
    services.background.wait()
    share_base(services, built, repository, report)
    share_wheels(services, built, repository, report)
    return image


def _stage(services: Services, variant: Variant, image_results: ImageResults) -> Reference:
    built, engine = require_built(services, variant, since="checks"), services.site.engine
    repository = repository_for(services, variant.image)
    job_files, bare = bundle(variant), Certifier(services.site, built).bare_base()
    with terminal.progress(f"Staging {variant}") as report:
        digest = upload_built(services, built, repository, report).manifest.digest
        # So that a runner with no engine can tell the base's faults from the steps'.
        base = None
        if bare and (config := engine.config(bare)):
            base = push_candidate(engine, repository, bare, config, "base", report)
        reference = repository.reference.with_digest(digest)
        image_results = image_results.uploaded_as(
            str(reference),
            bare_base=base.manifest.digest if base else None,
            job_files=digest_of(job_files) if job_files else None,
        )
        keep_checks(repository, digest, image_results, job_files)
    add_to(variant.output.results, str(variant), [image_results.results])
    write_atomically(variant.output.candidate, f"{reference}\n")
    return reference
