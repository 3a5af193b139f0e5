"""What the registry already has: a variant whose inputs are published and certified is skipped."""

from collections.abc import Sequence
from functools import cache

from torchkiln import terminal
from torchkiln.build.inputs import image_tag, inputs_hash
from torchkiln.certify.image.conditions import conditions_hash
from torchkiln.certify.vulnerability_check import passes_scan
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats.levels import reaches
from torchkiln.formats.results import Results
from torchkiln.reference import Reference
from torchkiln.registry import RemoteImage, Repository
from torchkiln.releases import tags
from torchkiln.releases.found import Verified
from torchkiln.releases.release import PushOutcome, confirm_release
from torchkiln.run.keys import public_key, signing_key
from torchkiln.run.layer_cache import current_release
from torchkiln.run.options import Goal
from torchkiln.run.references import repository_for
from torchkiln.run.revision import revision_of
from torchkiln.run.run import Run
from torchkiln.run.services import Services
from torchkiln.run.stored_locks import locked_plan
from torchkiln.signing.cosign import PublicKey
from torchkiln.spec.variant import Variant


def note_published(
    services: Services, repository: Repository, image: RemoteImage, results: Sequence[Results]
) -> None:
    """Tag the image with its inputs and its checks, by which a later run skips it."""
    for conditions in _conditions_behind(results):
        if not repository.manifest(tag := _inputs_tag(services, image, conditions)):
            repository.put_manifest(tag, image.manifest)


@cache  # the registry is asked once, so that the chain's tasks agree
def already_published(services: Services, goal: Goal, variant: Variant) -> Verified | None:
    """The existing release that lets this run skip building, testing and pushing the variant."""
    if found := _find(services, goal, variant) if goal.is_to_upload else None:
        terminal.say(f"{variant} is already published as {release_of(services, found).reference}")
    return found


def unpublished(run: Run, variants: list[Variant]) -> list[Variant]:
    found = run.each(variants, lambda variant: already_published(run.services, run.goal, variant))
    return [variant for variant, release in found.items() if not release]


def confirm_published(
    services: Services, goal: Goal, variant: Variant, verified: Verified
) -> PushOutcome:
    """Record that the source now stands at this release, though nothing was uploaded."""
    release = confirm_release(
        repository_for(services, variant.image),
        release_of(services, verified),
        verified,
        revision_of(services, variant, verified.image.config),
        variant.shared_alias,
        _trusted_key(services, goal),
    )
    if release.note:
        terminal.warn(release.note)
    return release


def release_of(services: Services, verified: Verified) -> PushOutcome:
    variant, digest = verified.certificate.variant, verified.image.manifest.digest
    tag = tags.release_tag(variant, verified.image.config, digest)
    return PushOutcome(
        reference=Reference(verified.reference.host, verified.reference.repository, tag),
        digest=digest,
        alias=variant if services.settings.aliases else None,
        level=verified.certificate.level,
        written=[],
        signed=verified.evidence[0].is_signed,
    )


def _find(services: Services, goal: Goal, variant: Variant) -> Verified | None:
    if not (plan := locked_plan(services, variant)):
        return None
    inputs, conditions = inputs_hash(plan), conditions_hash(variant, services.settings.fleet)
    if services.site.engine.config(image_tag(variant, inputs)):
        return None
    try:
        repository = repository_for(services, variant.image)
        verified = current_release(services, repository, variant, _trusted_key(services, goal))
        if not (
            verified and repository.manifest(_inputs_tag(services, verified.image, conditions))
        ):
            return None
    except (Failed, Unavailable):
        return None  # the work is done instead, and `push` tells what is wrong with the registry
    # Tags are not signed, so trust only the image and its certificate.
    is_certified = any(
        reaches(each.level, variant.certify)
        and conditions in _conditions_behind(each.results)
        and passes_scan(services.settings, each.results)
        for each in verified.certificates
    )
    return verified if is_certified and verified.image.config.inputs == inputs else None


def _trusted_key(services: Services, goal: Goal) -> PublicKey | None:
    """The key that a release must have. A push that would sign needs its own signature there."""
    signer = signing_key(services) if goal.is_to_release else None
    return signer.public if signer else public_key(services)


def _conditions_behind(results: Sequence[Results]) -> set[str]:
    return {each.conditions for each in results if each.suite == "image" and each.conditions}


def _inputs_tag(services: Services, image: RemoteImage, conditions: str) -> str:
    """The tag of an image's inputs. It has the digest too, since --force makes a new image."""
    facts = [image.config.inputs, conditions, services.settings.sbom, image.manifest.digest]
    return tags.inputs_tag(facts)
