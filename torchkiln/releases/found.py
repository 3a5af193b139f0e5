"""A release as it was found in a repository, before and after it is judged."""

from dataclasses import dataclass, field

from torchkiln.errors import Failed, KilnError, Refused
from torchkiln.formats.certificate import Certificate
from torchkiln.formats.results import Packages
from torchkiln.formats.withdrawal import Content, Withdrawal
from torchkiln.reference import Reference
from torchkiln.registry import Blob, RemoteImage
from torchkiln.releases.content import content_of
from torchkiln.releases.tags import ReleaseTag
from torchkiln.signing.attestations import Evidence


@dataclass(frozen=True)
class Verified:
    """An image whose tag and certificates are valid."""

    reference: Reference
    """By digest."""
    image: RemoteImage
    evidence: list[Evidence]
    """The highest level first, and then the latest. With a key, only what that key signed."""
    authenticated: bool
    ignored: list[str]
    """Why each of its other certificates does not count."""
    held: Withdrawal | None
    unread: dict[str, KilnError]
    """Why an ancestor's revocations could not be read, by its repository.

    A mirror's copy has none, since `mirror` brings along what its source knows.
    """
    platforms: dict[str, str] = field(default_factory=dict)
    """If an index was verified: the digest of each of its images that was."""

    @property
    def certificate(self) -> Certificate:
        return self.evidence[0].certificate

    @property
    def certificates(self) -> list[Certificate]:
        return [each.certificate for each in self.evidence]

    @property
    def packages(self) -> Packages | None:
        listed = [each.packages for each in self.certificates if each.packages]
        return max(listed, key=lambda each: each.details is not None, default=None)

    @property
    def sbom(self) -> Blob | None:
        return next((each.sbom for each in self.evidence if each.sbom), None)

    @property
    def content(self) -> Content:
        return content_of(self.image.config, self.certificate.packages)


@dataclass(frozen=True)
class Release:
    """A release tag, with the verdict on its certificates and its withdrawals."""

    reference: Reference
    """By its release tag."""
    variant: str
    image: RemoteImage | None = None
    verified: Verified | None = None
    """Set even if the release is revoked or held. If it is None, `problem` says why."""
    problem: Failed | None = None
    revoked: Withdrawal | None = None
    """The revocation of its digest, of its content, or of an image that it is built on."""
    held: Withdrawal | None = None
    position: int = 0
    is_from_side_branch: bool = False

    @property
    def digest(self) -> str | None:
        return self.image.manifest.digest if self.image else None

    @property
    def is_good(self) -> bool:
        return bool(self.verified) and not self._is_ruled_out

    @property
    def is_unconfirmed(self) -> bool:
        lacks_certificate = isinstance(self.problem, Refused) and (
            self.problem.code == "no-certificate"
        )
        return lacks_certificate and not self._is_ruled_out

    @property
    def _is_ruled_out(self) -> bool:
        return bool(self.revoked or self.held or self.is_from_side_branch)


@dataclass(frozen=True)
class RankedTag:
    """A release tag at its position, before any certificate is read."""

    release: ReleaseTag
    position: int
    image: RemoteImage | None
    problem: str = ""
    """Why it has no image."""
