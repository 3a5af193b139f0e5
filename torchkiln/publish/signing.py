"""Signs bytes and checks signatures, with cosign."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from torchkiln import processes
from torchkiln.credentials import conceal
from torchkiln.errors import BadInput, Failed, Unavailable, tail

_SECONDS = 120
_BUNDLE_KEYS = {"mediaType", "verificationMaterial", "messageSignature"}
_ERROR = "error during command execution: "


@dataclass(frozen=True)
class PublicKey:
    source: str
    """A path, or one of cosign's addresses, such as env://NAME or awskms://..."""
    transparency_log: bool = False
    pem: str | None = None
    """The key itself, where `source` names only the private key that it came from."""

    def rejection(self, content: bytes, signature: bytes) -> str | None:
        """Why `signature` is not this key's over `content`; None if it is."""
        if not _is_plain_bundle(signature):
            return "it is not a Sigstore bundle made with a key"
        with _scratch(content=content, bundle=signature, key=(self.pem or "").encode()) as folder:
            outcome = _cosign(
                "verify-blob",
                f"--key={folder / 'key' if self.pem else self.source}",
                f"--insecure-ignore-tlog={str(not self.transparency_log).lower()}",
                f"--bundle={folder / 'bundle'}",
                folder / "content",
            )
        if outcome.succeeded:
            return None
        if "loading verifier from key" in (problem := _problem(outcome)):
            fix = "Name a public key, such as the cosign.pub of `cosign generate-key-pair`."
            raise BadInput(f"cosign cannot read the key {self.source}.", fix, detail=problem)
        return problem


@dataclass(frozen=True)
class SigningKey:
    source: str
    transparency_log: bool = False

    @cached_property
    def public(self) -> PublicKey:
        with _scratch() as folder:
            outcome = _cosign("public-key", f"--key={self.source}", f"--outfile={folder / 'key'}")
            if not outcome.succeeded:
                raise BadInput(
                    f"cosign cannot open the signing key {self.source}.",
                    "Name a private key in `signing_key`, and put its password in COSIGN_PASSWORD.",
                    detail=_problem(outcome),
                )
            return PublicKey(self.source, self.transparency_log, (folder / "key").read_text())

    def sign(self, content: bytes) -> bytes:
        # By default, cosign writes to Sigstore's public log.
        private = ["--use-signing-config=false", "--tlog-upload=false"]
        with _scratch(content=content) as folder:
            outcome = _cosign(
                "sign-blob",
                f"--key={self.source}",
                "--yes",
                *([] if self.transparency_log else private),
                f"--bundle={folder / 'bundle'}",
                folder / "content",
            )
            if not outcome.succeeded:
                raise Failed(f"cosign could not sign with {self.source}.", detail=_problem(outcome))
            signature = (folder / "bundle").read_bytes()
        if rejection := self.public.rejection(content, signature):
            cause = f"cosign made a signature that would not be accepted: {rejection}."
            raise Failed(cause, "Use cosign 3.")
        return signature


def _is_plain_bundle(signature: bytes) -> bool:
    """cosign also reads an older kind of bundle, and prefers a key inside that to `--key`."""
    try:
        bundle = json.loads(signature)
        return set(bundle) == _BUNDLE_KEYS and "publicKey" in bundle["verificationMaterial"]
    except (ValueError, TypeError, RecursionError):
        return False


@contextmanager
def _scratch(**files: bytes) -> Iterator[Path]:
    with TemporaryDirectory(prefix="torchkiln-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def _cosign(*arguments: str | Path) -> processes.Outcome:
    if not shutil.which("cosign"):
        fix = "Install cosign 3, from conda-forge or github.com/sigstore/cosign."
        raise Unavailable("A key is set, and `cosign` is not installed.", fix)
    password = conceal(os.environ.get("COSIGN_PASSWORD", ""))  # if it is unset, cosign prompts
    outcome = processes.run(
        ["cosign", *arguments], seconds=_SECONDS, env={"COSIGN_PASSWORD": password}
    )
    if outcome.timed_out:
        fix = "See that this machine reaches the key's service, and the transparency log if used."
        raise Unavailable(f"cosign did not finish in {_SECONDS} s.", fix)
    return outcome


def _problem(outcome: processes.Outcome) -> str:
    return tail(outcome.output.rpartition(_ERROR)[2], 5)
