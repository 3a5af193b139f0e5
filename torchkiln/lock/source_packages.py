"""Locks a source package: the tools that build it, and the metadata that its backend gives."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import InvalidRequirement, Requirement

from torchkiln.errors import BadInput, Failed
from torchkiln.formats.lock import LockedPackage, SourceBuild
from torchkiln.lock.conflicts import resolve
from torchkiln.lock.environment import Environment
from torchkiln.lock.local_projects import declared_checksum
from torchkiln.lock.resolver import Resolver
from torchkiln.lock.sources import RunJob, Source, SourceJob
from torchkiln.lock.uv import Problem
from torchkiln.spec.requirements import ALL
from torchkiln.spec.wanted import parse_wanted

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")
_MAX_ROUNDS = 4


def lock_source(
    source: Source, environment: Environment, pins: list[LockedPackage], run_job: RunJob
) -> LockedPackage:
    options = source.options_checksum
    for pin in pins:
        if pin.origin == source.origin and pin.build and pin.build.options == options:
            return pin
    with TemporaryDirectory(prefix="torchkiln-") as scratch:
        declared = source.unpack(Path(scratch) / "source")["requires"]
        # As with pip, a build without isolation ignores what is declared: it often pins torch.
        needs = [*(declared if source.options.isolation else []), *source.options.requires]
        for round_ in range(_MAX_ROUNDS):
            tools = _resolve_tools(source, needs, environment)
            output = Path(scratch) / str(round_)
            try:
                run_job(SourceJob(source, "metadata", tools, needs), output)
            except Failed as failure:
                raise _with_cure(failure, source, environment) from None
            if further := json.loads((output / "answer.json").read_text())["further_tools"]:
                needs = [*needs, *further]
                continue
            name, found = source.parse_metadata((output / "METADATA").read_text(errors="replace"))
            build = SourceBuild(
                options=options,
                tools=tools,
                requires=found.requires,
                extras=found.extras,
                declared=_declared(source),
            )
            return LockedPackage(
                name=name, version=found.version, origin=source.origin, build=build
            )
    raise BadInput(
        f"The build of {source.name} keeps asking for more tools.", where=source.step.where
    )


def _declared(source: Source) -> str | None:
    origin, workspace = source.origin, source.step.where.root
    if not origin.is_local_project:
        return None
    return declared_checksum(workspace / str(origin.address), workspace)


def _with_cure(failure: Failed, source: Source, environment: Environment) -> Failed:
    """A build that imports what it has not declared needs options of the step."""
    if not (modules := _MISSING_MODULE.findall(failure.detail)):
        return failure
    if modules[-1] == "pkg_resources":
        cause, option = "setuptools 82 removed pkg_resources", 'requires: ["setuptools<81"]'
    elif source.options.isolation and modules[-1] in environment.installed:
        cause, option = f"The build needs the image's {modules[-1]}", "isolation: false"
    else:
        cause = f"The build imports {modules[-1]}, and does not declare the package that has it"
        option = "requires: [PACKAGE]"
    log = failure.fix.splitlines()[-1]
    fix = f"{cause}. {_give(source, option)}\n{log}"
    return Failed(failure.cause, fix, where=failure.where, detail=failure.detail)


def _give(source: Source, option: str) -> str:
    """How to give this package, and no other of its step, a build option."""
    if source.takes_options:
        return f"Give the step `build: {{{option}}}`, beside the options that it has."
    if source.step.request.project and source.origin.address == source.step.request.project.address:
        return "Declare that under [build-system] in its pyproject.toml."
    if source.step.build:
        return f"Name it in an earlier step of its own, with `build: {{{option}}}`."
    name = source.name if re.fullmatch(r"[\w.-]*\w", source.name) else "NAME"
    is_alone = [each.text for each in source.step.request.wanted] == [source.name]
    only = "" if is_alone else f"packages: [{name}], "
    return f"Give the step `build: {{{only}{option}}}`."


def _resolve_tools(
    source: Source, needs: list[str], environment: Environment
) -> list[LockedPackage]:
    where = source.step.where
    try:
        tools = [parse_wanted(str(Requirement(need)), where) for need in needs]
    except InvalidRequirement as error:
        cause = f"A build requirement of {source.name} is not valid: {str(error).splitlines()[0]}."
        raise BadInput(cause, "Write it as NAME or NAME>=VERSION.", where=where) from None
    tools = [each for each in tools if environment.target.applies(each.marker)]
    if by_address := next((each for each in tools if each.address), None):
        cause = f"The build of {source.name} needs {by_address.text}, which is on no index."
        fix = f"Install that in an earlier step. {_give(source, 'isolation: false')}"
        raise BadInput(cause, fix, where=where)
    if source.options.isolation:
        if "torch" in (each.name for each in tools):
            cause = f"{source.name} is compiled against torch, which has to be the image's own."
            raise BadInput(cause, _give(source, "isolation: false"), where=where)
        environment = Environment(environment.target)
    if not tools:
        return []
    return resolve(Resolver(source.fetcher, {}), Problem(environment, tools, only_binary=[ALL]))
