"""Reads and writes the tags that say that a digest is revoked or held."""

from datetime import UTC, datetime

from torchkiln.errors import BadInput, Failed
from torchkiln.formats.withdrawal import MEDIA_TYPE, Kind, Withdrawal
from torchkiln.publish.tags import Listing, withdrawal_tag
from torchkiln.registry import Store


def withdrawal_of(store: Store, listing: Listing, kind: Kind, digest: str) -> Withdrawal | None:
    """The tag alone decides. A corrupt record under it does not undo the withdrawal."""
    if not listing.has(kind, digest):
        return None
    tag = withdrawal_tag(kind, digest)
    try:
        record = Withdrawal.parse(store.artifact_file(tag, MEDIA_TYPE), tag)
    except (Failed, BadInput):
        return Withdrawal(kind=kind, digest=digest, reason="(the reason cannot be read)")
    return record.model_copy(update={"kind": kind, "digest": digest})


def withdraw(store: Store, kind: Kind, digest: str, reason: str) -> Withdrawal:
    time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    record = Withdrawal(kind=kind, digest=digest, reason=reason, time=time)
    files = {MEDIA_TYPE: record.dump().encode()}
    store.put_artifact(withdrawal_tag(kind, digest), MEDIA_TYPE, files)
    return record
