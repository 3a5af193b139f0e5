"""Keeps each variant's lock current."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name

from torchkiln import terminal
from torchkiln.build.base_images import base_image, defined_pin, pin_base, provide_base
from torchkiln.build.builder import Builder
from torchkiln.build.ledger import Ledger
from torchkiln.build.needs import store_entries
from torchkiln.build.plan import Plan
from torchkiln.certify.gpu_stack import read_stack
from torchkiln.engine import Engine
from torchkiln.errors import BadInput, Failed
from torchkiln.formats.lock import BasePin, Lock, LockedBase, Section, packages_after
from torchkiln.lock.inventory import read_inventory
from torchkiln.lock.lockfile import checksum, lock_name, lost_entry, read_lock, write_lock
from torchkiln.lock.probes import Remembering
from torchkiln.lock.protection import protected_packages
from torchkiln.lock.sections import Renewal, lock_sections
from torchkiln.lock.side_effects import falls
from torchkiln.lock.sources import SourceJob
from torchkiln.pipeline.layer_cache import fetch_base
from torchkiln.pipeline.run import Run
from torchkiln.spec.steps import PipStep
from torchkiln.spec.variant import Variant

OnFall = Literal["repeat", "refuse"] | None
"""Resolving warns of a package that a conflict holds back. This is what happens besides."""


@dataclass(frozen=True)
class Upgrade:
    everything: bool = False
    packages: Collection[str] = ()

    def __bool__(self) -> bool:
        return self.everything or bool(self.packages)


def lock_all(
    run: Run, everything: bool, packages: Collection[str], strict: bool = False
) -> dict[Variant, list[Lock]]:
    upgrade = Upgrade(everything, frozenset(map(canonicalize_name, packages)))
    if upgrade and run.options.locked:
        raise BadInput("--locked forbids what an upgrade asks for.", "Leave one of them out.")

    def lock(variant: Variant) -> list[Lock]:
        lineage = ensure_locks(run, variant, upgrade, "refuse" if strict else "repeat")
        note_needs(run, plan_of(variant, lineage))
        return lineage

    locks = run.each(run.certifiable(), lock)
    sections = [section for chain in locks.values() for section in chain[-1].sections]
    known = {name for s in sections for name in (*s.relies_on, *(p.name for p in s.added))}
    if (unknown := set(upgrade.packages) - known) and not run.failures:
        fix = "To upgrade a package of the base, name it with a version in a `pip` step."
        raise BadInput(f"No `pip` step of the selected images brings in {min(unknown)}.", fix)
    return locks


def current_locks(run: Run, variant: Variant) -> list[Lock]:
    """The lineage's locks, oldest first, up to the first that is missing or stale."""
    locks: list[Lock] = []
    for each in variant.lineage:
        lock = read_lock(each)
        if not lock or _staleness(run, each, lock, locks[-1] if locks else None):
            break
        locks.append(lock)
    return locks


def plan_of(variant: Variant, locks: list[Lock]) -> Plan:
    sections = [section for lock in locks for section in lock.sections]
    return Plan.of(variant, locks[0].base if locks else None, sections)


def locked_plan(run: Run, variant: Variant) -> Plan | None:
    """None if a lock of the lineage is missing or stale."""
    locks = current_locks(run, variant)
    return plan_of(variant, locks) if len(locks) == len(variant.lineage) else None


def note_needs(run: Run, plan: Plan, image: str | None = None) -> None:
    """So that no `clean`, in this workspace or another, takes what the plan uses."""
    images = [image, base_image(plan.variant, plan.base, run.settings)] if image else None
    Ledger(run.settings.home).note_needs(plan.variant.lock_file, store_entries(plan), images)


