"""Lists a registry's repositories. That is no part of the OCI API, so many registries refuse."""

from collections.abc import Collection
from pathlib import Path

from torchkiln.errors import Failed
from torchkiln.registry.connection import Connection


def repositories_under(
    prefix: str, insecure: Collection[str] = (), ca_bundle: Path | None = None
) -> list[str]:
    """Their whole names. `prefix` is a host and an optional path."""
    host = prefix.partition("/")[0]
    names = []
    for response in Connection(host, insecure, ca_bundle).pages("/v2/_catalog"):
        try:
            names += [f"{host}/{name}" for name in response.json()["repositories"] or []]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Failed(f"{host} served no valid list of repositories.") from None
    return sorted(name for name in set(names) if name.startswith(f"{prefix}/"))
