"""Keeps compiled wheels, each with the versions of the packages that its build used."""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchkiln import cache
from torchkiln.build.inputs import wheel_key
from torchkiln.build.plan import Plan
from torchkiln.errors import Failed
from torchkiln.files import exclusive, remove, staged
from torchkiln.formats.lock import LockedPackage, Section
from torchkiln.hashing import hash_data
from torchkiln.lock.store import WheelStore
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.steps.step import LockedStep

_RECORD = "built-with.json"


@dataclass(frozen=True)
class StoredWheel:
    store: WheelStore
    plan: Plan
    step: PipStep
    package: LockedPackage
    is_isolated: bool

    def find_or_build(self, build: Callable[[Path], None]) -> Path:
        """`build` leaves the wheel and `usage.json` in a folder."""
        key = wheel_key(self.plan, self.step, self.package)
        top = self.store.root / "built" / key
        if not (folder := self._find(top)):
            with exclusive(self.store.root / "locks" / key, f"built/{key[:12]}"):
                folder = self._find(top) or self._build(top, build)
        return next(folder.glob("*.whl"))

    @cached_property
    def later_wheels(self) -> list[tuple[PipStep, LockedPackage]]:
        """What the build gets ahead of time, so that it sees the versions that the image ends with.

        These are the wheels of its own step and the following ones, up to the last that moves a
        package. A child's steps do not count, since a child has its parent's layers.
        """
        stage = self.plan.stages[len(self.plan.before(self.step).stages) - 1]
        steps = [(p.step, p.section) for p in stage.steps if p.section]
        steps = steps[[step is self.step for step, _ in steps].index(True) :]
        there = self._identities(self.plan.before(self.step).sections)
        while steps and not any(p.name in there and not p.build for p in steps[-1][1].added):
            steps.pop()
        found = {
            package.name: (step, package)
            for step, section in ([] if self.is_isolated else steps)
            for package in section.added
            if isinstance(step, PipStep) and not package.build
        }
        return list(found.values())

    @cached_property
    def _installed(self) -> dict[str, list[str]]:
        """The packages that the build sees."""
        ahead = Section(requested=[], added=[package for _, package in self.later_wheels])
        return self._identities([*self.plan.before(self.step).sections, ahead])

    def _identities(self, sections: Sequence[Section]) -> dict[str, list[str]]:
        """Each package's version, and its file or commit, which may change under one version."""
        assert self.plan.base, "only a locked plan is built"
        found = {name: [version] for name, version in self.plan.base.packages.items()}
        for section in sections:
            found = {name: each for name, each in found.items() if name not in section.removed}
            found |= {
                p.name: [p.version, str(p.origin.sha256 or p.origin.commit)] for p in section.added
            }
        return found

    def _find(self, top: Path) -> Path | None:
        for folder in sorted(top.glob("[!.]*/")):
            # A zip file's directory is at its end, so one that was cut short has none.
            is_whole = any(map(zipfile.is_zipfile, folder.glob("*.whl")))
            record = cache.load(folder / _RECORD) if is_whole else None
            if record and all(self._installed.get(n) == each for n, each in record["used"].items()):
                return folder
        return None

    def _build(self, top: Path, build: Callable[[Path], None]) -> Path:
        folder = top / hash_data(self._installed)
        remove(folder)
        with staged(folder) as temporary:
            build(temporary)
            usage = json.loads((temporary / "usage.json").read_text())
            names = self._installed if usage["used"] is None else usage["used"]
            used = {name: self._installed.get(name) for name in names}
            cache.save(temporary / _RECORD, usage | {"used": used})
        return folder

    def require_same_libraries(self, wheel: Path) -> None:
        """Refuse a move that the build could not take into account, such as a child's."""
        name, final = self.package.name, self._identities(self.plan.sections)
        steps: Mapping[str, LockedStep] = {
            package.name: step
            for step, section in self.plan.locked_steps
            for package in section.added
        }
        if name not in final or steps[name] is not self.step:
            return
        for other in cache.load(wheel.with_name(_RECORD))["compiled_against"]:
            if (was := self._installed.get(other)) and final.get(other, was)[0] != was[0]:
                raise Failed(
                    f"This step moves {other} to {final[other][0]}, and {name} is compiled against "
                    f"{other} {was[0]} at {self.step.where}.",
                    f"Keep `{other}=={was[0]}`, or name {name} again in a later step, with the "
                    "same `build`, so that it is compiled again.",
                    where=steps[other].where,
                )
