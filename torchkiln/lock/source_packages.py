"""Locks a source package: the tools that build it, and the metadata that its backend gives."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import InvalidRequirement, Requirement

from torchkiln.errors import BadInput
from torchkiln.formats.lock import LockedPackage, SourceBuild
from torchkiln.lock.conflicts import NO_ISOLATION
from torchkiln.lock.environment import Environment, name_of
from torchkiln.lock.resolver import Resolver
from torchkiln.lock.sources import Source, SourceJob, options_checksum
from torchkiln.lock.uv import Problem
from torchkiln.lock.wheels import parse_metadata

RunJob = Callable[[SourceJob, Path], None]
"""Runs a job in the image as it stands before the step, and leaves its output in the folder."""

_MAX_ROUNDS = 4


def lock_source(
    source: Source, environment: Environment, pins: list[LockedPackage], run_job: RunJob
) -> LockedPackage:
    options = options_checksum(source.step) if source.takes_options else None
    for pin in pins:
        if pin.origin == source.origin and pin.build and pin.build.options == options:
            return pin
    with TemporaryDirectory(prefix="torchkiln-") as scratch:
        declared = source.unpack(Path(scratch) / "source")["requires"]
        # As with pip, a build without isolation ignores what is declared: it often pins torch.
        needs = [*(declared if source.options.isolation else []), *source.options.requires]
        for round_ in range(_MAX_ROUNDS):
            tools = _resolve_tools(source, needs, environment)
            run_job(
                SourceJob(source, "metadata", tools, needs), output := Path(scratch) / str(round_)
            )
            if further := json.loads((output / "answer.json").read_text())["further_tools"]:
                needs = [*needs, *further]
                continue
            name, found = parse_metadata((output / "METADATA").read_text(errors="replace"))
            build = SourceBuild(
                options=options, tools=tools, requires=found.requires, extras=found.extras
            )
            return LockedPackage(
                name=name, version=found.version, origin=source.origin, build=build
            )
    raise BadInput(
        f"The build of {source.name} keeps asking for more tools.", where=source.step.where
    )


def _resolve_tools(
    source: Source, needs: list[str], environment: Environment
) -> list[LockedPackage]:
    where = source.step.where
    try:
        names = [name_of(Requirement(need)) for need in needs]
    except InvalidRequirement as error:
        cause = f"A build requirement of {source.name} is not valid: {str(error).splitlines()[0]}."
        raise BadInput(cause, "Write it as NAME or NAME>=VERSION.", where=where) from None
    if source.options.isolation:
        if "torch" in names:
            cause = f"{source.name} is compiled against torch, which has to be the image's own."
            raise BadInput(cause, NO_ISOLATION, where=where)
        environment = Environment(environment.target)
    if not needs:
        return []
    problem = Problem(environment, needs, options=["--only-binary=:all:"])
    return Resolver(source.fetcher, {}).resolve(problem)
