"""Where packages are looked for: the host's pip configuration, and a step's own indexes."""

import ast
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torchkiln import processes
from torchkiln.credentials import check_url, conceal_in_index, expand_variables
from torchkiln.errors import BadInput, tail
from torchkiln.spec.requirements import PipRequest

PYPI = "https://pypi.org/simple"
_PIP_CONFIG = "pip's configuration"
_SECTIONS = ("global", "install", "download", ":env:")  # the last wins


@dataclass(frozen=True)
class Indexes:
    urls: tuple[str, ...]
    """The main index first. They may hold credentials."""
    find_links: tuple[str, ...]
    trusted_hosts: tuple[str, ...]
    certificates: str | None
    client_certificate: str | None
    proxy: str | None

    def extended(self, pip_request: PipRequest) -> "Indexes":
        def expanded(urls: list[str]) -> tuple[str, ...]:
            return tuple(_as_url(expand_variables(url, pip_request.where)) for url in urls)

        main = expanded([pip_request.index]) if pip_request.index else self.urls[:1]
        return replace(
            self,
            urls=(*main, *self.urls[1:], *expanded(pip_request.extra_indexes)),
            find_links=self.find_links + expanded(pip_request.find_links),
            trusted_hosts=(*self.trusted_hosts, *pip_request.trusted_hosts),
        )


@cache
def host_indexes(ca_bundle: Path | None) -> Indexes:
    config = _pip_config()
    urls = [config.get("index-url") or PYPI, *config.get("extra-index-url", "").split()]
    offline = config.get("no-index", "").lower() in ("1", "true", "yes", "on")
    links = [link for link in config.get("find-links", "").split() if _may_exist(link)]
    return Indexes(
        urls=() if offline else tuple(map(_as_url, urls)),
        find_links=tuple(map(_as_url, links)),
        trusted_hosts=tuple(config.get("trusted-host", "").split()),
        certificates=config.get("cert") or (str(ca_bundle) if ca_bundle else None),
        client_certificate=config.get("client-cert"),
        proxy=check_url(config.get("proxy", ""), _PIP_CONFIG) or None,
    )


def _pip_config() -> dict[str, str]:
    outcome = processes.run([sys.executable, "-m", "pip", "config", "list"], seconds=60)
    if not outcome.succeeded:
        detail = tail(outcome.output, 5)
        raise BadInput("pip's configuration cannot be read.", "Fix it.", detail=detail)
    entries = dict(line.split("=", 1) for line in outcome.output.splitlines() if "=" in line)
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in _SECTIONS
        for key, value in entries.items()
        if key.startswith(f"{section}.")
    }


def _may_exist(link: str) -> bool:
    return "://" in link or Path(link).expanduser().exists()


def _as_url(address: str) -> str:
    if "://" not in address:
        return Path(address).expanduser().resolve().as_uri()
    return conceal_in_index(check_url(address, _PIP_CONFIG))
