"""Where packages are looked for: the host's pip configuration, and a step's own indexes."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies

from requests.utils import get_environ_proxies, select_proxy

from torchkiln import processes
from torchkiln.credentials import check_url, conceal_in_index, expand_variables, redact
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
    """pip's own setting, which beats the environment's proxies and NO_PROXY."""

    def proxy_for(self, url: str) -> str | None:
        proxy = self.proxy or select_proxy(url, get_environ_proxies(url))
        return _with_scheme(proxy) if proxy else None

    def extended(self, pip_request: PipRequest) -> "Indexes":
        def expanded(urls: list[str]) -> tuple[str, ...]:
            return tuple(_as_url(expand_variables(url, pip_request.where)) for url in urls)

        main = expanded([pip_request.index]) if pip_request.index else self.urls[:1]
        return replace(
            self,
            urls=(*main, *self.urls[1:], *expanded(pip_request.extra_indexes)),
            find_links=self.find_links + expanded(pip_request.find_links),
            trusted_hosts=(*self.trusted_hosts, *_hosts(pip_request.trusted_hosts)),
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
        trusted_hosts=tuple(_hosts(config.get("trusted-host", "").split())),
        certificates=_absolute(config.get("cert") or ca_bundle),
        client_certificate=_absolute(config.get("client-cert")),
        proxy=_pips_proxy(config),
    )


def _hosts(texts: Iterable[str]) -> Iterator[str]:
    """Like pip, trust nothing for a text that is not HOST or HOST:PORT."""
    for text in texts:
        with suppress(ValueError):
            if (parts := urlsplit(f"//{text}")).netloc == text and parts.port != 0:
                yield text


def _absolute(path: str | Path | None) -> str | None:
    """uv runs in another folder."""
    return str(Path(path).expanduser().absolute()) if path else None


def _pips_proxy(config: dict[str, str]) -> str | None:
    """Without one, the environment's proxies are used, so those are checked."""
    if proxy := config.get("proxy"):
        return _check_proxy(proxy, _PIP_CONFIG)
    for scheme, proxy in getproxies().items():
        if scheme in ("http", "https", "all"):
            _check_proxy(proxy, f"{scheme.upper()}_PROXY")
    return None


def _check_proxy(proxy: str, where: str) -> str:
    url = check_url(_with_scheme(proxy), where)
    if not url.lower().startswith(("http://", "https://", "socks5://", "socks5h://")):
        raise BadInput(
            f"{redact(url)} is not a kind of proxy that torchkiln can use.",
            "Start it with http://, https://, socks5:// or socks5h://.",
            where=where,
        )
    return url


def _with_scheme(proxy: str) -> str:
    return proxy if "://" in proxy else f"http://{proxy}"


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
