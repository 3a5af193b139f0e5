"""What earlier steps have asked for. It holds in later steps until a spec says otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchkiln.formats.lock import Section
from torchkiln.lock.environment import Environment, contradict, name_of
from torchkiln.spec.project import with_metadata
from torchkiln.spec.requirements import PipRequest
from torchkiln.spec.steps.pip import PipStep
from torchkiln.spec.steps.step import LockedStep
from torchkiln.spec.wanted import Wanted


@dataclass(frozen=True)
class Standing:
    requirements: Sequence[Wanted] = ()
    overridden: frozenset[str] = frozenset()
    """The packages that any earlier step has overridden."""

    def pins_for(
        self, request: PipRequest, wanted: Sequence[Wanted], now: Environment
    ) -> list[Wanted]:
        """The bounds that a step must keep to. Only a line of the spec itself lifts one."""
        overrides = (each for each in request.overrides if now.target.applies(each.marker))
        forced = {
            each.name
            for each in filter(request.is_typed, overrides)
            if each.specifier and not now.admits(each)
        }

        def is_lifted(pin: Wanted) -> bool:
            lines = (each for each in wanted if each.name == pin.name and request.is_typed(each))
            return pin.name in forced or any(
                line.address or contradict(line.specifier, pin.specifier) for line in lines
            )

        return [pin for pin in self.requirements if pin.specifier and not is_lifted(pin)]

    def after_section(self, step: LockedStep, section: Section, later: Environment) -> "Standing":
        """With what a step asks of the packages that it installs or relies on."""
        if not isinstance(step, PipStep):
            return self.after(later)
        request, asked = with_metadata(step.request, section.project), []
        names = {each.origin.address: each.name for each in section.added if each.origin.address}
        built = {each.name for each in section.added if each.build and each.build.options}
        for each in (*request.wanted, *request.constraints, *request.sources):
            name = each.name or names.get(each.address or "", "")
            if later.provider(name) in section.versions and later.target.applies(each.marker):
                # What comes from an address, or is built with options, must not give way.
                is_own = each.address in names or (name in built and each in request.wanted)
                named = replace(each, name=name)
                asked.append(_exactly(named, later) if is_own else named)
        return self.after(later, asked, request.overrides)

    def after(
        self, later: Environment, asked: Sequence[Wanted] = (), overrides: Sequence[Wanted] = ()
    ) -> "Standing":
        """With a step's own requirements, and without those that it has lifted or removed."""
        overrides = [each for each in overrides if later.target.applies(each.marker)]
        names = {str(each.name) for each in overrides}
        kept = [each for each in (*self.requirements, *asked) if later.admits(each)]
        # An extra is still wanted of the version that has taken a pin's place.
        moved = (e for e in self.requirements if e.extras and not later.admits(e))
        kept += [replace(e, specifier="") for e in moved if e.name in later.installed]
        for each in overrides:
            version = later.version(str(each.name))
            if each.specifier and (later.admits(each) or not version):
                kept.append(each)
            elif (
                version
                and not later.is_protected(str(each.name))
                and _is_forced(str(each.name), later)
            ):
                kept.append(_exactly(each, later))  # A bare name accepts this version alone.
        return Standing(kept, self.overridden | names)


def _exactly(wanted: Wanted, environment: Environment) -> Wanted:
    return replace(wanted, specifier=f"=={environment.version(str(wanted.name))}")


def _is_forced(name: str, environment: Environment) -> bool:
    unmet = (need for holder in environment.installed for need in environment.unmet(holder))
    return name in map(name_of, unmet)
