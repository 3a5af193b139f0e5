"""A repository's releases, newest first."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from torchkiln.errors import BadInput, Failed
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.publish.signing import PublicKey
from torchkiln.publish.tags import Listing, ReleaseTag, created
from torchkiln.publish.verify import Verified, examine, require_image
from torchkiln.publish.withdrawals import withdrawal_of
from torchkiln.reference import Reference
from torchkiln.registry import Denied, RemoteImage, Store


@dataclass(frozen=True)
class PastRelease:
    reference: Reference
    """By its release tag."""
    variant: str
    image: RemoteImage | None = None
    verified: Verified | None = None
    """Set even if the release is revoked or held. If it is None, `problem` says why."""
    problem: Failed | None = None
    revoked: Withdrawal | None = None
    held: Withdrawal | None = None

    @property
    def is_good(self) -> bool:
        return bool(self.verified and not self.revoked and not self.held)


def releases(
    store: Store,
    variant: str | None = None,
    key: PublicKey | None = None,
    listing: Listing | None = None,
) -> Iterator[PastRelease]:
    """The tags are listed once, and a release's certificates are read only when it is reached."""
    listing = listing or Listing(store.tags())
    wanted = [each for each in listing.releases if variant in (None, each.variant)]
    day = attrgetter("day")
    for _, of_one_day in groupby(sorted(wanted, key=day, reverse=True), day):
        found = []
        for release in of_one_day:
            reference = store.reference.with_tag(release.tag)
            try:
                found.append((release, require_image(store, reference)))
            except Denied:
                raise
            except (Failed, BadInput) as problem:
                yield PastRelease(reference, release.variant, problem=Failed(problem.cause))
        found.sort(key=lambda pair: created(pair[1].config), reverse=True)
        for release, image in found:
            yield _judged(store, listing, release, image, key)


def _judged(
    store: Store, listing: Listing, release: ReleaseTag, image: RemoteImage, key: PublicKey | None
) -> PastRelease:
    reference, digest = store.reference.with_tag(release.tag), image.manifest.digest
    verified, problem = None, None
    try:
        verified = examine(store, listing, reference, image, key)
    except Denied:
        raise
    except Failed as error:
        problem = error.with_traceback(None)
    revoked = withdrawal_of(store, listing, "revoked", digest)
    held = verified.held if verified else withdrawal_of(store, listing, "held", digest)
    return PastRelease(reference, release.variant, image, verified, problem, revoked, held)
