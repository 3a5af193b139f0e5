"""An image's OCI labels."""

import shutil
from datetime import UTC, datetime

from torchkiln import processes
from torchkiln.credentials import without_userinfo
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.lock import LockedBase
from torchkiln.spec.variant import Variant

_OCI = "org.opencontainers.image"
BASE_DIGEST = f"{_OCI}.base.digest"
BASE_CONTENT = "torchkiln.base.content-id"


def spec_labels(variant: Variant, base: LockedBase | None) -> dict[str, str]:
    """Each is set even if empty, or the base's would show: NGC's `version` is Ubuntu's."""
    labels = {
        "title": variant.image,
        "description": variant.spec.description.strip(),
        "version": variant.name,
        "base.name": variant.base,
        "base.digest": base.digest if base else "",
    }
    return {f"{_OCI}.{name}": text for name, text in labels.items()} | variant.labels


def provenance_labels(variant: Variant, base: ImageConfig | None) -> dict[str, str]:
    """When and from what it was built. Not inputs, so a new commit alone rebuilds nothing."""

    def git(*arguments: str) -> str:
        if not shutil.which("git"):
            return ""
        outcome = processes.run(["git", *arguments], seconds=30, cwd=variant.where.root)
        return outcome.output.strip() if outcome.succeeded else ""

    remote = without_userinfo(git("remote", "get-url", "origin"))
    labels = {
        f"{_OCI}.created": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        f"{_OCI}.revision": git("rev-parse", "HEAD"),
        f"{_OCI}.source": "" if remote.startswith(("/", ".", "file:")) else remote,
        BASE_CONTENT: base.content_id if base else "",
    }
    return {name: text for name, text in labels.items() if name not in variant.labels}
