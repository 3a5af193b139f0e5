"""Why a digest was revoked, or held by a rollback."""

from typing import Literal

from torchkiln.formats.document import Digest, Document

MEDIA_TYPE = "application/vnd.torchkiln.withdrawal.v1+json"
LIFT_TYPE = "application/vnd.torchkiln.lift.v1+json"

Kind = Literal["revoked", "held"]
KINDS: tuple[Kind, ...] = ("revoked", "held")


class Withdrawal(Document):
    format: str = "torchkiln.withdrawal"
    version: int = 1

    kind: Kind
    digest: Digest
    reason: str
    time: str | None = None
    content: str | None = None
    """A hash of what the image is made of, which a rebuild has too."""
    nonce: str | None = None
    """Makes each record unique, so that one can be lifted alone. The first release wrote none."""

    def __str__(self) -> str:
        return f"{self.kind}{f' on {self.time[:10]}' if self.time else ''}: {self.reason}"


class Lift(Document):
    """Ends one hold, or lets the content that one withdrawal names be released again."""

    format: str = "torchkiln.lift"
    version: int = 1

    withdrawal: Digest
    """The digest of that record's manifest."""
    reason: str
    time: str
