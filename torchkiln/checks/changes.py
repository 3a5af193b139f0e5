"""Finds the packages of an image that its steps may have broken."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torchkiln.certify.faults import NOT_TRIED
from torchkiln.checks.examined import Attempt, Examined
from torchkiln.formats.inventory import Distribution
from torchkiln.lock.environment import name_of, requirements_of

NEEDS_A_GPU = re.compile(
    r"lib(cuda|nvidia-[\w-]+)\.so[\d.]*: cannot open|no NVIDIA driver|No CUDA GPUs|"
    r"0 active drivers|CUDA driver version is insufficient|NVML Shared Library Not Found"
)
ABSENT_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")


def needing_a_gpu(attempts: Mapping[str, Attempt]) -> list[str]:
    """The names of the attempts that failed for want of a GPU, which image checks never have."""
    return sorted(name for name, each in attempts.items() if NEEDS_A_GPU.search(each.error or ""))


def not_tried(names: list[str]) -> str:
    """The line of a result that names what could not be tried without a GPU."""
    return f"{NOT_TRIED}, for want of a GPU's driver: {', '.join(names)}." if names else ""


def letters(name: str) -> str:
    """A name's letters and digits, which a package shares with its module or its command."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def requirements(image: Examined) -> dict[str, set[str]]:
    return {
        name: {name_of(need) for need in requirements_of(package)}
        for name, package in image.inventory.distributions.items()
    }


def dependencies(image: Examined, asked: list[str]) -> set[str]:
    """The packages that are there only because another one needs them."""
    return set().union(*requirements(image).values()) - set(asked)


def is_for_an_absent_extra(
    distributions: Mapping[str, Distribution], name: str, other: str
) -> bool:
    """Whether a package wants another only for extras, each of which lacks something here."""
    extras: dict[str, set[str]] = defaultdict(set)
    for need in requirements_of(distributions.get(name, Distribution(version=""))):
        for extra in re.findall(r'extra == "(.*?)"', str(need.marker)) or [""]:
            extras[extra].add(name_of(need))
    wanting = {extra: needs for extra, needs in extras.items() if other in needs}
    return bool(wanting) and all(e and needs - {*distributions} for e, needs in wanting.items())


def changed(image: Examined, base: Examined | None) -> set[str]:
    """The packages that the steps added, changed or removed."""
    now, before = image.survey.packages, base.survey.packages if base else {}
    return {name for name in {*now, *before} if now.get(name) != before.get(name)}


def affected(image: Examined, base: Examined | None) -> list[str]:
    """The packages that changed, and all that depend on one of them."""
    names, needs = changed(image, base), requirements(image)
    while dependents := {name for name in needs.keys() - names if needs[name] & names}:
        names |= dependents
    # A single file in a source tree on PYTHONPATH may be a script, which importing would run.
    present = names & image.survey.packages.keys()
    return [name for name in present if "-packages/" in name or not name.endswith(".py")]


def claims_of(image: Examined, base: Examined | None) -> Any:
    """What each package that a step added or changed claims, and does not have."""
    return image.ask("claims", [modules_of(image, changed(image, base) - {"torch"})])


def gather_claims(image: Examined, base: Examined | None, expected: object) -> None:
    claims_of(image, base)


def modules_of(image: Examined, names: Iterable[str]) -> str:
    """The modules of each of these packages that the image has, as a probe's argument."""
    packages = image.survey.packages
    return json.dumps({name: packages[name].modules for name in sorted(packages.keys() & names)})
