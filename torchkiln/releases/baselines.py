"""Finds the earlier releases that an image's metrics are compared with."""

from contextlib import suppress
from itertools import islice

from torchkiln import terminal
from torchkiln.certify.metrics import Baseline, measured_in
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.results import LastRelease
from torchkiln.reference import Reference
from torchkiln.registry import Denied, Repository
from torchkiln.releases.found import Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.signing.cosign import PublicKey

_MAX_BASELINES = 20
_MAX_RELEASES = 50


def earlier_releases(
    repository: Repository, key: PublicKey | None, variant: str, config: ImageConfig
) -> list[Baseline]:
    """The variant's last good releases, the newest first.

    If the image is itself a release, they begin there: a later one must not fail it.
    """
    found: list[Baseline] = []
    with suppress(Denied):  # some registries deny access to a repository that does not exist
        for release in islice(RepositoryState(repository, key).releases(variant), _MAX_RELEASES):
            verified = release.verified
            if verified and release.is_good and verified.image.config.platform == config.platform:
                baseline = _baseline(release.reference, verified, config)
                found = [baseline] if baseline.is_same_image else [*found, baseline]
            if len(found) == _MAX_BASELINES:
                break
    return found


def earlier_releases_if_reachable(
    repository: Repository, key: PublicKey | None, variant: str, config: ImageConfig
) -> list[Baseline]:
    try:
        return earlier_releases(repository, key, variant, config)
    except (Unavailable, Failed) as error:
        terminal.warn(f"{error.cause} So metrics are compared with the last release at `push`.")
        return []


def _baseline(reference: Reference, release: Verified, tested: ImageConfig) -> Baseline:
    config, packages = release.image.config, release.packages
    return Baseline(
        release=reference.version,
        checks=measured_in([each for found in release.certificates for each in found.results]),
        is_same_image=config.content_id == tested.content_id,
        image=str(release.reference),
        entrypoint=config.vendor_entrypoint,
        platform=config.platform,
        summary=LastRelease(reference=str(reference), packages=packages.python if packages else {}),
    )
