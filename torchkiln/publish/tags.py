"""The names of tags. All but the alias are written once."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from torchkiln.formats.image import ImageConfig
from torchkiln.formats.withdrawal import Kind
from torchkiln.hashing import digest_of, hash_data, hex_of

_OWN = "cert|candidate|revoked|held|inputs"  # no variant's name starts with one of these
_RELEASE = re.compile(rf"(?!(?:{_OWN})-)(.+)-(\d{{8}})-([0-9a-f]{{8}})")
_CERTIFICATE = re.compile(r"cert-([0-9a-f]{64})-.+")
_WITHDRAWAL = re.compile(r"(?:revoked|held)-[0-9a-f]{64}")
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class ReleaseTag:
    tag: str
    variant: str
    day: str

    def is_of(self, digest: str | None) -> bool:
        """Judged by the tag's name. Only reading it tells whether it still names that digest."""
        return digest is not None and digest.startswith(f"sha256:{self.tag[-8:]}")


class Listing:
    """A repository's tags, read once and sorted by their meaning."""

    def __init__(self, tags: Iterable[str]):
        self.tags = set(tags)
        self.releases: list[ReleaseTag] = []
        self.withdrawals: list[str] = []
        self._certificates: dict[str, list[str]] = defaultdict(list)
        for tag in sorted(self.tags):
            if certificate := _CERTIFICATE.fullmatch(tag):
                self._certificates[certificate[1]].append(tag)
            elif _WITHDRAWAL.fullmatch(tag):
                self.withdrawals.append(tag)
            elif release := _RELEASE.fullmatch(tag):
                self.releases.append(ReleaseTag(tag, release[1], release[2]))

    @property
    def aliases(self) -> list[str]:
        return sorted(self.tags & {release.variant for release in self.releases})

    def certificates(self, digest: str) -> list[str]:
        return self._certificates.get(hex_of(digest), [])

    def has(self, kind: Kind, digest: str) -> bool:
        return withdrawal_tag(kind, digest) in self.tags


def candidate_tag(variant: str, content_id: str) -> str:
    return f"candidate-{variant}-{hex_of(content_id)[:16]}"


def staged_checks_prefix(digest: str) -> str:
    return f"candidate-checks-{hex_of(digest)}-"


def inputs_tag(facts: object) -> str:
    return f"inputs-{hash_data(facts)}"


def base_tag(content_id: str) -> str:
    return f"base-{hex_of(content_id)}"


def created(config: ImageConfig) -> tuple[datetime, datetime]:
    """What releases are ordered by: the label, and within its second the engine's own time."""
    engine = _moment(config.created) or _EPOCH
    return _moment(config.labels.get("org.opencontainers.image.created", "")) or engine, engine


def release_tag(variant: str, config: ImageConfig, digest: str) -> str:
    """By the image's own date, so that pushing it on another day names the same release."""
    day = created(config)[0].date().isoformat().replace("-", "")
    return f"{variant}-{day}-{hex_of(digest)[:8]}"


def is_release(tag: str) -> bool:
    return _RELEASE.fullmatch(tag) is not None


def names_another_digest(tag: str, digest: str) -> bool:
    release = _RELEASE.fullmatch(tag)
    return release is not None and not hex_of(digest).startswith(release[3])


def certificate_prefix(digest: str) -> str:
    return f"cert-{hex_of(digest)}-"


def certificate_tag(digest: str, statement: bytes, signature: bytes = b"") -> str:
    """The signature counts, so that signing a certificate anew rewrites no tag."""
    return certificate_prefix(digest) + hex_of(digest_of(statement + signature))[:12]


def withdrawal_tag(kind: Kind, digest: str) -> str:
    return f"{kind}-{hex_of(digest)}"


def _moment(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
