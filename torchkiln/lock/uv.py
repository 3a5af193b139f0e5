"""Asks uv for a resolution, offering it what is installed as metadata-only wheels."""

import os
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from uv import find_uv_bin

from torchkiln import processes
from torchkiln.errors import Unavailable, tail
from torchkiln.files import file_name
from torchkiln.formats.inventory import Distribution
from torchkiln.lock.environment import Environment
from torchkiln.lock.indexes import Indexes
from torchkiln.lock.target import Target
from torchkiln.lock.wheels import write_stub

_SECONDS = 30 * 60
_NETWORK_FAULT = re.compile(
    r"Failed to fetch|error sending request|Request failed|could not be queried|HTTP status"
)
# uv may run a source package's backend, which must not see CI's secrets. Its own
# variables stay out too, or it would use other indexes than the downloads do.
_PASSED_ON = re.compile(
    r"(PATH|HOME|TMPDIR|LANG|LC_\w+|NETRC|LD_LIBRARY_PATH|SSL_CERT_\w+|\w+_proxy)$"
    r"|UV_(HTTP_|CONCURRENT_|OFFLINE|EXCLUDE_NEWER)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Problem:
    environment: Environment
    requirements: Sequence[str]
    constraints: Sequence[str] = ()
    preferences: Mapping[str, str] = field(default_factory=dict)
    given: Mapping[str, Distribution] = field(default_factory=dict)
    """Packages that are settled already, because they come from a URL, a path or a source build."""
    options: Sequence[str] = ()
    keeps_cuda: bool = False
    """No CPU build may be chosen."""
    overrides: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By package: the requirements that replace all others on it."""


@dataclass(frozen=True)
class ChosenFile:
    version: str
    url: str
    sha256: str | None


class NoSolution(Exception):
    """Its text is uv's explanation."""


def solve(problem: Problem, indexes: Indexes, cache: Path) -> dict[str, ChosenFile]:
    target = problem.environment.target
    with TemporaryDirectory(prefix="torchkiln-") as scratch:
        folder = Path(scratch)
        _write_inputs(problem, indexes, folder)
        command = [
            *(find_uv_bin(), "pip", "compile", "requirements.in", "--no-config"),
            *("--constraints=constraints.in", "--build-constraints=build.in"),
            *(["--overrides=overrides.in"] if problem.overrides else []),
            *("--output-file=pylock.toml", "--format=pylock.toml", "--color=never"),
            *(f"--python={sys.executable}", f"--python-version={target.python}"),
            *(f"--python-platform={target.uv_platform}", f"--cache-dir={cache}"),
            "--index-strategy=unsafe-best-match",  # as pip does: the best version of all indexes
            f"--cert={indexes.certificates}" if indexes.certificates else "--system-certs",
            *(f"--allow-insecure-host={host}" for host in indexes.trusted_hosts),
            *problem.options,
        ]
        outcome = processes.run(command, seconds=_SECONDS, env=_env(indexes), cwd=folder)
        if outcome.timed_out or (outcome.status and _NETWORK_FAULT.search(outcome.output)):
            raise Unavailable(
                "A package index does not respond, or refuses the credentials.",
                "Check the network, the step's indexes and `pip config list`.",
                detail=tail(outcome.output, 8),
            )
        if outcome.status:
            raise NoSolution(outcome.output)
        packages = tomllib.loads((folder / "pylock.toml").read_text()).get("packages", [])
        return {package["name"]: _choice(package, target, folder) for package in packages}


def _write_inputs(problem: Problem, indexes: Indexes, folder: Path) -> None:
    environment, stubs = problem.environment, folder / "installed"
    stubs.mkdir()
    constraints, preferences = list(problem.constraints), {}
    offered = {n: environment.as_offered(n) for n in environment.names if environment.version(n)}
    for name, distribution in {**offered, **problem.given}.items():
        stub = write_stub(stubs, name, distribution, environment.target.best_tag)
        preferences[name] = distribution.version
        if name in problem.given or environment.is_protected(name):
            constraints.append(f"{name} @ {stub.as_uri()}")
    # In a file, because an index's address may hold a password, and argv is public.
    places = [
        f"--index-url {indexes.urls[0]}" if indexes.urls else "--no-index",
        *(f"--extra-index-url {url}" for url in indexes.urls[1:]),
        *(f"--find-links {url}" for url in (stubs.as_uri(), *indexes.find_links)),
    ]
    pins = [
        f'{{name = "{name}", version = "{version}"}},'
        for name, version in {**preferences, **problem.preferences}.items()
        if version
    ]
    # uv may run a source package's backend. A stub is of no use to that, and an index's torch
    # costs gigabytes and is the wrong one.
    for_builds = ["torch<0", *(f"{name}!={version}" for name, version in preferences.items())]
    files = {
        "requirements.in": [*places, *problem.requirements],
        "constraints.in": constraints,
        "overrides.in": [line for lines in problem.overrides.values() for line in lines],
        "build.in": for_builds,
        "pylock.toml": [
            'lock-version = "1.0"',
            'created-by = "torchkiln"',
            "packages = [",
            *pins,
            "]",
        ],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def _env(indexes: Indexes) -> dict[str, str | None]:
    env: dict[str, str | None] = {name: None for name in os.environ if not _PASSED_ON.match(name)}
    env["UV_HTTP_TIMEOUT"] = os.environ.get("UV_HTTP_TIMEOUT", "180")
    if indexes.proxy:
        env |= {name: None for name in os.environ if name.lower().endswith("_proxy")}
        env["ALL_PROXY"] = indexes.proxy
    if indexes.client_certificate:
        env["SSL_CLIENT_CERT"] = indexes.client_certificate
    return env


def _choice(package: dict[str, Any], target: Target, folder: Path) -> ChosenFile:
    def url_of(file: dict[str, Any]) -> str:
        return str(file.get("url") or (folder / file["path"]).resolve().as_uri())

    ranked = [(target.rank(file_name(url_of(wheel))), wheel) for wheel in package.get("wheels", [])]
    usable = [(rank, wheel) for rank, wheel in ranked if rank is not None]
    best = min(usable, key=lambda pair: pair[0])[1] if usable else None
    file = best or package.get("sdist") or package["archive"]
    return ChosenFile(package["version"], url_of(file), file.get("hashes", {}).get("sha256"))
