"""Reads and writes a variant's lock, and tells whether it is up to date with the spec."""

from torchkiln.credentials import without_credentials, without_userinfo
from torchkiln.files import write_atomically
from torchkiln.formats.lock import Lock
from torchkiln.hashing import hash_data
from torchkiln.lock.fetcher import path_digest
from torchkiln.lock.sources import options_checksum
from torchkiln.lock.target import Target
from torchkiln.parsing.location import Location
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.steps.step import LockedStep
from torchkiln.spec.steps.uninstall import UninstallStep
from torchkiln.spec.variant import VENDOR_NAMES, Variant


def lock_name(variant: Variant) -> str:
    return Location(variant.where.root, variant.lock_file).file_name


def read_lock(variant: Variant) -> Lock | None:
    file = variant.lock_file
    return Lock.parse(file.read_bytes(), lock_name(variant)) if file.exists() else None


def write_lock(variant: Variant, lock: Lock) -> None:
    write_atomically(variant.lock_file, lock.dump())


def checksum(
    variant: Variant, platform: str, parent: Lock | None, with_leftovers: bool = False
) -> str:
    """A hash of all that affects resolution. It is the same in every checkout."""
    steps = [_resolution_inputs(step, with_leftovers) for step in variant.locked_steps]
    ancestry = parent.fingerprint if parent else None
    # What later releases added counts only where it is used, so that stored locks stay current.
    return hash_data(
        [variant.base, platform, ancestry, variant.spec.replace, steps, *variant.images]
    )


def has_checksum(lock: Lock, variant: Variant, platform: str, parent: Lock | None) -> bool:
    """Early locks also hashed what development tools had left in a local project."""
    return any(lock.checksum == checksum(variant, platform, parent, old) for old in (False, True))


def lost_entry(variant: Variant, lock: Lock) -> str | None:
    """The entry that a merge or an edit removed from the lock, if any."""
    target = Target(lock.base.python, glibc="", platform=lock.base.platform)
    for step, section in zip(variant.locked_steps, lock.sections, strict=True):
        addresses = (without_credentials(each.origin.address or "") for each in section.added)
        has = {*section.versions, *addresses}
        has |= {name for name, vendors in VENDOR_NAMES.items() if vendors in has}
        wanted = step.request.wanted if isinstance(step, PipStep) else []
        # A project's requirement may be left out, and an override may take any package away.
        optional = (
            {each.name for each in step.request.overrides} if isinstance(step, PipStep) else ()
        )
        for each in (w for w in wanted if target.applies(w.marker) and not w.yields_to_base):
            if (each.name or each.address) not in {*has, *optional}:
                return f"its entry for {each.name or each.address}"
    if missing := [image for image in variant.images if image not in (lock.images or {})]:
        return f"its entry for {missing[0]}"
    return "an entry" if lock.entries not in (None, lock.hash_entries()) else None


def _resolution_inputs(step: LockedStep, with_leftovers: bool) -> object:
    if isinstance(step, UninstallStep):
        return {"uninstall": step.uninstall}
    assert isinstance(step, PipStep), "the other locked kind"
    pip_request = step.request
    places = [pip_request.index or "", *pip_request.extra_indexes, *pip_request.find_links]
    newer = {
        "overrides": [each.text for each in pip_request.overrides],
        "only_binary": pip_request.only_binary,
        "project": [sorted(each.extras) for each in pip_request.wanted if each.yields_to_base],
    }
    return {name: value for name, value in newer.items() if value} | {
        "wanted": [
            [w.text, sorted(w.hashes), path_digest(w, with_leftovers)] for w in pip_request.wanted
        ],
        "constraints": [constraint.text for constraint in pip_request.constraints],
        "places": [without_userinfo(url).removeprefix(step.where.root.as_uri()) for url in places],
        "prereleases": pip_request.prereleases,
        "dependencies": step.dependencies,
        "build": options_checksum(step),
    }
