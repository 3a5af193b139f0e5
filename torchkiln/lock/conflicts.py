"""Turns uv's explanation into the line of the spec that is at fault, the cause and the fix."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement

from torchkiln.errors import BadInput, tail
from torchkiln.lock.environment import Environment
from torchkiln.parsing.location import Location
from torchkiln.spec.wanted import Wanted

NO_ISOLATION = (
    "Give the step `build: {isolation: false}`, with `packages: [NAME]` if it has others."
)
_NEED = (
    r"(?:(?<=depends on )|(?<=depend on )|(?<= and ))([\w.-]+)(?:\{.*?\})?([<>=!~]\S+)(?! depend)\s"
)


@dataclass(frozen=True)
class Guard:
    """Why a resolution was narrowed, worded to follow "<requirement> ..."."""

    cause: str
    fix: str
    package: str | None = None
    """Set if uv rewrites the restriction, so that only this name shows in its explanation."""


class Unresolvable(BadInput):
    """A conflict that only uv can explain. Its output is in `detail`."""


def would_replace(
    asker: str, name: str, environment: Environment, where: Location, detail: str = ""
) -> BadInput:
    name = environment.provider(name)
    return BadInput(
        f"{asker}, but the base ships {name} {environment.installed[name].version}.",
        "Installing it would replace the base's own build. Choose a version that fits, build "
        f"from source with `build: {{isolation: false}}`, or allow it with `replace: [{name}]`.",
        where=where,
        detail=detail,
    )


def explain(
    output: str,
    wanted: Sequence[Wanted],
    environment: Environment,
    guards: Mapping[str, Guard],
    step: Location,
) -> BadInput:
    text = " ".join(output.split())
    culprit = min(
        (each for each in wanted if _position(each.name, text) >= 0),
        key=lambda each: _position(each.name, text),
        default=None,
    )
    asker, where = (culprit.text, culprit.where) if culprit else ("This step", step)
    detail = tail(output, 14)

    if built := re.search(r"Failed to (?:download and )?build `([^`]+)`", text):
        needs_torch = re.search(r"\btorch\b", text)
        fix = NO_ISOLATION if needs_torch else "Give it a step of its own, with `build` options."
        cause = f"{built[1]} comes as source, and its build does not start on its own."
        return BadInput(cause, fix, where=where, detail=detail)
    for restriction, guard in guards.items():
        if restriction in text:
            return BadInput(f"{asker} {guard.cause}", guard.fix, where=where, detail=detail)
    for needed in re.finditer(_NEED, text):
        name, specifier = needed[1], needed[2].rstrip(".,")
        if environment.is_protected(name) and not _is_met(name, specifier, environment):
            needs = f"{asker} needs {name}{specifier}"
            return would_replace(needs, name, environment, where, detail)
    for guard in guards.values():
        if _position(guard.package, text) >= 0:
            return BadInput(f"{asker} {guard.cause}", guard.fix, where=where, detail=detail)
    target = environment.target
    return Unresolvable(
        f"{asker} cannot be resolved for Python {target.python} on {target.platform}.",
        "Check its name and version, and the requirements that it conflicts with.",
        where=where,
        detail=detail,
    )


def _is_met(name: str, specifier: str, environment: Environment) -> bool:
    """uv's explanation also quotes what the base's own packages need of each other."""
    with suppress(InvalidRequirement):
        return environment.satisfies(Requirement(name + specifier))
    return False


def _position(name: str | None, text: str) -> int:
    found = name and re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)
    return found.start() if found else -1
