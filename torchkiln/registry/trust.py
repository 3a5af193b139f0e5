"""Whose certificates a registry may present. A private CA adds to the public ones, as in Docker."""

import ssl
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from torchkiln.errors import BadInput

DOCKER_CERTS = Path("/etc/docker/certs.d")


def private_cas(host: str, ca_bundle: Path | None) -> list[Path]:
    return [*sorted((DOCKER_CERTS / host).glob("*.crt")), *([ca_bundle] if ca_bundle else [])]


class TrustAdapter(HTTPAdapter):
    """requests takes one file of CAs, which would replace those that a redirect to S3 needs."""

    def __init__(self, files: Sequence[Path]):
        super().__init__()
        self._files = files

    @cached_property
    def _context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()  # with the system's roots
        for file in [Path(DEFAULT_CA_BUNDLE_PATH), *self._files]:
            try:
                context.load_verify_locations(file)
            except OSError as error:
                fix = "It must be readable, and hold certificates in PEM format."
                raise BadInput(f"The CA file {file} cannot be used: {error}.", fix) from None
        return context

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._context}

    def cert_verify(self, *arguments: Any, **options: Any) -> None:
        """The context already verifies, and has every CA."""