def ensure_locks(
    run: Run, variant: Variant, upgrade: Upgrade | None = None, on_fall: OnFall = None
) -> list[Lock]:
    strict = on_fall == "refuse"
    of_parents = on_fall if strict else None
    ancestors = ensure_locks(run, variant.parent, None, of_parents) if variant.parent else []
    with run.holding(variant):
        lock = old = read_lock(variant)
        parent = ancestors[-1] if ancestors else None
        stale = _staleness(run, variant, old, parent) if old else "is missing"
        if stale and run.options.locked:
            fix = f"Run `invoke lock --image {variant}`, and commit the lock."
            raise Failed(f"{lock_name(variant)} {stale}, and --locked forbids renewing it.", fix)
        if not lock or stale or upgrade or (strict and not _records_choices(variant, lock)):
            lock = _renew(run, variant, ancestors, old, upgrade or Upgrade())
        elif on_fall:
            _repeat_falls(variant, lock)
        if strict and (names := [fall.name for each in lock.sections for fall in each.falls]):
            raise Failed(
                f"A conflict holds back {', '.join(names)} in {variant}; --strict forbids that.",
                "The warnings above give the ways out. The lock is left as it was.",
            )
        if old and run.options.locked:
            return [*ancestors, old]
        if lock != old:
            write_lock(variant, lock)
        return [*ancestors, lock]


def _repeat_falls(variant: Variant, lock: Lock) -> None:
    for step, section in zip(variant.locked_steps, lock.sections, strict=True):
        for text in falls(step, section):
            terminal.warn(text)


def _records_choices(variant: Variant, lock: Lock) -> bool:
    pairs = zip(variant.locked_steps, lock.sections, strict=True)
    return all(each.held_back is not None for step, each in pairs if isinstance(step, PipStep))


def _staleness(run: Run, variant: Variant, lock: Lock, parent: Lock | None) -> str | None:
    """Why the lock is not current, worded to follow its name."""
    if (
        lock.checksum != checksum(variant, run.platform_of(variant), parent)
        or len(lock.sections) != len(variant.locked_steps)
        or (parent is None and not _base_stands(run, variant, lock.base))
    ):
        return f"no longer answers {variant.where.file_name} and its base"
    lost = lost_entry(variant, lock)
    return lost and f"has lost {lost}, as in a bad merge"


def _base_stands(run: Run, variant: Variant, pin: BasePin) -> bool:
    """A registry's tag may move on without us; a base that is made here may not."""
    platform = run.platform_of(variant)
    if (pin.reference, pin.platform) != (variant.base, platform):
        return False
    if defined := defined_pin(variant, platform):
        return defined.digest == pin.digest
    if pin.kind == "local" and isinstance(run.engine_if_any, Engine):
        present = run.engine_if_any.config(pin.reference)
        return present is None or present.content_id == pin.digest
    return True


def _renew(
    run: Run, variant: Variant, ancestors: list[Lock], old: Lock | None, upgrade: Upgrade
) -> Lock:
    site, platform = run.site, run.platform_of(variant)
    pin: BasePin
    if ancestors:
        pin = ancestors[0].base
    elif old and not upgrade.everything and _base_stands(run, variant, old.base):
        pin = old.base
    else:
        pin = pin_base(site, variant, platform)
    fetch_base(run, variant, pin)
    image = provide_base(site, variant, pin)
    inherited = [section for lock in ancestors for section in lock.sections]
    with terminal.progress(f"Locking {variant}") as report:
        inventory = read_inventory(site.engine, image.image, image.config, run.settings.home)
        prober = Remembering(site.engine, image.image, image.config, run.settings.home)
        base = LockedBase(
            **pin.model_dump(include=set(BasePin.model_fields)),
            user=image.config.user,
            python=inventory.python,
            gpu_stack=read_stack(prober, inventory),
            protected=protected_packages(inventory.distributions),
            packages=inventory.versions,
        )

        def run_job(so_far: list[Section], job: SourceJob, output: Path) -> None:
            Builder(site, report).read_metadata(Plan.of(variant, base, so_far), job, output)

        renewal = Renewal.of(None if upgrade.everything else old, base, upgrade.packages)
        sections = lock_sections(
            variant, base, inventory, inherited, renewal, run.settings, run_job, report
        )
    before = packages_after(base.packages, inherited)
    changed = sorted({*before, *base.packages})
    lock = Lock(
        image=variant.image,
        variant=variant.name,
        checksum=checksum(variant, platform, ancestors[-1] if ancestors else None),
        base=base,
        inherited={n: before.get(n) for n in changed if before.get(n) != base.packages.get(n)},
        sections=sections,
    )
    return lock.model_copy(update={"entries": lock.hash_entries()})
