"""The keys that the settings and the command line name."""

import os
import re
from pathlib import Path

from torchkiln.credentials import conceal
from torchkiln.errors import BadInput
from torchkiln.pipeline.services import Services
from torchkiln.publish.signing import PublicKey, SigningKey

_ADDRESS = re.compile(r"[a-z][a-z0-9]*://|pkcs11:")


def public_key(services: Services, flag: str | None = None) -> PublicKey | None:
    """`flag` is relative to the current folder, and the setting to the workspace's root."""
    if flag is not None:
        source = _source(flag, Path.cwd(), "--key")
    elif services.settings.public_key:
        source = _source(services.settings.public_key, services.root, "public_key")
    else:
        return None
    return PublicKey(source, services.settings.transparency_log)


def signing_key(services: Services) -> SigningKey | None:
    if not services.settings.signing_key:
        return None
    source = _source(services.settings.signing_key, services.root, "signing_key")
    return SigningKey(source, services.settings.transparency_log)


def _source(text: str, folder: Path, where: str) -> str:
    fix = "Give a key's file, env://VARIABLE, or a KMS address."
    if not text.strip():  # as from an unset variable, which must not mean "no key"
        raise BadInput("It is empty.", fix, where=where)
    if "-----BEGIN" in text:
        raise BadInput("This is a key itself, not where to find one.", fix, where=where)
    if text.startswith("env://"):
        variable = text.removeprefix("env://")
        if not conceal(os.environ.get(variable, "")):
            raise BadInput(f"The variable {variable} is not set.", fix, where=where)
    if _ADDRESS.match(text):
        for pin in re.findall(r"pin-value=([^&;]+)", text):
            conceal(pin)
        return text
    path = folder / os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for too long a name
        raise BadInput(f"There is no file {str(path)[:200]}.", fix, where=where)
    return str(path)
