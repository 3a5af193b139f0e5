"""Reads the locks that a workspace has, and tells whether they are current."""

from dataclasses import replace

from torchkiln.build.base_images import base_image
from torchkiln.build.base_pins import defined_pin
from torchkiln.build.ledger import Ledger
from torchkiln.build.needs import store_entries
from torchkiln.build.plan import Plan
from torchkiln.engine import Engine
from torchkiln.formats.lock import BasePin, Lock
from torchkiln.lock.lockfile import has_checksum, lost_entry, read_lock
from torchkiln.pipeline.services import Services
from torchkiln.spec.fleet import Fleet
from torchkiln.spec.variant import Variant


def current_locks(services: Services, variant: Variant) -> list[Lock]:
    """The lineage's locks, oldest first, up to the first that is missing or stale."""
    locks: list[Lock] = []
    for each in variant.lineage:
        lock = read_lock(each)
        if not lock or staleness(services, each, lock, locks[-1] if locks else None):
            break
        locks.append(lock)
    return locks


def plan_of(variant: Variant, locks: list[Lock], fleet: Fleet | None = None) -> Plan:
    sections = [section for lock in locks for section in lock.sections]
    plan = Plan.of(variant, locks[0].base if locks else None, sections)
    return replace(plan, fleet=fleet or {}, pins=pins_in(locks))


def pins_in(locks: list[Lock]) -> dict[str, BasePin]:
    """The images that steps copy from. An ancestor's pin holds for its descendants."""
    return {name: pin for lock in reversed(locks) for name, pin in (lock.images or {}).items()}


def locked_plan(services: Services, variant: Variant) -> Plan | None:
    """None if a lock of the lineage is missing or stale."""
    locks = current_locks(services, variant)
    is_whole = len(locks) == len(variant.lineage)
    return plan_of(variant, locks, services.settings.fleet) if is_whole else None


def note_needs(services: Services, plan: Plan, image: str | None = None) -> None:
    """So that no `clean`, in this workspace or another, takes what the plan uses."""
    bases = [
        base_image(plan.variant, p, services.settings) for p in (plan.base, *plan.pins.values())
    ]
    images = [image, *bases] if image else None
    Ledger(services.settings.home).note_needs(plan.variant.lock_file, store_entries(plan), images)


def staleness(services: Services, variant: Variant, lock: Lock, parent: Lock | None) -> str | None:
    """Why the lock is not current, worded to follow its name."""
    if (
        not has_checksum(lock, variant, services.platform_of(variant), parent)
        or len(lock.sections) != len(variant.locked_steps)
        or (parent is None and not base_is_current(services, variant, lock.base))
    ):
        return f"is out of date with {variant.where.file_name} or its base"
    lost = lost_entry(variant, lock)
    return lost and f"has lost {lost}, as in a bad merge"


def base_is_current(services: Services, variant: Variant, pin: BasePin) -> bool:
    """A registry's tag may move without making a lock stale; a base that is built here may not."""
    platform = services.platform_of(variant)
    if (pin.reference, pin.platform) != (variant.base, platform):
        return False
    if defined := defined_pin(variant, platform, pin.from_digests):
        return defined.digest == pin.digest
    if pin.kind == "local" and isinstance(services.engine_if_any, Engine):
        present = services.engine_if_any.config(pin.reference)
        return present is None or present.content_id == pin.digest
    return True
