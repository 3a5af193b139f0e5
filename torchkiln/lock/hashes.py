"""Holds a locked file to the hashes that its requirement lists."""

import hashlib
from collections.abc import Sequence

from torchkiln.errors import BadInput, Failed
from torchkiln.formats.lock import LockedPackage
from torchkiln.lock.fetcher import Fetcher
from torchkiln.spec.wanted import Wanted


def check_hashes(package: LockedPackage, requirements: Sequence[Wanted], fetcher: Fetcher) -> None:
    origin, request = package.origin, fetcher.pip_request
    lines = [each for each in requirements if each.name == package.name and each.hashes]
    if not lines and "--require-hashes" in request.switches:
        cause = f"This step needs {package.name}, for which it lists no hash."
        fix = f"Add `{package.name}=={package.version} --hash=sha256:{origin.sha256}`."
        raise BadInput(cause, fix, where=request.where)
    for wanted in lines:
        if origin.sha256 not in wanted.hashes and not _has_other_hash(package, wanted, fetcher):
            raise Failed(
                f"{origin.file} has the SHA-256 {origin.sha256}, which is not listed here.",
                "If you trust the file, add its hash.",
                where=wanted.where,
            )


def _has_other_hash(package: LockedPackage, wanted: Wanted, fetcher: Fetcher) -> bool:
    if not package.origin.file:
        return False
    for kind in {each.partition(":")[0] for each in wanted.hashes if ":" in each}:
        with fetcher.fetch(package.name, package.origin).open("rb") as file:
            if f"{kind}:{hashlib.file_digest(file, kind).hexdigest()}" in wanted.hashes:
                return True
    return False
